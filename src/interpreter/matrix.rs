//! The ops that read a weight, a row at a time.

use std::ops::Range;

use lanecast_io::weight::Weight;
use lanecast_ir::{Gate, MatMul, Norm, NormKind};
use ndarray::{Array2, ArrayD, ArrayView1, ArrayView2, s};

use super::ops::norm;
use super::{Array, Floats};

pub struct WeightMatrix<'a> {
    pub weight: &'a Weight,
    /// Of each of its members.
    pub data: Vec<&'a [u8]>,
}

impl WeightMatrix<'_> {
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        let (index, row) = self.weight.locate(row);
        let member = &self.weight.members()[index];
        member.encoding.decode_row(&self.data[index][row * member.row_bytes()..][..member.row_bytes()], out);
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

    pub fn multiply(&self, x: &Floats, attrs: MatMul, vectors: &[&Floats], shape: &[usize]) -> Option<ArrayD<f32>> {
        let Weight { rows, cols, .. } = *self.weight;
        let normed = attrs
            .norm
            .zip(vectors.last())
            .map(|(epsilon, norm_weight)| norm(x, &[norm_weight], Norm { epsilon, kind: NormKind::Rms }).into_shared());
        let x = normed.as_ref().unwrap_or(x);
        let x = x.to_shape((x.len() / cols, cols)).ok()?;
        self.times(x.view(), 0..rows, attrs, vectors).to_shape(shape).ok().map(|y| y.into_owned())
    }

    /// `args` are x, the choices and any bias.
    pub fn experts(&self, attrs: MatMul, count: usize, args: &[Array], shape: &[usize]) -> Option<ArrayD<f32>> {
        let height = self.weight.rows / count;
        let bias = Vec::from_iter(args.get(2).and_then(Array::floats));
        let x = args[0].floats()?.broadcast((shape[0], shape[1], self.weight.cols))?;
        let results = x.rows().into_iter().zip(args[1].ints()?).flat_map(|(x, &expert)| {
            let first = expert as usize * height;
            self.times(x.insert_axis(ndarray::Axis(0)), first..first + height, attrs, &bias)
        });
        ArrayD::from_shape_vec(shape, results.collect()).ok()
    }

    fn row_by_row(&self, x: ArrayView2<f32>, rows: Range<usize>) -> Array2<f32> {
        let mut y = Array2::zeros((x.nrows(), rows.len()));
        let mut weights = vec![0.0; self.weight.cols];
        for (row, mut column) in rows.zip(y.columns_mut()) {
            self.decode_row(row, &mut weights);
            column.iter_mut().zip(x.rows()).for_each(|(y, x)| *y = x.dot(&ArrayView1::from(&weights)));
        }
        y
    }

    fn times(&self, x: ArrayView2<f32>, rows: Range<usize>, attrs: MatMul, vectors: &[&Floats]) -> Array2<f32> {
        let mut y = self.row_by_row(x, rows.clone());
        vectors.first().filter(|_| attrs.biased).inspect(|bias| y += &bias.slice(s![rows]));
        if let Some(gate) = attrs.gate {
            let inner = |x: f32| match gate {
                Gate::Silu => x,
                Gate::TanhGelu => (x * x * 0.044715 + 1.0) * x * (2.0 * std::f64::consts::FRAC_2_PI.sqrt()) as f32,
            };
            y = y.slice(s![.., ..;2]).mapv(|x| x * (1.0 / (1.0 + (-inner(x)).exp()))) * y.slice(s![.., 1..;2]);
        }
        y
    }
}
