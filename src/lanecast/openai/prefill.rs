//! `/v1/prefill`: computes the start of later chats ahead of time, and may store it.

use lanecast_base::Result;
use lanecast_text::{Conversation, Prompt};
use serde_json::{Value, json};

use super::fields::{Fields, HARMLESS};
use super::messages;
use crate::task::{Model, Progress};

pub struct PrefillRequest {
    prompt: Prompt,
    stores: bool,
}

impl PrefillRequest {
    pub async fn prepare(model: &Model, mut request: Fields) -> Result<Self> {
        let conversation = messages::conversation(&mut request)?;
        let stores = request.flag("store")?;
        let scope = request.scope();
        request.finish(HARMLESS)?;
        let awaits_user = |message: &Value| message["role"] == "system" || message["role"] == "assistant";
        if conversation.continues || !conversation.messages.last().is_some_and(awaits_user) {
            return Ok(Self { prompt: model.converse(conversation, scope).await?.0, stores });
        }
        // Templates may refuse a conversation without a question, or put the system prompt into the first one. So the
        // prefix is what any two next questions have in common.
        let asking = async |question: &str| {
            let mut longer: Conversation = conversation.clone();
            longer.messages.push(json!({"role": "user", "content": question}));
            model.converse(longer, scope).await.map(|(prompt, _)| prompt)
        };
        let mut prompt = asking("A").await?;
        let other = asking("7").await?;
        let common = prompt.tokens.iter().zip(&other.tokens).take_while(|(a, b)| a == b).count();
        prompt.tokens.truncate(common);
        Ok(Self { prompt, stores })
    }

    pub async fn run(self, model: &Model, progress: Progress<'_>) -> Result<Value> {
        model.prefill(&self.prompt, self.stores, progress).await.map(|prefilled| json!(prefilled))
    }
}
