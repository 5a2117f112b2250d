//! Measures prefill and decode, through the same engine that generates.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use futures::future::try_join_all;
use lanecast_backend::{AdapterInfo, Footprint, Gpu, KernelProfile, Tuning};
use lanecast_base::{Result, ensure, sort};
use lanecast_ir::Sampling;
use lanecast_text::Prompt;
use serde::{Deserialize, Serialize};
use web_time::Instant;

use super::Model;
use super::engine::{Engine, Reply, ReplySettings};

const SAMPLED: Sampling = Sampling { temperature: 0.7, top_p: 0.95, ..Sampling::GREEDY };

/// A profile is the mean of at most this many decode steps.
const PROFILED_STEPS: usize = 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    #[serde(rename(deserialize = "prefill"))]
    pub prefill_tokens: usize,
    #[serde(rename(deserialize = "decode"))]
    pub decode_tokens: usize,
    /// Tokens in the cache before either starts.
    pub depth: usize,
    pub sampled: bool,
    pub runs: usize,
    /// How many also decode together, if more than one.
    pub sequences: usize,
    #[serde(skip_serializing)]
    pub profile: bool,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            prefill_tokens: 512,
            decode_tokens: 128,
            depth: 0,
            sampled: false,
            runs: 1,
            sequences: 1,
            profile: false,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Benchmark {
    #[serde(flatten)]
    pub adapter: AdapterInfo,
    #[serde(flatten)]
    pub workload: Workload,
    /// The medians of the runs.
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
    pub prefill_runs: Vec<f64>,
    pub decode_runs: Vec<f64>,
    /// What the host spends on a decode step, other than waiting.
    pub host_seconds_per_token: f64,
    pub dispatches_per_token: usize,
    /// How often each kernel is dispatched in one step.
    pub prefill_kernels: BTreeMap<String, usize>,
    pub decode_kernels: BTreeMap<String, usize>,
    pub batch: Option<BatchBenchmark>,
    pub memory: Option<Footprint>,
    pub tuning: Option<Tuning>,
    pub profile: Option<Profile>,
}

/// Of several sequences that decode together.
#[derive(Debug, Serialize)]
pub struct BatchBenchmark {
    /// Of all of them: the median of the runs.
    pub decode_tokens_per_second: f64,
    /// The dispatches that ran in the longest step of all sequences, and in that of one alone. Zero on the CPU.
    pub dispatches_per_step: usize,
    pub dispatches_per_step_of_one: usize,
}

#[derive(Debug, Serialize)]
pub struct Profile {
    pub bandwidth_bytes_per_second: f64,
    /// Of the whole prompt, and of one token.
    pub prefill: Vec<KernelProfile>,
    pub decode: Vec<KernelProfile>,
}

/// Tokens to take in after `depth` cached ones, and tokens to generate from there.
#[derive(Clone, Copy)]
struct Trial {
    depth: usize,
    new: usize,
    generated: usize,
    sampling: Sampling,
}

struct Timed {
    /// Until the last token has been read back.
    seconds: f64,
    /// How many of them the host only waited.
    waited: f64,
}

impl Model {
    pub async fn bench(&mut self, workload: Workload) -> Result<Benchmark> {
        let Workload { prefill_tokens, decode_tokens, depth, sampled, runs, sequences, profile } = workload;
        let tokens = depth.saturating_add(prefill_tokens.max(decode_tokens));
        let context = self.context();
        ensure!(runs > 0, InvalidArgument, "a benchmark needs at least one run");
        ensure!(
            tokens < context,
            ContextOverflow,
            "the benchmark needs a context of {} tokens, and the model has {context}",
            tokens.saturating_add(1)
        );
        let profiled = profile.then(|| Gpu::for_profile(self.placement.gpu.as_ref())).transpose()?;

        let parallel = self.parallel;
        ensure!(
            (1..=parallel).contains(&sequences),
            InvalidArgument,
            "sequences is {sequences}; it must be from 1 to parallel, which is {parallel}"
        );
        self.slots.clear()?;
        let mut slot = self.slots.take(&Prompt::from_tokens(Vec::new())).await?;
        slot.admit_next();
        let engine = &mut *slot;
        let sampling = if sampled { SAMPLED } else { Sampling::GREEDY };
        let prefill = Trial { depth, new: prefill_tokens, generated: 1, sampling };
        let decode = Trial { depth, new: 1, generated: decode_tokens, sampling };
        engine.runner.session.warm().await?;
        // Drivers finish compiling a pipeline when it first runs, and the cache may have to grow.
        Trial { new: prefill_tokens.max(1), generated: 2, ..prefill }.time(engine).await?;
        let mut prefill_runs = Vec::new();
        let mut decode_runs = Vec::new();
        let mut host = Vec::new();
        for _ in (0..runs).filter(|_| prefill_tokens > 0) {
            prefill_runs.push(prefill_tokens as f64 / prefill.time(engine).await?.seconds);
        }
        for _ in (0..runs).filter(|_| decode_tokens > 0) {
            let Timed { seconds, waited } = decode.time(engine).await?;
            decode_runs.push(decode_tokens as f64 / seconds);
            host.push((seconds - waited) / decode_tokens as f64);
        }
        let memory = engine.runner.session.footprint(tokens);

        let mut profile = None;
        if let Some(gpu) = profiled {
            let bandwidth = gpu.bandwidth().await?;
            let mut kernels = async |trial: Trial| match trial.new.min(trial.generated) {
                0 => Ok(Vec::new()),
                _ => {
                    trial.fill(engine).await?;
                    gpu.profile(trial.generated, bandwidth, trial.run(engine)).await
                }
            };
            let prefill = kernels(prefill).await?;
            let decode = kernels(Trial { generated: decode_tokens.min(PROFILED_STEPS), ..decode }).await?;
            profile = Some(Profile { bandwidth_bytes_per_second: bandwidth, prefill, decode });
        }

        let mut batch = None;
        if sequences > 1 && decode_tokens > 0 {
            batch = Some(self.bench_batch(engine, decode, sequences, runs).await?);
        }
        let tally = |new| {
            let mut counts = BTreeMap::new();
            engine.kernels(new).into_iter().for_each(|name| *counts.entry(name.into()).or_default() += 1);
            counts
        };
        let benchmark = Benchmark {
            adapter: self.placement.adapter.clone(),
            workload,
            prefill_tokens_per_second: median(&prefill_runs),
            decode_tokens_per_second: median(&decode_runs),
            prefill_runs,
            decode_runs,
            host_seconds_per_token: median(&host),
            dispatches_per_token: engine.kernels(1).len(),
            prefill_kernels: tally(prefill_tokens),
            decode_kernels: tally(1),
            batch,
            memory,
            tuning: self.placement.gpu.as_ref().map(|gpu| gpu.tuning.get()),
            profile,
        };
        // Its tokens are of no use to any chat.
        drop(slot);
        self.slots.clear().map(|()| benchmark)
    }

    async fn bench_batch(
        &self,
        first: &mut Engine,
        trial: Trial,
        sequences: usize,
        runs: usize,
    ) -> Result<BatchBenchmark> {
        let mut others = Vec::new();
        for _ in 1..sequences {
            let mut slot = self.slots.take(&Prompt::from_tokens(Vec::new())).await?;
            slot.admit_next();
            others.push(slot);
        }
        let mut engines: Vec<_> = [first].into_iter().chain(others.iter_mut().map(|slot| &mut **slot)).collect();
        let widest_step = || self.placement.gpu.as_ref().map_or(0, |gpu| gpu.widest_batch_step.take().1);
        let mut rates = Vec::new();
        let mut dispatches = [0; 2];
        // One sequence alone comes first, and then a run that compiles the shaders.
        for count in [1].into_iter().chain(std::iter::repeat_n(sequences, runs + 1)) {
            for engine in &mut engines[..count] {
                trial.fill(engine).await?;
            }
            widest_step();
            let start = Instant::now();
            try_join_all(engines[..count].iter_mut().map(|engine| trial.run(engine))).await?;
            rates.push((count * trial.generated) as f64 / start.elapsed().as_secs_f64());
            dispatches[usize::from(count > 1)] = widest_step();
        }
        let [dispatches_per_step_of_one, dispatches_per_step] = dispatches;
        Ok(BatchBenchmark {
            decode_tokens_per_second: median(&rates[2..]),
            dispatches_per_step,
            dispatches_per_step_of_one,
        })
    }
}

impl Trial {
    async fn time(self, engine: &mut Engine) -> Result<Timed> {
        self.fill(engine).await?;
        let start = Instant::now();
        let waited = engine.runner.waited;
        self.run(engine).await?;
        Ok(Timed { seconds: start.elapsed().as_secs_f64(), waited: (engine.runner.waited - waited).as_secs_f64() })
    }

    /// Leaves just `depth` tokens in the cache.
    async fn fill(self, engine: &mut Engine) -> Result<()> {
        engine.forget_from(self.depth)?;
        if self.depth == 0 { Ok(()) } else { Self { new: 0, generated: 1, ..self }.run(engine).await }
    }

    async fn run(self, engine: &mut Engine) -> Result<()> {
        let token = |position: usize| (position as u64 * 7919 % engine.vocabulary as u64) as u32;
        let prompt = Prompt::from_tokens((0..self.depth + self.new).map(token).collect());
        let mut go_on = |_, _: &[f32]| ControlFlow::Continue(());
        engine.begin(&prompt).await?;
        engine.generate(&mut Reply::new(ReplySettings::plain(self.generated, self.sampling), &mut go_on)).await
    }
}

/// Zero if there are none.
fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sort::by(&mut sorted, f64::total_cmp);
    sorted.get(values.len() / 2).map_or(0.0, |upper| upper.midpoint(sorted[(values.len() - 1) / 2]))
}
