//! Which graphs may round their activations.

use lanecast_ir::{DType, Graph, Node, Op};
use lanecast_kernels::Arithmetic;

/// Only one whose caches are as coarse, or that has none and has leave or is of f16 itself.
pub fn may_round(graph: &Graph) -> bool {
    has_coarse_caches(graph).unwrap_or_else(|| graph.may_round || has_half_activations(graph))
}

pub fn allowed(graph: &Graph, offered: Arithmetic) -> Arithmetic {
    if !may_round(graph) {
        return Arithmetic::default();
    }
    // What int8 costs is known only of decoders.
    Arithmetic { int8: offered.int8 && has_coarse_caches(graph).is_some(), ..offered }
}

/// `None` if it has no cache.
fn has_coarse_caches(graph: &Graph) -> Option<bool> {
    let is_coarse =
        |node: &Node| if let Op::State { storage, .. } = *node.op { Some(storage.is_coarse()) } else { None };
    graph.nodes().iter().filter_map(is_coarse).reduce(|a, b| a && b)
}

pub fn has_half_activations(graph: &Graph) -> bool {
    let is_heavy = |op: &Op| matches!(op, Op::MatMul(_) | Op::Experts { .. } | Op::Attention(_));
    let mut heavy = graph
        .nodes()
        .iter()
        .filter(|node| if let Op::WithEpilogue(fused) = &*node.op { is_heavy(&fused.op) } else { is_heavy(&node.op) });
    heavy.all(|node| graph.dtype(node.inputs[0]) == DType::F16)
}
