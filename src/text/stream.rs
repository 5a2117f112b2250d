//! Turns the bytes of tokens into text that is safe to show: whole characters only, and nothing
//! that may yet turn out to begin a stop string.

pub struct TextStream {
    stops: Vec<String>,
    /// SentencePiece puts a space before a text, which is not part of it.
    skip_space: bool,
    /// The start of a character whose end has not arrived.
    partial: Vec<u8>,
    text: String,
    /// How much of `text` has been handed out.
    released: usize,
    stopped: bool,
}

impl TextStream {
    pub fn new(stops: &[String], skip_space: bool) -> Self {
        Self {
            stops: stops.to_vec(),
            skip_space,
            partial: Vec::new(),
            text: String::new(),
            released: 0,
            stopped: false,
        }
    }

    /// Returns the text that has become safe to show.
    pub fn push(&mut self, mut bytes: &[u8]) -> &str {
        if !bytes.is_empty() && std::mem::take(&mut self.skip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = self.partial.split_off(self.partial.len() - if may_continue { tail.len() } else { 0 });
        self.text += &String::from_utf8_lossy(&std::mem::replace(&mut self.partial, rest));

        let held = &self.text[self.released..];
        if let Some(at) = self.stops.iter().filter_map(|stop| held.find(stop)).min() {
            self.text.truncate(self.released + at);
            self.partial.clear();
            self.stopped = true;
            return self.release(at);
        }
        let doubtful = held
            .char_indices()
            .map(|(at, _)| at)
            .find(|&at| self.stops.iter().any(|stop| stop.starts_with(&held[at..])));
        self.release(doubtful.unwrap_or(held.len()))
    }

    /// Returns what was held back. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> &str {
        self.text += &String::from_utf8_lossy(&std::mem::take(&mut self.partial));
        self.release(self.text.len() - self.released)
    }

    fn release(&mut self, length: usize) -> &str {
        self.released += length;
        &self.text[self.released - length..self.released]
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

#[cfg(test)]
mod tests {
    use super::TextStream;

    fn pieces(stops: &[&str], tokens: &[&[u8]]) -> Vec<String> {
        let mut stream = TextStream::new(&stops.iter().map(|stop| stop.to_string()).collect::<Vec<_>>(), false);
        let mut pieces: Vec<String> = tokens.iter().map(|token| stream.push(token).into()).collect();
        pieces.push(stream.finish().into());
        assert_eq!(pieces.concat(), stream.into_text());
        pieces
    }

    #[test]
    fn a_character_is_never_split() {
        assert_eq!(pieces(&[], &[b"a\xf0\x9f", b"\x98", b"\x80b"]), ["a", "", "😀b", ""]);
    }

    #[test]
    fn broken_bytes_become_replacement_characters() {
        assert_eq!(pieces(&[], &[b"\xff", b"\xe2\x82", b"x\xc3"]), ["\u{fffd}", "", "\u{fffd}x", "\u{fffd}"]);
    }

    #[test]
    fn a_possible_stop_is_held_until_it_is_decided() {
        assert_eq!(pieces(&["END"], &[b"aE", b"N", b"x", b"E"]), ["a", "", "ENx", "", "E"]);
        assert_eq!(pieces(&["Dx", "END"], &[b"aE", b"NDx"]), ["a", "", ""]);
        assert_eq!(pieces(&["é!"], &[b"caf\xc3", b"\xa9", b"!"]), ["caf", "", "", ""]);
    }

    #[test]
    fn only_the_first_space_of_a_reply_is_dropped() {
        let mut stream = TextStream::new(&[], true);
        assert_eq!([&b""[..], b"  a", b" b"].map(|token| stream.push(token).to_owned()), ["", " a", " b"]);
    }
}
