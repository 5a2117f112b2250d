//! Shares a job's tasks among the threads.
//!
//! A decode step is hundreds of jobs of a few microseconds each, so helpers spin for a while before they sleep. The
//! caller takes tasks too, and waits only for those that have been taken: a helper that is slow to wake costs nothing.

#[cfg(not(target_arch = "wasm32"))]
mod native;
#[cfg(target_arch = "wasm32")]
mod wasm;

use lanecast_simd::{Job, Runner};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use native::{count, share, start};
#[cfg(target_arch = "wasm32")]
pub use wasm::{WORKERS, Workers};
#[cfg(target_arch = "wasm32")]
pub(crate) use wasm::{count, share, start};

/// Some tasks of a job.
pub struct Work {
    pub runner: Runner,
    pub job: *const Job,
    pub first: usize,
    pub count: usize,
    /// The calling thread's. That of each helper is `pitch` bytes further.
    pub scratch: *mut u8,
    pub pitch: usize,
}

impl Work {
    /// # Safety
    /// As for the job's kernel.
    pub(crate) unsafe fn run_alone(&self) {
        (self.first..self.first + self.count).for_each(|task| unsafe { (self.runner)(&*self.job, task, self.scratch) });
    }
}
