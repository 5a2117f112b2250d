//! Picks one model among the files of a folder or repository.

use crate::error::{Result, bail, error};
use crate::report::Reporter;
use crate::source::{Location, has_tag};

/// Q4_K_M, then the nearest in size and quality.
#[rustfmt::skip]
const GGUF_TAGS: [&str; 14] = [
    "Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_NL", "IQ4_XS", "Q4_1", "Q5_K_S", "Q5_K_M",
    "Q5_0", "Q5_1", "Q6_K", "Q8_0", "F16", "BF16",
];
/// A decoder with its embedding apart has `decoder_model_merged` for `model`.
const ONNX_NAMES: [&str; 3] = ["model_q4.onnx", "model_q4f16.onnx", "model.onnx"];

pub async fn model_path(
    location: &Location,
    is_known: fn(&serde_json::Value) -> bool,
    reporter: &Reporter,
) -> Result<String> {
    // No quantization tag has a dot or a slash.
    if let Some(path) = &location.selector
        && (path.contains(['.', '/']) || location.open(path).await?.is_some())
    {
        return Ok(path.clone());
    }
    let mut paths = location.list().await?;
    paths.sort_by_key(|path| (path.matches('/').count(), path.clone()));
    let forms = Forms::of(&paths);
    let name = location.name();
    let path = match &location.selector {
        Some(tag) => {
            forms.gguf.iter().chain(&forms.onnx).find(|path| has_tag(path, tag)).copied().ok_or_else(|| {
                error!(NotFound, "{name} has no file or quantization called {tag}; its models are {:?}", forms.all())
            })?
        }
        None => match (forms.gguf.first(), forms.safetensors.first(), forms.onnx.first()) {
            (Some(&gguf), ..) => gguf,
            (_, Some(&safetensors), Some(&onnx)) => {
                let config = location.companion_json(safetensors, "config.json").await?;
                if config.is_some_and(|config| is_known(&config)) { safetensors } else { onnx }
            }
            (_, Some(&only), None) | (_, None, Some(&only)) => only,
            (None, None, None) => bail!(NotFound, "{name} has no .gguf, .safetensors or .onnx file"),
        },
    };
    if forms.all().len() > 1 {
        reporter.note(format!("taking {path} from {name}"));
    }
    Ok(path.into())
}

/// The vision encoder for the GGUF at `model`: one that is named for no other model, from its folder if possible.
pub async fn mmproj_path(location: &Location, model: &str) -> Result<Option<String>> {
    const TAGS: [&str; 4] = ["Q8_0", "F16", "BF16", "F32"];
    let mut paths = if location.can_list() { location.list().await? } else { Vec::new() };
    paths.retain(|path| is_mmproj(path) && path.to_lowercase().ends_with(".gguf") && belongs(path, model));
    let rank =
        |path: &String| (!model.starts_with(folder(path)), TAGS.iter().take_while(|tag| !has_tag(path, tag)).count());
    paths.sort();
    Ok(paths.into_iter().min_by_key(rank))
}

fn is_mmproj(path: &str) -> bool {
    file_name(path).to_lowercase().contains("mmproj")
}

/// Whether each word of an `mmproj`'s name is one of the model's, or says only what it is.
fn belongs(mmproj: &str, model: &str) -> bool {
    let words = |path: &str| file_name(path).to_lowercase().split(['-', '.']).map(String::from).collect::<Vec<_>>();
    let is_plain = |word: &str| ["mmproj", "model", "gguf", "f16", "bf16", "f32", "fp16", "q8_0"].contains(&word);
    let own = words(model);
    words(mmproj).iter().all(|word| is_plain(word) || own.contains(word))
}

fn folder(path: &str) -> &str {
    &path[..path.len() - file_name(path).len()]
}

/// The candidates of each format, best first.
struct Forms<'a> {
    gguf: Vec<&'a str>,
    safetensors: Vec<&'a str>,
    onnx: Vec<&'a str>,
}

impl<'a> Forms<'a> {
    fn of(paths: &'a [String]) -> Self {
        let ending = |ending: &str| -> Vec<&'a str> {
            paths.iter().map(String::as_str).filter(|path| path.to_lowercase().ends_with(ending)).collect()
        };
        let mut gguf = ending(".gguf");
        gguf.retain(|path| !is_mmproj(path));
        gguf.sort_by_key(|path| GGUF_TAGS.iter().take_while(|tag| !has_tag(path, tag)).count());
        let mut safetensors = ending(".safetensors.index.json");
        if safetensors.is_empty() {
            safetensors = ending(".safetensors");
            safetensors.sort_by_key(|path| file_name(path) != "model.safetensors");
        }
        let mut onnx = ending(".onnx");
        onnx.sort_by_key(|path| {
            let own = file_name(path).replace("decoder_model_merged", "model");
            (ONNX_NAMES.iter().take_while(|&&name| own != name).count(), !own.starts_with("model"))
        });
        Self { gguf, safetensors, onnx }
    }

    fn all(&self) -> Vec<&'a str> {
        [&self.gguf[..], &self.safetensors, &self.onnx].concat()
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
