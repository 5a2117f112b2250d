//! The optimizer: graph rewrites, mostly operator fusion, that spare dispatches and trips to memory.
//!
//! Models and ONNX exports spell their blocks in plain ops, and the passes find the norms, RoPE and attention in them.
//! A rule matches formulas and not ONNX ops (see `pattern`), so one rule serves every exporter and file format. Each
//! pass has a name by which it can be turned off. They run in the order of `PASSES`, each until it no longer fires, and
//! docs/optimizer.md lists them.
//!
//! Shape folding, common subexpressions and dead code are not passes: `Graph::add` and `Graph::rebuild` do them between
//! any two sweeps.

mod activations;
mod attention;
mod cache;
mod casts;
mod cost;
mod elementwise;
mod gates;
pub mod gradients;
mod inline;
mod last_position;
mod low_rank;
mod mask;
mod matmul;
mod norms;
mod pattern;
mod quantize;
mod rope;
mod sweep;
#[cfg(test)]
mod tests;
mod verify;
mod weights;

use std::collections::BTreeMap;

pub use cost::Hardware;
use lanecast_base::{Result, ensure};
use lanecast_ir::{Graph, Value};
pub use low_rank::add_low_rank;
pub use quantize::quantize;
use serde::Serialize;
use sweep::Sweep;

/// Looks at the node that makes a value, and replaces values if it matches.
type RewriteRule = fn(&mut Sweep, Value) -> Option<()>;

/// The most that a pass does to results, on the interpreter. A shader compiler takes liberties of its own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Effect {
    #[serde(rename = "bit-exact")]
    Exact,
    #[serde(rename = "reorders arithmetic")]
    Reorders,
    /// As `Reorders`, and a rounding to 16 bits may move or go.
    #[serde(rename = "moves a rounding")]
    Rounds,
}

use Effect::{Exact, Reorders, Rounds};

struct Pass(&'static str, Effect, &'static [RewriteRule]);

/// It cannot be disabled, and is not reported.
const ALWAYS: &str = "";

const FOLD_WEIGHTS: &str = "fold-weights";

/// A pass that others must see the work of, and that must see theirs, is here twice.
const PASSES: &[Pass] = &[
    Pass("identity-cast", Exact, &[casts::idle]),
    Pass("quantize-pairs", Exact, &[casts::requantized]),
    Pass("fold-cast", Reorders, &[weights::cast]),
    Pass(FOLD_WEIGHTS, Reorders, &[weights::computed]),
    Pass("fold-transpose", Reorders, &[weights::transposed]),
    Pass(ALWAYS, Exact, &[weights::unfolded]),
    Pass("conv-batch-norm", Reorders, &[weights::batch_norm]),
    Pass("constant-select", Exact, &[elementwise::constant_select]),
    Pass("layer-norm", Reorders, &[norms::layer]),
    Pass("rms-norm", Reorders, &[norms::rms]),
    Pass("l2-norm", Reorders, &[norms::l2]),
    Pass("norm-affine", Exact, &[norms::affine]),
    Pass("norm-casts", Rounds, &[casts::around_norm]),
    Pass("norm-affine", Exact, &[norms::affine]),
    Pass("rsqrt", Exact, &[activations::rsqrt]),
    Pass("silu", Exact, &[activations::silu]),
    Pass("gelu", Rounds, &[activations::gelu]),
    Pass("swiglu", Exact, &[activations::swiglu]),
    Pass("rope", Exact, &[rope::whole, rope::by_halves, rope::partial]),
    Pass("attention", Rounds, &[attention::softmax]),
    Pass("repeat-kv", Exact, &[attention::repeated_heads]),
    Pass("causal-mask", Reorders, &[mask::causal]),
    Pass("linear-attention-gates", Rounds, &[gates::linear_attention]),
    Pass("kv-cache", Rounds, &[cache::kv_cache]),
    Pass("last-position", Exact, &[last_position::hoist_slice]),
    Pass("matmul-bias", Exact, &[matmul::bias]),
    Pass("gate-up", Exact, &[matmul::gate_up]),
    Pass("qkv", Exact, &[matmul::qkv]),
    Pass("rope-cache", Exact, &[cache::rope_cache]),
    Pass("norm-matmul", Reorders, &[matmul::norm, matmul::residual]),
    Pass("skip-norm", Exact, &[norms::skip]),
    Pass("elementwise", Exact, &[elementwise::spell, elementwise::merge]),
    Pass("epilogue", Exact, &[elementwise::epilogue]),
    Pass("identity-cast", Exact, &[casts::widening]),
];

#[derive(Clone, Copy, Default)]
pub struct PassSettings<'a> {
    /// Names of passes, or `all`.
    pub disabled: &'a [String],
    /// Those that fire whatever the cost model says.
    pub forced: &'a [String],
    pub hardware: Hardware,
}

#[derive(Debug, Serialize)]
pub struct PassOutcome {
    pub name: &'static str,
    pub effect: Effect,
    pub enabled: bool,
    pub fired: usize,
    /// Why it left a place that nearly matched, and how many such places there were.
    pub near_misses: BTreeMap<String, usize>,
}

pub struct Optimized {
    pub graph: Graph,
    pub outcomes: Vec<PassOutcome>,
}

/// Each once, where it last runs.
fn named() -> impl Iterator<Item = &'static Pass> {
    let is_last = |&(index, Pass(name, ..)): &(usize, &Pass)| PASSES[index + 1..].iter().all(|later| later.0 != *name);
    PASSES.iter().enumerate().filter(is_last).map(|(_, pass)| pass).filter(|pass| pass.0 != ALWAYS)
}

fn selects(list: &[String], name: &str) -> bool {
    name != ALWAYS && list.iter().any(|entry| entry == name || entry == "all")
}

pub fn check_names(given: &[String]) -> Result<()> {
    let names: Vec<_> = named().map(|pass| pass.0).collect();
    for name in given {
        let known = name == "all" || names.contains(&name.as_str());
        ensure!(known, InvalidArgument, "there is no pass called {name}; use all, {}", names.join(", "));
    }
    Ok(())
}

pub fn optimize(graph: &Graph, settings: PassSettings) -> Result<Optimized> {
    let outcome = |&Pass(name, effect, _)| PassOutcome {
        name,
        effect,
        enabled: !selects(settings.disabled, name),
        fired: 0,
        near_misses: BTreeMap::new(),
    };
    let mut outcomes: Vec<_> = named().map(outcome).collect();
    let mut sweep = Sweep::new(graph, settings.hardware)?;
    verify::verify(&sweep)?;
    for &Pass(name, _, rules) in PASSES.iter().filter(|pass| !selects(settings.disabled, pass.0)) {
        sweep.is_forced = selects(settings.forced, name);
        sweep.visits_doubles = name == FOLD_WEIGHTS;
        for &rule in rules {
            let (fired, near_misses) =
                sweep.exhaust(rule).map_err(|error| error.within(format_args!("pass {name}")))?;
            if let Some(outcome) = outcomes.iter_mut().find(|outcome| outcome.name == name) {
                outcome.fired += fired;
                outcome.near_misses.extend(near_misses);
            }
        }
    }
    verify::verify(&sweep)?;
    Ok(Optimized { graph: sweep.graph, outcomes })
}
