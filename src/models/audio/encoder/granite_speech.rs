//! Granite Speech: <https://arxiv.org/abs/2505.08699>
//!
//! A conformer that attends within blocks, with Shaw's relative positions, and hears its own CTC head halfway. A
//! Q-Former makes a few tokens of each short window. A piece's size counts its blocks.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Math, Symbol, dims};
use lanecast_media::audio::FeatureExtractor;
use lanecast_nn::{
    self as nn, Activation, Aliases, Attention, Heads, Scope, Value, layer_norm, linear, linear_parts, named_mlp,
    project,
};

use super::conformer::{self, LENGTHS, Padding};
use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece};
use crate::audio::whisper::encoder::NORM;
use crate::audio::{FEATURES, MAX_HEADS, MAX_MELS};
use crate::qformer::QFormer;

pub const GRANITE_SPEECH: AudioFamily =
    AudioFamily { configs: &["/encoder_config"], ..AudioFamily::new("granite_speech", &["granite_speech"], read) };

const GGUF_KEYS: Aliases = &[
    ("num_heads", "attention.head_count"),
    ("context_size", "chunk_size"),
    ("window_size", "projector.window_size"),
    ("num_attention_heads", "projector.head_count"),
];

const GGUF_TENSORS: Aliases = &[
    ("input_linear", "input_projection"),
    ("ff1.pre_norm", "ffn_norm"),
    ("ff1.up_proj", "ffn_up"),
    ("ff1.down_proj", "ffn_down"),
    ("attn.pre_norm", "ln1"),
    ("attn.to_q", "attn_q"),
    ("attn.to_k", "attn_k"),
    ("attn.to_v", "attn_v"),
    ("attn.to_out", "attn_out"),
    ("attn.rel_pos_emb", "attn_rel_pos_emb"),
    ("conv.norm", "norm_conv"),
    ("conv.up_conv", "conv_pw1"),
    ("conv.depth_conv.conv", "conv_dw"),
    ("conv.batch_norm", "conv_norm"),
    ("conv.batch_norm", "conv_norm_var"),
    ("conv.down_conv", "conv_pw2"),
    ("ff2.pre_norm", "ffn_norm_1"),
    ("ff2.up_proj", "ffn_up_1"),
    ("ff2.down_proj", "ffn_down_1"),
    ("post_norm", "ln2"),
    ("out", "enc_ctc_out"),
    ("out_mid", "enc_ctc_out_mid"),
    ("projector.query", "proj_query"),
    ("projector.qformer.layernorm", "proj_norm"),
    ("projector.qformer.encoder.layer", "proj_blk"),
    ("projector.linear", "proj_linear"),
];

/// Of a piece: two minutes, whose feed-forward blocks fit the least binding.
const MAX_POSITIONS: usize = 6000;

struct Config {
    mels: usize,
    heads: usize,
    /// The positions of a block, and of a window of the Q-Former.
    block: usize,
    window: usize,
    queries: usize,
    qformer: QFormer,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    let aliases = if checkpoint.keys.is_gguf() { GGUF_KEYS } else { &[] };
    let [keys, model] = [&checkpoint.keys, &checkpoint.model_keys].map(|keys| keys.clone().aliased(aliases));
    // The decoder would need that adapter whenever it hears.
    model.refuse("has_lora_adapter", true)?;
    let projector = model.at("projector_config")?;
    let weights = named(&checkpoint.weights);
    let mels = weights.matrix_sizes("input_linear")?[1] / 2;
    ensure!((1..=MAX_MELS).contains(&mels), InvalidModel, "the audio encoder takes {mels} mels");
    let [queries, width] = weights.matrix_sizes("projector.query")?;
    let heads = Heads::dividing(width, projector.count("num_attention_heads", MAX_HEADS)?)?;
    Ok(Box::new(Config {
        mels,
        heads: keys.count("num_heads", MAX_HEADS)?,
        block: keys.count("context_size", 512)?,
        window: model.count("window_size", 64)?,
        queries,
        qformer: QFormer { head_width: heads.width, epsilon: 1e-12 },
    }))
}

fn named<'a>(weights: &Scope<'a>) -> Scope<'a> {
    weights.clone().aliased(if weights.is_gguf() { GGUF_TENSORS } else { &[] })
}

impl AudioNetwork for Config {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        let width = 2 * self.mels;
        let piece = |features: &[f32]| {
            let positions = features.len() / width;
            let size = positions.div_ceil(self.block);
            let piece = AudioPiece { size, ..AudioPiece::new(positions.div_ceil(self.window) * self.queries) };
            piece.with_features(features, size * self.block * width).with(LENGTHS, &[positions; 2])
        };
        let most = MAX_POSITIONS.next_multiple_of(self.block * self.window);
        FeatureExtractor::Granite.extract(samples, 0, self.mels).chunks(most * width).map(piece).collect()
    }

    fn usual_size(&self) -> usize {
        8
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let weights = &named(weights);
        let features =
            nn::input(FEATURES, DType::F32, &dims![1, Dim::from(Symbol::Free(0)) * self.block, 2 * self.mels])?;
        let mut x = linear(&weights.at("input_linear"), features)?;
        let layers = weights.list("layers");
        for (index, layer) in layers.iter().enumerate() {
            x = x + feed_forward(&layer.at("ff1"), x)?;
            x = x + self.attend(&layer.at("attn"), x)?;
            x = x + convolve(&layer.at("conv"), x)?;
            x = NORM.apply(&layer.at("post_norm"), x + feed_forward(&layer.at("ff2"), x)?)?;
            if index + 1 == layers.len() / 2 {
                x = x + linear(&weights.at("out_mid"), linear(&weights.at("out"), x)?.softmax()?)?;
            }
        }
        self.project(&weights.at("projector"), x)
    }
}

impl Config {
    fn attend(&self, weights: &Scope, x: Value) -> Result<Value> {
        let block = self.block;
        let blocks = NORM.apply(&weights.at("pre_norm"), x)?.reshape(&dims![Symbol::Free(0), block, x.width()])?;
        let q = linear(&weights.at("to_q"), blocks)?;
        let heads = Heads::dividing(q.width(), self.heads)?;
        let [k, v] = match weights.has("to_kv") {
            true => linear_parts(&weights.at("to_kv"), blocks, [q.width(); 2])?,
            false => [linear(&weights.at("to_k"), blocks)?, linear(&weights.at("to_v"), blocks)?],
        };
        let [q, k, v] = [q.split_heads(self.heads)?, k.split_heads(self.heads)?, v.split_heads(self.heads)?];

        // Its middle row is for a distance of zero.
        let table = weights.rows("rel_pos_emb", heads.width)?;
        let middle = table.rows / 2;
        ensure!(block <= middle, InvalidModel, "{} is too short for its blocks", weights.name("rel_pos_emb"));
        let by_distance = project(q, table.stored_rows(middle - block..middle + block)?)?;
        let [own, head, query, key] = &std::array::from_fn(Expr::index);
        let bias = by_distance.at([own, head, query, &(query - key + block as i32)]) / (heads.width as f32).sqrt();
        let bias = (own * block as i32 + key).less(conformer::tokens()?).select(bias, f32::NEG_INFINITY);
        let bias = nn::tabulate(DType::F32, &dims![Symbol::Free(0), self.heads, block, block], bias)?;
        let attended = Attention::new(heads).bias(bias).attend(q, [k, v])?.join_heads()?;
        linear(&weights.at("to_out"), attended)?.reshape(&x.shape())
    }

    /// Zeros fill the last window, and those that are only there for a whole number in each block.
    fn project(&self, weights: &Scope, x: Value) -> Result<Value> {
        let windows = Dim::from(Symbol::Free(0)) * self.block.div_ceil(self.window);
        let position = Expr::index(0) * self.window as i32 + Expr::index(1);
        let heard = position.less(conformer::tokens()?).select(x.at([0.into(), position, Expr::index(2)]), 0.0);
        let source = nn::tabulate(DType::F32, &dims![&windows, self.window, x.width()], heard)?;
        let queries = weights.table("query", weights.matrix_sizes("query")?[1])?;
        let queries = layer_norm(&weights.at("qformer.layernorm"), queries, self.qformer.epsilon)?;
        let queries = queries.expand(&dims![&windows, self.queries, queries.width()])?;
        let layers = weights.list("qformer.encoder.layer");
        let x = layers.iter().try_fold(queries, |queries, layer| self.qformer.layer(layer, queries, source))?;
        linear(&weights.at("linear"), x.reshape(&dims![1, windows * self.queries, x.width()])?)
    }
}

fn feed_forward(weights: &Scope, x: Value) -> Result<Value> {
    Ok(named_mlp(weights, ["up_proj", "down_proj"], Activation::Silu, NORM.apply(&weights.at("pre_norm"), x)?)?
        .scaled(0.5))
}

fn convolve(weights: &Scope, x: Value) -> Result<Value> {
    let x = conformer::glu(&weights.at("up_conv"), NORM.apply(&weights.at("norm"), x)?)?;
    let x = conformer::depthwise_conv(&weights.at("depth_conv.conv"), x, Padding::Same)?;
    linear(&weights.at("down_conv"), Activation::Silu.apply(conformer::batch_norm(&weights.at("batch_norm"), x)?)?)
}
