//! Where each value lies in a buffer while a program is written, and the copies that a layout needs.

use std::collections::HashMap;

use lanecast_ir::{DType, Dim, Formula, Graph, Op, Type, Value, View, dims};
use lanecast_kernels::{BufferId, Dispatch, Target, TensorView};

use super::{BufferSize, PersistentBuffers, Repeat};

pub struct Lowering<'a> {
    pub graph: &'a Graph,
    pub target: Target,
    pub persistent: &'a mut PersistentBuffers,
    /// A cache that is too large for a binding has one for each run of its heads. All else has one.
    pub tensors: HashMap<Value, Vec<TensorView>>,
    /// The tokens of each expert, for the choices that have been grouped.
    pub groups: HashMap<Value, TensorView>,
    pub dispatches: Vec<Dispatch>,
    pub repeats: Vec<Repeat>,
    /// The first dispatch of the loop that is being written.
    pub body_start: usize,
    pub scratch: Vec<BufferSize>,
}

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a Graph, target: Target, persistent: &'a mut PersistentBuffers) -> Self {
        Self {
            graph,
            target,
            persistent,
            tensors: HashMap::new(),
            groups: HashMap::new(),
            dispatches: Vec::new(),
            repeats: Vec::new(),
            body_start: 0,
            scratch: Vec::new(),
        }
    }

    pub fn tensor(&mut self, value: Value) -> TensorView {
        match self.graph.op(value) {
            Op::Constant { weight, ty } => self.persistent.plain(weight, ty),
            Op::Literal { values, .. } => self.persistent.literal(values, self.graph.ty(value)),
            _ => match &self.tensors[&value].clone()[..] {
                [whole] => whole.clone(),
                runs => self.concat(runs, 1, self.graph.ty(value)),
            },
        }
    }

    pub fn concat(&mut self, parts: &[TensorView], axis: usize, ty: &Type) -> TensorView {
        let y = self.dense(ty.dtype, &ty.shape);
        let mut start = Dim::ZERO;
        for part in parts {
            self.copy(part, &y.slice(axis, &start, &part.shape[axis]));
            start = start + &part.shape[axis];
        }
        y
    }

    pub fn tensors_of(&mut self, values: &[Value]) -> Vec<TensorView> {
        values.iter().map(|&value| self.tensor(value)).collect()
    }

    pub fn dense(&mut self, dtype: DType, shape: &[Dim]) -> TensorView {
        self.scratch.push(BufferSize::of(Dim::product(shape) * dtype.widened().bytes()));
        TensorView::dense(BufferId::Scratch(self.scratch.len() - 1), dtype.widened(), shape)
    }

    /// More room in the buffer of a value that has just been allocated.
    pub fn after(&mut self, value: &TensorView, shape: &[Dim]) -> TensorView {
        let element = Dim::from(value.element.bytes());
        let [start, end] = self.beyond(value.buffer, &(value.count() * &element), &(Dim::product(shape) * &element));
        if let BufferId::Scratch(index) = value.buffer {
            self.scratch[index].contents.push(end);
        }
        let offset = start.checked_div(&element).unwrap_or_default();
        TensorView { offset, ..TensorView::dense(value.buffer, value.element, shape) }
    }

    /// For `[batch, heads, tokens, width]`: a token's heads lie together, so joining them is free.
    pub fn by_token(&mut self, shape: &[Dim]) -> TensorView {
        TensorView::ordered(self.dense(DType::F32, shape).buffer, DType::F32, shape, &[0, 2, 1, 3])
    }

    pub fn copy(&mut self, from: &TensorView, to: &TensorView) {
        if !to.count().is(0) {
            self.dispatches.push(lanecast_kernels::map(&Formula::copy(from.element), std::slice::from_ref(from), to));
        }
    }

    pub fn dense_copy(&mut self, x: &TensorView) -> TensorView {
        let y = self.dense(x.element, &x.shape);
        self.copy(x, &y);
        y
    }

    pub fn view(&mut self, x: &TensorView, view: &View) -> TensorView {
        match (x.view(view), view) {
            (Some(viewed), _) => viewed,
            (None, View::Reshape(shape)) => TensorView::dense(self.dense_copy(x).buffer, x.element.widened(), shape),
            (None, _) => unreachable!("only a reshape can need a copy"),
        }
    }

    /// Joins all axes after the first `leading` into one.
    pub fn joined(&mut self, x: &TensorView, leading: usize) -> TensorView {
        let (outer, inner) = x.shape.split_at(leading);
        self.view(x, &View::Reshape([outer, &[Dim::product(inner)]].concat()))
    }

    /// As `[rows, width]`.
    pub fn rows(&mut self, x: &TensorView) -> TensorView {
        let (outer, width) = x.shape.split_at(x.shape.len() - 1);
        self.view(x, &View::Reshape(dims![Dim::product(outer), &width[0]]))
    }

    pub fn flat(&mut self, value: Value) -> TensorView {
        let x = self.tensor(value);
        self.joined(&x, 0)
    }

    /// Allocates a result. Returns `x` and the result as `[rows, width]`, and the result in its own shape.
    pub fn by_rows(&mut self, x: Value, result: &Type) -> ([TensorView; 2], TensorView) {
        let x = self.tensor(x);
        let y = self.dense(result.dtype, &result.shape);
        ([self.rows(&x), self.rows(&y)], y)
    }
}
