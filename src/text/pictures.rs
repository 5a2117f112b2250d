//! Puts the tokens of images into a prompt.

use std::ops::Range;
use std::rc::Rc;

use super::Text;
use crate::error::{Result, ensure};
use crate::image::Size;

/// A part of what takes an image's place in a prompt.
pub enum Passage {
    Text(String),
    /// This many rows and columns of tokens, whose embeddings come from the encoder.
    Rows(Size),
    /// A mark whose embedding does too.
    Given(&'static str),
}

impl Passage {
    pub fn grid(&self) -> Option<Size> {
        match self {
            Self::Text(_) => None,
            Self::Rows(grid) => Some(*grid),
            Self::Given(_) => Some([1, 1]),
        }
    }
}

/// What stands for an image in a text, and what a chat template puts around that.
#[derive(Clone, Copy)]
pub struct Marks {
    pub placeholder: &'static str,
    pub around: [&'static str; 2],
}

/// An image, as the encoder gave it.
pub struct Picture {
    /// Of its file.
    pub digest: [u8; 32],
    pub size: Size,
    pub embeddings: Vec<f32>,
}

/// A run of a prompt's tokens that are rows of a picture.
#[derive(Clone, PartialEq)]
pub struct Run {
    pub start: usize,
    pub grid: Size,
    /// Which of the prompt's pictures, and the first of its rows.
    pub picture: usize,
    pub first: usize,
}

#[derive(Clone, Default)]
pub struct Pictures {
    pub all: Vec<Rc<Picture>>,
    pub runs: Vec<Run>,
}

impl Run {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }
}

impl Pictures {
    /// The first token at which two prompts of the same ids differ.
    pub fn shared_with(&self, other: &Self) -> usize {
        let is_same = |&(a, b): &(&Run, &Run)| a == b && self.all[a.picture].digest == other.all[b.picture].digest;
        let same = self.runs.iter().zip(&other.runs).take_while(is_same).count();
        [self, other].iter().filter_map(|it| it.runs.get(same)).fold(usize::MAX, |first, run| first.min(run.start))
    }
}

impl Text {
    /// The tokens of `text`, with the passages of one image for each placeholder. `filler` is the id of their rows.
    pub(crate) fn illustrate(
        &self,
        text: &str,
        placeholder: &str,
        images: Vec<Vec<Passage>>,
        filler: u32,
    ) -> Result<(Vec<u32>, Vec<Run>)> {
        let (tokenizer, found, count) = (self.tokenizer()?, text.matches(placeholder).count(), images.len());
        ensure!(found == count, InvalidArgument, "the text has {placeholder} {found} times, for {count} images");
        let (mut between, mut tokens, mut runs) = (text.split(placeholder), Vec::new(), Vec::new());
        let mut pending = between.next().unwrap_or_default().to_owned();
        for (picture, (passages, after)) in images.into_iter().zip(between).enumerate() {
            let mut first = 0;
            for passage in passages {
                let id = match &passage {
                    Passage::Text(text) => {
                        pending += text;
                        continue;
                    }
                    Passage::Rows(_) => filler,
                    Passage::Given(mark) => tokenizer.id(mark).unwrap_or(filler),
                };
                tokenizer.encode_after(&std::mem::take(&mut pending), &mut tokens)?;
                let run = Run { start: tokens.len(), grid: passage.grid().unwrap_or_default(), picture, first };
                tokens.resize(run.tokens().end, id);
                first += run.tokens().len();
                runs.push(run);
            }
            pending += after;
        }
        tokenizer.encode_after(&pending, &mut tokens).map(|()| (tokens, runs))
    }
}
