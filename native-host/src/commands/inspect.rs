//! The `inspect` command.

use std::path::PathBuf;

use clap::Args;
use indicatif::HumanBytes;
use lanecast::internal::inspect;
use lanecast::internal::native::io_error;
use lanecast::internal::{Inspection, repeats};
use lanecast::{Code, Error, Result};

use crate::args::LoadArgs;
use crate::{console, host, svg};

#[derive(Args)]
pub struct InspectArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Draw the optimized graph, with repeated layers shown once
    #[arg(long, value_name = "OUT.svg")]
    graph: Option<PathBuf>,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(InspectArgs { json, graph, load }: InspectArgs) -> Result<()> {
    let reporter = console::reporter();
    let location = host::locate(&load.model, &reporter).await?;
    let found = inspect(location, &load.options(), host::store(), &reporter).await?;
    if let Some(path) = graph {
        let no_plan = || {
            Error::new(
                Code::UnsupportedArchitecture,
                format!("there is no graph to draw: {}", found.problem.clone().unwrap_or_default()),
            )
        };
        let drawing = svg::draw(&found.file, &found.needs.as_ref().ok_or_else(no_plan)?.outline);
        std::fs::write(&path, drawing).map_err(io_error(&path))?;
    }
    if json {
        return console::print_json(&found);
    }
    // Names come from the file, and a line break in one must not pass for a line of ours.
    lines(&found)
        .iter()
        .try_for_each(|(label, text)| console::print(&format!("{label:12} {}\n", console::escape(text, &[]))))
}

fn lines(found: &Inspection) -> Vec<(&'static str, String)> {
    let mut lines = vec![("file", found.file.clone()), ("format", found.format.into())];
    if let Some(graph) = &found.onnx {
        lines.extend(graph.opsets.iter().map(|(domain, version)| ("opset", format!("{domain} {version}"))));
        let inputs = graph.ports.inputs.iter().filter(|port| !port.optional).map(|port| ("input", port));
        let ports = inputs.chain(graph.ports.outputs.iter().map(|port| ("output", port)));
        lines.extend(ports.map(|(side, port)| (side, format!("{} {port}", port.name))));
        lines.push(("ops", graph.ops.iter().map(|(op, count)| format!("{count} {op}")).collect::<Vec<_>>().join(", ")));
    }
    for (encoding, weights) in &found.weights {
        lines.push(("weights", format!("{encoding}: {} tensors, {}", weights.tensors, HumanBytes(weights.bytes))));
    }
    lines.extend(found.unsupported.iter().map(|lack| ("unsupported", lack.to_string())));
    if let Some(needs) = &found.needs {
        let case =
            needs.context.map_or("with 1 for each free size".into(), |context| format!("at a context of {context}"));
        let [weights, other] = [needs.weight_bytes, needs.other_bytes].map(HumanBytes);
        lines.push(("memory", format!("{weights} of weights and {other} more, {case}")));
        for pass in &needs.passes {
            let fired = if pass.enabled { format!("fired {}", pass.fired) } else { "disabled".into() };
            lines.push(("pass", format!("{}: {fired}", pass.name)));
            lines.extend(pass.near_misses.iter().map(|(why, count)| ("", format!("  left {count}: {why}"))));
        }
        let step = if needs.context.is_some() { "token" } else { "run" };
        lines.push(("dispatches", format!("{} a {step}", needs.dispatches.len())));
        for run in repeats(&needs.dispatches) {
            let indent = if run.times > 1 { "    " } else { "  " };
            lines.extend((run.times > 1).then(|| ("", format!("  {} times:", run.times))));
            lines.extend(needs.dispatches[run.first].iter().map(|kernel| ("", format!("{indent}{kernel}"))));
        }
        let prompt: Vec<_> = needs.prompt_kernels.iter().map(String::as_str).collect();
        lines.extend((!prompt.is_empty()).then(|| ("for prompts", prompt.join(", "))));
    }
    lines.extend(found.problem.clone().filter(|_| found.unsupported.is_empty()).map(|problem| ("no plan", problem)));
    lines
}
