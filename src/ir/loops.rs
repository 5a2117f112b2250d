//! Loops, which stay in the flat graph so that the passes need not know them.
//!
//! A loop's body is whatever depends on its `Op::Carried` nodes, up to its `Op::Repeat`. So what is the same in every
//! trip is computed once. Loops are not nested.

use std::collections::HashMap;

use lanecast_base::Result;

use super::{Bindings, DType, Dim, GradientOp, Graph, Op, Type, Value};

/// A loop whose body is being built.
pub struct Loop {
    /// The number of the trip, as an I32, and then the other values that go from trip to trip.
    carried: Vec<Value>,
}

impl Loop {
    pub fn trip(&self) -> Value {
        self.carried[0]
    }

    pub fn carried(&self) -> &[Value] {
        &self.carried[1..]
    }
}

impl Graph {
    pub fn begin_loop(&mut self, initial: &[Value]) -> Result<Loop> {
        let zero = self.numbers(DType::I32, &[], [Dim::ZERO])?;
        let id = self.nodes().len();
        let carried = [&zero].into_iter().chain(initial).enumerate();
        let carried = carried.map(|(index, &value)| self.add(Op::Carried { id, index }, &[value]));
        Ok(Loop { carried: carried.collect::<Result<_>>()? })
    }

    /// Gives the last carried values, and then each of `collected` with its trips along a new first axis.
    pub fn end_loop(&mut self, own: Loop, trips: Dim, next: &[Value], collected: &[Value]) -> Result<Vec<Value>> {
        let count = self.map(own.trip() + 1)?;
        let op = Op::Repeat { trips, carried: own.carried.len() };
        let first = self.add(op, &[&own.carried, &[count][..], next, collected].concat())?;
        Ok((1..=next.len() + collected.len()).map(|port| first.port(port)).collect())
    }

    /// For each node, the loop whose body it is in.
    pub fn loops(&self) -> Vec<Option<usize>> {
        let mut loops: Vec<Option<usize>> = Vec::with_capacity(self.nodes().len());
        for node in self.nodes() {
            loops.push(match *node.op {
                Op::Carried { id, .. } => Some(id),
                Op::Repeat { .. } => None,
                _ => node.inputs.iter().find_map(|input| loops[input.node]),
            });
        }
        loops
    }

    /// The nodes in the order to run them in: each loop's carried values, its body and its `Repeat` are together.
    pub fn order(&self) -> Vec<usize> {
        let loops = self.loops();
        let mut bodies: HashMap<usize, Vec<usize>> = HashMap::new();
        let mut order = Vec::with_capacity(loops.len());
        for (index, node) in self.nodes().iter().enumerate() {
            match (&*node.op, loops[index]) {
                (Op::Carried { .. }, _) => continue,
                (_, Some(id)) => {
                    bodies.entry(id).or_default().push(index);
                    continue;
                }
                (Op::Repeat { carried, .. }, _) => {
                    order.extend(node.inputs[..*carried].iter().map(|value| value.node));
                    order.extend(loops[node.inputs[0].node].and_then(|id| bodies.remove(&id)).unwrap_or_default());
                }
                _ => {}
            }
            order.push(index);
        }
        order
    }

    /// For each node, the last node that reads one of its outputs. It is past the end for a root, and for what a
    /// loop's body reads from outside.
    pub fn last_uses(&self) -> Vec<usize> {
        let loops = self.loops();
        let mut last_uses = vec![0; loops.len()];
        for (index, node) in self.nodes().iter().enumerate() {
            for input in &node.inputs {
                let is_read_again = loops[index].is_some() && loops[input.node].is_none();
                last_uses[input.node] = if is_read_again { usize::MAX } else { last_uses[input.node].max(index) };
            }
        }
        self.roots().for_each(|root| last_uses[root.node] = usize::MAX);
        last_uses
    }

    /// The most that its computed values take at one time, if each is freed after the last reader of it or of its views.
    pub fn peak_bytes(&self, at: Bindings) -> u64 {
        let is_view = |op: &Op| matches!(op, Op::View(_) | Op::Gradient(GradientOp::Recall));
        let mut last_uses = self.last_uses();
        for (index, node) in self.nodes().iter().enumerate().rev().filter(|(_, node)| is_view(&node.op)) {
            last_uses[node.inputs[0].node] = last_uses[node.inputs[0].node].max(last_uses[index]);
        }
        let mut freed = vec![0; last_uses.len()];
        let [mut live, mut peak] = [0u64; 2];
        for (index, node) in self.nodes().iter().enumerate() {
            if !is_view(&node.op) && !matches!(*node.op, Op::Constant { .. }) {
                let bytes = |ty: &Type| (Dim::product(&ty.shape) * ty.dtype.widened().bytes()).at(at).max(0) as u64;
                let own = node.outputs.iter().map(bytes).fold(0, u64::saturating_add);
                live = live.saturating_add(own);
                freed.get_mut(last_uses[index]).into_iter().for_each(|freed| *freed = own.saturating_add(*freed));
            }
            peak = peak.max(live);
            live = live.saturating_sub(freed[index]);
        }
        peak
    }
}
