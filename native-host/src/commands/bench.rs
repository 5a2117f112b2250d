//! The `bench` command.

use std::num::NonZeroUsize;

use clap::Args;
use indicatif::HumanBytes;
use lanecast::internal::Workload;
use lanecast::{LoadOptions, Result};

use crate::args::LoadArgs;
use crate::{console, host, profile};

#[derive(Args)]
pub struct BenchArgs {
    /// Tokens to prefill
    #[arg(short, value_name = "N", default_value_t = 512)]
    prefill: usize,
    /// Tokens to decode
    #[arg(short = 'n', value_name = "N", default_value_t = 128)]
    decode: usize,
    /// Tokens in the cache before either starts
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Sample with a temperature of 0.7 and a top-p of 0.95, instead of greedily
    #[arg(long)]
    sampled: bool,
    /// Report the medians of this many runs
    #[arg(long, value_name = "N", default_value = "1")]
    runs: NonZeroUsize,
    /// Also measure this many sequences that decode together, up to 8
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    sequences: u8,
    /// Also show the GPU time and the bytes of each kernel
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(args: BenchArgs) -> Result<()> {
    let BenchArgs { prefill, decode, depth, sampled, runs, sequences, profile, json, load } = args;
    let sequences = sequences.into();
    let options = LoadOptions { parallel: Some(sequences), ..load.options() };
    let mut model = load.with_lora(host::open(&load.model).await?).await?.load(&options, host::store()).await?;
    let workload = Workload {
        prefill_tokens: prefill,
        decode_tokens: decode,
        depth,
        sampled,
        runs: runs.get(),
        sequences,
        profile,
    };
    let result = model.bench(workload).await?;
    if json {
        return console::print_json(&result);
    }
    console::print(&format!(
        "adapter     {}\n\
         prefill     {:.1} tokens/s over {prefill} tokens\n\
         decode      {:.1} tokens/s over {decode} tokens\n\
         host        {:.0} µs a token\n\
         dispatches  {} a token\n",
        result.adapter,
        result.prefill_tokens_per_second,
        result.decode_tokens_per_second,
        result.host_seconds_per_token * 1e6,
        result.dispatches_per_token,
    ))?;
    if let Some(batch) = result.batch {
        let rate = batch.decode_tokens_per_second;
        let dispatches = batch.dispatches_per_step;
        console::print(&format!(
            "batch       {rate:.1} tokens/s of {sequences} sequences, {dispatches} dispatches a step\n"
        ))?;
    }
    if let Some(memory) = result.memory {
        let [peak, weights, cache] = [memory.peak_bytes, memory.weight_bytes, memory.cache_bytes].map(HumanBytes);
        console::print(&format!("memory      {peak} at most, for {weights} of weights and {cache} of cache\n"))?;
    }
    let Some(profile) = result.profile else { return Ok(()) };
    profile::print_bandwidth(profile.bandwidth_bytes_per_second)?;
    profile::print_kernels("the prompt", &profile.prefill)?;
    profile::print_kernels("one token", &profile.decode)
}
