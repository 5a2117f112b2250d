//! The ops that take a row of floats at a time. Their inputs have contiguous rows, and their outputs are dense.

use lanecast_ir::{self as ir, NormKind};

use crate::math::exp_of_negative;
use crate::vector::{Vector, fill, total};
use crate::{Rows, Size, Tensor};

pub struct Norm {
    pub attrs: ir::Norm,
    pub x: Tensor,
    /// What is added to `x` first, and where that sum goes.
    pub added: Option<(Tensor, *mut f32)>,
    /// The norm weight and the bias.
    pub affine: [Option<*const f32>; 2],
    pub out: *mut f32,
}

impl Norm {
    pub(crate) fn size(&self) -> Size {
        Rows::of(&self.x).size(24)
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        let rows = Rows::of(&self.x);
        let width = rows.width;
        for row in rows.of_task(task) {
            let mut x = self.x.row::<f32>(row);
            if let Some((other, sums)) = &self.added {
                let other = other.row::<f32>(row);
                fill!(V, sums.add(row * width), width, |at| V::load(x.add(at)) + V::load(other.add(at)));
                x = sums.add(row * width);
            }
            let sum = if self.attrs.kind == NormKind::Layer { total!(V, width, |at| V::load(x.add(at))) } else { 0.0 };
            let mean = V::float((sum / width as f64) as f32);
            let squares = total!(V, width, |at| {
                let centred = V::load(x.add(at)) - mean;
                centred * centred
            });
            let count = if self.attrs.kind == NormKind::L2 { 1.0 } else { width as f64 };
            let factor = V::float(1.0 / ((squares / count) as f32 + self.attrs.epsilon.0).sqrt());
            fill!(V, self.out.add(row * width), width, |at| {
                let y = (V::load(x.add(at)) - mean) * factor;
                match self.affine {
                    [Some(weight), Some(bias)] => y.mul_add(V::load(weight.add(at)), V::load(bias.add(at))),
                    [Some(weight), None] => y * V::load(weight.add(at)),
                    _ => y,
                }
            });
        }
    }
}

pub struct Softmax {
    pub x: Tensor,
    pub is_log: bool,
    pub out: *mut f32,
}

/// NaN is passed over.
#[inline(always)]
pub(crate) unsafe fn peak<V: Vector>(x: *const f32, count: usize, least: f32) -> f32 {
    let mut peak = V::float(least);
    for at in (0..count).step_by(V::LANES) {
        peak = V::first(count - at).select(peak.at_least(V::load(x.add(at))), peak);
    }
    peak.greatest()
}

impl Softmax {
    pub(crate) fn size(&self) -> Size {
        Rows::of(&self.x).size(64)
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        let rows = Rows::of(&self.x);
        let width = rows.width;
        for row in rows.of_task(task) {
            let x = self.x.row::<f32>(row);
            let out = self.out.add(row * width);
            let peak = V::float(peak::<V>(x, width, f32::NEG_INFINITY));
            fill!(V, out, width, |at| exp_of_negative(V::load(x.add(at)) - peak));
            if self.is_log {
                // The peak's own one is kept apart, or a sure choice's tiny loss would be rounded away.
                let ones = total!(V, width, |at| V::load(out.add(at)).floor());
                let rest = total!(V, width, |at| V::load(out.add(at)) - V::load(out.add(at)).floor());
                let offset = V::float((ones - 1.0 + rest).ln_1p() as f32);
                fill!(V, out, width, |at| V::load(x.add(at)) - peak - offset);
            } else {
                let mass = total!(V, width, |at| V::load(out.add(at)));
                fill!(V, out, width, |at| V::load(out.add(at)) / V::float(mass as f32));
            }
        }
    }
}

pub struct Rope {
    pub attrs: ir::Rope,
    /// `[batch, heads, tokens, width]`
    pub x: Tensor,
    /// The cosines and the sines, as `[batch, tokens, angles]`.
    pub tables: [Tensor; 2],
    /// As `x`, with any strides but the last.
    pub out: Tensor,
}

impl Rope {
    /// Each is all heads of one token.
    fn tokens(&self) -> Rows {
        Rows { count: self.x.size(0) * self.x.size(2), width: self.x.size(1) * self.x.size(3) }
    }

    pub(crate) fn size(&self) -> Size {
        self.tokens().size(16)
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        let pairs = self.attrs.pairs(self.tables[0].width());
        let rest = self.x.width() - 2 * pairs;
        for index in self.tokens().of_task(task) {
            let [batch, token] = [index / self.x.size(2), index % self.x.size(2)];
            let [cos, sin] = [0, 1].map(|table| self.tables[table].at::<f32, 2>([batch, token]));
            for head in 0..self.x.size(1) {
                let x = self.x.at::<f32, 3>([batch, head, token]);
                let out = self.out.at::<f32, 3>([batch, head, token]);
                if self.attrs.interleaved {
                    for pair in 0..pairs {
                        let [a, b] = x.add(2 * pair).cast::<[f32; 2]>().read();
                        let [first, second] = if self.attrs.per_column { [2 * pair, 2 * pair + 1] } else { [pair; 2] };
                        out.add(2 * pair).write(a * *cos.add(first) - b * *sin.add(first));
                        out.add(2 * pair + 1).write(b * *cos.add(second) + a * *sin.add(second));
                    }
                } else {
                    let second = if self.attrs.per_column { pairs } else { 0 };
                    fill!(V, out, pairs, |at| {
                        V::load(x.add(at)) * V::load(cos.add(at)) - V::load(x.add(pairs + at)) * V::load(sin.add(at))
                    });
                    fill!(V, out.add(pairs), pairs, |at| {
                        V::load(x.add(pairs + at)) * V::load(cos.add(second + at))
                            + V::load(x.add(at)) * V::load(sin.add(second + at))
                    });
                }
                fill!(V, out.add(2 * pairs), rest, |at| V::load(x.add(2 * pairs + at)));
            }
        }
    }
}
