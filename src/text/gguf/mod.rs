//! Builds a tokenizer from a GGUF vocabulary.

mod words;

use lanecast_base::{Result, bail, sort};
use lanecast_io::format::gguf::{Metadata, required};
use words::Words;

use super::tokenizer::{
    AddedToken, Algorithm, Bert, Bpe, Charsmap, Cutter, Matches, PairFrame, Parts, Pattern, Pieces, Spelling,
    TextNormalizer, Tokenizer, Unigram,
};

pub const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";

const NORMAL: f64 = 1.0;
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// Longer pieces are not tried as the result of a merge, which would take quadratic time.
const MAX_PIECE_BYTES: usize = 256;

pub fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    let vocabulary = || GgufVocabulary::read(metadata);
    let id = |role: &str| metadata.count(&format!("tokenizer.ggml.{role}_token_id"));
    let added = |role: &str, usually: bool, usual_id: Option<u32>| -> Result<_> {
        let adds = flag(metadata, &format!("add_{role}_token"), usually)?;
        Ok(id(role)?.or(usual_id).filter(|_| adds))
    };
    let pre = metadata.text("tokenizer.ggml.pre")?.unwrap_or("gpt-2");
    let kind = match (metadata.text("tokenizer.ggml.model")?.unwrap_or("none"), pre) {
        // These have listed merges, but no bytes for characters.
        ("gpt2", "gemma4" | "granite-embed-multi-311m") => "gemma4",
        ("gpt2", "sarvam-moe" | "whitespace") => pre,
        (kind, _) => kind,
    };
    let (mut parts, frame) = match kind {
        "gpt2" => {
            let words = Words::named(pre)?;
            let frame = [added("bos", words.starts, None)?, added("eos", words.ends, None)?];
            (vocabulary()?.byte_level(words)?, frame)
        }
        "llama" => (vocabulary()?.sentence_piece()?, [added("bos", true, Some(1))?, added("eos", false, Some(2))?]),
        // Early files say that it takes no BOS token, but it does.
        "gemma4" => (vocabulary()?.gemma4()?, [id("bos")?, added("eos", false, None)?]),
        "sarvam-moe" => {
            let cutters = vec![Cutter::at(Pattern::new(r"\n+")?, Matches::Isolated)];
            (Parts { cutters, ..vocabulary()?.gemma4()? }, [added("bos", false, None)?, added("eos", false, None)?])
        }
        "whitespace" => (vocabulary()?.by_white_space()?, [added("bos", false, None)?, added("eos", false, None)?]),
        "t5" => (vocabulary()?.unigram()?, [added("bos", false, None)?, added("eos", true, Some(1))?]),
        "bert" => {
            let parts = vocabulary()?.word_piece()?;
            // The misspelling is the format's.
            let frame = [id("bos")?.or(parts.pieces.id("[CLS]")), id("seperator")?.or(parts.pieces.id("[SEP]"))];
            (parts, frame)
        }
        other => bail!(
            Tokenizer,
            "the GGUF vocabulary is of kind {other}; gpt2 (byte-level BPE), llama (SentencePiece), gemma4, \
             whitespace, t5 (Unigram) and bert (WordPiece) are supported"
        ),
    };
    if let [Some(start), Some(end)] = frame {
        // GGUF calls RoBERTa bert too, and only its vocabulary tells it apart.
        let is_roberta = kind != "bert" && metadata.text("general.architecture")? == Some("bert");
        parts.pair = if is_roberta { PairFrame::roberta(start, end) } else { PairFrame::bert(start, end) };
    }
    parts.frame = frame.map(Vec::from_iter);
    let whole_tokens = vocabulary()?.whole_tokens(&parts.pieces)?;
    Tokenizer::new(parts, whole_tokens)
}

struct GgufVocabulary<'a> {
    metadata: &'a Metadata,
    texts: &'a [String],
    kinds: &'a [f64],
    scores: &'a [f64],
}

impl<'a> GgufVocabulary<'a> {
    fn read(metadata: &'a Metadata) -> Result<Self> {
        Ok(Self {
            metadata,
            texts: required("tokenizer.ggml.tokens", |key| metadata.texts(key))?,
            kinds: metadata.numbers("tokenizer.ggml.token_type")?.unwrap_or_default(),
            scores: metadata.numbers("tokenizer.ggml.scores")?.unwrap_or_default(),
        })
    }

    fn byte_level(&self, words: Words) -> Result<Parts> {
        let pieces = self.pieces()?;
        let model = self.with_listed_merges(Bpe { prefers_whole: words.prefers_whole, ..Bpe::default() }, &pieces)?;
        let normalizers = Vec::from_iter(words.composes.then(|| TextNormalizer::Form("NFC".into())));
        Ok(Parts { spelling: Spelling::ByteLevel, ..parts(normalizers, words.cutters()?, model, pieces) })
    }

    /// SentencePiece joins the neighbours whose union scores highest. That is BPE with a merge for
    /// every way to cut a piece in two, ranked by the piece's score.
    fn sentence_piece(&self) -> Result<Parts> {
        let mut ranked: Vec<_> = (0..self.texts.len())
            .filter(|&id| self.kind(id) == NORMAL && self.texts[id].len() <= MAX_PIECE_BYTES)
            .collect();
        sort::by(&mut ranked, |&a, &b| self.score(b).total_cmp(&self.score(a)));
        let pieces = self.pieces()?;
        let mut bpe = self.with_bytes();
        for text in ranked.into_iter().map(|id| &self.texts[id]) {
            let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            for (left, right) in cuts.filter(|(left, right)| pieces.id(left).and(pieces.id(right)).is_some()) {
                bpe.add_merge(bpe.merges.len() as u32, left, right, &pieces)?;
            }
        }
        Ok(parts(self.marked_spaces(true)?, Vec::new(), Algorithm::Bpe(bpe), pieces))
    }

    /// SentencePiece's spelling, with its merges listed.
    fn gemma4(&self) -> Result<Parts> {
        let pieces = self.pieces()?;
        Ok(parts(self.marked_spaces(false)?, Vec::new(), self.with_listed_merges(self.with_bytes(), &pieces)?, pieces))
    }

    fn by_white_space(&self) -> Result<Parts> {
        let pieces = self.pieces()?;
        let model = self.with_listed_merges(Bpe { falls_back_to_bytes: true, ..Bpe::default() }, &pieces)?;
        let lowercase = flag(self.metadata, "normalizer.lowercase", false)?.then_some(TextNormalizer::Lowercase);
        Ok(parts(Vec::from_iter(lowercase), vec![Cutter::keeping(r"\S+")?], model, pieces))
    }

    fn unigram(&self) -> Result<Parts> {
        let mut normalizers = Vec::new();
        if let Some(numbers) = self.metadata.numbers(CHARSMAP)? {
            // They are stored signed or unsigned.
            let bytes: Vec<_> = numbers.iter().map(|&byte| byte as i16 as u8).collect();
            normalizers.push(TextNormalizer::Table(Charsmap::new(&bytes)?));
        }
        if flag(self.metadata, "remove_extra_whitespaces", false)? {
            normalizers
                .extend([TextNormalizer::Strip { left: true, right: true }, TextNormalizer::replace(" {2,}", " ")?]);
        }
        normalizers.extend(self.marked_spaces(false)?);
        let pieces = self.pieces()?;
        let scores = (0..self.texts.len()).map(|id| self.score(id)).collect();
        let model = Algorithm::Unigram(Unigram::new(&pieces, scores, self.unknown(), false)?);
        Ok(parts(normalizers, vec![Cutter::at(Pattern::Literal("▁".into()), Matches::MergedWithNext)], model, pieces))
    }

    /// GGUF marks the pieces that start a word with `▁`, where WordPiece marks the others with `##`.
    fn word_piece(&self) -> Result<Parts> {
        let respell = |(id, text): (usize, &String)| match text.strip_prefix('▁') {
            Some(first) => first.to_owned(),
            None if self.is_whole(id) || text.starts_with('[') && text.ends_with(']') => text.clone(),
            None => format!("##{text}"),
        };
        let pieces = Pieces::new(self.texts.iter().enumerate().map(respell).zip(0..))?;
        let unknown = self.metadata.count("tokenizer.ggml.unknown_token_id")?.and_then(|id| pieces.text(id));
        let unknown = unknown.unwrap_or("[UNK]").into();
        let model = Algorithm::WordPiece { unknown, inner_prefix: "##".into(), most_characters: 100 };
        let lowercase = flag(self.metadata, "normalizer.lowercase", true)?;
        let strips_accents = flag(self.metadata, "normalizer.strip_accents", lowercase)?;
        let normalizers =
            TextNormalizer::bert(Bert { cleans: true, parts_ideographs: true, strips_accents, lowercase })?;
        Ok(parts(normalizers, vec![Cutter::bert()?], model, pieces))
    }

    /// A character without a piece is spelled in bytes.
    fn with_bytes(&self) -> Bpe {
        Bpe { unknown: self.unknown(), fuses_unknown: true, falls_back_to_bytes: true, ..Bpe::default() }
    }

    fn with_listed_merges(&self, mut bpe: Bpe, pieces: &Pieces) -> Result<Algorithm> {
        for (rank, merge) in (0..).zip(required("tokenizer.ggml.merges", |key| self.metadata.texts(key))?) {
            if let Some((left, right)) = merge.split_once(' ') {
                bpe.add_merge(rank, left, right, pieces).map_err(|error| error.within("the GGUF vocabulary"))?;
            }
        }
        Ok(Algorithm::Bpe(bpe))
    }

    fn marked_spaces(&self, usually_prefixed: bool) -> Result<Vec<TextNormalizer>> {
        let prefix =
            flag(self.metadata, "add_space_prefix", usually_prefixed)?.then(|| TextNormalizer::Prepend("▁".into()));
        Ok(prefix.into_iter().chain([TextNormalizer::Replace(Pattern::Literal(" ".into()), "▁".into())]).collect())
    }

    /// Those that are found in the text before it is cut into words.
    fn whole_tokens(&self, pieces: &Pieces) -> Result<Vec<AddedToken>> {
        // Phi-3's special tokens swallow the white space after them, which GGUF has no field for.
        let is_phi3 = self.metadata.text("general.architecture")? == Some("phi3")
            && self.metadata.text("tokenizer.ggml.model")? == Some("llama");
        let token = |id: usize| {
            let content = pieces.text(id as u32)?;
            let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&content);
            let special = self.kind(id) != USER_DEFINED;
            Some(AddedToken { content: content.into(), special, rstrip, ..AddedToken::default() })
        };
        Ok((0..self.texts.len()).filter(|&id| self.is_whole(id)).filter_map(token).collect())
    }

    fn is_whole(&self, id: usize) -> bool {
        [UNKNOWN, CONTROL, USER_DEFINED].contains(&self.kind(id))
    }

    fn unknown(&self) -> Option<u32> {
        (0..self.texts.len()).find(|&id| self.kind(id) == UNKNOWN).map(|id| id as u32)
    }

    fn pieces(&self) -> Result<Pieces> {
        Pieces::new(self.texts.iter().cloned().zip(0..))
    }

    fn kind(&self, id: usize) -> f64 {
        self.kinds.get(id).copied().unwrap_or(NORMAL)
    }

    fn score(&self, id: usize) -> f64 {
        self.scores.get(id).copied().unwrap_or(0.0)
    }
}

fn parts(normalizers: Vec<TextNormalizer>, cutters: Vec<Cutter>, model: Algorithm, pieces: Pieces) -> Parts {
    let spelling = Spelling::SentencePiece { strips: false };
    Parts { normalizers, cutters, model, pieces, spelling, frame: Default::default(), pair: PairFrame::default() }
}

fn flag(metadata: &Metadata, name: &str, usually: bool) -> Result<bool> {
    Ok(metadata.number(&format!("tokenizer.ggml.{name}"))?.map_or(usually, |flag| flag != 0.0))
}
