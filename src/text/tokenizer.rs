//! Hugging Face's tokenizer, with tokens turned back into bytes rather than strings: a token may
//! end in the middle of a character.

use std::sync::OnceLock;

use tokenizers::{DecoderWrapper, Tokenizer as Inner};

use crate::error::{Result, ensure, error};
use crate::grammar::Vocabulary;

/// On about twice as many the regex engine overflows, and silently leaves the rest of the text unsplit.
const MAX_SPACES: usize = 1 << 19;

/// In bytes. A trie cannot hold a longer token, so a constrained reply does without it.
const MAX_TOKEN: usize = 1000;

pub struct Tokenizer {
    inner: Inner,
    spelling: Spelling,
    /// What goes before a raw prompt: a BOS token, or nothing.
    start: Vec<u32>,
    for_grammars: OnceLock<Result<Vocabulary>>,
}

/// How a vocabulary writes bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// A printable character stands for each byte.
    ByteLevel,
    /// `▁` is a space and `<0x0A>` a byte. The text may have been given a space to start with.
    SentencePiece,
}

impl Tokenizer {
    pub(super) fn new(inner: Inner, spelling: Spelling, start: Vec<u32>) -> Self {
        Self { inner, spelling, start, for_grammars: OnceLock::new() }
    }

    pub(super) fn from_json(json: &str) -> Result<Self> {
        let invalid = |cause| error!(Tokenizer, "{cause}");
        let mut inner: Inner = json.parse().map_err(invalid)?;
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        let is_byte_level = decodes_with(inner.get_decoder(), |step| matches!(step, DecoderWrapper::ByteLevel(_)));
        let spelling = if is_byte_level { Spelling::ByteLevel } else { Spelling::SentencePiece };
        let probe = inner.encode("a", true).map_err(invalid)?;
        let added = probe.get_special_tokens_mask().iter().take_while(|&&special| special == 1).count();
        Ok(Self::new(inner, spelling, probe.get_ids()[..added].to_vec()))
    }

    /// Adds no special tokens, but recognizes those in the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// If `framed`, between the special tokens that the tokenizer puts around a whole text.
    pub(crate) fn encode_with(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        let longest = text.split(|c: char| !c.is_whitespace()).map(str::len).max().unwrap_or(0);
        ensure!(
            longest <= MAX_SPACES,
            Tokenizer,
            "the text has {longest} bytes of white space in a row; the limit is {MAX_SPACES}"
        );
        let encoding = self
            .inner
            .encode_fast(text, framed)
            .map_err(|cause| error!(Tokenizer, "the text cannot be tokenized: {cause}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub(super) fn start(&self) -> &[u32] {
        &self.start
    }

    pub(super) fn id(&self, piece: &str) -> Option<u32> {
        self.inner.token_to_id(piece)
    }

    pub(super) fn special_id(&self, piece: &str) -> Option<u32> {
        self.id(piece).filter(|_| self.inner.get_added_vocabulary().is_special_token(piece))
    }

    pub(super) fn piece(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// Whether a text is given a space to start with. Llama's SentencePiece does that, and Gemma's does not.
    pub(crate) fn starts_with_space(&self) -> bool {
        let is_spaced = |ids: Vec<u32>| ids.first().is_some_and(|&id| self.bytes(id).starts_with(b" "));
        let strips = decodes_with(self.inner.get_decoder(), |step| matches!(step, DecoderWrapper::Strip(_)));
        self.spelling == Spelling::SentencePiece && (strips || self.encode("a").is_ok_and(is_spaced))
    }

    /// The first `width` tokens, of which `end_tokens` are no text. The first call's result is kept.
    pub(crate) fn for_grammars(&self, width: usize, end_tokens: &[u32]) -> Result<&Vocabulary> {
        let build = || {
            let (mut joined, mut lengths) = (Vec::new(), vec![0; width]);
            for (id, length) in (0..).zip(&mut lengths) {
                let bytes = self.bytes(id);
                if bytes.len() <= MAX_TOKEN && !end_tokens.contains(&id) {
                    *length = bytes.len() as u32;
                    joined.extend(bytes);
                }
            }
            Vocabulary::new(&joined, &lengths, end_tokens)
        };
        self.for_grammars.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// As `bytes`, but a special token is its name.
    pub(crate) fn bytes_or_name(&self, id: u32) -> Vec<u8> {
        let bytes = self.bytes(id);
        if bytes.is_empty() { self.piece(id).unwrap_or_default().into_bytes() } else { bytes }
    }

    /// Nothing for a special token, or for an id that only pads the model's vocabulary.
    pub(crate) fn bytes(&self, id: u32) -> Vec<u8> {
        let Some(piece) = self.piece(id) else { return Vec::new() };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        match (self.spelling, added) {
            (_, Some(added)) if added.special => Vec::new(),
            (Spelling::ByteLevel, Some(_)) => piece.into_bytes(),
            (Spelling::ByteLevel, None) => {
                piece.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| piece.into_bytes())
            }
            (Spelling::SentencePiece, _) => {
                let byte =
                    piece.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
                byte.map_or_else(|| piece.replace('▁', " ").into_bytes(), |byte| vec![byte])
            }
        }
    }
}

fn decodes_with(decoder: Option<&DecoderWrapper>, is_step: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        Some(DecoderWrapper::Sequence(steps)) => {
            steps.get_decoders().iter().any(|step| decodes_with(Some(step), is_step))
        }
        decoder => decoder.is_some_and(is_step),
    }
}

/// Printable Latin-1 bytes stand for themselves; the others are numbered in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character).checked_sub(0x100) {
        None => u8::try_from(character).ok(),
        Some(rank) => (0..=0x20).chain(0x7f..=0xa0).chain([0xad]).nth(rank as usize),
    }
}
