//! BERT-style encoders.

pub fn is_known(_config: &serde_json::Value) -> bool {
    false
}
