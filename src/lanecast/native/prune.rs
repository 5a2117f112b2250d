//! Clears the cache of what nobody will read: the drafts of killed processes, and kernels that are out of use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use lanecast_io::source::prefixes;

/// No entry takes as long to write.
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);

/// Of a kernel since it was last used.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_KERNEL_BYTES: u64 = 1 << 30;

struct CacheFile {
    age: Duration,
    size: u64,
    path: PathBuf,
}

/// It only saves room, so whatever cannot be read or removed stays.
pub fn prune(root: &Path) {
    let kernels = paths(&root.join("cuda")).flat_map(|folder| paths(&folder)).filter_map(entry).collect();
    let prefixes = paths(&root.join(prefixes::ROOT)).flat_map(|model| paths(&model));
    let folders = paths(&root.join("v1")).chain(prefixes).chain([root.join("tuning"), root.join("tested")]);
    // By name first, since each start would otherwise ask for the metadata of every chunk.
    let drafts = folders.flat_map(|folder| paths(&folder)).filter(|path| is_draft(path));
    for draft in drafts.filter_map(entry).filter(is_abandoned) {
        _ = fs::remove_file(draft.path);
    }
    prune_kernels(kernels);
}

fn prune_kernels(mut kernels: Vec<CacheFile>) {
    kernels.sort_by_key(|kernel| kernel.age);
    let mut bytes = 0;
    for kernel in kernels {
        bytes += kernel.size;
        if kernel.age > LIFETIME || bytes > MAX_KERNEL_BYTES || is_abandoned(&kernel) {
            _ = fs::remove_file(kernel.path);
        }
    }
}

fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(".tmp"))
}

/// A writer locks its draft before the first byte, and the lock goes with its process. Node cannot, and says so.
fn is_abandoned(CacheFile { age, size, path }: &CacheFile) -> bool {
    let is_unlocked = || File::open(path).is_ok_and(|file| file.try_lock().is_ok());
    let can_lock = path.extension().is_none_or(|it| it != "unlocked");
    is_draft(path) && (*age > DRAFT_LIFETIME || (can_lock && *size > 0 && is_unlocked()))
}

fn paths(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn entry(path: PathBuf) -> Option<CacheFile> {
    let metadata = path.metadata().ok()?;
    Some(CacheFile { age: metadata.modified().ok()?.elapsed().unwrap_or_default(), size: metadata.len(), path })
}
