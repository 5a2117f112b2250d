//! Mixtral's feed-forward block: a few experts for each token, and perhaps one for all.

use super::{Builder, Config, Name};
use crate::error::Result;
use crate::graph::{Op, Symbol, Value, dims};
use crate::weight::Weight;

const ROUTER: Name = ["blk.#.ffn_gate_inp", "model.layers.#.block_sparse_moe.gate"];

/// Each projection's name for all experts together, and for the one that `@` stands for.
const GATES: [Name; 2] =
    [["blk.#.ffn_gate_exps", ""], ["blk.#.ffn_gate.@", "model.layers.#.block_sparse_moe.experts.@.w1"]];
const UPS: [Name; 2] = [["blk.#.ffn_up_exps", ""], ["blk.#.ffn_up.@", "model.layers.#.block_sparse_moe.experts.@.w3"]];
const DOWNS: [Name; 2] =
    [["blk.#.ffn_down_exps", ""], ["blk.#.ffn_down.@", "model.layers.#.block_sparse_moe.experts.@.w2"]];

const SHARED: [Name; 3] = [["blk.#.ffn_gate_shexp", ""], ["blk.#.ffn_up_shexp", ""], ["blk.#.ffn_down_shexp", ""]];

impl Builder<'_> {
    pub(super) fn experts(&mut self, x: Value, [count, chosen]: [usize; 2]) -> Result<Value> {
        let &Config { hidden, feed_forward: inner, .. } = self.config;
        let tokens = self.graph.reshape(x, &dims![Symbol::New, hidden])?;
        let scores = self.linear(tokens, ROUTER, [count, hidden])?;
        let route = self.graph.add(Op::Route { chosen, normalized: true }, &[scores])?;

        let (gates, ups) = (self.stack(GATES, [count, inner, hidden])?, self.stack(UPS, [count, inner, hidden])?);
        let tokens = self.graph.unsqueeze(tokens, 1)?;
        let gated = self.graph.experts(tokens, route, gates.interleave(&ups), true, None)?;
        let results = self.graph.experts(gated, route, self.stack(DOWNS, [count, hidden, inner])?, false, None)?;
        let mixed = self.graph.mix(results, route.port(1))?;
        let mixed = self.graph.unsqueeze(mixed, 0)?;

        let Some(inner) = self.rows(&self.name(SHARED[0], "weight")) else { return Ok(mixed) };
        let shared = self.feed_forward(x, SHARED, inner)?;
        self.graph.map(mixed + shared)
    }

    fn stack(&self, names: [Name; 2], shape: [usize; 3]) -> Result<Weight> {
        let [all, one] = names.map(|name| self.name(name, "weight"));
        if self.tensors.contains_key(&all) {
            return self.weight(&all, &shape);
        }
        let experts = (0..shape[0]).map(|expert| self.weight(&one.replace('@', &expert.to_string()), &shape[1..]));
        Ok(Weight::stack(experts.collect::<Result<_>>()?))
    }
}
