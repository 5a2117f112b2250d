//! What a model is good for.

use lanecast_base::Result;
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::Location;

use super::audio::{speech, whisper};
use super::encoder::{self, EmbeddingRecipe};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Generator,
    Encoder,
    /// A decoder whose hidden state is the embedding.
    PooledDecoder,
    Transcriber,
    Speaker,
}

impl Role {
    pub async fn of(file: &ModelFile, location: &Location) -> Result<Self> {
        let own = match &file.content {
            Content::Gguf(gguf) if speech::is_known(&gguf.metadata)? => Some(Self::Speaker),
            Content::Gguf(gguf) => {
                let architecture = gguf.metadata.text("general.architecture")?;
                architecture.is_some_and(encoder::is_architecture).then_some(Self::Encoder)
            }
            Content::Safetensors(_) => match file.config(location).await? {
                config if whisper::is_known(&config) => Some(Self::Transcriber),
                config => encoder::is_known(&config).then_some(Self::Encoder),
            },
            Content::Onnx(header) => Some(if encoder::is_export(header) { Self::Encoder } else { Self::Generator }),
        };
        if own == Some(Self::Encoder) {
            match &file.content {
                Content::Gguf(gguf) => encoder::check_headless(&gguf.tensors)?,
                Content::Safetensors(tensors) => encoder::check_headless(tensors)?,
                Content::Onnx(_) => {}
            }
        }
        Ok(match own {
            Some(role) => role,
            None if EmbeddingRecipe::is_stated(file, location).await? => Self::PooledDecoder,
            None => Self::Generator,
        })
    }

    /// For a message.
    pub fn work(self) -> &'static str {
        match self {
            Self::Generator => "generates text",
            Self::Encoder | Self::PooledDecoder => "makes embeddings",
            Self::Transcriber => "transcribes speech",
            Self::Speaker => "speaks",
        }
    }
}
