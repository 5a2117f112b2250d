//! How a model's files say to generate: transformers' generation config, or GGUF's metadata.

use lanecast_base::{Result, ensure, error};
use lanecast_io::format::config::parse;
use lanecast_io::format::gguf::Metadata;
use serde::Deserialize;
use serde_json::Value;

/// How many of the last tokens llama.cpp penalizes.
const USUAL_WINDOW: f64 = 64.0;

/// What transformers once saved for a `max_length` that nobody had set.
const UNSET_LENGTH: usize = 20;

/// Ways to choose a token that are not built, each with the value that turns it off, if it has one.
const UNBUILT: [(&str, Option<f64>); 9] = [
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("guidance_scale", Some(1.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("dola_layers", None),
    ("exponential_decay_length_penalty", None),
    ("forced_eos_token_id", None),
    ("watermarking_config", None),
];
const UNBUILT_FILTERS: [(&str, Option<f64>); 4] =
    [("typical_p", Some(1.0)), ("epsilon_cutoff", Some(0.0)), ("eta_cutoff", Some(0.0)), ("top_h", None)];

/// The fields have transformers' names and meanings.
#[derive(Default, Deserialize)]
pub struct GenerationConfig {
    do_sample: Option<bool>,
    pub temperature: Option<f64>,
    pub top_k: Option<f64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    /// How many of the last tokens that penalty is for, if not all.
    #[serde(skip)]
    pub penalty_window: Option<usize>,
    sequence_bias: Option<Vec<(Vec<u32>, f32)>>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    pub suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    no_repeat_ngram_size: Option<usize>,
    min_length: Option<usize>,
    min_new_tokens: Option<usize>,
    max_length: Option<usize>,
    max_new_tokens: Option<usize>,
    #[serde(skip)]
    pub stop_strings: Vec<String>,
    /// A setting that cannot be followed.
    #[serde(skip)]
    pub unbuilt: Option<&'static str>,
}

impl GenerationConfig {
    pub fn from_json(config: &Value) -> Result<Self> {
        let mut own: Self = parse(config).map_err(|cause| error!(InvalidModel, "{cause}"))?;
        own.stop_strings = one_or_many(config, "stop_strings", "strings", |stop| stop.as_str().map(String::from))?;
        own.stop_strings.retain(|stop| !stop.is_empty());
        match own.do_sample {
            Some(false) => own.temperature = Some(0.0),
            // transformers leaves out of the file what equals these.
            Some(true) => {
                own.temperature.get_or_insert(1.0);
                own.top_k.get_or_insert(50.0);
                own.top_p.get_or_insert(1.0);
            }
            None => {}
        }
        let filters = UNBUILT_FILTERS.iter().filter(|_| own.do_sample == Some(true));
        let is_set =
            |key: &str, off: Option<f64>| !config[key].is_null() && (off.is_none() || config[key].as_f64() != off);
        own.unbuilt = UNBUILT.iter().chain(filters).find(|(key, off)| is_set(key, *off)).map(|(key, _)| *key);
        own.checked()
    }

    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let number = |key: &str| metadata.number(&format!("general.sampling.{key}"));
        let mut unbuilt = None;
        for key in ["general.sampling.mirostat", "general.sampling.xtc_probability"] {
            unbuilt = unbuilt.or(metadata.number(key)?.filter(|&value| value != 0.0).map(|_| key));
        }
        let window = number("penalty_last_n")?.unwrap_or(USUAL_WINDOW);
        let suppressed = metadata.numbers("tokenizer.ggml.suppress_tokens")?;
        Self {
            temperature: number("temp")?,
            top_k: number("top_k")?,
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("penalty_repeat")?,
            penalty_window: (window >= 0.0).then_some(window as usize),
            suppress_tokens: suppressed.map(|ids| ids.iter().filter(|&&id| id >= 0.0).map(|&id| id as u32).collect()),
            unbuilt,
            ..Self::default()
        }
        .checked()
    }

    pub fn sampling(temperature: Option<f64>, top_k: Option<f64>, top_p: Option<f64>, min_p: Option<f64>) -> Self {
        Self { temperature, top_k, top_p, min_p, ..Self::default() }
    }

    fn checked(self) -> Result<Self> {
        let penalty = self.repetition_penalty.unwrap_or(1.0);
        let is_valid = (0.01..=100.0).contains(&penalty);
        ensure!(is_valid, InvalidModel, "the repetition_penalty is {penalty}; it must be from 0.01 to 100");
        Ok(self)
    }

    /// The most tokens of a reply to a prompt of this length.
    pub fn budget(&self, prompt: usize) -> Option<usize> {
        let whole = self.max_length.filter(|&length| length != UNSET_LENGTH && length > prompt);
        self.max_new_tokens.or(whole.map(|length| length - prompt))
    }

    /// Whether what `banned` or `biases` give may change as a reply goes on.
    pub fn follows_the_reply(&self, prompt: usize) -> bool {
        self.begin_suppress_tokens.as_ref().is_some_and(|list| !list.is_empty())
            || self.bad_words_ids.as_ref().is_some_and(|words| !words.is_empty())
            || self.sequence_bias.as_ref().is_some_and(|words| !words.is_empty())
            || self.no_repeat_ngram_size > Some(0)
            || self.shortest(prompt) > prompt
    }

    /// The tokens that may not follow `sequence`, whose first `prompt` tokens are the prompt's.
    pub fn banned(&self, sequence: &[u32], prompt: usize, end_tokens: &[u32]) -> Vec<u32> {
        let mut banned = self.suppress_tokens.clone().unwrap_or_default();
        if sequence.len() == prompt {
            banned.extend(self.begin_suppress_tokens.iter().flatten());
        }
        if sequence.len() < self.shortest(prompt) {
            banned.extend(end_tokens);
        }
        let is_an_end = |word: &[u32]| matches!(word, [token] if end_tokens.contains(token));
        let words = self.bad_words_ids.iter().flatten().filter(|word| !is_an_end(word));
        banned.extend(words.filter_map(|word| completing(sequence, word)));
        if let Some(size) = self.no_repeat_ngram_size.filter(|&size| size > 0) {
            banned.extend(sequence.windows(size).filter_map(|ngram| completing(sequence, ngram)));
        }
        banned
    }

    /// Each token that would complete a biased sequence, with its bias.
    pub fn biases(&self, sequence: &[u32]) -> impl Iterator<Item = (u32, f32)> {
        self.sequence_bias.iter().flatten().filter_map(move |(word, bias)| Some((completing(sequence, word)?, *bias)))
    }

    /// Of the prompt and its reply together.
    fn shortest(&self, prompt: usize) -> usize {
        self.min_new_tokens.map(|tokens| tokens.saturating_add(prompt)).or(self.min_length).unwrap_or(0)
    }
}

/// The last token of `word`, if `sequence` ends in the others.
fn completing(sequence: &[u32], word: &[u32]) -> Option<u32> {
    word.split_last().filter(|(_, start)| sequence.ends_with(start)).map(|(last, _)| *last)
}

/// A setting that is one of `kind`, or a list of them.
pub fn one_or_many<T>(config: &Value, key: &str, kind: &str, read: fn(&Value) -> Option<T>) -> Result<Vec<T>> {
    let items = match &config[key] {
        Value::Null => &[],
        Value::Array(items) => &items[..],
        one => std::slice::from_ref(one),
    };
    let all: Option<_> = items.iter().map(read).collect();
    all.ok_or_else(|| error!(InvalidModel, "{key} is {:.80}; it must be one or more {kind}", config[key].to_string()))
}
