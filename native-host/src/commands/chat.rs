//! The `chat` command.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use clap::Args;
use lanecast::internal::{Files, GenerateOptions, Grammar, Model, schema_request};
use lanecast::{Code, Message, Result};

use crate::args::{Attached, GenerateArgs, LoadArgs};
use crate::interrupt::Interrupt;
use crate::{console, files, host, reply};

#[derive(Args)]
pub struct ChatArgs {
    /// The user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A file with a JSON schema that each reply must meet
    #[arg(long, value_name = "F", conflicts_with = "ignore_eos")]
    json_schema: Option<PathBuf>,
    /// Do not show the model that schema
    #[arg(long, requires = "json_schema")]
    hide_schema: bool,
    #[command(flatten)]
    attached: Attached,
    #[command(flatten)]
    pub generate: GenerateArgs,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(
    ChatArgs { prompt, system, json_schema, hide_schema, attached, generate, load }: ChatArgs,
) -> Result<()> {
    let mut messages = Vec::from_iter(system.map(Message::system));
    let schema = json_schema.as_deref().map(files::read_json).transpose()?;
    let ending = schema.clone().filter(|_| !hide_schema).map(schema_request).unwrap_or_default();
    let grammar = schema.map(Grammar::JsonSchema);
    let (opened, files) = attached.open(&load.model).await?;
    opened.check_usable(&load.options()).await?;
    opened.expect_decoder()?;
    // Also for an interactive chat, so that a bad file or a missing template shows before the download.
    opened.check_files(&files).await?;
    opened.text.check_chat(&[&messages[..], &[Message::user(prompt.clone().unwrap_or_default())]].concat())?;
    let model = load.with_companions(opened).await?.load(&load.options(), host::store()).await?;
    let constraint = grammar.map(|grammar| model.constrain(&grammar)).transpose()?;
    let options = GenerateOptions { constraint, ..generate.options() };
    let Some(prompt) = prompt else { return interact(&model, messages, files, &ending, &options, generate.json).await };
    messages.push(Message { files, ..Message::user(prompt + &ending) });
    reply::print(&model, &model.chat_prompt(&messages).await?, &options, generate.json, |_| {}).await
}

/// Answers each line of standard input. The first has the `files`, and each gets the `ending`.
async fn interact(
    model: &Model,
    mut messages: Vec<Message>,
    mut files: Files,
    ending: &str,
    options: &GenerateOptions,
    as_json: bool,
) -> Result<()> {
    let interrupt = Interrupt::listen()?;
    while let Some(line) = console::ask()? {
        messages.push(Message { files: std::mem::take(&mut files), ..Message::user(line + ending) });
        let mut text = String::new();
        let mut do_files_fit = false;
        let answer = async {
            let prompt = model.chat_prompt(&messages).await?;
            do_files_fit = true;
            reply::print(model, &prompt, options, as_json, |piece| text += piece.text).await
        };
        match interrupt.stoppable(answer).await {
            Some(Ok(())) => messages.push(Message::assistant(text)),
            None => {
                console::print("\n")?;
                console::say("[stopped]");
                messages.push(Message::assistant(text));
            }
            // A person can try a shorter message without losing the conversation. Files that did not fit are dropped.
            Some(Err(error)) if error.code == Code::ContextOverflow && stdin().is_terminal() => {
                console::say(&error.to_string());
                files = messages.pop().filter(|_| do_files_fit).map(|refused| refused.files).unwrap_or_default();
            }
            Some(Err(error)) => return Err(error),
        }
    }
    Ok(())
}
