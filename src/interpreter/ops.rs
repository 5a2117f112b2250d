//! The ops on floats, written as their definitions read.

use half::{bf16, f16};
use lanecast_base::sort;
use lanecast_io::encoding::UNIT;
use lanecast_ir::{AttentionForm, Bindings, Extras, Norm, NormKind, Rope, Storage};
use ndarray::{Array1, ArrayD, s};

use super::{Array, Floats};

/// What comes back from a cache that `x` is put in.
pub fn stored(x: &Floats, storage: Storage) -> Floats {
    let bits = match storage {
        Storage::F32 => return x.clone(),
        Storage::F16 => return x.mapv(|value| f16::from_f32(value).to_f32()).into(),
        Storage::BF16 => return x.mapv(|value| bf16::from_f32(value).to_f32()).into(),
        Storage::Codes(bits) => bits,
    };
    let mut y = x.to_owned();
    let most = ((1 << (bits - 1)) - 1) as f32;
    for mut row in y.rows_mut() {
        for mut block in row.axis_chunks_iter_mut(ndarray::Axis(0), UNIT) {
            let further =
                |best: f32, &value: &f32| if value.abs() > best.abs() || value.is_nan() { value } else { best };
            let extreme = block.iter().fold(0.0, further);
            let scale = if bits == 8 { extreme.abs() / most } else { extreme / -(most + 1.0) };
            block.mapv_inplace(|value| scale * (value / scale).round_ties_even().min(most));
        }
    }
    y.into()
}

/// The indices of each row's best scores, and their weights.
pub fn route(scores: &Floats, chosen: usize, normalized: bool, shape: &[usize]) -> Option<Vec<Array>> {
    let mut choices = Vec::new();
    let mut weights = Vec::new();
    for row in scores.rows() {
        let order = sort::indices(row.len(), &|a, b| row[b].total_cmp(&row[a]));
        let shares: Vec<f32> = order.iter().map(|&expert| (row[expert] - row[order[0]]).exp()).collect();
        let total: f32 = shares[..if normalized { chosen } else { row.len() }].iter().sum();
        choices.extend(order[..chosen].iter().map(|&expert| expert as i64));
        weights.extend(shares[..chosen].iter().map(|share| share / total));
    }
    Some(vec![ArrayD::from_shape_vec(shape, choices).ok()?.into(), ArrayD::from_shape_vec(shape, weights).ok()?.into()])
}

pub fn softmax(x: &Floats, log: bool) -> ArrayD<f32> {
    let mut y = x.to_owned();
    for mut row in y.rows_mut() {
        let peak = row.fold(f32::NEG_INFINITY, |peak, &value| peak.max(value));
        let mass = row.mapv(|value| f64::from(value - peak).exp()).sum();
        row.mapv_inplace(
            |value| if log { value - peak - mass.ln() as f32 } else { (value - peak).exp() / mass as f32 },
        );
    }
    y
}

pub fn norm(x: &Floats, affine: &[&Floats], attrs: Norm) -> ArrayD<f32> {
    let mut y = x.to_owned();
    for mut row in y.rows_mut() {
        if attrs.kind == NormKind::Layer {
            row -= row.sum() / row.len() as f32;
        }
        let count = if attrs.kind == NormKind::L2 { 1 } else { row.len() };
        row *= 1.0 / (row.dot(&row) / count as f32 + attrs.epsilon.0).sqrt();
        affine.first().inspect(|norm_weight| row *= **norm_weight);
        affine.get(1).inspect(|bias| row += **bias);
    }
    y
}

pub fn rope(x: &Floats, cos: &Floats, sin: &Floats, attrs: Rope) -> Option<ArrayD<f32>> {
    let &[batch, heads, tokens, _] = x.shape() else { return None };
    let angles = *cos.shape().last()?;
    let mut y = x.as_standard_layout().into_owned();
    let cos = cos.broadcast((batch, tokens, angles))?;
    let sin = sin.broadcast((batch, tokens, angles))?;
    let pairs = attrs.pairs(angles);
    let rows = y.as_slice_mut()?.chunks_exact_mut(x.shape()[3].max(1));
    for ((batch, _, token), row) in ndarray::indices((batch, heads, tokens)).into_iter().zip(rows) {
        let [cos, sin] = [&cos, &sin].map(|table| table.slice(s![batch, token, ..]));
        for pair in 0..pairs {
            let (first, second) = if attrs.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let turn = |own: usize, partner: f32| {
                let at = if attrs.per_column { own } else { pair };
                row[own] * cos[at] + partner * sin[at]
            };
            (row[first], row[second]) = (turn(first, -row[second]), turn(second, row[first]));
        }
    }
    Some(y)
}

pub fn attention(
    [q, k, v]: [&Floats; 3],
    attrs: &AttentionForm,
    extras: Extras<&Array>,
    at: Bindings,
    shape: &[usize],
) -> Option<ArrayD<f32>> {
    let mut y = ArrayD::zeros(shape);
    let group = q.shape()[1] / k.shape()[1];
    let keys = k.shape()[2];
    let rows = extras.rows.and_then(|rows| rows.ints()?.broadcast((shape[0], 2)));
    let mask = extras.mask.and_then(|mask| mask.floats()?.broadcast((shape[0], shape[1], shape[2], keys)));
    let [sinks, slopes] = [extras.sinks, extras.slopes].map(|by_head| by_head?.floats()?.broadcast(shape[1]));
    for (batch, head, query) in ndarray::indices((shape[0], shape[1], shape[2])) {
        let (offset, valid) =
            rows.map_or((attrs.offset.at(at), keys as i64), |rows| (rows[[batch, 0]], rows[[batch, 1]]));
        let position = (query as i64 + offset).min(if rows.is_some() { valid - 1 } else { i64::MAX });
        let ahead = if attrs.sees_ahead { at.ahead } else { 0 };
        let end =
            attrs.after.map_or(valid, |after| valid.min(position + (after + ahead) as i64 + 1)).clamp(0, keys as i64);
        let reach =
            attrs.before.map(|before| if attrs.is_chunked { position % (before as i64 + 1) } else { before as i64 });
        let seen = reach.map_or(0, |before| position - before).clamp(0, end) as usize..end as usize;
        let [k, v] = [k, v].map(|cache| cache.slice(s![batch, head / group, seen.clone(), ..]));
        let q = q.slice(s![batch, head, query, ..]);
        let score = |key: usize| k.row(key).dot(&q) * attrs.scale.0;
        let mut scores = Array1::from_shape_fn(seen.len(), score);
        attrs.softcap.inspect(|cap| scores.mapv_inplace(|score| cap.0 * (score / cap.0).tanh()));
        let distances = seen.clone().map(|key| (key as i64 - position).abs() as f32);
        slopes.inspect(|slopes| scores.iter_mut().zip(distances).for_each(|(score, far)| *score -= slopes[head] * far));
        mask.inspect(|mask| scores += &mask.slice(s![batch, head, query, seen.clone()]));
        let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = scores.fold(sink.max(f32::MIN), |peak, &score| peak.max(score));
        let weights = scores.mapv(|score| (score - peak).exp());
        let out = y.slice_mut(s![batch, head, query, ..]).into_slice()?;
        let total = weights.sum() + (sink - peak).exp();
        if total != 0.0 {
            for (weight, value) in weights.iter().zip(v.to_slice()?.chunks_exact(out.len().max(1))) {
                out.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight / total * value);
            }
        }
    }
    Some(y)
}
