//! A voice of Piper: VITS, <https://arxiv.org/abs/2106.06103>, as an ONNX graph with a JSON file beside it. It speaks
//! phonemes, which eSpeak NG makes of a text.

use std::collections::HashMap;

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::source::Location;
use lanecast_nn::Keys;
use lanecast_text::unicode::UNICODE;

/// Attention's memory grows with the square of this. It is about 20 seconds.
pub const MAX_PHONEMES: usize = 400;

const START: &str = "^";
const END: &str = "$";
const BLANK: &str = "_";

const SENTENCE_ENDS: [char; 3] = ['.', '!', '?'];

pub struct PiperConfig {
    pub sample_rate: usize,
    /// eSpeak NG's name for its language. A voice with none reads letters.
    pub espeak_voice: Option<String>,
    /// Of the noise in its sound, of its durations, and of the noise in those.
    pub scales: [f32; 3],
    speakers: HashMap<String, usize>,
    default_speaker: usize,
    ids: HashMap<String, Vec<usize>>,
    /// Diphthongs that count as one phoneme.
    clusters: Vec<String>,
}

/// A stretch of text up to a punctuation mark.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Clause {
    /// For eSpeak NG, which drops the punctuation.
    pub text: String,
    /// What follows its phonemes.
    pub ending: &'static str,
}

impl PiperConfig {
    /// Of the graph at `path`.
    pub async fn read(path: &str, location: &Location) -> Result<Self> {
        let mut name = format!("{}.json", path.rsplit('/').next().unwrap_or(path));
        let mut json = location.companion_json(path, &name).await?;
        if json.is_null() {
            json = location.companion_json(path, "config.json").await?;
            ensure!(
                !json.is_null(),
                NotFound,
                "a Piper voice needs {name}, which was not found in {}",
                location.name()
            );
            name = "config.json".into();
        }
        let keys = Keys::json(&name, &json);
        let espeak_voice = match &keys.or("phoneme_type", String::from("espeak"))?.to_lowercase()[..] {
            "espeak" | "phonemetype.espeak" => Some(espeak_voice(&keys.at("espeak")?)?),
            "text" | "phonemetype.text" => None,
            _ => return Err(keys.unsupported("phoneme_type")),
        };
        let ids = entries(&keys.at("phoneme_id_map")?)?;
        if let Some(mark) = [START, END, BLANK].into_iter().find(|&mark| !ids.contains_key(mark)) {
            bail!(InvalidModel, "{name}: phoneme_id_map has no {mark}");
        }
        let inference = keys.at("inference")?;
        let length_scale = inference.positive("length_scale")?.unwrap_or(1.0);
        let clusters = keys.or::<Vec<Vec<String>>>("vowel_clusters", Vec::new())?;
        Ok(Self {
            sample_rate: keys.at("audio")?.need("sample_rate")?,
            espeak_voice,
            scales: [inference.or("noise_scale", 0.667)?, length_scale, inference.or("noise_w", 0.8)?],
            speakers: entries(&keys.at("speaker_id_map")?)?,
            default_speaker: keys.or("default_speaker_id", 0)?,
            ids,
            clusters: clusters.iter().map(|cluster| cluster.concat()).filter(|it| !it.is_empty()).collect(),
        })
    }

    pub fn has_speaker(&self, name: &str) -> bool {
        self.speakers.contains_key(name)
    }

    pub fn speaker(&self, name: Option<&str>) -> Result<usize> {
        let Some(name) = name else { return Ok(self.default_speaker) };
        self.speakers.get(name).copied().ok_or_else(|| {
            let mut names = Vec::from_iter(self.speakers.keys().map(String::as_str));
            lanecast_base::sort::by(&mut names, Ord::cmp);
            names.insert(0, "default");
            error!(
                InvalidArgument,
                "voice: a Piper voice takes the name of one of its speakers: {:.200}",
                names.join(", ")
            )
        })
    }

    /// The ids of each sentence. As in Piper, phonemes that the voice does not know are left out.
    pub fn sentences(&self, phonemes: &str) -> Vec<Vec<usize>> {
        let phonemes = (UNICODE.normalize)(&without_language_flags(phonemes), "NFD");
        let mut sentences = vec![String::new()];
        for word in phonemes.split_whitespace().flat_map(pieces) {
            match sentences.last_mut().filter(|last| !last.ends_with(SENTENCE_ENDS)) {
                Some(last) if last.is_empty() => *last = word.into(),
                Some(last) if last.chars().count() + word.chars().count() < MAX_PHONEMES => {
                    *last += &format!(" {word}")
                }
                _ => sentences.push(word.into()),
            }
        }
        let has_sound = |sentence: &&String| sentence.chars().any(|c| c.is_alphabetic() && self.knows(&c.to_string()));
        sentences.iter().filter(has_sound).map(|sentence| self.ids_of(sentence)).collect()
    }

    fn knows(&self, phoneme: &str) -> bool {
        self.ids.contains_key(phoneme) && ![START, END, BLANK].contains(&phoneme)
    }

    /// A blank follows each phoneme.
    fn ids_of(&self, mut sentence: &str) -> Vec<usize> {
        let mut phonemes = vec![START, BLANK];
        while !sentence.is_empty() {
            let clusters = self.clusters.iter().filter(|&cluster| sentence.starts_with(cluster));
            let phoneme;
            (phoneme, sentence) =
                sentence.split_at(clusters.map(String::len).max().unwrap_or(sentence.ceil_char_boundary(1)));
            if self.knows(phoneme) {
                phonemes.extend([phoneme, BLANK]);
            }
        }
        phonemes.push(END);
        phonemes.into_iter().flat_map(|phoneme| &self.ids[phoneme]).copied().collect()
    }
}

/// It becomes an argument of a program, so it may be no option and no path.
fn espeak_voice(keys: &Keys) -> Result<String> {
    let name: String = keys.need("voice")?;
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_+/".contains(c));
    if is_name { Ok(name) } else { Err(keys.invalid("voice", "the name of a voice of eSpeak NG")) }
}

fn entries<T: lanecast_nn::FromKey>(keys: &Keys) -> Result<HashMap<String, T>> {
    keys.names().into_iter().map(|name| Ok((name.into(), keys.need(name)?))).collect()
}

/// eSpeak NG puts such as `(en)` around a word of another language.
fn without_language_flags(phonemes: &str) -> String {
    let is_flag = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    let mut parts = phonemes.split('(');
    let mut kept = String::from(parts.next().unwrap_or_default());
    for part in parts {
        kept += part.split_once(')').filter(|(name, _)| is_flag(name)).map_or(part, |(_, rest)| rest);
    }
    kept
}

/// A word, in several if it is longer than a sentence may be.
fn pieces(word: &str) -> impl Iterator<Item = &str> {
    let mut rest = word;
    std::iter::from_fn(move || {
        let piece;
        (piece, rest) = rest.split_at(rest.char_indices().nth(MAX_PHONEMES).map_or(rest.len(), |(at, _)| at));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

/// Cuts a text where eSpeak NG pauses, since the voice needs the marks that it drops.
pub fn clauses(text: &str) -> Vec<Clause> {
    let mut clauses = Vec::new();
    for paragraph in text.replace('\r', "").split("\n\n") {
        // It would take control characters for commands, and `[[` for the start of phonemes.
        let paragraph = paragraph.replace(char::is_control, " ").replace("[[", "[ [").replace("[[", "[ [");
        let mut start = 0;
        for (at, mark) in paragraph.char_indices().filter(|&(_, c)| ending_of(c).is_some()) {
            let end = paragraph.len() - paragraph[at + mark.len_utf8()..].trim_start_matches(CLOSERS).len();
            if at >= start && ends_clause(mark, &paragraph[end..]) {
                clauses.push(Clause {
                    text: paragraph[start..end].trim().into(),
                    ending: ending_of(mark).unwrap_or_default(),
                });
                start = end;
            }
        }
        let rest = paragraph[start..].trim();
        clauses.extend((!rest.is_empty()).then(|| Clause { text: rest.into(), ending: ". " }));
    }
    clauses
}

/// These stay with the mark before them.
const CLOSERS: [char; 9] = ['!', '?', '"', '\'', ')', ']', '”', '’', '»'];

fn ending_of(mark: char) -> Option<&'static str> {
    Some(match mark {
        '.' | '…' | '。' | '।' | '۔' => ". ",
        '!' | '！' => "! ",
        '?' | '？' | '؟' => "? ",
        ',' | '，' | '、' | '،' => ", ",
        ';' | '；' | '؛' | '—' => "; ",
        ':' | '：' => ": ",
        _ => return None,
    })
}

/// Not inside a number or an address, nor after an abbreviation that a small letter follows.
fn ends_clause(mark: char, rest: &str) -> bool {
    let is_spaced = rest.chars().next().is_none_or(char::is_whitespace);
    !mark.is_ascii() || is_spaced && !(mark == '.' && rest.trim_start().starts_with(char::is_lowercase))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clause_ends_at_a_mark_before_a_space() {
        let cut = clauses("It costs $3.50, e.g. at a.com! \"Really?!\" [[[x]]\u{1}\n\nA title\r\n\r\n你好，是。");
        let cut = Vec::from_iter(cut.iter().map(|clause| format!("{}|{}", clause.text, clause.ending.trim())));
        let want = [
            "It costs $3.50,|,",
            "e.g. at a.com!|!",
            "\"Really?!\"|?",
            "[ [ [x]]|.",
            "A title|.",
            "你好，|,",
            "是。|.",
        ];
        assert_eq!(cut, want);
    }

    #[test]
    fn only_flags_of_languages_are_dropped() {
        assert_eq!(without_language_flags("(en)wˈiːkɛnd(fr) (ˈa) (en-us)b"), "wˈiːkɛnd ˈa) b");
    }
}
