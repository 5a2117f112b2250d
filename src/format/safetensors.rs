//! Safetensors: one file, or shards behind an index.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use serde::Deserialize;

use super::{Tensor, Tensors};
use crate::encoding::Encoding;
use crate::error::{Error, Result, ensure, error};
use crate::source::{File, Location, Reader, sibling};
use crate::weight::{Span, Weight};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

pub async fn read(file: Rc<dyn File>) -> Result<Tensors> {
    let invalid = |cause| error!(InvalidModel, "{} has an invalid safetensors header: {cause}", file.name());
    let mut reader = Reader::new(file.clone());
    let length = u64::from_le_bytes(reader.array().await?);
    ensure!(
        length <= MAX_HEADER,
        InvalidModel,
        "{} claims a header of {length} bytes; the limit is {MAX_HEADER}",
        file.name()
    );
    let mut header: serde_json::Map<_, _> =
        serde_json::from_slice(reader.take(length as usize).await?).map_err(invalid)?;
    header.remove("__metadata__");

    let mut tensors = Tensors::new();
    for (name, entry) in header {
        let within = |error: Error| error.within(format_args!("tensor {name}"));
        let Entry { dtype, shape, data_offsets: [start, end] } =
            serde_json::from_value(entry).map_err(invalid).map_err(within)?;
        let span =
            Span::new(&file, reader.position().saturating_add(start), end.saturating_sub(start)).map_err(within)?;
        let weight = encoding(&dtype).and_then(|encoding| Weight::stored(&shape, encoding, span)).map_err(within);
        tensors.insert(name, Tensor { shape, weight });
    }
    Ok(tensors)
}

fn encoding(dtype: &str) -> Result<Encoding> {
    match dtype {
        "F32" => Ok(Encoding::F32),
        "F16" => Ok(Encoding::F16),
        "BF16" => Ok(Encoding::BF16),
        _ => Err(error!(UnsupportedWeightFormat, "weight format {dtype} is not supported; use F32, F16 or BF16")),
    }
}

pub async fn read_index(location: &Location, path: &str) -> Result<Tensors> {
    let file = location.require(path).await?;
    let index: Index = serde_json::from_str(&file.read_text().await?).map_err(|cause| {
        error!(UnknownFormat, "{} is neither a model nor a safetensors index: {cause}", file.name())
    })?;
    let mut tensors = Tensors::new();
    for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
        tensors.extend(read(location.require(&sibling(path, shard)?).await?).await?);
    }
    Ok(tensors)
}

/// The index that a shard such as `model-00001-of-00002.safetensors` belongs to.
pub fn index_of_shard(path: &str) -> Option<String> {
    let (numbered, total) = path.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    (number.parse::<u32>().is_ok() && total.parse::<u32>().is_ok()).then(|| format!("{stem}.safetensors.index.json"))
}
