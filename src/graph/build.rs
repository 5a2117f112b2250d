//! Shorthands for building graphs, shared by the architectures, the ONNX importer and the passes.

use super::{Binary, DType, Dim, Expr, Float, Graph, Op, Storage, Symbol, TOKEN_AXIS, Type, Unary, Value, View, dims};
use crate::error::{Result, ensure, error};
use crate::weight::Weight;

impl Graph {
    pub fn constant(&mut self, weight: Weight, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        self.add(Op::Constant { weight, ty: Type { dtype, shape } }, &[])
    }

    pub fn matrix(&mut self, weight: Weight, dtype: DType) -> Result<Value> {
        let shape = dims![weight.rows, weight.cols];
        self.constant(weight, dtype, shape)
    }

    pub fn map(&mut self, expr: Expr, inputs: &[Value]) -> Result<Value> {
        self.add(Op::Map { expr, dtype: self.ty(inputs[0]).dtype }, inputs)
    }

    pub fn unary(&mut self, op: Unary, x: Value) -> Result<Value> {
        self.map(Expr::unary(op), &[x])
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Result<Value> {
        self.map(Expr::binary(op), &[a, b])
    }

    pub fn view(&mut self, x: Value, view: View) -> Result<Value> {
        self.add(Op::View(view), &[x])
    }

    pub fn slice(&mut self, x: Value, axis: usize, start: impl Into<Dim>, length: impl Into<Dim>) -> Result<Value> {
        self.view(x, View::Slice { axis, start: start.into(), length: length.into() })
    }

    /// `x` times the transpose of `weight`.
    pub fn project(&mut self, x: Value, weight: Weight) -> Result<Value> {
        let weight = self.matrix(weight, self.ty(x).dtype)?;
        self.add(Op::MatMul { gated: false }, &[x, weight])
    }

    pub fn norm(&mut self, x: Value, gain: Value, epsilon: f32) -> Result<Value> {
        self.add(Op::Norm { epsilon: Float(epsilon) }, &[x, gain])
    }

    /// `[batch, tokens, heads * width]` to `[batch, heads, tokens, width]`.
    pub fn split_heads(&mut self, x: Value, heads: usize) -> Result<Value> {
        let split = match self.shape(x) {
            [batch, tokens, all] => all.checked_div(&heads.into()).map(|width| dims![batch, tokens, heads, width]),
            _ => None,
        };
        let shape = split.ok_or_else(|| error!(InvalidModel, "cannot split {:?} into {heads} heads", self.ty(x)))?;
        let x = self.view(x, View::Reshape(shape))?;
        self.view(x, View::Transpose(vec![0, 2, 1, 3]))
    }

    /// The rows of a position table that belong to this step's tokens.
    pub fn at_positions(&mut self, table: Value) -> Result<Value> {
        let rows = self.shape(table).first().and_then(Dim::fixed);
        ensure!(rows.is_some(), UnsupportedOp, "a position table must have a fixed length, not {:?}", self.ty(table));
        self.positions = self.positions.into_iter().chain(rows).min();
        self.slice(table, 0, Symbol::Past, Symbol::New)
    }

    /// The cache of all earlier steps' `x`, which is `[batch, heads, tokens, width]`.
    pub fn state_for(&mut self, x: Value, index: usize, storage: Storage) -> Result<Value> {
        let mut ty = self.ty(x).clone();
        ty.shape[TOKEN_AXIS] = Symbol::Past.into();
        // Halves are written in pairs, and a pair may not straddle two rows.
        let storage = if ty.width().is_some_and(|width| width % 2 == 0) { storage } else { Storage::F32 };
        self.add(Op::State { index, ty, storage }, &[])
    }

    /// Causal attention of this step's queries, back in the shape `[batch, tokens, heads * width]`.
    pub fn attend(&mut self, [q, k, v]: [Value; 3], scale: f32) -> Result<Value> {
        let op = Op::Attention { scale: Float(scale), causal_offset: Some(Symbol::Past.into()) };
        let heads = self.add(op, &[q, k, v])?;
        let tokens = self.view(heads, View::Transpose(vec![0, 2, 1, 3]))?;
        let shape = self.shape(tokens);
        self.view(tokens, View::Reshape(dims![&shape[0], &shape[1], &shape[2] * &shape[3]]))
    }
}
