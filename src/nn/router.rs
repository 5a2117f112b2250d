//! DeepSeek's way to choose experts, which many families have taken up: <https://arxiv.org/abs/2412.19437>, section
//! 2.1.2. A bias and a limit on groups steer the choice, and leave the weights as they are.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, Reducer, dims};

use crate::experts::{tokens, with_shared};
use crate::{
    Activation, Aliases, ChosenExperts, Experts, Keys, Scope, Value, gated_mlp, map, project, reduce, tabulate,
};

const GGUF_KEYS: Aliases = &[
    ("routed_scaling_factor", "expert_weights_scale"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("n_group", "expert_group_count"),
    ("topk_group", "expert_group_used_count"),
];

const BIAS: &str = "mlp.gate.e_score_correction_bias";
const GGUF_TENSORS: Aliases = &[(BIAS, "exp_probs_b.bias")];

/// The sum of a token's weights is written out term by term.
const MAX_CHOSEN: usize = 32;

/// Below any score.
const EXCLUDED: f32 = -1e30;

/// What makes scores of a router's logits.
#[derive(Clone, Copy, PartialEq)]
pub enum Affinity {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

#[derive(Clone, Copy)]
pub struct Router {
    pub experts: Experts,
    pub affinity: Affinity,
    /// How many groups the experts form, and how many of those a token may use.
    pub groups: [usize; 2],
    pub scale: f32,
}

impl Router {
    /// A model without experts has a router that nothing asks. `normalized` is the default for its weights.
    pub fn read(keys: &Keys, affinity: Affinity, normalized: bool) -> Result<Self> {
        let keys = &keys.clone().aliased(if keys.is_gguf() { GGUF_KEYS } else { &[] });
        let count = keys.or("n_routed_experts", keys.or("num_local_experts", 0)?)?;
        let chosen = keys.or("num_experts_per_tok", 0)?;
        let groups = keys.or("n_group", 1)?.max(1);
        let used = keys.or("topk_group", groups)?.min(groups);
        let fits = chosen <= MAX_CHOSEN
            && (count == 0 || usize::is_multiple_of(count, groups) && chosen <= count / groups * used);
        ensure!(fits, InvalidModel, "{chosen} of {count} experts cannot be chosen from {used} of {groups} groups");
        Ok(Self {
            experts: Experts { count, chosen, normalized: keys.or("norm_topk_prob", normalized)? },
            affinity,
            groups: [groups, used],
            scale: keys.positive("routed_scaling_factor")?.unwrap_or(1.0),
        })
    }

    /// The feed-forward block of a `layer`: SwiGLU experts with a shared one if it has a router, and else one SwiGLU.
    pub fn feed_forward(self, layer: &Scope, x: Value) -> Result<Value> {
        if !layer.has("mlp.gate") {
            return gated_mlp(&layer.at("mlp"), Activation::Silu, x);
        }
        with_shared(layer, x, self.route(layer, x)?.swiglu(&layer.at("mlp.experts"))?)
    }

    /// By a layer's `mlp.gate`.
    pub fn route(self, layer: &Scope, x: Value) -> Result<ChosenExperts> {
        let layer = layer.clone().aliased(if layer.is_gguf() { GGUF_TENSORS } else { &[] });
        let bias = layer.optional(BIAS, &[self.experts.count])?;
        let is_grouped = self.groups[1] < self.groups[0];
        if self.affinity == Affinity::Softmax && bias.is_none() && !is_grouped {
            let chosen = self.experts.route(&layer.at("mlp.gate"), x)?;
            return Ok(ChosenExperts { weights: chosen.weights.scaled(self.scale), ..chosen });
        }
        let scores = self.scores(&layer, x)?;
        let biased = bias.map_or(scores, |bias| scores + bias);
        self.weighted(scores, self.experts.choose(x, if is_grouped { self.in_best_groups(biased)? } else { biased })?)
    }

    /// `[tokens, count]`.
    pub fn scores(self, layer: &Scope, x: Value) -> Result<Value> {
        let logits = project(tokens(x)?, layer.matrix("mlp.gate.weight", &[self.experts.count, x.width()])?)?;
        match self.affinity {
            Affinity::Softmax => logits.softmax(),
            Affinity::Sigmoid => map(logits.sigmoid()),
            Affinity::SqrtSoftplus => map(logits.softplus().sqrt()),
        }
    }

    /// With the `scores` of the chosen as their weights.
    pub fn weighted(self, scores: Value, chosen: ChosenExperts) -> Result<ChosenExperts> {
        let score = |slot: Expr| scores.at([Expr::index(0), chosen.choices.at([Expr::index(0), slot])]);
        let mut weight = score(Expr::index(1)) * self.scale;
        if self.experts.normalized {
            weight =
                weight / (0..self.experts.chosen as i32).fold(Expr::from(1e-20), |sum, slot| sum + score(slot.into()));
        }
        Ok(ChosenExperts { weights: tabulate(DType::F32, &chosen.choices.shape(), weight)?, ..chosen })
    }

    /// Excludes the experts of the other groups. A group is as good as its best score after a softmax, and else as the
    /// sum of its best two.
    fn in_best_groups(self, scores: Value) -> Result<Value> {
        let [groups, used] = self.groups;
        let size = self.experts.count / groups;
        let by_group = scores.unflatten(&[groups, size])?;
        let shape = dims![scores.size(0), groups];
        let [token, group, first, second] = &std::array::from_fn(Expr::index);
        let member = |index| by_group.at([token, group, index]);
        let merits = match self.affinity {
            Affinity::Softmax => reduce(Reducer::Max, &shape, &dims![size], member(first))?,
            _ => {
                let pair = first.less(second).select(member(first) + member(second), EXCLUDED);
                reduce(Reducer::Max, &shape, &dims![size, size], pair)?
            }
        };
        let [own, other] = [group, first].map(|group| merits.at([token, group]));
        let is_better = first.less(group).select(other.greater_or_equal(&own), other.greater(&own));
        let ranks = reduce(Reducer::Sum, &shape, &dims![groups], is_better.select(1.0, 0.0))?;
        tabulate(DType::F32, &by_group.shape(), ranks.unsqueeze(2)?.less(used as f32).select(by_group, EXCLUDED))?
            .reshape(&scores.shape())
    }
}
