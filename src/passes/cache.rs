//! Rewrites around the KV cache.

use super::Sweep;
use crate::graph::{Op, TOKEN_AXIS, Value};

/// `concat(state, x)` that becomes the state again: write only `x`, in place.
pub fn kv_cache(sweep: &mut Sweep, joined: Value) -> Option<()> {
    let [state, x] = sweep.operands(joined, |op| *op == Op::Concat { axis: TOKEN_AXIS })?;
    let &Op::State { index, .. } = sweep.graph.op(state) else { return None };
    (sweep.graph.updates[index] == joined).then_some(())?;
    sweep.replace([joined], |graph| Ok([graph.add(Op::Append, &[state, x])?]))
}

/// Both rotations and both cache writes before an attention, as one op.
pub fn rope_cache(sweep: &mut Sweep, attention: Value) -> Option<()> {
    let outputs @ [rotated_q, keys, values] = sweep.operands(attention, |op| matches!(op, Op::Attention { .. }))?;
    let rope @ &Op::Rope { interleaved } = sweep.graph.op(rotated_q) else { return None };
    let [past_keys, rotated_k] = sweep.operands(keys, |op| *op == Op::Append)?;
    let [past_values, v] = sweep.operands(values, |op| *op == Op::Append)?;
    let [q, cos, sin] = sweep.operands(rotated_q, |_| true)?;
    let [k, k_cos, k_sin] = sweep.operands(rotated_k, |op| op == rope)?;

    let graph = &sweep.graph;
    let alike = [cos, sin] == [k_cos, k_sin] && graph.ty(k) == graph.ty(v) && keys != values;
    // Were an output read on the way to another's input, the fused node would depend on itself.
    let only_attended = outputs.iter().all(|&output| sweep.users(output).eq([attention]));
    (alike && only_attended && sweep.is_private(rotated_k)).then_some(())?;
    sweep.replace(outputs, |graph| {
        let fused = graph.add(Op::RopeAppend { interleaved }, &[q, k, v, cos, sin, past_keys, past_values])?;
        Ok([0, 1, 2].map(|port| fused.port(port)))
    })
}
