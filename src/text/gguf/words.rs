//! How byte-level vocabularies cut text into words. GGUF only has a name for that.

use crate::error::{Result, bail};
use crate::text::tokenizer::{Cutter, Matches, Pattern};

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}{1,3}";

#[derive(Default)]
pub struct Words {
    cut: Cut,
    /// Text is put in Unicode's form C first.
    pub composes: bool,
    /// A word that is a piece is taken as it is, whatever the merges would make of it.
    pub prefers_whole: bool,
    /// Whether a text gets a BOS token, and an EOS token, where the file does not say.
    pub starts: bool,
    pub ends: bool,
}

#[derive(Default)]
enum Cut {
    #[default]
    Gpt2,
    DigitsThenGpt2,
    Pattern(String),
}

impl Words {
    /// A wrong guess would give wrong ids silently, so an unknown name is an error.
    pub fn named(name: &str) -> Result<Self> {
        let by = |cut| Self { cut, ..Self::default() };
        Ok(match name {
            "gpt-2" | "phi-2" | "granite-docling" => by(Cut::Gpt2),
            "roberta-bpe" => Self { starts: true, ends: true, ..by(Cut::Gpt2) },
            "smollm" | "starcoder" | "refact" | "command-r" => by(Cut::DigitsThenGpt2),
            "qwen2" | "deepseek-r1-qwen" => Self { composes: true, ..by(runs_of(r"\p{L}", DIGIT)) },
            "qwen35" => Self { composes: true, ..by(runs_of(r"\p{L}\p{M}", DIGIT)) },
            "dbrx" => by(runs_of(r"\p{L}", DIGITS)),
            // Llama 3's vocabulary without its BOS token, as SmolLM3 has it.
            "smaug-bpe" => Self { prefers_whole: true, ..by(runs_of(r"\p{L}", DIGITS)) },
            "llama-bpe" | "llama3" | "llama-v3" | "lfm2" | "pixtral" => {
                Self { prefers_whole: true, starts: true, ..by(runs_of(r"\p{L}", DIGITS)) }
            }
            "gpt-4o" => by(by_case(&format!("{CONTRACTIONS}?"), DIGITS)),
            "tekken" => Self { prefers_whole: true, starts: true, ..by(by_case("", DIGIT)) },
            _ => bail!(Tokenizer, "the GGUF pre-tokenizer {name} is not supported"),
        })
    }

    pub fn cutters(&self) -> Result<Vec<Cutter>> {
        let patterns = match &self.cut {
            Cut::Gpt2 => vec![Cutter::GPT2_WORDS],
            Cut::DigitsThenGpt2 => vec![DIGIT, Cutter::GPT2_WORDS],
            Cut::Pattern(pattern) => vec![&pattern[..]],
        };
        let cuts = patterns.into_iter().map(|words| Ok(Cutter::at(Pattern::new(words)?, Matches::Isolated)));
        cuts.chain([Ok(Cutter::SpellBytes)]).collect()
    }
}

/// A word is a run of `letters`.
fn runs_of(letters: &str, digits: &str) -> Cut {
    Cut::Pattern(format!(r"{CONTRACTIONS}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"))
}

/// A word ends where a capital follows a small letter.
fn by_case(ending: &str, digits: &str) -> Cut {
    let words = format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
    Cut::Pattern(format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"))
}
