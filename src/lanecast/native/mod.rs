//! What a desktop or a server lends the engine: its files, its network and its environment.

mod commits;
mod disk;
mod http;
mod prune;

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Mutex;

use lanecast_base::Reporter;
use lanecast_base::Result;
use lanecast_io::source::{Host, HubOptions, Location, Store};
use url::Url;

pub(crate) use commits::{DiskLog, Export};
use disk::DiskStore;
pub(crate) use disk::open_file;
pub use disk::{draft, io_error, listed_name};

/// With the Hub as the environment sets it.
pub fn host(cache_dir: &Path, reporter: &Reporter) -> Host {
    let variable = |name| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
    let is_true = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
    let hub = HubOptions {
        endpoint: variable("HF_ENDPOINT").unwrap_or(HubOptions::default().endpoint),
        token: variable("HF_TOKEN"),
        offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
    };
    Host { http: Rc::new(http::HttpClient::new()), store: store(cache_dir), hub, reporter: reporter.clone() }
}

/// A path that exists, or else a URL or a Hub repository.
pub async fn locate(model: &OsStr, host: &Host) -> Result<Location> {
    let path = Path::new(model);
    let location = match path.exists() {
        true => disk::locate(path)?,
        false => Location::remote(&model.to_string_lossy(), host).await?,
    };
    Ok(location.with_hub(host.clone()))
}

/// What responses call the model. It has no local folder, and no host, password or query of a URL.
pub fn public_name(model: &OsStr) -> String {
    let path = Path::new(model);
    let text = model.to_string_lossy();
    let name = if path.exists() {
        let path = if path.file_name().is_some() { Some(path.into()) } else { path.canonicalize().ok() };
        path.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()))
    } else if Location::is_repository(&text) {
        text.split(['?', '#']).next().map(String::from)
    } else {
        Url::parse(&text).ok().and_then(|url| Some(url.path_segments()?.next_back()?.into()))
    };
    name.filter(|name| !name.is_empty()).unwrap_or_else(|| "model".into())
}

/// `LANECAST_CACHE`, or else `lanecast` in the user's cache folder.
pub fn cache_dir() -> PathBuf {
    let root = env::var_os("LANECAST_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    root.unwrap_or_else(|| dirs::cache_dir().unwrap_or_else(env::temp_dir).join("lanecast"))
}

/// The cache in that folder, which each process prunes once.
pub fn store(cache_dir: &Path) -> Rc<dyn Store> {
    static PRUNED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if PRUNED.lock().is_ok_and(|mut pruned| pruned.insert(cache_dir.into())) {
        prune::prune(cache_dir);
    }
    Rc::new(DiskStore { root: cache_dir.into() })
}

/// Any folder, whose files are each written whole or not at all.
pub fn folder(path: &Path) -> Rc<dyn Store> {
    Rc::new(DiskStore { root: path.into() })
}

/// Makes the `cuda` backend possible, in a build that has it.
pub fn offer_cuda() {
    #[cfg(feature = "cuda")]
    lanecast_backend::offer_cuda(|| lanecast_cuda::adapters(&cache_dir().join("cuda")));
}
