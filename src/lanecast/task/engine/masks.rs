//! Helps the device guess what the host will choose under a grammar.
//!
//! The host knows the grammar's mask only up to the last token that it has read. That mask is exact for a step that
//! follows at once. For later ones it is a fair guess only if it is loose, as within a string, where it stays the same
//! for many tokens. Even then a model that keeps to the grammar by itself does better with none, since it would rule
//! out what follows the string.

use lanecast_backend::TensorMap;
use lanecast_ir::names::ALLOWED_TOKENS;

use super::ReplySettings;
use super::drafts::Mean;

pub struct Masks {
    /// What the device has. It is empty while that uses none.
    given: Vec<u32>,
    /// Whether the device has broken a loose mask.
    strays: bool,
    /// How often the device has guessed right, under a tight mask and under a loose one.
    agreement: [Mean; 2],
    is_loose: bool,
}

impl Default for Masks {
    fn default() -> Self {
        Self {
            given: Vec::new(),
            strays: false,
            agreement: [0.7, 0.95].map(|prior| Mean::new(prior, 4.0)),
            is_loose: true,
        }
    }
}

impl Masks {
    pub fn is_loose(allowed: &[u32]) -> bool {
        4 * allowed.iter().map(|bits| bits.count_ones() as usize).sum::<usize>() >= 32 * allowed.len()
    }

    /// The chance that the device's next guess is right.
    pub fn agreement(&self) -> f32 {
        self.agreement[usize::from(self.is_loose)].value
    }

    pub fn learn(&mut self, was_loose: bool, agrees: bool) {
        self.strays |= was_loose && self.is_loose && !agrees;
        self.agreement[usize::from(was_loose)].add(agrees.into());
        self.is_loose = was_loose;
    }

    /// What a step must be given. The mask `is_exact` if it is that of the step's one result.
    pub fn inputs(&mut self, allowed: &[u32], is_exact: bool, settings: &ReplySettings) -> TensorMap {
        let wanted = if is_exact || self.strays && Self::is_loose(allowed) { allowed } else { &[] };
        if wanted == self.given {
            return TensorMap::new();
        }
        self.given = wanted.into();
        if wanted.is_empty() { settings.encode(false) } else { settings.encode(true).with(ALLOWED_TOKENS, wanted) }
    }
}
