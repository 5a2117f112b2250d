//! The model that an ONNX graph was exported from.

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_io::source::{Location, MAX_TEXT};

/// The Hub repositories that its config and its card name, the likelier first.
pub async fn names(file: &ModelFile, location: &Location) -> Result<Vec<String>> {
    let config = file.config(location).await?;
    let card = match location.companion(&file.path, "README.md").await?.filter(|card| card.size() > 0) {
        Some(card) => card.read_text(MAX_TEXT).await?,
        None => String::new(),
    };
    let mut names = Vec::from_iter(config["_name_or_path"].as_str().into_iter().chain(base_model(&card)));
    // An address or a path there is never followed.
    names.retain(|name| Location::is_repository(name) && name.matches('/').count() == 1 && !name.contains(':'));
    names.dedup();
    Ok(names.into_iter().map(String::from).collect())
}

/// From the YAML at the top of a card, where it is a name or a list of them. A merge of several has no one source.
fn base_model(card: &str) -> Option<&str> {
    let header = card.strip_prefix("---")?.lines().take_while(|line| line.trim_end() != "---");
    let mut lines = header.skip_while(|line| !line.starts_with("base_model:"));
    let inline = lines.next()?.strip_prefix("base_model:")?;
    let listed = lines.map_while(|line| line.trim_start().strip_prefix("- "));
    let names = inline.split(',').chain(listed).map(|name| name.trim_matches([' ', '[', ']', '"', '\'']));
    let mut names = names.filter(|name| !name.is_empty());
    names.next().filter(|_| names.next().is_none())
}
