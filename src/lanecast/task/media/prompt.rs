//! Makes prompts of text, images and audio.

use lanecast_base::{Error, Result};
use lanecast_media::image::Size;
use lanecast_text::{
    Attachments, CacheScope, Conversation, Escaped, Files, Insertion, Message, Prompt, ReplyForm, check_length,
};

use super::{MediaEncoder, Modality, Wanted};
use crate::task::{Model, OpenModel};

/// One of a prompt's files.
struct MediaFile<'a> {
    modality: Modality,
    /// How many of its modality come before it, and how many there are.
    index: usize,
    count: usize,
    bytes: &'a [u8],
}

impl<'a> MediaFile<'a> {
    fn all(files: &'a Files) -> impl Iterator<Item = Self> {
        Modality::ALL.into_iter().flat_map(|modality| {
            let all = modality.files(files);
            all.iter().enumerate().map(move |(index, bytes)| Self { modality, index, count: all.len(), bytes })
        })
    }

    fn blame(&self, error: Error) -> Error {
        error.within(format_args!("{} {}", self.modality.choose("image", "audio"), self.index + 1))
    }

    fn insertion(&self, encoder: &dyn MediaEncoder, size: Size) -> Insertion {
        (encoder.template_tokens().placeholder, encoder.passages(size, self.index, self.count))
    }
}

impl OpenModel {
    /// Gives the errors that these files would once the model is loaded.
    pub async fn check_files(&self, files: &Files) -> Result<()> {
        self.insertions(files).await.map(drop)
    }

    /// With the tokens of one file for each placeholder in `text`.
    pub async fn tokenize(&self, text: &str, files: &Files) -> Result<Vec<u32>> {
        let (mut tokens, runs) = self.text.insert(&Escaped::raw(text), self.insertions(files).await?)?;
        let tokenizer = self.text.tokenizer()?;
        for run in runs.iter().filter(|run| !run.is_special) {
            let encoder = self.encoders.get(if run.is_sound { Modality::Audio } else { Modality::Image })?;
            tokens[run.tokens()].fill(tokenizer.id(encoder.row_token()).unwrap_or(0));
        }
        Ok(tokens)
    }

    async fn insertions(&self, files: &Files) -> Result<Vec<Insertion>> {
        insertions(files, &|modality| Ok(&**self.encoders.get(modality)?)).await
    }
}

/// What takes the place of each file, from its size alone.
async fn insertions<'a>(
    files: &Files,
    encoder_of: &dyn Fn(Modality) -> Result<&'a dyn MediaEncoder>,
) -> Result<Vec<Insertion>> {
    let mut insertions = Vec::new();
    for file in MediaFile::all(files) {
        let encoder = encoder_of(file.modality)?;
        let size = encoder.measure(file.bytes).await.map_err(|error| file.blame(error))?;
        insertions.push(file.insertion(encoder, size));
    }
    Ok(insertions)
}

impl Model {
    /// The conversation in the model's own template, up to where the assistant's reply starts.
    pub async fn chat_prompt(&self, messages: &[Message]) -> Result<Prompt> {
        Ok(self.converse(Conversation::of(messages), CacheScope::default()).await?.0)
    }

    /// As `Text::prompt`, with a file for each placeholder.
    pub async fn prompt(&self, text: &str, files: &Files) -> Result<Prompt> {
        check_length(text.len(), self.context())?;
        Ok(self.attach(&Escaped::raw(text), files, CacheScope::default()).await?.after(self.text.tokenizer()?.start()))
    }

    pub(crate) async fn converse(
        &self,
        mut conversation: Conversation,
        scope: CacheScope,
    ) -> Result<(Prompt, ReplyForm)> {
        check_length(conversation.bytes(), self.context())?;
        let files = std::mem::take(&mut conversation.files);
        let starts_text = !conversation.continues;
        let (text, form) = self.render(conversation, &files)?;
        Ok((Prompt { is_chat: starts_text, ..self.attach(&text, &files, scope).await? }, form))
    }

    /// Those of the prompt that `converse` would make, even past the context. No encoder runs.
    pub(crate) async fn count_tokens(&self, mut conversation: Conversation) -> Result<usize> {
        let files = std::mem::take(&mut conversation.files);
        let (text, _) = self.render(conversation, &files)?;
        let insertions = insertions(&files, &|modality| Ok(&*self.multimodal.get(modality)?.encoder)).await?;
        Ok(self.text.insert(&text, insertions)?.0.len())
    }

    fn render(&self, conversation: Conversation, files: &Files) -> Result<(Escaped, ReplyForm)> {
        let mut media_tokens = Vec::new();
        for modality in Modality::ALL.into_iter().filter(|modality| !modality.files(files).is_empty()) {
            media_tokens.push(self.multimodal.get(modality)?.encoder.template_tokens());
        }
        self.text.converse(conversation, &media_tokens)
    }

    /// Which encoders it has.
    pub fn takes(&self) -> Wanted {
        let [images, audio] = self.multimodal.0.each_ref().map(Result::is_ok);
        Wanted { images, audio }
    }

    async fn attach(&self, text: &Escaped, files: &Files, scope: CacheScope) -> Result<Prompt> {
        let mut all = Vec::new();
        let mut insertions = Vec::new();
        let mut room = self.context();
        for file in MediaFile::all(files) {
            let loaded = self.multimodal.get(file.modality)?;
            let attachment = loaded.encode(file.bytes, room, scope).await.map_err(|error| file.blame(error))?;
            room -= attachment.embeddings.tokens();
            insertions.push(file.insertion(&*loaded.encoder, attachment.size));
            all.push(attachment);
        }
        let (mut tokens, runs) = self.text.insert(text, insertions)?;
        // The ids matter only to a Gemma's embeddings for each layer, which take those of padding.
        runs.iter().for_each(|run| tokens[run.tokens()].fill(0));
        Ok(Prompt { attachments: Attachments { all, runs }, scope, ..Prompt::from_tokens(tokens) })
    }
}
