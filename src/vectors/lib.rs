//! A vector index: exact search over vectors in memory, kept in a log of files. docs/vectors.md has the formats.
//!
//! The vectors are the rows of a weight, so a search is the engine's matmul of one token. Its products pick the
//! candidates, and those are scored again in f64, so every backend gives the same hits with the same scores.
//!
//! A change is written to the [`Log`] first, and reaches memory only by being read back from there, as it does in
//! every other process that has the index open.

mod filter;
mod format;
mod gpu;
mod index;
mod kernel;
mod labels;
mod log;
mod search;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod vector;

pub use format::{Sink, check_snapshot};
pub use gpu::Gpu;
pub use index::{Index, Item, Items};
pub use log::{Draft, Log};
pub use search::Match;
pub use settings::{Metric, Settings, Storage, Wanted};
