//! The cases for what a decoder is made of. The test at start-up draws on these.

use lanecast_base::Result;
use lanecast_io::encoding::Encoding;
use lanecast_io::weight::Weight;
use lanecast_ir::Symbol::New;
use lanecast_ir::{
    AttentionForm, DType, Dim, Extras, Float, Graph, Norm, NormKind, Op, Rope, Sampling, Storage, Value, dims,
};

use super::case::{Case, EACH_PATH, EXACT, ROUNDED, floats, input};
use super::weights::{Scales, random};

/// Enough for a prompt to take the largest tiles, and no whole number of them.
const ROWS: usize = 392;

/// Two of the longest blocks.
pub const COLS: usize = 512;

pub fn tolerance(is_rounded: bool) -> f32 {
    if is_rounded { ROUNDED } else { EXACT }
}

/// Keeps `x`, `[1, heads, tokens, width]`, and returns all that is kept.
pub fn cached(graph: &mut Graph, x: Value, storage: Storage) -> Result<Value> {
    let state = graph.state_for(x, graph.updates.len(), storage)?;
    let all = graph.add(Op::Append, &[state, x])?;
    graph.updates.push(all);
    Ok(all)
}

/// Gives the graph an f16 cache, and with that leave to round.
pub fn allow_rounding(graph: &mut Graph) -> Result<()> {
    let x = floats(graph, dims![1, 1, New, 2])?;
    cached(graph, x, Storage::F16).map(drop)
}

/// The cosines and sines for this step's positions, of heads that are 64 wide.
pub fn angles(graph: &mut Graph) -> Result<[Value; 2]> {
    let frequencies: Vec<f32> = (1..=32).map(|pair| 1.0 / pair as f32).collect();
    let [cos, sin] = Weight::rotary_tables(&frequencies, 1.0, 1024).map(|table| {
        let table = graph.matrix(table, DType::F32)?;
        graph.at_positions(table)
    });
    Ok([cos?, sin?])
}

fn name_of(encoding: Encoding) -> String {
    if let Encoding::NBits(layout) = encoding { format!("{layout:?}") } else { format!("{encoding:?}") }
}

/// An output for each kind of scales, so that the small ones are not lost among the large.
fn with_each_scale(encoding: Encoding, output: &mut dyn FnMut(Weight) -> Result<Value>) -> Result<Vec<Value>> {
    let usual = output(random(encoding, ROWS, COLS, Scales::Usual)?)?;
    Ok(vec![usual, output(random(encoding, ROWS, COLS, Scales::Subnormal)?)?])
}

pub fn matmul(encoding: Encoding, is_rounded: bool) -> Case {
    let build = move |graph: &mut Graph| {
        if is_rounded {
            allow_rounding(graph)?;
        }
        let x = floats(graph, dims![1, New, COLS])?;
        with_each_scale(encoding, &mut |weight| graph.project(x, weight))
    };
    let name = format!("{} matmul, {}", if is_rounded { "rounded" } else { "exact" }, name_of(encoding));
    Case::new(name, tolerance(is_rounded), EACH_PATH, Box::new(build))
}

pub fn lookup(encoding: Encoding) -> Case {
    let build = move |graph: &mut Graph| {
        let indices = input(graph, DType::I32, dims![New])?;
        with_each_scale(encoding, &mut |weight| {
            let table = graph.matrix(weight, DType::F32)?;
            graph.add(Op::Gather, &[table, indices])
        })
    };
    Case::new(format!("lookup, {}", name_of(encoding)), EXACT, &[20], Box::new(build))
}

/// With RoPE, and two heads of queries to each of keys.
pub fn attention(storage: Storage) -> Case {
    let build = move |graph: &mut Graph| {
        let [q, k, v] = [4, 2, 2].map(|heads| {
            let x = floats(graph, dims![1, New, heads * 64])?;
            graph.split_heads(x, heads)
        });
        let q = q?;
        let k = k?;
        let v = v?;
        let [cos, sin] = angles(graph)?;
        let keys = graph.state_for(k, 0, storage)?;
        let values = graph.state_for(v, 1, storage)?;
        let op = Op::RopeAppend { rope: Rope::by_pairs(false), epsilons: None };
        let q = graph.add(op, &[q, k, v, cos, sin, keys, values])?;
        graph.updates = vec![q.port(1), q.port(2)];
        let heads = graph.attention(AttentionForm::causal(0.5), [q, q.port(1), q.port(2)], Extras::NONE)?;
        Ok(vec![graph.join_heads(heads)?])
    };
    let name = match storage {
        Storage::Codes(bits) => format!("attention, Q{bits}_0 cache"),
        _ => format!("attention, {storage:?} cache"),
    };
    Case::new(name, tolerance(storage.is_coarse()), EACH_PATH, Box::new(build))
}

pub fn norm() -> Case {
    let build = |graph: &mut Graph| {
        let inputs = [floats(graph, dims![New, COLS])?, floats(graph, dims![New, COLS])?, floats(graph, dims![COLS])?];
        let normed = graph.add(Op::AddNorm(Norm { epsilon: Float(1e-5), kind: NormKind::Rms }), &inputs)?;
        Ok(vec![normed, normed.port(1)])
    };
    Case::new("residual and RMSNorm".into(), EXACT, &[3], Box::new(build))
}

pub fn sampling() -> Case {
    let build = |graph: &mut Graph| {
        let logits = floats(graph, dims![5000])?;
        let mut tokens = Vec::new();
        for (temperature, top_k, top_p) in [(0.0, 0, 1.0), (0.1, 0, 1.0), (0.1, 40, 0.5), (0.02, 0, 0.9)] {
            let settings = Sampling { temperature, top_k, top_p, min_p: 0.0, seed: top_k }.encode();
            let settings = graph.numbers(DType::F32, &[Sampling::LENGTH], settings)?;
            let token = input(graph, DType::I32, dims![1])?;
            tokens.push(graph.add(Op::Sample { position: Dim::total() }, &[logits, settings, token])?);
        }
        Ok(tokens)
    };
    Case::new("sampling".into(), EXACT, &[1], Box::new(build))
}
