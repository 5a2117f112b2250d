//! Makes a decoder's graph into the one that an engine runs: it samples its own next token.

use std::collections::HashMap;

use lanecast_base::{Result, bail, ensure};
use lanecast_ir::names::{ALLOWED_TOKENS, DRAFT, DRAFTED, LOGIT_BIAS, LOGITS, NEXT_TOKEN, SAMPLING};
use lanecast_ir::{Bindings, DType, Dim, Expr, Graph, Math, Node, Op, Penalties, Sampling, Symbol, Value, dims};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_models::{Decoder, DraftHead};
use lanecast_passes::{Hardware, Optimized};

use super::multimodal::Multimodal;
use crate::task::{Draft, LoadOptions};

/// The most prompt tokens in one step. It bounds scratch memory and the length of a submission.
pub const CHUNK: usize = 512;

/// How many conversations a model keeps at most, each in a slot. As many tokens fit the kernels for a few.
pub const SLOTS: usize = VECTOR_TOKENS;

/// The sampler compares token ids as floats, and RoPE's tables take positions as floats.
const MAX_EXACT: usize = 1 << 24;

/// The optimized graph, and the largest step and past that an engine wants to run.
pub fn prepare(decoder: Decoder, options: &LoadOptions, hardware: Hardware) -> Result<(Optimized, Bindings)> {
    let limits = [options.context, decoder.graph.positions, Some(decoder.context)];
    let context = limits.into_iter().flatten().fold(MAX_EXACT, usize::min);
    let scores_all = options.draft != Draft::Off && decoder.graph.shape(decoder.logits).contains(&Symbol::New.into());
    let longest_image = if Multimodal::of(&decoder.graph).images_see_ahead { decoder.longest_image } else { 0 };
    let optimized = options.optimize(with_sampling(decoder)?, hardware)?;
    let may_look_ahead = optimized.graph.nodes().iter().any(|node| may_look_ahead(&optimized.graph, node));
    let new = if may_look_ahead { 1 } else { CHUNK.max(longest_image).min(context) };
    let scored = if scores_all { VECTOR_TOKENS.min(new) } else { 1 };
    let takes_turns = options.parallel() == 1;
    Ok((optimized, Bindings { scored, slots: SLOTS, takes_turns, ..Bindings::step(new, context) }))
}

/// Ids below this have an embedding.
pub fn vocabulary(Decoder { graph, tokens, .. }: &Decoder) -> usize {
    let lookups = graph.nodes().iter().filter(|node| *node.op == Op::Gather && graph.source(node.inputs[1]) == *tokens);
    lookups.filter_map(|node| graph.shape(node.inputs[0])[0].fixed()).fold(MAX_EXACT, usize::min)
}

/// Whether a token might see later ones of its step. An export that was traced on one token has no
/// causal mask, and is right only for steps of one.
fn may_look_ahead(graph: &Graph, node: &Node) -> bool {
    let Op::Attention(form) = &*node.op else {
        return matches!(*node.op, Op::Softmax { .. }) && node.outputs[0].shape.last() == Some(&Dim::total());
    };
    let mask = form.extras.take(&node.inputs[3..]).mask.map(|&mask| graph.base(mask));
    form.after != Some(0) && !mask.is_some_and(|mask| graph.shape(mask).contains(&Symbol::New.into()))
}

/// Gives the graph its outputs: the next tokens, their logits, and the drafts of a multi-token head.
fn with_sampling(decoder: Decoder) -> Result<Graph> {
    let vocabulary = vocabulary(&decoder);
    let Decoder { mut graph, tokens, logits, head, .. } = decoder;
    let ty = graph.ty(logits).clone();
    let (Some(choices), [batch, rows, _]) = (ty.width(), &ty.shape[..]) else {
        bail!(UnsupportedArchitecture, "the logits are {ty:?}, not [1, tokens, vocabulary]");
    };
    ensure!(
        batch.is(1) && choices <= vocabulary,
        InvalidModel,
        "the logits are {ty:?}, but {vocabulary} tokens have an embedding"
    );

    let scored = if *rows == Symbol::New.into() { Symbol::Scored.into() } else { Dim::ONE };
    let last = graph.slice(logits, 1, rows - &scored, &scored)?;
    let settings = graph.input(SAMPLING, DType::F32, dims![Sampling::LENGTH + Penalties::LENGTH])?;
    let bias = graph.input(LOGIT_BIAS, DType::F32, dims![choices])?;
    let allowed = graph.input(ALLOWED_TOKENS, DType::I32, dims![choices.div_ceil(32)])?;
    let sampled = graph.add(Op::Sample { position: Dim::total() }, &[last, settings, tokens, bias, allowed])?;
    graph.outputs.clear();
    graph.output(NEXT_TOKEN, sampled);
    graph.output(LOGITS, last);
    let Some(DraftHead { following, drafts }) = head else { return Ok(graph) };
    graph.output(DRAFT, drafts);
    let known = following_tokens(&mut graph, tokens, sampled)?;
    graph.rebuild(&HashMap::from([(following, known)]))
}

/// The token after each of a step's: the next one that it was given, or the sampled one where that is only a draft or
/// missing. The sampler has overwritten the first of `tokens` by then, which follows no other.
fn following_tokens(graph: &mut Graph, tokens: Value, sampled: Value) -> Result<Value> {
    let drafted = graph.input(DRAFTED, DType::I32, dims![])?;
    let new = Dim::from(Symbol::New);
    let next = Expr::index(1) + 1;
    let row = Expr::index(1) - (&new - Symbol::Scored);
    let is_given = (&next + drafted).less(&new);
    graph.tabulate(
        DType::I32,
        &dims![1, new],
        is_given.select(tokens.at([0.into(), next]), sampled.at([row]).maximum(0)),
    )
}
