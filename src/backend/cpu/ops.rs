//! The ops on floats, written as their definitions read.

use ndarray::{Array1, Array2, ArrayD, ArrayView1, s};

use super::{Array, Floats};
use crate::graph::{Attention, Bindings, Extras, Norm, NormKind, Product, Rope};
use crate::weight::Weight;

pub struct Matrix<'a> {
    pub weight: &'a Weight,
    pub data: &'a [u8],
}

impl Matrix<'_> {
    fn decode_row(&self, row: usize, out: &mut [f32]) {
        let row_bytes = self.weight.row_bytes();
        self.weight.encoding.decode_row(&self.data[row * row_bytes..][..row_bytes], out);
    }

    fn rows(&self, rows: impl Iterator<Item = usize>, shape: &[usize]) -> Option<ArrayD<f32>> {
        let mut values = vec![0.0; shape.iter().product()];
        rows.zip(values.chunks_mut(self.weight.cols)).for_each(|(row, out)| self.decode_row(row, out));
        ArrayD::from_shape_vec(shape, values).ok()
    }

    pub fn decode(&self, shape: &[usize]) -> Option<ArrayD<f32>> {
        self.rows(0..self.weight.rows, shape)
    }

    pub fn gather(&self, indices: &Array, shape: &[usize]) -> Option<ArrayD<f32>> {
        self.rows(indices.ints()?.iter().map(|index| index.rem_euclid(self.weight.rows as i64) as usize), shape)
    }

    pub fn multiply(&self, x: &Floats, form: Product, vectors: &[&Floats], shape: &[usize]) -> Option<ArrayD<f32>> {
        let Weight { rows, cols, .. } = *self.weight;
        let normed = form
            .norm
            .zip(vectors.last())
            .map(|(epsilon, gain)| norm(x, &[gain], Norm { epsilon, kind: NormKind::Rms }).into_shared());
        let x = normed.as_ref().unwrap_or(x);
        let x = x.as_standard_layout().into_shape_with_order((x.len() / cols, cols)).ok()?;
        let (mut y, mut weights) = (Array2::zeros((x.nrows(), rows)), vec![0.0; cols]);
        for (row, mut column) in y.columns_mut().into_iter().enumerate() {
            self.decode_row(row, &mut weights);
            column.iter_mut().zip(x.rows()).for_each(|(y, x)| *y = x.dot(&ArrayView1::from(&weights)));
        }
        vectors.first().filter(|_| form.biased).inspect(|bias| y += **bias);
        if form.gated {
            y = y.slice(s![.., ..;2]).mapv(|gate| gate * (1.0 / (1.0 + (-gate).exp()))) * y.slice(s![.., 1..;2]);
        }
        y.to_shape(shape).ok().map(|y| y.into_owned())
    }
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

pub fn norm(x: &Floats, affine: &[&Floats], form: Norm) -> ArrayD<f32> {
    let mut y = x.to_owned();
    for mut row in y.rows_mut() {
        if form.kind == NormKind::Layer {
            row -= row.sum() / row.len() as f32;
        }
        let count = if form.kind == NormKind::L2 { 1 } else { row.len() };
        row *= 1.0 / (row.dot(&row) / count as f32 + form.epsilon.0).sqrt();
        affine.first().inspect(|gain| row *= **gain);
        affine.get(1).inspect(|bias| row += **bias);
    }
    y
}

pub fn rope(x: &Floats, cos: &Floats, sin: &Floats, form: Rope) -> Option<ArrayD<f32>> {
    let (mut y, angles, &[batch, heads, tokens, _]) = (x.to_owned(), *cos.shape().last()?, x.shape()) else {
        return None;
    };
    let (cos, sin) = (cos.broadcast((batch, tokens, angles))?, sin.broadcast((batch, tokens, angles))?);
    for ((batch, _, token), mut row) in ndarray::indices((batch, heads, tokens)).into_iter().zip(y.rows_mut()) {
        let pairs = form.pairs(angles);
        for pair in 0..pairs {
            let (first, second) = if form.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let turn = |own: usize, partner: f32| {
                let at = [batch, token, if form.per_column { own } else { pair }];
                row[own] * cos[at] + partner * sin[at]
            };
            (row[first], row[second]) = (turn(first, -row[second]), turn(second, row[first]));
        }
    }
    Some(y)
}

pub fn attention(
    [q, k, v]: [&Floats; 3],
    form: &Attention,
    extras: Extras<&Array>,
    at: Bindings,
    shape: &[usize],
) -> Option<ArrayD<f32>> {
    let (mut y, group, keys) = (ArrayD::zeros(shape), q.shape()[1] / k.shape()[1], k.shape()[2]);
    let rows = extras.rows.and_then(|rows| rows.ints()?.broadcast((shape[0], 2)));
    let mask = extras.mask.and_then(|mask| mask.floats()?.broadcast((shape[0], shape[1], shape[2], keys)));
    let sinks = extras.sinks.and_then(|sinks| sinks.floats()?.broadcast(shape[1]));
    for (batch, head, query) in ndarray::indices((shape[0], shape[1], shape[2])) {
        let (offset, valid) =
            rows.map_or((form.offset.at(at), keys as i64), |rows| (rows[[batch, 0]], rows[[batch, 1]]));
        let position = (query as i64 + offset).min(if rows.is_some() { valid - 1 } else { i64::MAX });
        let end = form.after.map_or(valid, |after| valid.min(position + after as i64 + 1)).clamp(0, keys as i64);
        let seen = form.before.map_or(0, |before| position - before as i64).clamp(0, end) as usize..end as usize;
        let [k, v] = [k, v].map(|cache| cache.slice(s![batch, head / group, seen.clone(), ..]));
        let mut scores: Array1<f32> = k.dot(&q.slice(s![batch, head, query, ..])) * form.scale.0;
        form.softcap.inspect(|cap| scores.mapv_inplace(|score| cap.0 * (score / cap.0).tanh()));
        mask.inspect(|mask| scores += &mask.slice(s![batch, head, query, seen.clone()]));
        let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = scores.fold(sink.max(f32::MIN), |peak, &score| peak.max(score));
        let weights = scores.mapv(|score| (score - peak).exp());
        let (mut out, total) = (y.slice_mut(s![batch, head, query, ..]), weights.sum() + (sink - peak).exp());
        if total != 0.0 {
            weights.iter().zip(v.rows()).for_each(|(weight, value)| out.scaled_add(weight / total, &value));
        }
    }
    Some(y)
}
