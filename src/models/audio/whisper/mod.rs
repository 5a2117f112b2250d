//! Whisper: <https://arxiv.org/abs/2212.04356>
//!
//! It is three graphs. The encoder ends in the keys and values of each decoder layer's cross-attention. The decoder
//! chooses its tokens on the device. The aligner is the decoder again, for the attention weights that time words.

pub(super) mod encoder;
mod languages;
mod rules;
mod special_tokens;

use lanecast_base::{Result, bail, ensure};
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::Location;
use lanecast_ir::names::{LOGITS, NEXT_TOKEN, TOKENS};
use lanecast_ir::{DType, Dim, Expr, Graph, Op, Storage, Symbol, Type, dims};
use lanecast_nn::{
    self as nn, Activation, Attention, Heads, Keys, Scope, Value, Weights, embedding, linear, linear_to,
};
use serde_json::Value as Json;

pub use super::FEATURES;
use super::MAX_HEADS;
use encoder::{NORM, WhisperEncoder};
pub use rules::{BANS, TIMED};
pub use special_tokens::SpecialTokens;

/// The output that has the next token's log probability.
pub const LOGPROB: &str = "logprob";

pub fn is_known(config: &Json) -> bool {
    config["model_type"] == "whisper"
}

pub struct Whisper {
    pub special_tokens: SpecialTokens,
    /// Of one window.
    pub frames: usize,
    pub mels: usize,
    /// The most tokens of one window, its prompt included.
    pub context: usize,
    weights: Weights,
    encoder: WhisperEncoder,
    /// The decoder's.
    heads: Heads,
    width: usize,
    /// How the decoder's own keys and values are stored. The encoder's are f32 if those are, and else f16.
    cache: Storage,
    /// Of the encoder's keys and values.
    pub memory_type: DType,
}

/// What the decoder's layers give.
struct DecoderOutputs {
    hidden: Value,
    /// Each layer's queries and keys of its cross-attention.
    cross: Vec<[Value; 2]>,
}

impl Whisper {
    pub async fn open(file: &ModelFile, location: &Location, cache: Storage) -> Result<Self> {
        let Content::Safetensors(tensors) = &file.content else { bail!(Internal, "Whisper is read from safetensors") };
        let keys = Keys::json("config.json", &file.config(location).await?);
        let generation = location.companion_json(&file.path, "generation_config.json").await?;
        let generation = Keys::json("generation_config.json", &generation);
        let weights = Weights::part("Whisper", tensors, false, &["encoder", "decoder"], &["model"]);
        Self::new(weights, &keys, &generation, cache)
    }

    fn new(weights: Weights, keys: &Keys, generation: &Keys, cache: Storage) -> Result<Self> {
        Activation::Gelu.expect(keys, "activation_function")?;
        if keys.has("quantization_config") {
            return Err(keys.unsupported("quantization_config"));
        }
        let root = weights.root();
        let encoder = WhisperEncoder::read(&root.at("encoder"), keys.count("encoder_attention_heads", MAX_HEADS)?)?;
        let [vocabulary, width] = root.sizes("decoder.embed_tokens.weight")?;
        let [context, _] = root.sizes("decoder.embed_positions.weight")?;
        ensure!((16..1 << 13).contains(&context), InvalidModel, "Whisper's decoder has {context} positions");
        let whisper = Self {
            special_tokens: SpecialTokens::read(generation, vocabulary, encoder.positions())?,
            frames: encoder.frames,
            mels: encoder.mels,
            context,
            weights,
            encoder,
            heads: Heads::dividing(width, keys.count("decoder_attention_heads", MAX_HEADS)?)?,
            width,
            cache,
            memory_type: if cache == Storage::F32 { DType::F32 } else { DType::F16 },
        };
        // Whatever is wrong with the tensors shows now.
        whisper.encoder()?;
        whisper.decoder()?;
        whisper.weights.check_all_read(&|_| false)?;
        Ok(whisper)
    }

    /// Its outputs are inputs of the decoder and of the aligner, under the same names.
    pub fn encoder(&self) -> Result<Graph> {
        nn::trace(Graph::default(), || {
            let x = self.encoder.forward(&self.weights.root().at("encoder"))?;
            for (layer, weights) in self.decoder_weights().list("layers").iter().enumerate() {
                for (name, projection) in memory_names(layer).into_iter().zip(["k_proj", "v_proj"]) {
                    let memory = linear_to(&weights.at("encoder_attn").at(projection), x, self.width)?;
                    let memory = nn::with_graph(|graph| graph.cast(memory.id(), self.memory_type))?;
                    nn::output(name, nn::with_graph(|graph| graph.packed(memory.id()))?);
                }
            }
            Ok(())
        })
    }

    /// Its outputs are the next token, its log probability, and the logits before any rule.
    pub fn decoder(&self) -> Result<Graph> {
        nn::trace(Graph::default(), || {
            let weights = self.decoder_weights();
            let tokens = nn::input(TOKENS, DType::I32, &dims![1, Symbol::New])?;
            let hidden = self.decode(tokens, &Attention::new(self.heads).cached(self.cache))?.hidden;
            let last = NORM.apply(&weights.at("layer_norm"), hidden.slice(1, Dim::from(Symbol::New) - 1, 1)?)?;
            let logits = linear(&weights.at("embed_tokens"), last)?.flatten()?;
            let [token, logprob] = rules::choose(&self.special_tokens, tokens, logits)?;
            nn::output(NEXT_TOKEN, token);
            nn::output(LOGPROB, logprob);
            nn::output(LOGITS, logits);
            Ok(())
        })
    }

    /// Where each of `Symbol::Free(0)` tokens attends: `[tokens, positions]` for each of the alignment heads.
    pub fn aligner(&self) -> Result<Graph> {
        nn::trace(Graph::default(), || {
            let tokens = nn::input(TOKENS, DType::I32, &dims![1, Symbol::Free(0)])?;
            let cross = self.decode(tokens, &Attention::new(self.heads).causal(0))?.cross;
            for (index, &[layer, head]) in self.special_tokens.alignment_heads.iter().enumerate() {
                ensure!(layer < cross.len(), InvalidModel, "alignment_heads names a layer that the decoder lacks");
                let [q, k] = cross[layer];
                let k = k.slice(1, head, 1)?.transpose(&[0, 1, 3, 2])?;
                let scores = nn::op(Op::BatchMatMul, &[q.slice(1, head, 1)?, k])?;
                nn::output(
                    format!("alignment.{index}"),
                    (scores * (self.heads.width as f32).sqrt().recip()).softmax()?,
                );
            }
            Ok(())
        })
    }

    fn decode(&self, tokens: Value, self_attention: &Attention) -> Result<DecoderOutputs> {
        let weights = self.decoder_weights();
        let x = embedding(&weights.at("embed_tokens"), tokens, self.width)?;
        let positions = weights.table("embed_positions.weight", self.width)?;
        let mut x = x + positions.at([Expr::index(1) + Dim::from(Symbol::Past), Expr::index(2)]);
        let cross_attention = Attention::new(self.heads);
        let mut cross = Vec::new();
        for (layer, weights) in weights.list("layers").iter().enumerate() {
            x = x + encoder::self_attention(weights, self_attention, x)?;
            let normed = NORM.apply(&weights.at("encoder_attn_layer_norm"), x)?;
            let q = cross_attention.project_heads(&weights.at("encoder_attn.q_proj"), normed, self.heads.queries)?;
            let [k, v] = self.memory(layer)?;
            cross.push([q, k]);
            x = x + cross_attention.output(
                &weights.at("encoder_attn"),
                cross_attention.attend(q, [k, v])?,
                self.width,
            )?;
            x = x + encoder::feed_forward(weights, x)?;
        }
        Ok(DecoderOutputs { hidden: x, cross })
    }

    /// The keys and the values that the encoder has made for a layer.
    fn memory(&self, layer: usize) -> Result<[Value; 2]> {
        let [k, v] = memory_names(layer).map(|name| {
            let ty = Type { dtype: DType::F32, shape: dims![1, self.encoder.positions(), self.width] };
            nn::with_graph(|graph| graph.input_stored_as(name, self.memory_type, ty))?.split_heads(self.heads.keys)
        });
        Ok([k?, v?])
    }

    fn decoder_weights(&self) -> Scope<'_> {
        self.weights.root().aliased(encoder::TENSORS).at("decoder")
    }
}

fn memory_names(layer: usize) -> [String; 2] {
    [format!("cross.{layer}.key"), format!("cross.{layer}.value")]
}
