//! All that a device is checked on. Cases name ops and sizes, and the plan chooses their kernels.

use lanecast_base::Result;
use lanecast_io::encoding::Conversion::{BF16, F16, F32};
use lanecast_io::encoding::{Encoding, FORMATS, NBits, Zeros};
use lanecast_io::weight::{Span, Weight};
use lanecast_ir::Symbol::New;
use lanecast_ir::{
    AttentionForm, Cell, Conv, DType, Dim, Expr, Extras, Float, Gate, Graph, LinearAttention, MatMul, Math, Norm,
    NormKind, Op, RareOp, Reducer, Rope, Storage, Type, Value, dims,
};
use lanecast_passes::gradients::backward;
use lanecast_passes::{PassSettings, optimize};

use super::case::{Case, EACH_PATH, EXACT, INDICES, floats, input, worse};
use super::decoder::{self, COLS, allow_rounding, angles, cached, tolerance};
use super::loops;
use super::weights::{Scales, random};

type CaseOutputs = Result<Vec<Value>>;
type CaseRow = (&'static str, &'static [usize], fn(&mut Graph) -> CaseOutputs);

const ONCE: &[usize] = &[1];

const STORAGES: [Storage; 5] = [Storage::F16, Storage::F32, Storage::BF16, Storage::Codes(8), Storage::Codes(4)];

/// Each runs twice: with exact arithmetic, and with leave to round.
const EITHER_WAY: [CaseRow; 8] = [
    ("layer", EACH_PATH, |graph| layer(graph, &[])),
    ("layer with every fusion", EACH_PATH, |graph| layer(graph, &["all".into()])),
    ("matmul with a norm, a bias and a gate, of two formats", EACH_PATH, fused_matmul),
    ("matmul of odd sizes", EACH_PATH, odd_matmul),
    ("experts", EACH_PATH, experts),
    ("gradients of a layer", &[33, 150], gradients),
    ("attention over a long context", &[33, 1], long_attention),
    ("attention with a window, a mask, a cap, sinks and slopes", EACH_PATH, attention_with_extras),
];

const EXACT_ONLY: [CaseRow; 22] = [
    ("RoPE", &[5], rope),
    ("linear attention", EACH_PATH, linear_attention),
    ("sparse attention, its indexer and Sinkhorn's iteration", EACH_PATH, sparse_attention),
    ("batched matmul", EACH_PATH, |graph| batch_matmul(graph, DType::F32, 300)),
    ("batched matmul of bytes", &[70], |graph| batch_matmul(graph, DType::I8, 37)),
    ("convolution", ONCE, |graph| convolution(graph, 1, false)),
    ("transposed convolution", ONCE, |graph| convolution(graph, 1, true)),
    ("depthwise convolution", ONCE, |graph| convolution(graph, 32, false)),
    ("reductions of short rows", ONCE, |graph| reductions(graph, 5)),
    ("reductions", ONCE, |graph| reductions(graph, 3000)),
    ("reductions of long rows", ONCE, |graph| reductions(graph, 200_000)),
    ("norms, softmax and running sums", ONCE, |graph| rows(graph, 577)),
    ("norms, softmax and running sums of long rows", ONCE, |graph| rows(graph, 200_000)),
    ("LSTM", &[33], |graph| loops::recurrence(graph, Cell::Lstm, 259)),
    ("GRU", &[33], |graph| loops::recurrence(graph, Cell::Gru, 37)),
    ("loop", &[33], loops::repeat),
    ("sort", ONCE, sort),
    ("scatter", ONCE, scatter),
    ("non-maximum suppression", ONCE, suppress),
    ("8-bit integers", ONCE, |graph| integers(graph, DType::I8)),
    ("64-bit integers", ONCE, |graph| integers(graph, DType::I64)),
    ("casts and views", ONCE, casts_and_views),
];

type FloatFunction = (&'static str, fn(Value, Value) -> Expr, fn(&[f32], &[f32]) -> f32);

const FUNCTIONS: [FloatFunction; 13] = [
    ("sin", |x, _| x.sin(), worst_of_wave),
    ("cos", |x, _| x.cos(), worst_of_wave),
    ("exp", |x, _| x.exp(), worst_element),
    ("expm1", |x, _| x.expm1(), worst_element),
    ("log", |x, _| x.log(), worst_element),
    ("log1p", |x, _| x.log1p(), worst_element),
    ("sqrt", |x, _| x.abs().sqrt(), worst_element),
    ("atan", |x, _| x.atan(), worst_element),
    ("tanh", |x, _| x.tanh(), worst_element),
    ("erf", |x, _| x.erf(), worst_element),
    ("sigmoid", |x, _| x.sigmoid(), worst_element),
    ("pow", |x, y| x.pow(y), worst_element),
    ("remainder", |x, y| x % y, worst_element),
];

const ONNX_BLOCKS: [NBits; 5] = {
    let usual = NBits { bits: 4, block: 32, padded: true, signed: false, scales: F32, zeros: Zeros::Constant(8) };
    [
        usual,
        NBits { scales: F16, ..usual },
        NBits { block: 128, scales: F16, zeros: Zeros::Packed, ..usual },
        NBits { bits: 2, block: 16, signed: true, scales: BF16, zeros: Zeros::Packed, ..usual },
        NBits { bits: 8, block: 64, zeros: Zeros::Floats(F16), ..usual },
    ]
};

pub fn all() -> Vec<Case> {
    let mut cases = vec![decoder::norm(), decoder::sampling()];
    cases.extend(STORAGES.map(decoder::attention));
    for (name, steps, build) in EITHER_WAY {
        let rounded = move |graph: &mut Graph| allow_rounding(graph).and_then(|()| build(graph));
        cases.push(Case::new(format!("exact {name}"), tolerance(false), steps, Box::new(build)));
        cases.push(Case::new(format!("rounded {name}"), tolerance(true), steps, Box::new(rounded)));
    }
    cases.push(Case::new("rounded graph of f16".into(), tolerance(true), EACH_PATH, Box::new(all_in_halves)));
    cases.extend(EXACT_ONLY.map(|(name, steps, build)| Case::new(name.into(), EXACT, steps, Box::new(build))));
    for (name, function, measure) in FUNCTIONS {
        let build = Box::new(move |graph: &mut Graph| over_whole_range(graph, function));
        cases.push(Case { measure, ..Case::new(format!("function, {name}"), EXACT, ONCE, build) });
    }
    for encoding in encodings() {
        cases.extend([decoder::matmul(encoding, false), decoder::matmul(encoding, true), decoder::lookup(encoding)]);
    }
    cases
}

pub fn encodings() -> impl Iterator<Item = Encoding> {
    let floats = [Encoding::F32, Encoding::F16, Encoding::BF16];
    floats.into_iter().chain(FORMATS.map(Encoding::Blocks)).chain(ONNX_BLOCKS.map(Encoding::NBits))
}

fn weight(encoding: Encoding, rows: usize, cols: usize) -> Result<Weight> {
    random(encoding, rows, cols, Scales::Usual)
}

fn vector(graph: &mut Graph, width: usize) -> Result<Value> {
    graph.constant(weight(Encoding::F32, 1, width)?, DType::F32, dims![width])
}

/// A cache of the kind that the graph has so far.
fn keep(graph: &mut Graph, x: Value) -> Result<Value> {
    let is_rounded = graph.nodes().iter().any(|node| matches!(*node.op, Op::State { storage: Storage::F16, .. }));
    cached(graph, x, if is_rounded { Storage::F16 } else { Storage::F32 })
}

/// Of a Llama, as the passes fuse it.
fn layer(graph: &mut Graph, forced: &[String]) -> CaseOutputs {
    let project = |graph: &mut Graph, x, rows, cols| graph.project(x, weight(Encoding::Q4_0, rows, cols)?);
    let x = floats(graph, dims![1, New, 256])?;
    let norm_weight = floats(graph, dims![256])?;
    let normed = graph.norm(x, norm_weight, 1e-5)?;
    let [q, k, v] = [(256, 4), (128, 2), (128, 2)].map(|(rows, heads)| {
        let all = project(graph, normed, rows, 256)?;
        graph.split_heads(all, heads)
    });
    let [cos, sin] = angles(graph)?;
    let [q, k] = [q?, k?].map(|x| graph.add(Op::Rope(Rope::by_pairs(false)), &[x, cos, sin]));
    let qkv = [q?, keep(graph, k?)?, keep(graph, v?)?];
    let heads = graph.attention(AttentionForm::causal(0.5), qkv, Extras::NONE)?;
    let heads = graph.join_heads(heads)?;
    let attended = project(graph, heads, 256, 256)?;
    let x = graph.map(x + attended)?;
    let normed = graph.norm(x, norm_weight, 1e-5)?;
    let gate = project(graph, normed, 384, 256)?;
    let up = project(graph, normed, 384, 256)?;
    let gated = graph.map(gate.silu() * up)?;
    let fed = project(graph, gated, 256, 384)?;
    graph.outputs = vec![x, graph.map(x + fed)?, heads];
    *graph = optimize(graph, PassSettings { forced, ..PassSettings::default() })?.graph;
    Ok(graph.outputs.clone())
}

/// With each kernel of a backward pass.
fn gradients(graph: &mut Graph) -> CaseOutputs {
    let x = floats(graph, dims![1, New, 256])?;
    let [q, k, v] = [4, 2, 2].map(|heads| {
        let all = graph.project(x, weight(Encoding::Q4_0, 64 * heads, 256)?)?;
        graph.split_heads(all, heads)
    });
    let form = AttentionForm { offset: Dim::ZERO, ..AttentionForm::causal(0.1) };
    let heads = graph.attention(form, [q?, k?, v?], Extras::NONE)?;
    let heads = graph.join_heads(heads)?;
    let up = graph.project(heads, weight(Encoding::F16, 2100, 256)?)?;
    let y = graph.map(up.silu())?;
    let dy = floats(graph, dims![1, New, 2100])?;
    Ok(backward(graph, [(y, dy)].into(), &[x])?.into_iter().flatten().collect())
}

fn fused_matmul(graph: &mut Graph) -> CaseOutputs {
    let both = weight(Encoding::Q4_0, 200, COLS)?.interleave(&weight(Encoding::F16, 200, COLS)?);
    let x = floats(graph, dims![New, COLS])?;
    let inputs = [x, graph.matrix(both, DType::F32)?, vector(graph, 400)?, floats(graph, dims![COLS])?];
    let attrs = MatMul { gate: Some(Gate::TanhGelu), biased: true, norm: Some(Float(0.3)) };
    Ok(vec![graph.add(Op::MatMul(attrs), &inputs)?])
}

fn odd_matmul(graph: &mut Graph) -> CaseOutputs {
    let x = floats(graph, dims![New, 4133])?;
    Ok(vec![graph.project(x, weight(Encoding::F16, 67, 4133)?)?])
}

fn experts(graph: &mut Graph) -> CaseOutputs {
    let x = floats(graph, dims![New, 1, 256])?;
    let scores = floats(graph, dims![New, 5])?;
    let route = graph.add(Op::Route { chosen: 2, normalized: true }, &[scores])?;
    let gated = graph.experts(x, route, weight(Encoding::Q4_0, 5 * 192, 256)?, true, None)?;
    let results = graph.experts(gated, route, weight(Encoding::Q8_0, 5 * 67, 96)?, false, None)?;
    Ok(vec![route, graph.mix(results, route.port(1))?])
}

/// With no cache, f16 itself is the leave to round.
fn all_in_halves(graph: &mut Graph) -> CaseOutputs {
    let x = input(graph, DType::F16, dims![1, New, 160])?;
    let heads = graph.split_heads(x, 2)?;
    let attended = graph.attention(AttentionForm::full(0.1), [heads; 3], Extras::NONE)?;
    Ok(vec![graph.project(x, weight(Encoding::F16, 400, 160)?)?, attended])
}

fn long_attention(graph: &mut Graph) -> CaseOutputs {
    let q = floats(graph, dims![1, 2, New, 128])?;
    let qkv = [q, floats(graph, dims![1, 1, 4100, 128])?, floats(graph, dims![1, 1, 4100, 128])?];
    Ok(vec![graph.attention(AttentionForm::full(0.3), qkv, Extras::NONE)?])
}

fn attention_with_extras(graph: &mut Graph) -> CaseOutputs {
    let q = floats(graph, dims![1, 3, New, 40])?;
    let [k, v] = [40, 72].map(|width| floats(graph, dims![1, 1, New, width]).and_then(|x| keep(graph, x)));
    let bias = floats(graph, dims![1, 1, New, Dim::total()])?;
    let mask = Some(graph.map_to(DType::F32, bias.less(-0.5).select(f32::NEG_INFINITY, bias))?);
    let sinks = Some(floats(graph, dims![3])?);
    let slopes = Some(vector(graph, 3)?);
    let attrs = AttentionForm { before: Some(37), softcap: Some(Float(2.5)), ..AttentionForm::causal(0.5) };
    Ok(vec![graph.attention(attrs, [q, k?, v?], Extras { rows: None, mask, sinks, slopes })?])
}

/// The indexer has integers, so that its order is beyond doubt.
fn sparse_attention(graph: &mut Graph) -> CaseOutputs {
    let shapes = [dims![1, 32, New, 128], dims![1, 1, New, 128], dims![1, New, 32]];
    let [q, k, weights] = shapes.map(|shape| floats(graph, shape).and_then(|x| graph.map((x * 2.0).round())));
    let [q, k] = [q?, keep(graph, k?)?];
    let positions = graph.add(Op::Rare(RareOp::Indexer { stride: 4, chosen: 5 }), &[q, k, weights?])?;
    let recent = floats(graph, dims![1, 1, New, 128])?;
    let inputs = [q, k, k, positions, keep(graph, recent)?, floats(graph, dims![32])?];
    let attended = graph.add(Op::Rare(RareOp::SparseAttention { scale: Float(0.05), window: 9 }), &inputs)?;
    let logits = floats(graph, dims![New, 4, 4])?;
    Ok(vec![
        positions,
        attended,
        graph.add(Op::Rare(RareOp::Sinkhorn { rounds: 20, epsilon: Float(1e-6) }), &[logits])?,
    ])
}

fn rope(graph: &mut Graph) -> CaseOutputs {
    let x = floats(graph, dims![1, 3, New, 80])?;
    let [cos, sin] = angles(graph)?;
    Ok(vec![graph.add(Op::Rope(Rope::by_pairs(true)), &[x, cos, sin])?])
}

fn linear_attention(graph: &mut Graph) -> CaseOutputs {
    let [q, k, v, decay, beta] = [32, 32, 20, 1, 1].map(|width| floats(graph, dims![1, 2, New, width]));
    let state = graph.add(Op::Recurrent { index: 0, ty: Type { dtype: DType::F32, shape: dims![1, 2, 32, 20] } }, &[]);
    let inputs = [q?, graph.map(k? * 0.3)?, v?, state?, graph.map(decay?.abs() * -0.1)?, beta?];
    let attrs = LinearAttention {
        scale: Float(0.3),
        has_decay: true,
        has_beta: true,
        has_gates: false,
        squashes_beta: true,
        has_trail: false,
    };
    let y = graph.add(Op::LinearAttention(attrs), &inputs)?;
    graph.updates = vec![y.port(1)];
    Ok(vec![y, y.port(1)])
}

fn batch_matmul(graph: &mut Graph, dtype: DType, depth: usize) -> CaseOutputs {
    let factors = [input(graph, dtype, dims![2, New, depth])?, input(graph, dtype, dims![2, depth, 70])?];
    Ok(vec![graph.add(Op::BatchMatMul, &factors)?])
}

fn convolution(graph: &mut Graph, groups: usize, transposed: bool) -> CaseOutputs {
    let x = floats(graph, dims![2, 32, 1, 21, 19])?;
    let inputs = [x, floats(graph, dims![96, 32 / groups, 1, 3, 3])?, floats(graph, dims![96])?];
    let attrs = Conv {
        groups,
        strides: [1, 1, 2],
        dilations: [1, 2, 1],
        padding: [0, 2, 1].map(Dim::int),
        output: [1, 21, if transposed { 37 } else { 10 }].map(Dim::int),
        transposed,
    };
    Ok(vec![graph.add(Op::Conv(attrs.into()), &inputs)?])
}

fn reductions(graph: &mut Graph, width: usize) -> CaseOutputs {
    let x = floats(graph, dims![3, width])?;
    let integers = input(graph, DType::I64, dims![3, width])?;
    let reductions = [(x, Reducer::Mean), (x, Reducer::Max), (x, Reducer::LogSumExp), (integers, Reducer::Sum)];
    reductions.into_iter().map(|(x, reducer)| graph.over(x, &[1], reducer, Math::abs)).collect()
}

fn rows(graph: &mut Graph, width: usize) -> CaseOutputs {
    let x = floats(graph, dims![2, width])?;
    let layer_norm = Op::Norm(Norm { epsilon: Float(0.1), kind: NormKind::Layer });
    [layer_norm, Op::Softmax { log: false }, Op::Cumulate(Reducer::Sum)]
        .into_iter()
        .map(|op| graph.add(op, &[x]))
        .collect()
}

fn sort(graph: &mut Graph) -> CaseOutputs {
    let with_ties = input(graph, DType::I32, dims![3, 1025])?;
    let x = floats(graph, dims![3, 37])?;
    Ok(vec![graph.add(Op::Sort { descending: false }, &[with_ties])?, graph.add(Op::Sort { descending: true }, &[x])?])
}

fn scatter(graph: &mut Graph) -> CaseOutputs {
    let data = floats(graph, dims![INDICES])?;
    let updates = floats(graph, dims![999])?;
    let repeated = input(graph, DType::I32, dims![999])?;
    let distinct = graph.tabulate(DType::I32, &dims![999], Expr::index(0) * 3 - 7)?;
    let summed = graph.add(Op::Scatter(Some(Reducer::Sum)), &[data, repeated, updates])?;
    Ok(vec![summed, graph.add(Op::Scatter(None), &[data, distinct, updates])?])
}

fn suppress(graph: &mut Graph) -> CaseOutputs {
    let x = floats(graph, dims![2, 300, 4])?;
    let at = Expr::position(3);
    let corner = x.at([&at[0], &at[1], &(&at[2] % 2)]) + at[2].less(2).select(0, x.abs());
    let inputs = [
        graph.tabulate(DType::F32, &dims![2, 300, 4], corner)?,
        graph.numbers(DType::I32, &[2], dims![20, 300])?,
        graph.numbers(DType::I32, &[], dims![60])?,
        graph.numbers(DType::F32, &[], [0.2])?,
    ];
    Ok(vec![graph.add(Op::Suppress, &inputs)?])
}

fn integers(graph: &mut Graph, dtype: DType) -> CaseOutputs {
    let a = input(graph, dtype, dims![999])?;
    let b = input(graph, dtype, dims![999])?;
    let arithmetic = graph.map(a * b + a / (b >> 5) - a % b)?;
    Ok(vec![arithmetic, graph.map((a << b) ^ (a >> b) ^ a.minimum(b))?])
}

fn casts_and_views(graph: &mut Graph) -> CaseOutputs {
    let x = floats(graph, dims![37, 70])?;
    let turned = graph.transpose(x, &[1, 0])?;
    let [half, brain] = [DType::F16, DType::BF16].map(|dtype| graph.cast(x, dtype));
    Ok(vec![half?, brain?, graph.map_to(DType::I32, x * 1024.0)?, graph.concat(&[turned, turned], 1)?])
}

/// From 1e-7 to 50,000 in either sign, and zeros, infinities and NaN.
fn over_whole_range(graph: &mut Graph, function: fn(Value, Value) -> Expr) -> CaseOutputs {
    let sizes = (-240..=160).map(|step| 1.07f32.powi(step)).chain([0.0, 3.0, f32::INFINITY, f32::NAN]);
    let first: Vec<f32> = sizes.flat_map(|size| [size, -size]).collect();
    let second: Vec<f32> = [3.0, -2.0, 0.37, -1.5, 0.0].into_iter().cycle().take(first.len()).collect();
    let [x, y] = [first, second].map(|values| {
        let span = Span::of_bytes(bytemuck::pod_collect_to_vec(&values));
        graph.constant(Weight::stored(&[values.len() as u64], Encoding::F32, span)?, DType::F32, dims![values.len()])
    });
    Ok(vec![graph.map_to(DType::F32, function(x?, y?))?])
}

/// A GPU may flush subnormal results.
fn worst_element(got: &[f32], want: &[f32]) -> f32 {
    worst_above(f32::MIN_POSITIVE / EXACT, got, want)
}

/// The zeros of a wave are known only as well as its angle.
fn worst_of_wave(got: &[f32], want: &[f32]) -> f32 {
    worst_above(0.01, got, want)
}

/// The error of an element is relative, and below `floor` absolute.
fn worst_above(floor: f32, got: &[f32], want: &[f32]) -> f32 {
    let differing = got.iter().zip(want).filter(|(got, want)| got != want && !(got.is_nan() && want.is_nan()));
    differing.map(|(got, want)| (got - want).abs() / (want.abs() + floor)).fold(0.0, worse)
}
