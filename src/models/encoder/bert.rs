//! BERT, <https://arxiv.org/abs/1810.04805>. RoBERTa, <https://arxiv.org/abs/1907.11692>, counts positions in its own
//! way, and DistilBERT, <https://arxiv.org/abs/1910.01108>, has no token types.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, Op, Reducer};
use lanecast_nn::{
    Activation, Attention, Heads, Keys, Scope, Value, embedding, layer_norm, linear, linear_to, map, map_to, op,
};

use super::{EncoderFamily, TextBatch, TextNetwork};

pub const BERT: EncoderFamily = EncoderFamily {
    architecture: "bert",
    model_types: &["bert"],
    read: |keys| Ok(Box::new(BertConfig::read(keys, None)?)),
    tensors: &[
        // A checkpoint with a head has its encoder under a name.
        ("model", ""),
        ("model", "bert"),
        // The first ones had other names for a norm's tensors.
        ("LayerNorm.weight", "LayerNorm.weight"),
        ("LayerNorm.weight", "LayerNorm.gamma"),
        ("LayerNorm.bias", "LayerNorm.bias"),
        ("LayerNorm.bias", "LayerNorm.beta"),
    ],
    gguf_tensors: &[],
    // The heads of pretraining, which sentence-transformers leaves out too.
    unused: &[
        "model.pooler",
        "cls.predictions",
        "cls.seq_relationship",
        "lm_head",
        "vocab_transform",
        "vocab_layer_norm",
        "vocab_projector",
    ],
};

pub const ROBERTA: EncoderFamily = EncoderFamily {
    model_types: &["roberta", "xlm-roberta", "camembert"],
    read: |keys| Ok(Box::new(BertConfig::read(keys.clone(), Some(padding_id(&keys)?))?)),
    tensors: &[
        // Its classifier does not use its pooler, but has a layer like that.
        ("model.pooler.dense", "classifier.dense"),
        ("model", ""),
        ("model", "roberta"),
        ("classifier", "classifier.out_proj"),
    ],
    ..BERT
};

pub const DISTILBERT: EncoderFamily = EncoderFamily {
    model_types: &["distilbert"],
    read: |keys| {
        let keys = keys.aliased(&[
            ("num_hidden_layers", "n_layers"),
            ("hidden_size", "dim"),
            ("intermediate_size", "hidden_dim"),
            ("num_attention_heads", "n_heads"),
            ("hidden_act", "activation"),
        ]);
        Ok(Box::new(BertConfig::read(keys, None)?.without_token_types()))
    },
    tensors: &[
        ("model.pooler.dense", "pre_classifier"),
        ("model", ""),
        ("model", "distilbert"),
        ("encoder", "transformer"),
        ("attention.self.query", "attention.q_lin"),
        ("attention.self.key", "attention.k_lin"),
        ("attention.self.value", "attention.v_lin"),
        ("attention.output.dense", "attention.out_lin"),
        ("attention.output.LayerNorm", "sa_layer_norm"),
        ("intermediate.dense", "ffn.lin1"),
        ("output.dense", "ffn.lin2"),
        ("output.LayerNorm", "output_layer_norm"),
    ],
    ..BERT
};

pub struct BertConfig {
    layers: usize,
    width: usize,
    inner_width: usize,
    pub heads: Heads,
    context: usize,
    epsilon: f32,
    activation: Activation,
    /// Positions count on from this, if there is one. GGUF's converter cuts the rows up to it off the table.
    padding_id: Option<u16>,
    /// GGUF calls DistilBERT bert too, so there they may be missing.
    needs_token_types: bool,
}

pub fn padding_id(keys: &Keys) -> Result<u16> {
    u16::try_from(keys.or::<usize>("pad_token_id", 1)?).map_err(|_| keys.invalid("pad_token_id", "from 0 to 65535"))
}

/// How many tokens the table of positions has rows for.
pub fn context(keys: &Keys, padding_id: Option<u16>) -> Result<usize> {
    let keys = keys.clone().with_defaults(&[("max_position_embeddings", 512.0)]);
    let rows: usize = keys.need("max_position_embeddings")?;
    let context = rows.saturating_sub(first_position(padding_id));
    ensure!(context > 0, InvalidModel, "{rows} position embeddings leave no room for a token");
    Ok(context)
}

fn first_position(padding_id: Option<u16>) -> usize {
    padding_id.map_or(0, |id| usize::from(id) + 1)
}

impl TextNetwork for BertConfig {
    fn context(&self) -> usize {
        self.context
    }

    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value> {
        self.encode(weights, &batch.attention(self.heads)?, batch)
    }

    fn classify(&self, weights: &Scope, pooled: Value) -> Result<Value> {
        let pooler = weights.at("model.pooler.dense");
        ensure!(
            !weights.is_gguf() || pooler.has("weight") && weights.has("classifier"),
            UnsupportedArchitecture,
            "the classifier lacks one of its two layers, cls and cls.output, so its scores would be wrong. llama.cpp's \
             converter drops BERT's pooler; load the model's safetensors or ONNX"
        );
        let is_distilbert = self.padding_id.is_none() && !weights.has("model.embeddings.token_type_embeddings");
        let activation = if is_distilbert { Activation::Relu } else { Activation::Tanh };
        linear(&weights.at("classifier"), activation.apply(dense(&pooler, pooled, self.width)?)?)
    }
}

impl BertConfig {
    pub fn read(keys: Keys, padding_id: Option<u16>) -> Result<Self> {
        let keys = keys.with_defaults(&[("layer_norm_eps", 1e-12)]);
        if keys.get::<String>("position_embedding_type")?.is_some_and(|kind| kind != "absolute") {
            return Err(keys.unsupported("position_embedding_type"));
        }
        keys.refuse("is_decoder", true)?;
        let width = keys.need("hidden_size")?;
        Ok(Self {
            layers: keys.need("num_hidden_layers")?,
            width,
            inner_width: keys.need("intermediate_size")?,
            heads: Heads::dividing(width, keys.need("num_attention_heads")?)?,
            context: context(&keys, padding_id)?,
            epsilon: keys.need("layer_norm_eps")?,
            activation: Activation::read(&keys, "hidden_act")?.unwrap_or(Activation::Gelu),
            padding_id,
            needs_token_types: !keys.is_gguf(),
        })
    }

    pub fn without_token_types(self) -> Self {
        Self { needs_token_types: false, ..self }
    }

    pub(super) fn encode(&self, weights: &Scope, attention: &Attention, batch: TextBatch) -> Result<Value> {
        let mut x = self.embed(&weights.at("model.embeddings"), batch)?;
        for index in 0..self.layers {
            x = self.layer(&weights.at("model.encoder.layer").index(index), attention, x)?;
        }
        Ok(x)
    }

    fn embed(&self, weights: &Scope, batch: TextBatch) -> Result<Value> {
        let tokens = batch.tokens;
        let table = |name, least_rows: usize| {
            let [rows, _] = weights.matrix_sizes(name)?;
            weights.constant(name, &[rows.max(least_rows), self.width])
        };
        let words = embedding(&weights.at("word_embeddings"), tokens, self.width)?;
        let positions = table("position_embeddings", first_position(self.padding_id) + self.context)?;
        let mut sum = words.expr() + positions.at([self.position_ids(tokens)?, Expr::index(2)]);
        if self.needs_token_types || weights.has("token_type_embeddings") {
            let types = table("token_type_embeddings", 1)?;
            let row = if types.size(0) == 1.into() { 0.into() } else { batch.token_type() };
            sum = sum + types.at([row, Expr::index(2)]);
        }
        self.norm(weights, map(sum)?)
    }

    /// RoBERTa does not count a padding token, even in the middle of a text.
    fn position_ids(&self, tokens: Value) -> Result<Expr> {
        let Some(padding) = self.padding_id.map(i32::from) else { return Ok(Expr::index(1)) };
        let counts = map_to(DType::I32, tokens.equals(padding).select(0, 1))?;
        let rank = op(Op::Cumulate(Reducer::Sum), &[counts])?;
        Ok(rank.at(Expr::position(2)) * counts.at(Expr::position(2)) + padding)
    }

    fn layer(&self, weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
        let heads =
            |name| dense(&weights.at("attention.self").at(name), x, self.width)?.split_heads(self.heads.queries);
        let attended = attention.attend(heads("query")?, [heads("key")?, heads("value")?])?.join_heads()?;
        let x = self.output(&weights.at("attention.output"), x, attended)?;
        let inner = self.activation.apply(dense(&weights.at("intermediate.dense"), x, self.inner_width)?)?;
        self.output(&weights.at("output"), x, inner)
    }

    /// Projects a block's `result`, adds it to `x`, and normalizes the sum.
    fn output(&self, weights: &Scope, x: Value, result: Value) -> Result<Value> {
        self.norm(weights, x + dense(&weights.at("dense"), result, self.width)?)
    }

    fn norm(&self, weights: &Scope, x: Value) -> Result<Value> {
        weights.shape("LayerNorm.bias")?;
        layer_norm(&weights.at("LayerNorm"), x, self.epsilon)
    }
}

/// Each layer must have its bias.
fn dense(weights: &Scope, x: Value, outputs: usize) -> Result<Value> {
    let y = linear_to(weights, x, outputs)?;
    weights.shape("bias").map(|_| y)
}
