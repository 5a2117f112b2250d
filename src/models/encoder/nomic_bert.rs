//! nomic-bert, which is BERT with RoPE and SwiGLU: <https://arxiv.org/abs/2402.01613>

use lanecast_base::Result;
use lanecast_ir::Expr;
use lanecast_nn::{Activation, Heads, Keys, Normalizer, Rotary, Scope, Value, embedding, gated_mlp, map};

use super::{EncoderFamily, TextBatch, TextNetwork, rope_context};

pub const NOMIC_BERT: EncoderFamily = EncoderFamily {
    architecture: "nomic-bert",
    model_types: &["nomic_bert"],
    read: |keys| Ok(Box::new(NomicBert::read(keys)?)),
    tensors: &[
        ("model", ""),
        ("model", "bert"),
        ("model", "nomic_bert"),
        ("embeddings.LayerNorm", "emb_ln"),
        ("layers", "encoder.layers"),
        ("self_attn.qkv_proj", "attn.Wqkv"),
        ("self_attn.o_proj", "attn.out_proj"),
        ("post_attention_layernorm", "norm1"),
        ("up_proj", "fc11"),
        ("gate_proj", "fc12"),
        ("down_proj", "fc2"),
        ("post_mlp_layernorm", "norm2"),
    ],
    gguf_tensors: &[("post_attention_layernorm", "attn_output_norm"), ("post_mlp_layernorm", "layer_output_norm")],
    unused: &["pooler", "cls.predictions"],
};

struct NomicBert {
    layers: usize,
    width: usize,
    heads: Heads,
    context: usize,
    norm: Normalizer,
    rope: Rotary,
}

impl NomicBert {
    fn read(keys: Keys) -> Result<Self> {
        // Its first configurations were GPT-2's. Past the positions that it was trained on, they stretch RoPE.
        let keys = keys.aliased(&[
            ("num_hidden_layers", "n_layer"),
            ("hidden_size", "n_embd"),
            ("num_attention_heads", "n_head"),
            ("layer_norm_eps", "layer_norm_epsilon"),
            ("rope_theta", "rotary_emb_base"),
            ("max_position_embeddings", "max_trained_positions"),
        ]);
        let keys = keys.with_defaults(&[
            ("max_position_embeddings", 2048.0),
            ("rope_theta", 1000.0),
            ("layer_norm_eps", 1e-12),
        ]);
        for flag in ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"] {
            keys.refuse(flag, true)?;
        }
        keys.expect("rotary_emb_fraction", 1.0)?;
        keys.expect("rotary_emb_scale_base", 0.0)?;
        keys.expect("moe_every_n_layers", 0.0)?;
        Activation::Silu.expect(&keys, "hidden_act")?;
        if keys.get::<String>("activation_function")?.is_some_and(|name| name != "swiglu") {
            return Err(keys.unsupported("activation_function"));
        }
        let width = keys.need("hidden_size")?;
        let heads = Heads::dividing(width, keys.need("num_attention_heads")?)?;
        Ok(Self {
            layers: keys.need("num_hidden_layers")?,
            width,
            heads,
            context: rope_context(&keys)?,
            norm: Normalizer::Layer(keys.need("layer_norm_eps")?),
            rope: Rotary::read(&keys, heads.width)?,
        })
    }

    fn embed(&self, weights: &Scope, tokens: Value) -> Result<Value> {
        let words = embedding(&weights.at("word_embeddings"), tokens, self.width)?;
        let types = weights.table("token_type_embeddings", self.width)?;
        self.norm.apply(&weights.at("LayerNorm"), map(words.expr() + types.at([0.into(), Expr::index(2)]))?)
    }
}

impl TextNetwork for NomicBert {
    fn context(&self) -> usize {
        self.context
    }

    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value> {
        let layers = weights.at("model.layers");
        let is_fused = layers.index(0).has("self_attn.qkv_proj");
        let attention = batch.attention(self.heads)?.fused(is_fused).rope(batch.rope(&self.rope, self.context)?);
        let mut x = self.embed(&weights.at("model.embeddings"), batch.tokens)?;
        for index in 0..self.layers {
            let weights = layers.index(index);
            let norm = |name, x| self.norm.apply(&weights.at(name), x);
            x = norm("post_attention_layernorm", x + attention.apply(&weights.at("self_attn"), x)?)?;
            x = norm("post_mlp_layernorm", x + gated_mlp(&weights.at("mlp"), Activation::Silu, x)?)?;
        }
        Ok(x)
    }
}
