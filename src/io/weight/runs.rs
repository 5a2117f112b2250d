//! Tells which rows of its files a weight is made of, whatever has been joined to them or done to their encoding.

use super::{Weight, WeightRecipe};

/// The rows of a weight from `first` on, `step` apart, that are `count` rows of another, from its row `from`.
#[derive(Clone, Copy)]
pub struct Run {
    pub first: usize,
    pub step: usize,
    pub count: usize,
    pub from: usize,
}

impl Weight {
    /// The two whose rows it has in turn.
    pub fn interleaved(&self) -> Option<&[Self; 2]> {
        match &*self.recipe {
            WeightRecipe::Interleave(both) => Some(both),
            WeightRecipe::Mixed { members, in_turn: true, .. } => members.as_array(),
            _ => None,
        }
    }

    /// Where it has rows of `stored`, which lies in a file as it is, or transposed.
    pub fn runs_of(&self, stored: &Self) -> Vec<Run> {
        let whole = |from| Run { first: 0, step: 1, count: self.rows, from };
        let moved = |part: &Self, first: usize, step: usize| {
            let runs = part.runs_of(stored).into_iter();
            runs.map(move |run| Run { first: first + step * run.first, step: step * run.step, ..run })
        };
        match (&*self.recipe, &*stored.recipe) {
            _ if self == stored => vec![whole(0)],
            (WeightRecipe::Stored(own), WeightRecipe::Stored(all)) if self.cols == stored.cols => {
                Vec::from_iter(own.start_in(all).map(|start| whole((start / self.row_bytes() as u64) as usize)))
            }
            (WeightRecipe::Convert(source, _) | WeightRecipe::Mixed { as_floats: source, .. }, _) => {
                source.runs_of(stored)
            }
            (WeightRecipe::Interleave([even, odd]), _) => moved(even, 0, 2).chain(moved(odd, 1, 2)).collect(),
            (WeightRecipe::Stack(parts), _) => {
                let firsts = parts.iter().scan(0, |end, part| Some(std::mem::replace(end, *end + part.rows)));
                parts.iter().zip(firsts).flat_map(|(part, first)| moved(part, first, 1)).collect()
            }
            _ => Vec::new(),
        }
    }
}
