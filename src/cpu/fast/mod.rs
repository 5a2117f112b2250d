//! Matmuls with a weight, fit for use: in SIMD, straight on the file's blocks, and natively on all cores.

mod dots;
mod floats;
mod units;

use std::ops::Range;

use dots::{Activations, FEW_TOKENS};
pub use floats::{add_scaled, dot};
use lanecast_io::encoding::Encoding;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};
use units::RowReader;

use super::MatMulMode;
use super::matrix::WeightMatrix;

/// The rows that are decoded at once, and that a thread takes at once.
const PANEL: usize = 96;

/// `[tokens, rows]`.
pub fn multiply(matrix: &WeightMatrix, x: ArrayView2<f32>, rows: Range<usize>) -> Array2<f32> {
    let mut y = Array2::zeros((x.nrows(), rows.len()));
    let packing = matrix.weight.packing(rows);
    let mut first = 0;
    for member in packing.members.iter().filter(|_| !x.is_empty()) {
        let row_bytes = member.encoding.row_bytes(x.ncols());
        let data = &matrix.data[member.index][member.rows.start * row_bytes..member.rows.end * row_bytes];
        let own = if packing.in_turn { s![.., member.index..;2] } else { s![.., first..first + member.rows.len()] };
        y.slice_mut(own).assign(&by_rows(member.encoding, data, x, matrix.matmul_mode).t());
        first += member.rows.len();
    }
    y
}

/// `[rows, tokens]`.
fn by_rows(encoding: Encoding, data: &[u8], x: ArrayView2<f32>, matmul_mode: MatMulMode) -> Array2<f32> {
    let (tokens, cols) = x.dim();
    let row_bytes = encoding.row_bytes(x.ncols());
    let reader = RowReader::of(encoding, cols);
    let x = x.as_standard_layout();
    let x = x.as_slice().unwrap_or_default();
    let mut y = Array2::zeros((data.len() / row_bytes, tokens));
    let results = y.as_slice_mut().unwrap_or_default();

    if let Some(dots) = reader.dots.filter(|_| matmul_mode == MatMulMode::Rounding && tokens <= FEW_TOKENS) {
        let dots = dots(tokens);
        let x = Activations::new(x, tokens, reader.order);
        each_panel(data, row_bytes, results, tokens, &|panel, y| {
            panel
                .chunks_exact(row_bytes)
                .zip(y.chunks_exact_mut(tokens))
                .for_each(|(row, y)| dots(encoding, row, &x, y));
        });
        return y;
    }
    let x = reader.reordered(x);
    each_panel(data, row_bytes, results, tokens, &|panel, y| {
        let rows = panel.chunks_exact(row_bytes);
        if tokens <= FEW_TOKENS {
            let mut weights = vec![0.0; cols];
            for (row, y) in rows.zip(y.chunks_exact_mut(tokens)) {
                (reader.decode)(encoding, row, &mut weights);
                dots::of_floats(&weights, &x, y);
            }
            return;
        }
        let mut weights = Array2::zeros((rows.len(), cols));
        let decoded = weights.as_slice_mut().unwrap_or_default().chunks_exact_mut(cols);
        rows.zip(decoded).for_each(|(row, out)| (reader.decode)(encoding, row, out));
        let x = ArrayView2::from_shape((tokens, cols), &x).expect("x has its size still");
        let mut y = ArrayViewMut2::from_shape((weights.nrows(), tokens), y).expect("a row has a result for each token");
        general_mat_mul(1.0, &weights, &x.t(), 0.0, &mut y);
    });
    y
}

fn each_panel(data: &[u8], row_bytes: usize, y: &mut [f32], tokens: usize, work: &(dyn Fn(&[u8], &mut [f32]) + Sync)) {
    // Less is done sooner than another thread wakes.
    #[cfg(not(target_arch = "wasm32"))]
    if data.len() * tokens >= 1 << 17 {
        use rayon::prelude::*;
        let panels = data.par_chunks(PANEL * row_bytes).zip(y.par_chunks_mut(PANEL * tokens));
        return panels.for_each(|(panel, y)| work(panel, y));
    }
    data.chunks(PANEL * row_bytes).zip(y.chunks_mut(PANEL * tokens)).for_each(|(panel, y)| work(panel, y));
}
