//! Generates text: the engine's tokens, decoded as they come, up to an end token or a stop string.

mod chooser;
mod logprobs;

use std::ops::ControlFlow;

use chooser::HostChooser;
use lanecast_base::{Result, bail, ensure};
use lanecast_grammar::Grammar;
use lanecast_ir::Penalties;
use lanecast_text::{Prompt, TextStream, Tokenizer};
pub use logprobs::*;
use serde::Serialize;

use super::engine::{Chooser, DraftCounts, Reply, ReplySettings, check_prompt};
use super::{Constraint, GenerateOptions, Model, Progress};

/// A bias that rules a token out. The sampler takes logits that are not finite for a sign of damage.
const BAN: f32 = -1e30;

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// The token limit or the end of the context.
    Length,
}

#[derive(Debug, Serialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// How many of the prompt's tokens were not computed again.
    #[serde(skip)]
    pub cached_tokens: usize,
}

#[derive(Debug, Serialize)]
pub struct Completion {
    /// Empty if the model has no tokenizer.
    pub text: String,
    /// Without a final end token.
    pub tokens: Vec<u32>,
    pub finish_reason: FinishReason,
    pub usage: Usage,
    pub draft: DraftCounts,
}

/// What one token adds. Text that was held back comes in a last piece, with no logits or logprobs.
pub struct Piece<'a> {
    pub text: &'a str,
    pub logits: &'a [f32],
    pub logprobs: Option<Logprobs>,
}

impl Model {
    pub fn constrain(&self, grammar: &Grammar) -> Result<Constraint> {
        let tokenizer = self.text.tokenizer()?;
        let width = self.logits_width();
        let end_tokens: Vec<_> = self.text.end_tokens.iter().copied().filter(|&id| (id as usize) < width).collect();
        ensure!(!end_tokens.is_empty(), InvalidModel, "a schema needs an end token, and the model names none");
        Constraint::new(grammar, tokenizer.for_grammars(width, &end_tokens)?, tokenizer.starts_with_space())
    }

    /// Gives the errors that `generate` would before its first token, without waiting for a turn.
    pub fn check(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<()> {
        options.check()?;
        if !options.stop.is_empty() {
            self.text.tokenizer()?;
        }
        if let Some(setting) = self.text.defaults.unbuilt.filter(|_| options.temperature.is_none()) {
            bail!(
                UnsupportedArchitecture,
                "the model asks to generate with {setting}, which is not supported; give a temperature to do without it"
            );
        }
        let width = self.logits_width();
        if let Some(token) = options.logit_bias.keys().find(|&&token| token as usize >= width) {
            bail!(TokenOutOfRange, "logit_bias: token id {token} is out of range: the vocabulary has {width} tokens");
        }
        let images = prompt.attachments.runs.iter().filter(|run| !run.is_sound);
        let most = self.longest_image;
        let tokens = images.map(|run| run.tokens().len()).max().unwrap_or(0);
        ensure!(tokens <= most, ContextOverflow, "an image has {tokens} tokens that see each other; a step has {most}");
        check_prompt(&prompt.tokens, self.context(), self.vocabulary)
    }

    fn settings(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<ReplySettings> {
        let defaults = &self.text.defaults;
        let window = defaults.penalty_window.filter(|_| options.repetition_penalty.is_none());
        let penalties = Penalties {
            repetition: options.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0) as f32,
            window: window.unwrap_or(Penalties::WHOLE_SEQUENCE),
            presence: options.presence_penalty.unwrap_or(0.0) as f32,
            frequency: options.frequency_penalty.unwrap_or(0.0) as f32,
            reply: prompt.tokens.len(),
            ..Penalties::NONE
        };
        let asked = options.logit_bias.iter().map(|(&token, &bias)| (token, bias as f32));
        let banned = defaults.suppress_tokens.iter().flatten().filter(|&&token| (token as usize) < self.logits_width);
        Ok(ReplySettings {
            budget: options.max_tokens.or(defaults.budget(prompt.tokens.len())).unwrap_or(usize::MAX),
            sampling: options.sampling(defaults)?,
            penalties,
            bias: asked.chain(banned.map(|&token| (token, BAN))).collect(),
            with_logits: options.logits || options.top_logprobs.is_some(),
            drafts: self.drafts,
        })
    }

    /// Overlapping calls decode together, so each must be polled or dropped. Dropping one cancels it. `progress` counts
    /// the prompt's tokens.
    pub async fn generate(
        &self,
        prompt: &Prompt,
        options: &GenerateOptions,
        progress: Progress<'_>,
        mut emit: impl FnMut(Piece),
    ) -> Result<Completion> {
        self.check(prompt, options)?;
        let defaults = &self.text.defaults;
        let settings = self.settings(prompt, options)?;
        let mut chooser = HostChooser::if_needed(&prompt.tokens, options, &self.text, &settings, self.logits_width)?;
        let tokenizer = self.text.tokenizer().ok();
        let spell = if options.special_tokens { Tokenizer::bytes_or_name } else { Tokenizer::bytes };
        let stop = if options.stop.is_empty() && !options.ignore_eos { &defaults.stop_strings } else { &options.stop };
        let mut stream = TextStream::new(stop, prompt.is_chat && tokenizer.is_some_and(|t| t.starts_with_space()));
        let mut tokens = Vec::new();
        let mut finish_reason = FinishReason::Length;

        let mut accept = |token, logits: &[f32]| {
            let is_end = !options.ignore_eos && self.text.end_tokens.contains(&token);
            if !is_end {
                tokens.push(token);
                emit(Piece {
                    text: stream.push(&tokenizer.map(|tokenizer| spell(tokenizer, token)).unwrap_or_default()),
                    logits: if options.logits { logits } else { &[] },
                    logprobs: options.top_logprobs.map(|count| Logprobs::new(logits, token, count)),
                });
            }
            if is_end || stream.is_stopped() {
                finish_reason = FinishReason::Stop;
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        };
        let mut reply = Reply::new(settings, &mut accept);
        reply.chooser = chooser.as_mut().map(|chooser| chooser as &mut dyn Chooser);
        reply.progress = Some(progress);
        if reply.settings.budget > 0 && prompt.tokens.len() < self.context {
            let mut slot = self.slots.take(prompt).await?;
            self.prefixes.restore(&mut slot, prompt).await?;
            slot.run(prompt, &mut reply).await?;
        }
        let cached_tokens = reply.cached.unwrap_or(0).min(prompt.tokens.len());
        let draft = reply.counts;
        emit(Piece { text: stream.finish(), logits: &[], logprobs: None });

        let usage = Usage { prompt_tokens: prompt.tokens.len(), completion_tokens: tokens.len(), cached_tokens };
        Ok(Completion { text: stream.into_text(), tokens, finish_reason, usage, draft })
    }
}
