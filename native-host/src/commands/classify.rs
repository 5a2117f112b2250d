//! The `rerank` and `classify` commands.

use clap::Args;
use lanecast::Result;
use lanecast::internal::{Endpoint, Role, Scoring};
use serde_json::{Value, json};

use crate::args::{LoadArgs, Texts};
use crate::{console, host};

#[derive(Args)]
pub struct RerankArgs {
    /// What the texts should answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    query: String,
    #[command(flatten)]
    texts: Texts,
    /// Print only the best N
    #[arg(long, value_name = "N")]
    top_n: Option<usize>,
    /// What makes a text relevant, for a decoder such as Qwen3-Reranker
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instruction: Option<String>,
    #[command(flatten)]
    pub load: LoadArgs,
}

#[derive(Args)]
pub struct ClassifyArgs {
    #[command(flatten)]
    texts: Texts,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn rerank(RerankArgs { query, texts, top_n, instruction, load }: RerankArgs) -> Result<()> {
    let Texts { text, truncate } = texts;
    let request =
        json!({"query": query, "documents": text, "top_n": top_n, "instruction": instruction, "truncate": truncate});
    console::print_json(&answer(&load, Endpoint::Rerank, request).await?["results"])
}

pub async fn classify(ClassifyArgs { texts: Texts { text, truncate }, load }: ClassifyArgs) -> Result<()> {
    console::print_json(&answer(&load, Endpoint::Classify, json!({"input": text, "truncate": truncate})).await?["data"])
}

async fn answer(load: &LoadArgs, endpoint: Endpoint, request: Value) -> Result<Value> {
    let opened = host::open(&load.model).await?;
    opened.expect(Role::Classifier(Scoring::Encoder))?;
    let service = host::service(opened, &load.model, &load.options()).await?;
    service.answer(service.prepare(endpoint, request, None).await?, drop).await
}
