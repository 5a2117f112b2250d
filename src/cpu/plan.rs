//! Runs a list of jobs, a slice at a time.

use lanecast_base::Result;
use lanecast_simd::{ALIGNMENT, Isa, Job, Size};

use crate::memory::Buffer;
use crate::threads::{self, Work};

/// The work that each thread does between two yields: a few milliseconds natively, and some tens in wasm on a phone.
const SLICE: u64 = 1 << 27;

/// What a task costs that does nothing.
const TASK_OVERHEAD: u64 = 1 << 12;

/// Less is done sooner than other threads can fetch its inputs.
const WORTH_SHARING: u64 = 1 << 18;

pub enum Action {
    Job(Job),
    /// On the calling thread. It may give jobs that depend on what it has read.
    Host(Box<dyn Fn() -> Result<Vec<Job>>>),
    /// Goes back to that action, until those from there have run that often.
    Repeat {
        from: usize,
        trips: usize,
    },
}

pub struct Executor {
    isa: Isa,
    scratch: Option<Buffer>,
    /// Since the last yield.
    work: u64,
}

impl Executor {
    pub fn new(isa: Isa) -> Self {
        Self { isa, scratch: None, work: 0 }
    }

    /// Returns false as soon as `is_wanted` has, which it asks after each yield.
    pub async fn run(&mut self, actions: &[Action], is_wanted: &dyn Fn() -> bool) -> Result<bool> {
        let threads = threads::count() as u64;
        let mut next = 0;
        let mut trip = 0;
        while let Some(action) = actions.get(next) {
            next += 1;
            let given;
            let jobs = match action {
                Action::Job(job) => std::slice::from_ref(job),
                &Action::Repeat { from, trips } => {
                    trip = (trip + 1) % trips;
                    next = if trip > 0 { from } else { next };
                    continue;
                }
                Action::Host(work) => {
                    self.work += SLICE / 256;
                    given = work()?;
                    &given[..]
                }
            };
            for job in jobs {
                let size = job.size();
                let per_task = size.work / size.tasks.max(1) as u64 + TASK_OVERHEAD;
                let slice = ((SLICE / per_task).max(2) * threads).min(size.tasks as u64) as usize;
                let mut first = 0;
                while first < size.tasks {
                    if self.work >= SLICE * threads {
                        self.work = 0;
                        futures_lite::future::yield_now().await;
                        if !is_wanted() {
                            return Ok(false);
                        }
                    }
                    let count = slice.min(size.tasks - first);
                    self.share(job, size, first, count)?;
                    self.work += per_task * count as u64;
                    first += count;
                }
            }
        }
        Ok(true)
    }

    fn share(&mut self, job: &Job, size: Size, first: usize, count: usize) -> Result<()> {
        let is_shared = count > 1 && size.work >= WORTH_SHARING && threads::count() > 1;
        let pitch = size.scratch.next_multiple_of(ALIGNMENT);
        let bytes = pitch as u64 * if is_shared { threads::count() as u64 } else { 1 };
        let scratch = match self.scratch.take().filter(|scratch| scratch.size() as u64 >= bytes) {
            Some(scratch) => scratch,
            None => Buffer::new(bytes)?,
        };
        let work = Work { runner: self.isa.runner, job, first, count, scratch: scratch.first(), pitch };
        // SAFETY: whoever has the plan keeps its buffers, and runs one job at a time.
        unsafe { if is_shared { threads::share(&work) } else { work.run_alone() } };
        self.scratch = Some(scratch);
        Ok(())
    }
}
