//! A tokenizer's regular expressions. They run as JavaScript's: by the browser's own engine, and natively by regress.

use std::ops::Range;

use super::dialect::translate;
use crate::error::{Result, error};
#[cfg(target_arch = "wasm32")]
use crate::web::unicode::Regex;

pub enum Pattern {
    Literal(String),
    Regex(Regex),
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self> {
        let regex = translate(source).map_err(String::from).and_then(|translated| Regex::new(&translated));
        regex.map(Self::Regex).map_err(|cause| error!(Tokenizer, "the pattern {source:?} is not supported: {cause}"))
    }

    pub fn find_all(&self, text: &str) -> Result<Vec<Range<usize>>> {
        match self {
            Self::Literal(sought) => Ok(text.match_indices(sought).map(|(at, _)| at..at + sought.len()).collect()),
            Self::Regex(regex) => {
                regex.find_all(text).map_err(|cause| error!(Tokenizer, "the text cannot be tokenized: {cause}"))
            }
        }
    }

    /// The matches and what lies between them, each with whether it is a match.
    pub fn stretches(&self, text: &str) -> Result<Vec<(Range<usize>, bool)>> {
        let (mut stretches, mut done) = (Vec::new(), 0);
        for found in self.find_all(text)? {
            stretches.extend((done < found.start).then_some((done..found.start, false)));
            done = found.end;
            stretches.push((found, true));
        }
        stretches.extend((done < text.len()).then_some((done..text.len(), false)));
        Ok(stretches)
    }

    pub fn rewrite<'a>(&self, text: &'a str, replace: &dyn Fn(&'a str) -> [&'a str; 3]) -> Result<String> {
        let mut rewritten = String::new();
        for (stretch, is_match) in self.stretches(text)? {
            rewritten.extend(if is_match { replace(&text[stretch]) } else { [&text[stretch], "", ""] });
        }
        Ok(rewritten)
    }
}

#[cfg(not(target_arch = "wasm32"))]
pub struct Regex(regress::Regex);

#[cfg(not(target_arch = "wasm32"))]
impl Regex {
    fn new(source: &str) -> Result<Self, String> {
        regress::Regex::with_flags(source, "u").map(Self).map_err(|cause| cause.text)
    }

    fn find_all(&self, text: &str) -> Result<Vec<Range<usize>>, String> {
        Ok(self.0.find_iter(text).map(|found| found.range).collect())
    }
}
