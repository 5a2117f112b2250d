//! A vector index on disk: exact search for the entries nearest to a query.
//!
//! ```
//! use lanecast::vectors::{Entry, IndexOptions, Storage, VectorIndex};
//! use serde_json::json;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("notes");
//! let options = IndexOptions { dimensions: Some(3), storage: Some(Storage::Q8), ..Default::default() };
//! let mut index = VectorIndex::open(&path, &options)?;
//! index.add(&[
//!     Entry { id: "a".into(), vector: vec![1.0, 0.0, 0.0], metadata: Some(json!({ "year": 2019 })) },
//!     Entry { id: "b".into(), vector: vec![1.0, 1.0, 0.0], metadata: Some(json!({ "year": 2024 })) },
//! ])?;
//! let query = [1.0, 0.1, 0.0];
//! assert_eq!(index.search(&query, 10, None)?[0].id, "a");
//! assert_eq!(index.search(&query, 10, Some(&json!({ "year": { "$gte": 2020 } })))?[0].id, "b");
//! # Ok::<(), lanecast::Error>(())
//! ```
//!
//! docs/vectors.md has the filters, the limits and the formats. The npm package reads and writes the same files.

use std::path::Path;

use lanecast_backend::Backend;
use lanecast_base::Result;
use lanecast_vectors::{Index, Item, Items, Match, Wanted};
pub use lanecast_vectors::{Metric, Storage};
use pollster::block_on;
use serde_json::Value;

use crate::native::{self, DiskLog, Export};
use crate::task::gpu_for_index;

/// What is left out is as the stored index has it. What is given must agree with that.
#[derive(Clone, Copy, Debug, Default)]
pub struct IndexOptions {
    /// The numbers in each vector. Without it, the index must exist.
    pub dimensions: Option<usize>,
    /// For a new index, `F32` by default.
    pub storage: Option<Storage>,
    /// For a new index, `Cosine` by default.
    pub metric: Option<Metric>,
    /// `Auto` searches a large index on the GPU, and a small one on the CPU. The hits are the same.
    pub backend: Backend,
}

/// What [`VectorIndex::add`] stores.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Of 1 to 1,024 bytes.
    pub id: String,
    /// Finite numbers, as many as the index has dimensions.
    pub vector: Vec<f32>,
    /// It comes back with each hit, and filters see its fields.
    pub metadata: Option<Value>,
}

/// What [`VectorIndex::search`] finds.
#[derive(Clone, Debug, PartialEq)]
pub struct Hit {
    /// The entry's.
    pub id: String,
    /// By the index's [`Metric`].
    pub score: f64,
    /// The entry's.
    pub metadata: Option<Value>,
}

struct Entries<'a>(&'a [Entry]);

impl Items for Entries<'_> {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize) -> Item {
        let Entry { id, vector, metadata } = &self.0[index];
        let metadata = metadata.as_ref().map(Value::to_string).unwrap_or_default();
        Item { id: id.clone(), vector: vector.clone(), metadata }
    }
}

/// Entries in a folder, and in memory. Any number of threads and processes may each open the same folder.
///
/// A change is whole or absent, and it has been synced when its call returns. So there is nothing to close.
pub struct VectorIndex(Index);

impl VectorIndex {
    /// Reads the index in that folder, or creates it.
    pub fn open(path: impl AsRef<Path>, options: &IndexOptions) -> Result<Self> {
        let &IndexOptions { dimensions, storage, metric, backend } = options;
        let log = Box::new(DiskLog::new(path.as_ref())?);
        native::offer_cuda();
        let gpu = gpu_for_index(backend, native::store(&native::cache_dir()));
        block_on(Index::open(log, Wanted { dimensions, storage, metric }, gpu)).map(Self)
    }

    /// The number of entries, as of the last call.
    pub fn size(&self) -> usize {
        self.0.count()
    }

    /// The numbers in each vector.
    pub fn dimensions(&self) -> usize {
        self.0.settings().dimensions
    }

    /// How those are stored.
    pub fn storage(&self) -> Storage {
        self.0.settings().storage
    }

    /// What a score is.
    pub fn metric(&self) -> Metric {
        self.0.settings().metric
    }

    /// Stores all of the entries, or none. One whose id is known replaces the old one.
    pub fn add(&mut self, entries: &[Entry]) -> Result<()> {
        block_on(self.0.add(&Entries(entries)))
    }

    /// Returns how many of these ids it had.
    pub fn remove(&mut self, ids: impl IntoIterator<Item = impl Into<String>>) -> Result<usize> {
        block_on(self.0.remove(ids.into_iter().map(Into::into).collect()))
    }

    /// The `k` best entries among those that pass the filter, the best first.
    pub fn search(&mut self, vector: &[f32], k: usize, filter: Option<&Value>) -> Result<Vec<Hit>> {
        let found = block_on(self.0.search(vector, k, filter.map(Value::to_string).as_deref()))?;
        let hit = |Match { id, score, metadata }| Hit { id, score, metadata: serde_json::from_str(&metadata).ok() };
        Ok(found.into_iter().map(hit).collect())
    }

    /// Of the entries that pass the filter, in no particular order.
    pub fn ids(&mut self, filter: Option<&Value>) -> Result<Vec<String>> {
        block_on(self.0.ids(filter.map(Value::to_string).as_deref()))
    }

    /// Writes all entries to one snapshot file. A file that is there stays whole until the new one is.
    pub fn export(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let mut file = Export::new(path.as_ref())?;
        block_on(self.0.export(&mut file))?;
        file.finish()
    }

    /// Adds the entries of a snapshot with the same dimensions, storage and metric. `replace` also removes all others.
    pub fn import(&mut self, path: impl AsRef<Path>, replace: bool) -> Result<()> {
        let path = path.as_ref();
        block_on(self.0.import(native::open_file(path).map_err(native::io_error(path))?, replace))
    }
}

#[cfg(test)]
mod tests;
