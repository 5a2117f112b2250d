//! A log in memory. Each of its steps lets other writers run, and any one can be made to fail.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use async_trait::async_trait;
use lanecast_base::{Result, ensure, error};
use lanecast_io::source::File;

use crate::{Draft, Log, Sink};

#[derive(Default)]
pub struct Disk {
    pub commits: RefCell<BTreeMap<u64, Vec<u8>>>,
    pub steps: Cell<usize>,
    pub failing_steps: RefCell<Range<usize>>,
    /// A larger file does not fit.
    pub room: Cell<Option<usize>>,
    pub bytes_written: Cell<usize>,
    pub bytes_read: Cell<usize>,
}

#[derive(Clone, Default)]
pub struct MemoryLog(pub Rc<Disk>);

impl MemoryLog {
    async fn step(&self) -> Result<()> {
        let mut has_waited = false;
        std::future::poll_fn(|context| {
            context.waker().wake_by_ref();
            if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let step = self.0.steps.replace(self.0.steps.get() + 1);
        ensure!(!self.0.failing_steps.borrow().contains(&step), Io, "step {step} has failed");
        Ok(())
    }

    pub fn copy(&self) -> Self {
        Self(Rc::new(Disk { commits: self.0.commits.clone(), ..Disk::default() }))
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.0.commits.borrow().values().map(Vec::len).collect()
    }
}

#[async_trait(?Send)]
impl Log for MemoryLog {
    fn name(&self) -> &str {
        "memory"
    }

    async fn list(&self) -> Result<Vec<u64>> {
        self.step().await?;
        Ok(self.0.commits.borrow().keys().rev().copied().collect())
    }

    async fn create(&self, snapshot: &[u8]) -> Result<()> {
        self.step().await?;
        if self.sizes().is_empty() {
            self.0.commits.borrow_mut().insert(7, snapshot.into());
        }
        Ok(())
    }

    async fn open(&self, number: u64) -> Result<Option<Rc<dyn File>>> {
        self.step().await?;
        let size = self.0.commits.borrow().get(&number).map(Vec::len);
        Ok(size.map(|size| Rc::new(Commit { log: self.clone(), number, size }) as _))
    }

    async fn draft(&self, after: u64) -> Result<Option<Box<dyn Draft>>> {
        self.step().await?;
        let draft = MemoryDraft { log: self.clone(), within: after, bytes: Vec::new() };
        Ok(self.0.commits.borrow().contains_key(&after).then(|| Box::new(draft) as _))
    }

    async fn remove(&self, number: u64) -> Result<()> {
        self.step().await?;
        self.0.commits.borrow_mut().remove(&number);
        Ok(())
    }
}

/// As in Node, it cannot be read once it is removed.
struct Commit {
    log: MemoryLog,
    number: u64,
    size: usize,
}

#[async_trait(?Send)]
impl File for Commit {
    fn name(&self) -> &str {
        "a commit"
    }

    fn size(&self) -> u64 {
        self.size as u64
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        self.log.step().await?;
        let commits = self.log.0.commits.borrow();
        let bytes = commits.get(&self.number).ok_or_else(|| error!(Io, "it is gone"))?;
        self.log.0.bytes_read.update(|count| count + (range.end - range.start) as usize);
        Ok(bytes[range.start as usize..range.end as usize].into())
    }
}

struct MemoryDraft {
    log: MemoryLog,
    within: u64,
    bytes: Vec<u8>,
}

#[async_trait(?Send)]
impl Sink for MemoryDraft {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.log.step().await?;
        self.log.0.bytes_written.update(|count| count + bytes.len());
        self.bytes.extend(bytes);
        ensure!(self.log.0.room.get().is_none_or(|room| self.bytes.len() <= room), Io, "the disk is full");
        Ok(())
    }
}

#[async_trait(?Send)]
impl Draft for MemoryDraft {
    async fn publish(&mut self, after: u64) -> Result<bool> {
        self.log.step().await?;
        let mut commits = self.log.0.commits.borrow_mut();
        if !commits.contains_key(&self.within) || !commits.contains_key(&after) {
            return Ok(false);
        }
        self.within = after;
        if commits.contains_key(&(after + 1)) {
            return Ok(false);
        }
        commits.insert(after + 1, std::mem::take(&mut self.bytes));
        Ok(true)
    }

    async fn close(self: Box<Self>) {}
}
