//! Puts special tokens around a text or a pair of texts, and truncates them as Hugging Face's tokenizers do.

use super::Tokenizer;

/// The special tokens of a pair of texts.
#[derive(Default)]
pub struct PairFrame {
    /// Before, between and after them.
    pub around: [Vec<u32>; 3],
    /// Whether the second text, and what follows it, has the token type 1.
    pub is_typed: bool,
}

impl PairFrame {
    pub fn bert(cls: u32, sep: u32) -> Self {
        Self { around: [vec![cls], vec![sep], vec![sep]], is_typed: true }
    }

    pub fn roberta(cls: u32, sep: u32) -> Self {
        Self { around: [vec![cls], vec![sep, sep], vec![sep]], is_typed: false }
    }
}

/// One input of an encoder.
pub struct Encoding {
    pub ids: Vec<u32>,
    /// How many of them have the token type 0. The others have 1.
    pub first_type: usize,
}

impl From<Vec<u32>> for Encoding {
    fn from(ids: Vec<u32>) -> Self {
        Self { first_type: ids.len(), ids }
    }
}

#[derive(Clone, Copy)]
pub struct Truncation {
    /// The most that are left, with the special ones.
    pub tokens: usize,
    /// Whether a text loses its start, and not its end.
    pub is_left: bool,
}

impl Truncation {
    pub const NONE: Self = Self { tokens: usize::MAX, is_left: false };

    /// As much of `text` as could matter, so that the rest of a huge one is not tokenized.
    pub fn clip(self, text: &str) -> &str {
        let most = crate::most_bytes(self.tokens);
        match self.is_left {
            true => &text[text.ceil_char_boundary(text.len().saturating_sub(most))..],
            false => &text[..text.floor_char_boundary(most)],
        }
    }

    fn keep(self, ids: &[u32], most: usize) -> &[u32] {
        let kept = ids.len().min(most);
        if self.is_left { &ids[ids.len() - kept..] } else { &ids[..kept] }
    }

    fn room(self, special: &[Vec<u32>]) -> usize {
        self.tokens.saturating_sub(special.iter().map(Vec::len).sum())
    }
}

impl Tokenizer {
    /// Between the special tokens that the tokenizer puts around a whole text.
    pub fn frame(&self, ids: &[u32], truncation: Truncation) -> Vec<u32> {
        let [before, after] = &self.parts.frame;
        [before, truncation.keep(ids, truncation.room(&self.parts.frame)), after].concat()
    }

    /// The longer text is truncated first.
    pub fn frame_pair(&self, first: &[u32], second: &[u32], truncation: Truncation) -> Encoding {
        let PairFrame { around, is_typed } = &self.parts.pair;
        let room = truncation.room(around);
        let for_shorter = first.len().min(second.len()).min(room / 2);
        let for_first = if first.len() <= second.len() { for_shorter } else { room - for_shorter };
        let first = truncation.keep(first, for_first);
        let second = truncation.keep(second, room - first.len());
        let [before, between, after] = around;
        let ids = [before, first, between, second, after].concat();
        let typed = if *is_typed { second.len() + after.len() } else { 0 };
        Encoding { first_type: ids.len() - typed, ids }
    }
}
