//! The one error type. Its code is stable; its message names the cause.

use std::fmt;
use std::ops::Deref;

/// The result of anything in lanecast that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. docs/errors.md has the remedies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum Code {
    /// A file, URL, repository or quantization does not exist, or needs a token.
    NotFound,
    /// The repository is gated.
    AccessDenied,
    /// A file has no bytes.
    EmptyFile,
    /// A file ends before its header says it should.
    TruncatedFile,
    /// A file is not GGUF, safetensors or ONNX.
    UnknownFormat,
    /// The model's files are damaged, do not fit together, or are past a limit.
    InvalidModel,
    /// The model is of an unknown family, or of another kind than the call needs.
    UnsupportedArchitecture,
    /// An ONNX op, type or attribute is not supported.
    UnsupportedOp,
    /// A tensor's quantization is not supported.
    UnsupportedWeightFormat,
    /// The tokenizer is invalid or unsupported, or refuses the text.
    Tokenizer,
    /// The chat template is missing, or refuses the messages.
    ChatTemplate,
    /// An option, a request or an input is wrong.
    InvalidArgument,
    /// An image cannot be decoded, or is too large.
    InvalidImage,
    /// A recording cannot be decoded, or is too long.
    InvalidAudio,
    /// A vector index or its snapshot is damaged, or of a newer version.
    InvalidIndex,
    /// A JSON schema is invalid, or cannot be enforced.
    UnsupportedSchema,
    /// A token id is not in the vocabulary.
    TokenOutOfRange,
    /// The prompt is longer than the context.
    ContextOverflow,
    /// A download failed, or its file changed on the way.
    Network,
    /// A local file cannot be read or written.
    Io,
    /// There is no GPU for the named backend.
    NoAdapter,
    /// The model does not fit the device or the memory limit.
    OutOfMemory,
    /// The GPU refused a command, or failed its self-test.
    Gpu,
    /// The driver was reset. The model must be loaded again.
    DeviceLost,
    /// A result is infinite or not a number.
    NonFiniteLogits,
    /// The call was cancelled.
    Aborted,
    /// In a browser, a wasm module did not load.
    EngineUnavailable,
    /// In a browser, the scripts and a wasm module are of different builds.
    VersionMismatch,
    /// A bug in lanecast.
    Internal,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

/// Any failure of lanecast. It has the fields of [`ErrorDetails`]: `error.code` and `error.message`.
// One pointer keeps each `?` short, and a wasm module has thousands of them.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Error(Box<ErrorDetails>);

/// What an [`Error`] holds.
#[derive(Clone, Debug, serde::Serialize)]
pub struct ErrorDetails {
    /// For programs to match on. It is stable across releases.
    pub code: Code,
    /// For people. It names the file, tensor or option at fault.
    pub message: String,
}

impl Deref for Error {
    type Target = ErrorDetails;

    fn deref(&self) -> &ErrorDetails {
        &self.0
    }
}

impl Error {
    /// An error of this kind.
    #[cold]
    #[inline(never)]
    pub fn new(code: Code, message: impl fmt::Display) -> Self {
        Self(Box::new(ErrorDetails { code, message: message.to_string() }))
    }

    /// Says where the error happened: a file, a tensor or a node.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.code, format_args!("{place}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", self.code, self.message)
    }
}

impl std::error::Error for Error {}

#[macro_export]
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::Error::new($crate::Code::$code, format_args!($($message)+))
    };
}

#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

#[macro_export]
macro_rules! ensure {
    ($holds:expr, $($error:tt)+) => {
        match $holds {
            true => {}
            false => $crate::bail!($($error)+),
        }
    };
}
