//! Gives an engine a cache that it has not computed: another slot's, or one that was stored.

use std::cell::RefCell;

use lanecast_base::Result;
use lanecast_ir::Bindings;
use lanecast_text::Prompt;

use super::checkpoints::MARGIN;
use super::{Conversation, Engine};

impl Engine {
    /// Copies what the conversation of that slot has of `prompt`.
    pub async fn copy_from(&mut self, slot: usize, other: &RefCell<Conversation>, prompt: &Prompt) -> Result<()> {
        self.clear()?;
        self.runner.discard_results().await?;
        let room = other.borrow().shared_with(prompt);
        let session = self.runner.session.slot()?;
        session.reserve(room).await?;
        // The other slot may have gone on meanwhile. From here on nothing waits.
        let mut copy = other.borrow().clone();
        copy.prompt.tokens.truncate(room);
        session.copy_slot(slot, copy.shared_with(prompt).min(copy.cached()));
        self.runner.past.set(copy.cached());
        let shared = copy.shared_with(prompt);
        self.sequence.conversation.replace(Conversation { past: self.runner.past.clone(), ..copy });
        self.forget_from(shared)
    }

    /// What the caches and states of that many tokens take.
    pub fn bytes_for(&mut self, tokens: usize) -> Result<usize> {
        let sizes = if tokens > 0 { self.state_sizes(tokens)? } else { Vec::new() };
        Ok(sizes.into_iter().fold(0, usize::saturating_add))
    }

    pub fn state_sizes(&mut self, tokens: usize) -> Result<Vec<usize>> {
        Ok(self.runner.session.slot()?.state_sizes(tokens))
    }

    /// Whether a cache serves a prompt that has only some of its tokens.
    pub fn can_cut_back(&self) -> bool {
        !self.sequence.drafting.is_recurrent
    }

    /// How many tokens of a prompt to store. A recurrent state serves only prompts that have all of them, and the last
    /// few are likely to differ.
    pub fn storable(&self, prompt: &Prompt) -> usize {
        prompt.tokens.len().saturating_sub(if self.can_cut_back() { 0 } else { MARGIN })
    }

    /// Forgets all tokens if a ring has wrapped. A longer sequence may then have overwritten some that a later prompt
    /// would go back to, and a stored prefix could not tell which.
    pub fn clear_wrapped_rings(&mut self) -> Result<()> {
        if self.runner.session.slot()?.shortest_past() > 0 { self.clear() } else { Ok(()) }
    }

    /// What a sequence of that length is computed with. Its cache is of no use with others.
    pub async fn switches_at(&mut self, length: usize) -> Result<Vec<i32>> {
        self.sequence.switches.at(Bindings::step(length, 0)).await
    }

    /// One of the states, after `compute`.
    pub async fn read_state(&mut self, index: usize) -> Result<Vec<u8>> {
        self.runner.session.slot()?.read_state(index, self.runner.past.get()).await
    }

    /// Puts back the states of `tokens`, of which those in `shared` are wanted. `read` gives each state's bytes by its
    /// index. If it fails to, the engine is left empty.
    pub async fn write_states(
        &mut self,
        tokens: usize,
        shared: Prompt,
        read: &impl AsyncFn(usize) -> Option<Vec<u8>>,
    ) -> Result<bool> {
        self.clear()?;
        self.runner.discard_results().await?;
        let flags = self.switches_at(tokens).await?;
        let session = self.runner.session.slot()?;
        session.reserve(tokens).await?;
        for (index, size) in session.state_sizes(tokens).into_iter().enumerate() {
            let Some(bytes) = read(index).await.filter(|bytes| bytes.len() == size) else { return Ok(false) };
            session.write_state(index, tokens, &bytes);
        }
        self.runner.past.set(tokens);
        let own = &mut *self.sequence.conversation.borrow_mut();
        own.asked = shared.tokens.len();
        own.prompt = shared;
        own.flags = flags;
        own.checkpoints.at_fork(session, tokens);
        Ok(true)
    }
}
