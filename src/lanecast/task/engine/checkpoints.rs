//! Takes a session back to an earlier position, for a prompt that shares only a prefix with the last one, or
//! after a wrong guess.
//!
//! A KV cache can be cut anywhere, and a sliding window's ring only so far. A recurrent state cannot be cut at all, so
//! it is saved at the positions where a later prompt is likely to part from this one.

use lanecast_backend::{CHECKPOINTS, SlotSession};
use lanecast_base::Result;
use lanecast_kernels::VECTOR_TOKENS;

use crate::task::runner::Runner;

/// Where an earlier prompt parted from the one before it, as after a system prompt that many share.
const FORK: usize = 0;
/// Just before the end of the prompt, for a template that rewrites the reply and what introduces it.
const PROMPT: usize = 1;
/// These take turns during the reply, so that one lies before any stop, however many steps have run past it.
const REPLY: [usize; 2] = [2, 3];
/// Before the first of the steps in flight that has a guessed token.
const GUESS: usize = 4;

/// How far before the end of a prompt, or before a stop, there is a checkpoint at least.
pub const MARGIN: usize = VECTOR_TOKENS;

/// A checkpoint in a prompt takes a step more, so one at a fork must spare this many tokens.
const LEAST_GAIN: usize = 32;

/// A position for each checkpoint. Zero is none: the start needs no checkpoint.
type Positions = [usize; CHECKPOINTS];

#[derive(Clone)]
pub struct Checkpoints {
    pub is_recurrent: bool,
    saved: Positions,
    /// Those that the current prompt is to save.
    due: Positions,
}

impl Checkpoints {
    pub fn new(is_recurrent: bool) -> Self {
        Self { is_recurrent, saved: Positions::default(), due: Positions::default() }
    }

    /// Where a session that is at `past` can go on from, at the latest at `position`, as far as its recurrent states
    /// decide that.
    pub fn latest(&self, past: usize, position: usize) -> usize {
        if position >= past || !self.is_recurrent {
            return position.min(past);
        }
        self.saved.into_iter().filter(|&saved| saved <= position).fold(0, usize::max)
    }

    /// Forgets the tokens from `position` on, and as many before them as it must.
    pub fn rewind(&mut self, runner: &mut Runner, position: usize) -> Result<()> {
        self.due = Positions::default();
        if position >= runner.past.get() {
            return Ok(());
        }
        let session = runner.session.slot()?;
        let latest = self.latest(runner.past.get(), position);
        let past = if latest < session.shortest_past() { 0 } else { latest };
        runner.past.set(past);
        self.saved = self.saved.map(|saved| if saved <= past { saved } else { 0 });
        find(self.saved, past).inspect(|&checkpoint| session.restore(checkpoint));
        Ok(())
    }

    /// Goes back for a prompt of `length` tokens, of which the first `shared` are as before.
    pub fn begin_prompt(&mut self, runner: &mut Runner, shared: usize, length: usize) -> Result<()> {
        self.rewind(runner, shared)?;
        let past = runner.past.get();
        if self.is_recurrent {
            self.due[PROMPT] = length.saturating_sub(MARGIN).max(past);
            self.due[FORK] = if (past + LEAST_GAIN..self.due[PROMPT]).contains(&shared) { shared } else { 0 };
        }
        Ok(())
    }

    /// Saves what is due before a step of the prompt, and returns how far that step may go.
    pub fn before_chunk(&mut self, session: &mut dyn SlotSession, past: usize) -> usize {
        if let Some(checkpoint) = find(self.due, past) {
            self.save(session, checkpoint, past);
        }
        self.due.into_iter().filter(|&due| due > past).fold(usize::MAX, usize::min)
    }

    /// Saves what is due before a step of the reply. The host has seen `accepted` tokens, the prompt's included.
    pub fn before_token(&mut self, session: &mut dyn SlotSession, past: usize, accepted: usize) {
        let newest = self.saved[..GUESS].iter().copied().fold(0, usize::max);
        if self.is_recurrent && newest + MARGIN <= accepted.min(past) {
            let [first, second] = REPLY;
            let older = if self.saved[first] <= self.saved[second] { first } else { second };
            self.save(session, older, past);
        }
    }

    /// Saves the states at a position where prompts are known to part.
    pub fn at_fork(&mut self, session: &mut dyn SlotSession, past: usize) {
        if self.is_recurrent {
            self.save(session, FORK, past);
        }
    }

    /// Saves what is due before a step with guesses, if all before it are known to be right.
    pub fn before_guess(&mut self, session: &mut dyn SlotSession, past: usize) {
        if self.is_recurrent && find(self.saved, past).is_none() {
            self.save(session, GUESS, past);
        }
    }

    fn save(&mut self, session: &mut dyn SlotSession, checkpoint: usize, past: usize) {
        session.save(checkpoint);
        self.saved[checkpoint] = past;
    }
}

fn find(positions: Positions, past: usize) -> Option<usize> {
    positions.iter().position(|&position| position > 0 && position == past)
}
