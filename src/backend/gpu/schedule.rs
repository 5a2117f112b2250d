//! Cuts a step into submissions that are each too short to trip a driver's watchdog.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lanecast_kernels::DispatchLoad;
use web_time::Instant;

/// The multiplications that even a phone's GPU does well within its watchdog's time.
const START: u64 = 1 << 31;

/// Watchdogs allow a second or two. The rest is for kernels that are slower than those that were timed.
const TARGET: Duration = Duration::from_millis(125);

/// However little each does, it takes some microseconds.
const MAX_DISPATCHES: usize = 4096;

/// How much work a device is trusted with in one submission. It grows as the device shows its speed.
pub struct Budget {
    start: u64,
    /// The most that the device has been seen to do in `TARGET`.
    proven: Arc<AtomicU64>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { start: START, proven: Arc::default() }
    }
}

impl Budget {
    /// A device with a high ceiling is known to be no phone's, and starts higher.
    pub fn within(&self, ceiling: u64) -> u64 {
        self.start.max(ceiling / 8).max(self.proven.load(Relaxed)).min(ceiling)
    }

    /// Learns, without waiting, how long `work` takes that has been submitted since `start`. The news may come late,
    /// which can only make the device seem slower than it is, so the budget never shrinks.
    pub fn time(&self, queue: &wgpu::Queue, work: u64, start: Instant) {
        let proven = self.proven.clone();
        queue.on_submitted_work_done(move || _ = proven.fetch_max(within_target(work, start.elapsed()), Relaxed));
    }
}

fn within_target(work: u64, elapsed: Duration) -> u64 {
    // A browser's clock is no finer.
    let elapsed = elapsed.max(Duration::from_millis(1));
    (work as f64 * TARGET.div_duration_f64(elapsed)) as u64
}

#[derive(Debug, PartialEq)]
pub struct Submission {
    pub dispatches: Range<usize>,
    /// Some workgroups of a dispatch that is too long as a whole. It is then the only one.
    pub groups: Option<Range<u32>>,
    pub work: u64,
}

/// There is always a submission.
pub fn schedule(loads: impl Iterator<Item = DispatchLoad>, limit: u64) -> Vec<Submission> {
    let mut submissions = Vec::new();
    let mut open = 0..0;
    let mut spent = 0u64;
    for (index, DispatchLoad { groups, each, rounds }) in loads.enumerate() {
        let work = each.saturating_mul(groups.into());
        if spent.saturating_add(work) > limit || rounds > 1 || open.len() == MAX_DISPATCHES {
            submissions.extend((!open.is_empty()).then_some(Submission {
                dispatches: open,
                groups: None,
                work: spent,
            }));
            open = index..index;
            spent = 0;
        }
        if work <= limit && rounds <= 1 {
            open.end = index + 1;
            spent += work;
            continue;
        }
        // Equal parts, so that none leaves the GPU mostly idle.
        let count = groups.div_ceil((limit / each).clamp(1, groups.max(1).into()) as u32);
        let step = groups.div_ceil(count.max(rounds)).max(1);
        let parts = (0..groups).step_by(step as usize).map(|first| first..groups.min(first.saturating_add(step)));
        submissions.extend(parts.map(|part| Submission {
            dispatches: index..index + 1,
            work: each.saturating_mul(part.len() as u64),
            groups: Some(part),
        }));
        open = index + 1..index + 1;
    }
    submissions.extend((!open.is_empty() || submissions.is_empty()).then_some(Submission {
        dispatches: open,
        groups: None,
        work: spent,
    }));
    submissions
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use lanecast_io::encoding::Encoding;
    use lanecast_ir::Symbol::New;
    use lanecast_ir::{Bindings, Graph, dims};
    use lanecast_testing::{TestGraph, run_step, weight, zeros};

    use super::*;
    use crate::testing::load;
    use crate::{Backend, Device, Gpu, Level};

    #[test]
    fn short_dispatches_share_a_submission_and_long_ones_are_cut() {
        let loads = [(2, 20, 1), (0, 500, 1), (6, 10, 1), (1, 1, 1), (7, 30, 1), (2, 900, 1), (1, 100, 1), (4, 1, 2)];
        let found =
            schedule(loads.map(|(groups, each, rounds)| DispatchLoad { groups, each, rounds }).into_iter(), 100);
        let expected = [
            (0..3, None, 100),
            (3..4, None, 1),
            (4..5, Some(0..3), 90),
            (4..5, Some(3..6), 90),
            (4..5, Some(6..7), 30),
            (5..6, Some(0..1), 900),
            (5..6, Some(1..2), 900),
            (6..7, None, 100),
            (7..8, Some(0..2), 2),
            (7..8, Some(2..4), 2),
        ];
        assert_eq!(found, expected.map(|(dispatches, groups, work)| Submission { dispatches, groups, work }));
        assert_eq!(schedule(std::iter::empty(), 100), [Submission { dispatches: 0..0, groups: None, work: 0 }]);
    }

    #[test]
    fn one_prompt_takes_a_fast_gpu_to_its_ceiling_and_leaves_a_slow_one_at_the_start() {
        let after_a_prompt = |per_second: f64, ceiling: u64| {
            let work = 1 << 35;
            let proven = within_target(work, Duration::from_secs_f64(work as f64 / per_second + 0.005));
            Budget { start: START, proven: Arc::new(proven.into()) }.within(ceiling)
        };
        assert_eq!([1 << 34, 1 << 37, 100].map(|ceiling| Budget::default().within(ceiling)), [START, 1 << 34, 100]);
        assert_eq!(after_a_prompt(5e9, 1 << 34), START);
        assert!((6.2e9..6.3e9).contains(&(after_a_prompt(5e10, 1 << 34) as f64)));
        assert_eq!(after_a_prompt(5e11, 1 << 34), 1 << 34);
        assert_eq!(after_a_prompt(1e13, 1 << 37), 1 << 37);
    }

    /// Each step is more than the budget at the start, and less than the ceiling.
    #[test]
    fn a_step_is_timed_unless_it_decodes() {
        let mut gpu = pollster::block_on(Gpu::open(Backend::Auto, Level::Plain, false)).unwrap();
        gpu.budget.start = 0;
        gpu.capabilities.work_limit = 1 << 20;
        let gpu = Rc::new(gpu);
        let mut graph = Graph::default();
        let x = graph.floats(dims![New, 512]);
        graph.outputs = vec![graph.project(x, weight(Encoding::F16, 1024, 512, 1)).unwrap()];
        let mut session = load(Device::on(gpu.clone()), &graph, Bindings::step(1, 1));
        let is_timed = [1, 0].map(|past| {
            run_step(&mut *session, Bindings::step(1, past), &zeros(512), 1);
            gpu.budget.proven.load(Relaxed) > 0
        });
        assert_eq!(is_timed, [false, true]);
    }
}
