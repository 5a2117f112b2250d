//! What all encoders are made of. A block has a bias, a gate or limits if its file has those tensors.
//!
//! Patches are `[1, patches, width]`, in an order that puts those of a block side by side. To merge is then to reshape.

use super::Encoder;
use super::config::Activation;
use crate::error::{Result, ensure};
use crate::graph::{DType, Dim, Float, Graph, Math, Norm, NormKind, Op, Reducer, Value, dims};

/// The floats in the largest value of a block, which is half of what any GPU can bind.
pub const MAX_FLOATS: usize = 1 << 24;

pub struct Builder<'a> {
    pub graph: Graph,
    pub encoder: &'a Encoder,
    /// What the names of the current block's tensors start with.
    pub scope: String,
}

impl Builder<'_> {
    pub fn find(&self, names: &str) -> Option<String> {
        self.encoder.tensors.find(&self.scope, names)
    }

    pub fn require(&self, names: &str) -> Result<String> {
        self.encoder.tensors.require(&self.scope, names)
    }

    pub fn width(&self, x: Value) -> usize {
        self.graph.ty(x).width().unwrap_or(0)
    }

    pub fn table(&mut self, stem: &str, width: usize) -> Result<Value> {
        self.graph.matrix(self.encoder.tensors.floats(stem, width)?, DType::F32)
    }

    pub fn vector(&mut self, stem: &str, length: usize) -> Result<Value> {
        let table = self.table(stem, length)?;
        self.graph.reshape(table, &dims![length]).map_err(|error| error.within(stem))
    }

    pub fn linear(&mut self, x: Value, names: &str) -> Result<Value> {
        let stem = self.require(names)?;
        let x = self.limited(x, &format!("{stem}.input"))?;
        let mut y = self.graph.project(x, self.encoder.tensors.rows(&stem, self.width(x))?)?;
        if let bias = format!("{stem}.bias")
            && self.encoder.tensors.has(&bias)
        {
            let bias = self.vector(&bias, self.width(y))?;
            y = self.graph.map(y + bias)?;
        }
        self.limited(y, &format!("{stem}.output"))
    }

    fn limited(&mut self, x: Value, stem: &str) -> Result<Value> {
        let [least, most] = ["min", "max"].map(|side| format!("{stem}_{side}"));
        if !self.encoder.tensors.has(&least) {
            return Ok(x);
        }
        let [least, most] = [self.vector(&least, 1)?, self.vector(&most, 1)?];
        self.graph.map(x.limited(least, most))
    }

    /// A LayerNorm if it has a bias, else an RMSNorm.
    pub fn norm(&mut self, x: Value, names: &str, epsilon: f32) -> Result<Value> {
        let (stem, width) = (self.require(names)?, self.width(x));
        let (gain, bias) = (self.vector(&stem, width)?, format!("{stem}.bias"));
        if !self.encoder.tensors.has(&bias) {
            return self.graph.norm(x, gain, epsilon);
        }
        let bias = self.vector(&bias, width)?;
        self.graph.add(Op::Norm(Norm { epsilon: Float(epsilon), kind: NormKind::Layer }), &[x, gain, bias])
    }

    pub fn norm_if_any(&mut self, x: Value, names: &str, epsilon: f32) -> Result<Value> {
        if self.find(names).is_some() { self.norm(x, names, epsilon) } else { Ok(x) }
    }

    pub fn norm_without_gain(&mut self, x: Value) -> Result<Value> {
        self.graph.add(Op::Norm(Norm { epsilon: Float(self.encoder.config.epsilon), kind: NormKind::Rms }), &[x])
    }

    pub fn perceptron(&mut self, x: Value, [up, down]: [&str; 2], activation: Activation) -> Result<Value> {
        let inner = self.linear(x, up)?;
        let inner = self.graph.map(activation.of(inner))?;
        self.linear(inner, down)
    }

    /// `[1, blocks, side * side, width]`.
    pub fn in_blocks(&mut self, x: Value, side: usize) -> Result<Value> {
        let (members, width) = (side * side, self.width(x));
        let blocks = self.graph.count(x).checked_div(&(members * width).into());
        ensure!(blocks.is_some(), InvalidModel, "{:?} has no whole blocks of {side} by {side}", self.graph.ty(x));
        self.graph.reshape(x, &dims![1, blocks.unwrap_or_default(), members, width])
    }

    /// One row for each block, with its patches side by side.
    pub fn joined(&mut self, x: Value, side: usize) -> Result<Value> {
        let blocks = self.in_blocks(x, side)?;
        self.as_rows(blocks, side * side * self.width(x))
    }

    /// One row for each block, with the mean of its patches.
    pub fn pooled(&mut self, x: Value, side: usize) -> Result<Value> {
        let blocks = self.in_blocks(x, side)?;
        let means = self.graph.over(blocks, &[2], Reducer::Mean, |&x| x.into())?;
        self.as_rows(means, self.width(x))
    }

    pub fn as_rows(&mut self, x: Value, width: usize) -> Result<Value> {
        let rows = self.graph.count(x).checked_div(&width.into()).unwrap_or_default();
        self.graph.reshape(x, &dims![1, rows, width])
    }

    /// Applies a block that treats rows alike to a few at a time, if all at once would be over `MAX_FLOATS` where
    /// they are `widest`. Then the sizes are not symbolic.
    pub fn in_parts<const N: usize>(
        &mut self,
        x: Value,
        widest: usize,
        block: &dyn Fn(&mut Self, Value) -> Result<[Value; N]>,
    ) -> Result<[Value; N]> {
        let (rows, most) = (self.graph.shape(x)[1].fixed().unwrap_or(0), (MAX_FLOATS / widest.max(1)).max(1));
        if rows <= most {
            return block(self, x);
        }
        let (each, mut parts) = (rows.div_ceil(rows.div_ceil(most)), Vec::new());
        for first in (0..rows).step_by(each) {
            let part = self.graph.slice(x, 1, first, Dim::from(each.min(rows - first)))?;
            parts.push(block(self, part)?);
        }
        let mut whole = parts[0];
        for (index, whole) in whole.iter_mut().enumerate() {
            *whole = self.graph.concat(&parts.iter().map(|part| part[index]).collect::<Vec<_>>(), 1)?;
        }
        Ok(whole)
    }
}
