//! Embeddings of texts.

use lanecast_base::Result;
use lanecast_text::{CacheScope, check_length};
use pollster::block_on;

use super::ModelSource;
use crate::task::{Embedder, LoadOptions};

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
            opened.text.tokenizer()?;
            opened.load_embedder(options, host.store).await.map(Self)
        })
    }

    /// A vector for each text, in their order. A text that is longer than the model's context is an error.
    pub fn embed(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        let mut inputs = Vec::new();
        for (index, text) in texts.into_iter().enumerate() {
            inputs.push(self.tokens(text.as_ref()).map_err(|error| error.within(format!("text {index}")))?);
        }
        block_on(self.0.embed(&inputs, None, CacheScope::default(), &mut |_, _| {}))
    }

    fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        check_length(text.len(), self.0.context())?;
        let tokens = self.0.tokens(text)?;
        self.0.check(&tokens).map(|()| tokens)
    }
}
