//! Local models, and the weight cache on disk.

use std::fs;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::UNIX_EPOCH;

use async_trait::async_trait;
use lanecast_base::{Code, Error, Result};
use lanecast_io::source::{File, Folder, Location, Store, prefixes};
use tempfile::NamedTempFile;

/// Names `path` in an error of the operating system.
pub fn io_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let code = if cause.kind() == ErrorKind::NotFound { Code::NotFound } else { Code::Io };
        Error::new(code, format!("{}: {cause}", path.display()))
    }
}

/// A file to write in full and then `persist` at `path`, so that nobody sees a part of it.
pub fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made by hand to get the usual permissions: temporary files are private.
    tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))
}

/// What the cache lists a local model's prefixes under.
pub fn listed_name(path: &Path) -> Result<String> {
    let absolute = std::path::absolute(path).map_err(io_error(path))?;
    Ok(absolute.components().collect::<PathBuf>().display().to_string())
}

pub fn locate(path: &Path) -> Result<Location> {
    let model = listed_name(path)?;
    let location = |root: &Path, selector| {
        let name = root.display().to_string();
        Location::new(Rc::new(LocalFolder { root: root.into(), name, model: model.clone() }), selector)
    };
    if path.is_dir() {
        return Ok(location(path, None));
    }
    // Links are not followed: in the Hub's own cache, a file's companions are beside the link.
    let path = std::path::absolute(path).map_err(io_error(path))?;
    let folder = path.parent().unwrap_or(&path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(match folder.parent().filter(|_| folder.ends_with("onnx")) {
        Some(root) => location(root, Some(format!("onnx/{name}"))),
        None => location(folder, Some(name.into_owned())),
    })
}

/// A file that is no part of a model.
pub fn open_file(path: &Path) -> io::Result<Rc<dyn File>> {
    let file = fs::File::open(path)?;
    let name = path.display().to_string();
    Ok(Rc::new(LocalFile { model: name.clone(), name, metadata: file.metadata()?, file }))
}

struct LocalFolder {
    root: PathBuf,
    name: String,
    model: String,
}

#[async_trait(?Send)]
impl Folder for LocalFolder {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>> {
        let path = self.root.join(path);
        if !path.is_file() {
            return Ok(None);
        }
        let file = fs::File::open(&path).map_err(io_error(&path))?;
        let metadata = file.metadata().map_err(io_error(&path))?;
        Ok(Some(Rc::new(LocalFile { name: path.display().to_string(), model: self.model.clone(), file, metadata })))
    }

    /// Looks one folder down too, where repositories keep their ONNX exports.
    async fn list(&self) -> Result<Vec<String>> {
        let names = |folder: &Path| -> io::Result<Vec<String>> {
            let names = fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
            Ok(names.filter(|name| !name.starts_with('.')).collect())
        };
        let mut paths = Vec::new();
        for name in names(&self.root).map_err(io_error(&self.root))? {
            match names(&self.root.join(&name)) {
                Ok(inner) => paths.extend(inner.iter().map(|inner| format!("{name}/{inner}"))),
                Err(_) => paths.push(name),
            }
        }
        Ok(paths)
    }
}

struct LocalFile {
    name: String,
    model: String,
    file: fs::File,
    metadata: fs::Metadata,
}

#[async_trait(?Send)]
impl File for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.metadata.len()
    }

    fn model(&self) -> String {
        self.model.clone()
    }

    /// A copy can keep the time of modification, but not that of the last change, or of creation.
    fn version(&self) -> Option<String> {
        let changed = cfg_select! {
            unix => {{
                use std::os::unix::fs::MetadataExt;
                (self.metadata.ctime(), self.metadata.ctime_nsec())
            }}
            _ => self.metadata.created().ok()?,
        };
        let modified = self.metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos();
        Some(format!("{} {modified} {changed:?}", self.size()))
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut file = &self.file;
        let mut data = vec![0; (range.end - range.start) as usize];
        file.seek(SeekFrom::Start(range.start))
            .and_then(|_| file.read_exact(&mut data))
            .map_err(io_error(Path::new(&self.name)))?;
        Ok(data)
    }
}

/// A stored prefix has a conversation in it, which other users of the machine must not read.
fn private_folders() -> fs::DirBuilder {
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true);
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
}

pub struct DiskStore {
    pub root: PathBuf,
}

#[async_trait(?Send)]
impl Store for DiskStore {
    async fn get(&self, path: &str) -> Option<Vec<u8>> {
        fs::read(self.root.join(path)).ok()
    }

    async fn put(&self, path: &str, parts: &[&[u8]]) -> Result<()> {
        let is_private = path.starts_with(prefixes::ROOT);
        let path = self.root.join(path);
        let write = || -> io::Result<()> {
            if is_private {
                fs::create_dir_all(&self.root)?;
                private_folders().create(self.root.join(prefixes::ROOT))?;
            }
            fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
            let mut file = draft(&path)?;
            // So that no other process prunes it.
            _ = file.as_file().try_lock();
            parts.iter().try_for_each(|part| file.write_all(part))?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(io_error(&self.root))
    }

    async fn list(&self, folder: &str) -> Vec<(String, u64)> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len())))
            .collect()
    }

    async fn remove(&self, path: &str) -> Result<()> {
        let path = self.root.join(path);
        match if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) } {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(io_error(&path)(cause)),
            _ => Ok(()),
        }
    }
}
