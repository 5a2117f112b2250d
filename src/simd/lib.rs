//! The kernels of the CPU backend, written once for every instruction set.
//!
//! A [`Job`] is one kernel on tensors that are already in memory, cut into tasks that any thread may run in any order.
//! A task's result does not depend on how many threads there are. A task allocates nothing and touches no static, so a
//! wasm worker can run it on a shared memory though the rest of the module knows no threads.
//!
//! Every `unsafe fn` here has one contract: the job's tensors are alive, have the shapes that its fields tell and
//! [`SLACK`] after them, and no other job runs.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, clippy::needless_range_loop)]

mod attention;
mod formula;
mod isa;
mod linear;
mod math;
mod matmul;
pub mod optimizer;
mod pad;
mod recurrence;
mod rows;
mod sort;
mod tensor;
mod vector;

pub use attention::{Attention, AttentionGradient};
pub use formula::Program;
pub use isa::{Isa, Runner};
pub use linear::LinearAttention;
pub use matmul::{
    Batch, Bias, Epilogue, FEW_TOKENS, Grid, Layout, MatMul, Narrow, Pack, Panels, Product, Rectifier, Right, Round,
    Strips, TransposedMatMul,
};
pub use pad::{Pad, PaddedAxis};
pub use recurrence::Recurrence;
pub use rows::{Norm, Rope, Softmax};
pub use sort::Sort;
pub use tensor::{Axis, SLACK, Tensor};
use vector::{Vector, kernel};

/// Scratch memory and packed weights start at a multiple of this.
pub const ALIGNMENT: usize = 64;

#[derive(Clone, Copy)]
pub struct Size {
    pub tasks: usize,
    /// Of all tasks, in multiply-adds of a matmul or what takes as long.
    pub work: u64,
    /// The bytes that each thread needs.
    pub scratch: usize,
}

macro_rules! jobs {
    ($($name:ident),*) => {
        pub enum Job {
            $($name(Box<$name>),)*
        }

        $(impl From<$name> for Job {
            fn from(job: $name) -> Self {
                Self::$name(Box::new(job))
            }
        })*

        impl Job {
            pub fn size(&self) -> Size {
                match self {
                    $(Self::$name(job) => job.size(),)*
                }
            }

            unsafe extern "C" fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
                match self {
                    $(Self::$name(job) => kernel!(V, job.run::<V>(task, scratch)),)*
                }
            }
        }
    };
}

jobs!(
    Attention,
    AttentionGradient,
    LinearAttention,
    MatMul,
    Narrow,
    Norm,
    Pack,
    Pad,
    Program,
    Recurrence,
    Rope,
    Round,
    Softmax,
    Sort,
    TransposedMatMul
);

/// Rows of `width` elements, in tasks of a few thousand.
#[derive(Clone, Copy)]
struct Rows {
    count: usize,
    width: usize,
}

impl Rows {
    fn of(x: &Tensor) -> Self {
        Self { count: x.count() / x.width().max(1), width: x.width() }
    }

    fn per_task(self) -> usize {
        8192usize.div_ceil(self.width.max(32))
    }

    /// `cost` is that of one element.
    fn size(self, cost: u64) -> Size {
        Size {
            tasks: self.count.div_ceil(self.per_task()),
            work: self.count as u64 * self.width as u64 * cost,
            scratch: 0,
        }
    }

    fn of_task(self, task: usize) -> std::ops::Range<usize> {
        task * self.per_task()..self.count.min((task + 1) * self.per_task())
    }
}
