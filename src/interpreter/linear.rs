//! Linear attention, token by token.

use lanecast_ir::LinearAttention;
use ndarray::{ArrayD, Axis, s};

use super::Floats;

/// `shape` is that of the result.
pub fn attention(attrs: &LinearAttention, inputs: &[&Floats], shape: &[usize]) -> Option<Vec<ArrayD<f32>>> {
    let &[q, k, v, past] = inputs.first_chunk()?;
    let [decay, beta, gates] = attrs.optional(inputs);
    let (&[batch, outputs, tokens, _], &[_, heads, k_width, v_width]) = (shape, past.shape()) else { return None };
    let mut y = ArrayD::zeros(shape);
    let mut states = past.to_owned();
    let mut trail = attrs.has_trail.then(|| ArrayD::zeros(&[batch, tokens, heads, k_width, v_width][..]));
    for (row, head, token) in ndarray::indices((batch, heads, tokens)) {
        let mut state = states.slice_mut(s![row, head, .., ..]);
        if let Some(decay) = decay {
            let gated = |input: f32| match gates {
                Some(gates) => gates[[0, head]] * softplus(input + gates[[1, head]]),
                None => input,
            };
            state *= &decay.slice(s![row, head, token, ..]).mapv(|input| gated(input).exp()).insert_axis(Axis(1));
        }
        let key = k.slice(s![row, head * k.shape()[1] / heads, token, ..]);
        let mut update = v.slice(s![row, head, token, ..]).to_owned();
        if let Some(beta) = beta {
            let input = beta[[row, head % beta.shape()[1], token, 0]];
            update =
                (update - key.dot(&state)) * if attrs.squashes_beta { 1.0 / (1.0 + (-input).exp()) } else { input };
        }
        state += &(&key.insert_axis(Axis(1)) * &update);
        for output in head * outputs / heads..(head + 1) * outputs / heads {
            let query = q.slice(s![row, output * q.shape()[1] / outputs, token, ..]);
            y.slice_mut(s![row, output, token, ..]).assign(&(query.dot(&state) * attrs.scale.0));
        }
        trail.iter_mut().for_each(|trail| trail.slice_mut(s![row, token, head, .., ..]).assign(&state));
    }
    Some([y, states].into_iter().chain(trail).collect())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
