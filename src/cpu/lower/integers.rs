//! The factors of matmuls and convolutions of integers, several to a word.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, Formula, Math, Value};
use lanecast_simd::{Bias, Layout, MatMul, Narrow, Product, Right, Tensor};

use super::matmul::plain;
use super::{Planner, misfit};
use crate::weights::{Packing, Stored};

impl Planner<'_> {
    /// A matrix times a weight of bytes.
    pub fn times_bytes(&mut self, inputs: &[Value], stored: &Stored, out: &Tensor) -> Result<()> {
        let Packing::Panels(panels) = stored.packing else { return Err(misfit()) };
        let x = self.rows(inputs[0])?;
        let first = stored.buffer.first();
        let (product, bias) = match panels.layout {
            Layout::Bytes => (Product::Bytes, Bias::Shifts(first.wrapping_add(stored.bytes).cast())),
            _ => (Product::Pairs, Bias::None),
        };
        let left = self.allocate(DType::U32, &[x.size(0), Narrow::words(product, x.width())])?;
        let shift = if self.model.graph.dtype(inputs[1]).is_signed() { 128 } else { 0 };
        self.push(Narrow { x, product, shift, out: left.first.cast() });
        let job = plain(product, &left, Right::Panels(first, panels.layout), out);
        self.multiply(MatMul { depth: panels.depth, bias, ..job }, true);
        Ok(())
    }

    /// Each two neighbours on an axis as one word, within each of that axis's `groups`. `number` is for `once`.
    pub fn in_pairs(&mut self, value: Value, number: usize, axis: usize, groups: usize) -> Result<Tensor> {
        self.once(self.is_constant(value), number, |own| {
            let x = own.tensor(value)?;
            let mut shape = x.shape();
            let members = shape[axis] / groups;
            let by_groups = |members| {
                [shape[..axis].iter().product::<usize>() * groups, members, shape[axis + 1..].iter().product()]
            };
            let x = match x.reshape(&by_groups(members)) {
                Some(x) => x,
                None => own.copied(&x)?.reshape(&by_groups(members)).ok_or_else(misfit)?,
            };
            let out = own.allocate(DType::I32, &by_groups(members.div_ceil(2)))?;
            let pair = |[x]: [Value; 1]| {
                let first = Expr::index(1) * 2;
                let at = |member: &Expr| x.at([&Expr::index(0), member, &Expr::index(2)]);
                (at(&first) & 0xffff) | (&first + 1).less(members as i32).select(at(&(&first + 1)) << 16, 0)
            };
            own.map(&Formula::of([DType::I32], DType::I32, pair)?, vec![x], &out)?;
            shape[axis] = groups * members.div_ceil(2);
            out.reshape(&shape).ok_or_else(misfit)
        })
    }
}
