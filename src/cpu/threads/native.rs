//! One set of helper threads for the whole process.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use lanecast_base::Result;
use lanecast_simd::Isa;

use super::Work;

/// More would only wait for memory, and for each other.
const MOST_THREADS: usize = 32;

/// Longer than the host takes between two decode steps.
const SPIN: Duration = Duration::from_micros(500);

/// On a cache line of its own.
#[repr(align(128))]
struct Apart<T>(T);

/// The tasks that no thread has taken. Whoever lowers it from above zero has one, and may read `WORK`.
static LEFT: Apart<AtomicIsize> = Apart(AtomicIsize::new(0));
static DONE: Apart<AtomicUsize> = Apart(AtomicUsize::new(0));
static WORK: AtomicPtr<Work> = AtomicPtr::new(std::ptr::null_mut());
static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
/// Held while a job is shared.
static TURN: Mutex<()> = Mutex::new(());

static HELPERS: LazyLock<Vec<Thread>> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let asked = std::env::var("LANECAST_THREADS").ok().and_then(|count| count.parse().ok());
    let spawn = |index| thread::Builder::new().name("lanecast".into()).spawn(move || help(index)).ok();
    (1..asked.unwrap_or(cores).min(8 * MOST_THREADS)).map_while(spawn).map(|it| it.thread().clone()).collect()
});

pub async fn start() -> Result<Isa> {
    Ok(Isa::all()[0])
}

pub fn count() -> usize {
    1 + HELPERS.len()
}

/// # Safety
/// As for the job's kernel, with scratch memory for `count` threads.
pub unsafe fn share(work: &Work) {
    // Another model is using the helpers.
    let Ok(_turn) = TURN.try_lock() else { return unsafe { work.run_alone() } };
    WORK.store(std::ptr::from_ref(work).cast_mut(), SeqCst);
    DONE.0.store(0, SeqCst);
    LEFT.0.store(work.count as isize, SeqCst);
    if SLEEPERS.load(SeqCst) > 0 {
        HELPERS.iter().take(work.count - 1).for_each(Thread::unpark);
    }
    take_tasks(0);
    while !spin_until(|| DONE.0.load(SeqCst) == work.count) {
        thread::yield_now();
    }
}

fn take_tasks(thread: usize) {
    let mut done = 0;
    while let left @ 1.. = LEFT.0.fetch_sub(1, SeqCst) {
        // SAFETY: `share` does not return before this task is counted as done.
        unsafe {
            let work = &*WORK.load(SeqCst);
            (work.runner)(&*work.job, work.first + work.count - left as usize, work.scratch.add(thread * work.pitch));
        }
        done += 1;
    }
    if done > 0 {
        DONE.0.fetch_add(done, SeqCst);
    }
}

/// For some microseconds.
fn spin_until(holds: impl Fn() -> bool) -> bool {
    (0..1024).any(|_| {
        spin_loop();
        holds()
    })
}

fn help(thread: usize) {
    let has_work = || LEFT.0.load(SeqCst) > 0;
    loop {
        let mut idle = None;
        while !spin_until(has_work) {
            if idle.get_or_insert_with(Instant::now).elapsed() < SPIN {
                // On a busy machine, others have better use for the core.
                thread::yield_now();
                continue;
            }
            SLEEPERS.fetch_add(1, SeqCst);
            if !has_work() {
                thread::park();
            }
            SLEEPERS.fetch_sub(1, SeqCst);
            idle = None;
        }
        take_tasks(thread);
    }
}
