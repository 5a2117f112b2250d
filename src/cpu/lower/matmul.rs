//! Matmuls with a weight, and of two tensors of floats.

use std::ops::Range;
use std::rc::Rc;

use lanecast_base::Result;
use lanecast_ir::{self as ir, DType, Node, Op, Storage, Value};
use lanecast_simd::{Batch, Bias, Epilogue, FEW_TOKENS, Grid, Job, Layout, MatMul, Product, Right, Round, Tensor};

use super::elements::Common;
use super::{Planner, misfit};
use crate::model::{Facts, has_narrow_factors};
use crate::threads;
use crate::weights::{Packing, Stored};

/// `left` times `right` into `out`, whose last two axes are its rows and columns. It has no bias, and is done once.
pub fn plain(product: Product, left: &Tensor, right: Right, out: &Tensor) -> MatMul {
    let [rows, depth] = [2, 1].map(|back| left.axes[left.axes.len() - back]);
    MatMul {
        product,
        rows: rows.size,
        depth: depth.size,
        left: (left.first.cast(), [rows.stride, depth.stride]),
        right,
        batch: Vec::new(),
        bias: Bias::None,
        out: (out.first.cast(), out.stride(out.axes.len() - 2) as usize),
        grid: Grid::row(out.width()),
        epilogue: Epilogue::None,
        is_few: false,
        block: [0; 2],
    }
}

/// A matmul with one part of a weight, or with each of its experts.
pub struct Projection {
    stored: Rc<Stored>,
    product: Product,
    cols: usize,
    is_few: bool,
    lanes: usize,
    /// The activations as the product takes them.
    left: Tensor,
    bias: Option<Tensor>,
    out: Tensor,
}

impl Projection {
    pub fn job(&self, expert: usize, rows: Range<usize>) -> Result<Job> {
        let right = self.stored.matrix(expert);
        let own = |all: &Tensor| all.clone().slice(0, rows.start, rows.len()).ok_or_else(misfit);
        let bias = self.bias.as_ref().map_or(Bias::None, |all| Bias::ByColumn(all.at([expert * self.stored.rows])));
        let plain = plain(self.product, &own(&self.left)?, right, &own(&self.out)?);
        let grid = Grid { strides: [0, 0, self.out.stride(1) as usize], ..plain.grid };
        Ok(MatMul { depth: self.cols, bias, grid, is_few: self.is_few, ..plain }
            .divide(self.lanes, threads::count())
            .into())
    }
}

impl Planner<'_> {
    /// `is_whole` if it writes all of a dense tensor.
    pub fn multiply(&mut self, job: MatMul, is_whole: bool) {
        self.push(job.divide(self.model.isa.lanes, threads::count()));
        self.can_fuse = is_whole;
    }

    /// Of floats, with contiguous rows.
    pub fn as_matrix(&mut self, x: &Tensor) -> Result<Tensor> {
        let shape = [x.count() / x.width(), x.width()];
        match x.reshape(&shape).filter(|own| own.dtype == DType::F32 && own.is_dense_in(1)) {
            Some(own) => Ok(own),
            None => self.copied(x)?.reshape(&shape).ok_or_else(misfit),
        }
    }

    /// Gives a matrix. Without `is_few`, that follows from the rows of `x`.
    pub fn matmul(&mut self, attrs: ir::MatMul, x: &Tensor, vectors: &[Value], is_few: Option<bool>) -> Result<Tensor> {
        let mut x = self.as_matrix(x)?;
        if let Some((epsilon, &norm_weight)) = attrs.norm.zip(vectors.last()) {
            let norm_weight = self.dense(norm_weight)?;
            x = self.rms_norm(x, epsilon, norm_weight.first.cast())?;
        }
        let is_few = is_few.unwrap_or(x.size(0) <= FEW_TOKENS);
        let bias = vectors.first().copied().filter(|_| attrs.biased);
        self.project(attrs, &x, bias, is_few, |own, projection| {
            own.push(projection.job(0, 0..x.size(0))?);
            Ok(true)
        })
    }

    /// Has `run` plan a projection for each part of the node's weight. That tells whether it has made one job of it.
    pub fn project(
        &mut self,
        attrs: ir::MatMul,
        x: &Tensor,
        bias: Option<Value>,
        is_few: bool,
        run: impl Fn(&mut Self, Projection) -> Result<bool>,
    ) -> Result<Tensor> {
        let Facts { weights: parts, takes_turns, .. } = &self.model.nodes[self.node];
        let width = parts.iter().map(|part| part.rows).sum::<usize>() / if attrs.gate.is_some() { 2 } else { 1 };
        let result = self.allocate(DType::F32, &[x.size(0), width])?;
        let gates = if attrs.gate.is_some() { Some(self.allocate(DType::F32, &result.shape())?) } else { None };
        let mut rounded = None;
        let mut start = 0;
        for (index, stored) in parts.iter().enumerate() {
            let (product, left) = self.activations(x, stored, is_few, &mut rounded)?;
            let out = match &gates {
                Some(gates) => Some(if index == 0 { gates } else { &result }.clone()),
                None if *takes_turns => result.clone().strided(1, index, 2, stored.rows),
                None => result.clone().slice(1, start, stored.rows),
            };
            let out = out.ok_or_else(misfit)?;
            let bias = bias.map(|bias| {
                let all = self.dense(bias)?;
                let count = all.count();
                match takes_turns {
                    true => self.once(self.is_constant(bias), 1 + index, |own| {
                        own.copied(&all.strided(0, index, 2, count / 2).ok_or_else(misfit)?)
                    }),
                    false => all.slice(0, start, count - start).ok_or_else(misfit),
                }
            });
            let lanes = self.model.isa.lanes;
            let bias = bias.transpose()?;
            let projection =
                Projection { stored: stored.clone(), product, cols: x.width(), is_few, lanes, left, bias, out };
            self.can_fuse = run(self, projection)? && stored.rows == width;
            start += stored.rows;
        }
        if let Some((gate, gates)) = attrs.gate.zip(gates) {
            self.in_place(&self.common(Common::Gate(gate))?, vec![gates, result.clone()], &result)?;
        }
        Ok(result)
    }

    /// Rounds them as far as docs/performance.md allows. The parts of a weight mostly share that work, through `last`.
    fn activations(
        &mut self,
        x: &Tensor,
        stored: &Stored,
        is_few: bool,
        last: &mut Option<((Product, i32, bool), Tensor)>,
    ) -> Result<(Product, Tensor)> {
        let (Packing::Strips(strips), Some(storage)) = (stored.packing, self.model.rounding) else {
            return Ok((Product::Floats, x.clone()));
        };
        let takes_bytes =
            !is_few && stored.bears_int8 && Storage::is_coarse(storage) && self.model.isa.largest_byte > 0;
        let product = if takes_bytes { Product::Bytes } else { Product::Pairs };
        let kind = (product, strips.centre, strips.is_halved());
        if let Some((_, rounded)) = last.as_ref().filter(|(own, _)| *own == kind) {
            return Ok((product, rounded.clone()));
        }
        let rounded = self.allocate(DType::U32, &Round::shape(product, x.size(0), x.width()))?;
        self.push(Round { x: x.clone(), product, strips, out: rounded.first.cast() });
        *last = Some((kind, rounded.clone()));
        Ok((product, rounded))
    }

    /// If the node is a matmul by constants, its result for each step, from one reading of the weight.
    pub fn joined_matmuls(&mut self, node: &Node) -> Result<Vec<Tensor>> {
        let operands = if let Op::WithEpilogue(fused) = &*node.op { fused.operands } else { node.inputs.len() };
        let (&Op::MatMul(attrs), [x, _, vectors @ ..]) = (node.op.without_epilogue(), &node.inputs[..operands]) else {
            return Ok(Vec::new());
        };
        let mut parts = Vec::new();
        for step in 0..self.steps.len() {
            self.turn_to(step);
            parts.push(self.tensor(*x)?);
        }
        let rows: Vec<_> = parts.iter().map(|part| part.count() / part.width()).collect();
        if rows.contains(&0) || !vectors.iter().all(|&vector| self.is_constant(vector)) {
            return Ok(Vec::new());
        }
        // A step is rounded as it would be alone.
        for is_few in [true, false] {
            let members: Vec<_> = (0..parts.len()).filter(|&step| (rows[step] <= FEW_TOKENS) == is_few).collect();
            let Some(&first) = members.first() else { continue };
            let all =
                self.allocate(DType::F32, &[members.iter().map(|&step| rows[step]).sum(), parts[first].width()])?;
            let share = |all: &Tensor, member: usize, like: &Tensor| {
                let start = members.iter().take_while(|&&step| step < member).map(|&step| rows[step]).sum();
                let mut shape = like.shape();
                shape[like.axes.len() - 1] = all.width();
                all.clone().slice(0, start, rows[member]).and_then(|own| own.reshape(&shape)).ok_or_else(misfit)
            };
            for &step in &members {
                self.copy(&parts[step], &share(&all, step, &parts[step])?)?;
            }
            let y = self.matmul(attrs, &all, vectors, Some(is_few))?;
            for &step in &members {
                parts[step] = share(&y, step, &parts[step])?;
            }
        }
        self.can_fuse = false;
        Ok(parts)
    }

    /// `None` leaves it to the interpreter.
    pub fn batch_matmul(&mut self, inputs: &[Value], shape: &[usize]) -> Result<Option<Tensor>> {
        let graph = &self.model.graph;
        let dtype = graph.dtype(inputs[0]).widened();
        if !has_narrow_factors(graph, inputs) || self.tensor(inputs[0])?.count() == 0 {
            return Ok(None);
        }
        let out = self.allocate(dtype, shape)?;
        if let Some(stored) = self.model.nodes[self.node].weights.first() {
            return self.times_bytes(inputs, stored, &out).map(|()| Some(out));
        }
        if dtype == DType::F32 && shape.len() == 2 && self.is_constant(inputs[1]) {
            let a = self.dense_in(inputs[0], 0)?;
            let right = Right::Panels(self.in_panels(inputs[1], 1)?.first, Layout::Floats);
            self.multiply(plain(Product::Floats, &a, right, &out), true);
            return Ok(Some(out));
        }
        let (product, a, b) = match dtype {
            DType::F32 => (Product::Floats, self.dense_in(inputs[0], 0)?, self.dense_in(inputs[1], 0)?),
            _ => (
                Product::Pairs,
                self.in_pairs(inputs[0], 1, shape.len() - 1, 1)?,
                self.in_pairs(inputs[1], 2, shape.len() - 2, 1)?,
            ),
        };
        let rank = shape.len() - 2;
        let batch = (0..rank).filter(|&axis| shape[axis] > 1).map(|axis| Batch {
            size: shape[axis],
            left: a.stride(axis),
            right: b.stride(axis),
            out: out.stride(axis) as usize,
            bias: 0,
        });
        let right = Right::Strided(b.first.cast(), [b.stride(rank), b.stride(rank + 1)]);
        self.multiply(MatMul { batch: batch.collect(), ..plain(product, &a, right, &out) }, true);
        Ok(Some(out))
    }
}
