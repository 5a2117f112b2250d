//! Code splitting: the parts of a wasm module that a page fetches only when its model needs them.
//!
//! `parts::speech(async || ..)` waits until that part is there, and then runs the work. After linking,
//! pkg-template/tools/split.js moves into the part's file whatever can be reached only through such calls. So code is
//! never missing when it runs: a call that should have been wrapped only makes the first download larger.

use std::hint::black_box;
use std::pin::Pin;

use crate::Result;

type BoxedWork<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

/// Fetches the part of that name, unless it is there already.
#[cfg(target_arch = "wasm32")]
pub static FETCH: crate::Provided<fn(&'static str) -> BoxedWork<'static, ()>> = crate::Provided::later();

macro_rules! parts {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub async fn $name<T>(work: impl AsyncFnOnce() -> Result<T>) -> Result<T> {
            // The tool finds this by its name. Its vtable is the only way to the work, so it must stay opaque.
            #[inline(never)]
            fn split_point<'a, T: 'a>(work: impl AsyncFnOnce() -> Result<T> + 'a) -> BoxedWork<'a, T> {
                black_box::<BoxedWork<T>>(Box::pin(work()))
            }

            #[cfg(target_arch = "wasm32")]
            FETCH(stringify!($name)).await?;
            split_point(work).await
        }
    )*};
}

/// For the ops that only one part makes. Whoever holds a graph with one has fetched that part.
macro_rules! with_ops {
    ($($name:ident),*) => {$(
        pub mod $name {
            pub fn fetched<T>(work: impl FnOnce() -> T) -> T {
                #[inline(never)]
                fn split_point<'a, T>(work: impl FnOnce() -> T + 'a) -> Box<dyn FnOnce() -> T + 'a> {
                    std::hint::black_box::<Box<dyn FnOnce() -> T>>(Box::new(work))
                }

                split_point(work)()
            }
        }
    )*};
}

with_ops!(more_decoders, training);

parts! {
    /// The reader of GGUF, and of its vocabularies.
    gguf,
    /// The readers of safetensors and `tokenizer.json`.
    safetensors,
    /// The usual families of text decoders, and the others.
    decoders,
    more_decoders,
    /// The importer of ONNX graphs, and the reader of `tokenizer.json`.
    onnx,
    /// The ONNX ops that few graphs use.
    operators,
    /// Text encoders, pooling and classifiers.
    embeddings,
    /// Tokenizing, detokenizing and counting on request.
    tokens,
    /// Unicode's grapheme clusters, for SentencePiece's normalizer.
    graphemes,
    /// The usual vision and audio encoders, and the others.
    multimodal,
    more_multimodal,
    /// Transcription and speech synthesis.
    speech,
    /// Piper's voices, with the sessions of ONNX graphs that they run in.
    piper,
    /// The CPU backend, but for its kernels.
    cpu,
    /// Those, without and with relaxed SIMD. A thread's worker has nothing else of the module.
    simd,
    relaxed,
    /// Convolution in the interpreter.
    convolution,
    /// Running a graph that has doubles beside a GPU.
    doubles,
    /// Draft models, and Gemma 4's drafter.
    drafts,
    /// Reading a LoRA adapter, and adding it to a graph.
    adapters,
    /// Gradients with their kernels, and `finetune`.
    training,
    /// Storing a prefix, and reading one.
    prefixes,
    /// Listing the weight cache, and removing from it.
    catalog,
    /// Benchmarks, and the check of all kernels on a device.
    diagnostics,
    /// All that a vector index needs to search on the GPU.
    gpu,
}
