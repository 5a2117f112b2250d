//! Drives an exported ONNX encoder by the names of its inputs and outputs.

use std::rc::Rc;

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::onnx::{OnnxHeader, ValueInfo};
use lanecast_io::source::Location;
use lanecast_ir::{DType, Expr, Graph, Math, Value};
use lanecast_nn::Keys;
use lanecast_onnx::{Imported, Importer, OnnxFile, dtype};
use serde_json::Value as Json;

use super::{Readout, TextBatch, bert};
use crate::Role;

/// What sentence-transformers calls the result of all its modules.
const POOLED: &str = "sentence_embedding";

/// These count positions from the one after the padding token's id.
const SHIFTED: [&str; 4] = ["roberta", "xlm-roberta", "camembert", "mpnet"];

pub struct Export {
    /// The most tokens in a row.
    pub context: usize,
    model: OnnxFile,
    output: usize,
}

/// Whether an ONNX graph ends in what can be pooled.
pub fn is_export(header: &OnnxHeader) -> bool {
    output(header).is_some()
}

/// The index of the output to embed with, if the graph is a text encoder.
fn output(header: &OnnxHeader) -> Option<usize> {
    named(&header.graph.inputs, "input_ids")?;
    [POOLED, "last_hidden_state", "token_embeddings"].iter().find_map(|name| named(&header.graph.outputs, name))
}

fn named(ports: &[ValueInfo], name: &str) -> Option<usize> {
    ports.iter().position(|port| port.name == name)
}

pub fn is_pooled(header: &OnnxHeader) -> bool {
    header.graph.outputs.iter().any(|port| port.name == POOLED)
}

impl Export {
    pub async fn open(header: &Rc<OnnxHeader>, config: &Json, readout: &Readout, location: &Location) -> Result<Self> {
        ensure!(config.is_object() || config.is_null(), InvalidModel, "config.json is not an object");
        let keys = Keys::json("config.json", config);
        let is_shifted = keys.get::<String>("model_type")?.is_some_and(|name| SHIFTED.contains(&name.as_str()));
        let context = bert::context(&keys, is_shifted.then(|| bert::padding_id(&keys)).transpose()?)?;
        let is_masked = header.graph.inputs.iter().any(|port| port.name == "attention_mask");
        let classifies = matches!(readout, Readout::Logits(_));
        // It would find a row's end by its own padding token.
        ensure!(
            !classifies || !crate::decoder::is_known(config),
            UnsupportedArchitecture,
            "an ONNX decoder with a classifier's head is not supported; load its safetensors or GGUF"
        );
        let output = if classifies { named(&header.graph.outputs, "logits") } else { output(header) };
        let output = output.filter(|_| is_masked).ok_or_else(|| {
            error!(UnsupportedArchitecture, "the ONNX encoder has no attention_mask, so it cannot take padded rows")
        })?;
        Ok(Self { context, model: OnnxFile::open(header, location).await?, output })
    }

    pub(super) async fn import(&self, mut graph: Graph, batch: TextBatch) -> Result<Imported> {
        let ports = &self.model.header.graph;
        let inputs = ports.inputs.iter().map(|port| {
            (!ports.initializers.contains_key(&port.name)).then(|| input(&mut graph, port, batch)).transpose()
        });
        let inputs = inputs.collect::<Result<_>>()?;
        Importer::new(&self.model, graph, None, 0).import(inputs, &[self.output]).await
    }
}

fn input(graph: &mut Graph, port: &ValueInfo, batch: TextBatch) -> Result<Value> {
    let tokens = batch.tokens.id();
    let element = match port.name.as_str() {
        "input_ids" => return graph.cast(tokens, dtype(port.element)?),
        "attention_mask" => Expr::index(1).less(batch.length()).select(1, 0),
        "position_ids" => Expr::index(1),
        "token_type_ids" => batch.token_type(),
        name => bail!(
            UnsupportedArchitecture,
            "the ONNX graph has an input {name:?}; an encoder may take input_ids, attention_mask, position_ids and \
             token_type_ids; {}",
            Role::Graph.remedy()
        ),
    };
    let value = graph.tabulate(DType::I32, &graph.sizes(tokens), element)?;
    graph.cast(value, dtype(port.element)?)
}
