//! Embeddings of texts.

use lanecast_base::Result;
use lanecast_text::CacheScope;
use pollster::block_on;

use super::ModelSource;
use crate::task::{EmbedOptions, Embedder, LoadOptions};

/// A model that turns texts into vectors, pooled and normalized as sentence-transformers does it.
///
/// ```
/// use lanecast::{EmbeddingModel, LoadOptions};
///
/// let mut model = EmbeddingModel::load("sentence-transformers/all-MiniLM-L6-v2", &LoadOptions::default())?;
/// let vectors = model.embed(["A cat sleeps.", "A kitten naps.", "Rates rose."])?;
/// let similarity = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
/// assert!(similarity(&vectors[0], &vectors[1]) > similarity(&vectors[0], &vectors[2]));
/// # Ok::<(), lanecast::Error>(())
/// ```
pub struct EmbeddingModel(Embedder);

impl EmbeddingModel {
    /// Fetches the model, or takes it from the cache, and loads it.
    pub fn load(source: impl Into<ModelSource>, options: &LoadOptions) -> Result<Self> {
        options.check()?;
        let source = source.into();
        let host = source.host();
        block_on(async {
            let opened = source.open(&host).await?;
            opened.check_usable(options).await?;
            opened.load_embedder(options, host.store).await.map(Self)
        })
    }

    /// A vector for each text, in their order. A text that is longer than the model's context is an error.
    pub fn embed(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        self.embed_with(texts, &EmbedOptions::default())
    }

    /// As [`embed`](Self::embed), with one of the model's prompts, or with long texts cut.
    pub fn embed_with(
        &mut self,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
        options: &EmbedOptions,
    ) -> Result<Vec<Vec<f32>>> {
        self.0.check_options(options)?;
        let mut inputs = Vec::new();
        for (index, text) in texts.into_iter().enumerate() {
            inputs.push(self.0.encode(text.as_ref(), options).map_err(|error| error.within(format!("text {index}")))?);
        }
        block_on(self.0.embed(&inputs, None, CacheScope::default(), &mut |_, _| {}))
    }
}
