//! What the cache holds, by model.

use std::collections::BTreeMap;
use std::rc::Rc;

use lanecast_base::{Reporter, Result, ensure, error, sort};
use serde::{Deserialize, Serialize};

use super::name::HubName;
use super::prefixes::{self, PrefixAbout};
use super::{Cache, Store, has_tag, url};

#[derive(Serialize)]
pub struct CachedModel {
    pub model: String,
    pub bytes: u64,
    pub files: Vec<CachedFile>,
    pub prefixes: Vec<CachedPrefix>,
}

#[derive(Serialize)]
pub struct CachedPrefix {
    /// Zero if it is damaged or incomplete.
    pub tokens: usize,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct CachedFile {
    pub url: String,
    /// How many of its `size` bytes are there.
    pub bytes: u64,
    pub size: u64,
}

/// What is common to the `about` of a file and that of a Hub revision.
#[derive(Default, Deserialize)]
struct CommonAbout {
    model: Option<String>,
    url: Option<String>,
    size: Option<u64>,
}

struct CachedFolder {
    folder: String,
    model: String,
    bytes: u64,
    file: Option<CachedFile>,
}

async fn entries(cache: &Cache) -> Vec<CachedFolder> {
    let mut entries = Vec::new();
    for folder in cache.folders().await {
        let CommonAbout { model, url, size } = cache.about(&folder).await.unwrap_or_default();
        let bytes = cache.chunk_bytes(&folder).await;
        // A folder whose `about` is lost goes by its own name.
        let model = model.or(url.clone()).unwrap_or(folder.clone());
        entries.push(CachedFolder {
            folder,
            model,
            bytes,
            file: url.zip(size).map(|(url, size)| CachedFile { url, bytes, size }),
        });
    }
    entries
}

async fn prefixes_in(cache: &Cache, model_folder: &str) -> Vec<CachedPrefix> {
    let mut found = Vec::new();
    for folder in prefixes::folders_in(cache, model_folder).await {
        let tokens = cache.about(&folder).await.map_or(0, |about: PrefixAbout| about.tokens.len());
        found.push(CachedPrefix { tokens, bytes: cache.list(&folder).await.iter().map(|(_, size)| size).sum() });
    }
    sort::by_key(&mut found, |prefix| prefix.tokens);
    found
}

pub async fn cached_models(store: Rc<dyn Store>) -> Vec<CachedModel> {
    fn entry(models: &mut BTreeMap<String, CachedModel>, model: String) -> &mut CachedModel {
        models.entry(model.clone()).or_insert(CachedModel { model, bytes: 0, files: Vec::new(), prefixes: Vec::new() })
    }
    let cache = Cache::new(store, Reporter::new(|_| {}));
    let mut models = BTreeMap::new();
    for CachedFolder { model, bytes, file, .. } in entries(&cache).await {
        let own = entry(&mut models, model);
        own.bytes += bytes;
        own.files.extend(file);
        sort::by(&mut own.files, |a, b| a.url.cmp(&b.url));
    }
    for (model, folder) in prefixes::models(&cache).await {
        let own = entry(&mut models, model);
        own.prefixes = prefixes_in(&cache, &folder).await;
        own.bytes += own.prefixes.iter().map(|prefix| prefix.bytes).sum::<u64>();
    }
    models.into_values().filter(|model| model.bytes > 0).collect()
}

/// Removes a model's stored prefixes, and returns the bytes freed.
pub async fn remove_prefixes(store: Rc<dyn Store>, model: &str) -> Result<u64> {
    let name = HubName::parse(model).map_or(url::public(model), |name| name.repository);
    let freed = free_prefixes(&Cache::new(store, Reporter::new(|_| {})), &name).await?;
    freed.ok_or_else(|| error!(NotFound, "{name} has no stored prefixes"))
}

/// `None` if there are none.
async fn free_prefixes(cache: &Cache, name: &str) -> Result<Option<u64>> {
    let is_own = |(model, folder): &(String, String)| model == name || *folder == prefixes::folder_of(name);
    let Some((_, folder)) = prefixes::models(cache).await.into_iter().find(is_own) else { return Ok(None) };
    let freed = prefixes_in(cache, &folder).await.iter().map(|prefix| prefix.bytes).sum();
    cache.remove(&folder).await.map(|()| Some(freed))
}

/// Returns the bytes freed. A repository loses all its revisions and its prefixes, or with a path or a tag only those
/// files.
pub async fn remove_cached(store: Rc<dyn Store>, model: &str) -> Result<u64> {
    let (name, selector) = match HubName::parse(model) {
        Some(HubName { repository, revision, selector }) => {
            ensure!(
                revision == "main",
                InvalidArgument,
                "name {repository} without a revision: all of them are removed"
            );
            (repository, selector)
        }
        None => (url::public(model), None),
    };
    let selector = selector.as_deref();
    let is_selected = |file: &CachedFile, selector: &str| {
        let path = file.url.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/')).unwrap_or_default().1;
        // External data is named after its model.
        path.starts_with(&url::encode_path(selector)) || has_tag(path, selector)
    };
    let cache = Cache::new(store, Reporter::new(|_| {}));
    let mut found = entries(&cache).await;
    found.retain(|CachedFolder { model, file, .. }| {
        *model == name && selector.is_none_or(|selector| file.as_ref().is_some_and(|file| is_selected(file, selector)))
    });
    let of_prefixes = if selector.is_none() { free_prefixes(&cache, &name).await? } else { None };
    ensure!(!found.is_empty() || of_prefixes.is_some(), NotFound, "{} is not in the cache", url::public(model));
    for entry in &found {
        cache.remove(&entry.folder).await?;
    }
    Ok(found.iter().map(|entry| entry.bytes).chain(of_prefixes).sum())
}
