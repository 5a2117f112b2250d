//! Speculative decoding: <https://arxiv.org/abs/2211.17192>. A step takes in a few guessed tokens after the known one,
//! and so verifies them all in one reading of the weights.
//!
//! The sampler's random numbers follow from the seed and the position alone. So a guess is right exactly if it is the
//! token that the sampler draws, and no rejection sampling is needed.
//!
//! Guesses come from a lookup in the sequence, and from a predictor: the model's own multi-token head, or a draft
//! model. Each has a chance of being right, which is learned as the reply goes on. For each step the drafter takes
//! whatever promises the most tokens for its measured cost, which may be no draft at all, or to wait for a result.

mod costs;
mod lookup;

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use async_trait::async_trait;
pub(super) use costs::Costs;
pub use costs::StepTime;
use lanecast_base::Result;
use lanecast_ir::{Graph, Op};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_text::Prompt;
use lookup::Lookup;
use serde::Serialize;
use web_time::Instant;

use super::{Conversation, ReplySettings};

/// Drafting must promise this many times the plain speed, since its estimates are rough.
const LEAST_GAIN: f32 = 1.08;

/// How often a predictor is taken to be right at first.
const PREDICTOR_PRIOR: f32 = 0.75;

/// After about this many tokens without a predictor, it is tried again.
const PREDICTOR_MEMORY: f32 = 256.0;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct DraftCounts {
    /// The drafted tokens that steps have verified, and those of them that were right.
    pub proposed: usize,
    pub accepted: usize,
}

/// A smaller model with the same vocabulary.
#[async_trait(?Send)]
pub trait DraftModel {
    /// Up to `settings.budget` tokens after the prompt.
    async fn continuation(&self, prompt: Prompt, settings: ReplySettings) -> Result<Vec<u32>>;
}

/// What all slots of a model share for drafting.
pub struct Drafting {
    pub is_recurrent: bool,
    /// How many tokens its multi-token head predicts. Zero if it has none.
    pub head_depth: usize,
    pub model: OnceCell<Rc<dyn DraftModel>>,
    pub costs: RefCell<Costs>,
    /// For tests, whose costs are fixed.
    #[cfg(test)]
    pub is_untimed: std::cell::Cell<bool>,
}

impl Drafting {
    pub fn new(graph: &Graph) -> Self {
        Self {
            is_recurrent: graph.nodes().iter().any(|node| matches!(*node.op, Op::Recurrent { .. })),
            head_depth: graph.optional_output().and_then(|output| graph.ty(graph.outputs[output]).width()).unwrap_or(0),
            model: OnceCell::new(),
            costs: RefCell::default(),
            #[cfg(test)]
            is_untimed: false.into(),
        }
    }

    fn measure(&self, record: impl FnOnce(&mut Costs)) {
        #[cfg(test)]
        if self.is_untimed.get() {
            return;
        }
        record(&mut self.costs.borrow_mut());
    }
}

/// A running mean that follows its last few samples.
#[derive(Clone, Copy)]
pub struct Mean {
    pub value: f32,
    weight: f32,
}

impl Mean {
    const MOST_WEIGHT: f32 = 24.0;

    /// The prior counts as `weight` samples.
    pub fn new(prior: f32, weight: f32) -> Self {
        Self { value: prior, weight }
    }

    pub fn add(&mut self, sample: f32) {
        self.weight = (self.weight + 1.0).min(Self::MOST_WEIGHT);
        self.value += (sample - self.value) / self.weight;
    }

    /// Goes back to the prior, in about `memory` calls.
    fn fade(&mut self, prior: f32, memory: f32) {
        self.value += (prior - self.value) / memory;
        self.weight -= self.weight / memory;
    }
}

#[derive(Clone, Copy)]
pub struct Guess {
    pub token: u32,
    /// That it is right, if all before it are.
    pub chance: f32,
}

/// Where a sequence stands before a step.
pub struct Outlook {
    /// How many tokens the steps in flight will give. The last of them is the step's first.
    pub unknown: usize,
    /// How many drafts the step has room for.
    pub room: usize,
    /// That the steps in flight have taken in only right tokens, and that the device samples the right one next.
    pub chance: f32,
    /// The drafts among those tokens, each with its distance from the known ones.
    pub guessed: Vec<(usize, u32)>,
    /// The times of a batch are not this sequence's, so none are measured.
    pub is_in_batch: bool,
    pub runs_ahead: bool,
}

/// What a step takes in after the known tokens. With none of those, it is a guess of the step's first token too.
#[derive(Default)]
pub struct Draft {
    pub guesses: Vec<Guess>,
    /// Whether the step should run the multi-token head.
    pub predicts: bool,
}

/// Drafts for one reply.
pub struct Drafter {
    shared: Rc<Drafting>,
    /// `None` if it is not to draft, and only decides how far to run ahead.
    lookup: Option<Lookup>,
    /// What the predictor expects next, and how often it is right.
    predicted: VecDeque<u32>,
    reliability: Mean,
    has_predictor: bool,
    /// How many tokens the draft model has seen.
    shown: usize,
}

impl Drafter {
    pub fn new(shared: Rc<Drafting>, drafts: bool) -> Self {
        Self {
            has_predictor: drafts && (shared.head_depth > 0 || shared.model.get().is_some()),
            shared,
            lookup: drafts.then(Lookup::default),
            predicted: VecDeque::new(),
            reliability: Mean::new(PREDICTOR_PRIOR, 4.0),
            shown: 0,
        }
    }

    pub fn record(&self, time: StepTime) {
        self.shared.measure(|costs| costs.record(time));
    }

    /// Hears of the token that follows `tokens`.
    pub fn learn(&mut self, tokens: &[u32], token: u32) {
        self.lookup.iter_mut().for_each(|lookup| lookup.learn(tokens, token));
        match self.predicted.pop_front() {
            Some(predicted) if predicted == token => self.reliability.add(1.0),
            Some(_) => {
                self.reliability.add(0.0);
                self.predicted.clear();
            }
            None => self.reliability.fade(PREDICTOR_PRIOR, PREDICTOR_MEMORY),
        }
    }

    /// What the multi-token head expects after the known tokens, if it has run.
    pub fn take_prediction(&mut self, tokens: &[u32]) {
        self.predicted = tokens.iter().copied().collect();
    }

    /// Asks the draft model, where that promises more than a lookup. It can only cost time, so its failure is no error.
    pub async fn predict(
        &mut self,
        conversation: &RefCell<Conversation>,
        settings: &ReplySettings,
        outlook: &Outlook,
        logits_width: usize,
    ) {
        let shared = self.shared.clone();
        let Some(model) = shared.model.get().filter(|_| outlook.unknown == 0) else { return };
        let (budget, rate) = self.best_prediction(outlook);
        let looked_up = self.looked_up(&conversation.borrow().prompt.tokens, outlook);
        if budget == 0 || rate < self.best(&looked_up, outlook, true).1 {
            return;
        }
        let prompt = conversation.borrow().prompt.clone();
        let length = prompt.tokens.len();
        let start = Instant::now();
        let settings = ReplySettings { budget, with_logits: false, drafts: false, ..settings.clone() };
        let tokens = model.continuation(prompt, settings).await.unwrap_or_default();
        self.has_predictor = !tokens.is_empty();
        // The time to catch up with a long stretch is not that of a draft.
        if length <= std::mem::replace(&mut self.shown, length) + 2 * VECTOR_TOKENS {
            shared.measure(|costs| costs.record_prediction(start.elapsed().as_secs_f32(), budget));
        }
        self.predicted = tokens.into_iter().take_while(|&token| (token as usize) < logits_width).collect();
    }

    /// `None` if it is better to wait for the next result.
    pub fn choose(&mut self, tokens: &[u32], outlook: &Outlook) -> Option<Draft> {
        let &Outlook { unknown, chance, .. } = outlook;
        let looked_up = self.looked_up(tokens, outlook);
        let costs = self.shared.costs.borrow();
        if !outlook.is_in_batch && !costs.knows_step() {
            return Some(Draft::default());
        }
        let (length, rate) = self.best(&looked_up, outlook, false);
        let (depth, predictor_rate) = self.best_prediction(outlook);
        let is_promising = chance < 1.0 || depth > 0 || length > 0;
        if is_promising && outlook.runs_ahead && !outlook.is_in_batch && !costs.knows_latency() {
            return (unknown == 0).then(Draft::default);
        }
        if unknown == 0 {
            let chance = self.reliability.value;
            let predicted: Vec<_> = self.predicted.iter().map(|&token| Guess { token, chance }).collect();
            let (predicted_length, predicted_rate) = self.best(&predicted, outlook, false);
            let guesses = if predicted_rate > rate { &predicted[..predicted_length] } else { &looked_up[..length] };
            let predicts = self.shared.head_depth > 0 && depth > 0 && predictor_rate > rate;
            return Some(Draft { guesses: guesses.into(), predicts });
        }

        // A draft now holds only if the steps in flight give what the lookup expects.
        let (pending, further) = looked_up.split_at(unknown.min(looked_up.len()));
        let holds = if pending.len() < unknown { 0.0 } else { pending.iter().map(|guess| guess.chance).product() };
        let (length, rate) = self.best(further, outlook, false);
        let drafting = if length > 0 { holds * rate / LEAST_GAIN } else { 0.0 };
        let after_waiting = holds * self.best(further, outlook, true).1 + (1.0 - holds) / (1.0 + costs.latency());
        if after_waiting.max(predictor_rate) > drafting.max(chance) {
            return None;
        }
        let guesses = if drafting > chance { &looked_up[unknown - 1..unknown + length] } else { &[] };
        let mut guesses = guesses.to_vec();
        // The first stands for all that the device has yet to sample.
        guesses.iter_mut().take(1).for_each(|first| first.chance = (holds / chance).min(1.0));
        Some(Draft { guesses, predicts: false })
    }

    /// For the tokens of the steps in flight and those after them. It is of no use if it parts from their drafts.
    fn looked_up(&mut self, tokens: &[u32], outlook: &Outlook) -> Vec<Guess> {
        let lookup = self.lookup.as_mut().filter(|_| outlook.room > 0);
        let guesses = lookup.map(|lookup| lookup.guesses(tokens, outlook.unknown + outlook.room)).unwrap_or_default();
        let agrees = |&(index, token): &(usize, u32)| guesses.get(index).is_some_and(|guess| guess.token == token);
        if outlook.guessed.iter().all(agrees) { guesses } else { Vec::new() }
    }

    /// How many of the guesses to verify, and the tokens that this gives in the time of a plain step.
    fn best(&self, guesses: &[Guess], outlook: &Outlook, waits: bool) -> (usize, f32) {
        let chances = guesses.iter().map(|guess| guess.chance).take(outlook.room);
        self.best_of(&mut { chances }, &|_| 0.0, waits)
    }

    /// How many tokens to ask the predictor for, and what steps then give. Both are zero if it does not pay.
    fn best_prediction(&self, outlook: &Outlook) -> (usize, f32) {
        let costs = self.shared.costs.borrow();
        if !self.has_predictor || !costs.knows_step() {
            return (0, 0.0);
        }
        let is_model = self.shared.model.get().is_some();
        let depth = if is_model { outlook.room } else { self.shared.head_depth.min(outlook.room) };
        let cost = |tokens: usize| {
            if is_model { costs.latency() + costs.prediction() * tokens as f32 } else { costs.prediction() }
        };
        let best = self.best_of(&mut std::iter::repeat_n(self.reliability.value, depth), &cost, true);
        if best.0 > 0 && best.1 > LEAST_GAIN { best } else { (0, 0.0) }
    }

    /// `cost` is that of making so many guesses. If the host `waits` for each result, it pays the latency each time.
    /// Otherwise it does so only after a wrong guess, unless waiting is cheaper than the steps that it would waste.
    fn best_of(
        &self,
        chances: &mut dyn Iterator<Item = f32>,
        cost: &dyn Fn(usize) -> f32,
        waits: bool,
    ) -> (usize, f32) {
        let costs = self.shared.costs.borrow();
        let latency = costs.latency();
        let plain = if waits { 1.0 / (1.0 + latency) } else { 1.0 };
        let mut best = (0, plain);
        let mut all_right = 1.0;
        let mut tokens = 1.0;
        for (length, chance) in (1..).zip(chances) {
            all_right *= chance;
            tokens += all_right;
            let stall = if waits { latency } else { latency.min((1.0 - all_right) * latency.max(1.0)) };
            // A recurrent state goes back to before the step, so the right tokens are taken in again.
            let repeated = if self.shared.is_recurrent { tokens - all_right * (length + 1) as f32 } else { 0.0 };
            let rate = tokens / (1.0 + costs.row() * (length as f32 + repeated) + stall + cost(length));
            if rate > best.1.max(plain * LEAST_GAIN) {
                best = (length, rate);
            }
        }
        best
    }
}
