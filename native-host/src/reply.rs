//! Prints a reply as it is generated.

use lanecast::Result;
use lanecast::internal::{GenerateOptions, Model, Piece, Prompt};

use crate::console;

/// A model with no tokenizer has its token ids printed.
pub async fn print(
    model: &Model,
    prompt: &Prompt,
    options: &GenerateOptions,
    as_json: bool,
    mut observe: impl FnMut(&Piece),
) -> Result<()> {
    let mut printed = Ok(());
    let completion = model
        .generate(prompt, options, &mut console::prompt_progress(), |piece| {
            observe(&piece);
            if !as_json && printed.is_ok() {
                printed = console::print(piece.text);
            }
        })
        .await?;
    printed?;
    match (as_json, model.text.tokenizer()) {
        (true, _) => console::print_json(&completion),
        (false, Ok(_)) => console::print("\n"),
        (false, Err(_)) => console::print_json(&completion.tokens),
    }
}
