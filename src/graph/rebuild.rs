//! Copies a graph with some values replaced, leaving out the nodes that nothing needs.

use std::collections::HashMap;

use super::{Graph, Value};
use crate::error::{Result, ensure};

impl Graph {
    /// Every node is added anew, so the copy is type-checked, folded and free of duplicates.
    pub fn rebuild(&self, replacements: &HashMap<Value, Value>) -> Result<Self> {
        let resolve =
            |value: Value| std::iter::successors(Some(value), |value| replacements.get(value).copied()).last();
        let resolve = |value| resolve(value).unwrap_or(value);
        let mut graph = Self { positions: self.positions, guards: self.guards.clone(), ..Self::default() };
        // The first output of each node that has been copied.
        let mut copies: Vec<Option<Value>> = vec![None; self.nodes.len()];
        let copy_of = |copies: &[Option<Value>], value: Value| {
            let value = resolve(value);
            copies[value.node].map(|first| first.port(first.port + value.port)).ok_or(value.node)
        };
        // Depth first without recursion, since a graph can be deeper than the stack.
        let mut path: Vec<usize> = Vec::new();
        for root in self.roots() {
            path.extend(copy_of(&copies, root).err());
            while let Some(&index) = path.last() {
                ensure!(path.len() <= self.nodes.len(), Internal, "a rewrite made the graph cyclic");
                let node = &self.nodes[index];
                match node.inputs.iter().map(|&input| copy_of(&copies, input)).collect::<Result<Vec<_>, _>>() {
                    Err(missing) => path.push(missing),
                    Ok(inputs) => {
                        copies[index] = Some(graph.add(node.op.clone(), &inputs)?);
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
