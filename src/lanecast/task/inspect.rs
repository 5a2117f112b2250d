//! What a model is and what running it would take, from its header.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use lanecast_backend::{Backend, Gpu};
use lanecast_base::{Code, Reporter, Result, bail};
use lanecast_io::format::onnx::OnnxHeader;
use lanecast_io::format::{self, Content, ModelFile, Tensors};
use lanecast_io::source::{Cache, Location, Store};
use lanecast_ir::{Bindings, Dim, Graph};
use lanecast_models::encoder::{EmbeddingRecipe, Readout, TextEncoder};
use lanecast_models::{Role, Scoring};
use lanecast_onnx::{OnnxFile, Unsupported, unsupported};
use lanecast_passes::{Optimized, PassOutcome};
use lanecast_plan::{Capabilities, Plan};
use serde::Serialize;

use super::backbone::pooled_decoder;
use super::classify::decoder_head;
use super::onnx::{Ports, smallest_graph};
use super::outline::{Part, outline};
use super::{LoadOptions, engine, forget_if_damaged};

#[derive(Serialize)]
pub struct Inspection {
    pub file: String,
    pub format: &'static str,
    /// By how they are encoded in the file.
    pub weights: BTreeMap<String, WeightTotals>,
    #[serde(flatten)]
    pub onnx: Option<OnnxGraph>,
    pub unsupported: Vec<Unsupported>,
    pub needs: Option<Needs>,
    /// Why there are no `needs`.
    pub problem: Option<String>,
}

#[derive(Default, Serialize)]
pub struct WeightTotals {
    pub tensors: usize,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct OnnxGraph {
    #[serde(flatten)]
    pub ports: Ports,
    pub opsets: BTreeMap<String, i64>,
    /// How many nodes each op has, subgraphs and functions included.
    pub ops: BTreeMap<String, usize>,
}

/// Of a decoder, for a token at the end of its context. Of a BERT, for one input as long as its context.
/// Of another graph, with 1 for each free size.
#[derive(Serialize)]
pub struct Needs {
    pub context: Option<usize>,
    pub weight_bytes: u64,
    /// Caches, inputs and intermediate values.
    pub other_bytes: u64,
    /// The kernel of each, in order.
    pub dispatches: Vec<String>,
    /// The kernels of a decoder's longest step.
    pub prompt_kernels: BTreeSet<String>,
    pub passes: Vec<PassOutcome>,
    #[serde(skip)]
    pub outline: Vec<Part>,
}

pub async fn inspect(
    location: Location,
    options: &LoadOptions,
    store: Rc<dyn Store>,
    reporter: &Reporter,
) -> Result<Inspection> {
    options.check()?;
    let mut file =
        forget_if_damaged(&location, format::open(&location, lanecast_models::is_known, reporter).await).await?;
    let (format, weights, onnx, unsupported) = match &file.content {
        Content::Gguf(gguf) => ("gguf", stored_weights(&gguf.tensors), None, Vec::new()),
        Content::Safetensors(tensors) => ("safetensors", stored_weights(tensors), None, Vec::new()),
        Content::Onnx(header) => {
            let weights =
                tally(header.tensors.iter().map(|tensor| (tensor.element.to_string(), tensor.bytes().unwrap_or(0))));
            ("onnx", weights, Some(OnnxGraph::of(header)), unsupported(header).await?)
        }
    };
    let gpu = gpu_for(options, store.clone(), reporter).await?;
    let cache = Cache::new(store, reporter.clone());
    let prepared = prepare(&mut file, &location, options, gpu.as_deref(), &cache).await;
    let needs = prepared.and_then(|it| Needs::of(it, capabilities(gpu.as_deref(), options)));
    let problem = needs.as_ref().err().map(|error| error.message.clone());
    Ok(Inspection { file: file.path, format, weights, onnx, unsupported, needs: needs.ok(), problem })
}

fn tally(tensors: impl Iterator<Item = (String, u64)>) -> BTreeMap<String, WeightTotals> {
    let mut tally = BTreeMap::<_, WeightTotals>::new();
    for (encoding, bytes) in tensors {
        let entry = tally.entry(encoding).or_default();
        *entry = WeightTotals { tensors: entry.tensors + 1, bytes: entry.bytes.saturating_add(bytes) };
    }
    tally
}

fn stored_weights(tensors: &Tensors) -> BTreeMap<String, WeightTotals> {
    tally(tensors.values().map(|tensor| match tensor.weight.as_ref().ok().or(tensor.integers.as_ref()) {
        Some(weight) => (format!("{:?}", weight.encoding), weight.rows as u64 * weight.row_bytes() as u64),
        None => ("unsupported".into(), 0),
    }))
}

impl OnnxGraph {
    fn of(header: &OnnxHeader) -> Self {
        let mut graphs: Vec<_> =
            header.functions.iter().map(|function| &function.body).chain([&header.graph]).collect();
        let mut ops = BTreeMap::new();
        while let Some(graph) = graphs.pop() {
            for node in &graph.nodes {
                graphs.extend(node.subgraphs());
                *ops.entry([&node.domain[..], &node.op].join(".").trim_start_matches('.').into()).or_default() += 1;
            }
        }
        let opsets = header
            .opsets
            .iter()
            .map(|(domain, &version)| (if domain.is_empty() { "ai.onnx" } else { domain }.into(), version));
        Self { ports: Ports::new(&header.graph, &HashMap::new()), opsets: opsets.collect(), ops }
    }
}

struct Prepared {
    optimized: Optimized,
    bounds: Bindings,
    /// An encoder's. A decoder's is in the plan.
    context: Option<usize>,
}

async fn prepare(
    file: &mut ModelFile,
    location: &Location,
    options: &LoadOptions,
    gpu: Option<&Gpu>,
    cache: &Cache,
) -> Result<Prepared> {
    let hardware = || gpu.map(|gpu| gpu.tuning.get().hardware).unwrap_or_default();
    let is_onnx = matches!(file.content, Content::Onnx(_));
    let decoder = match Role::of(file, location).await? {
        role @ (Role::Encoder | Role::Classifier(Scoring::Encoder)) if !is_onnx => {
            let (name, readout) = match role {
                Role::Encoder => {
                    let recipe = EmbeddingRecipe::of(file, location, options.pooling).await?;
                    ("embedding", Readout::Embedding(recipe.pooling, recipe.dense))
                }
                _ => ("logits", Readout::Logits(options.pooling)),
            };
            let encoder = TextEncoder::open(file, location, readout).await?;
            let context = encoder.context().min(options.context.unwrap_or(usize::MAX));
            let graph = encoder.build(Graph::default(), &[Dim::ONE, context.into()]).await?.graph;
            let mut optimized = options.optimize(graph, hardware())?;
            optimized.graph.name_outputs([name.into()]);
            return Ok(Prepared { optimized, bounds: Bindings::default(), context: Some(context) });
        }
        Role::Transcriber | Role::Speaker => bail!(UnsupportedArchitecture, "inspect plans no model of speech"),
        Role::PooledDecoder => {
            let recipe = EmbeddingRecipe::of(file, location, options.pooling).await?;
            pooled_decoder(file, location, recipe.pooling, &recipe.dense, options).await
        }
        Role::Classifier(Scoring::DecoderHead) => {
            let head = decoder_head(file)?;
            pooled_decoder(file, location, options.pooling, &[head], options).await
        }
        _ => lanecast_models::decoder(file, location, options.for_building()).await,
    };
    match (decoder, &file.content) {
        (Err(error), Content::Onnx(header))
            if matches!(error.code, Code::UnsupportedArchitecture | Code::UnsupportedOp) =>
        {
            let mut optimized =
                options.optimize(smallest_graph(&OnnxFile::open(header, location).await?).await?, hardware())?;
            optimized.graph.name_outputs(header.graph.outputs.iter().map(|port| port.name.clone().into()));
            Ok(Prepared { optimized, bounds: Bindings::default(), context: None })
        }
        (decoder, _) => {
            let decoder = decoder?;
            if let Some(gpu) = gpu {
                gpu.recall_tuning(&options.quantized_decoder(&decoder)?, cache).await;
            }
            let (optimized, bounds) = engine::prepare(decoder, options, hardware())?;
            Ok(Prepared { optimized, bounds, context: None })
        }
    }
}

/// The one that would run it, if any.
async fn gpu_for(options: &LoadOptions, store: Rc<dyn Store>, reporter: &Reporter) -> Result<Option<Rc<Gpu>>> {
    match options.device(&[], store, reporter).await {
        Err(error) if options.backend != Backend::Auto => Err(error),
        opened => Ok(opened.ok().and_then(|device| device.gpu().cloned())),
    }
}

/// With no GPU, those of a plain one.
fn capabilities(gpu: Option<&Gpu>, options: &LoadOptions) -> Capabilities {
    let binding_limit = if options.baseline { 128 << 20 } else { 1 << 31 };
    let memory_limit = options.memory_limit.unwrap_or(u64::MAX);
    gpu.map_or(Capabilities { memory_limit, ..Capabilities::plain(binding_limit) }, Gpu::for_planning)
}

impl Needs {
    fn of(Prepared { optimized, bounds, context }: Prepared, capabilities: Capabilities) -> Result<Self> {
        let mut plan = Plan::new(&optimized.graph, capabilities, bounds)?;
        let uploads = plan.persistent.take_uploads();
        let weight_bytes = uploads.iter().map(|upload| plan.persistent.sizes[upload.buffer].at(plan.bounds)).sum();
        let longest = plan.programs[1..].last().into_iter();
        Ok(Self {
            context: Some(plan.bounds.past).filter(|&context| context > 0).or(context),
            weight_bytes,
            other_bytes: plan.sizes(plan.bounds).sum::<u64>() - weight_bytes,
            dispatches: plan.programs[0].dispatches.iter().map(|dispatch| dispatch.name.clone()).collect(),
            prompt_kernels: longest.flat_map(|program| &program.dispatches).map(|it| it.name.clone()).collect(),
            outline: outline(&optimized.graph),
            passes: optimized.outcomes,
        })
    }
}
