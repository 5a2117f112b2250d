//! ModernBERT: <https://arxiv.org/abs/2412.13663>

use lanecast_base::Result;
use lanecast_nn::{Activation, Attention, Heads, Keys, Normalizer, Rotary, Scope, Value, embedding, gated_mlp, linear};

use super::{EncoderFamily, Pooling, TextBatch, TextNetwork, rope_context};
use crate::decoder::layer_types::Windows;

pub const MODERNBERT: EncoderFamily = EncoderFamily {
    architecture: "modern-bert",
    model_types: &["modernbert"],
    read: |keys| Ok(Box::new(ModernBert::read(keys)?)),
    tensors: &[
        ("model", ""),
        ("word_embeddings", "tok_embeddings"),
        ("LayerNorm", "norm"),
        ("input_layernorm", "attn_norm"),
        ("self_attn.qkv_proj", "attn.Wqkv"),
        ("self_attn.o_proj", "attn.Wo"),
        ("post_attention_layernorm", "mlp_norm"),
        ("gate_up_proj", "Wi"),
        ("down_proj", "Wo"),
    ],
    gguf_tensors: &[
        ("mlp.gate_up_proj", "ffn_up"),
        ("final_norm", "output_norm"),
        ("head.dense", "cls"),
        ("head.norm", "cls.norm"),
    ],
    // The head of pretraining.
    unused: &["head.dense", "head.norm", "decoder", "lm_head"],
};

struct ModernBert {
    layers: usize,
    width: usize,
    heads: Heads,
    context: usize,
    norm: Normalizer,
    activation: Activation,
    windows: Windows,
    rope: Rotary,
    local_rope: Rotary,
    classifier_pooling: Option<Pooling>,
    classifier_activation: Activation,
}

impl ModernBert {
    fn read(keys: Keys) -> Result<Self> {
        let keys = keys.aliased(&[
            ("rope_theta", "global_rope_theta"),
            ("rope_local_base_freq", "local_rope_theta"),
            ("sliding_window", "local_attention"),
            ("sliding_window_pattern", "global_attn_every_n_layers"),
            ("layer_norm_eps", "norm_eps"),
            // GGUF's converter takes that key for an RMSNorm's.
            ("layer_norm_eps", "attention.layer_norm_rms_epsilon"),
        ]);
        let keys = keys.with_defaults(&[
            ("max_position_embeddings", 8192.0),
            ("rope_theta", 160_000.0),
            ("sliding_window", 128.0),
            ("sliding_window_pattern", 3.0),
            ("layer_norm_eps", 1e-5),
        ]);
        let width = keys.need("hidden_size")?;
        let heads = Heads::dividing(width, keys.need("num_attention_heads")?)?;
        let classifier_pooling = match keys.get::<String>("classifier_pooling")?.as_deref() {
            None if keys.is_gguf() => None,
            None | Some("cls") => Some(Pooling::Cls),
            Some("mean") => Some(Pooling::Mean),
            Some(_) => return Err(keys.unsupported("classifier_pooling")),
        };
        Ok(Self {
            layers: keys.need("num_hidden_layers")?,
            width,
            heads,
            context: rope_context(&keys)?,
            norm: Normalizer::Layer(keys.need("layer_norm_eps")?),
            activation: Activation::read(&keys, "hidden_activation")?.unwrap_or(Activation::Gelu),
            windows: Windows::after_each_full(&keys)?,
            rope: Rotary::read(&keys, heads.width)?,
            local_rope: Rotary::read_local(&keys, heads.width)?,
            classifier_pooling,
            classifier_activation: Activation::read(&keys, "classifier_activation")?.unwrap_or(Activation::Gelu),
        })
    }

    fn layer(&self, weights: &Scope, attention: &Attention, is_first: bool, x: Value) -> Result<Value> {
        let norm = |name, x| self.norm.apply(&weights.at(name), x);
        // The embeddings have just been normalized.
        let normed = if is_first { x } else { norm("input_layernorm", x)? };
        let x = x + attention.apply(&weights.at("self_attn"), normed)?;
        Ok(x + gated_mlp(&weights.at("mlp"), self.activation, norm("post_attention_layernorm", x)?)?)
    }
}

impl TextNetwork for ModernBert {
    fn context(&self) -> usize {
        self.context
    }

    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value> {
        let weights = weights.at("model");
        let global = batch.attention(self.heads)?.fused(true).rope(batch.rope(&self.rope, self.context)?);
        let local = global.clone().rope(batch.rope(&self.local_rope, self.context)?);
        let words = embedding(&weights.at("embeddings.word_embeddings"), batch.tokens, self.width)?;
        let mut x = self.norm.apply(&weights.at("embeddings.LayerNorm"), words)?;
        for index in 0..self.layers {
            let attention = self.windows.of(index)?.map_or(global.clone(), |tokens| local.clone().radius(tokens / 2));
            x = self.layer(&weights.at("layers").index(index), &attention, index == 0, x)?;
        }
        self.norm.apply(&weights.at("final_norm"), x)
    }

    fn classifier_pooling(&self) -> Option<Pooling> {
        self.classifier_pooling
    }

    fn classify(&self, weights: &Scope, pooled: Value) -> Result<Value> {
        let x = self.classifier_activation.apply(linear(&weights.at("head.dense"), pooled)?)?;
        linear(&weights.at("classifier"), self.norm.apply(&weights.at("head.norm"), x)?)
    }
}
