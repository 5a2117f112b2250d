//! The `complete` command.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use lanecast::internal::{GenerateOptions, Prompt};
use lanecast::{Code, Error, Result};

use crate::args::{Attached, GenerateArgs, LoadArgs};
use crate::{host, npy, reply};

#[derive(Args)]
#[command(group(ArgGroup::new("input").required(true)))]
pub struct CompleteArgs {
    /// The text to continue; it gets a BOS token if the model's tokenizer adds one
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The token ids to continue, taken as they are
    #[arg(
        long,
        value_name = "1,2,3",
        group = "input",
        conflicts_with_all = ["image", "audio"],
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    tokens: Vec<i128>,
    /// Write the logits that chose each token, as f32 [tokens, vocabulary]
    #[arg(long, value_name = "OUT.npy")]
    logits: Option<PathBuf>,
    #[command(flatten)]
    attached: Attached,
    #[command(flatten)]
    pub generate: GenerateArgs,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(CompleteArgs { prompt, tokens, logits, attached, generate, load }: CompleteArgs) -> Result<()> {
    let (opened, files) = attached.open(&load.model).await?;
    opened.expect_decoder()?;
    // A prompt is made before the download, unless it needs the encoders.
    let plain = match &prompt {
        None => Some(Prompt::from_tokens(tokens.into_iter().map(token_id).collect::<Result<_>>()?)),
        Some(text) if attached.is_empty() => Some(opened.text.prompt(text)?),
        Some(_) => opened.check_files(&files).await.map(|()| None)?,
    };
    let output = logits.as_deref().map(npy::NpyOutput::create).transpose()?;
    let model = load.with_companions(opened).await?.load(&load.options(), host::store()).await?;
    let prompt = match plain {
        Some(plain) => plain,
        None => model.prompt(&prompt.unwrap_or_default(), &files).await?,
    };
    let options = GenerateOptions { logits: output.is_some(), ..generate.options() };
    let mut rows = Vec::<f32>::new();
    reply::print(&model, &prompt, &options, generate.json, |piece| rows.extend(piece.logits)).await?;
    output.map_or(Ok(()), |output| output.write_rows(&rows, model.logits_width()))
}

fn token_id(token: i128) -> Result<u32> {
    u32::try_from(token).map_err(|_| Error::new(Code::TokenOutOfRange, format!("token id {token} is out of range")))
}
