//! A reply with drafts, or whose steps run ahead of a grammar, must be the one that the interpreter gives step by step.

use std::rc::Rc;

use async_trait::async_trait;
use lanecast_backend::{draw, rule_out};
use lanecast_base::Result;
use lanecast_ir::Symbol::Scored;
use lanecast_ir::names::{FOLLOWING_TOKENS, SAMPLING as SETTINGS};
use lanecast_ir::{Dim, Penalties};
use lanecast_models::DraftHead;

use super::*;
use crate::task::engine::drafts::Costs;
use crate::task::engine::{Chooser, DraftCounts, DraftModel};

const LENGTH: usize = 120;

/// In steps. With the first it pays to wait for each result, and with the second to run ahead.
const LATENCIES: [f32; 2] = [0.0, 1.5];

#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
    counts: DraftCounts,
}

fn with_costs(layers: &[Mixer], backend: Backend, latency: f32) -> Engine {
    fix_costs(load(layers, backend), backend, latency)
}

fn fix_costs(mut engine: Engine, backend: Backend, latency: f32) -> Engine {
    engine.runner.fix_steps_in_flight(if backend == Backend::Cpu { 1 } else { 6 });
    engine.sequence.drafting.costs.replace(Costs::fixed(latency, 0.05));
    engine.sequence.drafting.is_untimed.set(true);
    engine
}

/// It stops after `count` tokens, whatever steps are in flight then.
fn answer(
    engine: &mut Engine,
    prompt: &[u32],
    settings: ReplySettings,
    count: usize,
    chooser: Option<Grammar>,
) -> Answer {
    let mut answer = Answer::default();
    let mut accept = |token, logits: &[f32]| {
        answer.tokens.push(token);
        answer.logits.push(logits.into());
        if answer.tokens.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let mut chooser = chooser;
    let mut reply = Reply::new(settings, &mut accept);
    reply.chooser = chooser.as_mut().map(|chooser| chooser as &mut dyn Chooser);
    block_on(engine.begin(&Prompt::from_tokens(prompt.into()))).unwrap();
    block_on(engine.generate(&mut reply)).unwrap();
    Answer { counts: reply.counts, ..answer }
}

fn plain(layers: &[Mixer], prompt: &[u32], settings: &ReplySettings, count: usize, chooser: Option<Grammar>) -> Answer {
    let settings = ReplySettings { drafts: false, with_logits: true, ..settings.clone() };
    answer(&mut load_on(layers, Device::cpu()), prompt, settings, count, chooser)
}

#[track_caller]
fn assert_same(got: &Answer, wanted: &Answer) {
    assert_eq!(got.tokens, wanted.tokens);
    for (row, (got, wanted)) in
        got.logits.iter().zip(&wanted.logits).enumerate().filter(|(_, (got, _))| !got.is_empty())
    {
        assert!(error(&scalars(got), &scalars(wanted)) < 1e-4, "the logits of token {row} differ");
    }
}

fn drafting(budget: usize) -> ReplySettings {
    ReplySettings { drafts: true, ..settings(budget) }
}

/// Every so often a token is replaced.
fn with_typos(tokens: &[u32], every: usize) -> Vec<u32> {
    tokens
        .iter()
        .enumerate()
        .map(|(at, token)| (token + u32::from(at % every == every - 1)) % VOCABULARY as u32)
        .collect()
}

/// A prompt that has its own reply, nearly: at this temperature the seed decides far more than the model does.
fn quoting_prompt(layers: &[Mixer]) -> Vec<u32> {
    with_typos(&plain(layers, &prompt(0, LENGTH), &settings(LENGTH), LENGTH, None).tokens, 29)
}

#[test]
fn looked_up_drafts_change_nothing() {
    for ((backend, layers), latency) in all_models().flat_map(|model| LATENCIES.map(|latency| (model, latency))) {
        let first = quoting_prompt(layers);
        let mut engine = with_costs(layers, backend, latency);
        // The budget, and then a stop, each falls within a draft.
        for (budget, count) in [(LENGTH - 9, LENGTH), (usize::MAX, 50), (usize::MAX, 77)] {
            let got = answer(&mut engine, &first, drafting(budget), count, None);
            assert_same(&got, &plain(layers, &first, &settings(budget), count, None));
            let DraftCounts { proposed, accepted } = got.counts;
            assert!(accepted > count / 5 && proposed > accepted, "{backend:?}, {latency}: {accepted} of {proposed}");

            let next = [&first[..], &got.tokens, &[1, 2, 3]].concat();
            assert_same(
                &answer(&mut engine, &next, drafting(5), 5, None),
                &plain(layers, &next, &settings(5), 5, None),
            );
        }
    }
}

#[test]
fn nothing_is_drafted_where_that_does_not_pay() {
    let mut engine = with_costs(PLAIN, Backend::Cpu, 0.0);
    // Matches in random tokens lead nowhere.
    assert_within(answer(&mut engine, &prompt(0, 300), drafting(300), 300, None).counts.proposed, 0..60);
    engine.sequence.drafting.costs.replace(Costs::fixed(0.0, 1.0));
    assert_eq!(answer(&mut engine, &quoting_prompt(PLAIN), drafting(LENGTH), LENGTH, None).counts.proposed, 0);
}

/// It knows the whole sequence, nearly.
struct Oracle(Vec<u32>);

#[async_trait(?Send)]
impl DraftModel for Oracle {
    async fn continuation(&self, prompt: Prompt, settings: ReplySettings) -> Result<Vec<u32>> {
        Ok(self.0.iter().skip(prompt.tokens.len()).take(settings.budget).copied().collect())
    }
}

#[test]
fn a_draft_model_changes_nothing() {
    for (backend, layers) in all_models() {
        let first = prompt(0, SPARE - 30);
        let settings = ReplySettings { sampling: Sampling { temperature: 1.0, ..SAMPLING }, ..drafting(LENGTH) };
        let wanted = plain(layers, &first, &settings, LENGTH, None);
        let mut engine = with_costs(layers, backend, 0.0);
        engine.draft_with(Rc::new(Oracle(with_typos(&[&first[..], &wanted.tokens].concat(), 11))));
        let got = answer(&mut engine, &first, settings, LENGTH, None);
        assert_same(&got, &wanted);
        assert!(got.counts.accepted > LENGTH / 2 && got.counts.proposed > got.counts.accepted, "{:?}", got.counts);
    }
}

/// As Qwen3.5's, the head is one more layer with a cache of its own.
fn with_head(layers: &[Mixer]) -> Decoder {
    let mut decoder = decoder(layers);
    let graph = &mut decoder.graph;
    let following = graph.input(FOLLOWING_TOKENS, DType::I32, dims![1, New]).unwrap();
    let table = graph.matrix(weight(Encoding::F32, VOCABULARY, WIDTH, 0), DType::F32).unwrap();
    let embedded = graph.add(Op::Gather, &[table, following]).unwrap();
    let both = graph.plus(embedded, decoder.hidden.unwrap(), false);
    let mixed = mix(graph, both, PLAIN[0]);
    let scored = graph.slice(mixed, 1, Dim::from(New) - Scored, Scored).unwrap();
    let logits = graph.projection(scored, Encoding::F32, VOCABULARY);
    let settings = graph.input(SETTINGS, DType::F32, dims![Sampling::LENGTH + Penalties::LENGTH]).unwrap();
    let settings = graph.slice(settings, 0, 0, Sampling::LENGTH).unwrap();
    let guesses = graph.add(Op::Sample { position: Dim::total() + 1 }, &[logits, settings]).unwrap();
    let drafts = graph.reshape(guesses, &dims![Scored, 1]).unwrap();
    Decoder { head: Some(DraftHead { following, drafts }), ..decoder }
}

#[test]
fn a_head_changes_nothing_and_guesses_alike_on_both_backends() {
    // The head draws with the sampler's random numbers, so at this temperature it is often right.
    let settings = ReplySettings { sampling: Sampling { temperature: 5.0, ..SAMPLING }, ..drafting(LENGTH) };
    for layers in [PLAIN, RECURRENT] {
        let first = prompt(0, 40);
        let wanted = plain(layers, &first, &settings, LENGTH, None);
        let [on_cpu, on_gpu] = BACKENDS.map(|backend| {
            let mut engine = fix_costs(load_decoder(with_head(layers), open(backend)), Backend::Cpu, 0.0);
            let got = answer(&mut engine, &first, settings.clone(), LENGTH, None);
            assert_same(&got, &wanted);
            (got.counts.proposed, got.counts.accepted)
        });
        assert_eq!(on_gpu, on_cpu);
        assert!(on_cpu.0 > on_cpu.1 && on_cpu.1 > LENGTH / 5, "{on_cpu:?}");
    }
}

/// Its rules follow from the position: stretches that allow most tokens, some that allow two, and forced tokens.
struct Grammar {
    position: usize,
    allowed: [u32; 2],
    forced: Vec<u32>,
}

impl Grammar {
    fn after(prompt: &[u32]) -> Option<Self> {
        Some(Self { position: prompt.len(), allowed: [0; 2], forced: Vec::new() })
    }
}

impl Chooser for Grammar {
    fn allowed(&mut self) -> Result<&[u32]> {
        self.allowed = if self.position % 40 < 22 { [!0b1000_0100, 0xff] } else { [0b11 << (self.position % 9), 0] };
        Ok(&self.allowed)
    }

    fn forced(&mut self) -> Result<&[u32]> {
        let own = self.position as u32 % 40;
        self.forced = if own < 28 { Vec::new() } else { (own..40).collect() };
        Ok(&self.forced)
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        let mut scores = logits.to_vec();
        rule_out(&mut scores, self.allowed()?);
        let forced = self.forced()?.first().copied();
        self.position += 1;
        Ok(forced.unwrap_or_else(|| draw(&scores, SAMPLING, self.position as u32 - 1)))
    }
}

#[test]
fn steps_run_ahead_of_a_grammar_and_go_back() {
    for ((backend, layers), latency) in all_models().flat_map(|model| [(model, 0.0), (model, 30.0)]) {
        let mut engine = with_costs(layers, backend, latency);
        // The second reply starts with forced tokens, and ends among some.
        for (length, with_logits) in [(50, true), (70, false), (50, false)] {
            let first = prompt(length as u64 % 7, length);
            let settings = ReplySettings { with_logits, ..drafting(LENGTH + 3) };
            let got = answer(&mut engine, &first, settings.clone(), usize::MAX, Grammar::after(&first));
            assert_same(&got, &plain(layers, &first, &settings, usize::MAX, Grammar::after(&first)));

            let next = [&first[..], &got.tokens, &[1]].concat();
            assert_same(&answer(&mut engine, &next, drafting(3), 3, None), &plain(layers, &next, &settings, 3, None));
        }
    }
}

#[test]
fn the_device_applies_the_bias_and_the_penalties() {
    let first = prompt(0, 60);
    let all = Penalties { repetition: 1.7, window: 9, presence: 0.5, frequency: 0.2, reply: 60, ..Penalties::NONE };
    let cases =
        [all, Penalties { repetition: 1.0, ..all }, Penalties { repetition: 3.0, reply: 60, ..Penalties::NONE }];
    for (backend, penalties) in BACKENDS.into_iter().flat_map(|backend| cases.map(|case| (backend, case))) {
        let bias = vec![(3, 2.0), (17, -100.0)];
        let settings = ReplySettings { sampling: Sampling::GREEDY, penalties, bias, ..drafting(LENGTH) };
        let mut engine = with_costs(PLAIN, backend, 0.0);
        // Tokens that the cache has lost must not count.
        answer(&mut engine, &[&first[..40], &[7; 30]].concat(), settings.clone(), 9, None);
        let oracle = answer(
            &mut load(PLAIN, backend),
            &first,
            ReplySettings { drafts: false, ..settings.clone() },
            LENGTH,
            None,
        );
        engine.draft_with(Rc::new(Oracle(with_typos(&[&first[..], &oracle.tokens].concat(), 7))));
        let got = answer(&mut engine, &first, settings, LENGTH, None);
        assert!(got.counts.accepted > LENGTH / 2);

        let sequence = [&first[..], &got.tokens].concat();
        for (position, logits) in (first.len()..).zip(&got.logits) {
            let score = |token: u32| {
                let mut score = logits[token as usize]
                    + [(3, 2.0), (17, -100.0)]
                        .iter()
                        .map(|&(id, bias)| if id == token { bias } else { 0.0 })
                        .sum::<f32>();
                if sequence[position.saturating_sub(penalties.window)..position].contains(&token) {
                    score = if score < 0.0 { score * penalties.repetition } else { score / penalties.repetition };
                }
                let count = sequence[first.len()..position].iter().filter(|&&earlier| earlier == token).count() as f32;
                score - penalties.presence * count.min(1.0) - penalties.frequency * count
            };
            let best = (0..VOCABULARY as u32).map(score).fold(f32::MIN, f32::max);
            assert!(score(sequence[position]) > best - 1e-5, "{backend:?}, {penalties:?}, at {position}");
        }
    }
}
