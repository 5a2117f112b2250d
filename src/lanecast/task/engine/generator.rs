//! A decoder's part in the generation loop.
//!
//! A step may take in tokens that are only guesses: drafts, or what the device has sampled where the host has the last
//! word. Each result shows what the tokens really are. At the first one that differs from its guess, the sequence goes
//! back there and the steps in flight are abandoned. So the reply is the one that plain decoding gives.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use lanecast_backend::TensorMap;
use lanecast_base::{Result, ensure};
use lanecast_ir::names::{DRAFT, LOGITS, NEXT_TOKEN};
use lanecast_ir::{Bindings, NO_TOKEN};
use web_time::Instant;

use super::drafts::{Draft, Drafter, Guess, Outlook, StepTime};
use super::masks::Masks;
use super::{Reply, Sequence, switches};
use crate::task::runner::{Generator, Next, PromptChunk, Runner};

pub(super) struct TokenGenerator<'a, 'b> {
    sequence: &'a mut Sequence,
    reply: &'a mut Reply<'b>,
    logits_width: usize,
    /// The position of the last token that the reply may have.
    end: usize,
    flights: VecDeque<Flight>,
    /// The drafts that steps in flight have taken in, each with its position. At other positions they have taken what
    /// the device sampled.
    guesses: VecDeque<(usize, Guess)>,
    drafter: Drafter,
    masks: Masks,
    last_arrival: Instant,
}

/// A step in flight.
struct Flight {
    at: Bindings,
    predicts: bool,
    submitted: Instant,
    /// Whether the device had nothing else to do. `None` if its time tells nothing.
    is_lone: Option<bool>,
}

impl<'a, 'b> TokenGenerator<'a, 'b> {
    /// The last step of the prompt must be in flight.
    pub fn new(sequence: &'a mut Sequence, reply: &'a mut Reply<'b>, logits_width: usize, end: usize) -> Self {
        let now = Instant::now();
        let at = Bindings::step(1, sequence.conversation.borrow().cached() - 1);
        Self {
            drafter: Drafter::new(sequence.drafting.clone(), reply.settings.drafts),
            sequence,
            reply,
            logits_width,
            end,
            flights: [Flight { at, predicts: false, submitted: now, is_lone: None }].into(),
            guesses: VecDeque::new(),
            masks: Masks::default(),
            last_arrival: now,
        }
    }

    /// How many tokens the host knows.
    fn known(&self) -> usize {
        self.sequence.conversation.borrow().prompt.tokens.len()
    }

    /// Tokens that the grammar forces need no logits, so they go in together, as a prompt does. But if steps have run
    /// ahead, it is quicker to see whether those guessed them.
    pub fn take_forced(&mut self, runner: &Runner) -> Result<ControlFlow<()>> {
        while runner.past.get() <= self.known() && !self.reply.settings.with_logits {
            let Some(chooser) = &mut self.reply.chooser else { break };
            if chooser.forced()?.is_empty() {
                break;
            }
            let token = chooser.choose(&[])?;
            if self.take(token, &[]).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn take(&mut self, token: u32, logits: &[f32]) -> ControlFlow<()> {
        let mut conversation = self.sequence.conversation.borrow_mut();
        self.drafter.learn(&conversation.prompt.tokens, token);
        conversation.prompt.tokens.push(token);
        let is_last = conversation.prompt.tokens.len() > self.end;
        self.reply.has_ended = (self.reply.accept)(token, logits).is_break() || is_last;
        if self.reply.has_ended { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Whether a sequence of that length is computed as the cache was.
    async fn keeps_switches(&mut self, length: usize) -> Result<bool> {
        let flags = self.sequence.switches.at(Bindings::step(length, 0)).await?;
        Ok(flags == self.sequence.conversation.borrow().flags)
    }

    /// `None` if it is better to wait for the next result.
    async fn draft(&mut self, runner: &Runner) -> Result<Option<Draft>> {
        let past = runner.past.get();
        let known = self.known();
        let unknown = (past + 1).saturating_sub(known);
        let given = known.saturating_sub(past).max(1);
        let rows = runner.longest_step(1).min(runner.bounds().scored).min(self.end - past);
        let may_draft = runner.is_alone() && self.keeps_switches(past + rows).await?;
        let sampled = (unknown - self.guesses.len()) as i32;
        let agreement = if self.reply.chooser.is_some() { self.masks.agreement() } else { 1.0 };
        let outlook = Outlook {
            unknown,
            room: if may_draft { rows.saturating_sub(given) } else { 0 },
            chance: self.guesses.iter().map(|(_, guess)| guess.chance).product::<f32>() * agreement.powi(sampled),
            guessed: self.guesses.iter().map(|&(position, guess)| (position - known, guess.token)).collect(),
            is_in_batch: !runner.is_alone(),
            runs_ahead: runner.session.most_in_flight() > 1,
        };
        let conversation = self.sequence.conversation.clone();
        self.drafter.predict(&conversation, &self.reply.settings, &outlook, self.logits_width).await;
        Ok(self.drafter.choose(&conversation.borrow().prompt.tokens, &outlook))
    }

    /// The known tokens that the cache lacks, or else the one that the device has sampled, and then the draft.
    async fn step(&mut self, runner: &mut Runner, draft: &Draft) -> Result<(Bindings, TensorMap)> {
        let past = runner.past.get();
        let known = self.known();
        let first_guess = known.max(past);
        let new = (first_guess + draft.guesses.len() - past).max(1);
        let drafted = draft.guesses.len().saturating_sub(usize::from(past >= known));
        let at = Bindings { scored: drafted + 1, ..Bindings::step(new, past) };
        let mut inputs = switches::inputs(&self.sequence.switches.at(at).await?);

        let conversation = &mut *self.sequence.conversation.borrow_mut();
        let session = runner.session.slot()?;
        conversation.checkpoints.before_token(session, past, known);
        if self.guesses.is_empty() && past < known && (drafted > 0 || self.reply.chooser.is_some()) {
            conversation.checkpoints.before_guess(session, past);
        }
        inputs.extend(self.sequence.multimodal.inputs(&conversation.prompt.attachments, at));
        let given = conversation.prompt.tokens.iter().skip(past).copied();
        let tokens: Vec<_> = given.chain(draft.guesses.iter().map(|guess| guess.token)).collect();
        if !tokens.is_empty() {
            inputs.extend(self.sequence.tokens(&tokens, drafted));
        }
        self.guesses.extend((first_guess..).zip(draft.guesses.iter().copied()));
        Ok((at, inputs))
    }

    fn time(&mut self, flight: &Flight) {
        let now = Instant::now();
        let start = flight.submitted.max(std::mem::replace(&mut self.last_arrival, now));
        if let Some(is_lone) = flight.is_lone {
            let seconds = (now - start).as_secs_f32();
            self.drafter.record(StepTime { seconds, rows: flight.at.new, predicts: flight.predicts, is_lone });
        }
    }
}

impl Generator for TokenGenerator<'_, '_> {
    async fn next(&mut self, runner: &mut Runner) -> Result<Next> {
        let past = runner.past.get();
        let known = self.known();
        // Where a switch flips, the cache is of no use any more.
        if !self.keeps_switches(known.max(past + 1)).await? {
            return Ok(Next::End);
        }
        let mut predicts = false;
        let mut is_timed = runner.is_alone() && (runner.is_idle() || !self.flights.is_empty());
        let is_far_behind = known > past + runner.longest_step(1).min(runner.bounds().scored);
        let (at, mut inputs) = if is_far_behind {
            is_timed = false;
            let offered = past..known.min(past + runner.bounds().new);
            let PromptChunk { at, inputs, .. } = self.sequence.chunk(runner, offered)?;
            (at, inputs)
        } else {
            let Some(draft) = self.draft(runner).await? else { return Ok(Next::Wait) };
            predicts = draft.predicts;
            self.step(runner, &draft).await?
        };
        let runs_ahead = runner.session.most_in_flight() > 1;
        if let Some(chooser) = self.reply.chooser.as_mut().filter(|_| runs_ahead) {
            let is_exact = at.past + at.new == known;
            inputs.extend(self.masks.inputs(chooser.allowed()?, is_exact, &self.reply.settings));
        }
        let is_lone = is_timed.then_some(runs_ahead && self.flights.is_empty());
        self.flights.push_back(Flight { at, predicts, submitted: Instant::now(), is_lone });
        Ok(Next::Step { at, inputs, also: predicts.then_some(DRAFT) })
    }

    fn while_waiting(&mut self) -> Result<()> {
        self.reply.chooser.as_mut().map_or(Ok(()), |chooser| chooser.allowed().map(drop))
    }

    async fn accept(&mut self, runner: &mut Runner, outputs: &TensorMap) -> Result<ControlFlow<()>> {
        let Some(flight) = self.flights.pop_front() else { return Ok(ControlFlow::Continue(())) };
        self.time(&flight);
        self.reply.prompt_is_done(self.sequence.conversation.borrow().asked);
        let Bindings { past, new, scored, .. } = flight.at;
        let sampled: Vec<i32> = outputs.values(NEXT_TOKEN)?;
        let all_logits: Vec<f32> = outputs.find(LOGITS).map(|logits| logits.values()).unwrap_or_default();
        let predicted: Vec<u32> = outputs.find(DRAFT).map(|drafts| drafts.values()).unwrap_or_default();
        let first = past + new + 1 - scored;
        self.reply.counts.proposed += scored - 1;

        for (row, &sampled) in sampled.iter().enumerate().skip(self.known().saturating_sub(first)) {
            let position = first + row;
            ensure!(
                sampled != NO_TOKEN,
                NonFiniteLogits,
                "the logits at position {position} are not finite; the weights are damaged or need an f32 cache"
            );
            let sampled = sampled.cast_unsigned();
            let logits = row_of(&all_logits, row, scored);
            let mut token = sampled;
            if let Some(chooser) = &mut self.reply.chooser {
                let is_loose = Masks::is_loose(chooser.allowed()?);
                token = chooser.choose(logits)?;
                self.masks.learn(is_loose, token == sampled);
            }
            let guess = self.guesses.pop_front_if(|(at, _)| *at == position);
            let is_wrong = position < runner.past.get() && guess.map_or(sampled, |(_, guess)| guess.token) != token;
            self.reply.counts.accepted += usize::from(row + 1 < scored && !is_wrong);
            if is_wrong {
                runner.abandon();
                self.flights.clear();
                self.guesses.clear();
                self.sequence.conversation.borrow_mut().checkpoints.rewind(runner, position)?;
            }
            if self.take(token, if self.reply.settings.with_logits { logits } else { &[] }).is_break() {
                return Ok(ControlFlow::Break(()));
            }
            if is_wrong || row + 1 == scored {
                self.drafter.take_prediction(if token == sampled { row_of(&predicted, row, scored) } else { &[] });
                break;
            }
        }
        self.take_forced(runner)
    }
}

fn row_of<T>(all: &[T], row: usize, rows: usize) -> &[T] {
    let width = all.len() / rows;
    &all[row * width..][..width]
}
