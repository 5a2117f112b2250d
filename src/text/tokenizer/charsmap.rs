//! SentencePiece's table of replacements: the size of a double-array trie, the trie, and the texts at its leaves.

use std::sync::OnceLock;

use lanecast_base::{Error, Result, error, parts};
use unicode_segmentation::UnicodeSegmentation;

const LEAF: u32 = 1 << 31;
const LABEL: u32 = LEAF | 0xff;
const HAS_LEAF: u32 = 0x100;

/// A grapheme of more bytes is replaced a character at a time.
const MOST_GRAPHEME_BYTES: usize = 5;

type Graphemes = fn(&str) -> Vec<&str>;

/// Its tables are large, and few models that chat need them.
static GRAPHEMES: OnceLock<Graphemes> = OnceLock::new();

pub struct Charsmap {
    graphemes: Graphemes,
    units: Vec<u32>,
    texts: String,
}

impl Charsmap {
    /// Must come before `new`.
    pub async fn load_code() -> Result<()> {
        let load = async || {
            GRAPHEMES.get_or_init(|| |text| text.graphemes(true).collect());
            Ok(())
        };
        parts::graphemes(load).await
    }

    pub fn new(bytes: &[u8]) -> Result<Self> {
        let graphemes = *GRAPHEMES.get().ok_or_else(|| error!(Tokenizer, "a charsmap is where none was expected"))?;
        let (size, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
        let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize).ok_or_else(damaged)?;
        let units = trie.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let map = Self { graphemes, units, texts: str::from_utf8(texts).map_err(|_| damaged())?.into() };
        map.unit(offset(map.unit(0)?) | 0xff)?;
        for (at, &unit) in (0..).zip(&map.units).filter(|&(_, unit)| unit & LEAF == 0) {
            map.unit((at ^ offset(unit)) | 0xff)?;
            if unit & HAS_LEAF != 0 {
                map.leaf(at ^ offset(unit))?;
            }
        }
        Ok(map)
    }

    fn unit(&self, at: u32) -> Result<u32> {
        self.units.get(at as usize).copied().ok_or_else(damaged)
    }

    fn leaf(&self, at: u32) -> Result<&str> {
        let rest = self.texts.get((self.unit(at)? & !LEAF) as usize..);
        Ok(rest.and_then(|rest| rest.split_once('\0')).ok_or_else(damaged)?.0)
    }

    /// As Hugging Face's tokenizers do it, by graphemes. SentencePiece itself takes the longest entry.
    pub fn apply(&self, text: &str) -> Result<String> {
        let mut replaced = String::new();
        for grapheme in (self.graphemes)(text) {
            match self.shortest_entry(grapheme)?.filter(|_| grapheme.len() <= MOST_GRAPHEME_BYTES) {
                Some(replacement) => replaced += replacement,
                None => {
                    for character in grapheme.split_inclusive(|_| true) {
                        replaced += self.shortest_entry(character)?.unwrap_or(character);
                    }
                }
            }
        }
        Ok(replaced)
    }

    /// The replacement of the shortest start of `text` that has one.
    fn shortest_entry(&self, text: &str) -> Result<Option<&str>> {
        let mut children = offset(self.unit(0)?);
        for byte in text.bytes().map(u32::from) {
            let child = self.unit(children ^ byte)?;
            if byte == 0 || child & LABEL != byte {
                break;
            }
            children ^= byte ^ offset(child);
            if child & HAS_LEAF != 0 {
                return self.leaf(children).map(Some);
            }
        }
        Ok(None)
    }
}

/// From a unit's own place to that of its children, as a mask.
fn offset(unit: u32) -> u32 {
    (unit >> 10) << ((unit & 0x200) >> 6)
}

fn damaged() -> Error {
    error!(Tokenizer, "the vocabulary's precompiled_charsmap is damaged")
}
