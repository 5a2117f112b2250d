//! The `cache` command.

use std::path::Path;

use clap::Subcommand;
use indicatif::HumanBytes;
use lanecast::Result;
use lanecast::internal::{CachedFile, CachedPrefix, cached_models, native, remove_cached, remove_prefixes};

use crate::{console, host};

#[derive(Subcommand)]
pub enum CacheArgs {
    /// List the models, with their files, stored prefixes and sizes
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove a repository or a URL. With a path or a quantization after the repository, remove only that
    Remove {
        model: String,
        /// Remove only its stored prefixes
        #[arg(long)]
        prefixes: bool,
    },
}

pub async fn run(command: CacheArgs) -> Result<()> {
    match command {
        CacheArgs::List { json } => list(json).await,
        CacheArgs::Remove { model, prefixes } => {
            let model = if Path::new(&model).exists() { native::listed_name(model.as_ref())? } else { model };
            let freed = match prefixes {
                true => remove_prefixes(host::store(), &model).await?,
                false => remove_cached(host::store(), &model).await?,
            };
            console::print(&format!("removed {}\n", HumanBytes(freed)))
        }
    }
}

async fn list(json: bool) -> Result<()> {
    let models = cached_models(host::store()).await;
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
        for CachedPrefix { tokens, bytes } in model.prefixes {
            line(
                bytes,
                &if tokens > 0 { format!("  a prefix of {tokens} tokens") } else { "  an incomplete prefix".into() },
            )?;
        }
    }
    Ok(())
}
