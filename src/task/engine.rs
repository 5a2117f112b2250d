//! Drives a decoder on token ids: the prompt in chunks, then one token after another.
//!
//! A sampled token stays on the device and feeds the next step, so several steps are submitted
//! before the first is read. Steps that run past a stop only write cache positions that the next
//! prompt overwrites.

use std::ops::ControlFlow;

use super::LoadOptions;
use crate::backend::{Data, Device, Place, Session, Step};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Bindings, DType, Dim, Graph, NO_TOKEN, Op, Sampling, dims};
use crate::models::{Decoder, TOKENS_INPUT};
use crate::report::Reporter;

const SAMPLING_INPUT: usize = TOKENS_INPUT + 1;

/// The most prompt tokens in one step. It bounds scratch memory and the length of a submission.
const CHUNK: usize = 512;

/// The sampler compares token ids as floats, and RoPE's tables take positions as floats.
const MAX_EXACT: usize = 1 << 24;

pub struct Engine {
    session: Box<dyn Session>,
    /// Ids below this have an embedding.
    pub vocabulary: usize,
    pub logits_width: usize,
    /// The last prompt and its reply. The cache holds the first `cached` of these.
    sequence: Vec<u32>,
    cached: usize,
}

impl Engine {
    pub async fn load(
        decoder: Decoder,
        mut device: Device,
        options: &LoadOptions,
        reporter: &Reporter,
    ) -> Result<Self> {
        let (vocabulary, logits_width) = (vocabulary(&decoder), decoder.graph.ty(decoder.logits).width().unwrap_or(0));
        let (graph, bounds) = prepare(decoder, options)?;
        let session = device.load(graph, bounds, reporter).await?;
        Ok(Self { session, vocabulary, logits_width, sequence: Vec::new(), cached: 0 })
    }

    pub fn context(&self) -> usize {
        self.session.bounds().past
    }

    pub fn kernels(&self, new: usize) -> Vec<&str> {
        self.session.kernels(new.min(self.session.bounds().new))
    }

    /// Makes the next prompt be computed from `position` on, even if the cache has more of it.
    pub fn forget_from(&mut self, position: usize) {
        self.cached = self.cached.min(position);
    }

    /// Samples up to `budget` tokens after `prompt`, and hands each to `accept`, with its logits if
    /// those are wanted. The future may be dropped at any point.
    pub async fn run(
        &mut self,
        prompt: &[u32],
        budget: usize,
        sampling: Sampling,
        with_logits: bool,
        mut accept: impl FnMut(u32, &[f32]) -> ControlFlow<()>,
    ) -> Result<()> {
        self.check(prompt)?;
        let (budget, outputs) =
            (budget.min(self.context() - prompt.len()), &[Place::Host; 2][..1 + usize::from(with_logits)]);
        // Steps that ran past the last stop.
        while self.session.receive().await?.is_some() {}
        if budget == 0 {
            return Ok(());
        }
        self.prefill(prompt, sampling, outputs).await?;
        let mut submitted = 1;
        for received in 0..budget {
            while submitted < budget.min(received + self.session.steps_in_flight()) {
                self.session.submit(Step { at: Bindings::step(1, self.cached), inputs: &[], outputs }).await?;
                self.cached += 1;
                submitted += 1;
            }
            let results = self.session.receive().await?.ok_or_else(|| error!(Internal, "a step gave no result"))?;
            let token: i32 = results[0].values()[0];
            if token == NO_TOKEN {
                self.cached = 0;
                bail!(
                    NonFiniteLogits,
                    "the logits at position {} are not finite; the weights are damaged or need an f32 cache",
                    self.sequence.len()
                );
            }
            let token = token.cast_unsigned();
            self.sequence.push(token);
            if accept(token, &results.get(1).map(Data::values).unwrap_or_default()).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn check(&self, prompt: &[u32]) -> Result<()> {
        let (length, context, vocabulary) = (prompt.len(), self.context(), self.vocabulary);
        ensure!(length > 0, InvalidArgument, "the prompt is empty");
        ensure!(length <= context, ContextOverflow, "the prompt has {length} tokens, and the context holds {context}");
        match prompt.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => {
                bail!(TokenOutOfRange, "token id {token} is out of range: the vocabulary has {vocabulary} tokens")
            }
            None => Ok(()),
        }
    }

    /// Submits what the cache lacks of `prompt`, and at least its last token, whose logits are needed.
    async fn prefill(&mut self, prompt: &[u32], sampling: Sampling, outputs: &[Place]) -> Result<()> {
        let shared = self.sequence.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.forget_from(shared);
        self.sequence = prompt.to_vec();
        let settings = Data::of(&sampling.encode());
        for chunk in prompt[self.cached..].chunks(self.session.bounds().new) {
            let inputs = &[(TOKENS_INPUT, Data::of(chunk)), (SAMPLING_INPUT, settings.clone())];
            let at = Bindings::step(chunk.len(), self.cached);
            let outputs = if at.past + at.new == prompt.len() { outputs } else { &[] };
            self.session.submit(Step { at, inputs, outputs }).await?;
            self.cached += chunk.len();
        }
        Ok(())
    }
}

/// The graph that an engine runs, and the largest step and past that it wants to.
pub fn prepare(decoder: Decoder, options: &LoadOptions) -> Result<(Graph, Bindings)> {
    let limits = [options.context, decoder.graph.positions, Some(decoder.context)];
    let context = limits.into_iter().flatten().fold(MAX_EXACT, usize::min);
    Ok((options.optimize(with_sampling(decoder)?)?, Bindings::step(CHUNK.min(context), context)))
}

/// Ids below this have an embedding.
fn vocabulary(Decoder { graph, tokens, .. }: &Decoder) -> usize {
    let lookups = graph.nodes().iter().filter(|node| node.op == Op::Gather && graph.source(node.inputs[1]) == *tokens);
    lookups.filter_map(|node| graph.weight(node.inputs[0])).map(|table| table.rows).fold(MAX_EXACT, usize::min)
}

/// Gives the graph its two outputs, the next token and its logits.
fn with_sampling(decoder: Decoder) -> Result<Graph> {
    let vocabulary = vocabulary(&decoder);
    let Decoder { mut graph, tokens, logits, .. } = decoder;
    let ty = graph.ty(logits).clone();
    let (Some(choices), [batch, rows, _]) = (ty.width(), &ty.shape[..]) else {
        bail!(UnsupportedArchitecture, "the logits are {ty:?}, not [1, tokens, vocabulary]");
    };
    ensure!(
        batch.is(1) && choices <= vocabulary,
        InvalidModel,
        "the logits are {ty:?}, but {vocabulary} tokens have an embedding"
    );

    let last = graph.slice(logits, 1, rows - 1, 1)?;
    let settings = graph.input(SAMPLING_INPUT, DType::F32, dims![Sampling::LENGTH])?;
    graph.outputs = vec![graph.add(Op::Sample { position: Dim::total() }, &[last, settings, tokens])?, last];
    Ok(graph)
}
