//! Convolutions, as matmuls of their filters with runs of the padded input. No matrix of patches is ever stored.

use lanecast_base::Result;
use lanecast_ir::{Conv, DType, Value};
use lanecast_simd::{Batch, Bias, Grid, MatMul, Pad, PaddedAxis, Product, Right, Tensor};
use num_integer::Integer;

use super::matmul::plain;
use super::{Planner, misfit};
use crate::model::can_convolve;

/// One spatial axis. Output `o` meets input `o * stride + tap * dilation - padding`.
#[derive(Clone, Copy)]
struct Window {
    outputs: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    padding: i64,
}

impl Window {
    /// The padded axis, and for each tap its phase and its start in that. `is_inner` if the axes before have outputs
    /// too, since the matmul then computes, and drops, all that a phase has beyond the outputs.
    fn padded(self, is_inner: bool) -> (PaddedAxis, Vec<[usize; 2]>) {
        let common = self.stride.gcd(&self.dilation);
        let mut period = (self.stride / common).min(self.taps);
        let extra = |period: usize| ((self.taps - 1) / period).saturating_mul(self.dilation / common);
        if extra(period) > if is_inner { self.outputs / 8 } else { self.outputs.saturating_mul(self.taps) } {
            period = self.taps;
        }
        let phases = (0..period).map(|tap| tap as i64 * self.dilation as i64 - self.padding).collect();
        let taps = (0..self.taps).map(|tap| [tap % period, tap / period * (self.dilation / common)]).collect();
        (PaddedAxis { phases, stride: self.stride, length: self.outputs + extra(period) }, taps)
    }

    /// Of a transposed convolution, the outputs from `phase` on that are a stride apart meet evenly spaced taps. This
    /// gives the plain convolution that they are, its first tap and the step to the next.
    fn phase(self, phase: usize) -> (Self, usize, isize) {
        let common = self.stride.gcd(&self.dilation);
        let period = self.stride / common;
        let reach = |tap: usize| phase as i64 + self.padding - tap as i64 * self.dilation as i64;
        let last = (0..self.taps).rev().take(period).find(|&tap| reach(tap) % self.stride as i64 == 0);
        let own = Self {
            outputs: (self.outputs - phase).div_ceil(self.stride),
            taps: last.map_or(0, |last| last / period + 1),
            stride: 1,
            dilation: self.dilation / common,
            padding: last.map_or(0, |last| -reach(last) / self.stride as i64),
        };
        (own, last.unwrap_or(0), -(period as isize))
    }
}

/// What the phases of a convolution share.
struct Operands {
    product: Product,
    /// `[batch, channels, d, h, w]`, dense.
    x: Tensor,
    groups: usize,
    bias: Bias,
}

impl Planner<'_> {
    /// `None` leaves it to the interpreter.
    pub fn conv(&mut self, attrs: &Conv, inputs: &[Value], shape: &[usize]) -> Result<Option<Tensor>> {
        let graph = &self.model.graph;
        if !can_convolve(graph, &graph.nodes()[self.node]) {
            return Ok(None);
        }
        let dtype = graph.dtype(inputs[0]).widened();
        let (product, x, filters) = match dtype {
            DType::F32 => (Product::Floats, self.dense(inputs[0])?, self.dense_in(inputs[1], 0)?),
            _ => (Product::Pairs, self.in_pairs(inputs[0], 1, 1, attrs.groups)?, self.in_pairs(inputs[1], 2, 1, 1)?),
        };
        let bias = inputs.get(2).map(|&bias| self.dense(bias)).transpose()?;
        let operands = Operands {
            product,
            x,
            groups: attrs.groups,
            bias: bias.map_or(Bias::None, |it| Bias::ByRow(it.first.cast())),
        };
        let windows = [0, 1, 2].map(|axis| Window {
            outputs: shape[2 + axis],
            taps: filters.size(2 + axis),
            stride: attrs.strides[axis],
            dilation: attrs.dilations[axis],
            padding: attrs.padding[axis].at(self.at),
        });
        let out = self.allocate(dtype, shape)?;
        let is_constant = self.is_constant(inputs[1]);
        if !attrs.transposed {
            let filters = self.once(is_constant, 3, |own| own.made_dense(filters))?;
            return self.convolve(&operands, &filters, windows, &out, true).map(|()| Some(out));
        }
        let [planes, lines, cols] = windows.map(|window| window.stride.min(window.outputs));
        for index in 0..planes * lines * cols {
            let mut own = (filters.clone(), windows, out.clone());
            let mut number = 0;
            for (axis, phase) in [index / cols / lines, index / cols % lines, index % cols].into_iter().enumerate() {
                let (window, tap, step) = windows[axis].phase(phase);
                own.0 = own.0.strided(2 + axis, tap, step, window.taps).ok_or_else(misfit)?;
                own.1[axis] = window;
                own.2 =
                    own.2.strided(2 + axis, phase, windows[axis].stride as isize, window.outputs).ok_or_else(misfit)?;
                // The phase alone does not tell the taps, since the padding may differ between steps.
                number = number * (windows[axis].taps + 1) + if window.taps > 0 { tap + 1 } else { 0 };
            }
            let (filters, windows, out) = own;
            let filters = self.once(is_constant, 4 + number, |own| own.copied(&filters))?;
            let taken = self.taken.len();
            self.convolve(&operands, &filters, windows, &out, false)?;
            self.release_from(taken);
        }
        Ok(Some(out))
    }

    /// `filters` are dense.
    fn convolve(
        &mut self,
        operands: &Operands,
        filters: &Tensor,
        windows: [Window; 3],
        out: &Tensor,
        is_whole: bool,
    ) -> Result<()> {
        let Operands { product, ref x, groups, bias } = *operands;
        let rows = filters.size(0) / groups;
        let depth = filters.count() / filters.size(0);
        // Copying the input for each tap pays only if many filters read it.
        let [planes, lines, cols] = [0, 1, 2].map(|axis| {
            let is_inner = rows >= 32 && windows[..axis].iter().any(|window| window.outputs > 1);
            Window { taps: windows[axis].taps.max(1), ..windows[axis] }.padded(is_inner)
        });
        let axes = [planes.0, lines.0, cols.0];
        let [phases, lengths] =
            [axes.each_ref().map(|axis| axis.phases.len()), axes.each_ref().map(|axis| axis.length)];
        let mut padded =
            x.reshape(&[x.size(0) * x.size(1), 1, 1, 1, x.size(2), x.size(3), x.size(4)]).ok_or_else(misfit)?;
        let is_as_it_is =
            |axis: usize| axes[axis].phases == [0] && axes[axis].stride == 1 && lengths[axis] == x.size(2 + axis);
        if depth > 0 && !(0..3).all(is_as_it_is) {
            let x = padded.transpose(&[0, 4, 5, 6]);
            padded = self.allocate(x.dtype, &[&[x.size(0)][..], &phases, &lengths].concat())?;
            self.push(Pad { x, axes, out: padded.first.cast() });
        }
        let padded = Tensor::dense(padded.first, padded.dtype, &[&[padded.size(0)][..], &phases, &lengths].concat());
        let stride = |axis: usize| padded.stride(axis) as usize;
        let mut taps = vec![0];
        for (axis, own) in [planes.1, lines.1, cols.1].iter().enumerate() {
            let offset = |&[phase, start]: &[usize; 2]| phase * stride(1 + axis) + start * stride(4 + axis);
            taps = taps.iter().flat_map(|before| own.iter().map(move |tap| before + offset(tap))).collect();
        }

        let sizes = windows.map(|window| window.outputs);
        let grid = match is_whole && sizes[1..] == lengths[1..] {
            true => Grid::row(sizes.iter().product()),
            false => Grid {
                sizes,
                pitches: [stride(4), stride(5)],
                strides: [2, 3, 4].map(|axis| out.stride(axis) as usize),
            },
        };
        let channels = x.size(1) / groups * stride(0);
        let [image, filter] = [0, 1].map(|axis| out.stride(axis) as usize);
        let batch = vec![
            Batch { size: x.size(0), right: (groups * channels) as isize, out: image, ..Batch::default() },
            Batch {
                size: groups,
                left: (rows * depth) as isize,
                right: channels as isize,
                out: rows * filter,
                bias: rows,
            },
        ];
        let right = Right::Taps { first: padded.first.cast(), channel: stride(0), taps };
        let left = Tensor::dense(filters.first, filters.dtype, &[rows, depth]);
        self.multiply(
            MatMul { batch, bias, grid, out: (out.first.cast(), filter), ..plain(product, &left, right, out) },
            is_whole,
        );
        Ok(())
    }
}
