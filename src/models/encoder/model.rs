//! Opens a text encoder, and builds its graph with the pooling.

use lanecast_base::{Result, error, parts};
use lanecast_io::format::{Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use lanecast_ir::names::TOKENS;
use lanecast_ir::{DType, Dim, Graph, Op, dims};
use lanecast_nn::{Keys, Weights, gguf, trace_with};
use lanecast_onnx::{Check, Imported};

use super::export::Export;
use super::{EncoderFamily, FAMILIES, Pooling, TextBatch, TextNetwork, pooling};

/// The graph's input beside the tokens: how many of each row are no padding.
pub const LENGTHS: &str = "lengths";

pub struct TextEncoder {
    kind: EncoderKind,
    pooling: Option<Pooling>,
}

enum EncoderKind {
    Family(&'static EncoderFamily, Box<dyn TextNetwork>, Weights),
    Export(Export),
}

pub struct EncoderGraph {
    /// Its output is `[rows, width]`, and the culprits of `checks` follow.
    pub graph: Graph,
    pub checks: Vec<Check>,
    /// Ids below this have an embedding.
    pub vocabulary: usize,
}

impl TextEncoder {
    /// `pooling` is `None` for a graph that pools by itself.
    pub async fn open(file: &ModelFile, location: &Location, pooling: Option<Pooling>) -> Result<Self> {
        let read = |family: Option<&'static EncoderFamily>, keys: Keys, tensors: &Tensors| -> Result<_> {
            let family = family.ok_or_else(|| error!(UnsupportedArchitecture, "{} is no text encoder", file.path))?;
            let weights = Weights::new(family.architecture, tensors.clone(), keys.is_gguf());
            Ok(EncoderKind::Family(family, (family.read)(keys)?, weights))
        };
        let kind = match &file.content {
            Content::Gguf(own) => {
                let name = own.metadata.text("general.architecture")?.unwrap_or_default();
                let keys = Keys::gguf(&own.metadata, name).aliased(gguf::TEXT_ENCODER_KEYS);
                read(FAMILIES.iter().find(|family| family.architecture == name), keys, &own.tensors)?
            }
            Content::Safetensors(tensors) => {
                let config = file.config(location).await?;
                let name = config["model_type"].as_str().unwrap_or_default();
                let family = FAMILIES.iter().find(|family| family.model_types.contains(&name));
                read(family, Keys::json("config.json", &config), tensors)?
            }
            Content::Onnx(header) => {
                let config = file.config(location).await?;
                EncoderKind::Export(parts::onnx(async || Export::open(header, &config, location).await).await?)
            }
        };
        Ok(Self { kind, pooling })
    }

    /// The most tokens in a row.
    pub fn context(&self) -> usize {
        match &self.kind {
            EncoderKind::Family(_, network, _) => network.context(),
            EncoderKind::Export(export) => export.context,
        }
    }

    /// Adds itself to an empty `graph`, for batches of `[rows, columns]`.
    pub async fn build(&self, mut graph: Graph, shape: &[Dim; 2]) -> Result<EncoderGraph> {
        let tokens = graph.input(TOKENS, DType::I32, shape.to_vec())?;
        let lengths = graph.input(LENGTHS, DType::I32, dims![&shape[0]])?;
        let batch = TextBatch { tokens: tokens.into(), lengths: lengths.into() };
        let (mut graph, hidden, checks) = match &self.kind {
            EncoderKind::Family(family, network, weights) => {
                let (graph, hidden) = trace_with(graph, || forward(family, &**network, weights, batch))?;
                (graph, hidden, Vec::new())
            }
            EncoderKind::Export(export) => {
                let Imported { graph, checks, .. } =
                    parts::onnx(async || export.import(graph, tokens, lengths).await).await?;
                let hidden = graph.outputs[0].into();
                (graph, hidden, checks)
            }
        };
        let pooled;
        (graph, pooled) = trace_with(graph, || pooling::pool(self.pooling, hidden, batch))?;

        // The host checks the tokens.
        let (of_tokens, checks): (Vec<_>, Vec<_>) =
            checks.into_iter().partition(|check| graph.source(check.indices) == tokens);
        let lookups = graph.nodes().iter().filter(|node| *node.op == Op::Gather && node.inputs[1] == tokens);
        let ends = lookups.map(|node| &graph.shape(node.inputs[0])[0]).chain(of_tokens.iter().map(|check| &check.end));
        let vocabulary = ends.filter_map(Dim::fixed).fold(i32::MAX as usize, usize::min);
        graph.outputs = [pooled.id()].into_iter().chain(checks.iter().map(|check| check.culprit)).collect();
        Ok(EncoderGraph { graph, checks, vocabulary })
    }
}

fn forward(
    family: &EncoderFamily,
    network: &dyn TextNetwork,
    all: &Weights,
    batch: TextBatch,
) -> Result<lanecast_nn::Value> {
    let weights = all.root();
    let aliases = if weights.is_gguf() { gguf::TEXT_ENCODER_TENSORS } else { &[] };
    let weights = weights.aliased(family.tensors).aliased(aliases);
    let hidden = network.forward(&weights, batch)?;
    family.unused.iter().for_each(|module| weights.ignore(module));
    all.check_all_read(&|_| false).map(|()| hidden)
}
