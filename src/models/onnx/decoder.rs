//! Drives an exported text decoder by its inputs and outputs: `input_ids`, their positions, a mask
//! of ones, and each `past` input with the `present` output that feeds it.

use super::call::{Operand, dtype};
use super::{Imported, Importer, Model};
use crate::error::{Result, bail, ensure, error};
use crate::format::onnx::Port;
use crate::graph::{DType, Dim, Expr, Graph, Storage, Symbol, Value, dims};
use crate::models::{Decoder, tokens_input};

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
                Some(Operand::Past { index: outputs.len() - 2, shape: port.shape.clone(), storage: cache })
            }
            None => Some(Operand::Value(step_input(&mut graph, port)?)),
        });
    }
    ensure!(
        outputs.len() > 1,
        UnsupportedArchitecture,
        "the ONNX graph has no past_key_values inputs; export it with its cache"
    );

    let (tokens, positions) = (tokens_input(&mut graph)?, step_positions(&mut graph)?);
    let Imported { mut graph, checks } = Importer::new(model, graph, None, 0).import_operands(inputs, &outputs).await?;
    // The engine checks tokens and positions on the host, and nothing on the device.
    let tables = checks.iter().filter(|check| graph.source(check.indices) == positions);
    graph.positions = tables.filter_map(|check| check.end.fixed()).chain(graph.positions).min();
    graph.updates = graph.outputs.split_off(1);
    let logits = graph.outputs.remove(0);
    Ok(Decoder { context: graph.positions.unwrap_or(DEFAULT_CONTEXT), graph, tokens, logits })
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
        name => bail!(
            UnsupportedArchitecture,
            "the ONNX graph has an input {name:?}; a decoder may take input_ids, position_ids, attention_mask \
             and a past for each present output"
        ),
    };
    graph.cast(value, dtype(port.element)?)
}

/// `[1, new]`
pub(super) fn step_positions(graph: &mut Graph) -> Result<Value> {
    graph.tabulate(DType::I32, &dims![1, Symbol::New], Expr::index(1) + Dim::from(Symbol::Past))
}
