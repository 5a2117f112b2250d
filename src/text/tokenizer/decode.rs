//! Token ids back to a whole text.

use lanecast_base::{Result, bail};

use super::{Algorithm, Tokenizer};

/// WordPiece puts a space between all words. Hugging Face's decoder takes it away again before these.
const CLITICS: [&str; 9] = [".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"];

impl Tokenizer {
    /// A special token is its name. Bytes that are no character become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let mut bytes = Vec::new();
        for (index, &id) in ids.iter().enumerate() {
            let Some(piece) = self.piece(id) else { bail!(TokenOutOfRange, "token id {id} is not in the vocabulary") };
            let Algorithm::WordPiece { inner_prefix, .. } = &self.parts.model else {
                bytes.extend(self.bytes_or_name(id));
                continue;
            };
            let inner = piece.strip_prefix(inner_prefix).filter(|_| index > 0);
            if index > 0 && inner.is_none() && !CLITICS.iter().any(|clitic| piece.starts_with(clitic)) {
                bytes.push(b' ');
            }
            bytes.extend(inner.unwrap_or(piece).as_bytes());
        }
        let text = bytes.strip_prefix(b" ").filter(|_| self.starts_with_space()).unwrap_or(&bytes);
        Ok(String::from_utf8_lossy(text).into_owned())
    }
}
