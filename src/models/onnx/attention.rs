//! GroupQueryAttention, as the Rope, Concat and Attention ops that it stands for.

use super::call::{Call, Operand, Outputs};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Dim, Op, TOKEN_AXIS, Value};

pub fn group_query_attention(call: &mut Call) -> Outputs {
    refuse_variants(call)?;
    let [mut q, mut k, v] = heads(call)?;
    let (last, total) = (call.dims(5)?, call.dims(6)?);
    let whole = last == [Dim::total() - 1] && total == [Dim::total()];
    ensure!(whole, UnsupportedOp, "its sequence lengths {last:?} and {total:?} must be those of the attention mask");

    let rope = Op::Rope { interleaved: call.int("rotary_interleaved")? == Some(1) };
    if call.int("do_rotary")? == Some(1) {
        let (cos, sin) = (call.value(7)?, call.value(8)?);
        let (cos, sin) = (call.graph.at_positions(cos)?, call.graph.at_positions(sin)?);
        q = call.graph.add(rope.clone(), &[q, cos, sin])?;
        k = call.graph.add(rope, &[k, cos, sin])?;
    }
    let (keys, values) = (present(call, 3, k)?, present(call, 4, v)?);
    let by_width = 1.0 / (call.graph.ty(q).width().unwrap_or(1) as f32).sqrt();
    let scale = call.float("scale")?.filter(|&scale| scale != 0.0).unwrap_or(by_width);
    let output = call.graph.attend([q, keys, values], scale)?;
    Ok([output, keys, values].map(|value| Some(Operand::Value(value))).into())
}

fn refuse_variants(call: &mut Call) -> Result<()> {
    call.only("local_window_size", -1)?;
    call.only("qk_output", 0)?;
    ensure!(call.int("smooth_softmax")? != Some(1), UnsupportedOp, "smooth_softmax is not supported");
    ensure!(call.float("softcap")?.unwrap_or(0.0) == 0.0, UnsupportedOp, "softcap is not supported");
    for name in ["k_quant_type", "v_quant_type"] {
        ensure!(call.text(name)?.is_none_or(|kind| kind == "NONE"), UnsupportedOp, "{name} is not supported");
    }
    Ok(())
}

/// Queries, keys and values as `[batch, heads, tokens, width]`, from three inputs or from one.
fn heads(call: &mut Call) -> Result<[Value; 3]> {
    let (heads, kv_heads) = (call.size("num_heads")?, call.size("kv_num_heads")?);
    let [q, k, v] = if call.has(1) {
        [(0, heads), (1, kv_heads), (2, kv_heads)].map(|(input, count)| {
            let x = call.value(input)?;
            call.graph.split_heads(x, count)
        })
    } else {
        let packed = call.value(0)?;
        let all = call.graph.split_heads(packed, kv_heads.saturating_mul(2).saturating_add(heads))?;
        [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
            .map(|(first, count)| call.graph.slice(all, 1, first, count))
    };
    Ok([q?, k?, v?])
}

/// The past at `input`, followed by `x`.
fn present(call: &mut Call, input: usize, x: Value) -> Result<Value> {
    let Operand::Past { index, shape, storage } = call.operand(input)? else {
        bail!(UnsupportedOp, "its input {input} must be a past input of the graph");
    };
    let own = call.graph.shape(x);
    if [1, 3].iter().any(|&axis| shape.get(axis).copied().flatten().is_some_and(|size| !own[axis].is(size))) {
        return Err(error!(InvalidModel, "its past is declared as {shape:?}, which does not fit {own:?}"));
    }
    let past = call.graph.state_for(x, index, storage)?;
    call.graph.add(Op::Concat { axis: TOKEN_AXIS }, &[past, x])
}
