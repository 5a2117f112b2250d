//! Drives a decoder on token ids. It keeps its last prompt and reply, so that the next prompt can reuse their cache.

mod checkpoints;
mod conversation;
mod drafts;
mod generator;
mod graph;
mod masks;
mod multimodal;
mod reply;
mod snapshots;
pub(super) mod switches;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use lanecast_backend::{Device, Forks, TensorMap};
use lanecast_base::Reporter;
use lanecast_base::{Result, bail, ensure};
use lanecast_ir::names::{DRAFTED, NEXT_TOKEN, TOKENS};
use lanecast_ir::{Bindings, Graph};
use lanecast_models::Decoder;
use lanecast_text::Prompt;

use super::LoadOptions;
use super::outline::Summary;
use super::runner::{PromptChunk, Runner};
pub use conversation::Conversation;
use drafts::Drafting;
pub use drafts::{DraftCounts, DraftModel};
use generator::TokenGenerator;
pub use graph::{prepare, vocabulary};
use multimodal::Multimodal;
pub use reply::{Chooser, Reply, ReplySettings};
use switches::Switches;

pub struct Engine {
    pub runner: Runner,
    /// Ids below this have an embedding.
    pub vocabulary: usize,
    pub logits_width: usize,
    sequence: Sequence,
}

/// What a step needs to go on from the cache.
struct Sequence {
    conversation: Rc<RefCell<Conversation>>,
    switches: Switches,
    multimodal: Multimodal,
    /// Shared with its forks.
    drafting: Rc<Drafting>,
    /// Whether a step has been given all of the sampler's inputs.
    has_sampled: bool,
}

impl Sequence {
    fn new(runner: &Runner, switches: Switches, multimodal: Multimodal, drafting: Rc<Drafting>) -> Self {
        let conversation = Rc::new(Conversation::new(drafting.is_recurrent, runner.past.clone()).into());
        Self { conversation, switches, multimodal, drafting, has_sampled: false }
    }
}

/// A decoder that has been optimized. An engine can be made of it more than once.
pub struct Blueprint {
    pub graph: Graph,
    bounds: Bindings,
    vocabulary: usize,
    logits_width: usize,
    switches: Switches,
}

impl Blueprint {
    pub async fn new(decoder: Decoder, device: &Device, options: &LoadOptions) -> Result<(Self, Summary)> {
        let vocabulary = graph::vocabulary(&decoder);
        let logits_width = decoder.graph.ty(decoder.logits).width().unwrap_or(0);
        let switches = Switches::load(&decoder.switches).await?;
        let (optimized, bounds) = prepare(decoder, options, device.hardware())?;
        let summary = Summary::of(&optimized);
        Ok((Self { graph: optimized.graph, bounds, vocabulary, logits_width, switches }, summary))
    }

    /// `graph` is its own, or that with an adapter.
    pub async fn load(&self, graph: Graph, device: &mut Device, reporter: &Reporter) -> Result<Engine> {
        let Self { vocabulary, logits_width, bounds, .. } = *self;
        let multimodal = Multimodal::of(&graph);
        let drafting = Drafting::new(&graph).into();
        let runner = Runner::new(device, graph, bounds, reporter).await?;
        let sequence = Sequence::new(&runner, self.switches.clone(), multimodal, drafting);
        Ok(Engine { runner, vocabulary, logits_width, sequence })
    }
}

impl Engine {
    pub async fn load(
        decoder: Decoder,
        mut device: Device,
        options: &LoadOptions,
        reporter: &Reporter,
    ) -> Result<Self> {
        let (blueprint, _) = Blueprint::new(decoder, &device, options).await?;
        blueprint.load(blueprint.graph.clone(), &mut device, reporter).await
    }

    /// Makes the engines of the other slots.
    pub fn forks(&mut self) -> Result<Forks<Self>> {
        let Self { vocabulary, logits_width, .. } = *self;
        let multimodal = self.sequence.multimodal;
        let drafting = self.sequence.drafting.clone();
        let runners = self.runner.forks()?;
        let switches = self.sequence.switches.clone();
        Ok(Box::new(move |slot| {
            let runner = runners(slot);
            let switches = switches.clone();
            let drafting = drafting.clone();
            Box::pin(async move {
                let runner = runner.await?;
                let sequence = Sequence::new(&runner, switches, multimodal, drafting);
                Ok(Self { runner, vocabulary, logits_width, sequence })
            })
        }))
    }

    /// It and its forks ask that model for drafts.
    pub fn draft_with(&self, model: Rc<dyn DraftModel>) {
        _ = self.sequence.drafting.model.set(model);
    }

    pub fn conversation(&self) -> Rc<RefCell<Conversation>> {
        self.sequence.conversation.clone()
    }

    pub fn context(&self) -> usize {
        self.runner.bounds().past
    }

    /// An image whose tokens see each other must fit in a step.
    pub fn longest_image(&self) -> usize {
        if self.sequence.multimodal.images_see_ahead { self.runner.bounds().new } else { usize::MAX }
    }

    pub fn kernels(&self, new: usize) -> Vec<&str> {
        self.runner.session.kernels(new.min(self.runner.bounds().new))
    }

    /// Makes the next prompt be computed from `position` on, even if the cache has more of it.
    pub fn forget_from(&mut self, position: usize) -> Result<()> {
        self.sequence.conversation.borrow_mut().checkpoints.rewind(&mut self.runner, position)
    }

    /// Forgets all tokens, and leaves their room to the other slots.
    pub fn clear(&mut self) -> Result<()> {
        self.runner.session.slot()?.clear();
        self.forget_from(0)
    }

    /// Makes `prompt` the conversation, and keeps what the cache has of it.
    pub async fn begin(&mut self, prompt: &Prompt) -> Result<()> {
        check_prompt(&prompt.tokens, self.context(), self.vocabulary)?;
        self.rewind_for(prompt.clone()).await?;
        self.sequence.conversation.borrow_mut().asked = prompt.tokens.len();
        Ok(())
    }

    /// Generates the reply to the prompt that has begun, or the rest of it after an error. The future may be dropped
    /// at any point.
    pub async fn generate(&mut self, reply: &mut Reply<'_>) -> Result<()> {
        let asked = self.sequence.conversation.borrow().asked;
        let budget = reply.settings.budget.min(self.context() - asked);
        // No step takes in the last token.
        let end = asked + budget - 1;
        while budget > 0 && !reply.has_ended {
            self.prefill(reply).await?;
            let outputs = reply.outputs();
            let mut generator = TokenGenerator::new(&mut self.sequence, reply, self.logits_width, end);
            if generator.take_forced(&self.runner)?.is_continue() {
                _ = self.runner.decode(end, outputs, &mut generator).await?;
            }
            // Unless the reply has ended, a switch has flipped. Past LongRoPE's threshold all keys are others, so they
            // are computed again.
        }
        Ok(())
    }

    /// Computes the prompt that has begun, and waits for that.
    pub async fn compute(&mut self, reply: &mut Reply<'_>) -> Result<()> {
        self.prefill(reply).await?;
        self.runner.discard_results().await?;
        reply.prompt_is_done(self.runner.past.get());
        Ok(())
    }

    async fn rewind_for(&mut self, prompt: Prompt) -> Result<()> {
        // A step that a cancelled reply has left behind must run before the states are taken back.
        if !self.runner.is_idle() {
            self.runner.discard_results().await?;
        }
        let length = prompt.tokens.len();
        let flags = self.sequence.switches.at(Bindings::step(length, 0)).await?;
        let own = &mut *self.sequence.conversation.borrow_mut();
        let shared = if flags == own.flags { own.shared_with(&prompt) } else { 0 };
        own.checkpoints.begin_prompt(&mut self.runner, shared, length)?;
        own.flags = flags;
        own.prompt = prompt;
        Ok(())
    }

    /// Submits what the cache lacks of the conversation, and at least its last token, whose logits are needed.
    async fn prefill(&mut self, reply: &mut Reply<'_>) -> Result<()> {
        if reply.cached.is_some() {
            let so_far = self.sequence.conversation.borrow().prompt.clone();
            self.rewind_for(so_far).await?;
        }
        let Self { runner, sequence, logits_width, .. } = self;
        let length = sequence.conversation.borrow().prompt.tokens.len();
        let mut done = runner.past.get();
        reply.cached.get_or_insert(done);
        let mut sampler = Some(reply.sampler_inputs(*logits_width, sequence.has_sampled));
        let outputs = reply.outputs();
        let chunk = |runner: &mut Runner, offered: Range<usize>| {
            // A GPU is still at work on the chunk before this one.
            let submitted = offered.start;
            reply.prompt_is_at(if runner.session.most_in_flight() > 1 { done } else { submitted }, length);
            done = submitted;
            let mut chunk = sequence.chunk(runner, offered)?;
            chunk.inputs.extend(sampler.take().unwrap_or_default());
            Ok(chunk)
        };
        runner.prefill(length, outputs, chunk).await?;
        sequence.has_sampled = true;
        Ok(())
    }
}

impl Sequence {
    /// The next step of known tokens. It ends early at a checkpoint, at an image's edge, or to spare waiting for
    /// shaders.
    fn chunk(&self, runner: &mut Runner, offered: Range<usize>) -> Result<PromptChunk> {
        let Conversation { prompt, flags, checkpoints, .. } = &mut *self.conversation.borrow_mut();
        let Prompt { tokens, attachments, .. } = prompt;
        let past = offered.start;
        let checkpoint = checkpoints.before_chunk(runner.session.slot()?, past);
        let (edge, sees_ahead) = self.multimodal.next_edge(attachments, past);
        let longest = if sees_ahead { usize::MAX } else { runner.longest_step(tokens.len() - past) };
        let new = longest.min(offered.end.min(checkpoint).min(edge) - past);
        let at = Bindings { ahead: if sees_ahead { new } else { 0 }, ..Bindings::step(new, past) };
        let mut inputs = switches::inputs(flags);
        inputs.extend(self.tokens(&tokens[past..past + new], 0));
        inputs.extend(self.multimodal.inputs(attachments, at));
        Ok(PromptChunk { at, inputs, awaited: Some(NEXT_TOKEN) })
    }

    /// The inputs for a step's tokens, of which the last few are `drafted`.
    fn tokens(&self, tokens: &[u32], drafted: usize) -> TensorMap {
        let inputs = TensorMap::new().with(TOKENS, tokens);
        if self.drafting.head_depth > 0 { inputs.with(DRAFTED, &[drafted as i32]) } else { inputs }
    }
}

pub fn check_prompt(prompt: &[u32], context: usize, vocabulary: usize) -> Result<()> {
    let length = prompt.len();
    ensure!(length > 0, InvalidArgument, "the prompt is empty");
    ensure!(length <= context, ContextOverflow, "the prompt has {length} tokens, and the context holds {context}");
    if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
        bail!(TokenOutOfRange, "token id {token} is out of range: the vocabulary has {vocabulary} tokens");
    }
    Ok(())
}
