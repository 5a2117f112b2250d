//! The commands. Each has a module with its arguments and what it does.

mod bench;
mod cache;
mod chat;
mod classify;
mod complete;
mod devices;
mod embed;
mod encode;
mod finetune;
mod inspect;
mod run;
mod serve;
mod speak;
mod tokenize;
mod transcribe;

use clap::Parser;
use lanecast::{Code, Error, Result};

/// Runs ONNX, GGUF and safetensors models on the GPU.
///
/// MODEL is a Hugging Face repository (owner/name[@revision][:path or quantization]), a URL, a file or a folder.
#[derive(Parser)]
#[command(name = "lanecast", version)]
pub enum Cli {
    /// Apply the chat template and stream the reply; interactive without --prompt
    Chat(chat::ChatArgs),
    /// Continue raw text or token ids
    Complete(complete::CompleteArgs),
    /// Print the embedding of each text, as a JSON array of vectors
    Embed(embed::EmbedArgs),
    /// Print how well each text answers a query, as a JSON array, best first
    Rerank(classify::RerankArgs),
    /// Print the labels of each text with their scores, as JSON, best first
    Classify(classify::ClassifyArgs),
    /// Write the embeddings that a vision or audio encoder hands its decoder, as f32 [tokens, width]
    Encode(encode::EncodeArgs),
    /// Write down what is said in a recording
    Transcribe(transcribe::TranscribeArgs),
    /// Say a text, into a WAV file
    Speak(speak::SpeakArgs),
    /// Train a LoRA adapter, and write it as PEFT does
    Finetune(finetune::FinetuneArgs),
    /// Answer OpenAI's HTTP API
    Serve(serve::ServeArgs),
    /// Run any ONNX graph on .npy files
    Run(run::RunArgs),
    /// Show a model's format, weights, needs, passes, dispatches and whatever is unsupported, without loading it
    Inspect(inspect::InspectArgs),
    /// Print the token ids of a text as a JSON array, adding no special tokens
    Tokenize(tokenize::TokenizeArgs),
    /// Measure prefill and decode speed
    Bench(bench::BenchArgs),
    /// List the GPU adapters, or check one
    Devices(devices::DevicesArgs),
    /// List or remove downloaded weights
    #[command(subcommand)]
    Cache(cache::CacheArgs),
}

impl Cli {
    /// Finds what is bad usage although it parses.
    pub fn check(&self) -> Result<()> {
        let load = match self {
            Self::Chat(args) => args.generate.options().check().map(|()| &args.load)?,
            Self::Complete(args) => args.generate.options().check().map(|()| &args.load)?,
            Self::Transcribe(args) => args.check().map(|()| &args.load)?,
            Self::Embed(args) => &args.load,
            Self::Rerank(args) => &args.load,
            Self::Classify(args) => &args.load,
            Self::Encode(args) => &args.load,
            Self::Speak(args) => &args.load,
            Self::Run(args) => &args.load,
            Self::Inspect(args) => &args.load,
            Self::Bench(args) => &args.load,
            Self::Finetune(args) => args.options().check().map(|()| &args.load)?,
            Self::Serve(args) => return args.check(),
            Self::Tokenize(_) | Self::Devices(_) | Self::Cache(_) => return Ok(()),
        };
        let takes_lora = matches!(self, Self::Chat(_) | Self::Complete(_) | Self::Bench(_) | Self::Finetune(_));
        if load.lora.is_some() && !takes_lora {
            return Err(Error::new(Code::InvalidArgument, "--lora is for chat, complete, serve, bench and finetune"));
        }
        load.options().check()
    }

    pub async fn run(self) -> Result<()> {
        match self {
            Self::Chat(args) => chat::run(args).await,
            Self::Complete(args) => complete::run(args).await,
            Self::Embed(args) => embed::run(args).await,
            Self::Rerank(args) => classify::rerank(args).await,
            Self::Classify(args) => classify::classify(args).await,
            Self::Encode(args) => encode::run(args).await,
            Self::Transcribe(args) => transcribe::run(args).await,
            Self::Speak(args) => speak::run(args).await,
            Self::Finetune(args) => finetune::run(args).await,
            Self::Serve(args) => serve::run(args).await,
            Self::Run(args) => run::run(args).await,
            Self::Inspect(args) => inspect::run(args).await,
            Self::Tokenize(args) => tokenize::run(args).await,
            Self::Bench(args) => bench::run(args).await,
            Self::Devices(args) => devices::run(args).await,
            Self::Cache(args) => cache::run(args).await,
        }
    }
}
