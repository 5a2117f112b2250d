//! A mixture of experts: a router chooses a few MLPs for each token.

use lanecast_base::{Result, ensure};
use lanecast_io::weight::Weight;
use lanecast_ir::{DType, Dim, Expr, Math, Op, dims};

use crate::mlp::gate_and_up_matrices;
use crate::{Activation, Keys, Scope, Value, gated_mlp, linear_to, map, op, tabulate, with_graph};

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    /// How many a token uses.
    pub chosen: usize,
    /// Whether the softmax of the router's scores is over the chosen alone.
    pub normalized: bool,
}

/// Which experts each token has chosen.
pub struct ChosenExperts {
    /// `[tokens, 1, width]`: what the experts take.
    pub tokens: Value,
    /// `[tokens, chosen]`: their indices, and the weight of each.
    pub choices: Value,
    pub weights: Value,
    pub(crate) count: usize,
    pub(crate) shape: Vec<Dim>,
}

impl Experts {
    /// If `count_key` says that there are any.
    pub fn read(keys: &Keys, count_key: &str) -> Result<Option<Self>> {
        let count = keys.or(count_key, 0)?;
        let chosen = keys.or("num_experts_per_tok", 0)?;
        Ok((count > 0).then_some(Self { count, chosen, normalized: true }))
    }

    /// The usual block of a `layer`. The router is `mlp.gate`, and `mlp.experts` are SwiGLUs, stored together or apart.
    /// A shared expert, which all tokens use, may be beside them.
    pub fn apply(self, layer: &Scope, x: Value) -> Result<Value> {
        with_shared(layer, x, self.route(&layer.at("mlp").at("gate"), x)?.swiglu(&layer.at("mlp").at("experts"))?)
    }

    /// For experts of another kind. `router` is a linear layer, and `x` is `[batch, tokens, width]`.
    pub fn route(self, router: &Scope, x: Value) -> Result<ChosenExperts> {
        self.choose(x, linear_to(router, tokens(x)?, self.count)?)
    }

    /// Those with the best `scores`, which are `[tokens, count]`.
    pub fn choose(self, x: Value, scores: Value) -> Result<ChosenExperts> {
        let choices = op(Op::Route { chosen: self.chosen, normalized: self.normalized }, &[scores])?;
        let tokens = tokens(x)?.unsqueeze(1)?;
        Ok(ChosenExperts { tokens, choices, weights: choices.port(1), count: self.count, shape: x.shape() })
    }
}

/// `[batch, tokens, width]` as one list of tokens.
pub fn tokens(x: Value) -> Result<Value> {
    x.reshape(&dims![&x.size(0) * &x.size(1), x.width()])
}

/// Adds the shared expert of a `layer`, if it has one.
pub fn with_shared(layer: &Scope, x: Value, routed: Value) -> Result<Value> {
    let shared = layer.at("shared_mlp");
    Ok(if has_mlp(&shared) { routed + gated_mlp(&shared, Activation::Silu, x)? } else { routed })
}

fn has_mlp(weights: &Scope) -> bool {
    ["gate_proj", "up_proj", "gate_up_proj", "down_proj"].iter().any(|name| weights.has(name))
}

fn matrices(weights: &Scope, count: usize, width: usize) -> Result<[Weight; 3]> {
    let [_, inner] = weights.matrix_sizes("down_proj.weight")?;
    let down = weights.matrix("down_proj.weight", &[count, width, inner])?;
    let [gate, up] = gate_and_up_matrices(weights, count, width)?;
    Ok([gate, up, down])
}

impl ChosenExperts {
    /// Each token of `x` chooses all `count`, in their order. So `linear` gives each of its heads a matrix of its own.
    pub fn all(x: Value, count: usize) -> Result<Self> {
        let scores = tabulate(DType::F32, &dims![&x.size(0) * &x.size(1), count], -Expr::index(1))?;
        Experts { count, chosen: count, normalized: true }.choose(x, scores)
    }

    /// The same choices, for another `x` of those tokens.
    pub fn of(&self, x: Value) -> Result<Self> {
        Ok(Self { tokens: tokens(x)?.unsqueeze(1)?, shape: x.shape(), ..*self })
    }

    /// The mix of the usual experts, which are SwiGLUs, stored together or apart.
    pub fn swiglu(&self, weights: &Scope) -> Result<Value> {
        // The rows of a matrix that is turned at load cannot be put in another order.
        if weights.is_transposed() {
            return self.gated(weights, &|gate, up| gate.silu() * up);
        }
        let [gates, ups, downs] = self.stacks(weights)?;
        let gated = self.product(self.tokens, gates.interleave(&ups), true, None)?;
        self.mix(self.linear(gated, downs, None)?)
    }

    /// As `swiglu`, where `combine` makes one of the gate's and up's outputs.
    pub fn gated(&self, weights: &Scope, combine: &dyn Fn(Value, Value) -> Expr) -> Result<Value> {
        if weights.has("gate_up_proj") {
            let [width, inner] = weights.matrix_sizes("down_proj")?;
            let [gate, up] = self.project(weights, "gate_up_proj", self.tokens, 2 * inner)?.chunks()?;
            return self.mix(self.project(weights, "down_proj", map(combine(gate, up))?, width)?);
        }
        let [gates, ups, downs] = self.stacks(weights)?;
        let gated = map(combine(self.linear(self.tokens, gates, None)?, self.linear(self.tokens, ups, None)?))?;
        self.mix(self.linear(gated, downs, None)?)
    }

    /// One linear layer of each expert, with so many `outputs`.
    pub fn project(&self, weights: &Scope, name: &str, x: Value, outputs: usize) -> Result<Value> {
        let own = |index| weights.index(index).matrix(name, &[outputs, x.width()]);
        let stack = match weights.has(name) {
            true => weights.matrix(name, &[self.count, outputs, x.width()])?,
            false => Weight::stack((0..self.count).map(own).collect::<Result<_>>()?),
        };
        self.linear(x, stack, None)
    }

    /// All the gate, up and down matrices.
    fn stacks(&self, weights: &Scope) -> Result<[Weight; 3]> {
        let width = self.tokens.width();
        if has_mlp(weights) {
            return matrices(weights, self.count, width);
        }
        let all = (0..self.count).map(|index| matrices(&weights.index(index), 1, width)).collect::<Result<Vec<_>>>()?;
        let are_alike = all.iter().all(|[.., down]| down.cols == all[0][2].cols);
        ensure!(are_alike, InvalidModel, "the experts beside {} differ in width", weights.name("0.down_proj"));
        Ok(std::array::from_fn(|part| Weight::stack(all.iter().map(|own| own[part].clone()).collect())))
    }

    /// `[tokens, chosen or 1, inputs]` to `[tokens, chosen, outputs]`, by each chosen expert's matrix in `stack`.
    /// `bias` has an element for each row of that.
    pub fn linear(&self, x: Value, stack: Weight, bias: Option<Value>) -> Result<Value> {
        self.product(x, stack, false, bias)
    }

    fn product(&self, x: Value, stack: Weight, gated: bool, bias: Option<Value>) -> Result<Value> {
        with_graph(|graph| graph.experts(x.id(), self.choices.id(), stack, gated, bias.map(Value::id)))
    }

    /// The sum of each token's `results` by the router's weights, in the shape that was routed.
    pub fn mix(&self, results: Value) -> Result<Value> {
        with_graph(|graph| graph.mix(results.id(), self.weights.id()))?.reshape(&self.shape)
    }
}
