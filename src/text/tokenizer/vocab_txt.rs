//! Reads the `vocab.txt` of a BERT that was published without a `tokenizer.json`.

use lanecast_base::{Result, ensure, error, sort};
use serde::Deserialize;
use serde_json::Value;

use super::{AddedToken, Algorithm, Bert, Cutter, PairFrame, Parts, Pieces, Spelling, TextNormalizer, Tokenizer};

/// Others, such as Japanese BERT's, have the same file but cut words in their own way.
const CLASSES: [&str; 2] = ["BertTokenizer", "DistilBertTokenizer"];

const ROLES: [(&str, &str); 5] = [
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("unk_token", "[UNK]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

impl Tokenizer {
    /// `settings` is `tokenizer_config.json`, and `further` is `added_tokens.json`.
    pub fn from_vocab_txt(lines: &str, settings: &Value, further: &Value) -> Result<Self> {
        let class = settings["tokenizer_class"].as_str().unwrap_or(CLASSES[0]);
        let is_plain = CLASSES.contains(&class.trim_end_matches("Fast"));
        ensure!(is_plain, Tokenizer, "a {class} needs its tokenizer.json, which transformers can save");
        let pieces = Pieces::new(lines.lines().map(String::from).zip(0..))?;
        let names = ROLES.map(|(role, usual)| {
            let token = &settings[role];
            token.as_str().or(token["content"].as_str()).unwrap_or(usual)
        });
        let id = |name: &str| pieces.id(name).ok_or_else(|| error!(Tokenizer, "it has no {name}"));
        let [cls, sep] = [id(names[0])?, id(names[1])?];

        let special = names.iter().filter(|name| pieces.id(name).is_some());
        let special = special.map(|&name| AddedToken { content: name.into(), special: true, ..AddedToken::default() });
        let added = added_tokens(settings, further)?.into_iter().chain(special).collect();
        let lowercase = settings["do_lower_case"] != false;
        let normalizers = TextNormalizer::bert(Bert {
            cleans: true,
            parts_ideographs: settings["tokenize_chinese_chars"] != false,
            strips_accents: settings["strip_accents"].as_bool().unwrap_or(lowercase),
            lowercase,
        })?;
        let parts = Parts {
            normalizers,
            cutters: vec![Cutter::bert()?],
            model: Algorithm::WordPiece { unknown: names[2].into(), inner_prefix: "##".into(), most_characters: 100 },
            pieces,
            frame: [vec![cls], vec![sep]],
            pair: PairFrame::bert(cls, sep),
            spelling: Spelling::SentencePiece { strips: false },
        };
        Self::new(parts, added)
    }
}

/// In the order of their ids.
fn added_tokens(settings: &Value, further: &Value) -> Result<Vec<AddedToken>> {
    let mut tokens = Vec::new();
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let token = AddedToken::deserialize(token).map_err(|cause| error!(Tokenizer, "added token {id}: {cause}"))?;
        tokens.push((id.parse().ok(), token));
    }
    if tokens.is_empty() {
        let plain =
            |content: &String| AddedToken { content: content.into(), normalized: true, ..AddedToken::default() };
        tokens.extend(further.as_object().into_iter().flatten().map(|(content, id)| (id.as_u64(), plain(content))));
    }
    sort::by_key(&mut tokens, |(id, _)| *id);
    Ok(tokens.into_iter().map(|(_, token)| token).collect())
}
