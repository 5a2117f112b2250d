//! The Llama architecture, once for GGUF and safetensors. It is spelled in plain ops: the passes fuse them.

mod config;
mod experts;

pub use config::Config;
use config::Naming;

use super::{Decoder, Options, tokens_input};
use crate::error::{Result, ensure, error};
use crate::format::Tensors;
use crate::graph::{Attention, DType, Extras, Graph, Math, Op, Rope, Storage, TOKEN_AXIS, Value, dims};
use crate::weight::Weight;

/// A position table is one buffer, and must fit the smallest binding that WebGPU allows.
const MAX_TABLE_ELEMENTS: usize = (128 << 20) / 4;

/// A tensor's name in GGUF and in safetensors. `#` stands for the layer.
type Name = [&'static str; 2];

const EMBEDDING: Name = ["token_embd", "model.embed_tokens"];
const ATTENTION_NORM: Name = ["blk.#.attn_norm", "model.layers.#.input_layernorm"];
const QUERY: Name = ["blk.#.attn_q", "model.layers.#.self_attn.q_proj"];
const KEY: Name = ["blk.#.attn_k", "model.layers.#.self_attn.k_proj"];
const VALUE: Name = ["blk.#.attn_v", "model.layers.#.self_attn.v_proj"];
const ATTENTION_OUTPUT: Name = ["blk.#.attn_output", "model.layers.#.self_attn.o_proj"];
const FEED_FORWARD_NORM: Name = ["blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"];
const GATE: Name = ["blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"];
const UP: Name = ["blk.#.ffn_up", "model.layers.#.mlp.up_proj"];
const DOWN: Name = ["blk.#.ffn_down", "model.layers.#.mlp.down_proj"];
const OUTPUT_NORM: Name = ["output_norm", "model.norm"];
const OUTPUT: Name = ["output", "lm_head"];

pub fn build(config: &Config, tensors: &Tensors, options: Options) -> Result<Decoder> {
    let mut model = Builder { graph: Graph::default(), config, tensors, cache: options.cache, layer: 0 };
    let tokens = tokens_input(&mut model.graph)?;
    let rotation = model.rotation(options.context)?;

    let table = model.vocabulary_matrix(EMBEDDING)?;
    let embedding = model.graph.matrix(table.clone(), DType::F32)?;
    let mut stream = model.graph.add(Op::Gather, &[embedding, tokens])?;
    for layer in 0..config.layers {
        model.layer = layer;
        let x = model.norm(stream, ATTENTION_NORM)?;
        let attended = model.attention(x, rotation)?;
        stream = model.graph.map(stream + attended)?;
        let x = model.norm(stream, FEED_FORWARD_NORM)?;
        let fed = match config.experts {
            Some(counts) => model.experts(x, counts)?,
            None => model.feed_forward(x, [GATE, UP, DOWN], config.feed_forward)?,
        };
        stream = model.graph.map(stream + fed)?;
    }
    let x = model.norm(stream, OUTPUT_NORM)?;
    let tied = config.tied.unwrap_or(!tensors.contains_key(&model.name(OUTPUT, "weight")));
    let output = if tied { table } else { model.vocabulary_matrix(OUTPUT)? };
    let logits = model.graph.project(x, output)?;
    Ok(Decoder {
        graph: model.graph,
        tokens,
        logits,
        hidden: Some(x),
        context: config.context,
        switches: Graph::default(),
    })
}

struct Builder<'a> {
    graph: Graph,
    config: &'a Config,
    tensors: &'a Tensors,
    cache: Storage,
    layer: usize,
}

impl Builder<'_> {
    /// The cosines and sines of this step's positions.
    fn rotation(&mut self, context: usize) -> Result<[Value; 2]> {
        let frequencies = &self.config.frequencies;
        let positions = context.min(self.config.context).min(MAX_TABLE_ELEMENTS / frequencies.len());
        let [cos, sin] = Weight::rotary_tables(frequencies, positions).map(|table| {
            let table = self.graph.matrix(table, DType::F32)?;
            self.graph.at_positions(table)
        });
        Ok([cos?, sin?])
    }

    fn attention(&mut self, x: Value, [cos, sin]: [Value; 2]) -> Result<Value> {
        let &Config { hidden, heads, kv_heads, head, .. } = self.config;
        // GGUF's converter permutes the rows of the projections, so that rotated pairs are neighbours.
        let rope = Op::Rope(Rope::by_pairs(self.config.naming == Naming::Gguf));
        let [q, k, v] = [(QUERY, heads), (KEY, kv_heads), (VALUE, kv_heads)].map(|(name, count)| {
            let projected = self.linear(x, name, [count * head, hidden])?;
            self.graph.split_heads(projected, count)
        });
        let q = self.graph.add(rope.clone(), &[q?, cos, sin])?;
        let k = self.graph.add(rope, &[k?, cos, sin])?;
        let (keys, values) = (self.remember(k)?, self.remember(v?)?);
        let before = self.config.window.map(|window| window.saturating_sub(1));
        let form = Attention { before, ..Attention::causal(1.0 / (head as f32).sqrt()) };
        let attended = self.graph.attention(form, [q, keys, values], Extras::NONE)?;
        let attended = self.graph.join_heads(attended)?;
        self.linear(attended, ATTENTION_OUTPUT, [hidden, heads * head])
    }

    /// `x` after the same value of all earlier tokens.
    fn remember(&mut self, x: Value) -> Result<Value> {
        let past = self.graph.state_for(x, self.graph.updates.len(), self.cache)?;
        let all = self.graph.add(Op::Concat { axis: TOKEN_AXIS }, &[past, x])?;
        self.graph.updates.push(all);
        Ok(all)
    }

    fn feed_forward(&mut self, x: Value, [gate, up, down]: [Name; 3], inner: usize) -> Result<Value> {
        let hidden = self.config.hidden;
        let (gate, up) = (self.linear(x, gate, [inner, hidden])?, self.linear(x, up, [inner, hidden])?);
        let activated = self.graph.map(gate.silu())?;
        let gated = self.graph.map(activated * up)?;
        self.linear(gated, down, [hidden, inner])
    }

    fn norm(&mut self, x: Value, name: Name) -> Result<Value> {
        let gain = self.vector(&self.name(name, "weight"), self.config.hidden)?;
        self.graph.norm(x, gain, self.config.epsilon)
    }

    fn linear(&mut self, x: Value, name: Name, shape: [usize; 2]) -> Result<Value> {
        let product = self.graph.project(x, self.weight(&self.name(name, "weight"), &shape)?)?;
        let bias = self.name(name, "bias");
        if !self.tensors.contains_key(&bias) {
            return Ok(product);
        }
        let bias = self.vector(&bias, shape[0])?;
        self.graph.map(product + bias)
    }

    fn vector(&mut self, name: &str, length: usize) -> Result<Value> {
        self.graph.constant(self.weight(name, &[length])?, DType::F32, dims![length])
    }

    /// Has a row for each token, however many there are.
    fn vocabulary_matrix(&self, name: Name) -> Result<Weight> {
        let name = self.name(name, "weight");
        self.weight(&name, &[self.rows(&name).unwrap_or(0), self.config.hidden])
    }

    fn rows(&self, name: &str) -> Option<usize> {
        Some(*self.tensors.get(name)?.shape.first()? as usize)
    }

    fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let tensor = self.tensors.get(name).ok_or_else(|| error!(InvalidModel, "tensor {name} is missing"))?;
        let weight = tensor.weight.clone()?;
        let fits = tensor.shape.iter().copied().eq(shape.iter().map(|&size| size as u64));
        ensure!(
            fits,
            InvalidModel,
            "tensor {name} has the shape {:?}, but the configuration needs {shape:?}",
            tensor.shape
        );
        Ok(weight)
    }

    fn name(&self, name: Name, suffix: &str) -> String {
        format!("{}.{suffix}", name[self.config.naming as usize].replace('#', &self.layer.to_string()))
    }
}
