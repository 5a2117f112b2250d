//! The usual epilogue, which is not worth interpreting: a residual, and then a ReLU or a clip.

use lanecast_ir::{Binary, DType, Formula, Term};

use crate::Tensor;
use crate::vector::{Vector, fill};

pub struct Rectifier {
    /// It lies as the result does.
    residual: Option<*const f32>,
    bounds: [f32; 2],
}

impl Rectifier {
    /// `None` if the formula is anything else. One of its operands is `out`, which is dense.
    pub fn of(formula: &Formula, operands: &[Tensor], out: &Tensor) -> Option<Self> {
        let steps = formula.steps();
        let mut last = steps.last()?;
        let mut bounds = [f32::NEG_INFINITY, f32::INFINITY];
        for (side, limit) in [(1, Binary::Min), (0, Binary::Max)] {
            if let Term::Binary(op, x, bound) = last.term
                && let Term::Constant(bound) = steps[bound].term
                && op == limit
                && !bound.float().is_nan()
            {
                bounds[side] = bound.float();
                last = &steps[x];
            }
        }
        let first = |term: &Term<usize, usize>| {
            let &Term::Element(input) = term else { return None };
            let x = &operands[input];
            (x.dtype == DType::F32 && x.count() == out.count() && x.is_dense_in(usize::MAX)).then_some(x.first)
        };
        let residual = match last.term {
            Term::Binary(Binary::Add, a, b) => match [first(&steps[a].term)?, first(&steps[b].term)?] {
                [own, other] | [other, own] if own == out.first && other != own => Some(other.cast_const().cast()),
                _ => return None,
            },
            ref term => first(term).filter(|&own| own == out.first).map(|_| None)?,
        };
        Some(Self { residual, bounds })
    }

    /// Of `count` sums, for the elements of `out` from `place` on. Those `ahead` of them come soon.
    #[inline(always)]
    pub(super) unsafe fn store<V: Vector>(&self, sums: *const u32, out: *mut u32, [place, count, ahead]: [usize; 3]) {
        let [least, most] = [V::float(self.bounds[0]), V::float(self.bounds[1])];
        match self.residual {
            Some(residual) => {
                V::prefetch(residual.wrapping_add(place + ahead).cast(), count);
                fill!(V, out.add(place), count, |at| {
                    (V::load(sums.add(at)) + V::load(residual.add(place + at))).at_least(least).at_most(most)
                });
            }
            None => fill!(V, out.add(place), count, |at| V::load(sums.add(at)).at_least(least).at_most(most)),
        }
    }
}
