//! What a caller asks of an engine for one reply, and what comes of it.

use std::ops::ControlFlow;

use lanecast_backend::TensorMap;
use lanecast_base::Result;
use lanecast_ir::names::{ALLOWED_TOKENS, LOGIT_BIAS, LOGITS, NEXT_TOKEN, SAMPLING};
use lanecast_ir::{Penalties, Sampling};
use tokio::sync::Notify;

use super::DraftCounts;

/// Chooses tokens on the host, by rules that the device's sampler cannot follow. What that samples is then only a
/// guess, on which later steps run ahead.
pub trait Chooser {
    /// A bit for each token that may come next, or none if all may. It is kept until the next token.
    fn allowed(&mut self) -> Result<&[u32]>;

    /// The tokens that must come next.
    fn forced(&mut self) -> Result<&[u32]>;

    /// Chooses the next token and takes it in. A forced one needs no logits.
    fn choose(&mut self, logits: &[f32]) -> Result<u32>;
}

#[derive(Clone)]
pub struct ReplySettings {
    /// The most tokens.
    pub budget: usize,
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// Added to the logits of these tokens.
    pub bias: Vec<(u32, f32)>,
    pub with_logits: bool,
    /// Whether to decode speculatively where that pays.
    pub drafts: bool,
}

pub struct Reply<'a> {
    pub settings: ReplySettings,
    pub chooser: Option<&'a mut dyn Chooser>,
    /// Gets each token, with its logits if those are wanted.
    pub accept: &'a mut dyn FnMut(u32, &[f32]) -> ControlFlow<()>,
    /// Hears how many of the prompt's tokens are done, and of how many.
    pub progress: Option<&'a mut dyn FnMut(usize, usize)>,
    /// How many of those were cached, once that is known.
    pub cached: Option<usize>,
    pub counts: DraftCounts,
    /// The requests that wait for its prompt.
    pub waiting: Option<&'a Notify>,
    pub(super) has_ended: bool,
    reported: Option<usize>,
}

impl ReplySettings {
    /// With neither penalties nor drafts.
    pub fn plain(budget: usize, sampling: Sampling) -> Self {
        Self { budget, sampling, penalties: Penalties::NONE, bias: Vec::new(), with_logits: false, drafts: false }
    }

    pub(super) fn encode(&self, is_masked: bool) -> TensorMap {
        let penalties = Penalties { is_biased: !self.bias.is_empty(), is_masked, ..self.penalties };
        TensorMap::new().with(SAMPLING, &[&self.sampling.encode()[..], &penalties.encode()].concat())
    }
}

impl<'a> Reply<'a> {
    pub fn new(settings: ReplySettings, accept: &'a mut dyn FnMut(u32, &[f32]) -> ControlFlow<()>) -> Self {
        Self {
            settings,
            chooser: None,
            accept,
            progress: None,
            cached: None,
            counts: DraftCounts::default(),
            waiting: None,
            has_ended: false,
            reported: None,
        }
    }

    pub(super) fn outputs(&self) -> &'static [&'static str] {
        if self.settings.with_logits || self.chooser.is_some() { &[NEXT_TOKEN, LOGITS] } else { &[NEXT_TOKEN] }
    }

    /// For its first step. A session that has never sampled needs even the inputs that are switched off.
    pub(super) fn sampler_inputs(&self, logits_width: usize, has_sampled: bool) -> TensorMap {
        let mut inputs = self.settings.encode(false);
        if !has_sampled || !self.settings.bias.is_empty() {
            let mut bias = vec![0.0; logits_width];
            self.settings.bias.iter().for_each(|&(token, addend)| bias[token as usize] += addend);
            inputs = inputs.with(LOGIT_BIAS, &bias);
        }
        if has_sampled { inputs } else { inputs.with(ALLOWED_TOKENS, &vec![0u32; logits_width.div_ceil(32)]) }
    }

    pub(super) fn prompt_is_at(&mut self, done: usize, length: usize) {
        self.waiting.inspect(|waiting| waiting.notify_waiters());
        if let Some(progress) = self.progress.as_mut().filter(|_| self.reported < Some(done)) {
            self.reported = Some(done);
            progress(done, length);
        }
    }

    pub(super) fn prompt_is_done(&mut self, length: usize) {
        self.prompt_is_at(length, length);
        self.progress = None;
        self.waiting = None;
    }
}
