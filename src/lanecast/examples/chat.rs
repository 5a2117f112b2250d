//! Streams a model's reply to each line of standard input. The first may be about an image, or a WAV file.
//!
//! `cargo run --release -p lanecast --example chat -- [MODEL [FILE]]`

use std::io::{Write, stdin, stdout};

use lanecast::{ChatModel, ChatOptions, LoadOptions, Message};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let mut file = std::env::args().nth(2);
    let mut model = ChatModel::load(name, &LoadOptions::default())?;
    let options = ChatOptions { temperature: Some(0.0), max_tokens: Some(256), ..Default::default() };
    let mut messages = vec![Message::system("Answer in one sentence.")];
    for line in stdin().lines() {
        let message = Message::user(line?);
        messages.push(match file.take() {
            Some(path) if path.ends_with(".wav") => message.with_audio(std::fs::read(path)?),
            Some(path) => message.with_image(std::fs::read(path)?),
            None => message,
        });
        let mut stream = model.stream(&messages, &options);
        for piece in &mut stream {
            print!("{}", piece?);
            stdout().flush()?;
        }
        println!();
        messages.push(Message::assistant(stream.finish()?.text));
    }
    Ok(())
}
