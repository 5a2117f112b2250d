//! The adapters of Hugging Face's PEFT.

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::{Tensors, config, safetensors};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::{Adapter, Update};
use crate::Linears;
use crate::decoder::Naming;

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// Around a module's name, in those of its tensors.
pub const WRAPPER: &str = "base_model.model.";
pub const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// Each of these turns on a variant, and so does any key that is called `use_..` or `.._config`, as new ones are.
const VARIANTS: [&str; 6] = [
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
];

/// Those that change only how it is trained, or are supported.
const HARMLESS: [&str; 5] = ["use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config"];

/// The other ways to start an adapter change the model's own weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Deserialize)]
pub struct PeftConfig {
    lora_alpha: f32,
    alpha_pattern: Option<Map<String, Json>>,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    target_modules: Json,
    #[serde(default)]
    layers_to_transform: Json,
    #[serde(default)]
    exclude_modules: Json,
}

fn is_set(value: &Json) -> bool {
    ![Json::Null, json!(false), json!([]), json!({})].contains(value)
}

/// As PEFT matches a module, unless the pattern is a regular expression.
fn is_called(module: &str, pattern: &str) -> bool {
    match pattern.strip_prefix('^') {
        Some(whole) => module == whole,
        None => module.strip_suffix(pattern).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
    }
}

impl PeftConfig {
    pub fn read(json: &Json) -> Result<Self> {
        let kind = &json["peft_type"];
        ensure!(kind == "LORA", UnsupportedArchitecture, "its peft_type is {kind}, and only LORA is supported");
        for (key, value) in json.as_object().into_iter().flatten().filter(|(_, value)| is_set(value)) {
            let is_refused =
                match &**key {
                    "bias" => value != "none",
                    "init_lora_weights" => value.as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start)),
                    "alpha_pattern" => value.as_object().into_iter().flatten().any(|(pattern, alpha)| {
                        !alpha.is_number() || pattern.contains(|c| "\\*+?()[]{}|$".contains(c))
                    }),
                    key if HARMLESS.contains(&key) => false,
                    key => VARIANTS.contains(&key) || key.starts_with("use_") || key.ends_with("_config"),
                };
            ensure!(!is_refused, UnsupportedArchitecture, "it has {key} set to {value}, which is not supported");
        }
        config::parse(json).map_err(|cause| error!(InvalidModel, "{CONFIG_FILE}: {cause}"))
    }

    pub async fn adapter(&self, tensors: &Tensors, linears: &Linears) -> Result<Adapter> {
        let named =
            tensors.iter().map(|(name, tensor)| (name.strip_prefix(WRAPPER).unwrap_or(name).into(), tensor.clone()));
        let mut tensors: Tensors = named.collect();
        // PEFT saves the output layer's own matrix beside its update.
        if let Some(head) = linears.all.iter().find(|linear| linear.name == "lm_head") {
            let shape = [head.outputs() as u64, head.inputs() as u64];
            tensors.retain(|name, tensor| name != "lm_head.base_layer.weight" || tensor.shape != shape);
        }
        let scale = |module: &str, rank: usize| {
            let own = self.alpha_pattern.iter().flatten().find(|(pattern, _)| is_called(module, pattern));
            let alpha = own.and_then(|(_, alpha)| alpha.as_f64()).map_or(self.lora_alpha, |alpha| alpha as f32);
            alpha / if self.use_rslora { (rank as f32).sqrt() } else { rank as f32 }
        };
        let adapter = Adapter::read(linears, Naming::Transformers, (&tensors, SUFFIXES), &scale).await?;
        self.check_all_layers(&adapter, linears).map(|()| adapter)
    }

    /// A model of the same widths may have more layers than the one that the adapter was trained on.
    fn check_all_layers(&self, adapter: &Adapter, linears: &Linears) -> Result<()> {
        let is_everywhere = !is_set(&self.layers_to_transform) && !is_set(&self.exclude_modules);
        let targets = self.target_modules.as_array().filter(|_| is_everywhere).into_iter().flatten();
        for target in targets.filter_map(Json::as_str) {
            let wanted = linears.all.iter().filter(|linear| is_called(&linear.name, target));
            if let Some(lacking) =
                wanted.filter(|it| it.is_usual).find(|it| adapter.updates.iter().all(|own| own.linear.name != it.name))
            {
                bail!(InvalidArgument, "it is for another model: it has nothing for {}", lacking.name);
            }
        }
        Ok(())
    }
}

impl Adapter {
    /// Has each matrix under PEFT's name once for each of `kinds`: a suffix to that name, and values like its own.
    pub fn to_safetensors(&self, kinds: &[(&str, &[f32])], metadata: Json) -> Vec<u8> {
        let matrices = || self.updates.iter().flat_map(Update::peft_matrices);
        let named = matrices().flat_map(|it| kinds.iter().map(move |(kind, _)| (it.name.clone() + kind, it.shape)));
        let mut file = safetensors::header(named.collect(), metadata);
        for matrix in matrices() {
            for (_, all) in kinds {
                file.extend(matrix.places.iter().flat_map(|&place| all[place].to_le_bytes()));
            }
        }
        file
    }

    /// The files that PEFT would write, with their names. `base` names the model.
    pub fn to_peft(&self, base: &str) -> [(&'static str, Vec<u8>); 2] {
        let sizes = |update: &Update| [json!(update.rank), number(update.scale * update.rank as f32)];
        let usual = self.updates.first().map(sizes).unwrap_or_default();
        let [ranks, alphas] = [0, 1].map(|which| {
            let all = self.updates.iter().map(|update| (update.linear.name.clone(), sizes(update)[which].clone()));
            Map::from_iter(all.filter(|(_, own)| *own != usual[which]))
        });
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": usual[0],
            "lora_alpha": usual[1],
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
            "target_modules": Json::from_iter(self.updates.iter().map(|update| update.linear.name.clone())),
        });
        let weights = self.to_safetensors(&[("", &self.values)], json!({"format": "pt"}));
        [(WEIGHTS_FILE, weights), (CONFIG_FILE, format!("{config:#}\n").into())]
    }
}

/// Other readers want a whole alpha to be an integer.
fn number(value: f32) -> Json {
    if value.fract() == 0.0 { json!(value as i64) } else { json!(value) }
}
