//! Drives a decoder on token ids: the prompt in chunks, then one token after another.
//!
//! A sampled token stays on the device and feeds the next step, so several steps are submitted
//! before the first is read. Steps that run past a stop only write cache positions that the next
//! prompt overwrites.

use std::ops::ControlFlow;

use super::LoadOptions;
use crate::backend::{Device, Session, Step};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Bindings, DType, Dim, Graph, NO_TOKEN, Op, Sampling, Type, dims};
use crate::models::{Decoder, TOKENS_INPUT};
use crate::passes;
use crate::report::Reporter;

const SAMPLING_INPUT: usize = TOKENS_INPUT + 1;

/// The most prompt tokens in one step. It bounds scratch memory and the length of a submission.
const CHUNK: usize = 512;

/// Token ids and positions travel as floats.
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
    pub async fn load(decoder: Decoder, device: Device, options: &LoadOptions, reporter: &Reporter) -> Result<Self> {
        let limits = [options.context, decoder.graph.positions, Some(decoder.context)];
        let context = limits.into_iter().flatten().fold(MAX_EXACT, usize::min);
        let logits_width = decoder.graph.ty(decoder.logits).width().unwrap_or_default();
        let (mut graph, vocabulary) = with_sampling(decoder)?;
        if let Some(to) = options.quantize.conversion() {
            graph = passes::quantize(graph, to)?;
        }
        graph = passes::optimize(&graph, &options.disable_pass)?;
        let session = device.load(graph, Bindings { new: CHUNK.min(context), past: context }, reporter).await?;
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
        let (budget, outputs) = (budget.min(self.context() - prompt.len()), if with_logits { 2 } else { 1 });
        // Steps that ran past the last stop.
        while self.session.receive().await?.is_some() {}
        if budget == 0 {
            return Ok(());
        }
        self.prefill(prompt, sampling, outputs).await?;
        let mut submitted = 1;
        for received in 0..budget {
            while submitted < budget.min(received + self.session.steps_in_flight()) {
                self.session.submit(Step { at: Bindings { new: 1, past: self.cached }, inputs: &[], outputs }).await?;
                self.cached += 1;
                submitted += 1;
            }
            let results = self.session.receive().await?.ok_or_else(|| error!(Internal, "a step gave no result"))?;
            if results[0][0] == NO_TOKEN {
                self.cached = 0;
                bail!(
                    NonFiniteLogits,
                    "the logits at position {} are not finite; the weights are damaged or need an f32 cache",
                    self.sequence.len()
                );
            }
            let token = results[0][0] as u32;
            self.sequence.push(token);
            if accept(token, results.get(1).map_or(&[], Vec::as_slice)).is_break() {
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
    async fn prefill(&mut self, prompt: &[u32], sampling: Sampling, outputs: usize) -> Result<()> {
        let shared = self.sequence.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.forget_from(shared);
        self.sequence = prompt.to_vec();
        let settings = sampling.encode();
        for chunk in prompt[self.cached..].chunks(self.session.bounds().new) {
            let tokens: Vec<f32> = chunk.iter().map(|&token| token as f32).collect();
            let at = Bindings { new: chunk.len(), past: self.cached };
            let outputs = if at.past + at.new == prompt.len() { outputs } else { 0 };
            self.session
                .submit(Step { at, inputs: &[(TOKENS_INPUT, &tokens), (SAMPLING_INPUT, &settings)], outputs })
                .await?;
            self.cached += chunk.len();
        }
        Ok(())
    }
}

/// Gives the graph its two outputs, the next token and its logits. Also returns the size of the vocabulary.
fn with_sampling(Decoder { mut graph, tokens, logits, .. }: Decoder) -> Result<(Graph, usize)> {
    let ty = graph.ty(logits).clone();
    let (Some(choices), [batch, rows, _]) = (ty.width(), &ty.shape[..]) else {
        bail!(UnsupportedArchitecture, "the logits are {ty:?}, not [1, tokens, vocabulary]");
    };
    let tables =
        graph.nodes().iter().filter(|node| node.op == Op::Gather).filter_map(|node| graph.weight(node.inputs[0]));
    let vocabulary = tables.map(|table| table.rows).fold(MAX_EXACT, usize::min);
    ensure!(
        batch.is(1) && choices <= vocabulary,
        InvalidModel,
        "the logits are {ty:?}, but {vocabulary} tokens have an embedding"
    );

    let last = graph.slice(logits, 1, rows - 1, 1)?;
    let ty = Type { dtype: DType::F32, shape: dims![Sampling::LENGTH] };
    let settings = graph.add(Op::Input { index: SAMPLING_INPUT, ty }, &[])?;
    graph.outputs = vec![graph.add(Op::Sample { position: Dim::total() }, &[last, settings, tokens])?, last];
    Ok((graph, vocabulary))
}
