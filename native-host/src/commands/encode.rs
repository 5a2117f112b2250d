//! The `encode` command.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use lanecast::Result;
use lanecast::internal::{encode_audio, encode_image};

use crate::args::{LoadArgs, Mmproj};
use crate::{console, files, host, npy};

#[derive(Args)]
#[command(group(ArgGroup::new("input").required(true)))]
pub struct EncodeArgs {
    /// An image file
    #[arg(long, value_name = "F", group = "input")]
    image: Option<PathBuf>,
    /// A sound or video file
    #[arg(long, value_name = "F", group = "input")]
    audio: Option<PathBuf>,
    /// Where to write the embeddings
    #[arg(long, value_name = "OUT.npy")]
    out: PathBuf,
    #[command(flatten)]
    mmproj: Mmproj,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(EncodeArgs { image, audio, out, mmproj, load }: EncodeArgs) -> Result<()> {
    let is_image = image.is_some();
    let file = files::read(&image.or(audio).unwrap_or_default())?;
    let output = npy::NpyOutput::create(&out)?;
    let reporter = console::reporter();
    let location = host::locate(mmproj.name.as_ref().unwrap_or(&load.model), &reporter).await?;
    let mut options = load.options();
    options.image_upscale = mmproj.image_upscale;
    let (values, width) = match is_image {
        true => encode_image(&location, &file, &options, host::store(), &reporter).await?,
        false => encode_audio(&location, &file, &options, host::store(), &reporter).await?,
    };
    output.write_rows(&values, width)
}
