//! A prompt that reuses a prefix must give the logits that the interpreter gives when it starts afresh.

mod batching;
mod prefixes;
mod speculation;

use std::cell::Cell;
use std::ops::{ControlFlow, Range};

use futures_lite::future::{or, yield_now};
use lanecast_backend::{Backend, Device, Gpu, Level};
use lanecast_base::Reporter;
use lanecast_io::encoding::Encoding;
use lanecast_ir::Symbol::New;
use lanecast_ir::names::TOKENS;
use lanecast_ir::{
    AttentionForm, DType, Extras, Float, Graph, LinearAttention, Math, Op, Sampling, Scalar, Storage, TOKEN_AXIS, Type,
    Value, dims,
};
use lanecast_models::Decoder;
use lanecast_testing::{Spelled, error, weight};
use lanecast_text::Prompt;
use pollster::block_on;

use super::graph::CHUNK;
use super::{Engine, Reply, ReplySettings};
use crate::task::LoadOptions;

const VOCABULARY: usize = 40;
const WIDTH: usize = 8;
const SAMPLING: Sampling = Sampling { temperature: 50.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 1 };
const BACKENDS: [Backend; 2] = [Backend::Cpu, Backend::Auto];

/// How far a ring can be cut back.
const SPARE: usize = CHUNK + 128;

#[derive(Clone, Copy)]
enum Mixer {
    Attention { before: Option<usize> },
    Convolution,
    Linear,
    Experts,
}

const PLAIN: &[Mixer] = &[Mixer::Attention { before: None }];
const WINDOWED: &[Mixer] = &[Mixer::Attention { before: Some(5) }, Mixer::Attention { before: Some(11) }];
const RECURRENT: &[Mixer] = &[Mixer::Convolution, Mixer::Linear, Mixer::Attention { before: Some(5) }];

const EXPERTS: &[Mixer] = &[Mixer::Attention { before: None }, Mixer::Experts];

/// Each kind of layer on each backend.
fn all_models() -> impl Iterator<Item = (Backend, &'static [Mixer])> {
    BACKENDS.into_iter().flat_map(|backend| [PLAIN, WINDOWED, RECURRENT, EXPERTS].map(|layers| (backend, layers)))
}

fn settings(budget: usize) -> ReplySettings {
    ReplySettings { with_logits: true, ..ReplySettings::plain(budget, SAMPLING) }
}

/// Its first token is the seed, so that prompts of different seeds share nothing.
fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    [seed as u32].into_iter().chain(std::iter::repeat_with(|| rng.u32(..VOCABULARY as u32))).take(length).collect()
}

impl Engine {
    /// Returns how many of the prompt's tokens were cached.
    async fn run(
        &mut self,
        tokens: &[u32],
        settings: ReplySettings,
        mut accept: impl FnMut(u32, &[f32]) -> ControlFlow<()>,
    ) -> usize {
        let mut reply = Reply::new(settings, &mut accept);
        self.begin(&Prompt::from_tokens(tokens.into())).await.unwrap();
        self.generate(&mut reply).await.unwrap();
        reply.cached.unwrap()
    }
}

fn experts(graph: &mut Graph, x: Value) -> Value {
    const COUNT: usize = 4;
    let tokens = graph.reshape(x, &dims![New, WIDTH]).unwrap();
    let scores = graph.projection(tokens, Encoding::F32, COUNT);
    let choices = graph.add(Op::Route { chosen: 2, normalized: true }, &[scores]).unwrap();
    let tokens = graph.reshape(x, &dims![New, 1, WIDTH]).unwrap();
    let results = graph.experts(tokens, choices, weight(Encoding::F32, COUNT * WIDTH, WIDTH, 9), false, None).unwrap();
    let mixed = graph.mix(results, choices.port(1)).unwrap();
    graph.reshape(mixed, &dims![1, New, WIDTH]).unwrap()
}

fn recurrent(graph: &mut Graph, shape: &[usize]) -> Value {
    let ty = Type { dtype: DType::F32, shape: shape.iter().map(|&size| size.into()).collect() };
    graph.add(Op::Recurrent { index: graph.updates.len(), ty }, &[]).unwrap()
}

fn mix(graph: &mut Graph, x: Value, layer: Mixer) -> Value {
    let [q, k, v] = [(); 3].map(|()| {
        let projected = graph.projection(x, Encoding::F32, WIDTH);
        let bounded = graph.node(projected.tanh());
        graph.split_heads(bounded, 2).unwrap()
    });
    let heads = match layer {
        Mixer::Attention { before } => {
            let [k, v] = [k, v].map(|x| {
                let past = graph.state_for(x, graph.updates.len(), Storage::F32).unwrap();
                let all = graph.concat(&[past, x], TOKEN_AXIS).unwrap();
                graph.updates.push(all);
                all
            });
            graph.attention(AttentionForm { before, ..AttentionForm::causal(0.5) }, [q, k, v], Extras::NONE).unwrap()
        }
        Mixer::Convolution => {
            let past = recurrent(graph, &[1, 2, 3, WIDTH / 2]);
            let all = graph.concat(&[past, v], TOKEN_AXIS).unwrap();
            let update = graph.slice(all, TOKEN_AXIS, New, 3).unwrap();
            graph.updates.push(update);
            graph.slice(all, TOKEN_AXIS, 0, New).unwrap()
        }
        Mixer::Experts => return experts(graph, x),
        // With no decay, every token leaves its mark for good.
        Mixer::Linear => {
            let (has_decay, has_beta, has_gates, squashes_beta, has_trail) = Default::default();
            let form = LinearAttention { scale: Float(0.01), has_decay, has_beta, has_gates, squashes_beta, has_trail };
            let state = recurrent(graph, &[1, 2, WIDTH / 2, WIDTH / 2]);
            let y = graph.add(Op::LinearAttention(form), &[q, k, v, state]).unwrap();
            graph.updates.push(y.port(1));
            y
        }
    };
    graph.join_heads(heads).unwrap()
}

fn open(backend: Backend) -> Device {
    match backend {
        Backend::Cpu => Device::cpu(),
        _ => Device::on(block_on(Gpu::open(backend, Level::Full, false)).unwrap().into()),
    }
}

fn load(layers: &[Mixer], backend: Backend) -> Engine {
    load_on(layers, open(backend))
}

fn load_on(layers: &[Mixer], device: Device) -> Engine {
    load_decoder(decoder(layers), device)
}

fn decoder(layers: &[Mixer]) -> Decoder {
    let mut graph = Graph::default();
    let tokens = graph.input(TOKENS, DType::I32, dims![1, New]).unwrap();
    let table = graph.matrix(weight(Encoding::F32, VOCABULARY, WIDTH, 0), DType::F32).unwrap();
    let mut stream = graph.add(Op::Gather, &[table, tokens]).unwrap();
    for &layer in layers {
        let mixed = mix(&mut graph, stream, layer);
        stream = graph.plus(stream, mixed, false);
    }
    let logits = graph.projection(stream, Encoding::F32, VOCABULARY);
    Decoder {
        graph,
        tokens,
        logits,
        hidden: Some(stream),
        context: 4096,
        switches: Graph::default(),
        layer_starts: Vec::new(),
        head: None,
        longest_image: 0,
    }
}

fn load_decoder(decoder: Decoder, device: Device) -> Engine {
    block_on(Engine::load(decoder, device, &LoadOptions::default(), &Reporter::new(|_| {}))).unwrap()
}

/// The logits after `tokens`, from an engine that has seen nothing else.
fn fresh(layers: &[Mixer], tokens: &[u32]) -> Vec<Scalar> {
    let mut engine = load_on(layers, Device::cpu());
    let mut row = Vec::new();
    let accept = |_, logits: &[f32]| {
        row = scalars(logits);
        ControlFlow::Break(())
    };
    block_on(engine.run(tokens, settings(1), accept));
    row
}

/// A prompt and its reply, which each turn extends or cuts.
struct TestChat {
    engine: Engine,
    layers: &'static [Mixer],
    tokens: Vec<u32>,
    rng: fastrand::Rng,
}

impl TestChat {
    fn new(layers: &'static [Mixer], backend: Backend, in_flight: usize) -> Self {
        let mut engine = load(layers, backend);
        engine.runner.fix_steps_in_flight(in_flight);
        Self { engine, layers, tokens: Vec::new(), rng: fastrand::Rng::with_seed(0) }
    }

    /// Puts `new` tokens in place of those from `position` on. The first differs from the one that it replaces.
    fn rewrite(&mut self, position: usize, new: usize) -> &mut Self {
        let first = self.tokens.get(position).map(|old| (old + 1) % VOCABULARY as u32);
        let others = std::iter::repeat_with(|| self.rng.u32(..VOCABULARY as u32));
        self.tokens.splice(position.., first.into_iter().chain(others).take(new));
        self
    }

    fn say(&mut self, new: usize) -> &mut Self {
        self.rewrite(self.tokens.len(), new)
    }

    /// Stops after `count` tokens, with as many steps in flight as there can be. Returns how many were reused.
    fn reply(&mut self, count: usize) -> usize {
        self.reply_within(count, usize::MAX)
    }

    fn reply_within(&mut self, count: usize, budget: usize) -> usize {
        let prompt = self.tokens.clone();
        let mut rows = Vec::new();
        let accept = |token, logits: &[f32]| {
            self.tokens.push(token);
            rows.push(scalars(logits));
            if rows.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let reused = block_on(self.engine.run(&prompt, settings(budget), accept));
        for row in [0, count - 1] {
            let error = error(&rows[row], &fresh(self.layers, &self.tokens[..prompt.len() + row]));
            assert!(error < 1e-4, "row {row} after {} tokens, of which {reused} were reused: {error}", prompt.len());
        }
        reused
    }

    /// Drops the future at its first pause after `count` tokens.
    fn cancel_after(&mut self, count: usize) {
        let prompt = self.tokens.clone();
        let seen = Cell::new(0);
        let accept = |token, _: &[f32]| {
            self.tokens.push(token);
            seen.set(seen.get() + 1);
            ControlFlow::Continue(())
        };
        let run = async {
            self.engine.run(&prompt, ReplySettings::plain(usize::MAX, SAMPLING), accept).await;
            panic!("it never paused");
        };
        let cancel = async {
            yield_now().await;
            while seen.get() < count {
                yield_now().await;
            }
        };
        block_on(or(run, cancel));
    }
}

fn scalars(logits: &[f32]) -> Vec<Scalar> {
    logits.iter().map(|&logit| logit.into()).collect()
}

#[track_caller]
fn assert_within(reused: usize, range: Range<usize>) {
    assert!(range.contains(&reused), "{reused} tokens were reused, not {range:?}");
}

#[test]
fn a_cache_is_cut_where_the_prompts_part() {
    for backend in BACKENDS {
        let mut chat = TestChat::new(PLAIN, backend, 32);
        assert_eq!(chat.say(40).reply(5), 0);
        assert_eq!(chat.say(10).reply_within(5, 5), 45);
        // No step has taken in the last token of a reply that ran out.
        assert_eq!(chat.say(10).reply(5), 59);
        assert_eq!(chat.rewrite(17, 3).reply(5), 17);
        assert_eq!(chat.rewrite(20, 0).reply(5), 19);
        chat.say(10).cancel_after(3);
        let length = chat.tokens.len();
        assert_eq!(chat.say(10).reply(5), length);
    }
}

#[test]
fn a_ring_is_cut_as_far_as_it_reaches() {
    for backend in BACKENDS {
        let mut chat = TestChat::new(WINDOWED, backend, 32);
        // The reply wraps around, and then a prompt does.
        assert_eq!(chat.say(SPARE).reply(20), 0);
        assert_eq!(chat.say(SPARE).reply(5), SPARE + 20);
        let farthest = chat.engine.runner.past.get() - SPARE;
        assert_eq!(chat.rewrite(farthest, 9).reply_within(2, 2), farthest);
        // What the longer sequence overwrote stays lost. The interpreter has no rings.
        let kept = if backend == Backend::Cpu { farthest - 1 } else { 0 };
        assert_eq!(chat.rewrite(farthest - 1, 9).reply(2), kept);
        assert_eq!(chat.rewrite(0, 20).reply(2), 0);
        assert_eq!(chat.rewrite(3, 9).reply(2), 3);
    }
}

#[test]
fn recurrent_states_go_back_to_just_before_a_stop() {
    for (backend, in_flight) in BACKENDS.into_iter().flat_map(|backend| [4, 32].map(|steps| (backend, steps))) {
        let mut chat = TestChat::new(RECURRENT, backend, in_flight);
        assert_eq!(chat.say(20).reply_within(3, 3), 0);
        assert_eq!(chat.say(12).reply(1), 22);
        let mut prompt = 35;
        for count in [2, 7, 8, 9, 38, 39, 40, 85, 1] {
            let length = chat.tokens.len();
            assert_within(chat.say(12).reply(count), prompt.max(length.saturating_sub(8 + in_flight))..length + 1);
            prompt = length + 12;
        }
        chat.say(12).cancel_after(50);
        let length = chat.tokens.len();
        assert_within(chat.say(12).reply(50), length - 8 - in_flight..length + 1);
        // As when a stop string is taken off.
        let length = chat.tokens.len() - 8;
        assert_within(chat.rewrite(length, 12).reply(2), length - 8 - in_flight..length + 1);
    }
}

#[test]
fn recurrent_states_go_back_to_before_a_rewritten_reply() {
    for backend in BACKENDS {
        let mut chat = TestChat::new(RECURRENT, backend, 32);
        assert_eq!(chat.say(100).reply(90), 0);
        assert_eq!(chat.rewrite(96, 24).reply(90), 92);
        // The same prompt again, as for several choices.
        assert_eq!(chat.rewrite(120, 0).reply(3), 112);
        // Prompts that share only their beginning leave a checkpoint there.
        assert_eq!(chat.rewrite(50, 30).reply(3), 0);
        assert_eq!(chat.rewrite(50, 20).reply(3), 50);
        assert_eq!(chat.rewrite(49, 3).reply(3), 0);
        // A checkpoint is of no use once the ring beside it has moved on.
        assert_eq!(chat.rewrite(0, 30).reply(SPARE), 0);
        assert_eq!(chat.rewrite(28, 10).reply(3), if backend == Backend::Cpu { 22 } else { 0 });
    }
}

#[test]
fn a_cancelled_prompt_goes_on_where_it_was() {
    for (backend, layers) in BACKENDS.into_iter().flat_map(|it| [WINDOWED, RECURRENT].map(|layers| (it, layers))) {
        let mut chat = TestChat::new(layers, backend, 4);
        chat.say(3 * CHUNK + 20).cancel_after(0);
        assert_within(chat.reply(2), 2 * CHUNK..3 * CHUNK + 1);
    }
}
