//! A range of a file.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;

use lanecast_base::Result;

use crate::source::{Bytes, File};

/// Bytes that are known to lie within their file.
#[derive(Clone)]
pub struct Span {
    file: Rc<dyn File>,
    range: Range<u64>,
}

impl Span {
    pub fn new(file: &Rc<dyn File>, offset: u64, length: u64) -> Result<Self> {
        Ok(Self { file: file.clone(), range: file.range(offset, length)? })
    }

    pub fn of_bytes(data: Vec<u8>) -> Self {
        Self { range: 0..data.len() as u64, file: Rc::new(Bytes { name: "a constant".into(), data }) }
    }

    pub(super) fn part(&self, start: u64, length: u64) -> Result<Self> {
        Self::new(&self.file, self.range.start + start, length)
    }

    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// If it is a part of `whole`.
    pub(super) fn start_in(&self, whole: &Self) -> Option<u64> {
        let is_within = self.identity().0 == whole.identity().0 && self.range.end <= whole.range.end;
        self.range.start.checked_sub(whole.range.start).filter(|_| is_within)
    }

    /// Reads `rows` of a table whose rows have `row_bytes`.
    pub async fn read(&self, rows: &Range<usize>, row_bytes: usize) -> Result<Vec<u8>> {
        self.file.read(self.range.start + rows.start as u64 * row_bytes as u64, rows.len() * row_bytes).await
    }

    /// Orders spans as their bytes lie in the files.
    pub fn position(&self) -> (&str, u64) {
        (self.file.name(), self.range.start)
    }

    pub fn expect(&self) {
        self.file.expect(self.range.clone());
    }

    pub async fn prefetch(&self) -> Result<()> {
        self.file.prefetch(self.range.clone()).await
    }

    fn identity(&self) -> (*const (), &Range<u64>) {
        (Rc::as_ptr(&self.file).cast(), &self.range)
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Span {}

impl Hash for Span {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
