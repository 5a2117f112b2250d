//! SentencePiece's table of replacements: the size of a double-array trie, the trie, and the texts at its leaves.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::error::{Result, ensure};

pub fn normalizer(numbers: &[f64]) -> Result<Value> {
    // They are stored signed or unsigned.
    let bytes: Vec<_> = numbers.iter().map(|&byte| byte as i16 as u8).collect();
    ensure!(is_sound(&bytes) == Some(true), Tokenizer, "the GGUF vocabulary's precompiled_charsmap is damaged");
    Ok(json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(bytes)}))
}

/// Whether every walk stays inside the table. The library panics on one that does not.
fn is_sound(bytes: &[u8]) -> Option<bool> {
    const LEAF: u32 = 1 << 31;
    let (size, rest) = bytes.split_first_chunk()?;
    let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    let ((units, []), texts) = (trie.as_chunks(), str::from_utf8(texts).ok()?) else { return None };
    let unit = |at: usize| units.get(at).copied().map(u32::from_le_bytes);
    let (mut pending, mut seen) = (vec![0], vec![false; units.len()]);
    while let Some(at) = pending.pop() {
        let own = unit(at)?;
        let children = at ^ ((own >> 10) << ((own & 0x200) >> 6)) as usize;
        if own & 0x100 != 0 && !texts.is_char_boundary((unit(children)? & !LEAF) as usize) {
            return Some(false);
        }
        for byte in 1..=0xff {
            let child = children ^ byte as usize;
            if unit(child)? & (LEAF | 0xff) == byte && !std::mem::replace(&mut seen[child], true) {
                pending.push(child);
            }
        }
    }
    Some(true)
}
