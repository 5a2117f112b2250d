//! The one format of snapshots and commits: a header, and blocks of records. docs/vectors.md specifies it.

use std::rc::Rc;

use async_trait::async_trait;
use crc32fast::Hasher;
use lanecast_base::{Error, Result, ensure, error};
use lanecast_io::source::File;

use crate::vector::Factors;
use crate::{Metric, Settings, Storage};

const MAGIC: &[u8; 8] = b"LANEVECS";
const VERSION: u32 = 1;

/// After the magic and the version.
const REST_OF_HEADER: usize = 8;

const MAX_ID: usize = 1024;
const MAX_METADATA: usize = 1 << 20;
const MAX_BLOCK: usize = 2 << 20;

/// A writer ends a block once it has this many bytes.
const BLOCK: usize = 128 << 10;

/// So that the small fields around a block need no reads of their own.
const READ_AHEAD: u64 = 64;

const PUT: u8 = 1;
const REMOVE: u8 = 2;

/// What a put has besides its id, metadata and codes.
pub const PUT_BYTES: usize = 11;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// All that an index holds.
    Snapshot = 0,
    /// What has changed since the commit before it.
    Change = 1,
}

pub struct Put<'a> {
    pub id: &'a str,
    /// JSON, or empty.
    pub metadata: &'a str,
    pub scale: f32,
    pub codes: &'a [u8],
}

pub enum Record<'a> {
    Put(Put<'a>, Factors),
    Remove(&'a str),
}

pub fn check_id(id: &str) -> Result<()> {
    let bytes = id.len();
    ensure!((1..=MAX_ID).contains(&bytes), InvalidArgument, "an id must have 1 to {MAX_ID} bytes, not {bytes}");
    Ok(())
}

pub fn check_metadata(metadata: &str) -> Result<()> {
    let bytes = metadata.len();
    ensure!(bytes <= MAX_METADATA, InvalidArgument, "the metadata has {bytes} bytes; the limit is {MAX_METADATA}");
    if bytes > 0 {
        let parsed = serde_json::from_str::<serde_json::Value>(metadata);
        parsed.map_err(|cause| error!(InvalidArgument, "the metadata is not valid JSON: {cause}"))?;
    }
    Ok(())
}

/// Takes a file a piece at a time.
#[async_trait(?Send)]
pub trait Sink {
    async fn write(&mut self, bytes: &[u8]) -> Result<()>;
}

#[async_trait(?Send)]
impl Sink for Vec<u8> {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.extend(bytes);
        Ok(())
    }
}

pub struct Writer<'a> {
    sink: &'a mut dyn Sink,
    checksum: Hasher,
    block: Vec<u8>,
    /// What the sink has yet to get.
    sealed: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn new(sink: &'a mut dyn Sink, settings: Settings, kind: Kind) -> Self {
        let mut writer = Self { sink, checksum: Hasher::new(), block: Vec::new(), sealed: Vec::new() };
        let dimensions = (settings.dimensions as u32).to_le_bytes();
        let choices = [settings.storage as u8, settings.metric as u8, kind as u8, 0];
        writer.seal(&[MAGIC, &VERSION.to_le_bytes(), &dimensions, &choices]);
        writer
    }

    fn seal(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.checksum.update(part);
            self.sealed.extend(*part);
        }
        self.sealed.extend(self.checksum.clone().finalize().to_le_bytes());
    }

    fn end_block(&mut self) {
        let block = std::mem::take(&mut self.block);
        self.seal(&[&(block.len() as u32).to_le_bytes(), &block]);
    }

    async fn start_record(&mut self, tag: u8, id: &str) -> Result<()> {
        if self.block.len() >= BLOCK {
            self.end_block();
            self.sink.write(&std::mem::take(&mut self.sealed)).await?;
        }
        self.block.push(tag);
        self.block.extend((id.len() as u16).to_le_bytes());
        self.block.extend(id.as_bytes());
        Ok(())
    }

    pub async fn put(&mut self, put: Put<'_>) -> Result<()> {
        self.start_record(PUT, put.id).await?;
        self.block.extend((put.metadata.len() as u32).to_le_bytes());
        self.block.extend(put.metadata.as_bytes());
        self.block.extend(put.scale.to_le_bytes());
        self.block.extend(put.codes);
        Ok(())
    }

    pub async fn remove(&mut self, id: &str) -> Result<()> {
        self.start_record(REMOVE, id).await
    }

    /// An empty block ends the file.
    pub async fn finish(mut self) -> Result<()> {
        if !self.block.is_empty() {
            self.end_block();
        }
        self.end_block();
        self.sink.write(&self.sealed).await
    }
}

/// The bytes of a file in their order, and their checksum so far.
struct Input {
    file: Rc<dyn File>,
    checksum: Hasher,
    position: u64,
    /// What has been read ahead is that from `taken` on.
    buffer: Vec<u8>,
    taken: usize,
}

impl Input {
    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        error!(InvalidIndex, "{} is damaged before byte {}: {problem}", self.file.name(), self.position)
    }

    async fn next(&mut self, count: usize) -> Result<&[u8]> {
        if self.buffer.len() - self.taken < count {
            let needed = self.file.range(self.position, count as u64)?;
            let end = self.file.size().min(needed.end + READ_AHEAD);
            self.buffer = Vec::new();
            self.taken = 0;
            self.buffer = self.file.read_within(needed.start..end).await?;
        }
        self.position += count as u64;
        self.taken += count;
        Ok(&self.buffer[self.taken - count..self.taken])
    }

    async fn take(&mut self, count: usize) -> Result<Vec<u8>> {
        let bytes = self.next(count).await?.to_vec();
        self.checksum.update(&bytes);
        Ok(bytes)
    }

    async fn number(&mut self) -> Result<u32> {
        Ok(word(&self.take(4).await?))
    }

    async fn verify(&mut self) -> Result<()> {
        let stored = word(self.next(4).await?);
        if stored == self.checksum.clone().finalize() { Ok(()) } else { Err(self.damaged("its checksum is wrong")) }
    }
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[0])
}

pub struct Reader {
    input: Input,
    pub settings: Settings,
    pub kind: Kind,
}

impl Reader {
    /// Reads the header.
    pub async fn open(file: Rc<dyn File>) -> Result<Self> {
        let name = file.name().to_owned();
        ensure!(file.size() > 0, EmptyFile, "{name} is empty");
        let mut input = Input { file, checksum: Hasher::new(), position: 0, buffer: Vec::new(), taken: 0 };
        let magic = input.take(input.file.size().min(MAGIC.len() as u64) as usize).await?;
        ensure!(MAGIC.starts_with(&magic), UnknownFormat, "{name} is not a snapshot of a vector index");
        let version = input.number().await?;
        ensure!(
            version <= VERSION,
            InvalidIndex,
            "{name} has version {version} of the format, and this lanecast reads version {VERSION}; use a newer one"
        );
        let header = input.take(REST_OF_HEADER).await?;
        input.verify().await?;
        let parsed = parse_header(&header).filter(|_| version == VERSION);
        let (settings, kind) = parsed.ok_or_else(|| input.damaged("its header is invalid"))?;
        Ok(Self { input, settings, kind })
    }

    pub async fn of_snapshot(file: Rc<dyn File>) -> Result<Self> {
        let reader = Self::open(file).await?;
        let name = reader.input.file.name();
        ensure!(reader.kind == Kind::Snapshot, InvalidIndex, "{name} is one change of an index, and not a snapshot");
        Ok(reader)
    }

    /// `None` at the file's end.
    pub async fn block(&mut self) -> Result<Option<Vec<u8>>> {
        let input = &mut self.input;
        let length = input.number().await? as usize;
        if length > MAX_BLOCK {
            return Err(input.damaged(format_args!("a block has {length} bytes, and the limit is {MAX_BLOCK}")));
        }
        let block = input.take(length).await?;
        input.verify().await?;
        let name = input.file.name();
        let size = input.file.size();
        ensure!(
            length > 0 || input.position == size,
            InvalidIndex,
            "{name} has {size} bytes, but ends after {}",
            input.position
        );
        Ok((length > 0).then_some(block))
    }

    /// Takes the first record off a block. `None` if that is empty.
    pub fn record<'a>(&self, block: &mut &'a [u8]) -> Result<Option<Record<'a>>> {
        if block.is_empty() {
            return Ok(None);
        }
        self.parse_record(block).map(Some).ok_or_else(|| self.input.damaged("a record is invalid"))
    }

    fn parse_record<'a>(&self, block: &mut &'a [u8]) -> Option<Record<'a>> {
        let head = block.split_off(..3)?;
        let id = str::from_utf8(block.split_off(..usize::from(u16::from_le_bytes([head[1], head[2]])))?).ok()?;
        check_id(id).ok()?;
        if head[0] != PUT {
            return (head[0] == REMOVE && self.kind == Kind::Change).then_some(Record::Remove(id));
        }
        let length = word(block.split_off(..4)?) as usize;
        let metadata = str::from_utf8(block.split_off(..length)?).ok()?;
        check_metadata(metadata).ok()?;
        let scale = f32::from_bits(word(block.split_off(..4)?));
        let codes = block.split_off(..self.settings.row_bytes())?;
        Some(Record::Put(Put { id, metadata, scale, codes }, self.settings.factors(scale, codes)?))
    }
}

fn parse_header(header: &[u8]) -> Option<(Settings, Kind)> {
    let &[.., storage, metric, kind, 0] = header else { return None };
    let settings = Settings {
        dimensions: word(header) as usize,
        storage: *[Storage::F32, Storage::Q8, Storage::Q4].get(usize::from(storage))?,
        metric: *[Metric::Cosine, Metric::Dot, Metric::Euclidean].get(usize::from(metric))?,
    };
    Some((settings.check().ok()?, *[Kind::Snapshot, Kind::Change].get(usize::from(kind))?))
}

/// Reads all of a snapshot, as an import does. It is the fuzzer's way in.
pub async fn check_snapshot(file: Rc<dyn File>) -> Result<()> {
    let mut reader = Reader::of_snapshot(file).await?;
    while let Some(block) = reader.block().await? {
        let mut rest = &block[..];
        while reader.record(&mut rest)?.is_some() {}
    }
    Ok(())
}
