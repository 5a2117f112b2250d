//! The `finetune` command.

use std::path::PathBuf;

use clap::Args;
use lanecast::internal::{Checkpoints, Text, TrainOptions, TrainingStep, WEIGHTS_FILE, native, read_examples};
use lanecast::{Code, Error, Result};
use serde_json::json;

use crate::args::LoadArgs;
use crate::{console, files, host, interrupt};

#[derive(Args)]
pub struct FinetuneArgs {
    /// A line for each example: {"messages": [...]} or {"text": "..."}
    #[arg(long, value_name = "FILE.jsonl")]
    data: PathBuf,
    /// The folder for the adapter and its checkpoints
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Of each update [default: 8]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// Of the optimizer [default: three passes over the examples, and at least 60]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// At its peak
    #[arg(long, value_name = "X", default_value_t = TrainOptions::default().learning_rate)]
    learning_rate: f64,
    /// The examples of a step
    #[arg(long, value_name = "N", default_value_t = TrainOptions::default().batch_size)]
    batch_size: usize,
    /// The examples to measure the loss on, and not to train on [default: a twentieth, up to 64]
    #[arg(long, value_name = "N")]
    held_out: Option<usize>,
    /// For the adapter's start, and the order of the examples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The least time between two checkpoints
    #[arg(long, value_name = "X", default_value_t = TrainOptions::default().checkpoint_seconds)]
    checkpoint_seconds: f64,
    /// Go on from the latest checkpoint in DIR
    #[arg(long)]
    resume: bool,
    /// Print a JSON object for each step, and one at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub load: LoadArgs,
}

impl FinetuneArgs {
    pub fn options(&self) -> TrainOptions {
        let Self { rank, steps, learning_rate, batch_size, held_out, seed, checkpoint_seconds, resume, .. } = *self;
        TrainOptions { rank, steps, learning_rate, batch_size, held_out, seed, checkpoint_seconds, resume }
    }
}

pub async fn run(args: FinetuneArgs) -> Result<()> {
    let FinetuneArgs { data, out, resume, json, load, .. } = &args;
    let lines = files::read_text(data)?;
    let folder = native::folder(out);
    let checkpoints = Checkpoints::in_folder(folder.clone());
    let refusal = match (checkpoints.steps().await.is_empty(), out.join(WEIGHTS_FILE).exists()) {
        (false, _) if !resume => Some("has a checkpoint; add --resume to go on from it, or name another folder"),
        (true, true) => Some("has an adapter, and no checkpoint of it; name another folder"),
        _ => None,
    };
    if let Some(refusal) = refusal {
        return Err(Error::new(Code::InvalidArgument, format!("{} {refusal}", out.display())));
    }
    std::fs::create_dir_all(out).map_err(native::io_error(out))?;

    let opened = load.with_lora(host::open(&load.model).await?).await?;
    let read = |text: &Text, context| read_examples(&data.display().to_string(), &lines, text, context);
    let mut trainer = opened.trainer(&read, (&load.options(), args.options()), checkpoints, host::store()).await?;
    console::end_loading();
    let mut show = |step: TrainingStep| match json {
        true => _ = console::print_json(&step),
        false => console::say(&describe(&step)),
    };
    trainer.train(interrupt::ending()?, &mut show).await?;
    for (name, bytes) in trainer.files(&native::public_name(load.model.as_ref())) {
        folder.put(name, &[&bytes]).await?;
    }
    match json {
        true => console::print_json(&json!({"adapter": trainer.placement.adapter, "memory": trainer.footprint()})),
        false => console::print(&format!("{}\n", out.display())),
    }
}

fn describe(&TrainingStep { step, steps, loss, held_out_loss, tokens, seconds, .. }: &TrainingStep) -> String {
    let parts = [
        Some(format!("step {step} of {steps}")),
        loss.map(|loss| format!("loss {loss:.4}")),
        held_out_loss.map(|loss| format!("held-out loss {loss:.4}")),
        loss.map(|_| format!("{:.0} tokens/s", tokens as f64 / seconds)),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
