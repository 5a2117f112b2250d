//! Builds a tokenizer from a GGUF vocabulary.

mod charsmap;
mod words;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer as Inner,
};

use super::tokenizer::{Spelling, Tokenizer};
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::gguf::{Metadata, required};
use words::Words;

const NORMAL: f64 = 1.0;
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// Longer pieces are not tried as the result of a merge, which would take quadratic time, nor put in a trie.
const MAX_PIECE_BYTES: usize = 256;

pub fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    let vocabulary = || Vocabulary::read(metadata);
    let id = |role: &str| metadata.count(&format!("tokenizer.ggml.{role}_token_id"));
    let added = |role: &str, usually: bool, usual_id: Option<u32>| -> Result<_> {
        let adds = flag(metadata, &format!("add_{role}_token"), usually)?;
        Ok(id(role)?.or(usual_id).filter(|_| adds))
    };
    let (mut inner, spelling, frame) = match metadata.text("tokenizer.ggml.model")?.unwrap_or("none") {
        "gpt2" => {
            let words = Words::named(metadata.text("tokenizer.ggml.pre")?.unwrap_or("gpt-2"))?;
            let frame = [added("bos", words.starts, None)?, added("eos", words.ends, None)?];
            (vocabulary()?.byte_level(words)?, Spelling::ByteLevel, frame)
        }
        "llama" => {
            let frame = [added("bos", true, Some(1))?, added("eos", false, Some(2))?];
            (vocabulary()?.sentence_piece()?, Spelling::SentencePiece, frame)
        }
        // Early files say that it takes no BOS token, but it does.
        "gemma4" => (vocabulary()?.gemma4()?, Spelling::SentencePiece, [id("bos")?, added("eos", false, None)?]),
        "t5" => {
            let frame = [added("bos", false, None)?, added("eos", true, Some(1))?];
            (vocabulary()?.unigram()?, Spelling::SentencePiece, frame)
        }
        "bert" => {
            let inner = vocabulary()?.word_piece()?;
            // The misspelling is the format's.
            let frame = [id("bos")?.or(inner.token_to_id("[CLS]")), id("seperator")?.or(inner.token_to_id("[SEP]"))];
            (inner, Spelling::SentencePiece, frame)
        }
        other => bail!(
            Tokenizer,
            "the GGUF vocabulary is of kind {other}; gpt2 (byte-level BPE), llama (SentencePiece), gemma4, t5 \
             (Unigram) and bert (WordPiece) are supported"
        ),
    };
    inner.with_post_processor(Some(framing(frame)?));
    Ok(Tokenizer::new(inner, spelling, frame[0].into_iter().collect()))
}

/// Puts these before and after a whole text.
fn framing([start, end]: [Option<u32>; 2]) -> Result<PostProcessorWrapper> {
    let special =
        |name: &str, id: Option<u32>| json!({"id": name, "ids": id.as_slice(), "tokens": id.map(|_| name).as_slice()});
    let part = |kind: &str, name: &str| json!({kind: {"id": name, "type_id": 0}});
    parse(json!({
        "type": "TemplateProcessing",
        "single": [part("SpecialToken", "start"), part("Sequence", "A"), part("SpecialToken", "end")],
        "pair": [part("Sequence", "A"), part("Sequence", "B")],
        "special_tokens": {"start": special("start", start), "end": special("end", end)},
    }))
}

struct Vocabulary<'a> {
    metadata: &'a Metadata,
    pieces: &'a [String],
    kinds: &'a [f64],
    scores: &'a [f64],
}

impl<'a> Vocabulary<'a> {
    fn read(metadata: &'a Metadata) -> Result<Self> {
        Ok(Self {
            metadata,
            pieces: required("tokenizer.ggml.tokens", |key| metadata.texts(key))?,
            kinds: metadata.numbers("tokenizer.ggml.token_type")?.unwrap_or_default(),
            scores: metadata.numbers("tokenizer.ggml.scores")?.unwrap_or_default(),
        })
    }

    fn byte_level(&self, words: Words) -> Result<Inner> {
        let model = BPE::builder().vocab_and_merges(self.ids(), self.merges()?).ignore_merges(words.prefers_whole);
        let normalizers = Vec::from_iter(words.composes.then(|| json!({"type": "NFC"})));
        assemble(model.build(), normalizers, Some(words.pre_tokenizer()), self.whole_tokens())
    }

    /// SentencePiece joins the neighbours whose union scores highest. That is BPE with a merge for
    /// every way to cut a piece in two, ranked by the piece's score.
    fn sentence_piece(&self) -> Result<Inner> {
        let mut ranked: Vec<_> = (0..self.pieces.len())
            .filter(|&id| self.kind(id) == NORMAL && self.pieces[id].len() <= MAX_PIECE_BYTES)
            .collect();
        ranked.sort_by(|&a, &b| self.score(b).total_cmp(&self.score(a)));
        let (ids, mut merges) = (self.ids(), Vec::new());
        for piece in ranked.into_iter().map(|id| &self.pieces[id]) {
            let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            let known = cuts.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
            merges.extend(known.map(|(left, right)| (left.to_owned(), right.to_owned())));
        }
        // Phi-3's marks of a turn swallow the white space after them, which GGUF has no field for.
        let is_phi3 = self.metadata.text("general.architecture")? == Some("phi3");
        let whole = self.whole_tokens().map(|token| {
            let swallows = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.content.as_str());
            token.rstrip(swallows)
        });
        assemble(self.with_bytes(ids, merges).build(), self.marked_spaces(true)?, None, whole)
    }

    /// SentencePiece's spelling, with its merges listed.
    fn gemma4(&self) -> Result<Inner> {
        let model = self.with_bytes(self.ids(), self.merges()?);
        assemble(model.build(), self.marked_spaces(false)?, None, self.whole_tokens())
    }

    fn unigram(&self) -> Result<Inner> {
        let is_short = self.pieces.iter().all(|piece| piece.len() <= MAX_PIECE_BYTES);
        ensure!(is_short, Tokenizer, "the GGUF vocabulary has a piece of over {MAX_PIECE_BYTES} bytes");
        let scored = self.pieces.iter().enumerate().map(|(id, piece)| (piece.clone(), self.score(id)));
        let charsmap = self.metadata.numbers("tokenizer.ggml.precompiled_charsmap")?;
        let mut normalizers = Vec::from_iter(charsmap.map(charsmap::normalizer).transpose()?);
        if flag(self.metadata, "remove_extra_whitespaces", false)? {
            normalizers.push(json!({"type": "Strip", "strip_left": true, "strip_right": true}));
            normalizers.push(json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}));
        }
        normalizers.extend(self.marked_spaces(false)?);
        let words = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"});
        assemble(Unigram::from(scored.collect(), self.unknown(), false), normalizers, Some(words), self.whole_tokens())
    }

    /// GGUF marks the pieces that start a word with `▁`, where WordPiece marks the others with `##`.
    fn word_piece(&self) -> Result<Inner> {
        let respell = |(id, piece): (usize, &String)| match piece.strip_prefix('▁') {
            Some(first) => first.to_owned(),
            None if self.is_whole(id) || piece.starts_with('[') && piece.ends_with(']') => piece.clone(),
            None => format!("##{piece}"),
        };
        let pieces: Vec<_> = self.pieces.iter().enumerate().map(respell).collect();
        let respelled = Vocabulary { pieces: &pieces, ..*self };
        let unknown = self.metadata.count("tokenizer.ggml.unknown_token_id")?.and_then(|id| pieces.get(id as usize));
        let model =
            WordPiece::builder().vocab(respelled.ids()).unk_token(unknown.map_or("[UNK]".into(), String::clone));
        let lowercase = flag(self.metadata, "normalizer.lowercase", true)?;
        let normalizer = json!({
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": true,
            "strip_accents": flag(self.metadata, "normalizer.strip_accents", lowercase)?,
            "lowercase": lowercase,
        });
        assemble(model.build(), vec![normalizer], Some(json!({"type": "BertPreTokenizer"})), respelled.whole_tokens())
    }

    /// A character without a piece is spelled in bytes.
    fn with_bytes(&self, ids: Vocab, merges: Merges) -> BpeBuilder {
        let model = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true).fuse_unk(true);
        match self.unknown() {
            Some(id) => model.unk_token(self.pieces[id].clone()),
            None => model,
        }
    }

    fn marked_spaces(&self, usually_prefixed: bool) -> Result<Vec<Value>> {
        let mut steps = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        if flag(self.metadata, "add_space_prefix", usually_prefixed)? {
            steps.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        }
        Ok(steps)
    }

    fn merges(&self) -> Result<Merges> {
        let merges = required("tokenizer.ggml.merges", |key| self.metadata.texts(key))?;
        // The library would panic.
        let longest = self.pieces.iter().map(String::len).max().unwrap_or(0);
        if let Some(index) = merges.iter().position(|merge| merge.len() > longest + 1) {
            return Err(invalid(format!("merge {index} is longer than any piece")));
        }
        let pairs = merges.iter().filter_map(|merge| merge.split_once(' '));
        Ok(pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect())
    }

    /// Those that are found in the text before it is cut into words.
    fn whole_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let whole = self.pieces.iter().enumerate().filter(|&(id, _)| self.is_whole(id));
        whole.map(|(id, piece)| AddedToken::from(piece, self.kind(id) != USER_DEFINED).normalized(false))
    }

    fn is_whole(&self, id: usize) -> bool {
        [UNKNOWN, CONTROL, USER_DEFINED].contains(&self.kind(id))
    }

    fn unknown(&self) -> Option<usize> {
        (0..self.pieces.len()).find(|&id| self.kind(id) == UNKNOWN)
    }

    fn ids(&self) -> Vocab {
        self.pieces.iter().cloned().zip(0..).collect()
    }

    fn kind(&self, id: usize) -> f64 {
        self.kinds.get(id).copied().unwrap_or(NORMAL)
    }

    fn score(&self, id: usize) -> f64 {
        self.scores.get(id).copied().unwrap_or(0.0)
    }
}

fn assemble(
    model: tokenizers::Result<impl Into<ModelWrapper>>,
    normalizers: Vec<Value>,
    pre_tokenizer: Option<Value>,
    whole_tokens: impl Iterator<Item = AddedToken>,
) -> Result<Inner> {
    let mut tokenizer = Inner::new(model.map_err(invalid)?);
    let normalizer: NormalizerWrapper = parse(json!({"type": "Sequence", "normalizers": normalizers}))?;
    tokenizer.with_normalizer(Some(normalizer)).map_err(invalid)?;
    tokenizer.with_pre_tokenizer(pre_tokenizer.map(parse::<PreTokenizerWrapper>).transpose()?);
    tokenizer.add_tokens(whole_tokens).map_err(invalid)?;
    Ok(tokenizer)
}

fn flag(metadata: &Metadata, name: &str, usually: bool) -> Result<bool> {
    Ok(metadata.number(&format!("tokenizer.ggml.{name}"))?.map_or(usually, |flag| flag != 0.0))
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    error!(Tokenizer, "the GGUF vocabulary is invalid: {cause}")
}

fn parse<T: DeserializeOwned>(description: Value) -> Result<T> {
    serde_json::from_str(&description.to_string())
        .map_err(|cause| error!(Internal, "a built-in tokenizer step is invalid: {cause}"))
}
