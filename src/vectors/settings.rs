//! What is fixed when an index is created.

use std::fmt;

use lanecast_base::{Result, ensure, error};
use lanecast_io::encoding::{Conversion, Encoding};
use serde::{Deserialize, Serialize};

const MAX_DIMENSIONS: usize = 16_384;

/// How an index stores the numbers of a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    /// As they are.
    #[default]
    F32 = 0,
    /// In 8.5 bits each, as GGUF's Q8_0.
    Q8 = 1,
    /// In 4.5 bits each, as GGUF's Q4_0.
    Q4 = 2,
}

/// What the score of a hit is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    /// The cosine of the angle, from -1 to 1. The highest is best.
    #[default]
    Cosine = 0,
    /// The dot product. The highest is best.
    Dot = 1,
    /// The straight-line distance. The lowest is best.
    Euclidean = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Settings {
    pub dimensions: usize,
    pub storage: Storage,
    pub metric: Metric,
}

impl Settings {
    pub(crate) fn check(self) -> Result<Self> {
        let dimensions = self.dimensions;
        let fits = (1..=MAX_DIMENSIONS).contains(&dimensions);
        ensure!(fits, InvalidArgument, "dimensions must be from 1 to {MAX_DIMENSIONS}, not {dimensions}");
        Ok(self)
    }

    pub(crate) fn conversion(self) -> Conversion {
        match self.storage {
            Storage::F32 => Conversion::F32,
            Storage::Q8 => Conversion::Q8_0,
            Storage::Q4 => Conversion::Q4_0,
        }
    }

    pub(crate) fn encoding(self) -> Encoding {
        self.conversion().encoding()
    }

    /// The dimensions, and the zeros that fill their last block.
    pub(crate) fn cols(self) -> usize {
        self.dimensions.next_multiple_of(self.encoding().row_multiple())
    }

    pub(crate) fn row_bytes(self) -> usize {
        self.encoding().row_bytes(self.cols())
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dimensions {}, storage ", self.dimensions)?;
        self.storage.serialize(&mut *f)?;
        f.write_str(" and metric ")?;
        self.metric.serialize(f)
    }
}

/// What a caller asks of an index. What it leaves out is the stored index's, or the default.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub dimensions: Option<usize>,
    pub storage: Option<Storage>,
    pub metric: Option<Metric>,
}

impl Wanted {
    fn or(self, others: Settings) -> Settings {
        Settings {
            dimensions: self.dimensions.unwrap_or(others.dimensions),
            storage: self.storage.unwrap_or(others.storage),
            metric: self.metric.unwrap_or(others.metric),
        }
    }

    pub(crate) fn for_new_index(self, name: &str) -> Result<Settings> {
        let missing = || error!(NotFound, "there is no index at {name}; to create one, give its dimensions");
        let dimensions = self.dimensions.ok_or_else(missing)?;
        self.or(Settings { dimensions, storage: Storage::default(), metric: Metric::default() }).check()
    }

    pub(crate) fn check(self, name: &str, stored: Settings) -> Result<()> {
        let wanted = self.or(stored);
        ensure!(wanted == stored, InvalidArgument, "the index {name} has {stored}, not {wanted}");
        Ok(())
    }
}
