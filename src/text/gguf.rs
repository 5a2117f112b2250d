//! Builds a tokenizer from a GGUF vocabulary.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use super::tokenizer::{Spelling, Tokenizer};
use crate::error::{Result, bail, error};
use crate::format::gguf::{Metadata, required};

const NORMAL: f64 = 1.0;
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// Longer pieces are not tried as the result of a merge, which would take quadratic time.
const MAX_PIECE_BYTES: usize = 256;

pub fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    let model = metadata.text("tokenizer.ggml.model")?.unwrap_or("none");
    let vocabulary = || -> Result<_> {
        let pieces = required("tokenizer.ggml.tokens", |key| metadata.texts(key))?;
        let kinds = metadata.numbers("tokenizer.ggml.token_type")?.unwrap_or_default();
        Ok(Vocabulary { pieces, kinds, ids: pieces.iter().cloned().zip(0..).collect() })
    };
    let (inner, spelling, usually_starts) = match model {
        "gpt2" => {
            let pre = metadata.text("tokenizer.ggml.pre")?.unwrap_or("gpt-2");
            (vocabulary()?.byte_level(metadata, pre)?, Spelling::ByteLevel, is_llama3(pre))
        }
        "llama" => (vocabulary()?.sentence_piece(metadata)?, Spelling::SentencePiece, true),
        other => bail!(
            Tokenizer,
            "the GGUF vocabulary is of kind {other}; gpt2 (byte-level BPE) and llama (SentencePiece) are supported"
        ),
    };
    let starts = metadata.number("tokenizer.ggml.add_bos_token")?.map_or(usually_starts, |flag| flag != 0.0);
    let bos = metadata.count("tokenizer.ggml.bos_token_id")?.or((model == "llama").then_some(1));
    Ok(Tokenizer::new(inner, spelling, bos.filter(|_| starts).into_iter().collect()))
}

struct Vocabulary<'a> {
    pieces: &'a [String],
    kinds: &'a [f64],
    ids: Vocab,
}

impl Vocabulary<'_> {
    fn kind(&self, id: usize) -> f64 {
        self.kinds.get(id).copied().unwrap_or(NORMAL)
    }

    fn byte_level(mut self, metadata: &Metadata, pre: &str) -> Result<tokenizers::Tokenizer> {
        let pair = |merge: &String| merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
        let merges = required("tokenizer.ggml.merges", |key| metadata.texts(key))?.iter().filter_map(pair).collect();
        let model =
            BPE::builder().vocab_and_merges(std::mem::take(&mut self.ids), merges).ignore_merges(is_llama3(pre));
        let normalizer = (pre == "qwen2").then(|| json!({"type": "NFC"}));
        self.assemble(model.build(), normalizer, Some(pre_tokenizer(pre)?))
    }

    /// SentencePiece joins the neighbours whose union scores highest. That is BPE with a merge for
    /// every way to cut a piece in two, ranked by the piece's score.
    fn sentence_piece(mut self, metadata: &Metadata) -> Result<tokenizers::Tokenizer> {
        let scores = metadata.numbers("tokenizer.ggml.scores")?.unwrap_or_default();
        let score = |id: usize| scores.get(id).copied().unwrap_or(0.0);
        let mut ranked: Vec<_> = (0..self.pieces.len())
            .filter(|&id| self.kind(id) == NORMAL && self.pieces[id].len() <= MAX_PIECE_BYTES)
            .collect();
        ranked.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        let mut merges = Vec::new();
        for piece in ranked.into_iter().map(|id| &self.pieces[id]) {
            let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            let known = cuts.filter(|(left, right)| self.ids.contains_key(*left) && self.ids.contains_key(*right));
            merges.extend(known.map(|(left, right)| (left.to_owned(), right.to_owned())));
        }
        let mut model =
            BPE::builder().vocab_and_merges(std::mem::take(&mut self.ids), merges).byte_fallback(true).fuse_unk(true);
        if let Some(unknown) = (0..self.pieces.len()).find(|&id| self.kind(id) == UNKNOWN) {
            model = model.unk_token(self.pieces[unknown].clone());
        }
        let mut steps = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        if metadata.number("tokenizer.ggml.add_space_prefix")? != Some(0.0) {
            steps.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        }
        self.assemble(model.build(), Some(json!({"type": "Sequence", "normalizers": steps})), None)
    }

    fn assemble(
        &self,
        model: tokenizers::Result<BPE>,
        normalizer: Option<Value>,
        pre: Option<Value>,
    ) -> Result<tokenizers::Tokenizer> {
        let invalid = |cause| error!(Tokenizer, "the GGUF vocabulary is invalid: {cause}");
        let mut tokenizer = tokenizers::Tokenizer::new(model.map_err(invalid)?);
        tokenizer.with_normalizer(parse::<NormalizerWrapper>(normalizer)?).map_err(invalid)?;
        tokenizer.with_pre_tokenizer(parse::<PreTokenizerWrapper>(pre)?);
        let whole =
            self.pieces.iter().enumerate().filter(|&(id, _)| [UNKNOWN, CONTROL, USER_DEFINED].contains(&self.kind(id)));
        let added = whole.map(|(id, piece)| AddedToken::from(piece, self.kind(id) != USER_DEFINED).normalized(false));
        tokenizer.add_tokens(added).map_err(invalid)?;
        Ok(tokenizer)
    }
}

fn parse<T: DeserializeOwned>(description: Option<Value>) -> Result<Option<T>> {
    let parsed = description.map(|description| serde_json::from_str(&description.to_string()));
    parsed.transpose().map_err(|cause| error!(Internal, "a built-in tokenizer step is invalid: {cause}"))
}

fn is_llama3(pre: &str) -> bool {
    matches!(pre, "llama-bpe" | "llama3" | "llama-v3")
}

/// GGUF only names how text is cut into words. A wrong guess would give wrong ids silently, so an
/// unknown name is an error.
fn pre_tokenizer(name: &str) -> Result<Value> {
    const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    const LETTERS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
    const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
    const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
    let bytes = |gpt2_words: bool| {
        // GPT-2's own pattern is built into this step.
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": gpt2_words})
    };
    let with_digits = |digits: &str| {
        let pattern = [CONTRACTIONS, LETTERS, digits, SYMBOLS, SPACES].join("|");
        [json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}), bytes(false)]
    };
    let steps = match name {
        "gpt-2" => return Ok(bytes(true)),
        "smollm" | "starcoder" | "refact" | "command-r" => {
            [json!({"type": "Digits", "individual_digits": true}), bytes(true)]
        }
        "qwen2" => with_digits(r"\p{N}"),
        _ if is_llama3(name) => with_digits(r"\p{N}{1,3}"),
        _ => bail!(Tokenizer, "the GGUF pre-tokenizer {name} is not supported"),
    };
    Ok(json!({"type": "Sequence", "pretokenizers": steps}))
}
