//! GGUF, versions 2 and 3.

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::{Result, bail, ensure, error, sort};

use super::{MAX_FILES, MAX_TENSORS, TensorInfo, Tensors, join, numbered};
use crate::encoding::{Encoding, FORMATS};
use crate::source::{File, HeaderReader, Location};
use crate::weight::{Span, Weight};

/// Gemma's header, with a vocabulary of 262,144, has 15 MB and 1.3 million items.
const MAX_HEADER: u64 = 64 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_ITEMS: u64 = 1 << 22;

pub struct Gguf {
    pub metadata: Metadata,
    pub tensors: Tensors,
}

#[derive(Debug)]
enum MetadataValue {
    /// Also integers and booleans: those that matter are exact in an `f64`.
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

pub struct Metadata(HashMap<String, MetadataValue>);

impl Metadata {
    fn get<'a, T>(&'a self, key: &str, kind: &str, pick: impl Fn(&'a MetadataValue) -> Option<T>) -> Result<Option<T>> {
        let wrong = || error!(InvalidModel, "the metadata entry {key} is not {kind}");
        self.0.get(key).map(|value| pick(value).ok_or_else(wrong)).transpose()
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number", |value| if let MetadataValue::Number(number) = value { Some(*number) } else { None })
    }

    pub fn count(&self, key: &str) -> Result<Option<u32>> {
        self.get(key, "a whole number below 2^32", |value| match value {
            MetadataValue::Number(number) if f64::from(*number as u32) == *number => Some(*number as u32),
            _ => None,
        })
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(
            key,
            "a string",
            |value| if let MetadataValue::Text(text) = value { Some(text.as_str()) } else { None },
        )
    }

    pub fn numbers(&self, key: &str) -> Result<Option<&[f64]>> {
        self.get(key, "a list of numbers", |value| {
            if let MetadataValue::Numbers(list) = value { Some(&list[..]) } else { None }
        })
    }

    pub fn texts(&self, key: &str) -> Result<Option<&[String]>> {
        self.get(
            key,
            "a list of strings",
            |value| if let MetadataValue::Texts(list) = value { Some(&list[..]) } else { None },
        )
    }
}

/// An entry that must be there: `required(key, |key| metadata.count(key))`.
pub fn required<T>(key: &str, get: impl FnOnce(&str) -> Result<Option<T>>) -> Result<T> {
    get(key)?.ok_or_else(|| error!(InvalidModel, "the metadata entry {key} is missing"))
}

/// The whole model, of which the file at `path` may be any one part.
pub async fn read_parts(location: &Location, path: &str) -> Result<Gguf> {
    let named = read(location.require(path).await?).await?;
    let count = named.metadata.count("split.count")?.unwrap_or(1) as usize;
    if count <= 1 {
        return Ok(named);
    }
    ensure!(count <= MAX_FILES, InvalidModel, "{path} claims {count} parts; the limit is {MAX_FILES}");
    let Some((stem, own, _)) = path.strip_suffix(".gguf").and_then(numbered).filter(|name| name.2 == count) else {
        bail!(
            NotFound,
            "{path} is one of {count} parts, which must all be given and end like -00001-of-{count:05}.gguf"
        );
    };
    let mut named = Some(named);
    let mut part = async |number: usize| {
        let path = format!("{stem}-{number:05}-of-{count:05}.gguf");
        let part = match named.take_if(|_| number == own) {
            Some(named) => named,
            None => read(location.require(&path).await?).await?,
        };
        let place = [part.metadata.count("split.no")?, part.metadata.count("split.count")?];
        let is_right = place == [number - 1, count].map(|number| Some(number as u32));
        ensure!(is_right, InvalidModel, "{path} is not part {number} of {count}");
        Ok(part)
    };
    let mut whole = part(1).await?;
    for number in 2..=count {
        join(&mut whole.tensors, part(number).await?.tensors)?;
    }
    let found = whole.tensors.len();
    let claimed = whole.metadata.count("split.tensors.count")?;
    let claimed = claimed.map_or(found, |claimed| claimed as usize);
    ensure!(found == claimed, InvalidModel, "the parts of {stem} have {found} tensors, and should have {claimed}");
    Ok(whole)
}

async fn read(file: Rc<dyn File>) -> Result<Gguf> {
    let mut header = GgufHeader(HeaderReader::new(file.clone()), MAX_ITEMS);
    header.0.skip(4)?;
    let version = header.u32().await?;
    ensure!(
        matches!(version, 2 | 3),
        UnknownFormat,
        "{} is GGUF version {version}; little-endian 2 and 3 are supported",
        file.name()
    );
    let tensor_count = header.length("tensors", MAX_TENSORS).await?;
    let mut metadata = Metadata(HashMap::new());
    for _ in 0..header.length("metadata entries", MAX_ENTRIES).await? {
        metadata.0.insert(header.text().await?, header.value().await?);
    }

    let mut entries = Vec::new();
    for _ in 0..tensor_count {
        entries.push(header.tensor().await?);
    }
    let alignment = metadata.count("general.alignment")?.unwrap_or(32);
    ensure!(alignment.is_power_of_two(), InvalidModel, "general.alignment is {alignment}, not a power of two");
    let data = header.0.position().next_multiple_of(alignment.into());
    let mut tensors = Tensors::new();
    sort::by_key(&mut entries, |entry| entry.offset);
    for (index, entry) in entries.iter().enumerate() {
        let GgufEntry { name, shape, kind, .. } = entry;
        let within = |error: lanecast_base::Error| error.within(format_args!("tensor {name}"));
        let stored = |encoding| entry.weight(&file, data, alignment, encoding, entries.get(index + 1));
        let integers = (*kind == I32).then(|| stored(Encoding::Raw(4)).ok()).flatten();
        let weight = match encoding(*kind) {
            Ok(encoding) => Ok(stored(encoding).map_err(within)?),
            Err(error) => Err(within(error)),
        };
        join(&mut tensors, [(name.clone(), TensorInfo { shape: shape.clone(), weight, integers })])?;
    }
    Ok(Gguf { metadata, tensors })
}

const I32: u32 = 26;

fn encoding(kind: u32) -> Result<Encoding> {
    let name = match kind {
        0 => return Ok(Encoding::F32),
        1 => return Ok(Encoding::F16),
        30 => return Ok(Encoding::BF16),
        9 => "Q8_1",
        15 => "Q8_K",
        24..=28 => ["I8", "I16", "I32", "I64", "F64"][kind as usize - 24],
        _ => "unknown",
    };
    let format = FORMATS.into_iter().find(|format| format.id == kind);
    format
        .map(Encoding::Blocks)
        .ok_or_else(|| error!(UnsupportedWeightFormat, "weight format {kind} ({name}) is not supported"))
}

struct GgufEntry {
    name: String,
    shape: Vec<u64>,
    kind: u32,
    offset: u64,
}

impl GgufEntry {
    /// Tensors start at `data`, and `next` is the one after it there.
    fn weight(
        &self,
        file: &Rc<dyn File>,
        data: u64,
        alignment: u32,
        encoding: Encoding,
        next: Option<&Self>,
    ) -> Result<Weight> {
        let offset = self.offset;
        let (rows, cols) = Weight::measure(&self.shape, encoding)?;
        let bytes = rows as u64 * encoding.row_bytes(cols) as u64;
        ensure!(
            offset.is_multiple_of(alignment.into()),
            InvalidModel,
            "its {encoding:?} data starts at {offset}, which is no multiple of the alignment {alignment}"
        );
        let room = next.map_or(file.size().saturating_sub(data), |next| next.offset).saturating_sub(offset);
        // Id 42 once had 34 bytes for 128 weights, where it now has 36.
        let older = bytes / 36 * 34;
        ensure!(
            self.kind != 42 || room >= bytes || !(older..=older.next_multiple_of(alignment.into())).contains(&room),
            UnsupportedWeightFormat,
            "its Q2_0 is the older kind, in blocks of 128 weights; convert the model again, to blocks of 64"
        );
        if let Some(next) = next.filter(|_| room < bytes) {
            bail!(InvalidModel, "its {bytes} bytes of {encoding:?} overlap tensor {}", next.name);
        }
        Weight::stored(&self.shape, encoding, Span::new(file, data.saturating_add(offset), bytes)?)
    }
}

/// With how many more items its lists may have.
struct GgufHeader(HeaderReader, u64);

impl GgufHeader {
    const STRING: u32 = 8;
    const ARRAY: u32 = 9;

    async fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.0.array().await?))
    }

    async fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.0.array().await?))
    }

    async fn length(&mut self, of: &str, limit: u64) -> Result<usize> {
        let length = self.u64().await?;
        ensure!(length <= limit, InvalidModel, "{} claims {length} {of}; the limit is {limit}", self.0.file().name());
        Ok(length as usize)
    }

    async fn text(&mut self) -> Result<String> {
        let length = self.length("bytes in a string", MAX_HEADER).await?;
        let name = self.0.file().name();
        let end = self.0.position() + length as u64;
        ensure!(end <= MAX_HEADER, InvalidModel, "{name} has a header of over {MAX_HEADER} bytes");
        Ok(String::from_utf8_lossy(self.0.take(length).await?).into_owned())
    }

    async fn number(&mut self, kind: u32) -> Result<f64> {
        Ok(match kind {
            0 | 7 => u8::from_le_bytes(self.0.array().await?).into(),
            1 => i8::from_le_bytes(self.0.array().await?).into(),
            2 => u16::from_le_bytes(self.0.array().await?).into(),
            3 => i16::from_le_bytes(self.0.array().await?).into(),
            4 => self.u32().await?.into(),
            5 => self.u32().await?.cast_signed().into(),
            6 => f32::from_bits(self.u32().await?).into(),
            10 => self.u64().await? as f64,
            11 => self.u64().await?.cast_signed() as f64,
            12 => f64::from_bits(self.u64().await?),
            _ => bail!(InvalidModel, "{} has a metadata value of unsupported type {kind}", self.0.file().name()),
        })
    }

    async fn value(&mut self) -> Result<MetadataValue> {
        match self.u32().await? {
            Self::STRING => Ok(MetadataValue::Text(self.text().await?)),
            Self::ARRAY => self.array().await,
            kind => Ok(MetadataValue::Number(self.number(kind).await?)),
        }
    }

    async fn array(&mut self) -> Result<MetadataValue> {
        let kind = self.u32().await?;
        let mut texts = Vec::new();
        let mut numbers = Vec::new();
        let items = self.length("more items in its lists", self.1).await?;
        self.1 -= items as u64;
        for _ in 0..items {
            match kind {
                Self::STRING => texts.push(self.text().await?),
                _ => numbers.push(self.number(kind).await?),
            }
        }
        Ok(if kind == Self::STRING { MetadataValue::Texts(texts) } else { MetadataValue::Numbers(numbers) })
    }

    async fn tensor(&mut self) -> Result<GgufEntry> {
        let name = self.text().await?;
        let rank = self.u32().await?;
        ensure!(rank <= 4, InvalidModel, "tensor {name} has {rank} axes; GGUF allows 4");
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.insert(0, self.u64().await?);
        }
        Ok(GgufEntry { name, shape, kind: self.u32().await?, offset: self.u64().await? })
    }
}
