//! An inference engine for the browser. docs/architecture.md follows a token through it.
//!
//! ```text
//! source → format → weight → graph → passes → kernels → plan → backend
//!                              models and text build on these, task drives them all, and openai serves it
//! ```
//!
//! This crate's API serves the command line and the npm package only, and may change at any time.

mod audio;
mod backend;
mod encoding;
mod error;
mod format;
mod grammar;
mod graph;
mod image;
mod kernels;
mod models;
mod openai;
mod passes;
mod plan;
mod report;
mod sort;
mod source;
mod task;
#[cfg(test)]
mod testing;
mod text;
#[cfg(target_arch = "wasm32")]
mod web;
mod weight;

pub use audio::{Upload, upload_of, wav};
pub use backend::{
    AdapterInfo, Backend, CheckOutcome, Data, DeviceCheck, KernelProfile, Place, adapters, check_device, offer_cuda,
};
pub use error::{Code, Error, Result};
pub use grammar::Grammar;
pub use graph::DType;
pub use models::Role;
pub use openai::{Call, Endpoint, Service, Shape, parse_json};
pub use report::{Report, Reporter};
pub use source::{
    Body, CachedFile, CachedModel, File, Folder, Host, Http, HubOptions, Location, Request, Response, STALL, Store,
    cached_models, decode_text, remove_cached,
};
pub use task::{
    Benchmark, CHUNK_FRAMES, Completion, Embedder, FinishReason, GenerateOptions, Inspection, KvCache, LoadOptions,
    Model, OnnxModel, OnnxSession, OpenModel, Part, Piece, Pooling, Quantize, SPEECH_RATE, SpeakOptions, Tensor, Usage,
    Wanted, Workload, encode_audio, encode_image, inspect, repeats,
};
pub use text::{Files, Message, Prompt, Text, Tokenizer};
