//! Bytes by range, from wherever a model lives.
//!
//! The library does no I/O of its own: a [`Host`] brings HTTP and a store, and local files arrive
//! as a [`Folder`]. Offsets are `u64`, also in wasm.

mod cache;
mod catalog;
mod http;
mod hub;
mod identity;
mod location;
mod memory;
mod name;
pub mod prefixes;
mod reader;
mod remote;
mod retry;
mod text;
mod url;

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
pub use cache::{Cache, Store, TRAINING, crc32, digest};
pub use catalog::{CachedFile, CachedModel, CachedPrefix, cached_models, remove_cached, remove_prefixes};
pub use http::{Http, HttpRequest, HttpResponse, ResponseBody, STALL};
pub use hub::HubOptions;
pub use identity::Identity;
use lanecast_base::{Reporter, Result, ensure, error};
pub use location::{Location, has_tag, sibling};
pub use memory::MemoryStore;
pub use reader::HeaderReader;
pub use text::decode_text;

/// The most bytes of a config, a template or an index. Parsed, they may take twenty times as many.
pub const MAX_TEXT: u64 = 32 << 20;

/// What the platform lends to a load.
#[derive(Clone)]
pub struct Host {
    pub http: Rc<dyn Http>,
    pub store: Rc<dyn Store>,
    pub hub: HubOptions,
    pub reporter: Reporter,
}

#[async_trait(?Send)]
pub trait File {
    /// The name to use in messages.
    fn name(&self) -> &str;

    fn size(&self) -> u64;

    /// The name that the cache lists its model under.
    fn model(&self) -> String {
        self.name().into()
    }

    /// Something that changes whenever its bytes do. Without one, those must be read to tell.
    fn version(&self) -> Option<String> {
        None
    }

    /// Reads a range that lies within the file.
    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>>;

    /// Announces a range that will be read, so that a slow source can fetch ahead.
    fn expect(&self, _range: Range<u64>) {}

    /// Makes a later read of the range quick, if the source is slow.
    async fn prefetch(&self, _range: Range<u64>) -> Result<()> {
        Ok(())
    }

    /// Drops any cached copy, because the content proved unusable.
    async fn forget(&self) {}

    /// Fails if the file is not what its source lists. It may read what nobody has.
    async fn verify(&self) -> Result<()> {
        Ok(())
    }

    /// The model has loaded, so this version may replace an earlier one in the cache.
    async fn keep(&self) {}
}

impl dyn File {
    /// The `length` bytes at `offset`, if the file has them.
    pub fn range(&self, offset: u64, length: u64) -> Result<Range<u64>> {
        let name = self.name();
        let size = self.size();
        let end = offset.saturating_add(length);
        ensure!(end <= size, TruncatedFile, "{name} is truncated: it has {size} bytes, and {end} are needed");
        Ok(offset..end)
    }

    pub async fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        self.read_within(self.range(offset, length as u64)?).await
    }

    /// Reads a whole text file, such as a config or a tokenizer.
    pub async fn read_text(&self, limit: u64) -> Result<String> {
        let name = self.name();
        let size = self.size();
        ensure!(size > 0, EmptyFile, "{name} is empty");
        ensure!(size <= limit, InvalidModel, "{name} has {size} bytes; the limit is {limit}");
        decode_text(self.read_within(0..size).await?).map_err(|problem| error!(InvalidModel, "{name} {problem}"))
    }
}

#[async_trait(?Send)]
pub trait Folder {
    /// The name to use in messages.
    fn name(&self) -> &str;

    /// Opens a `/`-separated path that stays inside the folder; `None` if there is no such file.
    async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>>;

    /// The paths of the files that could be a model.
    async fn list(&self) -> Result<Vec<String>>;

    /// If not, `list` only guesses at the usual names of a model.
    fn can_list(&self) -> bool {
        true
    }

    /// As `File::keep`. The model has loaded from the paths in `used`.
    async fn keep(&self, _used: &[String]) {}
}

/// Bytes that are already in memory.
pub struct Bytes {
    pub name: String,
    pub data: Vec<u8>,
}

#[async_trait(?Send)]
impl File for Bytes {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.data.len() as u64
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.data[range.start as usize..range.end as usize].to_vec())
    }
}
