//! The `cache` commands.

use indicatif::HumanBytes;
use lanecast::{CachedFile, Result};

use crate::args::Cache;
use crate::{console, host};

pub async fn run(command: Cache) -> Result<()> {
    match command {
        Cache::List { json } => list(json).await,
        Cache::Remove { model } => {
            let freed = lanecast::remove_cached(host::store(), &model).await?;
            console::print(&format!("removed {}\n", HumanBytes(freed)))
        }
    }
}

async fn list(json: bool) -> Result<()> {
    let models = lanecast::cached_models(host::store()).await;
    if json {
        return console::print_json(&models);
    }
    let line = |bytes: u64, name: &str| {
        console::print(&format!("{:>11}  {}\n", HumanBytes(bytes).to_string(), console::escape(name, &[])))
    };
    for model in models {
        line(model.bytes, &model.model)?;
        for CachedFile { url, bytes, size } in model.files {
            let rest = if bytes < size { format!(" (of {})", HumanBytes(size)) } else { String::new() };
            line(bytes, &format!("  {}{rest}", url.rsplit('/').next().unwrap_or_default()))?;
        }
    }
    Ok(())
}
