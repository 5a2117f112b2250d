//! Blocks as exports spell them: one op to a node, and constants as inputs.

use easy_ext::ext;
use lanecast_io::encoding::Encoding;
use lanecast_ir::{AttentionForm, DType, Dim, Expr, Extras, Graph, Math, Op, Reducer, Value, dims};

use crate::weight;

#[ext(Spelled)]
pub impl Graph {
    fn node(&mut self, expr: Expr) -> Value {
        self.map(expr).unwrap()
    }

    /// Causal, and back in the shape `[batch, tokens, heads * width]`.
    fn attend(&mut self, qkv: [Value; 3], scale: f32) -> Value {
        let heads = self.attention(AttentionForm::causal(scale), qkv, Extras::NONE).unwrap();
        self.join_heads(heads).unwrap()
    }

    fn plus(&mut self, a: Value, b: Value, swap: bool) -> Value {
        self.map_to(self.dtype(a), if swap { b + a } else { a + b }).unwrap()
    }

    fn times(&mut self, a: Value, b: Value, swap: bool) -> Value {
        self.map_to(self.dtype(a), if swap { b * a } else { a * b }).unwrap()
    }

    /// Rounded to the type of `like`.
    fn number(&mut self, value: f32, like: Value) -> Value {
        let exact = self.numbers(DType::F32, &[], [value]).unwrap();
        self.cast(exact, self.dtype(like)).unwrap()
    }

    fn scaled(&mut self, x: Value, by: f32, swap: bool) -> Value {
        let by = self.number(by, x);
        self.times(x, by, swap)
    }

    fn shifted(&mut self, x: Value, by: f32, swap: bool) -> Value {
        let by = self.number(by, x);
        self.plus(x, by, swap)
    }

    fn weights(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let (cols, outer) = shape.split_last().unwrap();
        let weight = weight(Encoding::F32, outer.iter().product(), *cols, self.nodes().len() as u64);
        self.constant(weight, dtype, shape.iter().map(|&size| size.into()).collect()).unwrap()
    }

    fn row_for(&mut self, x: Value) -> Value {
        self.weights(self.dtype(x), &[self.ty(x).width().unwrap()])
    }

    fn projection(&mut self, x: Value, encoding: Encoding, rows: usize) -> Value {
        self.project(x, weight(encoding, rows, self.ty(x).width().unwrap(), self.nodes().len() as u64)).unwrap()
    }

    fn with_bias(&mut self, y: Value, swap: bool) -> Value {
        let bias = self.row_for(y);
        self.plus(y, bias, swap)
    }

    fn spelled_silu(&mut self, x: Value, swap: bool) -> Value {
        let sigmoid = self.node(x.sigmoid());
        self.times(x, sigmoid, swap)
    }

    /// Also returns the step from 0 to 2.
    fn spelled_gelu(&mut self, x: Value, cubic: Option<f32>, swap: bool) -> [Value; 2] {
        let curve = match cubic {
            Some(factor) => {
                let cube = self.node(x.squared() * x);
                let term = self.scaled(cube, factor, swap);
                let sum = self.plus(x, term, swap);
                let inner = self.scaled(sum, 0.797_884_6, swap);
                self.node(inner.tanh())
            }
            None => {
                let root = self.number(2f32.sqrt(), x);
                let inner = self.node(x / root);
                self.node(inner.erf())
            }
        };
        let step = self.shifted(curve, 1.0, swap);
        let (first, last) = if swap { (self.number(0.5, x), step) } else { (step, self.number(0.5, x)) };
        let product = self.times(x, first, swap);
        [self.times(product, last, swap), step]
    }

    fn deviation(&mut self, x: Value, axis: usize) -> Value {
        let mean = self.over(x, &[axis], Reducer::Mean, |&x| x.into()).unwrap();
        self.node(x - mean)
    }

    /// `x` over the root of the reduced squares of `of`. Also returns that root.
    fn over_root(&mut self, [x, of]: [Value; 2], axes: &[usize], reducer: Reducer, swap: bool) -> [Value; 2] {
        let squares = self.node(of.squared());
        let total = if swap {
            self.over(of, axes, reducer, Math::squared)
        } else {
            self.over(squares, axes, reducer, |&x| x.into())
        };
        let radicand = self.shifted(total.unwrap(), 0.01, swap);
        let root = self.node(radicand.sqrt());
        let inverse = self.node(1.0 / Expr::from(root));
        [if swap { self.times(x, inverse, true) } else { self.node(x / root) }, root]
    }

    /// Each pair `(a, b)` as `(-b, a)`, or as `(b, -a)` if `backwards`.
    fn turned(&mut self, x: Value, interleaved: bool, backwards: bool) -> Value {
        let pairs = self.ty(x).width().unwrap() / 2;
        let (second, step) = if interleaved { (1, 2) } else { (pairs, 1) };
        let [a, b] = [0, second].map(|start| self.strided(x, 3, start.into(), step, pairs.into()).unwrap());
        let parts = if backwards { [b, self.node(-a)] } else { [self.node(-b), a] };
        let joined = if interleaved { self.stack(&parts, 4) } else { self.concat(&parts, 3) };
        self.reshape(joined.unwrap(), &self.sizes(x)).unwrap()
    }

    fn spelled_rope(&mut self, x: Value, turned: Value, [cos, sin]: [Value; 2], swap: bool) -> Value {
        let own = self.times(x, cos, swap);
        let other = self.times(turned, sin, swap);
        self.plus(own, other, swap)
    }

    fn repeated(&mut self, x: Value, times: usize) -> Value {
        let [batch, heads, tokens, width] = &self.sizes(x)[..] else { panic!() };
        let apart = self.unsqueeze(x, 2).unwrap();
        let wide = self.expand(apart, &dims![batch, heads, times, tokens, width]).unwrap();
        self.reshape(wide, &dims![batch, heads * times, tokens, width]).unwrap()
    }

    /// Also returns the weights. `adjust` is what happens to the scores.
    fn spelled_attention(
        &mut self,
        [q, k, v]: [Value; 3],
        adjust: impl FnOnce(&mut Self, Value) -> Value,
    ) -> [Value; 2] {
        let last = self.rank(k) - 1;
        let transposed = self.move_axis(k, last, last - 1).unwrap();
        let products = self.add(Op::BatchMatMul, &[q, transposed]).unwrap();
        let scores = adjust(self, products);
        let weights = self.add(Op::Softmax { log: false }, &[scores]).unwrap();
        [self.add(Op::BatchMatMul, &[weights, v]).unwrap(), weights]
    }

    /// A bool `[queries, keys]` from a key's position and a query's, which starts at `past`.
    fn by_positions(&mut self, [queries, past]: [Dim; 2], sees: fn(Value, Value) -> Expr) -> Value {
        let keys = self.tabulate(DType::I64, &[&queries + &past], Expr::index(0)).unwrap();
        let own = self.slice(keys, 0, past, queries).unwrap();
        let own = self.unsqueeze(own, 1).unwrap();
        self.map_to(DType::Bool, sees(keys, own)).unwrap()
    }

    /// `x` is `[batch, tokens, channels]`, and so is the result of each: the convolution, and its BatchNorm.
    fn conv_and_batch_norm(&mut self, x: Value, biased: bool, norm_weight: Option<Value>) -> [Value; 2] {
        let ([batch, tokens, channels], dtype) = (&self.sizes(x)[..], self.dtype(x)) else { panic!() };
        let count = channels.fixed().unwrap();
        let first = self.move_axis(x, 2, 1).unwrap();
        let padding = [0, 0, 1].map(Dim::int);
        let output = [Dim::ONE, Dim::ONE, tokens.clone()];
        let form =
            lanecast_ir::Conv { groups: 1, strides: [1; 3], dilations: [1; 3], padding, output, transposed: false };
        let mut inputs = vec![
            self.reshape(first, &dims![batch, count, 1, 1, tokens]).unwrap(),
            self.weights(dtype, &[count, count, 1, 1, 3]),
        ];
        inputs.extend(biased.then(|| self.weights(dtype, &[count])));
        let conv = self.add(Op::Conv(form.into()), &inputs).unwrap();
        let y = self.reshape(conv, &self.sizes(first)).unwrap();
        let [mean, own_norm_weight, variance, bias] = [(); 4].map(|()| self.weights(dtype, &[count, 1]));
        let normed = self.node((y - mean) * (norm_weight.unwrap_or(own_norm_weight) / (variance + 1.5).sqrt()) + bias);
        [y, normed].map(|y| self.move_axis(y, 1, 2).unwrap())
    }
}
