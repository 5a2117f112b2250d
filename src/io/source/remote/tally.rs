//! Reports the bytes of one file as they arrive, each once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use lanecast_base::{Reporter, Result};

use crate::source::ResponseBody;

/// A file is reported in at most so many steps, of at least so many bytes.
const MOST_STEPS: u64 = 4096;
const LEAST_STEP: u64 = 64 << 10;

pub struct Tally {
    reporter: Reporter,
    /// Zero until it is known. Until then nothing counts, and a chunk counts when it is read from the cache.
    size: Cell<u64>,
    /// The chunks that have been counted to their end.
    counted: RefCell<BTreeSet<u64>>,
}

impl Tally {
    pub fn new(reporter: Reporter) -> Self {
        Self { reporter, size: Cell::new(0), counted: RefCell::default() }
    }

    pub fn expect(&self, size: u64) {
        if self.size.get() == 0 {
            self.size.set(size);
            self.reporter.found_file(size);
        }
    }

    /// As `ResponseBody::fill`, for chunk `index`.
    pub async fn fill(&self, body: &mut dyn ResponseBody, index: u64, data: &mut Vec<u8>, length: usize) -> Result<()> {
        let step = (self.size.get() / MOST_STEPS).max(LEAST_STEP);
        loop {
            let before = data.len();
            let wanted = (before as u64 + step).min(length as u64) as usize;
            let outcome = body.fill(data, wanted).await;
            if self.size.get() > 0 && !self.counted.borrow().contains(&index) {
                self.reporter.received((data.len() - before) as u64, true);
            }
            if outcome.is_err() || data.len() < wanted || wanted == length {
                return outcome;
            }
        }
    }

    /// A chunk is whole, with so many bytes that came from the cache.
    pub fn complete(&self, index: u64, cached: usize) {
        if self.size.get() > 0 && self.counted.borrow_mut().insert(index) {
            self.reporter.received(cached as u64, false);
        }
    }
}
