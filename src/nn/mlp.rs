//! Feed-forward blocks. Their inner width is that of their tensors.

use lanecast_base::Result;
use lanecast_io::weight::Weight;
use lanecast_ir::{Expr, Math};

use crate::{Keys, Scope, Value, linear, linear_to, map, project};

#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    Gelu,
    TanhGelu,
    QuickGelu,
    Silu,
    Relu,
    SquaredRelu,
    Tanh,
}

impl Activation {
    /// By transformers' name for it, if `key` has one.
    pub fn read(keys: &Keys, key: &str) -> Result<Option<Self>> {
        let Some(name) = keys.get::<String>(key)? else { return Ok(None) };
        Ok(Some(match name.as_str() {
            "gelu" => Self::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Self::TanhGelu,
            "quick_gelu" => Self::QuickGelu,
            "silu" | "swish" => Self::Silu,
            "relu" => Self::Relu,
            "relu2" => Self::SquaredRelu,
            _ => return Err(keys.unsupported(key)),
        }))
    }

    /// Fails if `key` names another.
    pub fn expect(self, keys: &Keys, key: &str) -> Result<()> {
        if Self::read(keys, key)?.is_none_or(|named| named == self) { Ok(()) } else { Err(keys.unsupported(key)) }
    }

    /// As a formula.
    pub fn of(self, x: Value) -> Expr {
        match self {
            Self::Gelu => x.gelu(),
            Self::TanhGelu => x.tanh_gelu(),
            Self::QuickGelu => (x.expr() * 1.702).sigmoid() * x,
            Self::Silu => x.silu(),
            Self::Relu => x.maximum(0),
            Self::SquaredRelu => x.maximum(0).squared(),
            Self::Tanh => x.tanh(),
        }
    }

    pub fn apply(self, x: Value) -> Result<Value> {
        map(self.of(x))
    }
}

/// `fc2(activation(fc1(x)))`
pub fn mlp(weights: &Scope, activation: Activation, x: Value) -> Result<Value> {
    named_mlp(weights, ["fc1", "fc2"], activation, x)
}

/// As [`mlp`], with other names for its two linear layers.
pub fn named_mlp(weights: &Scope, [up, down]: [&str; 2], activation: Activation, x: Value) -> Result<Value> {
    let inner = linear(&weights.at(up), x)?;
    linear(&weights.at(down), activation.apply(inner)?)
}

/// `down_proj(activation(gate_proj(x)) * up_proj(x))`. A file may have the first two as `gate_up_proj`.
pub fn gated_mlp(weights: &Scope, activation: Activation, x: Value) -> Result<Value> {
    let [gate, up] = gate_and_up(weights, x)?;
    linear_to(&weights.at("down_proj"), activation.apply(gate)? * up, x.width())
}

/// The first half of [`gated_mlp`].
pub fn gate_and_up(weights: &Scope, x: Value) -> Result<[Value; 2]> {
    if weights.has("gate_up_proj") {
        let [gate, up] = gate_and_up_matrices(weights, 1, x.width())?;
        return Ok([project(x, gate)?, project(x, up)?]);
    }
    let [_, inner] = weights.matrix_sizes("down_proj.weight")?;
    Ok([linear_to(&weights.at("gate_proj"), x, inner)?, linear_to(&weights.at("up_proj"), x, inner)?])
}

/// Of `count` blocks that are stored together. In `gate_up_proj`, each block has its gate's rows first.
pub(crate) fn gate_and_up_matrices(weights: &Scope, count: usize, width: usize) -> Result<[Weight; 2]> {
    let [_, inner] = weights.matrix_sizes("down_proj.weight")?;
    if !weights.has("gate_up_proj") {
        let shape = [count, inner, width];
        return Ok([weights.matrix("gate_proj.weight", &shape)?, weights.matrix("up_proj.weight", &shape)?]);
    }
    let both = weights.matrix("gate_up_proj.weight", &[count, 2 * inner, width])?;
    let half = |side: usize| {
        let starts = (0..count).map(|block| (2 * block + side) * inner);
        starts.map(|start| both.stored_rows(start..start + inner)).collect::<Result<_>>().map(Weight::stack)
    };
    Ok([half(0)?, half(1)?])
}

/// As [`gated_mlp`], where `combine` makes one of the gate's and up's outputs.
pub fn gated_mlp_by(weights: &Scope, x: Value, combine: &dyn Fn(Value, Value) -> Expr) -> Result<Value> {
    let [gate, up] = gate_and_up(weights, x)?;
    linear_to(&weights.at("down_proj"), map(combine(gate, up))?, x.width())
}
