//! Copies a graph with some values replaced, leaving out the nodes that nothing needs.

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::{Result, ensure};
use smallvec::SmallVec;

use super::{Graph, Node, Op, Value};

impl Graph {
    /// Applies to `base` the views that lead to `like` from its own base.
    pub fn view_like(&mut self, base: Value, like: Value) -> Result<Value> {
        let chain = std::iter::successors(Some(like), |&value| self.inputs(value).first().copied());
        let views: Vec<_> = chain
            .map_while(|value| if let Op::View(view) = self.op(value) { Some(view.clone()) } else { None })
            .collect();
        views.into_iter().rev().try_fold(base, |x, view| self.view(x, view))
    }

    /// A node with a new kind of input is added anew, so the copy is folded and free of duplicates.
    pub fn rebuild(&self, replacements: &HashMap<Value, Value>) -> Result<Self> {
        // Most nodes stay, and this spares them the lookup.
        let mut is_touched = vec![false; self.nodes.len()];
        replacements.keys().for_each(|old| is_touched[old.node] = true);
        let next = |value: &Value| is_touched[value.node].then(|| replacements.get(value).copied())?;
        let resolve = |value| std::iter::successors(Some(value), next).last().unwrap_or(value);
        let mut graph = Self {
            positions: self.positions,
            guards: self.guards.clone(),
            declared_inputs: self.declared_inputs.clone(),
            output_names: self.output_names.clone(),
            ..Self::default()
        };
        // A segment takes a few nodes of many, so nothing is written for the rest.
        graph.nodes.reserve(self.nodes.len().min(4096));
        graph.existing.reserve(self.nodes.len().min(4096));
        // The first output of each node that has been copied, and for each node one more than its place among those.
        let mut copies: (Vec<Value>, Vec<u32>) = (Vec::new(), vec![0; self.nodes.len()]);
        let copy_of = |(firsts, places): &(Vec<Value>, Vec<u32>), value: Value| {
            let value = resolve(value);
            let first = firsts.get((places[value.node] as usize).wrapping_sub(1));
            first.map(|first| first.port(first.port + value.port)).ok_or(value.node)
        };
        // Depth first without recursion, since a graph can be deeper than the stack.
        let mut path: Vec<usize> = Vec::new();
        for root in self.roots() {
            path.extend(copy_of(&copies, root).err());
            while let Some(&index) = path.last() {
                ensure!(path.len() <= self.nodes.len(), Internal, "a rewrite made the graph cyclic");
                let node = &self.nodes[index];
                match node.inputs.iter().map(|&input| copy_of(&copies, input)).collect::<Result<SmallVec<[_; 3]>, _>>()
                {
                    Err(missing) => path.push(missing),
                    Ok(inputs) => {
                        let is_same = |(old, new): (&Value, &Value)| {
                            Rc::ptr_eq(&self.nodes[old.node].op, &graph.nodes[new.node].op)
                        };
                        copies.0.push(match node.inputs.iter().zip(&inputs).all(is_same) {
                            true => graph.insert(Node {
                                op: node.op.clone(),
                                inputs,
                                outputs: node.outputs.clone(),
                                ..*node
                            }),
                            false => graph.add(node.op.clone(), &inputs)?,
                        });
                        copies.1[index] = copies.0.len() as u32;
                        path.pop();
                    }
                }
            }
        }
        graph.outputs = self.outputs.iter().flat_map(|&root| copy_of(&copies, root)).collect();
        graph.updates = self.updates.iter().flat_map(|&root| copy_of(&copies, root)).collect();
        Ok(graph)
    }
}
