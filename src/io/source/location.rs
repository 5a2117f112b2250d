//! Where a model is, and how the files beside it are found.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::{Result, bail, ensure, error};
use serde_json::Value as Json;

use super::name::HubName;
use super::{File, Folder, Host, Identity, MAX_TEXT, hub, url};

/// By the specification of Git LFS.
const MAX_POINTER: u64 = 1024;

pub struct Location {
    folder: Rc<dyn Folder>,
    /// A path in the folder, a folder in it or a quantization tag; without one, the loader chooses.
    pub selector: Option<String>,
    /// Files that the caller has given apart, by the path that the model knows them by.
    substitutes: HashMap<String, Location>,
    /// For another repository that the files name.
    hub: Option<Host>,
    /// Other places that the same load reads from.
    joined: Vec<Location>,
    opened: RefCell<HashMap<String, Option<Rc<dyn File>>>>,
}

impl Location {
    pub fn new(folder: Rc<dyn Folder>, selector: Option<String>) -> Self {
        Self {
            folder,
            selector,
            substitutes: HashMap::new(),
            hub: None,
            joined: Vec::new(),
            opened: RefCell::default(),
        }
    }

    pub fn with_hub(self, host: Host) -> Self {
        Self { hub: Some(host), ..self }
    }

    /// Another model on the Hub.
    pub async fn repository(&self, name: &str) -> Result<Self> {
        let found = HubName::parse(name).zip(self.hub.as_ref());
        let (name, host) = found.ok_or_else(|| error!(NotFound, "{name} cannot be looked up on the Hub"))?;
        hub::locate(name, host).await
    }

    /// Makes `keep` take in `others`, such as the place of an encoder.
    pub fn join(&mut self, others: impl IntoIterator<Item = Self>) {
        self.joined.extend(others);
    }

    /// Makes the file at `other` stand for the one that the model calls `name`.
    pub fn substitute(&mut self, name: &str, other: Self) {
        // A model that uses a name that is not allowed is told so when it does.
        if let Ok(path) = sibling(self.selector.as_deref().unwrap_or_default(), name) {
            self.substitutes.insert(path, other);
        }
    }

    /// Whether `model` has the form of a Hub repository's name, or of the address of one of its pages.
    pub fn is_repository(model: &str) -> bool {
        HubName::parse(model).is_some()
    }

    /// An `http(s)` address or a Hub repository.
    pub async fn remote(model: &str, host: &Host) -> Result<Self> {
        match HubName::parse(model) {
            Some(name) => hub::locate(name, host).await,
            None if model.starts_with("http://") || model.starts_with("https://") => Ok(url::locate(model, host)),
            None => bail!(NotFound, "{model} does not exist, and is neither a URL nor a Hub repository (owner/name)"),
        }
    }

    pub fn name(&self) -> &str {
        self.folder.name()
    }

    pub fn can_list(&self) -> bool {
        self.folder.can_list()
    }

    pub async fn list(&self) -> Result<Vec<String>> {
        self.folder.list().await
    }

    pub async fn open(&self, path: &str) -> Result<Option<Rc<dyn File>>> {
        if let Some(known) = self.opened.borrow().get(path) {
            return Ok(known.clone());
        }
        let file = match self.substitutes.get(path) {
            Some(other) => other.folder.open(other.selector.as_deref().unwrap_or_default()).await?,
            None => self.folder.open(path).await?,
        };
        if let Some(file) = &file
            && file.size() <= MAX_POINTER
            && file.read_within(0..file.size()).await?.starts_with(b"version https://git-lfs")
        {
            file.forget().await;
            bail!(UnknownFormat, "{} is a Git LFS pointer, not the file; fetch it with `git lfs pull`", file.name());
        }
        self.opened.borrow_mut().insert(path.into(), file.clone());
        Ok(file)
    }

    pub async fn require(&self, path: &str) -> Result<Rc<dyn File>> {
        self.open(path).await?.ok_or_else(|| error!(NotFound, "{path} was not found in {}", self.name()))
    }

    /// Finds a config or tokenizer beside the model's file, or in a folder above it.
    pub async fn companion(&self, model_path: &str, name: &str) -> Result<Option<Rc<dyn File>>> {
        let Some(path) = self.companion_path(model_path, name).await? else { return Ok(None) };
        self.open(&path).await
    }

    pub async fn companion_path(&self, model_path: &str, name: &str) -> Result<Option<String>> {
        for end in model_path.rmatch_indices('/').map(|(at, _)| at + 1).chain([0]) {
            let path = format!("{}{name}", &model_path[..end]);
            if self.open(&path).await?.is_some() {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Null if there is no such file.
    pub async fn companion_json(&self, model_path: &str, name: &str) -> Result<Json> {
        let Some(file) = self.companion(model_path, name).await? else { return Ok(Json::Null) };
        serde_json::from_str(&file.read_text(MAX_TEXT).await?)
            .map_err(|cause| error!(InvalidModel, "{} is not valid JSON: {cause}", file.name()))
    }

    fn places(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.joined)
    }

    fn opened_files(&self) -> Vec<Rc<dyn File>> {
        self.places().flat_map(|place| place.opened.borrow().clone().into_values().flatten()).collect()
    }

    /// Of the model at `path`, with all the files that have been opened for it.
    pub async fn identity(&self, path: &str) -> Result<Identity> {
        Ok(Identity::new(self.require(path).await?.model(), self.opened_files()))
    }

    /// Ends a load that went well. Only now does what it read replace earlier versions in the cache.
    pub async fn keep(&self) -> Result<()> {
        let files = self.opened_files();
        for file in &files {
            file.verify().await?;
        }
        for file in &files {
            file.keep().await;
        }
        for place in self.places() {
            let used: Vec<_> = place.opened.borrow().keys().cloned().collect();
            place.folder.keep(&used).await;
        }
        Ok(())
    }

    /// Drops the cached copy of one file, if that was opened.
    pub async fn forget_file(&self, path: &str) {
        let file = self.opened.borrow_mut().remove(path);
        if let Some(file) = file.flatten() {
            file.forget().await;
        }
    }

    /// Drops the cached copies of all that was opened.
    pub async fn forget(&self) {
        for file in self.opened.take().into_values().flatten() {
            file.forget().await;
        }
    }
}

/// The path of a file that the file at `path` names. It may not leave that file's folder.
pub fn sibling(path: &str, named: &str) -> Result<String> {
    let segments: Vec<_> = named.split('/').filter(|&segment| segment != ".").collect();
    let stays =
        !segments.is_empty() && segments.iter().all(|s| !matches!(*s, "" | "..") && !s.contains(['\\', ':', '\0']));
    ensure!(stays, InvalidModel, "{path} names {named:?}, which is not a file inside its folder");
    Ok(format!("{}{}", &path[..path.rfind('/').map_or(0, |at| at + 1)], segments.join("/")))
}

/// Whether the tag stands in the path as a whole word: `F16` is not in `a-BF16.gguf`, nor `Q4_0` in `a-Q4_0_8_8.gguf`.
pub fn has_tag(path: &str, tag: &str) -> bool {
    let path = path.to_ascii_lowercase();
    let tag = tag.to_ascii_lowercase();
    path.match_indices(&tag).any(|(at, _)| {
        !path[..at].ends_with(char::is_alphanumeric) && path[at + tag.len()..].starts_with(['.', '-', '/'])
    })
}

#[cfg(test)]
mod tests {
    use super::sibling;

    #[test]
    fn a_named_file_stays_in_the_folder() {
        assert_eq!(sibling("onnx/model.onnx", "./data/0.bin").unwrap(), "onnx/data/0.bin");
        assert_eq!(sibling("model.onnx", "model.onnx.data").unwrap(), "model.onnx.data");
        for named in ["", ".", "../x", "a/../../x", "/x", "C:x", "a\\x", "https://example.com/x"] {
            assert!(sibling("onnx/model.onnx", named).is_err(), "{named}");
        }
    }
}
