//! The place of each value while a program is written, and the copies that a layout needs.

use std::collections::HashMap;

use super::{Kept, Size};
use crate::graph::{DType, Dim, Formula, Graph, Op, Type, Value, View, dims};
use crate::kernels::{self, BufferId, Dispatch, Target, Tensor};

pub struct Lowering<'a> {
    pub graph: &'a Graph,
    pub target: Target,
    pub kept: &'a mut Kept,
    /// A cache that is too large for a binding has one for each run of its heads. All else has one.
    pub places: HashMap<Value, Vec<Tensor>>,
    /// The slots of each expert, for the choices that have been grouped.
    pub groups: HashMap<Value, Tensor>,
    pub dispatches: Vec<Dispatch>,
    pub scratch: Vec<Size>,
}

impl Lowering<'_> {
    pub fn place(&mut self, value: Value) -> Tensor {
        match self.graph.op(value) {
            Op::Constant { weight, ty } => self.kept.plain(weight, ty),
            Op::Literal { values, .. } => self.kept.literal(values, self.graph.ty(value)),
            _ => match &self.places[&value].clone()[..] {
                [whole] => whole.clone(),
                runs => self.concat(runs, 1, self.graph.ty(value)),
            },
        }
    }

    pub fn concat(&mut self, parts: &[Tensor], axis: usize, ty: &Type) -> Tensor {
        let (y, mut start) = (self.dense(ty.dtype, &ty.shape), Dim::ZERO);
        for part in parts {
            self.copy(part, &y.slice(axis, &start, &part.shape[axis]));
            start = start + &part.shape[axis];
        }
        y
    }

    pub fn places_of(&mut self, values: &[Value]) -> Vec<Tensor> {
        values.iter().map(|&value| self.place(value)).collect()
    }

    pub fn dense(&mut self, dtype: DType, shape: &[Dim]) -> Tensor {
        self.scratch.push(Size::of(Dim::product(shape) * dtype.widened().bytes()));
        Tensor::dense(BufferId::Scratch(self.scratch.len() - 1), dtype.widened(), shape)
    }

    /// More room in the buffer of a value that has just been allocated.
    pub fn after(&mut self, value: &Tensor, shape: &[Dim]) -> Tensor {
        if let BufferId::Scratch(index) = value.buffer {
            self.scratch[index].contents.push((value.count() + Dim::product(shape)) * value.element.bytes());
        }
        Tensor { offset: value.count(), ..Tensor::dense(value.buffer, value.element, shape) }
    }

    /// For `[batch, heads, tokens, width]`: a token's heads lie together, so joining them is free.
    pub fn by_token(&mut self, shape: &[Dim]) -> Tensor {
        Tensor::ordered(self.dense(DType::F32, shape).buffer, DType::F32, shape, &[0, 2, 1, 3])
    }

    pub fn copy(&mut self, from: &Tensor, to: &Tensor) {
        if !to.count().is(0) {
            self.dispatches.push(kernels::map(&Formula::copy(from.element), std::slice::from_ref(from), to));
        }
    }

    pub fn dense_copy(&mut self, x: &Tensor) -> Tensor {
        let y = self.dense(x.element, &x.shape);
        self.copy(x, &y);
        y
    }

    pub fn view(&mut self, x: &Tensor, view: &View) -> Tensor {
        match (x.view(view), view) {
            (Some(viewed), _) => viewed,
            (None, View::Reshape(shape)) => Tensor::dense(self.dense_copy(x).buffer, x.element.widened(), shape),
            (None, _) => unreachable!("only a reshape can need a copy"),
        }
    }

    /// Joins all axes after the first `kept` into one.
    pub fn joined(&mut self, x: &Tensor, kept: usize) -> Tensor {
        let (outer, inner) = x.shape.split_at(kept);
        self.view(x, &View::Reshape([outer, &[Dim::product(inner)]].concat()))
    }

    /// As `[rows, width]`.
    pub fn rows(&mut self, x: &Tensor) -> Tensor {
        let (outer, width) = x.shape.split_at(x.shape.len() - 1);
        self.view(x, &View::Reshape(dims![Dim::product(outer), &width[0]]))
    }

    pub fn flat(&mut self, value: Value) -> Tensor {
        let x = self.place(value);
        self.joined(&x, 0)
    }

    /// Allocates a result. Returns `x` and the result as `[rows, width]`, and the result in its own shape.
    pub fn by_rows(&mut self, x: Value, result: &Type) -> ([Tensor; 2], Tensor) {
        let (x, y) = (self.place(x), self.dense(result.dtype, &result.shape));
        ([self.rows(&x), self.rows(&y)], y)
    }
}
