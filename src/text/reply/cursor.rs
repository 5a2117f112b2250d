//! Reads text that may still be arriving, and in it values as JSON, Python or Gemma spell them.

use serde_json::{Number, Value};

use super::syntax::GEMMA_QUOTE;

const MAX_DEPTH: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// More text could change the outcome.
    Unfinished,
    Invalid,
}

pub type Parsed<T> = Result<T, Failure>;

/// Any outcome but `Unfinished` stays the same however the text goes on.
#[derive(Clone)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// No more text will come.
    is_whole: bool,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, is_whole: bool) -> Self {
        Self { rest: text, is_whole, depth: 0 }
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

    /// Passes `end`, and returns all before it.
    pub fn until(&mut self, end: &str) -> Parsed<&'a str> {
        let (before, rest) = self.rest.split_once(end).ok_or(self.ran_out())?;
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

    /// Items with commas between them, up to and including `close`.
    pub fn items<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Failure::Invalid);
        }
        let mut items = Vec::new();
        while !self.eat(close)? {
            items.push(item(self)?);
            if !self.eat(",")? {
                self.expect(close)?;
                break;
            }
        }
        self.depth -= 1;
        Ok(items)
    }

    /// Keys, each with `between` and a value, up to and including `close`.
    pub fn members(&mut self, between: &str, close: &str) -> Parsed<serde_json::Map<String, Value>> {
        let member = |cursor: &mut Self| {
            let key = match cursor.string()? {
                Some(key) => key,
                None => cursor.word()?.into(),
            };
            cursor.expect(between)?;
            Ok((key, cursor.value()?))
        };
        Ok(self.items(close, member)?.into_iter().collect())
    }

    pub fn value(&mut self) -> Parsed<Value> {
        if let Some(string) = self.string()? {
            return Ok(string.into());
        }
        if self.eat("{")? {
            return Ok(self.members(":", "}")?.into());
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.eat(open)? {
                return Ok(self.items(close, Self::value)?.into());
            }
        }
        Ok(match self.word()? {
            "true" | "True" => true.into(),
            "false" | "False" => false.into(),
            "null" | "None" => Value::Null,
            // serde_json's own floats may be off in the last digit.
            word => {
                let integer = word.parse::<Number>().ok().filter(|number| !number.is_f64());
                integer.or_else(|| Number::from_f64(word.parse().ok()?)).ok_or(Failure::Invalid)?.into()
            }
        })
    }

    fn string(&mut self) -> Parsed<Option<String>> {
        if self.eat(GEMMA_QUOTE)? {
            return Ok(Some(self.until(GEMMA_QUOTE)?.into()));
        }
        for quote in ["\"", "'"] {
            if self.eat(quote)? {
                return self.escaped(quote).map(Some);
            }
        }
        Ok(None)
    }

    /// Respells the rest of a string as JSON, whose parser knows the escapes.
    fn escaped(&mut self, quote: &str) -> Parsed<String> {
        let (mut characters, mut json) = (self.rest.chars(), String::from('"'));
        while !characters.as_str().starts_with(quote) {
            match characters.next().ok_or(self.ran_out())? {
                '\\' => match characters.next().ok_or(self.ran_out())? {
                    '\'' => json.push('\''),
                    'x' => json += "\\u00",
                    known @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => json.extend(['\\', known]),
                    other => json.extend(['\\', '\\', other]),
                },
                bare @ ('"' | ..' ') => json += &format!("\\u{:04x}", u32::from(bare)),
                plain => json.push(plain),
            }
        }
        self.rest = &characters.as_str()[quote.len()..];
        serde_json::from_str(&(json + "\"")).map_err(|_| Failure::Invalid)
    }
}
