//! Reads text that may still be arriving, and respells its values as JSON: they may be Python's or Gemma's.

use serde_json::{Number, Value};

use super::frame::ANY_WORD;
use super::syntax::GEMMA_QUOTE;

const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// More text could change the outcome.
    Unfinished,
    Invalid,
}

pub type Parsed<T> = Result<T, Failure>;

/// Any outcome but `Unfinished` stays the same however the text goes on.
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// The values so far. More text only adds to it.
    pub json: String,
    /// No more text will come.
    is_whole: bool,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, is_whole: bool) -> Self {
        Self { rest: text, json: String::new(), is_whole, depth: 0 }
    }

    /// Goes on from here with JSON of its own.
    pub fn branch(&self) -> Self {
        Self { json: String::new(), ..*self }
    }

    fn ran_out(&self) -> Failure {
        if self.is_whole { Failure::Invalid } else { Failure::Unfinished }
    }

    pub fn is_at_end(&self) -> bool {
        self.is_whole && self.rest.trim_start().is_empty()
    }

    /// Passes white space and `text`, if that comes next.
    pub fn eat(&mut self, text: &str) -> Parsed<bool> {
        let next = self.rest.trim_start();
        match next.strip_prefix(text) {
            Some(rest) => self.rest = rest,
            None if !self.is_whole && text.starts_with(next) => return Err(Failure::Unfinished),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn expect(&mut self, text: &str) -> Parsed<()> {
        self.eat(text)?.then_some(()).ok_or(Failure::Invalid)
    }

    /// Passes a part of a frame, whatever its white space.
    pub fn expect_shape(&mut self, shape: &str) -> Parsed<()> {
        shape.chars().filter(|c| !c.is_whitespace()).try_for_each(|c| match c {
            ANY_WORD => self.word().map(drop),
            _ => self.expect(c.encode_utf8(&mut [0; 4])),
        })
    }

    pub fn eat_shape(&mut self, shape: &str) -> Parsed<bool> {
        let mut ahead = self.branch();
        match ahead.expect_shape(shape) {
            Ok(()) => self.rest = ahead.rest,
            Err(Failure::Invalid) => return Ok(false),
            Err(Failure::Unfinished) => return Err(Failure::Unfinished),
        }
        Ok(true)
    }

    /// Passes `end`, and returns all before it.
    pub fn until(&mut self, end: &str) -> Parsed<&'a str> {
        let (before, rest) = self.rest.split_once(end).ok_or(self.ran_out())?;
        self.rest = rest;
        Ok(before)
    }

    /// Passes all before `end`, and returns it.
    pub fn before(&mut self, end: char) -> Parsed<&'a str> {
        let (before, rest) = self.rest.split_at(self.rest.find(end).ok_or(self.ran_out())?);
        self.rest = rest;
        Ok(before)
    }

    /// A name or a number.
    pub fn word(&mut self) -> Parsed<&'a str> {
        let next = self.rest.trim_start();
        let end = next.find(|c: char| c.is_whitespace() || "\"'()[]{}<>,:=".contains(c));
        let (word, rest) = next.split_at(end.or(self.is_whole.then_some(next.len())).ok_or(Failure::Unfinished)?);
        self.rest = rest;
        if word.is_empty() { Err(Failure::Invalid) } else { Ok(word) }
    }

    /// Items with commas between them, up to and including `close`. Each is told whether it is the first.
    pub fn items(&mut self, close: &str, mut item: impl FnMut(&mut Self, bool) -> Parsed<()>) -> Parsed<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Failure::Invalid);
        }
        let mut is_first = true;
        while !self.eat(close)? {
            item(self, std::mem::take(&mut is_first))?;
            if !self.eat(",")? {
                self.expect(close)?;
                break;
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// A name, with or without quotes.
    pub fn key(&mut self) -> Parsed<String> {
        let mut ahead = self.branch();
        if !ahead.string()? {
            return self.word().map(String::from);
        }
        self.rest = ahead.rest;
        serde_json::from_str(&ahead.json).map_err(|_| Failure::Invalid)
    }

    pub fn write_key(&mut self, key: &str, is_first: bool) {
        self.json += &format!("{}{}:", if is_first { "" } else { "," }, Value::from(key));
    }

    /// Writes an object: keys, each with `between` and a value, up to and including `close`.
    pub fn members(&mut self, between: &str, close: &str) -> Parsed<()> {
        self.json.push('{');
        self.items(close, |cursor, is_first| {
            let key = cursor.key()?;
            cursor.expect(between)?;
            cursor.write_key(&key, is_first);
            cursor.value()
        })?;
        self.json.push('}');
        Ok(())
    }

    fn list(&mut self, close: &str) -> Parsed<()> {
        self.json.push('[');
        self.items(close, |cursor, is_first| {
            cursor.json += if is_first { "" } else { "," };
            cursor.value()
        })?;
        self.json.push(']');
        Ok(())
    }

    pub fn value(&mut self) -> Parsed<()> {
        if self.string()? {
            return Ok(());
        }
        if self.eat("{")? {
            return self.members(":", "}");
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.eat(open)? {
                return self.list(close);
            }
        }
        let value: Value = match self.word()? {
            "true" | "True" => true.into(),
            "false" | "False" => false.into(),
            "null" | "None" => Value::Null,
            // serde_json's own floats may be off in the last digit.
            word => {
                let integer = word.parse::<Number>().ok().filter(|number| !number.is_f64());
                integer.or_else(|| Number::from_f64(word.parse().ok()?)).ok_or(Failure::Invalid)?.into()
            }
        };
        self.json += &value.to_string();
        Ok(())
    }

    /// Writes a string that has no escapes, and passes its `end`. A `margin` at either end is not part of it.
    pub fn bare_string(&mut self, end: &str, margin: &str) -> Parsed<()> {
        let certain = &self.rest[..doubtful(self.rest, end)];
        let whole = self.until(end);
        let text = whole.unwrap_or(certain);
        let text = text.strip_prefix(margin).unwrap_or(text);
        self.write_string(text.strip_suffix(margin).unwrap_or(text), whole.map(drop))
    }

    fn write_string(&mut self, text: &str, outcome: Parsed<()>) -> Parsed<()> {
        self.json += &Value::from(text).to_string();
        if outcome.is_err() {
            self.json.pop();
        }
        outcome
    }

    /// Returns whether one came next.
    fn string(&mut self) -> Parsed<bool> {
        if self.eat(GEMMA_QUOTE)? {
            return self.bare_string(GEMMA_QUOTE, "").map(|()| true);
        }
        for quote in ["\"", "'"] {
            if self.eat(quote)? {
                let mut text = String::new();
                let outcome = self.unescape(quote, &mut text);
                return self.write_string(&text, outcome).map(|()| true);
            }
        }
        Ok(false)
    }

    fn unescape(&mut self, quote: &str, text: &mut String) -> Parsed<()> {
        while !self.rest.starts_with(quote) {
            let plain = match self.character()? {
                '\\' => match self.character()? {
                    'b' => '\x08',
                    'f' => '\x0c',
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'x' => char::from(self.hexadecimal(2)? as u8),
                    'u' => self.code_point()?,
                    itself @ ('"' | '\'' | '\\' | '/') => itself,
                    other => {
                        text.push('\\');
                        other
                    }
                },
                plain => plain,
            };
            text.push(plain);
        }
        self.character().map(drop)
    }

    fn character(&mut self) -> Parsed<char> {
        let next = self.rest.chars().next().ok_or(self.ran_out())?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    fn hexadecimal(&mut self, digits: usize) -> Parsed<u16> {
        (0..digits)
            .try_fold(0, |high, _| Ok(high << 4 | self.character()?.to_digit(16).ok_or(Failure::Invalid)? as u16))
    }

    /// What follows `\u`: one unit of UTF-16, or the two of a pair.
    fn code_point(&mut self) -> Parsed<char> {
        let mut units = vec![self.hexadecimal(4)?];
        if (0xd800..0xdc00).contains(&units[0]) {
            self.expect("\\u")?;
            units.push(self.hexadecimal(4)?);
        }
        char::decode_utf16(units).next().and_then(Result::ok).ok_or(Failure::Invalid)
    }
}

/// Where `text` ends in the start of `marker`, or else its length.
pub fn doubtful(text: &str, marker: &str) -> usize {
    let mut starts = marker.char_indices().rev().map(|(at, _)| &marker[..at]);
    text.len() - starts.find(|start| text.ends_with(start)).map_or(0, str::len)
}
