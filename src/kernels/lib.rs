//! Turns an op on tensors into dispatches of the compute shaders in `wgsl/`. It only writes text, and knows no device.
//!
//! A shader is a generated prelude, library files and a body. The prelude has an accessor for each tensor, such as
//! `k4(batch, head, token, col)`, which hides its strides and storage, so one body serves every layout and backend.
//! Sizes that change between runs reach a shader as parameters and never as text, so a new size compiles nothing.
//!
//! No thread's loop may grow without bound with the input: a long one leaves a GPU idle, and lavapipe ends a thread's
//! loops without an error after 65,535 trips in all. Long work is cut into parts by `Dim::upper_bound`.

mod access;
mod attention;
mod builder;
mod dispatch;
mod gradient;
mod linear;
mod loops;
mod map;
mod matmul;
mod minify;
mod order;
mod print;
mod rare;
mod rope;
mod round;
mod route;
mod rows;
mod sample;
mod slots;
mod target;
mod tensor;
mod tiles;
mod units;

pub use attention::{AttentionKernel, reach};
pub use dispatch::{Binding, Dispatch, DispatchLoad, Parameters};
use dispatch::{Count, within};
pub use linear::LinearAttentionKernel;
pub use loops::{collect, recurrence};
pub use map::{Epilogue, Reduction, map};
pub use matmul::{ExpertRouting, MAX_TILED_COLS, MatMulKernel, gather};
use minify::wgsl;
pub use order::{merge, scatter, suppress};
pub use rare::{indexer, sinkhorn, sparse_attention};
pub use rope::{RopeKernel, append};
use round::InputNorm;
pub use round::round;
pub use route::{group, route};
pub use rows::{cumulate, is_long, norm, softmax};
pub use sample::SampleKernel;
pub use slots::SlotShaders;
pub use target::{
    Arithmetic, MATRIX_TOKENS, MatVecShape, MatVecShapes, MatrixUnits, Path, Rounding, Target, VECTOR_TOKENS,
};
pub use tensor::{BufferId, Ring, TensorView};
pub use tiles::{ConvKernel, batch_matmul};
pub use units::WeightPart;
