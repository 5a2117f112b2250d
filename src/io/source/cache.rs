//! The layout of the weight cache, the same on disk and in OPFS. docs/loading.md specifies it.
//!
//! Users keep what is written here across releases: a change of layout needs a new `VERSION`
//! and a migration.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use lanecast_base::{Reporter, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

const VERSION: &str = "v1";

/// A file is fetched and cached in aligned chunks of this many bytes: one request, one entry.
pub const CHUNK: u64 = 8 << 20;

/// In a folder of what can be measured or tested again.
const MAX_NOTES: usize = 256;

/// The folder of the checkpoints that a page or Node has written.
pub const TRAINING: &str = "training";

/// Named blobs under `/`-separated paths.
#[async_trait(?Send)]
pub trait Store {
    async fn get(&self, path: &str) -> Option<Vec<u8>>;

    /// Writes the concatenation of `parts`, whole or not at all.
    async fn put(&self, path: &str, parts: &[&[u8]]) -> Result<()>;

    /// The names in a folder, each with its size if it is a blob.
    async fn list(&self, folder: &str) -> Vec<(String, u64)>;

    /// Removes a blob, or a folder with all it holds, if it is there.
    async fn remove(&self, path: &str) -> Result<()>;

    /// Waits a while for others who are fetching this blob, and makes later ones wait until the result is dropped.
    /// It only saves traffic: nothing depends on it.
    async fn lock(&self, _path: &str) -> Box<dyn Any> {
        Box::new(())
    }
}

/// A short name for any text, safe as a path.
pub fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..12])
}

/// The folder for everything that came from one address.
pub fn folder_of(address: &str) -> String {
    format!("{VERSION}/{}", digest(address))
}

/// A store whose entries are checked when read, and whose failure is only a warning.
pub struct Cache {
    store: Rc<dyn Store>,
    reporter: Reporter,
    warned: Cell<bool>,
}

#[cfg(not(target_arch = "wasm32"))]
pub fn crc32(data: &[u8]) -> u32 {
    crc32fast::hash(data)
}

/// The tables are worked out on first use. As constants they would add 16 KB to the download.
#[cfg(target_arch = "wasm32")]
pub fn crc32(data: &[u8]) -> u32 {
    type Crc = crc::Crc<u32, crc::Table<16>>;
    static CRC: std::sync::LazyLock<Crc> =
        std::sync::LazyLock::new(|| Crc::new(std::hint::black_box(&crc::CRC_32_ISO_HDLC)));
    CRC.checksum(data)
}

impl Cache {
    pub fn new(store: Rc<dyn Store>, reporter: Reporter) -> Self {
        Self { store, reporter, warned: Cell::new(false) }
    }

    pub async fn get(&self, path: &str) -> Option<Vec<u8>> {
        let mut entry = self.store.get(path).await?;
        let (data, checksum) = entry.split_last_chunk()?;
        (crc32(data) == u32::from_le_bytes(*checksum)).then_some(())?;
        entry.truncate(data.len());
        Some(entry)
    }

    /// Tells whether the entry was stored.
    pub async fn put(&self, path: &str, data: &[u8]) -> bool {
        let stored = self.write(path, data).await;
        if let Err(error) = &stored
            && !self.warned.replace(true)
        {
            self.reporter.warn(format!("the model will not be cached: {}", error.message));
        }
        stored.is_ok()
    }

    /// For what can be found out again, and is not worth a warning. Each build and driver adds such entries, so a
    /// full folder starts afresh.
    pub async fn put_if_possible(&self, path: &str, data: &[u8]) {
        if let Some((folder, _)) = path.rsplit_once('/')
            && self.store.list(folder).await.len() >= MAX_NOTES
        {
            _ = self.store.remove(folder).await;
        }
        _ = self.write(path, data).await;
    }

    pub(super) async fn write(&self, path: &str, data: &[u8]) -> Result<()> {
        self.store.put(path, &[data, &crc32(data).to_le_bytes()]).await
    }

    /// What is known about the address that `folder` stands for.
    pub async fn about<T: DeserializeOwned>(&self, folder: &str) -> Option<T> {
        serde_json::from_slice(&self.get(&format!("{folder}/about")).await?).ok()
    }

    pub async fn set_about(&self, folder: &str, about: &impl Serialize) {
        if let Ok(json) = serde_json::to_vec(about) {
            self.put(&format!("{folder}/about"), &json).await;
        }
    }

    /// Gives a folder with no `about` the name that it is listed under.
    pub async fn name(&self, folder: &str, model: &str) {
        let path = format!("{folder}/about");
        if self.get(&path).await.is_none() {
            _ = self.write(&path, format!(r#"{{"model":{}}}"#, serde_json::Value::from(model)).as_bytes()).await;
        }
    }

    pub async fn lock(&self, path: &str) -> Box<dyn Any> {
        self.store.lock(path).await
    }

    /// One for each address.
    pub async fn folders(&self) -> Vec<String> {
        self.store.list(VERSION).await.into_iter().map(|(name, _)| format!("{VERSION}/{name}")).collect()
    }

    /// The names in a folder, each with its size if it is a blob.
    pub(super) async fn list(&self, folder: &str) -> Vec<(String, u64)> {
        self.store.list(folder).await
    }

    /// Each with its version, and its size without the checksum.
    async fn chunks(&self, folder: &str) -> impl Iterator<Item = (String, String, u64)> {
        self.store.list(folder).await.into_iter().filter_map(move |(name, size)| {
            Some((format!("{folder}/{name}"), name.rsplit_once('-')?.0.into(), size.saturating_sub(4)))
        })
    }

    pub async fn chunk_bytes(&self, folder: &str) -> u64 {
        self.chunks(folder).await.map(|(.., size)| size).sum()
    }

    pub async fn keep_versions(&self, folder: &str, versions: &[&str]) {
        for (path, ..) in self.chunks(folder).await.filter(|(_, own, _)| !versions.contains(&own.as_str())) {
            _ = self.store.remove(&path).await;
        }
    }

    pub async fn remove(&self, folder: &str) -> Result<()> {
        self.store.remove(folder).await
    }
}

#[test]
fn entries_of_past_builds_do_not_pile_up() {
    let cache = Rc::new(super::MemoryStore::default()).cache();
    pollster::block_on(async {
        cache.put_if_possible("tested/adapter", b"passed").await;
        for build in 0..1000 {
            cache.put_if_possible(&format!("tuning/{build}"), b"{}").await;
        }
        assert!(cache.store.list("tuning").await.len() <= 256);
        assert!(cache.get("tuning/999").await.is_some());
        assert!(cache.get("tested/adapter").await.is_some());
    });
}
