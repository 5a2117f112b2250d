//! A known-answer test of a GPU's kernels, so that a faulty driver gives plainer kernels or an error, and no nonsense.

use std::rc::Rc;

use super::gpu::{Gpu, Level};
use super::{Backend, Data, Device, Place, Step};
use crate::encoding::{Conversion, Encoding};
use crate::error::{Result, ensure, error};
use crate::graph::{Attention, Bindings, DType, Dim, Extras, Graph, Op, Sampling, Storage, Symbol::New, dims};
use crate::report::Reporter;
use crate::weight::{Span, Weight};

const WIDTH: usize = 128;
const VOCABULARY: usize = 600;

/// Enough for matrix units, and for two splits of the keys.
const PROMPT: usize = 70;

/// The bound for whatever involves f16.
const TOLERANCE: f32 = 2e-2;

/// Opens the device again with fewer features until it passes. A software adapter is not tested: that would take
/// seconds, and the test suite runs on them.
pub async fn open_tested(backend: Backend, mut level: Level, is_shared: bool, reporter: &Reporter) -> Result<Rc<Gpu>> {
    loop {
        let gpu = Rc::new(Gpu::open(backend, level, is_shared).await?);
        let outcome = if gpu.info.software { Ok(()) } else { self_test(&gpu).await };
        let Err(failure) = outcome else { return Ok(gpu) };
        let problem = format!("{} fails a test of its kernels: {}", gpu.info.adapter, failure.message);
        let (plainer, without) = match gpu.capabilities {
            own if own.matrix_units.is_some() => (Level::Subgroups, "matrix units"),
            own if own.subgroup_size.is_some() => (Level::Plain, "subgroups"),
            _ => return Err(crate::Error::new(failure.code, format!("{problem}; update its driver or the browser"))),
        };
        reporter.warn(format!("{problem}; going on without {without}"));
        level = plainer;
    }
}

/// Holds a norm, a 4-bit product, attention and sampling to the interpreter, for a prompt and for a token.
pub async fn self_test(gpu: &Rc<Gpu>) -> Result<()> {
    let (got, want) = (results(Device::on(gpu.clone())).await?, results(Device::interpreter()).await?);
    for (got, want) in got.iter().zip(&want) {
        let [got_values, want_values] = [got, want].map(|outputs| outputs[0].values::<f32>());
        let difference: f32 = got_values.iter().zip(&want_values).map(|(got, want)| (got - want).powi(2)).sum();
        let error = (difference / want_values.iter().map(|want| want * want).sum::<f32>()).sqrt();
        ensure!(error <= TOLERANCE, Gpu, "a result is off by {:.0}%", error * 100.0);
        ensure!(got[1].bytes() == want[1].bytes(), Gpu, "the wrong token was chosen");
    }
    Ok(())
}

fn waves(count: usize, pitch: f32) -> Vec<f32> {
    (0..count).map(|index| (index as f32 * pitch + (index * index % 97) as f32).sin()).collect()
}

fn graph() -> Result<Graph> {
    let weight = |rows: usize| {
        let values: Vec<f32> = waves(rows * WIDTH, 0.7).iter().map(|value| value / (rows as f32).sqrt()).collect();
        Weight::stored(
            &[rows as u64, WIDTH as u64],
            Encoding::F32,
            Span::of_bytes(bytemuck::pod_collect_to_vec(&values)),
        )
    };
    let mut graph = Graph::default();
    let (x, gain) =
        (graph.input(0, DType::F32, dims![1, New, WIDTH])?, graph.constant(weight(1)?, DType::F32, dims![WIDTH])?);
    let normed = graph.norm(x, gain, 1e-5)?;
    let product = graph.project(normed, weight(WIDTH)?.convert(Conversion::Q4_0))?;
    let (q, own) = (graph.split_heads(product, 2)?, graph.split_heads(x, 2)?);
    let state = graph.state_for(own, 0, Storage::F16)?;
    let cache = graph.add(Op::Append, &[state, own])?;
    let heads = graph.attention(Attention::causal(0.5), [q, cache, cache], Extras::NONE)?;
    let sampled = [
        graph.input(1, DType::F32, dims![VOCABULARY])?,
        graph.input(2, DType::F32, dims![Sampling::LENGTH])?,
        graph.input(3, DType::I32, dims![1])?,
    ];
    graph.outputs = vec![graph.join_heads(heads)?, graph.add(Op::Sample { position: Dim::total() }, &sampled)?];
    graph.updates = vec![cache];
    Ok(graph)
}

/// The outputs of each step. The first draws its token, and the second is greedy.
async fn results(mut device: Device) -> Result<Vec<Vec<Data>>> {
    let mut session = device.load(graph()?, Bindings::step(PROMPT, PROMPT + 1), &Reporter::new(|_| {})).await?;
    let mut results = Vec::new();
    for (at, temperature) in [(Bindings::step(PROMPT, 0), 1.0), (Bindings::step(1, PROMPT), 0.0)] {
        let sampling = Sampling { temperature, top_k: 40, top_p: 0.5, min_p: 0.0, seed: 1 };
        let logits: Vec<f32> = (0..VOCABULARY).map(|token| (token * 277 % VOCABULARY) as f32 / 16.0).collect();
        let data =
            [Data::of(&waves(at.new * WIDTH, 1.3)), Data::of(&logits), Data::of(&sampling.encode()), Data::of(&[0])];
        let inputs: Vec<_> = data.into_iter().enumerate().collect();
        session.submit(Step { at, inputs: &inputs, outputs: &[Place::Host; 2] }).await?;
        results.push(session.receive().await?.ok_or_else(|| error!(Internal, "a step gave no result"))?);
    }
    Ok(results)
}
