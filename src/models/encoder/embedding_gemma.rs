//! EmbeddingGemma, which is Gemma 3 with attention in both directions: <https://arxiv.org/abs/2509.20354>

use lanecast_base::Result;
use lanecast_nn::{Keys, Rotary, Scope, Value, embedding};

use super::{EncoderFamily, TextBatch, TextNetwork, rope_context};
use crate::decoder::{gemma2, gemma3};

pub const NAME: &str = "gemma-embedding";

/// Those that it was trained with. Its GGUF files and ONNX exports do not have them.
pub const PROMPTS: [(&str, &str); 2] =
    [("query", "task: search result | query: "), ("document", "title: none | text: ")];

pub const EMBEDDING_GEMMA: EncoderFamily = EncoderFamily {
    architecture: NAME,
    model_types: &[NAME],
    read: |keys| Ok(Box::new(EmbeddingGemma::read(keys)?)),
    tensors: &[("model", "")],
    gguf_tensors: gemma2::GGUF_TENSORS,
    unused: &["lm_head"],
};

struct EmbeddingGemma {
    layers: usize,
    width: usize,
    context: usize,
    config: gemma2::Config,
    local_rope: Rotary,
}

impl EmbeddingGemma {
    fn read(keys: Keys) -> Result<Self> {
        let keys = keys.with_defaults(&[("rms_norm_eps", 1e-6)]).with_defaults(gemma3::DEFAULTS);
        let config = gemma2::Config::read(&keys, None)?;
        Ok(Self {
            layers: keys.need("num_hidden_layers")?,
            width: keys.need("hidden_size")?,
            context: rope_context(&keys)?,
            local_rope: Rotary::read_local(&keys, config.heads.width)?,
            config,
        })
    }
}

impl TextNetwork for EmbeddingGemma {
    fn context(&self) -> usize {
        self.context
    }

    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value> {
        let gemma2::Config { norm, heads, scale, ref windows, ref rope } = self.config;
        let weights = weights.at("model");
        let global = batch.attention(heads)?.qk_norm(norm).scale(scale).rope(batch.rope(rope, self.context)?);
        let local = global.clone().rope(batch.rope(&self.local_rope, self.context)?);
        let mut x =
            embedding(&weights.at("embed_tokens"), batch.tokens, self.width)?.scaled((self.width as f32).sqrt());
        for index in 0..self.layers {
            let attention = windows.of(index)?.map_or(global.clone(), |tokens| local.clone().radius(tokens / 2));
            x = gemma2::layer(
                &weights.at("layers").index(index),
                norm,
                &mut |weights, x| attention.apply(weights, x),
                x,
            )?;
        }
        norm.apply(&weights.at("norm"), x)
    }
}
