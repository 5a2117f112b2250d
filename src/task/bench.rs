//! Measures prefill and greedy decode, through the same engine that generates.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde::Serialize;
use web_time::Instant;

use super::Model;
use crate::backend::AdapterInfo;
use crate::error::{Result, ensure};
use crate::graph::Sampling;
use crate::kernels::MATRIX_TOKENS;

const GREEDY: Sampling = Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    pub prefill_tokens: usize,
    pub decode_tokens: usize,
    /// Tokens in the cache before either starts.
    pub depth: usize,
}

#[derive(Debug, Serialize)]
pub struct Benchmark {
    #[serde(flatten)]
    pub adapter: AdapterInfo,
    #[serde(flatten)]
    pub workload: Workload,
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
    pub dispatches_per_token: usize,
    /// How often each kernel is dispatched in one step.
    pub prefill_kernels: BTreeMap<String, usize>,
    pub decode_kernels: BTreeMap<String, usize>,
}

impl Model {
    pub async fn bench(&mut self, workload: Workload) -> Result<Benchmark> {
        let Workload { prefill_tokens, decode_tokens, depth } = workload;
        let (longest, context) =
            (depth.saturating_add(prefill_tokens.max(decode_tokens)).saturating_add(1), self.context());
        ensure!(
            longest <= context,
            ContextOverflow,
            "the benchmark needs a context of {longest} tokens, and the model has {context}"
        );

        // Drivers finish compiling a pipeline when it first runs, so the programs run once before.
        self.seconds(0, prefill_tokens.clamp(1, MATRIX_TOKENS), 2).await?;
        let mut rate = async |tokens: usize, new, generated| match tokens {
            0 => Ok(0.0),
            _ => self.seconds(depth, new, generated).await.map(|seconds| tokens as f64 / seconds),
        };
        let prefill_tokens_per_second = rate(prefill_tokens, prefill_tokens, 1).await?;
        let decode_tokens_per_second = rate(decode_tokens, 1, decode_tokens).await?;

        let tally = |new| {
            let mut counts = BTreeMap::new();
            self.engine.kernels(new).into_iter().for_each(|name| *counts.entry(name.into()).or_default() += 1);
            counts
        };
        Ok(Benchmark {
            adapter: self.adapter.clone(),
            workload,
            prefill_tokens_per_second,
            decode_tokens_per_second,
            dispatches_per_token: self.engine.kernels(1).len(),
            prefill_kernels: tally(prefill_tokens),
            decode_kernels: tally(1),
        })
    }

    /// The time to take in `new` tokens after `depth` cached ones, and to read back `generated`.
    async fn seconds(&mut self, depth: usize, new: usize, generated: usize) -> Result<f64> {
        let vocabulary = self.engine.vocabulary as u64;
        let prompt: Vec<u32> =
            (0..(depth + new) as u64).map(|position| (position * 7919 % vocabulary) as u32).collect();
        self.engine.forget_from(depth);
        if depth > 0 {
            self.engine.run(&prompt[..depth], 1, GREEDY, false, |_, _| ControlFlow::Continue(())).await?;
        }
        let start = Instant::now();
        self.engine.run(&prompt, generated, GREEDY, false, |_, _| ControlFlow::Continue(())).await?;
        Ok(start.elapsed().as_secs_f64())
    }
}
