//! What the commands for text models do, and the choice among all commands.

use std::io::{IsTerminal, stdin};
use std::path::Path;

use lanecast::{
    Code, Completion, DType, Endpoint, Error, GenerateOptions, Grammar, LoadOptions, Message, Model, OpenModel, Piece,
    Prompt, Result, Service, Text,
};
use serde_json::{Value, json};

use crate::args::{Chat, Command, Complete, Embed, Encode, Images, Tokenize};
use crate::disk::io_error;
use crate::interrupt::Interrupt;
use crate::{bench, cache, console, graphs, host, npy, serve};

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Chat(args) => chat(args).await,
        Command::Complete(args) => complete(args).await,
        Command::Embed(args) => embed(args).await,
        Command::Encode(args) => encode(args).await,
        Command::Serve(args) => serve::serve(args).await,
        Command::Run(args) => graphs::run(args).await,
        Command::Inspect(args) => graphs::inspect(args).await,
        Command::Tokenize(args) => tokenize(args).await,
        Command::Bench(args) => bench::bench(args).await,
        Command::Cache(command) => cache::run(command).await,
        Command::Devices { json } => devices(json).await,
    }
}

pub async fn open(model: &str) -> Result<OpenModel> {
    let reporter = console::reporter();
    OpenModel::open(host::locate(model, &reporter).await?, &reporter).await
}

/// With its vision encoder, if it has one or `mmproj` names one.
pub async fn open_with_vision(model: &str, mmproj: Option<&str>) -> Result<OpenModel> {
    let opened = open(model).await?;
    match mmproj {
        Some(mmproj) => opened.with_vision(Some(host::locate(mmproj, &console::reporter()).await?)).await,
        None => opened.with_vision(None).await,
    }
}

/// With the images' files. Without any, no vision encoder is looked for.
async fn open_for(model: &str, Images { image, mmproj }: &Images) -> Result<(OpenModel, Vec<Vec<u8>>)> {
    if image.is_empty() && mmproj.is_none() {
        return Ok((open(model).await?, Vec::new()));
    }
    let files = image.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let opened = open_with_vision(model, mmproj.as_deref()).await?;
    opened.check_images(&files).await.map(|()| (opened, files))
}

pub async fn service(opened: OpenModel, model: &str, options: &LoadOptions) -> Result<Service> {
    Service::load(opened, host::public_name(model), options, host::store()).await
}

async fn chat(Chat { prompt, system, json_schema, images, generate, load }: Chat) -> Result<()> {
    let message = |role: &str, content: String| Message { role: role.into(), content, images: Vec::new() };
    let mut messages = Vec::from_iter(system.map(|system| message("system", system)));
    let grammar = json_schema.as_deref().map(read_json).transpose()?.map(Grammar::JsonSchema);
    let (opened, mut images) = open_for(&load.model, &images).await?;
    // Also before an interactive chat, so that a missing template shows before the download.
    opened.text.check_chat(&[&messages[..], &[message("user", prompt.clone().unwrap_or_default())]].concat())?;
    let model = opened.load(&load.options(), host::store()).await?;
    let constraint = grammar.map(|grammar| model.constrain(&grammar)).transpose()?;
    let options = GenerateOptions { constraint, ..generate.options() };
    if let Some(prompt) = prompt {
        messages.push(Message { images, ..message("user", prompt) });
        return reply(&model, &model.chat_prompt(&messages).await?, &options, generate.json, |_| {}).await.map(drop);
    }
    let interrupt = Interrupt::listen()?;
    while let Some(line) = console::ask()? {
        messages.push(Message { images: std::mem::take(&mut images), ..message("user", line) });
        let prompt = model.chat_prompt(&messages).await?;
        let mut text = String::new();
        match interrupt.stoppable(reply(&model, &prompt, &options, generate.json, |piece| text += piece.text)).await {
            Some(Ok(_)) => messages.push(message("assistant", text)),
            None => {
                console::print("\n")?;
                console::say("[stopped]");
                messages.push(message("assistant", text));
            }
            // A person can try a shorter message without losing the conversation.
            Some(Err(error)) if error.code == Code::ContextOverflow && stdin().is_terminal() => {
                console::say(&error.to_string());
                images = messages.pop().map(|refused| refused.images).unwrap_or_default();
            }
            Some(Err(error)) => return Err(error),
        }
    }
    Ok(())
}

async fn complete(Complete { prompt, tokens, logits, images, generate, load }: Complete) -> Result<()> {
    let id = |&token: &i128| {
        u32::try_from(token).map_err(|_| Error::new(Code::TokenOutOfRange, format!("token id {token} is out of range")))
    };
    let (opened, images) = open_for(&load.model, &images).await?;
    let plain = match &prompt {
        Some(text) => opened.text.prompt(text)?,
        None => Prompt::from_tokens(tokens.iter().map(id).collect::<Result<_>>()?),
    };
    let output = logits.as_deref().map(npy::Output::create).transpose()?;
    let model = opened.load(&load.options(), host::store()).await?;
    let prompt = match prompt.filter(|_| !images.is_empty()) {
        Some(text) => model.prompt(&text, &images).await?,
        None => plain,
    };
    let options = GenerateOptions { logits: output.is_some(), ..generate.options() };
    let mut rows = Vec::<f32>::new();
    let completion = reply(&model, &prompt, &options, generate.json, |piece| rows.extend(piece.logits)).await?;
    let bytes: Vec<u8> = rows.into_iter().flat_map(f32::to_le_bytes).collect();
    output.map_or(Ok(()), |output| output.write(DType::F32, &[completion.tokens.len(), model.logits_width()], &bytes))
}

/// Generates and prints. A model with no tokenizer has its token ids printed.
async fn reply(
    model: &Model,
    prompt: &Prompt,
    options: &GenerateOptions,
    as_json: bool,
    mut observe: impl FnMut(&Piece),
) -> Result<Completion> {
    let mut printed = Ok(());
    let completion = model
        .generate(prompt, options, |piece| {
            observe(&piece);
            if !as_json && printed.is_ok() {
                printed = console::print(piece.text);
            }
        })
        .await?;
    printed?;
    match (as_json, model.text.tokenizer()) {
        (true, _) => console::print_json(&completion)?,
        (false, Ok(_)) => console::print("\n")?,
        (false, Err(_)) => console::print_json(&completion.tokens)?,
    }
    Ok(completion)
}

async fn embed(Embed { text, load }: Embed) -> Result<()> {
    let service = service(open(&load.model).await?, &load.model, &load.options()).await?;
    let response = service.answer(service.prepare(Endpoint::Embeddings, json!({"input": text})).await?, drop).await?;
    let vectors = response["data"].as_array().into_iter().flatten().map(|item| &item["embedding"]);
    console::print_json(&vectors.collect::<Vec<&Value>>())
}

async fn encode(Encode { image, out, mmproj, load }: Encode) -> Result<()> {
    let (image, output, reporter) = (read(&image)?, npy::Output::create(&out)?, console::reporter());
    let location = host::locate(mmproj.as_ref().unwrap_or(&load.model), &reporter).await?;
    let (values, width) = lanecast::encode(&location, &image, &load.options(), &reporter).await?;
    let bytes: Vec<u8> = values.iter().copied().flat_map(f32::to_le_bytes).collect();
    output.write(DType::F32, &[values.len() / width, width], &bytes)
}

async fn tokenize(Tokenize { model, text, file, images }: Tokenize) -> Result<()> {
    let text = file.as_deref().map(read_text).transpose()?.or(text).unwrap_or_default();
    if !images.image.is_empty() {
        let (opened, images) = open_for(&model, &images).await?;
        return console::print_json(&opened.tokenize(&text, &images).await?);
    }
    let reporter = console::reporter();
    let model = Text::open(host::locate(&model, &reporter).await?, &reporter).await?;
    console::print_json(&model.tokenizer()?.encode(&text)?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(io_error(path))
}

fn read_text(path: &Path) -> Result<String> {
    let invalid = |problem| Error::new(Code::InvalidArgument, format!("{} {problem}", path.display()));
    lanecast::decode_text(read(path)?).map_err(invalid)
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| Error::new(Code::InvalidArgument, format!("{} is not valid JSON: {cause}", path.display())))
}

async fn devices(json: bool) -> Result<()> {
    let adapters = lanecast::adapters().await;
    match json {
        true => console::print_json(&adapters),
        false => adapters.iter().try_for_each(|adapter| console::print(&format!("{adapter}\n"))),
    }
}
