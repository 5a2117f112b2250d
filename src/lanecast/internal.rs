//! What the binary and the npm package need beyond the documented API. It may change in any release.

pub use lanecast_backend::{AdapterInfo, CheckOutcome, Data, KernelProfile, Place, adapters, check_device};
pub use lanecast_base::Reporter;
pub use lanecast_grammar::Grammar;
pub use lanecast_io::source::{
    CachedFile, CachedPrefix, Host, HubOptions, Location, Store, cached_models, decode_text, remove_cached,
    remove_prefixes,
};
pub use lanecast_ir::DType;
pub use lanecast_media::audio::{Upload, upload_of, wav};
pub use lanecast_models::adapter::WEIGHTS_FILE;
pub use lanecast_models::{Role, Scoring, Task};
pub use lanecast_text::{Files, Prompt, Text, schema_request};

pub use crate::openai::*;
pub use crate::task::*;

#[cfg(feature = "native")]
pub mod native {
    pub use crate::native::*;
}
