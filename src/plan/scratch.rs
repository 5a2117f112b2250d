//! Lets intermediate values whose lives do not overlap share a buffer.
//!
//! The largest values choose first, so a small one that lives long cannot keep a large buffer from them. This is
//! "greedy by size" of <https://arxiv.org/abs/2001.03288>.

use lanecast_base::sort;
use lanecast_ir::Bindings;
use lanecast_kernels::BufferId;

use super::{BufferSize, Program};

/// `program` comes with a scratch buffer for each value.
pub fn share(program: &mut Program, bounds: Bindings) {
    let index = |buffer: BufferId| if let BufferId::Scratch(index) = buffer { Some(index) } else { None };
    let own = std::mem::take(&mut program.scratch);
    // The first and the last step that need each value.
    let mut lives = vec![None; own.len()];
    let mut note = |buffer: BufferId, [first, last]: [usize; 2]| {
        index(buffer).into_iter().for_each(|value| lives[value].get_or_insert([first, last])[1] = last);
    };
    // All of a loop counts as one step, since its values are needed again in the next trip.
    let mut steps = Vec::from_iter(0..program.dispatches.len());
    program.repeats.iter().for_each(|repeat| steps[repeat.dispatches.clone()].fill(repeat.dispatches.start));
    for (&step, dispatch) in steps.iter().zip(&program.dispatches) {
        dispatch.bindings.iter().for_each(|binding| note(binding.buffer, [step; 2]));
    }
    program.outputs.iter().for_each(|output| note(output.buffer, [0, usize::MAX]));

    // Each shared buffer, and the lives of its values in their order.
    let mut shared: Vec<(BufferSize, Vec<[usize; 2]>)> = Vec::new();
    let mut homes = vec![0; own.len()];
    let bytes: Vec<_> = own.iter().map(|size| size.at(bounds)).collect();
    for value in sort::indices(own.len(), &|a, b| bytes[b].cmp(&bytes[a])) {
        let Some(life @ [first, last]) = lives[value] else { continue };
        let gap = |taken: &[[usize; 2]]| {
            let place = taken.partition_point(|other| other[1] < first);
            taken.get(place).is_none_or(|next| last < next[0]).then_some(place)
        };
        let found = (0..shared.len()).rev().find_map(|home| Some((home, gap(&shared[home].1)?)));
        let (home, place) = found.unwrap_or((shared.len(), 0));
        shared.resize_with(shared.len().max(home + 1), Default::default);
        let (size, taken) = &mut shared[home];
        let others = own[value].contents.iter().filter(|bytes| !size.contents.contains(bytes));
        size.contents.extend(others.cloned().collect::<Vec<_>>());
        taken.insert(place, life);
        homes[value] = home;
    }
    let bindings = program.dispatches.iter_mut().flat_map(|dispatch| &mut dispatch.bindings);
    for buffer in bindings.map(|it| &mut it.buffer).chain(program.outputs.iter_mut().map(|it| &mut it.buffer)) {
        *buffer = index(*buffer).map_or(*buffer, |value| BufferId::Scratch(homes[value]));
    }
    program.scratch = shared.into_iter().map(|(size, _)| size).collect();
}
