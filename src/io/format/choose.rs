//! Picks one model among the files of a folder or repository.

use lanecast_base::{Result, bail, error, sort};

use crate::source::{Location, has_tag};

/// Q4_K_M, then the nearest in size and quality.
const USUAL_TAGS: &str = "Q4_K_M Q4_K_XL Q4_K_L Q4_K_S Q4_K Q4_0 IQ4_NL IQ4_XS MXFP4_MOE MXFP4 NVFP4 Q4_1 \
    Q5_K_S Q5_K_M Q5_K_L Q5_K_XL Q5_K Q5_0 Q5_1 Q6_K Q6_K_L Q6_K_XL Q8_0 Q8_K_XL F16 FP16 BF16 F32 FP32";

/// An embedding is compared with those of other programs, so it must be near the original's.
const PRECISE_TAGS: &str = "F16 FP16 BF16 F32 FP32 Q8_K_XL Q8_0 Q6_K_XL Q6_K_L Q6_K Q5_K_XL Q5_K_L Q5_K_M Q5_K Q5_K_S";

/// The last resort, best first.
const COARSE_TAGS: &str = "Q3_K_XL Q3_K_L Q3_K_M Q3_K IQ3_M IQ3_S Q3_K_S IQ3_XS IQ3_XXS Q2_K_XL Q2_K_L Q2_K Q2_K_S \
    IQ2_M IQ2_S IQ2_XS IQ2_XXS Q2_0 TQ2_0 TQ1_0 IQ1_M IQ1_S Q1_0";

/// A decoder with its embedding apart has `decoder_model_merged` for `model`.
const GENERATOR_ONNX: &str = "model_q4.onnx model_q4f16.onnx model.onnx model_fp16.onnx";
const PRECISE_ONNX: &str = "model.onnx model_fp16.onnx model_quantized.onnx model_int8.onnx model_uint8.onnx";

/// Words in the names of what comes with a model: heads and small models that draft tokens for it, adapters, and
/// the statistics that it was quantized by.
const COMPANIONS: [&str; 9] = ["mtp", "draft", "eagle", "eagle3", "dflash", "lora", "adapter", "imatrix", "vocoder"];

pub struct ChosenModel {
    pub path: String,
    /// Another GGUF, to take if this one is an embedder.
    pub precise: Option<String>,
    pub has_rivals: bool,
}

pub async fn model(location: &Location, is_known: fn(&serde_json::Value) -> bool) -> Result<ChosenModel> {
    let (folder, tag) = match location.selector.as_deref() {
        Some(folder) if folder.ends_with('/') => (folder, None),
        // No quantization tag has a dot or a slash.
        Some(path) if path.contains(['.', '/']) || location.open(path).await?.is_some() => {
            return Ok(ChosenModel { path: path.into(), precise: None, has_rivals: false });
        }
        tag => ("", tag),
    };
    let mut paths = location.list().await?;
    paths.retain(|path| path.starts_with(folder));
    sort::by_key(&mut paths, |path| (path.matches('/').count(), path.clone()));
    let forms = Candidates::of(&paths);
    let name = location.name();
    let gguf = best(&forms.gguf, &|path| gguf_rank(path, USUAL_TAGS));
    let safetensors = best(&forms.safetensors, &safetensors_rank);
    let config = |path| location.companion_json(path, "config.json");
    let path = match (tag, gguf, safetensors, forms.onnx.first()) {
        (Some(tag), ..) => {
            let tagged: Vec<_> = forms.gguf.iter().chain(&forms.onnx).copied().filter(|it| has_tag(it, tag)).collect();
            best(&tagged, &|path| usize::from(path.ends_with(".onnx")) + onnx_rank(path, "")).ok_or_else(|| {
                error!(NotFound, "{name} has no file or quantization called {tag}; its models are {:?}", forms.all())
            })?
        }
        (_, Some(gguf), ..) => gguf,
        (_, _, Some(safetensors), None) => safetensors,
        (_, _, Some(safetensors), _) if is_known(&config(safetensors).await?) => safetensors,
        (.., Some(&first)) => {
            let names =
                if forms.onnx.len() > 1 && generates(location, first).await? { GENERATOR_ONNX } else { PRECISE_ONNX };
            best(&forms.onnx, &|path| onnx_rank(path, names)).unwrap_or(first)
        }
        _ => bail!(NotFound, "{name} has no .gguf, .safetensors or .onnx file"),
    };
    let precise = best(&forms.gguf, &|path| gguf_rank(path, &format!("{PRECISE_TAGS} {USUAL_TAGS}")));
    let precise = precise.filter(|&precise| tag.is_none() && precise != path).map(String::from);
    Ok(ChosenModel { path: path.into(), precise, has_rivals: forms.all().len() > 1 })
}

/// Whether an ONNX graph's name or the files beside it show a model that generates text, which alone can bear 4 bits.
async fn generates(location: &Location, path: &str) -> Result<bool> {
    let has = async |name| location.companion(path, name).await.map(|file| file.is_some());
    // An embedder that was trained from a decoder keeps that one's configs.
    if file_name(location.name()).to_ascii_lowercase().contains("embed") || has("modules.json").await? {
        return Ok(false);
    }
    let config = location.companion_json(path, "config.json").await?;
    let class = config["architectures"][0].as_str().unwrap_or_default();
    Ok(file_name(path).starts_with("decoder_model")
        || ["CausalLM", "LMHeadModel", "ConditionalGeneration"].iter().any(|ending| class.ends_with(ending))
        || has("generation_config.json").await?)
}

/// The first of the lowest rank, if possible without a companion's word anywhere in its name.
fn best<'a>(paths: &[&'a str], rank: &dyn Fn(&str) -> usize) -> Option<&'a str> {
    paths.iter().copied().min_by_key(|path| (words(path).iter().any(|word| COMPANIONS.contains(&&**word)), rank(path)))
}

fn words(path: &str) -> Vec<String> {
    path.split(['/', '-', '_', '.']).map(str::to_ascii_lowercase).collect()
}

/// Its name or a folder's starts with such a word. Further on, the word may only say that a model includes one.
fn is_companion(path: &str) -> bool {
    path.split('/').any(|name| COMPANIONS.contains(&&*words(name)[0]))
}

/// A file with none of the tags comes before the coarse ones.
fn gguf_rank(path: &str, tags: &str) -> usize {
    let place = |tags: &str| tags.split(' ').position(|tag| has_tag(path, tag));
    place(tags).unwrap_or_else(|| tags.len() + place(COARSE_TAGS).map_or(0, |place| place + 1))
}

/// As transformers looks for them, in the outermost folder.
fn safetensors_rank(path: &str) -> usize {
    let own = match file_name(path) {
        "model.safetensors" => 0,
        "model.safetensors.index.json" => 1,
        name => 2 + usize::from(!name.ends_with(".json")),
    };
    4 * path.matches('/').count() + own
}

fn onnx_rank(path: &str, names: &str) -> usize {
    let own = file_name(path).replace("decoder_model_merged", "model");
    let is_other = path.ends_with(".onnx") && !own.starts_with("model");
    names.split(' ').position(|name| name == own).unwrap_or(names.len() + usize::from(is_other))
}

/// The vision encoder for the GGUF at `model`: one that is named for no other model, from its folder if possible.
pub async fn mmproj_path(location: &Location, model: &str) -> Result<Option<String>> {
    path_beside(location, model, is_mmproj).await
}

/// Likewise for its multi-token head.
pub async fn mtp_path(location: &Location, model: &str) -> Result<Option<String>> {
    path_beside(location, model, is_mtp).await
}

async fn path_beside(location: &Location, model: &str, is_wanted: fn(&str) -> bool) -> Result<Option<String>> {
    const TAGS: [&str; 4] = ["Q8_0", "F16", "BF16", "F32"];
    let mut paths = if location.can_list() { location.list().await? } else { Vec::new() };
    paths.retain(|path| is_wanted(path) && path.to_ascii_lowercase().ends_with(".gguf") && belongs(path, model));
    let rank =
        |path: &String| (!model.starts_with(folder(path)), TAGS.iter().take_while(|tag| !has_tag(path, tag)).count());
    sort::by(&mut paths, Ord::cmp);
    Ok(paths.into_iter().min_by_key(rank))
}

fn is_mmproj(path: &str) -> bool {
    file_name(path).to_ascii_lowercase().contains("mmproj")
}

fn is_mtp(path: &str) -> bool {
    file_name(path).to_ascii_lowercase().starts_with("mtp-")
}

/// Whether each word of a further file's name is one of the model's, or says only what it is.
fn belongs(further: &str, model: &str) -> bool {
    let words =
        |path: &str| file_name(path).to_ascii_lowercase().split(['-', '.']).map(String::from).collect::<Vec<_>>();
    let is_plain =
        |word: &str| ["mmproj", "mtp", "model", "gguf", "f16", "bf16", "f32", "fp16", "q8_0"].contains(&word);
    let own = words(model);
    words(further).iter().all(|word| is_plain(word) || own.contains(word))
}

fn folder(path: &str) -> &str {
    &path[..path.len() - file_name(path).len()]
}

/// The candidates of each format.
struct Candidates<'a> {
    gguf: Vec<&'a str>,
    safetensors: Vec<&'a str>,
    onnx: Vec<&'a str>,
}

impl<'a> Candidates<'a> {
    fn of(paths: &'a [String]) -> Self {
        let all = Self::among(paths, &|path| !is_mmproj(path));
        let models = Self::among(paths, &|path| !is_mmproj(path) && !is_mtp(path) && !is_companion(path));
        if models.all().is_empty() { all } else { models }
    }

    fn among(paths: &'a [String], is_wanted: &dyn Fn(&str) -> bool) -> Self {
        let ending = |ending: &str| -> Vec<&'a str> {
            paths
                .iter()
                .map(String::as_str)
                .filter(|it| it.to_ascii_lowercase().ends_with(ending) && is_wanted(it))
                .collect()
        };
        let mut safetensors = ending(".safetensors");
        let indexes = ending(".safetensors.index.json");
        // An index stands for its shards.
        safetensors.retain(|path| indexes.is_empty() || !path.contains("-of-"));
        safetensors.extend(indexes);
        Self { gguf: ending(".gguf"), safetensors, onnx: ending(".onnx") }
    }

    fn all(&self) -> Vec<&'a str> {
        [&self.gguf[..], &self.safetensors, &self.onnx].concat()
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
