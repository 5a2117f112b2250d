//! Reads `tokenizer.json`. A step that is not built is refused by name, since skipping it would give other ids.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use lanecast_base::{Error, Result, bail, error};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{
    AddedToken, Algorithm, Bert, Bpe, Charsmap, Cutter, Matches, PairFrame, Parts, Pattern, Pieces, Prefixed, Spelling,
    TextNormalizer, Tokenizer, Unigram,
};

/// Members that are parsed when they are needed. As `Value`s, a large vocabulary's merges would take over 100 MB.
struct Members<'a>(HashMap<String, &'a RawValue>);

impl<'a> Members<'a> {
    fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<T> {
        parse(self.raw(name)).map_err(|error| error.within(name))
    }

    fn raw(&self, name: &str) -> &'a str {
        self.0.get(name).map_or("null", |raw| raw.get())
    }
}

impl Tokenizer {
    pub fn from_json(json: &str) -> Result<Self> {
        let file = Members(parse(json)?);
        let (model, pieces) = model(&Members(file.get("model")?))?;
        let mut parts = Parts {
            model,
            pieces,
            spelling: spelling(&file.get("decoder")?),
            normalizers: Vec::new(),
            cutters: Vec::new(),
            frame: Default::default(),
            pair: PairFrame::default(),
        };
        for step in steps(&file.get("normalizer")?, "normalizers") {
            parts.normalizers.extend(normalizers(step)?);
        }
        for step in steps(&file.get("pre_tokenizer")?, "pretokenizers") {
            parts.cutters.extend(cutters(step)?);
        }
        for step in steps(&file.get("post_processor")?, "processors") {
            let Some(([before, after], pair)) = frames(step)? else { continue };
            parts.pair = pair;
            parts.frame[0].splice(..0, before);
            parts.frame[1].extend(after);
        }
        Self::new(parts, file.get::<Option<Vec<AddedToken>>>("added_tokens")?.unwrap_or_default())
    }
}

fn model(members: &Members) -> Result<(Algorithm, Pieces)> {
    let text = |name| members.get::<Option<String>>(name);
    let flag = |name| members.raw(name) == "true";
    let most_characters: Option<usize> = members.get("max_input_chars_per_word")?;
    // Old files have no type.
    let guess = match members.raw("merges") {
        _ if members.raw("vocab").starts_with('[') => "Unigram",
        "null" if most_characters.is_some() => "WordPiece",
        "null" => "WordLevel",
        _ => "BPE",
    };
    let kind = text("type")?.unwrap_or(guess.into());
    if kind == "Unigram" {
        let (texts, scores): (Vec<_>, _) = members.get::<Vec<(String, f64)>>("vocab")?.into_iter().unzip();
        let pieces = Pieces::new(texts.into_iter().zip(0..))?;
        let unigram = Unigram::new(&pieces, scores, members.get("unk_id")?, flag("byte_fallback"))?;
        return Ok((Algorithm::Unigram(unigram), pieces));
    }
    let pieces = Pieces::new(members.get::<HashMap<String, u32>>("vocab")?)?;
    let unknown = text("unk_token")?;
    let inner_prefix = text("continuing_subword_prefix")?.unwrap_or_default();
    let model = match &kind[..] {
        "BPE" => {
            let mut bpe = Bpe {
                merges: HashMap::new(),
                unknown: unknown.and_then(|text| pieces.id(&text)),
                fuses_unknown: flag("fuse_unk"),
                falls_back_to_bytes: flag("byte_fallback"),
                prefers_whole: flag("ignore_merges"),
                inner_prefix,
                end_suffix: text("end_of_word_suffix")?.unwrap_or_default(),
            };
            for (rank, merge) in (0..).zip(members.get::<Vec<&RawValue>>("merges")?) {
                let merge: Value = parse(merge.get())?;
                let pair = merge.as_str().map_or(merge[0].as_str().zip(merge[1].as_str()), |both| both.split_once(' '));
                let (left, right) = pair.ok_or_else(|| error!(Tokenizer, "merge {rank} is not a pair"))?;
                bpe.add_merge(rank, left, right, &pieces)?;
            }
            Algorithm::Bpe(bpe)
        }
        "WordPiece" => Algorithm::WordPiece {
            unknown: unknown.unwrap_or_default(),
            inner_prefix,
            most_characters: most_characters.unwrap_or(100),
        },
        "WordLevel" => Algorithm::WordLevel { unknown: unknown.unwrap_or_default() },
        _ => bail!(Tokenizer, "the model {kind} is not supported"),
    };
    Ok((model, pieces))
}

fn normalizers(step: &Value) -> Result<Vec<TextNormalizer>> {
    Ok(vec![match kind(step) {
        form @ ("NFC" | "NFD" | "NFKC" | "NFKD") => TextNormalizer::Form(form.into()),
        "Lowercase" => TextNormalizer::Lowercase,
        "Strip" => TextNormalizer::Strip { left: step["strip_left"] == true, right: step["strip_right"] == true },
        "StripAccents" => TextNormalizer::replace(r"\p{M}", "")?,
        "Prepend" => TextNormalizer::Prepend(field(step, "prepend")?),
        "Replace" => TextNormalizer::Replace(pattern(step)?, field(step, "content")?),
        "Precompiled" => {
            let table = BASE64_STANDARD.decode(field::<String>(step, "precompiled_charsmap")?);
            TextNormalizer::Table(Charsmap::new(&table.unwrap_or_default())?)
        }
        "Nmt" => {
            let spaces = r"[\t\n\f\r\x{1680}\x{200B}-\x{200F}\x{2028}\x{2029}\x{2581}\x{FEFF}\x{FFFD}]";
            let controls = r"[\x01-\x08\x0B\x0E-\x1F\x7F\x8F\x9F]";
            return Ok(vec![TextNormalizer::replace(controls, "")?, TextNormalizer::replace(spaces, " ")?]);
        }
        "BertNormalizer" => {
            let lowercase = step["lowercase"] == true;
            return TextNormalizer::bert(Bert {
                cleans: step["clean_text"] == true,
                parts_ideographs: step["handle_chinese_chars"] == true,
                strips_accents: step["strip_accents"].as_bool().unwrap_or(lowercase),
                lowercase,
            });
        }
        _ => return Err(unsupported("normalizer", step)),
    }])
}

fn cutters(step: &Value) -> Result<Vec<Cutter>> {
    Ok(vec![match kind(step) {
        "Split" => Cutter::Split {
            pattern: pattern(step)?,
            matches: field(step, "behavior")?,
            inverted: step["invert"] == true,
        },
        "Whitespace" => Cutter::keeping(r"[\w\u200C\u200D]+|[^\w\u200C\u200D\s]+")?,
        "WhitespaceSplit" => Cutter::keeping(r"\S+")?,
        "BertPreTokenizer" => Cutter::bert()?,
        "CharDelimiterSplit" => Cutter::at(Pattern::Literal(field(step, "delimiter")?), Matches::Removed),
        "Punctuation" => {
            let matches: Option<Matches> = field(step, "behavior")?;
            Cutter::at(Pattern::new(Cutter::PUNCTUATION)?, matches.unwrap_or(Matches::Isolated))
        }
        "Digits" => {
            let digits = if step["individual_digits"] == true { r"\p{N}" } else { r"\p{N}+" };
            Cutter::at(Pattern::new(digits)?, Matches::Isolated)
        }
        "ByteLevel" => {
            let prefixed = if step["add_prefix_space"] == true { Prefixed::Always } else { Prefixed::Never };
            let words = Cutter::at(Pattern::new(Cutter::GPT2_WORDS)?, Matches::Isolated);
            let words = (step["use_regex"] != false).then_some(words);
            let prefix = Cutter::MarkSpaces { mark: " ".into(), prefixed };
            return Ok([Some(prefix), words, Some(Cutter::SpellBytes)].into_iter().flatten().collect());
        }
        "Metaspace" => {
            let mark: String = field(step, "replacement")?;
            let scheme: Option<_> = field(step, "prepend_scheme")?;
            let usual = if step["add_prefix_space"] == false { Prefixed::Never } else { Prefixed::Always };
            let words = Cutter::at(Pattern::Literal(mark.clone()), Matches::MergedWithNext);
            let marks = Cutter::MarkSpaces { mark, prefixed: scheme.unwrap_or(usual) };
            return Ok([marks].into_iter().chain((step["split"] != false).then_some(words)).collect());
        }
        _ => return Err(unsupported("pre-tokenizer", step)),
    }])
}

/// The special tokens that a post-processor adds to one text and to two, if it adds any.
fn frames(step: &Value) -> Result<Option<([Vec<u32>; 2], PairFrame)>> {
    let id =
        |role: &str| u32::deserialize(&step[role][1]).map_err(|cause| error!(Tokenizer, "post_processor: {cause}"));
    let pair = match kind(step) {
        "ByteLevel" => return Ok(None),
        "BertProcessing" => PairFrame::bert(id("cls")?, id("sep")?),
        "RobertaProcessing" => PairFrame::roberta(id("cls")?, id("sep")?),
        "TemplateProcessing" => {
            let [before, after, _] = template(step, "single")?;
            let is_typed = step["pair"].as_array().into_iter().flatten().any(|part| part["Sequence"]["type_id"] == 1);
            return Ok(Some(([before, after], PairFrame { around: template(step, "pair")?, is_typed })));
        }
        _ => return Err(unsupported("post-processor", step)),
    };
    Ok(Some(([pair.around[0].clone(), pair.around[2].clone()], pair)))
}

/// The special tokens before the first text of a template, after it, and after the second.
fn template(step: &Value, name: &str) -> Result<[Vec<u32>; 3]> {
    let mut around: [Vec<u32>; 3] = Default::default();
    let mut side = 0;
    for part in step[name].as_array().into_iter().flatten() {
        match part["SpecialToken"]["id"].as_str() {
            Some(name) => around[side].extend(field::<Vec<u32>>(&step["special_tokens"][name], "ids")?),
            None => side = 2.min(side + 1),
        }
    }
    Ok(around)
}

fn spelling(decoder: &Value) -> Spelling {
    let has = |wanted| steps(decoder, "decoders").into_iter().any(|step| kind(step) == wanted);
    if has("ByteLevel") { Spelling::ByteLevel } else { Spelling::SentencePiece { strips: has("Strip") } }
}

/// With sequences, which have their steps under `list`, laid flat.
fn steps<'a>(step: &'a Value, list: &str) -> Vec<&'a Value> {
    match step[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None => Vec::from_iter(Some(step).filter(|step| !step.is_null())),
    }
}

fn pattern(step: &Value) -> Result<Pattern> {
    match step["pattern"]["Regex"].as_str() {
        Some(regex) => Pattern::new(regex),
        None => field(&step["pattern"], "String").map(Pattern::Literal),
    }
}

fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or_default()
}

fn field<'a, T: Deserialize<'a>>(step: &'a Value, name: &str) -> Result<T> {
    T::deserialize(&step[name]).map_err(|cause| error!(Tokenizer, "{} {name}: {cause}", kind(step)))
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| error!(Tokenizer, "{cause}"))
}

fn unsupported(role: &str, step: &Value) -> Error {
    error!(Tokenizer, "the {role} {} is not supported", step["type"])
}
