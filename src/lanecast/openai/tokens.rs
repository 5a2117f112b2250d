//! The package's questions to a model's tokenizer, which run no network.

use lanecast_base::{Result, bail, ensure};
use lanecast_text::Text;
use serde_json::Value;

use super::fields::Fields;
use super::{Endpoint, chat};
use crate::task::Model;

/// Of one text or one conversation, whatever the context.
const MAX_BYTES: usize = 16 << 20;

/// Only a model that generates can count a conversation.
pub async fn answer(endpoint: Endpoint, text: &Text, model: Option<&Model>, mut request: Fields) -> Result<Value> {
    let tokenizer = text.tokenizer()?;
    let encode = |text: &str| check_size(text.len()).and_then(|()| tokenizer.encode(text));
    Ok(match endpoint {
        Endpoint::Tokenize => encode(&request.required::<String>("text")?)?.into(),
        Endpoint::Detokenize => tokenizer.decode(&request.required::<Vec<u32>>("ids")?)?.into(),
        _ if request.peek().contains_key("text") => encode(&request.required::<String>("text")?)?.len().into(),
        _ => {
            let Some(model) = model else { bail!(InvalidArgument, "the model takes no messages; count a text") };
            // Its other fields are those of any chat request, and do not change the prompt.
            let (conversation, _) = chat::conversation(&mut request)?;
            check_size(conversation.bytes())?;
            model.count_tokens(conversation).await?.into()
        }
    })
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_BYTES, InvalidArgument, "the text has {bytes} bytes; the limit is {MAX_BYTES}");
    Ok(())
}
