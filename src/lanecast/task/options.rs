//! The options of loading and generating, the same for the command line and the npm package.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;

use lanecast_backend::{Backend, Device};
use lanecast_base::{Reporter, Result, ensure};
pub use lanecast_grammar::Constraint;
use lanecast_io::encoding::Conversion;
use lanecast_io::source::Store;
use lanecast_ir::{Graph, Sampling, Storage};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_models::Head;
pub use lanecast_models::encoder::Pooling;
use lanecast_passes::{Hardware, Optimized, PassSettings};
use lanecast_text::GenerationConfig;
use serde::Deserialize;
use web_time::{SystemTime, UNIX_EPOCH};

/// Below this, dividing by the temperature could overflow, and the draw is as good as greedy.
const MIN_TEMPERATURE: f64 = 1e-6;
const MAX_TEMPERATURE: f64 = 1e6;
const MAX_TOP_LOGPROBS: usize = 20;
const DEFAULT_PARALLEL: usize = 4;

/// What float weights become while they load.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
#[warn(missing_docs)]
pub enum Quantize {
    /// They stay as the file has them.
    #[default]
    None,
    /// GGML's blocks of 8.5 bits a weight.
    Q8_0,
    /// GGML's blocks of 4.5 bits a weight.
    Q4_0,
}

impl Quantize {
    /// As prefixes and checkpoints store it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    fn conversion(self) -> Option<Conversion> {
        match self {
            Self::None => None,
            Self::Q8_0 => Some(Conversion::Q8_0),
            Self::Q4_0 => Some(Conversion::Q4_0),
        }
    }
}

/// How the KV cache stores keys and values.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
#[warn(missing_docs)]
pub enum KvCache {
    /// In 32 bits. Matmuls then round no activations either.
    F32,
    /// In 16 bits.
    #[default]
    F16,
    /// In 16 bits with the range of f32, for a model whose keys overflow f16.
    BF16,
    /// In 9 bits.
    Q8_0,
    /// In 5 bits.
    Q4_0,
}

impl KvCache {
    pub(super) fn storage(self) -> Storage {
        match self {
            Self::F32 => Storage::F32,
            Self::F16 => Storage::F16,
            Self::BF16 => Storage::BF16,
            Self::Q8_0 => Storage::Codes(8),
            Self::Q4_0 => Storage::Codes(4),
        }
    }
}

/// What proposes tokens for speculative decoding. A draft model is named with its model's source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[warn(missing_docs)]
pub enum Draft {
    /// The prompt and the reply so far, and the model's multi-token head if it has one.
    #[default]
    Auto,
    /// Nothing: each step gives one token.
    Off,
}

/// Where a model runs, and how much memory it takes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[warn(missing_docs)]
pub struct LoadOptions {
    /// What it runs on. A named backend that is missing is an error.
    pub backend: Backend,
    /// Keep to WebGPU's default limits, with no optional feature.
    pub baseline: bool,
    /// Quantize float weights while they load.
    pub quantize: Quantize,
    /// How keys and values are stored.
    pub kv_cache: KvCache,
    /// The most tokens in a prompt and its reply. By default it is the model's.
    pub context: Option<usize>,
    /// The most bytes of GPU memory. The context is lowered to fit.
    pub memory_limit: Option<u64>,
    /// How many of a service's requests can decode together.
    #[doc(hidden)]
    pub parallel: Option<usize>,
    /// Whether replies are decoded speculatively where that is faster.
    pub draft: Draft,
    /// How an embedder makes one vector of its tokens', in place of what its files say.
    pub pooling: Option<Pooling>,
    /// Whether VisionPsy stretches each image to its largest size, in place of what its file says. Flash does not.
    pub image_upscale: Option<bool>,
    /// The optimizer's passes to turn off, by name, or `all`.
    pub disable_pass: Vec<String>,
    /// The passes to apply even where the cost model expects a loss.
    pub force_pass: Vec<String>,
}

impl LoadOptions {
    /// Finds what is out of range or cannot go together, as each load does first.
    pub fn check(&self) -> Result<()> {
        ensure!(self.context != Some(0), InvalidArgument, "the context must be at least 1");
        ensure!(
            !self.baseline || self.backend != Backend::Cpu,
            InvalidArgument,
            "baseline limits apply to GPU backends, not to cpu"
        );
        ensure!(
            self.memory_limit.is_none() || self.backend != Backend::Cpu,
            InvalidArgument,
            "a memory limit applies to GPU backends, not to cpu"
        );
        check_range("parallel", self.parallel, 1..=VECTOR_TOKENS)?;
        ensure!(
            self.memory_limit.is_none() || self.parallel() == 1,
            InvalidArgument,
            "a memory limit has room for the cache of one request, so parallel must be 1"
        );
        lanecast_passes::check_names(&self.disable_pass).and(lanecast_passes::check_names(&self.force_pass))
    }

    pub(super) fn parallel(&self) -> usize {
        self.parallel.unwrap_or(if self.memory_limit.is_some() { 1 } else { DEFAULT_PARALLEL })
    }

    /// `graphs` are those that it will run, as far as they are known.
    pub(super) async fn device(&self, graphs: &[&Graph], store: Rc<dyn Store>, reporter: &Reporter) -> Result<Device> {
        Device::open(self.backend, self.baseline, self.memory_limit, graphs, store, reporter).await
    }

    /// To run on, and not only to plan for.
    pub(super) async fn open_device(
        &self,
        graphs: &[&Graph],
        store: Rc<dyn Store>,
        reporter: &Reporter,
    ) -> Result<Device> {
        self.device(graphs, store, reporter).await.inspect(|device| super::warn_if_software(device, reporter))
    }

    pub(super) fn for_building(&self) -> lanecast_models::Options<'static> {
        lanecast_models::Options {
            cache: self.kv_cache.storage(),
            context: self.context.unwrap_or(usize::MAX),
            logits: true,
            input_embeddings: None,
            linears: None,
            head: if self.draft == Draft::Off { Head::None } else { Head::Own },
        }
    }

    pub(super) fn quantized(&self, graph: Graph) -> Result<Graph> {
        match self.quantize.conversion() {
            Some(to) => lanecast_passes::quantize(graph, to),
            None => Ok(graph),
        }
    }

    /// What a device is tested and tuned for.
    pub(super) fn quantized_decoder(&self, decoder: &lanecast_models::Decoder) -> Result<Graph> {
        let mut graph = decoder.graph.clone();
        graph.outputs = vec![decoder.logits];
        self.quantized(graph)
    }

    pub(super) fn optimize(&self, graph: Graph, hardware: Hardware) -> Result<Optimized> {
        let graph = self.quantized(graph)?;
        lanecast_passes::optimize(
            &graph,
            PassSettings { disabled: &self.disable_pass, forced: &self.force_pass, hardware },
        )
    }
}

/// What is left out comes from the model's generation config.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GenerateOptions {
    pub max_tokens: Option<usize>,
    pub temperature: Option<f64>,
    pub top_k: Option<u32>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub seed: Option<i64>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Taken once from the logit of each token that the reply has.
    pub presence_penalty: Option<f64>,
    /// Taken from it for each time that the reply has it.
    pub frequency_penalty: Option<f64>,
    /// Divides the logit of each token of the prompt and the reply, or multiplies it if it is negative.
    pub repetition_penalty: Option<f64>,
    pub logit_bias: BTreeMap<u32, f64>,
    /// Hand over each token's log probability, and those of this many of the likeliest.
    pub top_logprobs: Option<usize>,
    #[serde(skip)]
    pub constraint: Option<Constraint>,
    /// Special tokens appear in the text, by name.
    #[serde(skip)]
    pub special_tokens: bool,
    /// Hand over the logits that chose each token.
    #[serde(skip)]
    pub logits: bool,
}

impl GenerateOptions {
    pub fn check(&self) -> Result<()> {
        ensure!(self.stop.iter().all(|stop| !stop.is_empty()), InvalidArgument, "a stop string is empty");
        check_range("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        check_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        check_range("repetition_penalty", self.repetition_penalty, 0.01..=100.0)?;
        check_range("top_logprobs", self.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        self.logit_bias.values().try_for_each(|&bias| check_range("a logit_bias", Some(bias), -100.0..=100.0))?;
        ensure!(
            !self.ignore_eos || self.constraint.is_none(),
            InvalidArgument,
            "ignore_eos cannot go with a schema, whose reply has to end"
        );
        self.sampling(&GenerationConfig::default()).map(drop)
    }

    pub(super) fn sampling(&self, defaults: &GenerationConfig) -> Result<Sampling> {
        let pick = |name: &str, given: Option<f64>, recommended: Option<f64>, otherwise: f64, most: f64| {
            let recommended = recommended.filter(|value| (0.0..=most).contains(value));
            check_range(name, given, 0.0..=most).map(|()| given.or(recommended).unwrap_or(otherwise))
        };
        let temperature = pick("temperature", self.temperature, defaults.temperature, 0.7, MAX_TEMPERATURE)?;
        let top_k = self.top_k.or(defaults.top_k.map(|top_k| top_k as u32)).unwrap_or(0);
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
        let seed = self.seed.unwrap_or_else(now);
        Ok(Sampling {
            temperature: if temperature < MIN_TEMPERATURE || top_k == 1 { 0.0 } else { temperature as f32 },
            top_k: top_k.min(1 << 24),
            top_p: pick("top_p", self.top_p, defaults.top_p, 0.95, 1.0)? as f32,
            min_p: pick("min_p", self.min_p, defaults.min_p, 0.0, 1.0)? as f32,
            seed: (seed as u32).wrapping_add(((seed >> 32) as u32).wrapping_mul(0x9e37_79b9)),
        })
    }
}

pub(super) fn check_range<T: PartialOrd + Display>(
    name: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    let Some(value) = value else { return Ok(()) };
    let least = range.start();
    let most = range.end();
    ensure!(range.contains(&value), InvalidArgument, "{name} is {value}; it must be from {least} to {most}");
    Ok(())
}
