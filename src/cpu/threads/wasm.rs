//! In wasm the helpers are workers, which have only the kernels' part of the module, and share its memory.

use std::cell::Cell;

use async_trait::async_trait;
use lanecast_base::{Provided, Result, parts};
use lanecast_simd::Isa;

use super::Work;

/// A helper's. No kernel is recursive or has a large array.
const STACK_BYTES: usize = 1 << 16;

#[async_trait(?Send)]
pub trait Workers: Sync {
    fn has_relaxed_simd(&self) -> bool;

    /// How many threads there should be, with the calling one.
    fn wanted(&self) -> usize;

    /// Starts a helper for each of these ends of a stack, on the part of that name. They join in when they are ready.
    async fn start(&self, part: &str, stacks: &[usize]) -> Result<()>;

    /// False if they have not been started.
    fn share(&self, work: &Work) -> bool;
}

pub static WORKERS: Provided<&dyn Workers> = Provided::later();

thread_local! {
    static COUNT: Cell<usize> = const { Cell::new(1) };
}

pub async fn start() -> Result<Isa> {
    let (part, isa) = match WORKERS.has_relaxed_simd() {
        true => ("relaxed", parts::relaxed(async || Ok(kernels(Isa::relaxed_simd()))).await?),
        false => ("simd", parts::simd(async || Ok(kernels(Isa::simd()))).await?),
    };
    if COUNT.get() == 1 && WORKERS.wanted() > 1 {
        let count = WORKERS.wanted();
        let stack = |_| vec![0u128; STACK_BYTES / 16].leak().as_ptr_range().end.addr();
        COUNT.set(count);
        WORKERS.start(part, &Vec::from_iter((1..count).map(stack))).await?;
    }
    Ok(isa)
}

/// A kernel calls the formats' decoders through pointers, so a helper's part must have them too.
#[inline(always)]
fn kernels(isa: Isa) -> Isa {
    std::hint::black_box(&lanecast_io::encoding::FORMATS);
    isa
}

pub fn count() -> usize {
    COUNT.get()
}

/// # Safety
/// As for the job's kernel, with scratch memory for `count` threads.
pub unsafe fn share(work: &Work) {
    if !WORKERS.share(work) {
        unsafe { work.run_alone() };
    }
}
