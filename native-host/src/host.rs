//! Resolves MODEL with this machine's files, network and environment.

use std::env;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Once;

use lanecast::{Host, HubOptions, Location, Reporter, Result, Store};
use url::Url;

use crate::disk::{self, DiskStore};
use crate::http::Client;
use crate::prune::prune;

pub async fn locate(model: &str, reporter: &Reporter) -> Result<Location> {
    let variable = |name| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
    let hub = HubOptions {
        endpoint: variable("HF_ENDPOINT").unwrap_or(HubOptions::default().endpoint),
        token: variable("HF_TOKEN"),
        offline: variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())),
    };
    let host = Host { http: Rc::new(Client::new()), store: store(), hub, reporter: reporter.clone() };
    let path = Path::new(model);
    let location = if path.exists() { disk::locate(path) } else { Location::remote(model, &host).await };
    Ok(location?.with_hub(host))
}

/// What clients are told that MODEL is called. It has no local folder, and no host, password or query of a URL.
pub fn public_name(model: &str) -> String {
    let path = Path::new(model);
    let name = if path.exists() {
        let path = if path.file_name().is_some() { Some(path.into()) } else { path.canonicalize().ok() };
        path.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()))
    } else if Location::is_repository(model) {
        model.split(['?', '#']).next().map(String::from)
    } else {
        Url::parse(model).ok().and_then(|url| Some(url.path_segments()?.next_back()?.into()))
    };
    name.filter(|name| !name.is_empty()).unwrap_or_else(|| "model".into())
}

fn cache_folder() -> PathBuf {
    let root = env::var_os("LANECAST_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    root.unwrap_or_else(|| dirs::cache_dir().unwrap_or_else(env::temp_dir).join("lanecast"))
}

pub fn store() -> Rc<dyn Store> {
    static PRUNED: Once = Once::new();
    PRUNED.call_once(|| prune(&cache_folder()));
    Rc::new(DiskStore { root: cache_folder() })
}

#[cfg(feature = "cuda")]
pub fn offer_cuda() {
    lanecast::offer_cuda(|| lanecast_cuda::adapters(&cache_folder().join("cuda")));
}
