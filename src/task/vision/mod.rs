//! Gives a model its images: finds the encoder, and makes prompts of text and files.

mod eyes;

use std::rc::Rc;

use super::{LoadOptions, Model, OpenModel, forget_if_damaged, warn_if_software};
use crate::error::{Error, Result, ensure, error};
use crate::format::{self, Content};
use crate::image::Image;
use crate::models::vision::Encoder;
use crate::report::Reporter;
use crate::source::Location;
use crate::text::{Conversation, Marks, Message, Passage, Pictures, Prompt, ReplyForm};
pub use eyes::Eyes;

pub(super) fn blind() -> Error {
    error!(InvalidArgument, "the model takes no images: it has no vision encoder, or was loaded without it")
}

fn marks(encoder: &Encoder) -> Marks {
    Marks { placeholder: encoder.family.placeholder, around: encoder.family.around }
}

fn within_image(index: usize) -> impl Fn(Error) -> Error {
    move |error| error.within(format_args!("image {}", index + 1))
}

/// That of an `mmproj`, or of a checkpoint, or of the `mmproj` beside a GGUF.
async fn find(location: &Location, file: &format::ModelFile, reporter: &Reporter) -> Result<Option<Encoder>> {
    let own = Encoder::open(file, location).await?;
    if own.is_some() || !matches!(file.content, Content::Gguf(_)) {
        return Ok(own);
    }
    let Some(path) = format::mmproj_path(location, &file.path).await? else { return Ok(None) };
    reporter.note(format!("taking {path} from {}", location.name()));
    Encoder::open(&format::read(location, path, reporter).await?, location).await
}

async fn open_alone(location: &Location, reporter: &Reporter) -> Result<Encoder> {
    let file = forget_if_damaged(location, format::open(location, |_| true, reporter).await).await?;
    let encoder = find(location, &file, reporter).await?;
    encoder.ok_or_else(|| error!(InvalidModel, "{} has no vision encoder", file.path))
}

impl OpenModel {
    /// Makes `load` bring in the vision encoder of `mmproj`, or else the model's own. Without one, it only warns.
    pub async fn with_vision(mut self, mmproj: Option<Location>) -> Result<Self> {
        self.vision = match mmproj {
            Some(location) => Ok(self.fitting(open_alone(&location, &self.reporter).await?)?),
            None => match find(&self.location, &self.file, &self.reporter).await.transpose() {
                None => Err(blind()),
                Some(found) => found.and_then(|encoder| self.fitting(encoder)).inspect_err(|error| {
                    self.reporter.warn(format!("the model will take no images: {}", error.message));
                }),
            },
        };
        Ok(self)
    }

    fn fitting(&self, encoder: Encoder) -> Result<Encoder> {
        let is_onnx = matches!(self.file.content, Content::Onnx(_));
        ensure!(!is_onnx, UnsupportedArchitecture, "an ONNX decoder cannot take a vision encoder");
        let tokenizer = self.text.tokenizer()?;
        match encoder.family.marks.iter().find(|mark| tokenizer.id(mark).is_none()) {
            Some(mark) => {
                Err(error!(Tokenizer, "the vision encoder needs the token {mark}, which the vocabulary lacks"))
            }
            None => Ok(encoder),
        }
    }

    /// Gives the errors that these images would once the model is loaded.
    pub async fn check_images(&self, images: &[Vec<u8>]) -> Result<()> {
        self.passages(images).await.map(drop)
    }

    /// With the marks and tokens of one image for each placeholder in `text`.
    pub async fn tokenize(&self, text: &str, images: &[Vec<u8>]) -> Result<Vec<u32>> {
        let family = self.vision.as_ref().map_err(Error::clone)?.family;
        let filler = self.text.tokenizer()?.id(family.row_token.unwrap_or(family.placeholder)).unwrap_or(0);
        Ok(self.text.illustrate(text, family.placeholder, self.passages(images).await?, filler)?.0)
    }

    async fn passages(&self, images: &[Vec<u8>]) -> Result<Vec<Vec<Passage>>> {
        let mut passages = Vec::new();
        for (index, file) in images.iter().enumerate() {
            let processor = &self.vision.as_ref().map_err(Error::clone)?.processor;
            passages
                .push(processor.layout(Image::decode(file).await.map_err(within_image(index))?.size, index).passages);
        }
        Ok(passages)
    }
}

impl Model {
    /// The conversation in the model's own template, up to where the assistant's reply starts.
    pub async fn chat_prompt(&self, messages: &[Message]) -> Result<Prompt> {
        Ok(self.converse(Conversation::of(messages)).await?.0)
    }

    /// As `Text::prompt`, with an image for each placeholder.
    pub async fn prompt(&self, text: &str, images: &[Vec<u8>]) -> Result<Prompt> {
        Ok(self.illustrate(text, images).await?.after(self.text.tokenizer()?.start()))
    }

    pub(crate) async fn converse(&self, mut conversation: Conversation) -> Result<(Prompt, ReplyForm)> {
        let images = std::mem::take(&mut conversation.images);
        let marks = (!images.is_empty()).then(|| self.eyes().map(|eyes| marks(&eyes.encoder))).transpose()?;
        let (text, form) = self.text.converse(conversation, marks)?;
        Ok((Prompt { is_chat: true, ..self.illustrate(&text, &images).await? }, form))
    }

    pub fn takes_images(&self) -> bool {
        self.eyes.is_ok()
    }

    fn eyes(&self) -> Result<&Eyes> {
        self.eyes.as_ref().map_err(Error::clone)
    }

    async fn illustrate(&self, text: &str, images: &[Vec<u8>]) -> Result<Prompt> {
        if images.is_empty() {
            return Ok(Prompt::from_tokens(self.text.tokenizer()?.encode(text)?));
        }
        let (eyes, mut all, mut passages, mut room) = (self.eyes()?, Vec::<Rc<_>>::new(), Vec::new(), self.context());
        for (index, file) in images.iter().enumerate() {
            let picture = eyes.look_at(file, room).await.map_err(within_image(index))?;
            room = room.saturating_sub(picture.embeddings.len() / eyes.encoder.width);
            passages.push(eyes.encoder.processor.layout(picture.size, index).passages);
            all.push(picture);
        }
        let (mut tokens, runs) = self.text.illustrate(text, eyes.encoder.family.placeholder, passages, 0)?;
        // The ids matter only to a Gemma's embeddings for each layer, which take those of padding.
        runs.iter().for_each(|run| tokens[run.tokens()].fill(0));
        Ok(Prompt { pictures: Pictures { all, runs }, ..Prompt::from_tokens(tokens) })
    }
}

/// What a vision encoder hands its decoder for an image, and how wide each token of that is.
pub async fn encode(
    location: &Location,
    image: &[u8],
    options: &LoadOptions,
    reporter: &Reporter,
) -> Result<(Vec<f32>, usize)> {
    options.check()?;
    let (encoder, image) = (open_alone(location, reporter).await?, Image::decode(image).await?);
    let device = options.device(reporter).await?;
    warn_if_software(&device, reporter);
    let eyes = Eyes::new(encoder, device, options, reporter);
    Ok((eyes.encode(&image).await?, eyes.encoder.width))
}
