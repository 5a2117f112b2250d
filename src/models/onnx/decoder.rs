//! Drives an exported text decoder by its inputs and outputs: `input_ids`, their positions, a mask
//! of ones, and each `past` input with the `present` output that feeds it.

use std::collections::{BTreeSet, HashMap};

use super::call::{Operand, dtype};
use super::{Imported, Importer, Model};
use crate::error::{Result, bail, ensure, error};
use crate::format::onnx::Port;
use crate::graph::{DType, Dim, Expr, Graph, Node, Op, Storage, Symbol, Type, Value, dims};
use crate::models::{Decoder, FIRST_SWITCH_INPUT, tokens_input};

/// Where a graph has no position table to tell its context.
const DEFAULT_CONTEXT: usize = 2048;

pub async fn decoder(model: &Model, cache: Storage) -> Result<Decoder> {
    let (ports, mut graph) = (&model.header.graph, Graph::default());
    let output = |name: &str| ports.outputs.iter().position(|port| port.name == name);
    let lacks = |name: &str| error!(UnsupportedArchitecture, "the ONNX graph is not a text decoder: it has no {name}");
    ports.inputs.iter().find(|port| port.name == "input_ids").ok_or_else(|| lacks("input_ids"))?;
    let mut outputs = vec![output("logits").ok_or_else(|| lacks("logits"))?];
    let mut inputs = Vec::new();
    for port in &ports.inputs {
        let past = ["past_key_values", "past"].iter().find_map(|past| port.name.strip_prefix(past));
        inputs.push(match past.and_then(|rest| output(&format!("present{rest}"))) {
            _ if ports.initializers.contains_key(&port.name) => None,
            Some(present) => {
                outputs.push(present);
                Some(state(&mut graph, port, outputs.len() - 2, cache)?)
            }
            None => Some(Operand::Value(step_input(&mut graph, port)?)),
        });
    }
    ensure!(
        outputs.len() > 1,
        UnsupportedArchitecture,
        "the ONNX graph has no past_key_values inputs; export it with its cache"
    );

    let positions = step_positions(&mut graph)?;
    let Imported { mut graph, checks, flags } =
        Importer::new(model, graph, None, 0).import_operands(inputs, &outputs).await?;
    // The engine checks tokens and positions on the host, and nothing on the device.
    let tables = checks.iter().filter(|check| graph.source(check.indices) == positions);
    graph.positions = tables.filter_map(|check| check.end.fixed()).chain(graph.positions).min();
    graph.updates = graph.outputs.split_off(1);
    let switches = take_switches(&mut graph, flags)?;
    let (tokens, logits) = (tokens_input(&mut graph)?, graph.outputs.remove(0));
    Ok(Decoder { context: graph.positions.unwrap_or(DEFAULT_CONTEXT), graph, tokens, logits, hidden: None, switches })
}

/// A cache grows along its one open axis after the batch. Any other state has none.
fn state(graph: &mut Graph, port: &Port, index: usize, storage: Storage) -> Result<Operand> {
    let sizes: Vec<_> =
        port.shape.iter().flatten().skip(1).map(|axis| Some(Dim::int(axis.size()?.cast_signed()))).collect();
    let (is_cache, dtype) = (["key", "value"].iter().any(|kind| port.name.ends_with(kind)), dtype(port.element)?);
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
    let (mut switches, mut inputs) = (graph.clone(), HashMap::new());
    let mut wanted = Vec::new();
    switches.updates.clear();
    for flag in BTreeSet::from_iter(flags) {
        switches.outputs = vec![flag];
        let varies = |node: &Node| matches!(*node.op, Op::Input { .. } | Op::State { .. } | Op::Recurrent { .. });
        if !switches.rebuild(&HashMap::new())?.nodes().iter().any(varies) {
            let (index, ty) = (FIRST_SWITCH_INPUT + wanted.len(), graph.ty(flag).clone());
            inputs.insert(flag, graph.add(Op::Input { index, stored: ty.dtype.widened(), ty }, &[])?);
            wanted.push(flag);
        }
    }
    switches.outputs = wanted;
    *graph = graph.rebuild(&inputs)?;
    switches.rebuild(&HashMap::new())
}

fn step_input(graph: &mut Graph, port: &Port) -> Result<Value> {
    let value = match port.name.as_str() {
        "input_ids" => tokens_input(graph)?,
        "position_ids" => step_positions(graph)?,
        "attention_mask" => {
            let one = graph.numbers(DType::I32, &[], [Dim::ONE])?;
            let one = graph.cast(one, dtype(port.element)?)?;
            graph.expand(one, &dims![1, Dim::total()])?
        }
        // A merged export has a branch for a first step, but the other serves an empty cache too.
        "use_cache_branch" => graph.numbers(DType::Bool, &[1], [Dim::ONE])?,
        name => bail!(
            UnsupportedArchitecture,
            "the ONNX graph has an input {name:?}; a decoder may take input_ids, position_ids, attention_mask, \
             use_cache_branch and a past for each present output"
        ),
    };
    graph.cast(value, dtype(port.element)?)
}

/// `[1, new]`
pub(super) fn step_positions(graph: &mut Graph) -> Result<Value> {
    graph.tabulate(DType::I32, &dims![1, Symbol::New], Expr::index(1) + Dim::from(Symbol::Past))
}
