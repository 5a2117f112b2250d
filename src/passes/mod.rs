//! The optimizer: named rewrites, applied in order, each until it no longer fires.
//!
//! Folding, common subexpressions and dead code are not passes: `Graph::add` and
//! `Graph::rebuild` do them between any two sweeps.

mod cache;
mod fuse;
mod last_position;
mod quantize;
mod sweep;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::HashMap;

use crate::error::{Result, ensure};
use crate::graph::{Graph, Value};
pub use quantize::quantize;
use sweep::Sweep;

/// Looks at the node that makes a value, and replaces values if it matches.
type Rule = fn(&mut Sweep, Value) -> Option<()>;

/// All are bit-exact on the CPU interpreter, except that `kv-cache` rounds a step's own keys and
/// values to the cache's type before they are used instead of after.
const PASSES: [(&str, Rule); 8] = [
    ("kv-cache", cache::kv_cache),
    ("silu", fuse::silu),
    ("swiglu", fuse::swiglu),
    ("last-position", last_position::hoist_slice),
    ("gate-up", fuse::gate_up),
    ("qkv", fuse::qkv),
    ("skip-norm", fuse::skip_norm),
    ("rope-cache", cache::rope_cache),
];

pub fn check_names(disabled: &[String]) -> Result<()> {
    let names = PASSES.map(|(name, _)| name);
    for name in disabled {
        let known = name == "all" || names.contains(&name.as_str());
        ensure!(known, InvalidArgument, "there is no pass called {name}; use all, {}", names.join(", "));
    }
    Ok(())
}

pub fn optimize(graph: &Graph, disabled: &[String]) -> Result<Graph> {
    let mut graph = graph.rebuild(&HashMap::new())?;
    verify::verify(&graph)?;
    for (name, rule) in PASSES {
        if !disabled.iter().any(|off| off == name || off == "all") {
            graph = apply(graph, rule).map_err(|error| error.within(format_args!("pass {name}")))?;
        }
    }
    Ok(graph)
}

fn apply(mut graph: Graph, rule: Rule) -> Result<Graph> {
    loop {
        let fired;
        (graph, fired) = Sweep::run(graph, rule)?;
        verify::verify(&graph)?;
        if !fired {
            return Ok(graph);
        }
    }
}
