//! The ops, written as their definitions read.

use ndarray::{Array1, Array2, ArrayD, ArrayView1, Axis, s};

use super::Array;
use crate::graph::{Expr, Unary};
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
        indices.iter().all(|index| (0.0..self.weight.rows as f32).contains(index)).then_some(())?;
        self.rows(indices.iter().map(|&index| index as usize), shape)
    }

    pub fn multiply(&self, x: &Array, gated: bool, shape: &[usize]) -> Option<ArrayD<f32>> {
        let Weight { rows, cols, .. } = *self.weight;
        let x = x.as_standard_layout().into_shape_with_order((x.len() / cols, cols)).ok()?;
        let (mut y, mut weights) = (Array2::zeros((x.nrows(), rows)), vec![0.0; cols]);
        for (row, mut column) in y.columns_mut().into_iter().enumerate() {
            self.decode_row(row, &mut weights);
            column.iter_mut().zip(x.rows()).for_each(|(y, x)| *y = x.dot(&ArrayView1::from(&weights)));
        }
        if gated {
            y = y.slice(s![.., ..;2]).mapv(|gate| Unary::Silu.apply(gate)) * y.slice(s![.., 1..;2]);
        }
        y.to_shape(shape).ok().map(|y| y.into_owned())
    }
}

pub fn map(expr: &Expr, args: &[Array], shape: &[usize]) -> Option<ArrayD<f32>> {
    let args: Vec<Vec<f32>> =
        args.iter().map(|arg| Some(arg.broadcast(shape)?.flatten().to_vec())).collect::<Option<_>>()?;
    let values = (0..shape.iter().product()).map(|at: usize| expr.evaluate(&|arg| args[arg][at]));
    ArrayD::from_shape_vec(shape, values.collect()).ok()
}

pub fn concat(axis: usize, parts: &[Array]) -> Option<ArrayD<f32>> {
    ndarray::concatenate(Axis(axis), &parts.iter().map(|part| part.view()).collect::<Vec<_>>()).ok()
}

pub fn norm(x: &Array, gain: &Array, epsilon: f32) -> ArrayD<f32> {
    let mut y = x.to_owned();
    for mut row in y.rows_mut() {
        let factor = 1.0 / (row.dot(&row) / row.len() as f32 + epsilon).sqrt();
        row.iter_mut().zip(gain).for_each(|(value, gain)| *value = *value * factor * gain);
    }
    y
}

pub fn rope(x: &Array, cos: &Array, sin: &Array, interleaved: bool) -> ArrayD<f32> {
    let (mut y, tokens, angles) = (x.to_owned(), cos.shape()[0], cos.shape()[1]);
    for (index, mut row) in y.rows_mut().into_iter().enumerate() {
        for angle in 0..angles {
            let (first, second) = if interleaved { (2 * angle, 2 * angle + 1) } else { (angle, angle + angles) };
            let (cos, sin) = (cos[[index % tokens, angle]], sin[[index % tokens, angle]]);
            (row[first], row[second]) = (row[first] * cos - row[second] * sin, row[second] * cos + row[first] * sin);
        }
    }
    y
}

pub fn attention([q, k, v]: [&Array; 3], scale: f32, causal_offset: Option<usize>, shape: &[usize]) -> ArrayD<f32> {
    let (mut y, group, keys) = (ArrayD::zeros(shape), q.shape()[1] / k.shape()[1], k.shape()[2]);
    for (batch, head, query) in ndarray::indices((shape[0], shape[1], shape[2])) {
        let visible = causal_offset.map_or(keys, |offset| keys.min(query + offset + 1));
        let [k, v] = [k, v].map(|cache| cache.slice(s![batch, head / group, ..visible, ..]));
        let scores: Array1<f32> = k.dot(&q.slice(s![batch, head, query, ..])) * scale;
        let peak = scores.fold(f32::MIN, |peak, &score| peak.max(score));
        let weights = scores.mapv(|score| (score - peak).exp());
        let (mut out, total) = (y.slice_mut(s![batch, head, query, ..]), weights.sum());
        weights.iter().zip(v.rows()).for_each(|(weight, value)| out.scaled_add(weight / total, &value));
    }
    y
}
