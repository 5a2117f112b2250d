//! The options that several commands share.

mod attached;
mod generate;
mod load;
mod texts;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;

pub use attached::{Attached, Mmproj};
pub use generate::GenerateArgs;
pub use load::LoadArgs;
pub use texts::Texts;

pub fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::parse_size(text)
}

/// Reads an enum by the names that the npm package uses too.
pub fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: &'static [&str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}
