//! One configuration, filled from GGUF metadata or from `config.json`.

use std::f64::consts::TAU;

use serde::Deserialize;

use crate::error::{Result, bail, ensure, error};
use crate::format::gguf::{Gguf, required};

/// Keeps products of two sizes within 32 bits.
const MAX_HEADS_OR_WIDTH: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Gguf,
    Safetensors,
}

pub struct Config {
    pub naming: Naming,
    pub layers: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    /// How many there are and how many a token uses, if the feed-forward blocks have experts.
    pub experts: Option<[usize; 2]>,
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of one head.
    pub head: usize,
    pub context: usize,
    /// How many tokens a token sees, itself included.
    pub window: Option<usize>,
    pub epsilon: f32,
    /// RoPE's angle per position, for each rotated pair.
    pub frequencies: Vec<f32>,
    /// Whether the embedding is also the output layer. If unknown, it is when there is no other.
    pub tied: Option<bool>,
}

#[derive(Deserialize)]
struct Json {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    sliding_window: Option<usize>,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeJson>,
    /// Since transformers 5, this holds both of the above.
    rope_parameters: Option<RopeJson>,
}

#[derive(Default, Deserialize)]
struct RopeJson {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Config {
    pub async fn from_gguf(Gguf { metadata, tensors }: &Gguf) -> Result<Self> {
        let architecture = required("general.architecture", |key| metadata.text(key))?;
        ensure!(
            architecture == "llama",
            UnsupportedArchitecture,
            "the architecture {architecture} is not supported; llama is"
        );
        let optional = |key: &str| metadata.count(key).map(|count| count.map(|count| count as usize));
        let count = |key| required(key, optional);
        let experts = match optional("llama.expert_count")? {
            None | Some(0) => None,
            Some(all) => Some([all, count("llama.expert_used_count")?]),
        };

        let (hidden, heads) = (count("llama.embedding_length")?, count("llama.attention.head_count")?);
        let head = optional("llama.attention.key_length")?.unwrap_or(hidden / heads.max(1));
        let rotated = optional("llama.rope.dimension_count")?.unwrap_or(head);
        let factor = metadata.number("llama.rope.scaling.factor")?.or(metadata.number("llama.rope.scale_linear")?);
        let linear = match metadata.text("llama.rope.scaling.type")? {
            None | Some("linear") => factor.filter(|&factor| factor != 0.0).unwrap_or(1.0),
            Some("none") => 1.0,
            Some(other) => bail!(UnsupportedArchitecture, "RoPE scaling of type {other} is not supported"),
        };
        let mut frequencies = base_frequencies(metadata.number("llama.rope.freq_base")?, rotated)?;
        // Llama 3's scaling arrives worked out, as a divisor for each frequency.
        if let Some(tensor) = tensors.get("rope_freqs.weight") {
            let pairs = frequencies.len() as u64;
            ensure!(
                tensor.shape == [pairs],
                InvalidModel,
                "tensor rope_freqs.weight has the shape {:?}, not [{pairs}]",
                tensor.shape
            );
            let weight = tensor.weight.clone()?;
            let divisors = weight.floats(0..weight.rows).await?;
            frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= f64::from(divisor));
        }
        Self {
            naming: Naming::Gguf,
            layers: count("llama.block_count")?,
            hidden,
            feed_forward: count("llama.feed_forward_length")?,
            experts,
            window: None,
            heads,
            kv_heads: optional("llama.attention.head_count_kv")?.unwrap_or(heads),
            head,
            context: count("llama.context_length")?,
            epsilon: required("llama.attention.layer_norm_rms_epsilon", |key| metadata.number(key))? as f32,
            frequencies: frequencies.into_iter().map(|frequency| (frequency / linear) as f32).collect(),
            tied: None,
        }
        .checked()
    }

    pub fn from_json(config: serde_json::Value) -> Result<Self> {
        let known = crate::models::is_known(&config);
        ensure!(
            known,
            UnsupportedArchitecture,
            "config.json has the model_type {}, which is not supported; llama and mixtral are",
            config["model_type"]
        );
        let is_mixtral = config["model_type"] == "mixtral";
        let json: Json =
            serde_json::from_value(config).map_err(|cause| error!(InvalidModel, "config.json: {cause}"))?;
        let activation = json.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            UnsupportedArchitecture,
            "llama with the activation {activation} is not supported"
        );

        let head = json.head_dim.unwrap_or(json.hidden_size / json.num_attention_heads.max(1));
        let rope = json.rope_scaling.or(json.rope_parameters).unwrap_or_default();
        let frequencies = base_frequencies(rope.rope_theta.or(json.rope_theta).or(is_mixtral.then_some(1e6)), head)?;
        Self {
            naming: Naming::Safetensors,
            layers: json.num_hidden_layers,
            hidden: json.hidden_size,
            feed_forward: json.intermediate_size,
            experts: is_mixtral.then(|| [json.num_local_experts.unwrap_or(8), json.num_experts_per_tok.unwrap_or(2)]),
            window: json.sliding_window.filter(|_| is_mixtral),
            heads: json.num_attention_heads,
            kv_heads: json.num_key_value_heads.unwrap_or(json.num_attention_heads),
            head,
            context: json.max_position_embeddings.unwrap_or(2048),
            epsilon: json.rms_norm_eps.unwrap_or(if is_mixtral { 1e-5 } else { 1e-6 }),
            frequencies: frequencies
                .into_iter()
                .map(|frequency| Ok(rope.scale(frequency)? as f32))
                .collect::<Result<_>>()?,
            tied: json.tie_word_embeddings,
        }
        .checked()
    }

    fn checked(self) -> Result<Self> {
        let Self { heads, kv_heads, head, context, .. } = self;
        let in_range = [heads, kv_heads, head].iter().all(|size| (1..=MAX_HEADS_OR_WIDTH).contains(size));
        ensure!(
            in_range && heads.is_multiple_of(kv_heads),
            InvalidModel,
            "{heads} heads of {head} cannot share {kv_heads} KV heads"
        );
        ensure!(context > 0, InvalidModel, "the context length is 0");
        ensure!(
            self.frequencies.iter().all(|frequency| frequency.is_finite()),
            InvalidModel,
            "RoPE's base or scaling is invalid"
        );
        Ok(self)
    }
}

fn base_frequencies(base: Option<f64>, rotated: usize) -> Result<Vec<f64>> {
    ensure!(
        (2..=MAX_HEADS_OR_WIDTH).contains(&rotated),
        InvalidModel,
        "RoPE cannot rotate {rotated} columns of a head"
    );
    Ok((0..rotated / 2).map(|pair| base.unwrap_or(10_000.0).powf(-2.0 * pair as f64 / rotated as f64)).collect())
}

impl RopeJson {
    fn scale(&self, frequency: f64) -> Result<f64> {
        let need = |value: Option<f64>, key| {
            value.ok_or_else(|| error!(InvalidModel, "config.json: the RoPE scaling has no {key}"))
        };
        match self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default") {
            "default" => Ok(frequency),
            "linear" => Ok(frequency / need(self.factor, "factor")?),
            "llama3" => {
                // Pairs that turn rarely within the original context slow down; those that turn often stay.
                let turns =
                    need(self.original_max_position_embeddings, "original_max_position_embeddings")? * frequency / TAU;
                let (low, high) =
                    (need(self.low_freq_factor, "low_freq_factor")?, need(self.high_freq_factor, "high_freq_factor")?);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                Ok(frequency * (kept + (1.0 - kept) / need(self.factor, "factor")?))
            }
            other => bail!(UnsupportedArchitecture, "RoPE scaling of type {other} is not supported"),
        }
    }
}
