//! Lets intermediate values whose lives do not overlap share a buffer.

use lanecast_ir::Bindings;
use lanecast_kernels::BufferId;

use super::{BufferSize, Program};

/// `program` comes with a scratch buffer for each value.
pub fn share(program: &mut Program, bounds: Bindings) {
    let index = |buffer: BufferId| if let BufferId::Scratch(index) = buffer { Some(index) } else { None };
    let own = std::mem::take(&mut program.scratch);
    let mut last_use = vec![0; own.len()];
    // All of a loop counts as one step, since its values are needed again in the next trip.
    let mut steps = Vec::from_iter(0..program.dispatches.len());
    program.repeats.iter().for_each(|repeat| steps[repeat.dispatches.clone()].fill(repeat.dispatches.start));
    for (&step, dispatch) in steps.iter().zip(&program.dispatches) {
        dispatch.bindings.iter().filter_map(|binding| index(binding.buffer)).for_each(|value| last_use[value] = step);
    }
    program.outputs.iter().filter_map(|output| index(output.buffer)).for_each(|value| last_use[value] = usize::MAX);

    // Each shared buffer, and the last step that needs what it now holds.
    let mut shared: Vec<(BufferSize, usize)> = Vec::new();
    let mut homes = vec![None; own.len()];
    let mut assign = |buffer: &mut BufferId, step: usize| {
        let Some(value) = index(*buffer) else { return };
        *buffer = BufferId::Scratch(*homes[value].get_or_insert_with(|| {
            let bytes = own[value].at(bounds);
            let free = (0..shared.len()).filter(|&home| shared[home].1 < step);
            let home = free.min_by_key(|&home| shared[home].0.at(bounds).abs_diff(bytes)).unwrap_or(shared.len());
            shared.resize_with(shared.len().max(home + 1), Default::default);
            let (size, busy_until) = &mut shared[home];
            let others = own[value].contents.iter().filter(|bytes| !size.contents.contains(bytes));
            size.contents.extend(others.cloned().collect::<Vec<_>>());
            *busy_until = last_use[value];
            home
        }));
    };
    for (&step, dispatch) in steps.iter().zip(&mut program.dispatches) {
        dispatch.bindings.iter_mut().for_each(|binding| assign(&mut binding.buffer, step));
    }
    program.outputs.iter_mut().for_each(|output| assign(&mut output.buffer, 0));
    program.scratch = shared.into_iter().map(|(size, _)| size).collect();
}
