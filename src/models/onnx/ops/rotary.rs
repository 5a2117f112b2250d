//! RotaryEmbedding in both domains, on the one Rope op.

use super::gather::take;
use super::{Operator, microsoft, standard};
use crate::error::{Result, ensure};
use crate::graph::{DType, Dim, Expr, Op, Value, dims};
use crate::models::onnx::call::{Call, Outputs, fixed, one};
use crate::models::onnx::decoder::step_positions;

pub const OPS: &[Operator] = &[
    standard("RotaryEmbedding", standard_rotary),
    microsoft("RotaryEmbedding", microsoft_rotary).note("Not `is_packed_batching`"),
];

/// The rows of the tables for `positions`, which come from `input`.
pub fn rows_at(call: &mut Call, tables: [Value; 2], input: usize, positions: Value) -> Result<[Value; 2]> {
    let [rows, _] = call.axes(tables[0])?;
    call.expect_shape(tables[1], "sine table", call.graph.shape(tables[0]))?;
    let is_step = call.graph.source(positions) == step_positions(call.graph)?;
    if !is_step {
        call.check(input, positions, Dim::ZERO, &rows)?;
    }
    let [cos, sin] = tables
        .map(|table| if is_step { call.graph.at_positions(table) } else { take(call.graph, table, 0, positions) });
    Ok([cos?, sin?])
}

/// `[batch, heads, tokens, width]` from that or from `[batch, tokens, heads * width]`.
fn by_heads(call: &mut Call, x: Value, heads: usize) -> Result<Value> {
    if call.graph.rank(x) == 4 { Ok(x) } else { call.graph.split_heads(x, heads) }
}

/// Rotates `heads`, and gives them back the rank of `x`.
fn rotate(call: &mut Call, x: Value, heads: Value, mut tables: [Value; 2]) -> Outputs {
    if let Some(rotated) = call.count("rotary_embedding_dim", 0)?.filter(|&rotated| rotated > 0) {
        for table in &mut tables {
            let last = call.shape(*table, 1)?.len() - 1;
            *table = call.graph.slice(*table, last, 0, rotated / 2)?;
        }
    }
    let rope = Op::Rope { interleaved: call.flag("interleaved", false)? };
    let y = call.graph.add(rope, &[heads, tables[0], tables[1]])?;
    one(if call.graph.rank(x) == 4 { y } else { call.graph.join_heads(y)? })
}

fn standard_rotary(call: &mut Call) -> Outputs {
    let ([x, cos, sin], count) = (call.values()?, call.count("num_heads", 0)?.unwrap_or(0));
    let (heads, mut tables) = (by_heads(call, x, count)?, [cos, sin]);
    if call.has(3) {
        let positions = call.integers(3)?;
        tables = rows_at(call, tables, 3, positions)?;
    }
    rotate(call, x, heads, tables)
}

fn microsoft_rotary(call: &mut Call) -> Outputs {
    let (x, mut positions, tables) = (call.value(0)?, call.integers(1)?, [call.value(2)?, call.value(3)?]);
    call.only("is_packed_batching", 0)?;
    let scale = call.float_or("scale", 1.0)?;
    ensure!(scale == 1.0, UnsupportedOp, "scale={scale} is not supported; 1 is");
    let ([_, pairs], width) = (call.axes(tables[0])?, call.shape(x, 3)?.swap_remove(2));
    let count = match call.count("num_heads", 0)? {
        Some(count @ 1..) => count,
        _ => fixed(&width.checked_div(&(pairs * 2)).unwrap_or_default()).unwrap_or(0),
    };
    let heads = by_heads(call, x, count)?;
    if call.graph.rank(positions) < 2 {
        let (first, tokens) = (call.graph.reshape(positions, &[])?, call.graph.shape(heads)[2].clone());
        positions = call.graph.tabulate(DType::I64, &dims![tokens], first + Expr::index(0))?;
    }
    let tables = rows_at(call, tables, 1, positions)?;
    rotate(call, x, heads, tables)
}
