//! A linear layer after the pooling: a Dense module of sentence-transformers, or the head of a decoder that classifies.

use lanecast_base::{Result, bail, ensure};
use lanecast_io::format::{self, Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use lanecast_ir::{self as ir, Graph};
use lanecast_nn::{Activation, Value, Weights, linear, trace_with};

use super::modules::Module;

pub struct Dense {
    weights: Weights,
    /// That of its tensors.
    name: &'static str,
    activation: Option<Activation>,
}

impl Dense {
    /// Takes the tensors under `name` out of a model's own, if it has any.
    pub fn take(file: &mut ModelFile, name: &'static str) -> Option<Self> {
        let all = match &mut file.content {
            Content::Gguf(gguf) => &mut gguf.tensors,
            Content::Safetensors(tensors) => tensors,
            Content::Onnx(_) => return None,
        };
        let own: Tensors =
            ["weight", "bias"].iter().filter_map(|it| all.remove_entry(&format!("{name}.{it}"))).collect();
        (!own.is_empty()).then(|| Self { weights: Weights::new("head's", own, false), name, activation: None })
    }

    /// `model` is the path of the network's file.
    pub(super) async fn of(module: &Module, model: &str, location: &Location) -> Result<Self> {
        let keys = module.config(model, location).await?;
        keys.refuse("use_residual", true)?;
        for port in ["module_input_name", "module_output_name"] {
            if keys.get::<String>(port)?.is_some_and(|name| name != "sentence_embedding") {
                return Err(keys.unsupported(port));
            }
        }
        let activation = match keys.or("activation_function", String::from("Tanh"))?.rsplit('.').next() {
            Some("Identity") => None,
            Some("Tanh") => Some(Activation::Tanh),
            Some("ReLU") => Some(Activation::Relu),
            Some("GELU") => Some(Activation::Gelu),
            Some("SiLU") => Some(Activation::Silu),
            _ => return Err(keys.unsupported("activation_function")),
        };
        let own = module.file("model.safetensors")?;
        let Some(path) = location.companion_path(model, &own).await? else {
            bail!(NotFound, "{own} was not found in {}", location.name());
        };
        let Content::Safetensors(tensors) = format::read(location, path).await?.content else {
            bail!(InvalidModel, "{own} is not in the format of safetensors");
        };
        ensure!(
            tensors.contains_key("linear.bias") == keys.or("bias", true)?,
            InvalidModel,
            "{own} and its config.json differ in whether there is a bias"
        );
        Ok(Self { weights: Weights::new("Dense module's", tensors, false), name: "linear", activation })
    }

    /// Adds them to a finished graph, after its value `x`.
    pub fn extend(layers: &[Self], graph: Graph, x: ir::Value) -> Result<(Graph, ir::Value)> {
        trace_with(graph, || Self::apply(layers, x.into()).map(Value::id))
    }

    /// One after the other, along the last axis.
    pub(super) fn apply(layers: &[Self], mut x: Value) -> Result<Value> {
        for Self { weights, name, activation } in layers {
            x = linear(&weights.root().at(name), x)?;
            x = activation.map_or(Ok(x), |activation| activation.apply(x))?;
            weights.check_all_read(&|_| false)?;
        }
        Ok(x)
    }
}
