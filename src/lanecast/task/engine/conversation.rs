//! What a slot's cache holds. Other slots read this to find a prefix that they can copy, even while the slot works.

use std::cell::Cell;
use std::rc::Rc;

use lanecast_text::Prompt;

use super::checkpoints::{Checkpoints, MARGIN};

/// Dropping this many tokens of a conversation is cheaper than keeping a copy of it for their sake.
const FEW_TOKENS: usize = 16;

#[derive(Clone)]
pub struct Conversation {
    /// The last prompt, with its reply so far.
    pub(super) prompt: Prompt,
    /// The length of that prompt alone.
    pub(super) asked: usize,
    /// The switches that the cache was computed with.
    pub(super) flags: Vec<i32>,
    pub(super) checkpoints: Checkpoints,
    /// Its runner's. It is beyond the reply while steps run ahead, and stays so after a stop.
    pub(super) past: Rc<Cell<usize>>,
}

impl Conversation {
    pub(super) fn new(is_recurrent: bool, past: Rc<Cell<usize>>) -> Self {
        let prompt = Prompt::from_tokens(Vec::new());
        Self { prompt, asked: 0, flags: Vec::new(), checkpoints: Checkpoints::new(is_recurrent), past }
    }

    /// How many tokens its cache has.
    pub fn cached(&self) -> usize {
        self.past.get()
    }

    /// How many of the prompt's first tokens it will have cached once its own prompt is done.
    pub fn promises(&self, prompt: &Prompt) -> usize {
        self.shared_with(prompt).min(self.asked)
    }

    /// How many of the prompt's first tokens are its own. The prompt's last is never counted, since its logits are
    /// needed.
    pub fn shared_with(&self, prompt: &Prompt) -> usize {
        let own = &self.prompt;
        if prompt.scope != own.scope {
            return 0;
        }
        let same_ids = own.tokens.iter().zip(&prompt.tokens).take_while(|(old, new)| old == new).count();
        same_ids.min(own.attachments.shared_with(&prompt.attachments)).min(prompt.tokens.len().saturating_sub(1))
    }

    /// How many of those its cache can spare the prompt.
    pub fn reusable_for(&self, prompt: &Prompt) -> usize {
        self.checkpoints.latest(self.cached(), self.shared_with(prompt))
    }

    /// Whether the prompt is its next turn, or its last turn again, so that nothing of worth is lost to it.
    pub fn is_continued_by(&self, prompt: &Prompt) -> bool {
        let shared = self.shared_with(prompt);
        let repeats_turn = shared + MARGIN >= self.asked && 2 * shared > self.asked;
        repeats_turn || self.prompt.tokens.len().min(self.cached()) <= shared + FEW_TOKENS
    }
}
