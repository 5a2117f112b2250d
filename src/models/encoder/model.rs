//! Opens a text encoder, and builds its graph with the pooling.

use lanecast_base::{Result, error, parts};
use lanecast_io::format::{Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use lanecast_ir::names::TOKENS;
use lanecast_ir::{DType, Dim, Graph, Op, dims};
use lanecast_nn::{Keys, Value, Weights, gguf, trace_with};
use lanecast_onnx::{Check, Imported};

use super::export::Export;
use super::{Dense, EncoderFamily, FAMILIES, Pooling, TextBatch, TextNetwork, model_type, pooling};

/// The graph's input beside the tokens, `[rows, 2]`: how many of each row are no padding, and how many of those have
/// the token type 0.
pub const LENGTHS: &str = "lengths";

pub struct TextEncoder {
    kind: EncoderKind,
    readout: Readout,
}

/// What is made of a network's last hidden state.
pub enum Readout {
    /// With no pooling, the graph does that by itself.
    Embedding(Option<Pooling>, Vec<Dense>),
    /// Those of its classifier. A pooling overrules the model's own.
    Logits(Option<Pooling>),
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
    pub async fn open(file: &ModelFile, location: &Location, readout: Readout) -> Result<Self> {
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
                let name = model_type(&config);
                let family = FAMILIES.iter().find(|family| family.model_types.contains(&name));
                read(family, Keys::json("config.json", &config), tensors)?
            }
            Content::Onnx(header) => {
                let config = file.config(location).await?;
                EncoderKind::Export(
                    parts::onnx(async || Export::open(header, &config, &readout, location).await).await?,
                )
            }
        };
        Ok(Self { kind, readout })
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
        let lengths = graph.input(LENGTHS, DType::I32, dims![&shape[0], 2])?;
        let batch = TextBatch { tokens: tokens.into(), lengths: lengths.into() };
        let (mut graph, result, checks) = match &self.kind {
            EncoderKind::Family(family, network, weights) => {
                let (graph, result) = trace_with(graph, || self.forward(family, &**network, weights, batch))?;
                (graph, result, Vec::new())
            }
            EncoderKind::Export(export) => {
                let Imported { graph, checks, .. } = parts::onnx(async || export.import(graph, batch).await).await?;
                let output = graph.outputs[0].into();
                let (graph, result) = trace_with(graph, || match &self.readout {
                    Readout::Embedding(pooling, dense) => Dense::apply(dense, pooling::pool(*pooling, output, batch)?),
                    Readout::Logits(_) => pooling::pool(None, output, batch),
                })?;
                (graph, result, checks)
            }
        };

        // The host checks the tokens.
        let (of_tokens, checks): (Vec<_>, Vec<_>) =
            checks.into_iter().partition(|check| graph.source(check.indices) == tokens);
        let lookups = graph.nodes().iter().filter(|node| *node.op == Op::Gather && node.inputs[1] == tokens);
        let ends = lookups.map(|node| &graph.shape(node.inputs[0])[0]).chain(of_tokens.iter().map(|check| &check.end));
        let vocabulary = ends.filter_map(Dim::fixed).fold(i32::MAX as usize, usize::min);
        graph.outputs = [result.id()].into_iter().chain(checks.iter().map(|check| check.culprit)).collect();
        Ok(EncoderGraph { graph, checks, vocabulary })
    }

    fn forward(
        &self,
        family: &EncoderFamily,
        network: &dyn TextNetwork,
        all: &Weights,
        batch: TextBatch,
    ) -> Result<Value> {
        let weights = match all.root() {
            root if root.is_gguf() => root.aliased(gguf::TEXT_ENCODER_TENSORS).aliased(family.gguf_tensors),
            root => root.aliased(family.tensors),
        };
        let hidden = network.forward(&weights, batch)?;
        let result = match &self.readout {
            Readout::Embedding(pooling, dense) => Dense::apply(dense, pooling::pool(*pooling, hidden, batch)?)?,
            Readout::Logits(pooling) => {
                let remedy = "set the pooling option (--pooling) to the classifier_pooling of its config.json";
                let unknown = || error!(InvalidArgument, "GGUF does not tell how this classifier pools; {remedy}");
                let pooling = pooling.or(network.classifier_pooling()).ok_or_else(unknown)?;
                network.classify(&weights, pooling::pool(Some(pooling), hidden, batch)?)?
            }
        };
        family.unused.iter().for_each(|module| weights.ignore(module));
        all.check_all_read(&|_| false).map(|()| result)
    }
}
