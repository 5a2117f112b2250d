//! Which layers have full attention, and which a sliding window or a recurrent state.

use lanecast_base::{Result, bail};
use lanecast_nn::Keys;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const LINEAR: &str = "linear_attention";

/// Tells by its index whether a layer has full attention, in a file that has no list of them.
type IsFull = Box<dyn Fn(usize) -> bool>;

pub struct LayerTypes {
    listed: Option<Vec<String>>,
    /// What the other layers may be called.
    others: &'static [&'static str],
    rule: IsFull,
}

impl LayerTypes {
    /// Of a model whose other layers are recurrent.
    pub fn hybrid(keys: &Keys, rule: IsFull) -> Result<Self> {
        let listed = match keys.get::<Vec<bool>>("attention.recurrent_layers")? {
            Some(flags) => Some(named(flags, LINEAR, FULL)),
            // Older GGUF files give those layers no heads.
            None => match keys.get::<Vec<bool>>("attention.head_count_kv") {
                Ok(Some(have_heads)) => Some(named(have_heads, FULL, LINEAR)),
                _ => keys.get("layer_types")?,
            },
        };
        Ok(Self { listed, others: &[LINEAR, "conv", "mamba"], rule })
    }

    pub fn is_full(&self, index: usize) -> Result<bool> {
        let Some(listed) = &self.listed else { return Ok((self.rule)(index)) };
        match listed.get(index).map(String::as_str) {
            Some(FULL | "attention") => Ok(true),
            Some(other) if self.others.contains(&other) => Ok(false),
            Some(other) => bail!(UnsupportedArchitecture, "layer {index} has the unsupported type {other}"),
            None => bail!(InvalidModel, "layer_types has no entry for layer {index}"),
        }
    }
}

/// The sliding windows of a model that has them in some layers.
pub struct Windows {
    tokens: Option<usize>,
    types: LayerTypes,
}

impl Windows {
    pub fn new(keys: &Keys, tokens: Option<usize>, rule: IsFull) -> Result<Self> {
        let listed = sliding_flags(keys).map(|flags| named(flags, SLIDING, FULL)).or(keys.get("layer_types")?);
        let others: &[_] = if tokens.is_some() { &[SLIDING] } else { &[] };
        Ok(Self { tokens, types: LayerTypes { listed, others, rule } })
    }

    /// The last of each `sliding_window_pattern` layers has none.
    pub fn periodic(keys: &Keys) -> Result<Self> {
        let period = if sliding_flags(keys).is_some() { None } else { period(keys, "sliding_window_pattern")? };
        Self::new(keys, window(keys)?, Box::new(move |index| ends_period(index, period)))
    }

    /// As `periodic`, but it is the first that has none.
    pub fn after_each_full(keys: &Keys) -> Result<Self> {
        let period = if sliding_flags(keys).is_some() { None } else { period(keys, "sliding_window_pattern")? };
        let window = window(keys)?;
        let is_full = move |index: usize| window.is_none() || period.is_some_and(|period| index.is_multiple_of(period));
        Self::new(keys, window, Box::new(is_full))
    }

    /// How many tokens a token sees in a layer, if not all.
    pub fn of(&self, index: usize) -> Result<Option<usize>> {
        Ok(if self.types.is_full(index)? { None } else { self.tokens })
    }
}

/// `sliding_window`, of which zero is none.
pub fn window(keys: &Keys) -> Result<Option<usize>> {
    Ok(keys.get("sliding_window")?.filter(|&tokens| tokens > 0))
}

/// A number of layers after which something repeats.
pub fn period(keys: &Keys, key: &str) -> Result<Option<usize>> {
    keys.has(key).then(|| keys.count(key, u32::MAX as usize)).transpose()
}

pub fn ends_period(index: usize, period: Option<usize>) -> bool {
    period.is_some_and(|period| (index + 1).is_multiple_of(period))
}

/// GGUF's pattern is either a period or a flag for each layer.
fn sliding_flags(keys: &Keys) -> Option<Vec<bool>> {
    keys.get("attention.sliding_window_pattern").ok().flatten()
}

fn named(flags: Vec<bool>, set: &str, unset: &str) -> Vec<String> {
    flags.into_iter().map(|flag| if flag { set } else { unset }.into()).collect()
}
