//! A KV cache that only sliding-window attention reads is a ring buffer: each token overwrites an old one.

use std::collections::HashMap;

use lanecast_ir::{Bindings, Graph, Op, RareOp, Value};

/// Beside the window and the longest step, room for steps that run past a stop and for cutting back.
pub const SLACK_TOKENS: usize = 128;

#[derive(Default)]
pub struct Rings {
    /// How many tokens each holds, by the index of its state.
    tokens: HashMap<usize, usize>,
    /// How many of those lie outside the window.
    spare: usize,
}

impl Rings {
    pub(super) fn new(graph: &Graph, bounds: Bindings) -> Self {
        let spare = bounds.new + SLACK_TOKENS;
        let rings = graph.nodes().iter().enumerate().filter_map(|(node, it)| {
            let Op::State { index, .. } = *it.op else { return None };
            let tokens = reach(graph, Value { node, port: 0 }, graph.updates[index])?.saturating_add(spare);
            (tokens < bounds.past).then_some((index, tokens))
        });
        Self { tokens: rings.collect(), spare }
    }

    pub(super) fn tokens(&self, state: usize) -> Option<usize> {
        self.tokens.get(&state).copied()
    }

    /// The shortest past whose windows are all still there once `length` tokens have been written.
    pub fn shortest_past(&self, length: usize) -> usize {
        if self.tokens.values().any(|&tokens| length > tokens) { length - self.spare } else { 0 }
    }
}

/// The most tokens of its past that a step reads of a cache. `None` if it may be all.
fn reach(graph: &Graph, state: Value, update: Value) -> Option<usize> {
    let appended_to = match (graph.op(update), update.port) {
        (Op::Append, _) => 0,
        (Op::RopeAppend { .. }, port @ (1 | 2)) => 4 + port,
        _ => return None,
    };
    let reads = |value: Value| {
        let nodes = graph.nodes().iter().enumerate();
        nodes.flat_map(move |(node, it)| {
            (0..it.inputs.len()).filter(move |&input| it.inputs[input] == value).map(move |input| (node, input))
        })
    };
    let is_private = reads(state).eq([(update.node, appended_to)])
        && graph.roots().filter(|root| [state, update].contains(root)).count() == 1;
    let window = |(node, input): (usize, usize)| match &*graph.nodes()[node].op {
        Op::Attention(attrs) if matches!(input, 1 | 2) => lanecast_kernels::reach(attrs),
        Op::Rare(RareOp::SparseAttention { window, .. }) if input == 4 => Some(window - 1),
        _ => None,
    };
    reads(update).map(window).reduce(|a, b| Some(a?.max(b?)))?.filter(|_| is_private)
}
