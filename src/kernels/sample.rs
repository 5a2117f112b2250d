//! Sampling on the device, so that a step need not wait for the host to see the last token.

use lanecast_ir::{Dim, NO_TOKEN, Symbol, dims};

use super::builder::Kernel;
use super::{Dispatch, Target, TensorView, wgsl};

/// Also the size of a block of the vocabulary, and the number of bins of the radix select.
const THREADS: u32 = 256;

pub struct SampleKernel<'a> {
    /// Of the token that follows the last row.
    pub position: &'a Dim,
    /// `[rows, vocabulary]`. All other tensors have one axis.
    pub logits: &'a TensorView,
    pub settings: &'a TensorView,
    pub tokens: Option<&'a TensorView>,
    /// The bias, the bits of the allowed tokens, and the tokens of the whole sequence.
    pub penalties: Option<[&'a TensorView; 3]>,
    pub drawn: &'a TensorView,
}

impl SampleKernel<'_> {
    /// `scratch` allocates floats of a shape.
    pub fn dispatches(&self, target: &Target, mut scratch: impl FnMut(Vec<Dim>) -> TensorView) -> [Dispatch; 2] {
        let Self { logits, tokens, .. } = *self;
        let rows = &logits.shape[0];
        let blocks = logits.width().div_ceil(THREADS as usize);
        let peaks = scratch(dims![rows, blocks, 5]);
        let kernel = |name, body| {
            Kernel::new(name, THREADS, body)
                .reductions(target)
                .code(wgsl!("lib/best"))
                .code(wgsl!("lib/race"))
                .constant("VOCABULARY", logits.width())
                .constant("NO_TOKEN", NO_TOKEN as f32)
                .parameter("position", self.position - rows + 1)
                .read("settings", self.settings)
        };
        let first = kernel("sample_peaks", wgsl!("sample_peaks")).read("logits", logits).write("peaks", &peaks);
        let (first, scores) = match self.penalties.zip(tokens) {
            Some(([bias, allowed, history], tokens)) => {
                let scores = scratch(logits.shape.clone());
                let first = first.code(wgsl!("lib/penalties")).parameter("past", Symbol::Past).read("tokens", tokens);
                let bind = |kernel: Kernel| {
                    kernel
                        .read("bias", bias)
                        .read("allowed", allowed)
                        .write("history", history)
                        .read("earlier", history)
                };
                (first.uncounted(bind).write("scores", &scores), scores)
            }
            None => (
                first.code("fn penalized(block: u32, thread: u32, logit: f32) -> f32 { return logit; }"),
                logits.clone(),
            ),
        };
        let second = kernel("sample", wgsl!("sample"))
            .read("logits", &scores)
            .uncounted(|kernel| kernel.read_quads("spans", &scores))
            .read("peaks", &peaks)
            .write("drawn", self.drawn);
        let second = match tokens {
            Some(tokens) => second.write("tokens", tokens),
            None => second.code("fn set_tokens(index: u32, token: i32) {}"),
        };
        [first.launch([blocks.into(), rows.into(), 1.into()]), second.launch([1.into(), rows.into(), 1.into()])]
    }
}
