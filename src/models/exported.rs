//! Drives an exported text decoder by its inputs and outputs: `input_ids` or their embeddings, their positions, a mask
//! of ones, and each `past` input with the `present` output that feeds it.

use std::collections::{BTreeSet, HashMap};

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::onnx::ValueInfo;
use lanecast_io::format::{self};
use lanecast_io::source::Location;
use lanecast_ir::{DType, Dim, Graph, Node, Op, Storage, Symbol, Type, Value, dims};
use lanecast_onnx::{Imported, Importer, OnnxFile, Operand, dtype, step_positions};

use crate::{Decoder, tokens_input};

/// Where a graph has no position table to tell its context.
const DEFAULT_CONTEXT: usize = 2048;

/// The graph that makes a decoder's `inputs_embeds`, if it takes them. It is the `embed_tokens` whose name ends like
/// that at `path`, which tells the quantization, or else the plain one.
pub async fn embedding_beside(model: &OnnxFile, path: &str, location: &Location) -> Result<Option<OnnxFile>> {
    if !model.header.graph.inputs.iter().any(|port| port.name == "inputs_embeds") {
        return Ok(None);
    }
    let name = path.rsplit('/').next().unwrap_or(path);
    let ending = name.split_once("model").map(|(_, rest)| rest.trim_start_matches("_merged"));
    for ending in ending.into_iter().chain([".onnx"]) {
        let path = format!("{}embed_tokens{ending}", &path[..path.len() - name.len()]);
        if let Some(file) = location.open(&path).await? {
            let header = format::onnx::read(file, &path).await?;
            return OnnxFile::open(&header.into(), location).await.map(Some).map_err(|error| error.within(path));
        }
    }
    bail!(NotFound, "{path} takes inputs_embeds, but there is no embed_tokens.onnx beside it")
}

pub async fn decoder(model: &OnnxFile, embedding: Option<OnnxFile>, cache: Storage) -> Result<Decoder> {
    let ports = &model.header.graph;
    let (mut graph, embedded) = match &embedding {
        Some(embedding) => embed(embedding).await?,
        None => Default::default(),
    };
    let output = |name: &str| ports.outputs.iter().position(|port| port.name == name);
    let lacks = |name: &str| error!(UnsupportedArchitecture, "the ONNX graph is not a text decoder: it has no {name}");
    let takes_tokens = |port: &&ValueInfo| port.name == "input_ids" || embedded.contains_key(port.name.as_str());
    ports.inputs.iter().find(takes_tokens).ok_or_else(|| lacks("input_ids"))?;
    let mut outputs = vec![output("logits").ok_or_else(|| lacks("logits"))?];
    let is_fed = |port: &ValueInfo| !ports.initializers.contains_key(&port.name);
    let present = |port: &ValueInfo| {
        let rest = ["past_key_values", "past"].iter().find_map(|past| port.name.strip_prefix(past))?;
        output(&format!("present{rest}"))
    };
    ensure!(
        ports.inputs.iter().any(|port| is_fed(port) && present(port).is_some()),
        UnsupportedArchitecture,
        "the ONNX graph has no past_key_values inputs with their present outputs; a decoder must be exported with its cache"
    );
    let mut inputs = Vec::new();
    for port in &ports.inputs {
        inputs.push(match present(port) {
            _ if !is_fed(port) => None,
            Some(present) => {
                outputs.push(present);
                Some(state(&mut graph, port, outputs.len() - 2, cache)?)
            }
            None => Some(Operand::Value(match embedded.get(port.name.as_str()) {
                Some(&value) => graph.cast(value, dtype(port.element)?)?,
                None => step_input(&mut graph, port)?,
            })),
        });
    }

    let positions = step_positions(&mut graph)?;
    let Imported { mut graph, checks, flags } =
        Importer::new(model, graph, None, 0).import_operands(inputs, &outputs).await?;
    // The engine checks tokens and positions on the host, and nothing on the device.
    let tables = checks.iter().filter(|check| graph.source(check.indices) == positions);
    graph.positions = tables.filter_map(|check| check.end.fixed()).chain(graph.positions).min();
    graph.updates = graph.outputs.split_off(1);
    let switches = take_switches(&mut graph, flags)?;
    let tokens = tokens_input(&mut graph)?;
    let logits = graph.outputs.remove(0);
    let context = graph.positions.unwrap_or(DEFAULT_CONTEXT);
    Ok(Decoder {
        longest_image: 0,
        context,
        graph,
        tokens,
        logits,
        hidden: None,
        switches,
        head: None,
        layer_starts: Vec::new(),
    })
}

/// A graph of the embeddings of a step's tokens, and its outputs by name.
async fn embed(model: &OnnxFile) -> Result<(Graph, HashMap<&str, Value>)> {
    let ports = &model.header.graph;
    let mut graph = Graph::default();
    let given = |port: &ValueInfo| !ports.initializers.contains_key(&port.name);
    let inputs = ports.inputs.iter().map(|port| given(port).then(|| step_input(&mut graph, port)).transpose());
    let inputs = inputs.collect::<Result<_>>()?;
    let all = Vec::from_iter(0..ports.outputs.len());
    let mut graph = Importer::new(model, graph, None, 0).import(inputs, &all).await?.graph;
    let outputs = ports.outputs.iter().map(|port| port.name.as_str()).zip(std::mem::take(&mut graph.outputs));
    Ok((graph, outputs.collect()))
}

/// A cache grows along its one open axis after the batch. Any other state has none.
fn state(graph: &mut Graph, port: &ValueInfo, index: usize, storage: Storage) -> Result<Operand> {
    let sizes: Vec<_> =
        port.shape.iter().flatten().skip(1).map(|axis| Some(Dim::int(axis.size()?.cast_signed()))).collect();
    let is_cache = ["key", "value"].iter().any(|kind| port.name.ends_with(kind));
    let dtype = dtype(port.element)?;
    Ok(match (&sizes[..], sizes.iter().cloned().collect::<Option<Vec<_>>>()) {
        (_, Some(shape)) if !is_cache && !shape.is_empty() => {
            graph.add(Op::Recurrent { index, ty: Type { dtype, shape: [dims![1], shape].concat() } }, &[])?.into()
        }
        ([Some(heads), _, Some(width)], _) => {
            graph.cache(Type { dtype, shape: dims![1, heads, 0, width] }, index, storage)?.into()
        }
        _ => Operand::Past { index, shape: port.shape.clone(), storage },
    })
}

/// Makes inputs of the flags that follow from lengths alone, and returns the graph that computes them.
fn take_switches(graph: &mut Graph, flags: Vec<Value>) -> Result<Graph> {
    let mut switches = graph.clone();
    let mut inputs = HashMap::new();
    let mut wanted = Vec::new();
    switches.updates.clear();
    for flag in BTreeSet::from_iter(flags) {
        switches.outputs = vec![flag];
        let varies = |node: &Node| matches!(*node.op, Op::Input { .. } | Op::State { .. } | Op::Recurrent { .. });
        if !switches.rebuild(&HashMap::new())?.nodes().iter().any(varies) {
            let ty = graph.ty(flag).clone();
            inputs
                .insert(flag, graph.input_stored_as(lanecast_ir::names::switch(wanted.len()), ty.dtype.widened(), ty)?);
            wanted.push(flag);
        }
    }
    switches.outputs = wanted;
    *graph = graph.rebuild(&inputs)?;
    switches.rebuild(&HashMap::new())
}

fn step_input(graph: &mut Graph, port: &ValueInfo) -> Result<Value> {
    let value = match port.name.as_str() {
        "input_ids" => tokens_input(graph)?,
        // Text has the same position on each of an image's axes.
        "position_ids" if port.shape.as_ref().is_some_and(|axes| axes.len() == 3) => {
            let axes = port.shape.iter().flatten().next().and_then(|axis| axis.size()).unwrap_or(3);
            let positions = step_positions(graph)?;
            graph.expand(positions, &dims![Dim::int(axes.cast_signed()), 1, Symbol::New])?
        }
        "position_ids" => step_positions(graph)?,
        "num_logits_to_keep" => graph.numbers(DType::I32, &vec![1; port.shape.iter().flatten().count()], [Dim::ONE])?,
        "attention_mask" => {
            let one = graph.numbers(DType::I32, &[], [Dim::ONE])?;
            let one = graph.cast(one, dtype(port.element)?)?;
            graph.expand(one, &dims![1, Dim::total()])?
        }
        // A merged export has a branch for a first step, but the other serves an empty cache too.
        "use_cache_branch" => graph.numbers(DType::Bool, &[1], [Dim::ONE])?,
        name => bail!(
            UnsupportedArchitecture,
            "the ONNX graph has an input {name:?}; a decoder may take input_ids, the outputs of embed_tokens, \
             position_ids, attention_mask, use_cache_branch, num_logits_to_keep and a past for each present output"
        ),
    };
    graph.cast(value, dtype(port.element)?)
}
