//! The lightning indexer, sparse attention and Sinkhorn's iteration. Their tensors are as `RareOp` tells.

use lanecast_base::{Result, ensure};
use lanecast_ir::{AttentionForm, Dim, Extras, dims};

use super::builder::Kernel;
use super::{AttentionKernel, Count, Dispatch, Target, TensorView, wgsl};

/// The selection goes through them 32 times.
const MAX_CANDIDATES: usize = 3 << 17;

/// `scratch` allocates floats of a shape.
pub fn indexer(
    target: &Target,
    stride: usize,
    [q, k, weights, y]: [&TensorView; 4],
    scratch: impl FnOnce(Vec<Dim>) -> TensorView,
) -> Result<Vec<Dispatch>> {
    const THREADS: u32 = 128;
    let [new, tokens] = [&q.shape[2], &k.shape[2]];
    let candidates = (tokens.upper_bound(target.bounds) / stride).max(1);
    ensure!(
        candidates <= MAX_CANDIDATES,
        UnsupportedOp,
        "the indexer takes a context of up to {} tokens",
        MAX_CANDIDATES * stride
    );
    let scores = scratch(dims![new, candidates]);
    let kernel = |name, threads, body| {
        let kernel = Kernel::new(name, threads, body).constant("STRIDE", stride);
        kernel.parameter("tokens", tokens).parameter("queries", new)
    };
    let score = kernel("indexer_scores", THREADS, wgsl!("indexer_scores"))
        .code(wgsl!("lib/dot4"))
        .constant("HEADS", q.size(1))
        .constant("WIDTH", q.width())
        .work(THREADS as usize * q.size(1) * q.width())
        .read_quads("q", q)
        .read("weights", weights)
        .reads(tokens * (k.slice(2, 0, 1).bits().fixed().unwrap_or(0) / 8 / stride))
        .uncounted(|it| it.read_quads("k", k).write("scores", &scores));
    let select = kernel("indexer_select", 256, wgsl!("indexer_select"))
        .library(wgsl!("lib/ordered"))
        .constant("CHOSEN", y.width())
        .reductions(target)
        .work(tokens * 32usize.div_ceil(stride))
        .uncounted(|it| it.read("scores", &scores))
        .write("y", y);
    Ok(vec![
        score.launch([Count::groups(tokens, THREADS * stride as u32), new.into(), 1.into()]),
        select.launch([new.into(), 1.into(), 1.into()]),
    ])
}

/// Each query is a row of a batch of its own for the vector kernel, whose keys are the window's and then the chosen.
/// They are read where they lie, so no cache is copied or joined. `scratch` allocates in y's buffer.
pub fn sparse_attention(
    target: &Target,
    (scale, window): (f32, usize),
    inputs: &[TensorView],
    y: &TensorView,
    scratch: impl FnOnce(Vec<Dim>) -> TensorView,
) -> Vec<Dispatch> {
    let [q, k, v, positions] = std::array::from_fn(|input| &inputs[input]);
    let alone = |x: &TensorView| {
        let mut x = x.clone();
        x.shape.swap(0, 2);
        x.strides[0] = x.strides[2].clone();
        x
    };
    let keys = window + positions.width();
    let seen = |x: &TensorView| TensorView { shape: dims![&q.shape[2], x.size(1), keys, x.width()], ..x.clone() };
    let bytes = |x| seen(x).bits().checked_div(&8.into()).unwrap_or_default();
    let memory = |kernel: Kernel| {
        [wgsl!("lib/scalar"), wgsl!("lib/sparse")]
            .into_iter()
            .fold(kernel.variant("sparse"), Kernel::library)
            .constant("WINDOW", window)
            .constant("COUNT", positions.width())
            .parameter("tokens", &k.shape[2])
            .parameter("rows", &q.shape[2])
            .read("positions", positions)
            .reads(bytes(k) + bytes(v))
            .uncounted(|it| {
                let recent = inputs.get(4);
                let it = it.read_octets("far_k", k).read_quads("far_v", v);
                it.read_octets("near_k", recent.unwrap_or(k)).read_quads("near_v", recent.unwrap_or(v))
            })
    };
    let extras = Extras { rows: None, mask: None, sinks: inputs.get(5), slopes: None };
    let attrs = &AttentionForm::full(scale);
    AttentionKernel { q: &alone(q), k: &seen(k), v: &seen(v), y: &alone(y), attrs, extras }
        .vector(target, &memory, scratch)
}

pub fn sinkhorn(rounds: usize, epsilon: f32, x: &TensorView, y: &TensorView) -> Dispatch {
    const THREADS: u32 = 32;
    Kernel::new("sinkhorn", THREADS, wgsl!("sinkhorn"))
        .constant("SIDE", x.width())
        .constant("ROUNDS", rounds)
        .constant("EPSILON", epsilon)
        .parameter("count", &x.shape[0])
        .read("x", x)
        .write("y", y)
        .launch([Count::groups(&x.shape[0], THREADS), 1.into(), 1.into()])
}
