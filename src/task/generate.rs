//! Generates text: the engine's tokens, decoded as they come, up to an end token or a stop string.

use std::ops::ControlFlow;

use serde::Serialize;

use super::{GenerateOptions, Model};
use crate::error::Result;
use crate::text::{Prompt, TextStream};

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
}

#[derive(Debug, Serialize)]
pub struct Completion {
    /// Empty if the model has no tokenizer.
    pub text: String,
    /// Without a final end token.
    pub tokens: Vec<u32>,
    pub finish_reason: FinishReason,
    pub usage: Usage,
}

/// What one token adds. Text that was held back comes in a last piece, with no logits.
pub struct Piece<'a> {
    pub text: &'a str,
    pub logits: &'a [f32],
}

impl Model {
    /// Dropping the future cancels it, and leaves the model ready for another.
    pub async fn generate(
        &self,
        prompt: &Prompt,
        options: &GenerateOptions,
        mut emit: impl FnMut(Piece),
    ) -> Result<Completion> {
        options.check()?;
        let sampling = options.sampling(&self.text.defaults)?;
        let tokenizer = if options.stop.is_empty() { self.text.tokenizer().ok() } else { Some(self.text.tokenizer()?) };
        let mut stream =
            TextStream::new(&options.stop, prompt.is_chat && tokenizer.is_some_and(|t| t.starts_with_space()));
        let (mut tokens, mut finish_reason) = (Vec::new(), FinishReason::Length);

        let accept = |token, logits: &[f32]| {
            let is_end = !options.ignore_eos && self.text.end_tokens.contains(&token);
            if !is_end {
                tokens.push(token);
                emit(Piece { text: stream.push(&tokenizer.map(|t| t.bytes(token)).unwrap_or_default()), logits });
            }
            if is_end || stream.is_stopped() {
                finish_reason = FinishReason::Stop;
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        };
        let budget = options.max_tokens.unwrap_or(usize::MAX);
        self.engine.lock().await.run(&prompt.tokens, budget, sampling, options.logits, None, accept).await?;
        emit(Piece { text: stream.finish(), logits: &[] });

        let usage = Usage { prompt_tokens: prompt.tokens.len(), completion_tokens: tokens.len() };
        Ok(Completion { text: stream.into_text(), tokens, finish_reason, usage })
    }
}
