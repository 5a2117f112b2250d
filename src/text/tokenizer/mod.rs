//! Text to tokens, with the ids that Hugging Face's tokenizers give, and tokens to bytes: a token may end in the
//! middle of a character.
//!
//! A text is parted at its added tokens. What lies between is normalized and cut into words, which the model spells
//! in pieces. Hugging Face's own crate would add 0.5 MB to a page, mostly for tables that a browser already has.

mod added;
mod bpe;
mod charsmap;
mod cut;
mod decode;
mod dialect;
mod frame;
mod json;
mod matcher;
mod model;
mod normalize;
mod pattern;
mod pieces;
mod unigram;
mod vocab_txt;

use std::sync::OnceLock;

pub(super) use added::AddedToken;
use added::{Added, Stretch};
pub(super) use bpe::Bpe;
pub(super) use charsmap::Charsmap;
pub(super) use cut::{Cutter, Matches, Prefixed};
pub(super) use frame::PairFrame;
pub use frame::{Encoding, Truncation};
use lanecast_base::{Result, ensure};
use lanecast_grammar::{NEW_VOCABULARY, Vocabulary};
pub(super) use model::Algorithm;
pub(super) use normalize::{Bert, TextNormalizer};
pub(super) use pattern::Pattern;
pub(super) use pieces::Pieces;
pub(super) use unigram::Unigram;

use super::guard::{self, Guard};

/// A pattern may backtrack over all of them, and a browser's engine may give up on that without saying so.
const MAX_SPACES: usize = 1 << 19;

/// In bytes. A trie cannot hold a longer token, so a constrained reply does without it.
const MAX_TOKEN: usize = 1000;

pub struct Tokenizer {
    parts: Parts,
    added: Added,
    for_grammars: OnceLock<Result<Box<dyn Vocabulary>>>,
}

pub(super) struct Parts {
    pub normalizers: Vec<TextNormalizer>,
    pub cutters: Vec<Cutter>,
    pub model: Algorithm,
    pub pieces: Pieces,
    /// What goes before and after a whole text.
    pub frame: [Vec<u32>; 2],
    pub pair: PairFrame,
    pub spelling: Spelling,
}

/// How a vocabulary writes bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// A printable character stands for each byte.
    ByteLevel,
    /// `▁` is a space and `<0x0A>` a byte. `strips` if the decoder says that a text was given a space to start with.
    SentencePiece { strips: bool },
}

impl Tokenizer {
    pub(super) fn new(parts: Parts, added: Vec<AddedToken>) -> Result<Self> {
        let added = Added::new(added, &parts.pieces, &parts.normalizers)?;
        Ok(Self { parts, added, for_grammars: OnceLock::new() })
    }

    /// Adds no special tokens, but recognizes those in the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode_after(&guard::escape(text), &mut ids).map(|()| ids)
    }

    /// The names of special tokens stay text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let guard = Guard::new(self, "", Vec::new());
        let mut ids = Vec::new();
        self.encode_after(&guard.settle(&guard.protect_text(text)), &mut ids).map(|()| ids)
    }

    /// As if `text` followed an added token, unless `ids` is empty. It is escaped, and may have guards.
    pub(super) fn encode_after(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let longest = text.split(|c: char| !c.is_whitespace()).map(str::len).max().unwrap_or(0);
        ensure!(
            longest <= MAX_SPACES,
            Tokenizer,
            "the text has {longest} bytes of white space in a row; the limit is {MAX_SPACES}"
        );
        self.encode_stretch(text, false, ids.is_empty(), ids)
    }

    /// Added tokens are looked for twice: some in the text as it is, and the others once it is normalized.
    fn encode_stretch(&self, text: &str, is_normalized: bool, is_first: bool, ids: &mut Vec<u32>) -> Result<()> {
        let Parts { normalizers, cutters, model, pieces, .. } = &self.parts;
        for (index, stretch) in self.added.part(text, is_normalized)?.into_iter().enumerate() {
            let is_first = is_first && index == 0;
            match stretch {
                Stretch::Token(id) => ids.push(id),
                Stretch::Text(text) if is_normalized => {
                    cut::each_word(cutters, &guard::unescape(text), is_first, &mut |word| {
                        model.spell(word, pieces, ids)
                    })?;
                }
                Stretch::Text(text) => {
                    self.encode_stretch(&normalize::apply(normalizers, text)?, true, is_first, ids)?
                }
            }
        }
        Ok(())
    }

    /// What goes before a raw prompt: a BOS token, or nothing.
    pub fn start(&self) -> &[u32] {
        &self.parts.frame[0]
    }

    pub fn id(&self, piece: &str) -> Option<u32> {
        self.added.id(piece).or_else(|| self.parts.pieces.id(piece))
    }

    pub(super) fn special_id(&self, piece: &str) -> Option<u32> {
        self.added.id(piece).filter(|&id| self.added.get(id).is_some_and(|token| token.special))
    }

    pub(super) fn added_at(&self, text: &str) -> impl Iterator<Item = &AddedToken> {
        self.added.at(text)
    }

    pub(super) fn piece(&self, id: u32) -> Option<&str> {
        self.added.get(id).map(|token| &token.content[..]).or_else(|| self.parts.pieces.text(id))
    }

    /// Whether a text is given a space to start with. Llama's SentencePiece does that, and Gemma's does not.
    pub fn starts_with_space(&self) -> bool {
        let is_spaced = |ids: Vec<u32>| ids.first().is_some_and(|&id| self.bytes(id).starts_with(b" "));
        matches!(self.parts.spelling, Spelling::SentencePiece { strips } if strips || self.encode("a").is_ok_and(is_spaced))
    }

    /// The first `width` tokens, of which `end_tokens` are no text. The first call's result is kept.
    pub fn for_grammars(&self, width: usize, end_tokens: &[u32]) -> Result<&dyn Vocabulary> {
        let build = || {
            let mut joined = Vec::new();
            let mut lengths = vec![0; width];
            for (id, length) in (0..).zip(&mut lengths) {
                let bytes = self.bytes(id);
                if bytes.len() <= MAX_TOKEN && !end_tokens.contains(&id) {
                    *length = bytes.len() as u32;
                    joined.extend(bytes);
                }
            }
            NEW_VOCABULARY(&joined, &lengths, end_tokens)
        };
        self.for_grammars.get_or_init(build).as_deref().map_err(Clone::clone)
    }

    /// The tokens that spell the start of `bytes` after the token `before`, as they would in a prompt. The last is left
    /// out, since it may merge with what follows. There are none if `before` would merge with the first.
    pub fn continuation(&self, before: Option<u32>, bytes: &[u8]) -> Vec<u32> {
        let mut text = before.map(|id| self.bytes(id)).unwrap_or_default();
        let mut rest = bytes.utf8_chunks().next().map_or(&[][..], |chunk| chunk.valid().as_bytes());
        text.extend(rest);
        let ids = str::from_utf8(&text).ok().and_then(|text| self.encode_plain(text).ok()).unwrap_or_default();
        let mut found = Vec::new();
        for &id in ids.iter().rev() {
            let own = self.bytes(id);
            let Some(shorter) = rest.strip_suffix(&own[..]).filter(|_| (1..=MAX_TOKEN).contains(&own.len())) else {
                break;
            };
            rest = shorter;
            found.push(id);
        }
        found.into_iter().skip(1).rev().filter(|_| rest.is_empty()).collect()
    }

    /// As `bytes`, but a special token is its name.
    pub fn bytes_or_name(&self, id: u32) -> Vec<u8> {
        let bytes = self.bytes(id);
        if bytes.is_empty() { self.piece(id).unwrap_or_default().into() } else { bytes }
    }

    /// Nothing for a special token, or for an id that only pads the model's vocabulary.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let Some(piece) = self.piece(id) else { return Vec::new() };
        match (self.parts.spelling, self.added.get(id)) {
            (_, Some(added)) if added.special => Vec::new(),
            (Spelling::ByteLevel, Some(_)) => piece.into(),
            (Spelling::ByteLevel, None) => {
                piece.chars().map(cut::byte_of).collect::<Option<_>>().unwrap_or_else(|| piece.into())
            }
            (Spelling::SentencePiece { .. }, _) => {
                let byte =
                    piece.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
                byte.map_or_else(|| piece.replace('▁', " ").into_bytes(), |byte| vec![byte])
            }
        }
    }
}
