//! A decoder's linear layers as an adapter sees them: what PEFT and llama.cpp call each, and how their matrices differ.

use std::ops::Range;
use std::rc::Rc;

use lanecast_base::{Result, sort};
use lanecast_io::weight::Weight;
use lanecast_ir::{Graph, Op};
use lanecast_nn::{Aliases, Heads, Keys, Rotary, Weights, gguf, spellings};

use super::checkpoint::PREFIXES;
use super::{CausalLm, DecoderFamily};

/// The architectures whose converter makes neighbours of the rotated pairs of queries and keys.
const PAIRED: [&str; 9] = [
    "llama",
    "internlm2",
    "mistral3",
    "smollm3",
    "granite",
    "granitehybrid",
    "muse-glimmer",
    "nemotron_h",
    "nemotron_h_moe",
];

/// Those that transformers loads only inside a multimodal model.
const WRAPPED: [&str; 6] = ["qwen2vl", "qwen3vl", "qwen3vlmoe", "paddleocr", "hunyuan_vl", "muse-glimmer"];

/// A new adapter has the projections of these blocks.
const BLOCKS: [&str; 6] = ["self_attn", "linear_attn", "conv", "mamba", "mlp", "shared_mlp"];

/// Whose names, and whose order of rows and columns.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Transformers,
    Gguf,
}

pub struct Linears {
    /// GGUF's name for the family.
    pub architecture: &'static str,
    /// In the order in which the model applies them.
    pub all: Vec<Rc<Linear>>,
}

/// One of transformers' modules.
pub struct Linear {
    /// What PEFT calls it, such as `model.layers.3.self_attn.q_proj`.
    pub name: String,
    /// The model's matrices that make it up, one below the other.
    pub parts: Vec<Weight>,
    /// Whether a new adapter has it.
    pub is_usual: bool,
    /// Its names after the decoder's own.
    spellings: Vec<String>,
    /// Its tensors in GGUF: the names that each may have, and its rows.
    in_gguf: Vec<(Vec<String>, Range<usize>)>,
    naming: Naming,
    /// For each of transformers' inputs and outputs, its place in GGUF.
    places: [Vec<usize>; 2],
}

impl Linear {
    pub fn inputs(&self) -> usize {
        self.parts[0].cols
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// Its outputs that an adapter's module of this name has, if it is that module.
    pub fn outputs_called(&self, name: &str, naming: Naming) -> Option<Range<usize>> {
        let has = |names: &[String], name: &str| names.iter().any(|own| own == name);
        match naming {
            Naming::Transformers => has(&self.spellings, within_decoder(name)).then(|| 0..self.outputs()),
            Naming::Gguf => self.in_gguf.iter().find(|(names, _)| has(names, name)).map(|(_, rows)| rows.clone()),
        }
    }

    /// For each input and each output of an adapter's file, its place in the model's matrix.
    pub fn places_from(&self, naming: Naming) -> [Vec<usize>; 2] {
        self.places.clone().map(|places| match (naming, self.naming) {
            (Naming::Transformers, Naming::Gguf) => places,
            (Naming::Gguf, Naming::Transformers) => sort::indices(places.len(), &|a, b| places[a].cmp(&places[b])),
            _ => (0..places.len()).collect(),
        })
    }
}

fn within_decoder(name: &str) -> &str {
    let rests = PREFIXES.iter().filter_map(|prefix| name.strip_prefix(prefix)?.strip_prefix('.'));
    rests.min_by_key(|rest| rest.len()).unwrap_or(name)
}

fn module_of(tensor: &str) -> &str {
    within_decoder(tensor.strip_suffix(".weight").unwrap_or(tensor))
}

/// A tensor that a matmul reads.
struct Matrix<'a> {
    /// As Llama's would be called, and as the file does.
    path: &'a str,
    name: &'a str,
    weight: Weight,
}

impl Linears {
    pub(super) fn of(family: &DecoderFamily, model: &CausalLm, weights: &Weights, graph: &Graph) -> Result<Self> {
        let keys = &model.keys;
        let naming = if keys.is_gguf() { Naming::Gguf } else { Naming::Transformers };
        // GGUF has Granite 4's gates and ups apart, and calls one that has no Mamba layer plain Granite.
        let is_granite4 =
            family.architecture == "granitehybrid" || keys.has("ssm.conv_kernel") && family.architecture == "granite";
        let aliases = if is_granite4 { GRANITE4 } else { family.tensors };
        let gguf_names = |path: &str| spellings(path, &[gguf::TENSORS, family.gguf_tensors], &|_| true);
        let prefix = prefix(family, model, weights);

        let mut all = Vec::new();
        let mut matrices = matrices(weights, graph).into_iter();
        while let Some(Matrix { path, name, weight }) = matrices.next() {
            let mut path = String::from(if path == "embed_tokens" { "lm_head" } else { path });
            let mut parts = vec![weight];
            let mut in_gguf = vec![(gguf_names(&path), 0..parts[0].rows)];
            if is_granite4
                && let Some((block, last)) = path.clone().rsplit_once('.')
                && block.ends_with("mlp")
            {
                let layer = block.rsplit_once('.').unwrap_or_default().0;
                let names =
                    |last| ["mlp", "shared_mlp"].map(|block| gguf_names(&format!("{layer}.{block}.{last}"))).concat();
                if last == "down_proj" {
                    path = format!("{layer}.shared_mlp.down_proj");
                    in_gguf[0].0 = names(last);
                } else if last.starts_with("gate_") {
                    path = format!("{layer}.shared_mlp.gate_up_proj");
                    parts.extend((last == "gate_proj").then(|| matrices.next()).flatten().map(|up| up.weight));
                    let half = parts.iter().map(|part| part.rows).sum::<usize>() / 2;
                    in_gguf = vec![(names("gate_proj"), 0..half), (names("up_proj"), half..2 * half)];
                }
            }
            let mut names = spellings(&path, &[aliases], &|_| true);
            match naming {
                Naming::Transformers if path != "lm_head" => names.insert(0, name.into()),
                Naming::Gguf if parts.len() == 1 && path != "lm_head" => in_gguf[0].0.push(name.into()),
                _ => {}
            }
            // transformers renames its tensors as it reads them.
            if family.architecture == "deepseek4" {
                names.insert(0, path.replace("shared_mlp", "mlp.shared_experts"));
            }
            let steps: Vec<_> = path.split('.').collect();
            let is_usual = match steps[..] {
                // PEFT refuses it, since Mamba's fused kernel would pass the adapter by.
                ["layers", _, "mamba", "out_proj"] => false,
                ["layers", _, block, last] => {
                    BLOCKS.contains(&block) && (last.contains("proj") || last.starts_with("fc"))
                }
                _ => false,
            };
            let sizes = [parts[0].cols, parts.iter().map(|part| part.rows).sum()];
            all.push(Rc::new(Linear {
                name: if path == "lm_head" { path.clone() } else { format!("{prefix}.{}", names[0]) },
                parts,
                is_usual,
                spellings: names,
                in_gguf,
                naming,
                places: places(family.architecture, keys, &steps[steps.len().saturating_sub(2)..], sizes)?,
            }));
        }
        Ok(Self { architecture: family.architecture, all })
    }
}

const GRANITE4: Aliases =
    &[("shared_mlp.gate_up_proj", "shared_mlp.input_linear"), ("shared_mlp.down_proj", "shared_mlp.output_linear")];

/// In the order of their first matmuls.
fn matrices<'a>(weights: &'a Weights, graph: &Graph) -> Vec<Matrix<'a>> {
    let matmuls = graph.nodes().iter().filter(|node| matches!(*node.op, Op::MatMul(_)));
    let multiplied: Vec<_> = matmuls.filter_map(|node| graph.weight(node.inputs[1])).collect();
    let found = weights.all_read().filter_map(|(path, name, tensor)| {
        let stored = tensor.weight.clone().ok().filter(|_| tensor.shape.len() == 2)?;
        [Some(stored.clone()), stored.transpose()].into_iter().flatten().find_map(|weight| {
            let first = multiplied.iter().position(|own| !own.runs_of(&weight).is_empty())?;
            Some((first, Matrix { path: module_of(path), name: module_of(name), weight }))
        })
    });
    let mut found: Vec<_> = found.collect();
    sort::by_key(&mut found, |(first, _)| *first);
    found.into_iter().map(|(_, matrix)| matrix).collect()
}

/// What leads to the decoder in the model that transformers' `AutoModelForCausalLM` makes, or else its multimodal one.
fn prefix(family: &DecoderFamily, model: &CausalLm, weights: &Weights) -> &'static str {
    let is_wrapped = match family.architecture {
        "gpt2" => return "transformer",
        "llama4" | "qwen35" | "qwen35moe" => false,
        own if WRAPPED.contains(&own) => true,
        // GGUF does not tell, so it is taken to be as published.
        own if model.keys.is_gguf() => {
            ["gemma3n", "gemma4", "mistral3"].contains(&own) || own == "gemma3" && model.width > 2048
        }
        _ => weights.all_read().any(|(_, name, _)| name.contains("language_model.")),
    };
    if is_wrapped { "model.language_model" } else { "model" }
}

/// What llama.cpp's converter does to a module's inputs and outputs.
fn places(architecture: &str, keys: &Keys, module: &[&str], sizes: [usize; 2]) -> Result<[Vec<usize>; 2]> {
    let [mut inputs, mut outputs] = sizes.map(|size| Vec::from_iter(0..size));
    match module {
        ["self_attn", "q_proj" | "k_proj"] if PAIRED.contains(&architecture) => {
            let width = Heads::read(keys)?.width;
            outputs.chunks_mut(width).for_each(|head| swap_axes(head, [2, width / 2]));
        }
        ["self_attn", "q_proj" | "k_proj"] if architecture == "glm4" => {
            let width = Heads::read(keys)?.width;
            let rotary = Rotary::read_partial(keys, width)?;
            let pairs = if rotary.sections.is_some() { rotary.pairs() } else { 0 };
            outputs.chunks_mut(width).for_each(|head| swap_axes(&mut head[..2 * pairs], [pairs, 2]));
        }
        // Its heads of values take those of keys in turn.
        ["linear_attn", last] => {
            let shared: usize = keys.need("linear_num_key_heads")?;
            let heads = [shared, keys.need::<usize>("linear_num_value_heads")? / shared];
            let first_value = 2 * shared * keys.need::<usize>("linear_key_head_dim")?;
            match *last {
                "in_proj_qkv" => swap_axes(&mut outputs[first_value..], heads),
                "out_proj" => swap_axes(&mut inputs, heads),
                _ => swap_axes(&mut outputs, heads),
            }
        }
        _ => {}
    }
    Ok([inputs, outputs])
}

/// Of consecutive places that stand for `[outer, inner, ..]`, makes those in `[inner, outer, ..]`.
fn swap_axes(places: &mut [usize], [outer, inner]: [usize; 2]) {
    let Some(&first) = places.first() else { return };
    let run = (places.len() / (outer * inner).max(1)).max(1);
    for (index, place) in places.iter_mut().enumerate() {
        *place = first + (index / run % inner * outer + index / run / inner) * run + index % run;
    }
}
