//! Tells whether a model's files are the very ones that something was computed from.

use std::cell::OnceCell;
use std::rc::Rc;

use lanecast_base::{Result, sort};
use sha2::{Digest, Sha256};

use super::File;
use super::cache::{CHUNK, digest};

pub struct Identity {
    /// The name that the cache lists the model under.
    pub model: String,
    versions: Vec<String>,
    /// Those that have no version, such as blobs. They are read only if the digest is ever wanted.
    others: Vec<Rc<dyn File>>,
    digest: OnceCell<String>,
}

impl Identity {
    pub(super) fn new(model: String, mut files: Vec<Rc<dyn File>>) -> Self {
        let versions = files.iter().filter_map(|file| file.version()).collect();
        files.retain(|file| file.version().is_none());
        Self { model, versions, others: files, digest: OnceCell::new() }
    }

    pub async fn digest(&self) -> Result<&str> {
        if let Some(known) = self.digest.get() {
            return Ok(known);
        }
        let mut versions = self.versions.clone();
        for file in &self.others {
            let mut hasher = Sha256::new();
            for start in (0..file.size()).step_by(CHUNK as usize) {
                hasher.update(file.read_within(start..file.size().min(start + CHUNK)).await?);
            }
            versions.push(hex::encode(hasher.finalize()));
        }
        sort::by(&mut versions, Ord::cmp);
        Ok(self.digest.get_or_init(|| digest(&versions.join("\n"))))
    }
}
