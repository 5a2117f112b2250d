//! Runs ONNX, GGUF and safetensors models on any GPU, or on the CPU.
//!
//! ```
//! use lanecast::{ChatModel, ChatOptions, LoadOptions, Message};
//!
//! let mut model = ChatModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
//! let options = ChatOptions { temperature: Some(0.0), max_tokens: Some(10), ..Default::default() };
//! let mut stream = model.stream(&[Message::user("What is the capital of France?")], &options);
//! for piece in &mut stream {
//!     print!("{}", piece?);
//! }
//! assert!(stream.finish()?.text.contains("Paris"));
//! # Ok::<(), lanecast::Error>(())
//! ```
//!
//! [`ChatModel`] answers conversations, [`EmbeddingModel`] turns texts into vectors, and [`InferenceSession`] runs any
//! ONNX graph. Each loads from a Hub repository, a URL or a path: see [`ModelSource`].
//!
//! Calls block, and need no async runtime. A model is not `Send`, so load it on the thread that will use it.
//!
//! # Features
//!
//! - `native`, a default: the HTTP client, the disk cache and local files, and with them the three kinds of model.
//! - `cuda`: [`Backend::Cuda`].

#![warn(missing_docs)]

#[cfg(feature = "native")]
mod api;
#[cfg(feature = "native")]
mod native;
#[allow(missing_docs, reason = "it is internal")]
mod openai;
#[allow(missing_docs, reason = "it is internal, but for the options and the tensor")]
mod task;
#[cfg(feature = "native")]
pub mod vectors;

#[cfg(feature = "native")]
pub use api::{ChatModel, ChatOptions, Element, EmbeddingModel, InferenceSession, ModelSource, Reply, ReplyStream};
pub use lanecast_backend::Backend;
pub use lanecast_base::{Code, Error, ErrorDetails, Report, Result};
pub use lanecast_text::Message;
pub use task::{Draft, EmbedOptions, FinishReason, KvCache, LoadOptions, Pooling, Quantize, Tensor};

#[doc(hidden)]
pub mod internal;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
mod manual {}
