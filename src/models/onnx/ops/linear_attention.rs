//! LinearAttention as its recurrence, a few dispatches for each token.

use super::scatter::zeros;
use super::{Operator, standard};
use crate::error::{Result, ensure};
use crate::graph::{DType, Dim, Expr, Graph, Math, Reducer, Value, dims};
use crate::models::onnx::call::{Call, Outputs, fixed, many};

pub const OPS: &[Operator] = &[standard("LinearAttention", linear_attention).note("Token by token, also for a prompt")];

fn linear_attention(call: &mut Call) -> Outputs {
    let ([q, k, v], past, decay, beta) = (call.values()?, call.optional(3)?, call.optional(4)?, call.optional(5)?);
    let rule = call.choice("update_rule", &["gated_delta", "gated", "delta", "linear"])?;
    let fits = [decay.is_some(), beta.is_some()] == [rule.contains("gated"), rule.contains("delta")];
    ensure!(fits, InvalidModel, "its inputs decay and beta do not fit the update_rule {rule}");
    let (q_heads, k_heads) = (call.size("q_num_heads")?, call.size("kv_num_heads")?);
    let v_heads = call.count("v_num_heads", 0)?.filter(|&count| count > 0).unwrap_or(k_heads);
    let heads = q_heads.max(v_heads);
    ensure!(
        [q_heads, v_heads].iter().all(|count| count % k_heads == 0),
        InvalidModel,
        "its numbers of heads do not fit together"
    );
    call.ignore(&["chunk_size"]);
    let [q, k, v] = [(q, q_heads), (k, k_heads), (v, v_heads)].map(|(x, count)| call.graph.split_heads(x, count));
    let (q, k, v) = (q?, k?, v?);
    let ([batch, _, tokens, k_width], [.., v_width]) = (&call.axes(q)?, &call.axes::<4>(v)?);
    call.expect_shape(k, "keys", &dims![batch, k_heads, tokens, k_width])?;
    call.expect_shape(v, "values", &dims![batch, v_heads, tokens, v_width])?;
    let scale = call.float("scale")?.filter(|&scale| scale != 0.0).unwrap_or(1.0 / (fixed(k_width)? as f32).sqrt());
    let (shape, dtype) = (dims![batch, v_heads, k_width, v_width], call.graph.dtype(q));
    let mut state = past.map_or_else(|| zeros(call.graph, dtype, &shape), Ok)?;
    call.expect_shape(state, "state", &shape)?;
    let state_type = call.graph.dtype(state);
    let decay = decay.map(|decay| call.graph.split_heads(decay, v_heads)).transpose()?;

    let (graph, mut outputs, mut states) = (&mut *call.graph, Vec::new(), Vec::new());
    let [row, head, i, j] = &std::array::from_fn(Expr::index);
    let own = |count: usize, among: usize| head / Dim::from(among / count);
    for token in 0..fixed(tokens)? {
        let token = &Expr::from(Dim::from(token));
        let key = |at: &Expr| k.at([row, &own(k_heads, v_heads), token, at]);
        if let Some(decay) = decay {
            state = graph.map(state * decay.at([row, head, token, i]).exp())?;
        }
        let mut value = v.at([row, head, token, j]);
        if let Some(beta) = beta {
            let space: [&[Dim]; 2] = [&dims![batch, v_heads, v_width], &dims![k_width]];
            let recalled = graph.reduce(Reducer::Sum, DType::F32, space, state.at([row, head, j, i]) * key(j))?;
            value = (value - recalled.at([row, head, j])) * beta.at([row, token, head]);
        }
        state = graph.map(state + key(i) * value)?;
        let term = q.at([row, &own(q_heads, heads), token, j]) * state.at([row, &own(v_heads, heads), j, i]) * scale;
        outputs.push(graph.reduce(Reducer::Sum, dtype, [&dims![batch, heads, v_width], &dims![k_width]], term)?);
        states.push(state);
    }
    let y = by_token(graph, &outputs, dtype, &dims![batch, tokens, v_width * heads])?;
    let trajectory = [dims![batch, tokens], shape[1..].to_vec()].concat();
    many([
        Some(y),
        Some(state),
        call.wants(2).then(|| by_token(call.graph, &states, state_type, &trajectory)).transpose()?,
    ])
}

fn by_token(graph: &mut Graph, steps: &[Value], dtype: DType, shape: &[Dim]) -> Result<Value> {
    let all = if steps.is_empty() { zeros(graph, dtype, shape)? } else { graph.stack(steps, 1)? };
    graph.reshape(all, shape)
}
