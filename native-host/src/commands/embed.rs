//! The `embed` command.

use clap::Args;
use lanecast::Result;
use lanecast::internal::{Endpoint, Role};
use serde_json::{Value, json};

use crate::args::{LoadArgs, Texts};
use crate::{console, host};

#[derive(Args)]
pub struct EmbedArgs {
    #[command(flatten)]
    texts: Texts,
    /// Put one of the model's prompts before each text, such as query or document
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(EmbedArgs { texts, prompt_name, load }: EmbedArgs) -> Result<()> {
    let opened = host::open(&load.model).await?;
    opened.check_usable(&load.options()).await?;
    opened.expect(Role::Encoder)?;
    let service = host::service(opened, &load.model, &load.options()).await?;
    let request = json!({"input": texts.text, "truncate": texts.truncate, "prompt_name": prompt_name});
    let call = service.prepare(Endpoint::Embeddings, request, None).await?;
    let response = service.answer(call, drop).await?;
    let vectors = response["data"].as_array().into_iter().flatten().map(|item| &item["embedding"]);
    console::print_json(&vectors.collect::<Vec<&Value>>())
}
