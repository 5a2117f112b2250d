//! The geometry of a sliding window, which convolutions and pools share.

use lanecast_base::{Result, ensure};
use lanecast_ir::{Dim, Expr, Math};

use crate::call::{Call, known, quotient};

#[derive(Clone, Copy, PartialEq)]
pub enum WindowOp {
    Convolution,
    Pool,
}

/// One spatial axis.
pub struct SlidingWindow {
    pub taps: Dim,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before and after the input.
    pub pads: [Dim; 2],
    pub input: Dim,
    pub output: Dim,
}

/// A list with `count` entries, each `default` if it is not there.
pub fn per_axis(call: &mut Call, name: &str, count: usize, default: usize) -> Result<Vec<usize>> {
    let list = call.counts(name, default)?.filter(|list| !list.is_empty()).unwrap_or(vec![default; count]);
    ensure!(list.len() == count, InvalidModel, "its attribute {name} is {list:?}, where {count} numbers are needed");
    Ok(list)
}

pub fn automatic_padding(call: &mut Call) -> Result<&'static str> {
    call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])
}

/// The odd element goes at the end if `upper`.
pub fn halves(total: &Dim, upper: bool) -> Result<[Dim; 2]> {
    let smaller = Dim::int(known(total)? / 2);
    Ok(if upper { [smaller.clone(), total - smaller] } else { [total - &smaller, smaller] })
}

impl SlidingWindow {
    /// Reads the strides, dilations and pads. The outputs are left at zero.
    pub fn declared(call: &mut Call, input: &[Dim], taps: &[Dim]) -> Result<Vec<Self>> {
        let rank = input.len();
        ensure!(taps.len() == rank, InvalidModel, "a kernel of {taps:?} does not fit an input of {input:?}");
        ensure!(taps.iter().all(|taps| Dim::ONE.at_most(taps)), InvalidModel, "its kernel of {taps:?} is empty");
        let strides = per_axis(call, "strides", rank, 1)?;
        let dilations = per_axis(call, "dilations", rank, 1)?;
        let pads = per_axis(call, "pads", 2 * rank, 0)?;
        let window = |axis: usize| Self {
            taps: taps[axis].clone(),
            stride: strides[axis],
            dilation: dilations[axis],
            pads: [pads[axis].into(), pads[rank + axis].into()],
            input: input[axis].clone(),
            output: Dim::ZERO,
        };
        Ok((0..rank).map(window).collect())
    }

    /// As `declared`, with automatic padding applied and the outputs counted.
    pub fn sliding(call: &mut Call, input: &[Dim], taps: &[Dim], kind: WindowOp) -> Result<Vec<Self>> {
        let mut windows = Self::declared(call, input, taps)?;
        let padding = automatic_padding(call)?;
        let rounds_up = kind == WindowOp::Pool && call.flag("ceil_mode", false)?;
        for window in &mut windows {
            let extent = window.extent();
            let stride = window.stride;
            if padding.starts_with("SAME") {
                // It is negative where the stride is longer than the kernel. A pool then starts within its input.
                let total = quotient(&(&window.input - 1), stride)? * stride + &extent - &window.input;
                let total = if kind == WindowOp::Pool { total } else { call.max(total, Dim::ZERO)? };
                let before = Dim::int((known(&total)? + i64::from(padding == "SAME_LOWER")) / 2);
                window.pads = [before.clone(), total - before];
            } else if padding == "VALID" {
                window.pads = [Dim::ZERO; 2];
            }
            let room = &window.input + &window.pads[0] + &window.pads[1] - extent;
            // onnxruntime rounds toward zero, so a pool that overhangs its input by less than a stride has one window.
            let overhangs = kind == WindowOp::Pool && !call.at_most(&Dim::ZERO, &room)?;
            window.output = quotient(&(room + if rounds_up || overhangs { stride - 1 } else { 0 }), stride)? + 1;
            // Rounding up may not add a window that starts past the input.
            if rounds_up && call.at_most(&(&window.input + &window.pads[0]), &((&window.output - 1) * stride))? {
                window.output = &window.output - 1;
            }
            let fits =
                call.at_most(&usize::from(kind == WindowOp::Convolution).into(), &window.output)? || window.input.is(0);
            ensure!(fits, InvalidModel, "its kernel of {taps:?} is larger than its padded input of {input:?}");
        }
        Ok(windows)
    }

    pub fn extent(&self) -> Dim {
        (&self.taps - 1) * self.dilation + 1
    }

    /// Whether each window that passes an edge of the input has a tap on it, and none is longer than the input.
    pub fn has_its_edges(&self, call: &Call) -> bool {
        let last_start = (&self.output - 1) * self.stride - &self.pads[0];
        let pairs = [(&self.pads[0] + 1, &self.taps), (last_start + 1, &self.input), (self.extent(), &self.input)];
        self.dilation == 1 && pairs.iter().all(|(low, high)| call.at_most(low, high).unwrap_or(false))
    }

    /// The input coordinate that a tap of an output meets.
    pub fn source(&self, output: &Expr, tap: impl Into<Expr>) -> Expr {
        output * Dim::from(self.stride) + tap.into() * Dim::from(self.dilation) - &self.pads[0]
    }

    /// How many taps of an output meet coordinates below `limit`.
    pub fn taps_below(&self, output: &Expr, limit: Dim) -> Expr {
        ((-self.source(output, 0) + (limit + self.dilation - 1)) / Dim::from(self.dilation)).limited(0, &self.taps)
    }
}

pub fn outputs(windows: &[SlidingWindow]) -> Vec<Dim> {
    windows.iter().map(|window| window.output.clone()).collect()
}
