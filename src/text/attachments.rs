//! Puts the tokens of images and recordings into a prompt.

use std::ops::Range;
use std::rc::Rc;

use lanecast_base::{Result, ensure, sort};
use lanecast_media::image::Size;

use super::{Embeddings, Text, guard};

/// Each kind in the order of its placeholders in a text.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// PNG, JPEG or WebP.
    pub images: Vec<Vec<u8>>,
    pub audio: Vec<Vec<u8>>,
}

/// A prompt's text. Where it has guards (see `guard`), the names of tokens stay text.
pub struct Escaped(pub(super) String);

impl Escaped {
    /// All names count.
    pub fn raw(text: &str) -> Self {
        Self(guard::escape(text))
    }
}

/// A part of what takes a file's place in a prompt.
pub enum Passage {
    Text(String),
    /// This many rows and columns of tokens, whose embeddings come from the encoder.
    Rows(Size),
    /// A special token whose embedding does too.
    Given(&'static str),
    /// This many, one after another.
    Sound(usize),
}

impl Passage {
    pub fn grid(&self) -> Option<Size> {
        match *self {
            Self::Text(_) => None,
            Self::Rows(grid) => Some(grid),
            Self::Given(_) => Some([1, 1]),
            Self::Sound(tokens) => Some([1, tokens]),
        }
    }
}

/// A file's placeholder, and what takes its place.
pub type Insertion = (&'static str, Vec<Passage>);

/// The type of a message's part, what stands for it in a text, and what a chat template puts around that.
#[derive(Clone, Copy)]
pub struct MediaTokens {
    pub part: &'static str,
    pub placeholder: &'static str,
    pub around: [&'static str; 2],
}

/// A file, as its encoder gave it.
pub struct Attachment {
    pub digest: [u8; 32],
    /// Of an image.
    pub size: Size,
    pub embeddings: Embeddings,
}

/// A run of a prompt's tokens that are rows of an attachment.
#[derive(Clone, PartialEq)]
pub struct TokenRun {
    pub start: usize,
    pub grid: Size,
    /// Which of the prompt's attachments, and the first of its rows.
    pub attachment: usize,
    pub first: usize,
    /// Its tokens see each other and have positions as those of text do.
    pub is_sound: bool,
    /// It is one special token, with an id of its own.
    pub is_special: bool,
}

#[derive(Clone, Default)]
pub struct Attachments {
    pub all: Vec<Rc<Attachment>>,
    pub runs: Vec<TokenRun>,
}

impl TokenRun {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }
}

impl Attachments {
    /// The first token at which two prompts of the same ids differ.
    pub fn shared_with(&self, other: &Self) -> usize {
        // A later image moves every recording in `all`.
        let is_same = |&(a, b): &(&TokenRun, &TokenRun)| {
            *a == TokenRun { attachment: a.attachment, ..*b }
                && self.all[a.attachment].digest == other.all[b.attachment].digest
        };
        let same = self.runs.iter().zip(&other.runs).take_while(is_same).count();
        [self, other].iter().filter_map(|it| it.runs.get(same)).fold(usize::MAX, |first, run| first.min(run.start))
    }
}

impl Text {
    /// The tokens of `text`, with the passages of one file for each placeholder. Their rows have the id zero.
    pub fn insert(&self, Escaped(text): &Escaped, files: Vec<Insertion>) -> Result<(Vec<u32>, Vec<TokenRun>)> {
        let tokenizer = self.tokenizer()?;
        let mut offsets = Vec::new();
        for kind in files.chunk_by(|a, b| a.0 == b.0) {
            let placeholder = kind[0].0;
            let count = kind.len();
            let first = offsets.len();
            offsets.extend(text.match_indices(placeholder).map(|(at, _)| at).zip(first..));
            let found = offsets.len() - first;
            ensure!(found == count, InvalidArgument, "the text has {placeholder} {found} times, for {count} files");
        }
        sort::by(&mut offsets, Ord::cmp);
        let mut tokens = Vec::new();
        let mut runs = Vec::new();
        let mut pending = String::new();
        let mut done = 0;
        for (at, attachment) in offsets {
            let (placeholder, passages) = &files[attachment];
            let mut first = 0;
            pending += text.get(done..at).unwrap_or_default();
            done = at + placeholder.len();
            for passage in passages {
                let special = match passage {
                    Passage::Text(text) => {
                        pending += text;
                        continue;
                    }
                    Passage::Given(name) => tokenizer.id(name),
                    _ => None,
                };
                tokenizer.encode_after(&std::mem::take(&mut pending), &mut tokens)?;
                let grid = passage.grid().unwrap_or_default();
                let is_sound = matches!(passage, Passage::Sound(_));
                let run =
                    TokenRun { start: tokens.len(), grid, attachment, first, is_sound, is_special: special.is_some() };
                tokens.resize(run.tokens().end, special.unwrap_or(0));
                first += run.tokens().len();
                runs.push(run);
            }
        }
        tokenizer.encode_after(&(pending + &text[done..]), &mut tokens).map(|()| (tokens, runs))
    }
}
