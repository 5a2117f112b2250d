//! The examples that an adapter is trained on, and the order in which it meets them.

use std::ops::Range;

use lanecast_backend::TensorMap;
use lanecast_base::{Result, ensure, sort};
use lanecast_ir::{Bindings, names};

use super::graph::{self, LABELS, POSITIONS, ROWS};

/// By default a twentieth of the examples is held out, up to this many.
const MOST_HELD_OUT: usize = 64;

pub struct Dataset {
    pub examples: Vec<Example>,
    /// Of what its lines say, however they are saved.
    pub digest: String,
}

/// One sequence.
pub struct Example {
    /// Counted from one.
    pub line: usize,
    pub tokens: Vec<u32>,
    /// The tokens that count in the loss. The first is never among them.
    pub trained: Vec<Range<usize>>,
}

impl Example {
    pub fn trained_tokens(&self) -> usize {
        self.trained.iter().map(Range::len).sum()
    }

    /// Its last token is only a label.
    pub(super) fn sizes(&self, vocabulary: usize) -> Bindings {
        graph::sizes(self.tokens.len() - 1, self.trained_tokens(), vocabulary)
    }

    pub(super) fn add_to(&self, inputs: TensorMap, at: Bindings) -> TensorMap {
        let [tokens, chunks, rows, ..] = at.free;
        let mut positions = vec![0; chunks * rows];
        let mut labels = vec![-1; chunks * rows];
        let mut places = vec![-1; tokens];
        for (row, token) in self.trained.iter().cloned().flatten().enumerate() {
            positions[row] = token as i32 - 1;
            labels[row] = self.tokens[token] as i32;
            places[token - 1] = row as i32;
        }
        let inputs = inputs.with(names::TOKENS, &self.tokens[..tokens]);
        inputs.with(POSITIONS, &positions).with(LABELS, &labels).with(ROWS, &places)
    }
}

/// SplitMix64. A checkpoint counts on these numbers, so they are no library's.
pub struct Random(u64);

impl Random {
    /// Each `stream` has numbers of its own.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(Self(seed).next() ^ Self(!stream).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From -1 to 1.
    pub fn uniform(&mut self) -> f32 {
        (self.next() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    fn permutation(mut self, count: usize) -> Vec<usize> {
        let keys: Vec<_> = (0..count).map(|_| self.next()).collect();
        sort::indices(count, &|a, b| keys[a].cmp(&keys[b]))
    }
}

/// The streams of random numbers. Each pass over the examples has one, from the last on.
pub const START_STREAM: u64 = 0;
const HELD_OUT_STREAM: u64 = 1;
const PASS_STREAMS: u64 = 2;

pub struct Batches {
    pub examples: Vec<Example>,
    pub held_out: Vec<Example>,
    pub size: usize,
    seed: u64,
    /// A pass over the examples, and their order in it.
    pass: (u64, Vec<usize>),
}

impl Batches {
    pub fn new(all: Vec<Example>, held_out: Option<usize>, size: usize, seed: u64) -> Result<Self> {
        let count = all.len();
        let wanted = held_out.unwrap_or((count / 20).min(MOST_HELD_OUT));
        ensure!(wanted < count, InvalidArgument, "{wanted} of {count} examples cannot be held out");
        let mut places = Random::new(seed, HELD_OUT_STREAM).permutation(count).into_iter();
        let (held_out, examples) = all.into_iter().partition(|_| places.next() < Some(wanted));
        Ok(Self { examples, held_out, size: size.min(count - wanted), seed, pass: (u64::MAX, Vec::new()) })
    }

    /// The indices of a step's examples.
    pub fn at(&mut self, step: usize) -> Vec<usize> {
        let count = self.examples.len();
        let first = step as u64 * self.size as u64;
        let indices = (first..first + self.size as u64).map(|place| {
            let pass = place / count as u64;
            if self.pass.0 != pass {
                self.pass = (pass, Random::new(self.seed, PASS_STREAMS + pass).permutation(count));
            }
            self.pass.1[(place % count as u64) as usize]
        });
        indices.collect()
    }
}
