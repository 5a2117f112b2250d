//! The blocks of a vision transformer, <https://arxiv.org/abs/2010.11929>, and the ways to merge its patches.
//!
//! Patches are `[batch, patches, width]`. The blocks of a layer take a large tile [in parts](Tile::in_parts).

use lanecast_base::{Result, ensure, error};
use lanecast_ir::{DType, Dim, dims};
use lanecast_nn::{
    Activation, Attention, Heads, Keys, Normalizer, Scope, Value, concat, gated_mlp, linear, named_mlp, tabulate,
};

use super::checkpoint::{VisionCheckpoint, numbers};
use super::rope::Rope2d;
use super::tile::Tile;
use super::windows::PatchWindows;

/// Attention, from its tensors and its normed input.
pub type Attend<'a> = &'a dyn Fn(&Scope, Value) -> Result<Value>;

/// What the configuration of every such tower has. Its widths are those of its tensors.
#[derive(Clone, Copy)]
pub struct Vit {
    /// What its list of layers is called, and how many of those run.
    list: &'static str,
    pub layers: usize,
    /// Those of the queries, and of the keys if a fused projection has fewer.
    heads: usize,
    key_heads: Option<usize>,
    pub epsilon: f32,
    /// That of its layers.
    pub norm: Normalizer,
    pub activation: Activation,
}

impl Vit {
    pub fn read(checkpoint: &VisionCheckpoint, list: &'static str, usual_activation: Activation) -> Result<Self> {
        Self::read_from(&checkpoint.vision, &checkpoint.weights, list, usual_activation)
    }

    /// As `read`, for one of several towers.
    pub fn read_from(keys: &Keys, weights: &Scope, list: &'static str, usual_activation: Activation) -> Result<Self> {
        let layers = weights.at(list).count();
        ensure!(layers > 0, InvalidModel, "the vision encoder's tensors are missing");
        let activation = match Activation::read(keys, "hidden_act")?.unwrap_or(usual_activation) {
            // These two flags are all that an mmproj says of it.
            _ if keys.or("use_silu", false)? => Activation::Silu,
            Activation::QuickGelu if keys.or("use_gelu", false)? => Activation::Gelu,
            activation => activation,
        };
        let heads = keys.count("num_attention_heads", 1 << 10)?;
        let key_heads =
            keys.has("num_key_value_heads").then(|| keys.count("num_key_value_heads", heads)).transpose()?;
        let epsilon = keys.positive("layer_norm_eps")?.unwrap_or(1e-6);
        Ok(Self { list, layers, heads, key_heads, epsilon, norm: Normalizer::Layer(epsilon), activation })
    }

    pub fn with_rms_norms(self) -> Self {
        Self { norm: Normalizer::Rms(self.epsilon), ..self }
    }

    /// Ends at `vision_feature_layer`, or else at `usual`. An mmproj has only the layers that run.
    pub fn up_to_features(self, checkpoint: &VisionCheckpoint, usual: f64, has_class: bool) -> Result<Self> {
        match self.feature_depths(checkpoint, usual, has_class)?[..] {
            [layers] => Ok(Self { layers, ..self }),
            _ => Err(checkpoint.config.unsupported("vision_feature_layer")),
        }
    }

    /// As `up_to_features`, where there may be several: how many layers each has passed.
    pub fn feature_depths(&self, checkpoint: &VisionCheckpoint, usual: f64, has_class: bool) -> Result<Vec<usize>> {
        check_feature_strategy(checkpoint, has_class)?;
        let keys = &checkpoint.config;
        match &numbers(keys, "vision_feature_layer")?[..] {
            [] if keys.is_gguf() => Ok(vec![self.layers]),
            [] => Ok(vec![self.depth(usual)]),
            all if all.len() > self.layers + 1 => Err(keys.unsupported("vision_feature_layer")),
            all => all.iter().map(|&index| self.check_depth(self.depth(index))).collect(),
        }
    }

    /// How many layers an index into transformers' hidden states has passed. The first of those is the embedding.
    pub fn depth(&self, index: f64) -> usize {
        (if index < 0.0 { index + self.layers as f64 + 1.0 } else { index }) as usize
    }

    pub fn check_depth(&self, depth: usize) -> Result<usize> {
        ensure!(depth <= self.layers, InvalidModel, "a vision setting names a layer beyond {}", self.layers);
        Ok(depth)
    }

    /// `x`, and what it is after each layer. `layer` gets a layer's tensors, its index and its input.
    pub fn hidden_states(
        &self,
        weights: &Scope,
        x: Value,
        layer: &dyn Fn(&Scope, usize, Value) -> Result<Value>,
    ) -> Result<Vec<Value>> {
        let mut states = vec![x];
        for index in 0..self.layers {
            states.push(layer(&weights.at(self.list).index(index), index, states[index])?);
        }
        Ok(states)
    }

    /// The last of the hidden states.
    pub fn run(
        &self,
        weights: &Scope,
        x: Value,
        layer: &dyn Fn(&Scope, usize, Value) -> Result<Value>,
    ) -> Result<Value> {
        Ok(self.hidden_states(weights, x, layer)?[self.layers])
    }

    /// The usual layer, under SigLIP's names. Its MLP has a gate, and its blocks have scales, if the file has those.
    pub fn layer(&self, weights: &Scope, tile: &Tile, x: Value, attend: Attend) -> Result<Value> {
        let norm = |name, x| self.norm.apply(&weights.at(name), x);
        let scaled = |name, y: Value| weights.optional(name, &[y.width()]).map(|it| it.map_or(y, |scale| y * scale));
        let x = x + scaled("lambda_1", attend(&weights.at("self_attn"), norm("layer_norm1", x)?)?)?;
        let mlp = weights.at("mlp");
        let fed = match mlp.has("gate_proj") {
            true => tile.gated_mlp(&mlp, self.activation, norm("layer_norm2", x)?)?,
            false => tile.mlp(&mlp, ["fc1", "fc2"], self.activation, norm("layer_norm2", x)?)?,
        };
        Ok(x + scaled("lambda_2", fed)?)
    }

    /// All layers, as usual ones with RoPE. `windows` gives those of a layer that has some.
    pub fn run_with_rope<'a>(
        &self,
        weights: &Scope,
        tile: &Tile,
        rope: Rope2d,
        windows: &dyn Fn(usize) -> Option<&'a PatchWindows>,
        x: Value,
    ) -> Result<Value> {
        self.run(weights, x, &|weights, index, x| {
            self.layer(weights, tile, x, &|weights, x| {
                let windows = windows(index);
                let mut attention = rope.attention(tile, self.heads(weights)?, windows)?;
                if weights.has("q_norm") {
                    attention = attention.qk_norm(self.norm);
                }
                let attend = |x| tile.attention(weights, &attention, "out_proj", x);
                windows.map_or_else(|| attend(x), |windows| windows.scatter(attend(windows.gather(x)?)?))
            })
        })
    }

    /// Those of the attention at `weights`.
    pub fn heads(&self, weights: &Scope) -> Result<Heads> {
        let outputs = |name| weights.matrix_sizes(name).map(|[outputs, _]| outputs);
        if weights.has("qkv") {
            let key_heads = self.key_heads.unwrap_or(self.heads);
            let width = Heads::dividing(outputs("qkv")?, self.heads + 2 * key_heads)?.width;
            return Heads::new(self.heads, key_heads, width);
        }
        let width = Heads::dividing(outputs("q_proj")?, self.heads)?.width;
        Heads::new(self.heads, outputs("k_proj")? / width, width)
    }
}

/// The class token is dropped, and nothing else.
pub fn check_feature_strategy(checkpoint: &VisionCheckpoint, has_class: bool) -> Result<()> {
    const KEY: &str = "vision_feature_select_strategy";
    match checkpoint.config.get::<String>(KEY)? {
        Some(strategy) if (strategy == "default") != has_class => Err(checkpoint.config.unsupported(KEY)),
        _ => Ok(()),
    }
}

impl Tile {
    /// Self-attention on `[windows, patches, width]`. `output` names its last projection.
    pub fn attention(&self, weights: &Scope, attention: &Attention, output: &str, x: Value) -> Result<Value> {
        let [q, k, v] = split_heads(attention.heads(), self.qkv(weights, attention.heads(), x)?)?;
        let q = attention.prepare_queries(weights, q)?;
        let memory = attention.prepare_memory(weights, k, v)?;
        linear(&weights.at(output), attention.attend(q, memory)?.join_heads()?)
    }

    /// The queries, keys and values of `x`, with their heads side by side.
    pub fn qkv(&self, weights: &Scope, heads: Heads, x: Value) -> Result<[Value; 3]> {
        let widths = [heads.queries, heads.keys, heads.keys].map(|count| count * heads.width);
        let project = |name, x| linear(&weights.at(name), x);
        let all = x.reshape(&dims![1, &x.size(0) * &x.size(1), x.width()])?;
        let [q, k, v] = self.in_parts(all, 3 * widths[0], &|x| match weights.has("qkv") {
            true => project("qkv", x)?.split(widths),
            false => Ok([project("q_proj", x)?, project("k_proj", x)?, project("v_proj", x)?]),
        })?;
        let in_windows = |all: Value| all.reshape(&dims![x.size(0), x.size(1), all.width()]);
        Ok([in_windows(q)?, in_windows(k)?, in_windows(v)?])
    }

    /// As [`named_mlp`], for a layer.
    pub fn mlp(&self, weights: &Scope, names: [&str; 2], activation: Activation, x: Value) -> Result<Value> {
        let [inner, _] = weights.matrix_sizes(names[0])?;
        self.in_parts(x, 2 * inner, &|x| Ok([named_mlp(weights, names, activation, x)?])).map(|[y]| y)
    }

    /// `x`, which is window by window, as `[batch, rows, width]`.
    pub fn rows(&self, x: Value) -> Result<Value> {
        x.reshape(&dims![&self.batch, count(&x.shape(), &(&self.batch * x.width()))?, x.width()])
    }

    /// A learned row, as a token of each tile.
    pub fn learned_row(&self, weights: &Scope, name: &str, width: usize) -> Result<Value> {
        tabulate(DType::F32, &dims![&self.batch, 1, width], weights.constant(name, &[width])?.expr())
    }

    /// `x` after the learned rows of these names, which an arrangement puts in their places.
    pub fn after_learned(&self, weights: &Scope, names: &[&str], x: Value) -> Result<Value> {
        let learned = names.iter().map(|name| self.learned_row(weights, name, x.width()));
        concat(&learned.chain([Ok(x)]).collect::<Result<Vec<_>>>()?, 1)
    }

    /// `x` between two learned rows.
    pub fn between_learned(&self, weights: &Scope, [first, last]: [&str; 2], x: Value) -> Result<Value> {
        concat(&[self.learned_row(weights, first, x.width())?, x, self.learned_row(weights, last, x.width())?], 1)
    }

    pub fn gated_mlp(&self, weights: &Scope, activation: Activation, x: Value) -> Result<Value> {
        let [inner, _] = weights.matrix_sizes("up_proj")?;
        self.in_parts(x, 2 * inner, &|x| Ok([gated_mlp(weights, activation, x)?])).map(|[y]| y)
    }
}

pub fn split_heads(heads: Heads, [q, k, v]: [Value; 3]) -> Result<[Value; 3]> {
    Ok([q.split_heads(heads.queries)?, k.split_heads(heads.keys)?, v.split_heads(heads.keys)?])
}

/// `x` as `[batch, rows, width]`.
pub fn rows(x: Value, width: usize) -> Result<Value> {
    x.reshape(&dims![x.size(0), count(&x.shape()[1..], &width.into())?, width])
}

/// `[batch, blocks, side * side, width]`.
pub fn blocks(x: Value, side: usize) -> Result<Value> {
    x.reshape(&dims![x.size(0), count(&[x.size(1)], &(side * side).into())?, side * side, x.width()])
}

/// The blocks of all tiles as one batch, `[windows, side * side, width]`.
pub fn windows(x: Value, side: usize) -> Result<Value> {
    x.reshape(&dims![&x.size(0) * &blocks(x, side)?.size(1), side * side, x.width()])
}

/// One row for each block, with its patches side by side. Papers call it a pixel shuffle, or unshuffle.
pub fn pixel_shuffle(x: Value, side: usize) -> Result<Value> {
    rows(x, side * side * x.width())
}

/// As `pixel_shuffle`, with the patches innermost, as a convolution's weights have them.
pub fn unfold(x: Value, side: usize) -> Result<Value> {
    rows(blocks(x, side)?.transpose(&[0, 1, 3, 2])?, side * side * x.width())
}

/// One row for each block, with the mean of its patches.
pub fn average_pool(x: Value, side: usize) -> Result<Value> {
    rows(blocks(x, side)?.mean(2)?, x.width())
}

/// How many groups of `size` elements a `shape` has.
fn count(shape: &[Dim], size: &Dim) -> Result<Dim> {
    let count = Dim::product(shape).checked_div(size);
    count.ok_or_else(|| error!(InvalidModel, "patches of {shape:?} cannot be merged in groups of {size:?}"))
}
