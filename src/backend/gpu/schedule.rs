//! Cuts a step into submissions that are each too short to trip a driver's watchdog.

use std::ops::Range;

/// How much work a device is trusted with in one submission.
#[derive(Default)]
pub struct Budget {}

impl Budget {
    pub fn within(&self, ceiling: u64) -> u64 {
        ceiling
    }
}

#[derive(Debug, PartialEq)]
pub struct Submission {
    pub dispatches: Range<usize>,
    /// Some workgroups of a dispatch that is too long as a whole. It is then the only one.
    pub groups: Option<Range<u32>>,
}

/// `loads` are each dispatch's workgroups and the work of one. There is always a submission.
pub fn schedule(loads: impl Iterator<Item = (u32, u64)>, limit: u64) -> Vec<Submission> {
    let (mut submissions, mut open, mut spent) = (Vec::new(), 0..0, 0u64);
    for (index, (groups, each)) in loads.enumerate() {
        let work = each.saturating_mul(groups.into());
        if spent.saturating_add(work) > limit {
            submissions.extend((!open.is_empty()).then_some(Submission { dispatches: open, groups: None }));
            (open, spent) = (index..index, 0);
        }
        if work <= limit {
            (open.end, spent) = (index + 1, spent + work);
            continue;
        }
        // Equal parts, so that none leaves the GPU mostly idle.
        let step = groups.div_ceil(groups.div_ceil((limit / each).max(1) as u32));
        let parts = (0..groups).step_by(step as usize).map(|first| first..groups.min(first.saturating_add(step)));
        submissions.extend(parts.map(|part| Submission { dispatches: index..index + 1, groups: Some(part) }));
        open = index + 1..index + 1;
    }
    submissions
        .extend((!open.is_empty() || submissions.is_empty()).then_some(Submission { dispatches: open, groups: None }));
    submissions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_dispatches_share_a_submission_and_long_ones_are_cut() {
        let found = schedule([(2, 20), (0, 500), (6, 10), (1, 1), (7, 30), (2, 900), (1, 100)].into_iter(), 100);
        let expected = [
            (0..3, None),
            (3..4, None),
            (4..5, Some(0..3)),
            (4..5, Some(3..6)),
            (4..5, Some(6..7)),
            (5..6, Some(0..1)),
            (5..6, Some(1..2)),
            (6..7, None),
        ];
        assert_eq!(found, expected.map(|(dispatches, groups)| Submission { dispatches, groups }));
        assert_eq!(schedule(std::iter::empty(), 100), [Submission { dispatches: 0..0, groups: None }]);
    }
}
