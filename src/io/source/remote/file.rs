//! Serves any range from whole chunks, and keeps a few fetches going ahead of the reader.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::future::{poll_fn, ready};
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use futures::future::{FutureExt, LocalBoxFuture, Shared};
use lanecast_base::{Result, error};

use super::checksum::Checksum;
use super::{FileChunk, Origin};
use crate::source::File;
use crate::source::cache::CHUNK;

const CHUNKS_AHEAD: usize = 2;

type ChunkFetch = Shared<LocalBoxFuture<'static, Result<FileChunk>>>;

pub struct RemoteFile {
    origin: Rc<Origin>,
    /// Chunks that were announced and not yet asked for.
    expected: RefCell<BTreeSet<u64>>,
    ahead: RefCell<HashMap<u64, ChunkFetch>>,
    /// Until the file is known to have it.
    checksum: RefCell<Option<Checksum>>,
}

impl RemoteFile {
    pub fn new(origin: Origin, sha256: Option<String>) -> Self {
        let checksum = sha256.map(Checksum::new).into();
        Self { origin: Rc::new(origin), expected: RefCell::default(), ahead: RefCell::default(), checksum }
    }

    async fn chunk(&self, index: u64) -> Result<FileChunk> {
        let client = &self.origin.client;
        let path = self.origin.path(index);
        self.expected.borrow_mut().remove(&index);
        let chunk = match client.recall(&path) {
            Some(chunk) => self.beside_those_ahead(ready(chunk)).await,
            None => self.fetch(index).await?,
        };
        client.remember(path, chunk.clone());
        self.check(index, &chunk).await?;
        Ok(chunk)
    }

    async fn check(&self, index: u64, chunk: &[u8]) -> Result<()> {
        let verdict = self.checksum.borrow_mut().as_mut().and_then(|it| it.add(index, chunk, self.size()));
        match verdict {
            Some(true) => self.origin.record(self.checksum.take().map(|it| it.expected)).await,
            Some(false) => {
                self.origin.forget().await;
                return Err(self.mismatch());
            }
            None => {}
        }
        Ok(())
    }

    fn mismatch(&self) -> lanecast_base::Error {
        error!(Network, "{} does not have the SHA-256 that the Hub gives; load it again", self.name())
    }

    async fn fetch(&self, index: u64) -> Result<FileChunk> {
        let start = |index| self.origin.clone().chunk(index).boxed_local().shared();
        let wanted = self.ahead.borrow_mut().remove(&index).unwrap_or_else(|| start(index));
        while self.ahead.borrow().len() < CHUNKS_AHEAD {
            let Some(next) = self.expected.borrow().range(index..).next().copied() else { break };
            self.expected.borrow_mut().remove(&next);
            self.ahead.borrow_mut().entry(next).or_insert_with(|| start(next));
        }
        self.beside_those_ahead(wanted).await
    }

    /// There is no executor to spawn on, so the fetches ahead advance at each read, and while one is awaited.
    async fn beside_those_ahead<T>(&self, mut wanted: impl Future<Output = T> + Unpin) -> T {
        let mut others: Vec<_> = self.ahead.borrow().values().cloned().map(FutureExt::fuse).collect();
        poll_fn(|context| {
            let outcome = wanted.poll_unpin(context);
            others.iter_mut().for_each(|other| _ = other.poll_unpin(context));
            outcome
        })
        .await
    }
}

#[async_trait(?Send)]
impl File for RemoteFile {
    fn name(&self) -> &str {
        &self.origin.name
    }

    fn size(&self) -> u64 {
        self.origin.size().unwrap_or(0)
    }

    fn model(&self) -> String {
        self.origin.client.model.clone()
    }

    /// It is what the weight cache goes by.
    fn version(&self) -> Option<String> {
        Some(format!("{} {}", self.origin.path(0), self.size()))
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut data = Vec::with_capacity((range.end - range.start) as usize);
        for index in chunks_of(&range) {
            let start = index * CHUNK;
            let part = range.start.saturating_sub(start) as usize..(range.end - start).min(CHUNK) as usize;
            data.extend(&self.chunk(index).await?[part]);
        }
        Ok(data)
    }

    fn expect(&self, range: Range<u64>) {
        self.expected.borrow_mut().extend(chunks_of(&range));
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        for index in chunks_of(&range) {
            self.chunk(index).await?;
        }
        Ok(())
    }

    async fn forget(&self) {
        self.origin.forget().await;
    }

    async fn verify(&self) -> Result<()> {
        let next = || self.checksum.borrow().as_ref().map(|checksum| checksum.next * CHUNK);
        let Some(start) = next() else { return Ok(()) };
        // A file that was hardly used, such as an unwanted encoder's, is not fetched only to be checked.
        if start < self.size() && 2 * self.origin.client.cache.chunk_bytes(&self.origin.folder).await >= self.size() {
            self.expect(start..self.size());
            // The model has all that it needs, so with no network the check is left to a later load.
            _ = self.prefetch(start..self.size()).await;
        }
        if next().is_some_and(|end| end >= self.size() && end > 0) { Err(self.mismatch()) } else { Ok(()) }
    }

    async fn keep(&self) {
        self.origin.keep().await;
    }
}

fn chunks_of(range: &Range<u64>) -> Range<u64> {
    if range.is_empty() { 0..0 } else { range.start / CHUNK..range.end.div_ceil(CHUNK) }
}
