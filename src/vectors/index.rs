//! Keeps a table in step with its log.

use std::rc::Rc;

use lanecast_base::{Error, Result, ensure, error};
use lanecast_io::source::File;

use crate::filter::Filter;
use crate::format::{Kind, PUT_BYTES, Put, Reader, Record, Writer, check_id, check_metadata};
use crate::gpu::Mirror;
use crate::kernel::best_isa;
use crate::search::{Query, search};
use crate::table::Table;
use crate::{Draft, Gpu, Log, Match, Settings, Sink, Wanted};

/// As a snapshot counts them. A wasm module has 4 GiB, and a row's number 32 bits.
const MAX_BYTES: u64 = if cfg!(target_arch = "wasm32") { 2 << 30 } else { 64 << 30 };

/// Opening a commit takes about as long as reading this many bytes.
const COMMIT_COST: u64 = 64 << 10;

/// What a log may cost besides twice its entries, so that a small one is not compacted at every change.
const SLACK: u64 = 2 << 20;

pub struct Item {
    pub id: String,
    pub vector: Vec<f32>,
    /// JSON, or empty.
    pub metadata: String,
}

/// Entries to add. They are asked for one at a time, so they need not all be in this memory, and may be asked for again.
pub trait Items {
    fn count(&self) -> usize;
    fn get(&self, index: usize) -> Item;
}

#[derive(Clone, Copy)]
enum Change<'a> {
    Add(&'a dyn Items),
    Remove(&'a [String]),
    /// The entries of a snapshot, as a commit of this kind.
    Import(&'a Rc<dyn File>, Kind),
}

/// The commits that the table holds.
#[derive(Clone, Copy, Default)]
struct Position {
    snapshot: u64,
    last: u64,
    /// Of reading them all, in bytes.
    cost: u64,
}

pub struct Index {
    log: Box<dyn Log>,
    table: Table,
    mirror: Mirror,
    /// `None` if the table must be read anew.
    position: Option<Position>,
}

impl Index {
    pub async fn open(log: Box<dyn Log>, wanted: Wanted, gpu: Option<Box<dyn Gpu>>) -> Result<Self> {
        if newest(&*log).await?.is_none() {
            let mut empty = Vec::new();
            Writer::new(&mut empty, wanted.for_new_index(log.name())?, Kind::Snapshot).finish().await?;
            log.create(&empty).await?;
        }
        let (_, settings) = last_snapshot(&*log).await?;
        wanted.check(log.name(), settings)?;
        let table = Table::new(settings, best_isa());
        let mut index = Self { mirror: Mirror::new(gpu, &table), log, table, position: None };
        index.refresh().await?;
        Ok(index)
    }

    pub fn settings(&self) -> Settings {
        self.table.settings
    }

    /// As of the last call.
    pub fn count(&self) -> usize {
        self.table.count()
    }

    /// `filter` is JSON.
    pub async fn search(&mut self, vector: &[f32], k: usize, filter: Option<&str>) -> Result<Vec<Match>> {
        let query = Query::new(&self.table, vector)?;
        let filter = Filter::parse(filter)?;
        self.refresh().await?;
        self.mirror.multiply(&self.table, &query.direction).await?;
        search(&self.table, &self.mirror, &query, k, &filter)
    }

    pub async fn ids(&mut self, filter: Option<&str>) -> Result<Vec<String>> {
        let filter = Filter::parse(filter)?;
        self.refresh().await?;
        let labels = (0..self.count()).map(|row| self.table.labels.get(row));
        Ok(labels.filter(|(_, metadata)| filter.accepts(metadata)).map(|(id, _)| id.into()).collect())
    }

    pub async fn export(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.refresh().await?;
        self.table.write_snapshot(sink).await
    }

    pub async fn add(&mut self, items: &dyn Items) -> Result<()> {
        if items.count() == 0 { Ok(()) } else { self.commit(Change::Add(items)).await }
    }

    /// Gives how many of them there were.
    pub async fn remove(&mut self, mut ids: Vec<String>) -> Result<usize> {
        self.refresh().await?;
        ids.retain(|id| self.table.labels.find(id).is_some());
        ids.sort_unstable();
        ids.dedup();
        if !ids.is_empty() {
            self.commit(Change::Remove(&ids)).await?;
        }
        Ok(ids.len())
    }

    /// Adds a snapshot's entries, or with `replace` keeps only those.
    pub async fn import(&mut self, snapshot: Rc<dyn File>, replace: bool) -> Result<()> {
        self.commit(Change::Import(&snapshot, if replace { Kind::Snapshot } else { Kind::Change })).await
    }

    /// Reads the commits that it has not seen.
    async fn refresh(&mut self) -> Result<Position> {
        loop {
            let (seen, next) = match self.position {
                Some(seen) => (seen, seen.last + 1),
                None => (Position::default(), last_snapshot(&*self.log).await?.0),
            };
            let Some(file) = self.log.open(next).await? else {
                if self.position.is_some() && self.log.open(seen.last).await?.is_some() {
                    return Ok(seen);
                }
                self.position = None;
                continue;
            };
            self.position = None;
            let cost = file.size() + COMMIT_COST;
            let applied = self.apply(file).await;
            self.position = unless_gone(&*self.log, next, applied).await?.map(|kind| match kind {
                Kind::Snapshot => Position { snapshot: next, last: next, cost },
                Kind::Change => Position { last: next, cost: seen.cost + cost, ..seen },
            });
        }
    }

    async fn apply(&mut self, file: Rc<dyn File>) -> Result<Kind> {
        let mut reader = Reader::open(file.clone()).await?;
        self.check_settings(&*file, reader.settings)?;
        if reader.kind == Kind::Snapshot {
            self.table = Table::new(self.table.settings, self.table.isa);
        }
        while let Some(block) = reader.block().await? {
            let mut rest = &block[..];
            while let Some(record) = reader.record(&mut rest)? {
                self.table.apply(record)?;
            }
        }
        Ok(reader.kind)
    }

    fn check_settings(&self, file: &dyn File, theirs: Settings) -> Result<()> {
        let own = self.settings();
        ensure!(theirs == own, InvalidArgument, "{} has {theirs}, but this index has {own}", file.name());
        Ok(())
    }

    async fn commit(&mut self, change: Change<'_>) -> Result<()> {
        loop {
            let start = self.refresh().await?;
            let Some(mut draft) = self.log.draft(start.last).await? else {
                self.overtaken(start).await?;
                continue;
            };
            let is_published = match self.write(change, &mut *draft).await {
                Ok(()) => self.publish(&mut *draft, start).await,
                Err(error) => Err(error),
            };
            draft.close().await;
            if is_published? {
                return self.compact().await;
            }
        }
    }

    async fn write(&self, change: Change<'_>, sink: &mut dyn Sink) -> Result<()> {
        let settings = self.settings();
        let kind = if let Change::Import(_, kind) = change { kind } else { Kind::Change };
        let mut writer = Writer::new(sink, settings, kind);
        let mut bytes = if kind == Kind::Change { self.table.bytes() } else { 0 };
        match change {
            Change::Add(items) => {
                self.check_room(items.count() as u64 * settings.row_bytes() as u64)?;
                for index in 0..items.count() {
                    let Item { id, vector, metadata } = items.get(index);
                    let encoded = check_id(&id).and(check_metadata(&metadata)).and_then(|()| settings.encode(&vector));
                    let (scale, codes) = encoded.map_err(|error| error.within(format_args!("entry {index}")))?;
                    bytes += (PUT_BYTES + id.len() + metadata.len() + codes.len()) as u64;
                    self.check_room(bytes)?;
                    writer.put(Put { id: &id, metadata: &metadata, scale, codes: &codes }).await?;
                }
            }
            Change::Remove(ids) => {
                for id in ids {
                    writer.remove(id).await?;
                }
            }
            Change::Import(file, _) => {
                let mut reader = Reader::of_snapshot(file.clone()).await?;
                self.check_settings(&**file, reader.settings)?;
                self.check_room(bytes + file.size())?;
                while let Some(block) = reader.block().await? {
                    let mut rest = &block[..];
                    while let Some(Record::Put(put, _)) = reader.record(&mut rest)? {
                        writer.put(put).await?;
                    }
                }
            }
        }
        writer.finish().await
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let name = self.log.name();
        ensure!(bytes <= MAX_BYTES, OutOfMemory, "the index {name} would pass its limit of {MAX_BYTES} bytes");
        Ok(())
    }

    /// Puts a draft after whatever others have committed meanwhile. `false` if it must be written again.
    async fn publish(&mut self, draft: &mut dyn Draft, start: Position) -> Result<bool> {
        let mut after = start;
        while after.snapshot == start.snapshot {
            if draft.publish(after.last).await? {
                return Ok(true);
            }
            after = self.overtaken(after).await?;
        }
        Ok(false)
    }

    /// Reads the commit that has taken the next number.
    async fn overtaken(&mut self, before: Position) -> Result<Position> {
        let now = self.refresh().await?;
        if now.last == before.last { Err(missing(&*self.log, before.last + 1)) } else { Ok(now) }
    }

    /// Replaces the commits with one snapshot once they cost twice as much, which keeps a change amortized.
    ///
    /// Every writer waits here until one has succeeded, so none can hold it up for ever.
    async fn compact(&mut self) -> Result<()> {
        let mut position = self.refresh().await?;
        while position.cost > 2 * self.table.bytes() + SLACK {
            let cost = self.table.bytes();
            let next = position.last + 1;
            position = match self.commit_snapshot(position.last).await {
                Ok(true) => Position { snapshot: next, last: next, cost },
                Ok(false) => self.overtaken(position).await?,
                // The change is safe without it. On a full disk, the next try waits as long as this one has.
                Err(_) => Position { cost, ..position },
            };
            self.position = Some(position);
        }
        if position.snapshot == position.last {
            // What is left goes after the next snapshot.
            _ = self.remove_before(position.snapshot).await;
        }
        Ok(())
    }

    async fn commit_snapshot(&self, after: u64) -> Result<bool> {
        let Some(mut draft) = self.log.draft(after).await? else { return Ok(false) };
        let is_published = match self.table.write_snapshot(&mut *draft).await {
            Ok(()) => draft.publish(after).await,
            Err(error) => Err(error),
        };
        draft.close().await;
        is_published
    }

    async fn remove_before(&self, snapshot: u64) -> Result<()> {
        let mut numbers = self.log.list().await?;
        numbers.sort_unstable();
        for number in numbers.into_iter().take_while(|&number| number < snapshot) {
            self.log.remove(number).await?;
        }
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn parts(&mut self) -> (&mut Table, &mut Mirror) {
        (&mut self.table, &mut self.mirror)
    }
}

fn missing(log: &dyn Log, number: u64) -> Error {
    error!(InvalidIndex, "the index {} is damaged: its commit {number} is missing", log.name())
}

async fn newest(log: &dyn Log) -> Result<Option<u64>> {
    Ok(log.list().await?.into_iter().max())
}

/// `None` in place of the error of a commit that was removed while it was read.
async fn unless_gone<T>(log: &dyn Log, number: u64, read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(_) if log.open(number).await?.is_none() => Ok(None),
        read => read.map(Some),
    }
}

/// Its number, and the index's settings.
async fn last_snapshot(log: &dyn Log) -> Result<(u64, Settings)> {
    loop {
        let listed = newest(log).await?;
        let mut number = listed.unwrap_or_default();
        while let Some(file) = log.open(number).await? {
            match unless_gone(log, number, Reader::open(file).await).await? {
                Some(Reader { kind: Kind::Snapshot, settings, .. }) => return Ok((number, settings)),
                Some(_) => number = number.wrapping_sub(1),
                None => break,
            }
        }
        // Otherwise a newer snapshot has replaced it.
        if newest(log).await? == listed {
            ensure!(listed.is_some(), NotFound, "the index {} has been deleted", log.name());
            return Err(missing(log, number));
        }
    }
}
