//! Safetensors: one file, or shards behind an index.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use lanecast_base::{Error, Result, ensure, error, sort};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{MAX_FILES, TensorInfo, Tensors, join, mxfp4, numbered};
use crate::encoding::Encoding;
use crate::source::{File, HeaderReader, Location, MAX_TEXT, sibling};
use crate::weight::{Span, Weight};

/// Tensors of U8 have it until all shards are read.
const BYTES: Encoding = Encoding::Raw(1);

#[derive(Deserialize)]
struct SafetensorsEntry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

pub async fn read(file: Rc<dyn File>) -> Result<Tensors> {
    read_shard(file).await.map(decode_bytes)
}

async fn read_shard(file: Rc<dyn File>) -> Result<Tensors> {
    let invalid = |cause| error!(InvalidModel, "{} has an invalid safetensors header: {cause}", file.name());
    let mut reader = HeaderReader::new(file.clone());
    let length = u64::from_le_bytes(reader.array().await?);
    ensure!(
        length <= MAX_TEXT,
        InvalidModel,
        "{} claims a header of {length} bytes; the limit is {MAX_TEXT}",
        file.name()
    );
    let mut header: serde_json::Map<_, _> =
        serde_json::from_slice(reader.take(length as usize).await?).map_err(invalid)?;
    header.remove("__metadata__");

    let mut tensors = Tensors::new();
    let mut places = Vec::new();
    for (name, entry) in header {
        let within = |error: Error| error.within(format_args!("tensor {name}"));
        let SafetensorsEntry { dtype, shape, data_offsets: [start, end] } =
            serde_json::from_value(entry).map_err(invalid).map_err(within)?;
        let span =
            Span::new(&file, reader.position().saturating_add(start), end.saturating_sub(start)).map_err(within)?;
        let bytes = [("I32", 4), ("I64", 8)].into_iter().find(|(name, _)| *name == dtype);
        let integers = bytes.and_then(|(_, bytes)| Weight::stored(&shape, Encoding::Raw(bytes), span.clone()).ok());
        let weight = encoding(&dtype).and_then(|encoding| Weight::stored(&shape, encoding, span)).map_err(within);
        places.extend((start < end).then(|| (start, end, name.clone())));
        join(&mut tensors, [(name, TensorInfo { shape, weight, integers })])?;
    }
    sort::by(&mut places, Ord::cmp);
    match places.array_windows().find(|[(_, end, _), (start, ..)]| end > start) {
        Some([(.., a), (.., b)]) => Err(error!(InvalidModel, "in {}, the tensors {a} and {b} overlap", file.name())),
        None => Ok(tensors),
    }
}

/// The start of a file of these matrices of f32, with room for their values. `metadata` is an object of strings.
pub fn header(matrices: Vec<(String, [usize; 2])>, metadata: Value) -> Vec<u8> {
    let mut header = json!({"__metadata__": metadata});
    let mut end = 0;
    for (name, [rows, cols]) in matrices {
        header[name] = json!({"dtype": "F32", "shape": [rows, cols], "data_offsets": [end, end + 4 * rows * cols]});
        end += 4 * rows * cols;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
    file.reserve_exact(end);
    file
}

fn encoding(dtype: &str) -> Result<Encoding> {
    match dtype {
        "F32" => Ok(Encoding::F32),
        "F16" => Ok(Encoding::F16),
        "BF16" => Ok(Encoding::BF16),
        "U8" => Ok(BYTES),
        _ => Err(unsupported(dtype)),
    }
}

fn unsupported(dtype: &str) -> Error {
    error!(UnsupportedWeightFormat, "weight format {dtype} is not supported; use F32, F16 or BF16")
}

/// Each pair of `NAME_blocks` and `NAME_scales` becomes one tensor of MXFP4, under the first name. No other bytes have
/// a meaning.
fn decode_bytes(mut tensors: Tensors) -> Tensors {
    let is_bytes = |tensor: &TensorInfo| tensor.weight.as_ref().is_ok_and(|weight| weight.encoding == BYTES);
    let mut names = BTreeSet::new();
    names.extend(tensors.iter().filter(|(_, tensor)| is_bytes(tensor)).map(|(name, _)| name.clone()));
    for name in &names {
        let partner = name.strip_suffix("_blocks").and_then(|stem| names.get(&format!("{stem}_scales")));
        let scales = partner.and_then(|partner| tensors.remove(partner));
        let Some(tensor) = tensors.get_mut(name) else { continue };
        match scales.ok_or_else(|| unsupported("U8")).and_then(|scales| mxfp4::join(tensor, &scales)) {
            Ok(joined) => *tensor = joined,
            Err(error) => tensor.weight = Err(error.within(format_args!("tensor {name}"))),
        }
    }
    tensors
}

pub async fn read_index(location: &Location, path: &str) -> Result<Tensors> {
    let file = location.require(path).await?;
    let index: Index = serde_json::from_str(&file.read_text(MAX_TEXT).await?).map_err(|cause| {
        error!(UnknownFormat, "{} is neither a model nor a safetensors index: {cause}", file.name())
    })?;
    let mut tensors = Tensors::new();
    let shards = index.weight_map.values().collect::<BTreeSet<_>>();
    ensure!(shards.len() <= MAX_FILES, InvalidModel, "{path} names {} shards; the limit is {MAX_FILES}", shards.len());
    for shard in shards {
        let own = read_shard(location.require(&sibling(path, shard)?).await?).await?;
        // Where two shards have a tensor, the index decides.
        join(
            &mut tensors,
            own.into_iter().filter(|(name, _)| index.weight_map.get(name).is_none_or(|home| home == shard)),
        )?;
    }
    Ok(decode_bytes(tensors))
}

/// The index that a shard such as `model-00001-of-00002.safetensors` belongs to.
pub fn index_of_shard(path: &str) -> Option<String> {
    numbered(path.strip_suffix(".safetensors")?).map(|(stem, ..)| format!("{stem}.safetensors.index.json"))
}
