//! Makes a conversation into the sequences that teach a model its assistant's turns.
//!
//! Each turn is trained after the very prompt that a chat would give it. Turns share a sequence for as long as the
//! template keeps the earlier ones as they were written, which those that drop old reasoning do not.

use std::ops::Range;

use lanecast_base::{Result, ensure};

use super::{Conversation, Escaped, Text};

#[derive(Default)]
pub struct Lesson {
    pub tokens: Vec<u32>,
    /// The assistant's tokens, each turn with its end.
    pub trained: Vec<Range<usize>>,
}

impl Text {
    pub fn lessons(&self, conversation: &Conversation) -> Result<Vec<Lesson>> {
        let tokenizer = self.tokenizer()?;
        let render = |count: usize, is_prompt: bool| {
            let mut own = Conversation { messages: conversation.messages[..count].into(), ..conversation.clone() };
            own.variables.insert("add_generation_prompt".into(), is_prompt.into());
            self.converse(own, &[])
        };
        let mut lessons: Vec<Lesson> = Vec::new();
        // The text of the last lesson, if another turn may follow in it.
        let mut so_far: Option<String> = None;
        let turns = conversation.messages.iter().enumerate().skip(1).filter(|(_, it)| it["role"] == "assistant");
        for (index, _) in turns {
            let (Escaped(mut prompt), form) = render(index, true)?;
            let (Escaped(whole), _) = render(index + 1, false)?;
            let shared = reply_start(&prompt, &whole);
            // Reasoning that only the prompt opens would take in the whole answer. Nor may it be closed twice.
            if form.starts_in_reasoning() || whole[shared..].contains(prompt[shared..].trim()) {
                prompt.truncate(shared);
            }
            let (reply, has_end) = self.up_to_its_end(&whole[shared..])?;

            let known = so_far.filter(|text| prompt.starts_with(text)).map_or(0, |text| text.len());
            let mut lesson = if known > 0 { lessons.pop().unwrap_or_default() } else { Lesson::default() };
            tokenizer.encode_after(&prompt[known..], &mut lesson.tokens)?;
            let start = lesson.tokens.len().max(1);
            tokenizer.encode_after(reply, &mut lesson.tokens)?;
            lesson.tokens.extend(self.end_tokens.first().filter(|_| !has_end));
            lesson.trained.push(start..lesson.tokens.len());
            lessons.push(lesson);
            so_far = has_end.then(|| prompt + reply);
        }
        lessons.retain(|lesson| lesson.trained.iter().any(|turn| !turn.is_empty()));
        ensure!(
            !lessons.is_empty(),
            InvalidArgument,
            "no message of the assistant follows another, so it has nothing to learn"
        );
        Ok(lessons)
    }

    /// Up to and with the first token that ends a reply, and whether it has one.
    fn up_to_its_end<'a>(&self, reply: &'a str) -> Result<(&'a str, bool)> {
        let tokenizer = self.tokenizer()?;
        let ends = self.end_tokens.iter().filter_map(|&end| tokenizer.piece(end)).filter(|end| !end.is_empty());
        let end = ends.filter_map(|end| Some(reply.find(end)? + end.len())).min();
        Ok(end.map_or((reply, false), |end| (&reply[..end], true)))
    }
}

/// Where the reply starts in `whole`: after all of the prompt, or else after the last line or tag that both have.
fn reply_start(prompt: &str, whole: &str) -> usize {
    let shared = prompt.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count();
    match shared == prompt.len() {
        true => shared,
        false => prompt[..prompt.floor_char_boundary(shared)].rfind(['\n', '>', ']']).map_or(0, |last| last + 1),
    }
}
