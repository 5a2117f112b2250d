//! Shorthands for building graphs, shared by the architectures, the ONNX importer and the passes.

use lanecast_base::{Result, ensure, error};
use lanecast_io::weight::Weight;
use ndarray::ArrayD;

use super::{
    AttentionForm, DType, Dim, Expr, Extras, Float, Formula, Gate, Graph, MatMul, Math, Norm, NormKind, Number, Op,
    Reducer, Storage, Symbol, TOKEN_AXIS, Type, Unary, Value, View, broadcast, dims,
};

impl Graph {
    pub fn constant(&mut self, weight: Weight, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        self.add(Op::Constant { weight, ty: Type { dtype, shape } }, &[])
    }

    pub fn matrix(&mut self, weight: Weight, dtype: DType) -> Result<Value> {
        let shape = dims![weight.rows, weight.cols];
        self.constant(weight, dtype, shape)
    }

    pub fn numbers(
        &mut self,
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = impl Into<Number>>,
    ) -> Result<Value> {
        let values = ArrayD::from_shape_vec(shape, values.into_iter().map(Into::into).collect())
            .map_err(|_| error!(InvalidModel, "the shape {shape:?} is invalid"))?;
        self.add(Op::Literal { values: values.into(), dtype }, &[])
    }

    /// Floats that take no memory.
    pub fn zeros(&mut self, shape: &[Dim]) -> Result<Value> {
        self.numbers(DType::F32, &[], [0.0]).and_then(|zero| self.expand(zero, shape))
    }

    /// Elementwise, with the type of the first value in `expr`.
    pub fn map(&mut self, expr: Expr) -> Result<Value> {
        let (_, inputs) = self.formula(&expr, DType::F32)?;
        self.map_to(inputs.first().map_or(DType::F32, |&first| self.dtype(first)), expr)
    }

    /// Elementwise, over the shape that the values in `expr` broadcast to.
    pub fn map_to(&mut self, dtype: DType, expr: impl Into<Expr>) -> Result<Value> {
        let (formula, inputs) = self.formula(&expr.into(), dtype)?;
        let broadcast_inputs = inputs.iter().enumerate().filter(|(index, _)| !formula.loads(*index));
        let shape = broadcast(&broadcast_inputs.map(|(_, &input)| self.shape(input)).collect::<Vec<_>>())?;
        self.add(Op::Map { formula, ty: Type { dtype, shape } }, &inputs)
    }

    /// `expr` at each position of `shape`.
    pub fn tabulate(&mut self, dtype: DType, shape: &[Dim], expr: impl Into<Expr>) -> Result<Value> {
        let (formula, inputs) = self.formula(&expr.into(), dtype)?;
        self.add(Op::Map { formula, ty: Type { dtype, shape: shape.to_vec() } }, &inputs)
    }

    /// `expr` at each position of `shape` followed by `over`, reduced over the latter.
    pub fn reduce(
        &mut self,
        reducer: Reducer,
        dtype: DType,
        [shape, over]: [&[Dim]; 2],
        expr: impl Into<Expr>,
    ) -> Result<Value> {
        let (formula, inputs) = self.formula(&expr.into(), dtype)?;
        let ty = Type { dtype, shape: shape.to_vec() };
        self.add(Op::Reduce { formula, ty, over: over.to_vec(), reducer }, &inputs)
    }

    /// Reduces `term(x)` over `axes`, which stay with a size of one.
    pub fn over(
        &mut self,
        x: Value,
        axes: &[usize],
        reducer: Reducer,
        term: impl FnOnce(&Value) -> Expr,
    ) -> Result<Value> {
        let mut shape = self.sizes(x);
        let dtype = self.dtype(x);
        let (reduced, kept): (Vec<usize>, Vec<usize>) = (0..shape.len()).partition(|axis| axes.contains(axis));
        let moved = self.transpose(x, &[&kept[..], &reduced].concat())?;
        let sizes = self.sizes(moved);
        let result = self.reduce(reducer, dtype, sizes.split_at(kept.len()).into(), term(&moved))?;
        reduced.into_iter().for_each(|axis| shape[axis] = Dim::ONE);
        self.reshape(result, &shape)
    }

    /// Applies a function of the last axis to another.
    pub fn along(
        &mut self,
        x: Value,
        axis: usize,
        function: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let last = self.rank(x) - 1;
        let moved = self.move_axis(x, axis, last)?;
        let result = function(self, moved)?;
        self.move_axis(result, last, axis)
    }

    pub fn formula(&self, expr: &Expr, dtype: DType) -> Result<(Formula, Vec<Value>)> {
        Formula::new(expr, dtype, &|value| self.dtype(value))
    }

    /// Rounds, if it narrows a float.
    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        if self.dtype(x) == to { Ok(x) } else { self.map_to(to, x.cast(to)) }
    }

    /// The elements in words, as their own type lays them out.
    pub fn packed(&mut self, value: Value) -> Result<Value> {
        let dtype = self.dtype(value);
        let count = self.count(value);
        let per_word = 4 / dtype.bytes();
        let bits = 8 * dtype.bytes() as i32;
        if per_word < 2 {
            return Ok(value);
        }
        let words = count.checked_div(&per_word.into()).or(count.fixed().map(|count| count.div_ceil(per_word).into()));
        let words =
            words.ok_or_else(|| error!(UnsupportedArchitecture, "{count:?} elements fill no known number of words"))?;
        let flat = self.flatten(value)?;
        let word = (0..per_word as i32).fold(0.into(), |word: Expr, place| {
            let element = flat.at([Expr::index(0) * per_word as i32 + place]);
            let own = if dtype.is_float() { element.unary(Unary::ToBits(dtype)) } else { element & ((1 << bits) - 1) };
            word | (own << (place * bits))
        });
        self.tabulate(DType::U32, &dims![words], word)
    }

    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        self.view(x, View::Reshape(shape.to_vec()))
    }

    pub fn flatten(&mut self, x: Value) -> Result<Value> {
        self.reshape(x, &[self.count(x)])
    }

    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.view(x, View::Transpose(order.to_vec()))
    }

    /// `from` and `to` are axes of `x`.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut order: Vec<usize> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.transpose(x, &order)
    }

    /// Adds an axis of one at `axis`, which is at most the rank.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let (before, after) = self.shape(x).split_at(axis);
        self.reshape(x, &[before, &[Dim::ONE], after].concat())
    }

    /// The slice at `index`, without its axis.
    pub fn pick(&mut self, x: Value, axis: usize, index: impl Into<Dim>) -> Result<Value> {
        let part = self.slice(x, axis, index, 1)?;
        let mut shape = self.shape(part).to_vec();
        shape.remove(axis);
        self.reshape(part, &shape)
    }

    pub fn expand(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        self.view(x, View::Expand(shape.to_vec()))
    }

    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        self.add(Op::Concat { axis }, parts)
    }

    /// Joins along a new axis.
    pub fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        ensure!(parts.iter().all(|&part| axis <= self.rank(part)), InvalidModel, "there is no axis {axis} to stack on");
        let parts = parts.iter().map(|&part| self.unsqueeze(part, axis)).collect::<Result<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    pub fn view(&mut self, x: Value, view: View) -> Result<Value> {
        self.add(Op::View(view), &[x])
    }

    pub fn slice(&mut self, x: Value, axis: usize, start: impl Into<Dim>, length: impl Into<Dim>) -> Result<Value> {
        self.view(x, View::Slice { axis, start: start.into(), length: length.into() })
    }

    /// A slice whose elements are `step` apart.
    pub fn strided(&mut self, x: Value, axis: usize, start: Dim, step: i64, length: Dim) -> Result<Value> {
        if step == 1 {
            return self.slice(x, axis, start, length);
        }
        let mut shape = self.sizes(x);
        let mut at = Expr::position(self.rank(x));
        at[axis] = &at[axis] * Dim::int(step) + start;
        shape[axis] = length;
        self.tabulate(self.dtype(x), &shape, x.at(at))
    }

    /// `x` times the transpose of `weight`.
    pub fn project(&mut self, x: Value, weight: Weight) -> Result<Value> {
        let weight = self.matrix(weight, self.ty(x).dtype)?;
        self.add(Op::MatMul(MatMul::default()), &[x, weight])
    }

    /// The matmuls of `x` with the matrices of `stack` that `route` has chosen.
    pub fn experts(
        &mut self,
        x: Value,
        route: Value,
        stack: Weight,
        gated: bool,
        bias: Option<Value>,
    ) -> Result<Value> {
        let count = self.ty(self.inputs(route)[0]).width().unwrap_or(0);
        let inputs = [x, self.matrix(stack, self.dtype(x))?, route].into_iter().chain(bias).collect::<Vec<_>>();
        let attrs = MatMul { gate: gated.then_some(Gate::Silu), biased: bias.is_some(), norm: None };
        self.add(Op::Experts { attrs, count }, &inputs)
    }

    /// The sum of each token's `results`, `[tokens, chosen, width]`, by its `weights`.
    pub fn mix(&mut self, results: Value, weights: Value) -> Result<Value> {
        let weights = self.unsqueeze(weights, 1)?;
        let terms = self.transpose(results, &[0, 2, 1])?;
        self.reduce(Reducer::Sum, self.dtype(results), self.sizes(terms).split_at(2).into(), terms * weights)
    }

    /// Convolves each channel of `x`, `[batch, tokens, channels]`, over its own and earlier tokens, those of `past`
    /// too. `weight` is `[channels, 1, taps]`. The second result is the next `past`.
    pub fn causal_conv(&mut self, x: Value, past: Value, weight: Value, dilation: usize) -> Result<[Value; 2]> {
        let shape = self.sizes(x);
        let state = self.sizes(past);
        let dtype = self.dtype(x);
        let history = &state[1];
        let [row, token, channel, tap] = &std::array::from_fn(Expr::index);
        let sample =
            |at: Expr| at.less(history).select(past.at([row, &at, channel]), x.at([row, &(&at - history), channel]));
        let term = weight.at([channel, &0.into(), tap]) * sample(tap * Dim::from(dilation) + token);
        let sum = self.reduce(Reducer::Sum, dtype, [&shape, &self.sizes(weight)[2..]], term)?;
        Ok([sum, self.tabulate(dtype, &state, sample(token + &shape[1]))?])
    }

    /// RMSNorm.
    pub fn norm(&mut self, x: Value, norm_weight: Value, epsilon: f32) -> Result<Value> {
        self.add(Op::Norm(Norm { epsilon: Float(epsilon), kind: NormKind::Rms }), &[x, norm_weight])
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
        self.cache(self.ty(x).clone(), index, storage)
    }

    pub fn cache(&mut self, mut ty: Type, index: usize, storage: Storage) -> Result<Value> {
        ty.shape[TOKEN_AXIS] = Symbol::Past.into();
        // Narrow types are written in pairs, and are worth it only for what attention can read.
        let fits = ty.width().is_some_and(|width| width % 2 == 0 && width <= AttentionForm::MAX_KEY_WIDTH);
        let storage = if fits { storage } else { Storage::F32 };
        self.add(Op::State { index, ty, storage }, &[])
    }

    /// The reverse of `split_heads`.
    pub fn join_heads(&mut self, x: Value) -> Result<Value> {
        let tokens = self.transpose(x, &[0, 2, 1, 3])?;
        let shape = self.shape(tokens);
        self.reshape(tokens, &dims![&shape[0], &shape[1], &shape[2] * &shape[3]])
    }

    pub fn attention(&mut self, attrs: AttentionForm, qkv: [Value; 3], extras: Extras<Value>) -> Result<Value> {
        let given = [extras.rows, extras.mask, extras.sinks, extras.slopes];
        let inputs: Vec<Value> = qkv.into_iter().chain(given.into_iter().flatten()).collect();
        self.add(Op::Attention(AttentionForm { extras: extras.take([(); 4]), ..attrs }), &inputs)
    }
}
