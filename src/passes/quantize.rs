//! Quantizing at load. It changes results, so it is the caller's choice and not one of the passes.

use std::collections::HashMap;

use crate::encoding::{Conversion, UNIT};
use crate::error::Result;
use crate::graph::{Graph, Op};

/// Converts the float weights of products and lookups. Those whose rows are no whole number of
/// blocks stay as they are, as do norms and position tables.
pub fn quantize(mut graph: Graph, to: Conversion) -> Result<Graph> {
    let mut replacements = HashMap::new();
    for node in graph.nodes().to_vec() {
        let constant = match *node.op {
            Op::MatMul(_) => node.inputs[1],
            Op::Gather => node.inputs[0],
            _ => continue,
        };
        if let Some(weight) =
            graph.stored(constant).filter(|weight| weight.encoding.is_float() && weight.cols % UNIT == 0)
        {
            replacements.insert(constant, graph.matrix(weight.convert(to), graph.ty(constant).dtype)?);
        }
    }
    graph.rebuild(&replacements)
}
