//! The `run` command.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use lanecast::Result;
use lanecast::internal::OnnxModel;
use lanecast::internal::native::io_error;

use crate::args::LoadArgs;
use crate::{console, host, npy, profile};

#[derive(Args)]
pub struct RunArgs {
    /// A tensor to feed; repeatable
    #[arg(long, value_name = "NAME=F.npy", value_parser = named_file)]
    input: Vec<(String, PathBuf)>,
    /// Where to write <index>.npy for each output, in the graph's order
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// Run it once more, and show the GPU time and the bytes of each kernel
    #[arg(long)]
    profile: bool,
    /// Then run it this many times more, and show how long each took
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    runs: usize,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(RunArgs { input, output_dir, profile, runs, load }: RunArgs) -> Result<()> {
    let feeds = input.into_iter().map(|(name, path)| Ok((name, npy::read(&path)?))).collect::<Result<Vec<_>>>()?;
    let reporter = console::reporter();
    let model = OnnxModel::open(host::locate(&load.model, &reporter).await?, &HashMap::new(), &reporter).await?;
    model.ports.check(&feeds)?;
    let fetches = model.ports.all_on_host();
    std::fs::create_dir_all(&output_dir).map_err(io_error(&output_dir))?;
    let mut session = model.start(&load.options(), host::store()).await?;
    let outputs = session.run(feeds.clone(), &fetches).await?;
    for (index, (tensor, (name, _))) in outputs.iter().zip(&fetches).enumerate() {
        let path = output_dir.join(format!("{index}.npy"));
        let data = tensor.data.bytes().unwrap_or_default();
        npy::NpyOutput::create(&path)?.write(tensor.dtype, &tensor.shape, data)?;
        console::print(&format!("{}  {}{:?}  {name:?}\n", path.display(), tensor.dtype, tensor.shape))?;
    }
    for _ in 0..runs {
        let start = Instant::now();
        session.run(feeds.clone(), &fetches).await?;
        console::print(&format!("{:.3} ms\n", start.elapsed().as_secs_f64() * 1e3))?;
    }
    if profile {
        let (bandwidth, kernels) = session.profile(feeds, &fetches).await?;
        profile::print_bandwidth(bandwidth)?;
        profile::print_kernels("one run", &kernels)?;
    }
    Ok(())
}

/// Either side may contain `=`. The split is at the first that leaves a file, or else at the first.
fn named_file(argument: &str) -> Result<(String, PathBuf), &'static str> {
    let mut splits =
        argument.match_indices('=').map(|(at, _)| (argument[..at].to_owned(), PathBuf::from(&argument[at + 1..])));
    splits.clone().find(|(_, path)| path.exists()).or(splits.next()).ok_or("it must be NAME=FILE")
}
