//! The ops of a backward pass.

use lanecast_ir::{AttentionForm, GradientOp};
use ndarray::{Array1, ArrayD, ArrayView1, Axis, s};

use super::Array;
use super::matrix::WeightMatrix;

/// `matrix` is the op's weight, if it has one, and `shape` that of its first result.
pub fn apply(op: &GradientOp, matrix: Option<WeightMatrix>, args: &[Array], shape: &[usize]) -> Option<Vec<Array>> {
    match op {
        GradientOp::Recall => Some(vec![args[0].clone()]),
        GradientOp::MatMul { .. } => Some(vec![matmul(&matrix?, args, shape)?.into()]),
        GradientOp::Attention(form) => Some(attention(form, args)?.map(Array::from).into()),
    }
}

fn matmul(matrix: &WeightMatrix, args: &[Array], shape: &[usize]) -> Option<ArrayD<f32>> {
    let dy = args[0].floats()?;
    let experts = args.get(1).and_then(Array::ints).and_then(|choices| choices.as_slice());
    let mut dx = ArrayD::zeros(shape);
    let mut weights = vec![0.0; matrix.weight.cols];
    for (vector, (dy, mut dx)) in dy.rows().into_iter().zip(dx.rows_mut()).enumerate() {
        let first = experts.map_or(0, |experts| experts[vector] as usize * dy.len());
        for (row, &factor) in (first..).zip(dy) {
            matrix.decode_row(row, &mut weights);
            dx.scaled_add(factor, &ArrayView1::from(&weights));
        }
    }
    Some(dx)
}

fn attention(form: &AttentionForm, args: &[Array]) -> Option<[ArrayD<f32>; 3]> {
    let [q, k, v, y, dy] = [0, 1, 2, 3, 4].map(|input| args[input].floats());
    let [q, k, v, y, dy] = [q?, k?, v?, y?, dy?];
    let extras = form.extras.take(&args[5..]);
    let &[batch, heads, queries, _] = q.shape() else { return None };
    let keys = k.shape()[2];
    let mask = extras.mask.and_then(|mask| mask.floats()?.broadcast((batch, heads, queries, keys)));
    let sinks = extras.sinks.and_then(|sinks| sinks.floats()?.broadcast(heads));
    let mut dq = ArrayD::zeros(q.shape());
    let [mut dk, mut dv] = [k, v].map(|x| ArrayD::zeros(&[batch, heads, keys, x.shape()[3]][..]));
    for (row, head, query) in ndarray::indices((batch, heads, queries)) {
        let end = form.after.map_or(keys, |after| keys.min(query + after + 1));
        let reach = form.before.map(|before| if form.is_chunked { query % (before + 1) } else { before });
        let seen = reach.map_or(0, |before| query.saturating_sub(before)).min(end)..end;
        let [k, v] = [k, v].map(|all| all.slice(s![row, head * all.shape()[1] / heads, seen.clone(), ..]));
        let [q, y, dy] = [q, y, dy].map(|all| all.slice(s![row, head, query, ..]));

        let mut scores = k.dot(&q) * form.scale.0;
        let mut slopes = Array1::from_elem(seen.len(), form.scale.0);
        if let Some(cap) = form.softcap {
            slopes *= &scores.mapv(|score| 1.0 - (score / cap.0).tanh().powi(2));
            scores.mapv_inplace(|score| cap.0 * (score / cap.0).tanh());
        }
        mask.inspect(|mask| scores += &mask.slice(s![row, head, query, seen.clone()]));
        let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = scores.fold(sink.max(f32::MIN), |peak, &score| peak.max(score));
        let weights = scores.mapv(|score| (score - peak).exp());
        let weights = &weights / (weights.sum() + (sink - peak).exp()).max(f32::MIN_POSITIVE);

        let of_products = &weights * (v.dot(&dy) - y.dot(&dy)) * slopes;
        dq.slice_mut(s![row, head, query, ..]).assign(&of_products.dot(&k));
        for (all, by_key, by_col) in [(&mut dk, of_products, q), (&mut dv, weights, dy)] {
            all.slice_mut(s![row, head, seen.clone(), ..]).scaled_add(1.0, &(&by_key.insert_axis(Axis(1)) * &by_col));
        }
    }
    Some([dq, dk, dv])
}
