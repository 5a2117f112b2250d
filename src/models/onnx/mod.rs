//! Lowers an ONNX graph to the IR. A new op is one function and one row of `OPS`.
//!
//! A decoder is driven by its inputs and outputs: `input_ids`, a mask of ones, and each `past`
//! input with the `present` output that feeds it.

mod attention;
mod call;
mod math;
mod shape;
mod weights;

use std::collections::{BTreeMap, HashMap};

use ndarray::arr0;

use super::{Decoder, tokens_input};
use crate::error::{Result, bail, ensure, error};
use crate::format::onnx::{Model, Node, Port};
use crate::graph::{DType, Dim, Graph, Op, Storage, Value, View, dims};
use call::{Call, Operand};

/// Where a graph has no position table to tell its context.
const DEFAULT_CONTEXT: usize = 2048;

const MICROSOFT: &str = "com.microsoft";

type Lower = fn(&mut Call) -> Result<Vec<Option<Operand>>>;

const OPS: [(&str, &str, Lower); 23] = [
    ("", "Add", math::add),
    ("", "Cast", math::cast),
    ("", "Concat", shape::concat),
    ("", "Constant", shape::constant),
    ("", "Gather", shape::gather),
    ("", "Identity", shape::identity),
    ("", "MatMul", weights::matmul),
    ("", "Mul", math::mul),
    ("", "ReduceSum", math::reduce_sum),
    ("", "Reshape", shape::reshape),
    ("", "Shape", shape::shape),
    ("", "Sigmoid", math::sigmoid),
    ("", "SimplifiedLayerNormalization", math::norm),
    ("", "Slice", shape::slice),
    ("", "Squeeze", shape::squeeze),
    ("", "Sub", math::sub),
    ("", "Transpose", shape::transpose),
    ("", "Unsqueeze", shape::unsqueeze),
    (MICROSOFT, "GatherBlockQuantized", weights::gather_block_quantized),
    (MICROSOFT, "GroupQueryAttention", attention::group_query_attention),
    (MICROSOFT, "MatMulNBits", weights::matmul_nbits),
    (MICROSOFT, "SimplifiedLayerNormalization", math::norm),
    (MICROSOFT, "SkipSimplifiedLayerNormalization", math::skip_norm),
];

fn lowering(node: &Node) -> Option<Lower> {
    let domain = if node.domain == "ai.onnx" { "" } else { &node.domain };
    OPS.iter().find(|(own_domain, op, _)| *own_domain == domain && *op == node.op).map(|(.., lower)| *lower)
}

pub fn decoder(model: &Model, cache: Storage) -> Result<Decoder> {
    refuse_unsupported(&model.nodes)?;
    let mut importer = Importer { graph: Graph::default(), operands: HashMap::new(), cache };
    importer
        .operands
        .extend(model.initializers.iter().map(|(name, tensor)| (name.clone(), Operand::Stored(tensor.clone()))));
    let mut presents = Vec::new();
    for input in &model.inputs {
        let operand = importer.input(input, model, &mut presents)?;
        importer.operands.insert(input.name.clone(), operand);
    }
    for node in &model.nodes {
        importer.node(node).map_err(|error| error.within(format_args!("node {:?} ({})", node.name, node.op)))?;
    }
    let [tokens, logits] = ["input_ids", "logits"].map(|name| importer.port(name));
    let (tokens, logits) = (tokens?, logits?);
    importer.graph.updates = presents.iter().map(|name| importer.port(name)).collect::<Result<_>>()?;
    ensure!(
        !presents.is_empty(),
        UnsupportedArchitecture,
        "the ONNX graph has no past_key_values inputs; export it with its cache"
    );
    Ok(Decoder { context: importer.graph.positions.unwrap_or(DEFAULT_CONTEXT), graph: importer.graph, tokens, logits })
}

/// Names all the unknown ops at once, each with the first node that uses it.
fn refuse_unsupported(nodes: &[Node]) -> Result<()> {
    let mut unknown = BTreeMap::new();
    for node in nodes.iter().filter(|node| lowering(node).is_none()) {
        let dot = if node.domain.is_empty() { "" } else { "." };
        unknown.entry(format!("{}{dot}{}", node.domain, node.op)).or_insert(&node.name);
    }
    let list: Vec<_> = unknown.iter().map(|(op, node)| format!("{op} (node {node:?})")).collect();
    ensure!(list.is_empty(), UnsupportedOp, "these ONNX ops are not supported: {}", list.join(", "));
    Ok(())
}

struct Importer {
    graph: Graph,
    operands: HashMap<String, Operand>,
    cache: Storage,
}

impl Importer {
    fn input(&mut self, port: &Port, model: &Model, presents: &mut Vec<String>) -> Result<Operand> {
        let name = &port.name;
        let present =
            ["past_key_values", "past"].iter().find_map(|past| Some(format!("present{}", name.strip_prefix(past)?)));
        let value = match (name.as_str(), present) {
            ("input_ids", _) => tokens_input(&mut self.graph, call::dtype(port.element)?)?,
            ("attention_mask", _) => {
                let one =
                    self.graph.add(Op::Literal { values: arr0(Dim::int(1)).into_dyn(), dtype: DType::I64 }, &[])?;
                self.graph.view(one, View::Expand(dims![1, Dim::total()]))?
            }
            (_, Some(present)) if model.outputs.iter().any(|output| output.name == present) => {
                presents.push(present);
                return Ok(Operand::Past { index: presents.len() - 1, shape: port.shape.clone(), storage: self.cache });
            }
            _ => bail!(
                UnsupportedArchitecture,
                "the ONNX graph has an input {name:?}; a decoder may take input_ids, attention_mask \
                 and a past for each present output"
            ),
        };
        Ok(Operand::Value(value))
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let find = |name: &String| match self.operands.get(name) {
            None if !name.is_empty() => Err(error!(InvalidModel, "its input {name:?} is not defined before it")),
            operand => Ok(operand.filter(|_| !name.is_empty()).cloned()),
        };
        let inputs = node.inputs.iter().map(find).collect::<Result<_>>()?;
        let mut call = Call::new(&mut self.graph, node, inputs);
        let mut outputs = lowering(node).map_or(Ok(Vec::new()), |lower| lower(&mut call))?.into_iter();
        call.finish()?;
        for (index, name) in node.outputs.iter().enumerate() {
            match outputs.next().flatten() {
                _ if name.is_empty() => {}
                Some(operand) => _ = self.operands.insert(name.clone(), operand),
                None => bail!(UnsupportedOp, "its output {index} ({name:?}) is not supported"),
            }
        }
        Ok(())
    }

    fn port(&self, name: &str) -> Result<Value> {
        match self.operands.get(name) {
            Some(Operand::Value(value)) => Ok(*value),
            _ => Err(error!(UnsupportedArchitecture, "the ONNX graph is not a text decoder: it has no {name}")),
        }
    }
}
