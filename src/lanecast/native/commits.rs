//! A vector index on disk, which Node shares. `pkg-template/src/node/vectors/disk.ts` is its side.
//!
//! Each commit is a folder, and a draft starts as a folder inside the last one. So the one rename that publishes it
//! fails both if the next number is taken and if the last commit has been removed.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::UNIX_EPOCH;

use async_trait::async_trait;
use lanecast_base::Result;
use lanecast_io::source::File;
use lanecast_vectors::{Draft, Log, Sink};
use tempfile::{NamedTempFile, TempDir};

use super::disk::{draft, io_error, open_file};

const COMMITS: &str = "vector-commits";
const FILE: &str = "vectors";

/// Windows cannot open a folder.
fn sync_folder(path: &Path) -> io::Result<()> {
    if cfg!(unix) { fs::File::open(path)?.sync_all() } else { Ok(()) }
}

fn draft_folder(parent: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new().prefix("draft-").rand_bytes(20).tempdir_in(parent)
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[derive(Clone)]
pub struct DiskLog {
    name: String,
    root: PathBuf,
}

impl DiskLog {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self { name: path.display().to_string(), root: std::path::absolute(path).map_err(io_error(path))? })
    }

    fn folder(&self, number: u64) -> PathBuf {
        self.root.join(COMMITS).join(number.to_string())
    }

    fn is_last(&self, number: u64) -> bool {
        !self.folder(number + 1).exists() && self.folder(number).join(FILE).exists()
    }

    /// A folder for a draft, inside that commit and with its permissions.
    fn folder_within(&self, number: u64) -> io::Result<TempDir> {
        let folder = draft_folder(&self.folder(number))?;
        fs::set_permissions(&folder, fs::metadata(self.folder(number))?.permissions())?;
        Ok(folder)
    }

    fn write_first(&self, snapshot: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.root)?;
        let commits = draft_folder(&self.root)?;
        let first = commits.path().join(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().to_string());
        fs::create_dir(&first)?;
        let mut file = fs::File::create_new(first.join(FILE))?;
        file.write_all(snapshot)?;
        file.sync_all()?;
        drop(file);
        sync_folder(&first)?;
        sync_folder(commits.path())?;
        let target = self.root.join(COMMITS);
        fs::rename(&commits, &target).or_else(|cause| if target.exists() { Ok(()) } else { Err(cause) })?;
        // Any of them may be new, and those that cannot be read are not.
        self.root.ancestors().skip(1).for_each(|folder| _ = sync_folder(folder));
        sync_folder(&self.root)
    }

    fn start_draft(&self, after: u64) -> io::Result<DiskDraft> {
        let folder = self.folder_within(after)?;
        let file = fs::File::create_new(folder.path().join(FILE))?;
        file.set_permissions(fs::metadata(self.folder(after).join(FILE))?.permissions())?;
        Ok(DiskDraft { log: self.clone(), within: after, file: Some(file), folder })
    }
}

#[async_trait(?Send)]
impl Log for DiskLog {
    fn name(&self) -> &str {
        &self.name
    }

    async fn list(&self) -> Result<Vec<u64>> {
        let entries = fs::read_dir(self.root.join(COMMITS)).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = if_found(entries).map_err(io_error(&self.root))?.unwrap_or_default();
        let numbers = entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(numbers.filter(|&number| number < 1 << 53).collect())
    }

    async fn create(&self, snapshot: &[u8]) -> Result<()> {
        self.write_first(snapshot).map_err(io_error(&self.root))
    }

    async fn open(&self, number: u64) -> Result<Option<Rc<dyn File>>> {
        let path = self.folder(number).join(FILE);
        if_found(open_file(&path)).map_err(io_error(&path))
    }

    async fn draft(&self, after: u64) -> Result<Option<Box<dyn Draft>>> {
        match self.start_draft(after) {
            Ok(draft) => Ok(Some(Box::new(draft))),
            Err(_) if !self.is_last(after) => Ok(None),
            Err(cause) => Err(io_error(&self.root)(cause)),
        }
    }

    async fn remove(&self, number: u64) -> Result<()> {
        if_found(fs::remove_dir_all(self.folder(number))).map(drop).map_err(io_error(&self.root))
    }
}

struct DiskDraft {
    log: DiskLog,
    /// The commit that `folder` is in.
    within: u64,
    /// Until it is synced.
    file: Option<fs::File>,
    folder: TempDir,
}

impl DiskDraft {
    fn rename(&mut self, after: u64) -> io::Result<()> {
        if after != self.within {
            // Only the file moves: whoever removes the old commit may be emptying its folder.
            let folder = self.log.folder_within(after)?;
            fs::rename(self.folder.path().join(FILE), folder.path().join(FILE))?;
            self.folder = folder;
            self.within = after;
        }
        sync_folder(self.folder.path())?;
        fs::rename(&self.folder, self.log.folder(after + 1))
    }

    fn publish_after(&mut self, after: u64) -> io::Result<bool> {
        self.file.take().map_or(Ok(()), |file| file.sync_all())?;
        match self.rename(after) {
            Ok(()) => sync_folder(&self.log.root.join(COMMITS)).map(|()| true),
            Err(_) if !self.log.is_last(after) => Ok(false),
            Err(cause) => Err(cause),
        }
    }
}

#[async_trait(?Send)]
impl Sink for DiskDraft {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.iter_mut().try_for_each(|file| file.write_all(bytes)).map_err(io_error(&self.log.root))
    }
}

#[async_trait(?Send)]
impl Draft for DiskDraft {
    async fn publish(&mut self, after: u64) -> Result<bool> {
        self.publish_after(after).map_err(io_error(&self.log.root))
    }

    async fn close(self: Box<Self>) {}
}

/// A snapshot that replaces a file only once it is whole.
pub struct Export {
    path: PathBuf,
    file: NamedTempFile,
}

impl Export {
    pub fn new(path: &Path) -> Result<Self> {
        let start = || {
            // A link stays, and leads to the new file.
            let path = if_found(path.canonicalize())?.map_or_else(|| std::path::absolute(path), Ok)?;
            let file = draft(&path)?;
            if let Some(old) = if_found(fs::metadata(&path))? {
                if !old.is_file() {
                    return Err(io::Error::other("it is not a regular file"));
                }
                file.as_file().set_permissions(old.permissions())?;
            }
            Ok(Self { path, file })
        };
        start().map_err(io_error(path))
    }

    pub fn finish(self) -> Result<()> {
        let finish = || {
            self.file.as_file().sync_all()?;
            self.file.persist(&self.path)?;
            self.path.parent().map_or(Ok(()), sync_folder)
        };
        finish().map_err(io_error(&self.path))
    }
}

#[async_trait(?Send)]
impl Sink for Export {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_file().write_all(bytes).map_err(io_error(&self.path))
    }
}
