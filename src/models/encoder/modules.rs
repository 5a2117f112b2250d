//! The list of what sentence-transformers does with a model, and what GGUF has in its place.

use lanecast_base::{Result, bail, ensure};
use lanecast_io::format::gguf::Metadata;
use lanecast_io::source::{Location, sibling};
use lanecast_nn::Keys;
use serde_json::Value as Json;

/// An entry of `modules.json`.
pub struct Module {
    path: String,
    /// Its Python class, without the package.
    pub kind: String,
}

/// Those beside the file at `model`.
pub async fn modules(model: &str, location: &Location) -> Result<Vec<Module>> {
    let entries = match location.companion_json(model, "modules.json").await? {
        Json::Null => Vec::new(),
        Json::Array(entries) => entries,
        _ => bail!(InvalidModel, "modules.json is not a list"),
    };
    let module = |entry| {
        let keys = Keys::json("modules.json", entry);
        let kind = keys.need::<String>("type")?.rsplit('.').next().unwrap_or_default().into();
        Ok(Module { path: keys.or("path", String::new())?, kind })
    };
    entries.iter().map(module).collect()
}

impl Module {
    /// The path of one of its files.
    pub(super) fn file(&self, name: &str) -> Result<String> {
        sibling("modules.json", &format!("{}/{name}", self.path))
    }

    pub(super) async fn config(&self, model: &str, location: &Location) -> Result<Keys<'static>> {
        let path = self.file("config.json")?;
        let config = location.companion_json(model, &path).await?;
        ensure!(!config.is_null(), NotFound, "{path} was not found in {}", location.name());
        Ok(Keys::json(&path, &config))
    }
}

/// 0 stands for none.
pub fn pooling_type(metadata: &Metadata) -> Result<u32> {
    let architecture = metadata.text("general.architecture")?.unwrap_or_default();
    Ok(metadata.count(&format!("{architecture}.pooling_type"))?.unwrap_or(0))
}
