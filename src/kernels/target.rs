//! Chooses among a kernel's paths and shapes, by the device and the sizes.

use lanecast_io::encoding::Encoding;
use lanecast_ir::{Bindings, Dim};
use serde::{Deserialize, Serialize};

/// Up to this many tokens a step uses the vector kernels; above it, the tiled ones.
pub const VECTOR_TOKENS: usize = 8;

/// From this many, it uses matrix units if it may.
pub const MATRIX_TOKENS: usize = 32;

/// Cooperative matrices (tensor cores, Metal's simdgroup matrices) that multiply f16 and sum in f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixUnits {
    /// 8 or 16.
    pub side: usize,
    /// At most 64.
    pub largest_subgroup: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Vector,
    Tile,
    Matrix(MatrixUnits),
}

/// What a matmul does to its activations first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    None,
    Int8,
    /// With short sums in f16 too.
    F16,
    /// To f16 for matrix units. In two parts they lose nothing, and take twice as long.
    Matrix {
        units: MatrixUnits,
        parts: usize,
    },
}

/// Which of the ways to multiply rounded activations may be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arithmetic {
    pub matrix_units: bool,
    pub int8: bool,
    pub f16: bool,
}

/// How a matrix-vector product is shared out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatVecShape {
    /// Of four rows each, in a workgroup: 1, 2 or 4.
    pub groups: usize,
    /// Of each row for each thread, as far as the size of a workgroup allows.
    pub units: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatVecShapes {
    /// For matmuls of up to `SMALL_MATMUL` weights, which are bound by latency and not by bandwidth.
    pub small: MatVecShape,
    pub large: MatVecShape,
}

const SMALL_MATMUL: usize = 8 << 20;

impl Default for MatVecShapes {
    fn default() -> Self {
        Self { small: MatVecShape { groups: 2, units: 1 }, large: MatVecShape { groups: 4, units: 4 } }
    }
}

/// What kernels are chosen for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The smallest size that a subgroup can have, if the device has them.
    pub subgroup_size: Option<u32>,
    /// If the device has them, and the graph can bear their rounding.
    pub matrix_units: Option<MatrixUnits>,
    /// Likewise.
    pub arithmetic: Arithmetic,
    /// Whether the graph itself holds its activations in f16.
    pub has_half_activations: bool,
    pub shapes: MatVecShapes,
    pub binding_limit: u64,
    /// Whether a step's few tokens are drafts, or those of several sequences. They must get what one token gets, in no
    /// more dispatches.
    pub is_decoding: bool,
    /// The largest step that the dispatches will serve, and typical values of the free symbols.
    pub bounds: Bindings,
}

impl Target {
    /// The one place that chooses among the paths.
    pub fn path(&self, tokens: &Dim) -> Path {
        match (tokens.at(self.bounds) as usize, self.matrix_units) {
            (..=VECTOR_TOKENS, _) => Path::Vector,
            (MATRIX_TOKENS.., Some(units)) => Path::Matrix(units),
            _ => Path::Tile,
        }
    }

    /// Activations are rounded only where that costs a model under a tenth of what its weights' formats do.
    pub fn rounding(&self, path: Path, tokens: &Dim, formats: impl Iterator<Item = Encoding> + Clone) -> Rounding {
        let has = |format| formats.clone().any(|own| own == format);
        let bears_halves = self.has_half_activations || formats.clone().all(Encoding::bears_f16_sums);
        match path {
            Path::Matrix(units) if !has(Encoding::F32) => {
                Rounding::Matrix { units, parts: if has(Encoding::F16) && !self.has_half_activations { 2 } else { 1 } }
            }
            _ if self.arithmetic.int8 && formats.clone().all(Encoding::bears_int8) => Rounding::Int8,
            _ if self.arithmetic.f16 && self.is_long(tokens) && bears_halves => Rounding::F16,
            _ => Rounding::None,
        }
    }

    /// Whether a matmul without experts takes a tiled kernel. In integers, batches are as cheap for a short prompt.
    pub fn is_tiled(&self, rounding: Rounding, tokens: &Dim) -> bool {
        if rounding == Rounding::Int8 { self.is_long(tokens) } else { !self.is_vector(tokens) }
    }

    fn is_long(&self, tokens: &Dim) -> bool {
        tokens.at(self.bounds) as usize >= MATRIX_TOKENS
    }

    pub fn is_vector(&self, tokens: &Dim) -> bool {
        self.path(tokens) == Path::Vector
    }

    pub(crate) fn shape(&self, weights: usize) -> MatVecShape {
        if weights <= SMALL_MATMUL { self.shapes.small } else { self.shapes.large }
    }

    /// A tile of 128 decodes each weight half as often as one of 64, but there must be enough of them to fill a GPU.
    /// An expert gets too few of the tokens.
    pub(crate) fn matrix_tile_vectors(&self, sizes: [&Dim; 2], experts: usize) -> usize {
        const ENOUGH_TILES: i64 = 96;
        let [rows, tokens] = sizes.map(|size| size.at(self.bounds));
        if experts == 1 && (rows / 64).saturating_mul(tokens / 128) >= ENOUGH_TILES { 128 } else { 64 }
    }

    /// Smaller tiles fetch more in all, so they are for few tokens, and for deep matmuls that would leave most of a
    /// GPU idle.
    pub(crate) fn tile_side(&self, [rows, tokens, batches]: [&Dim; 3], depth: &Dim) -> u32 {
        const FEW_WORKGROUPS: u64 = 48;
        let max_tokens = tokens.upper_bound(self.bounds) as u64;
        let [rows, tokens, batches, depth] = [rows, tokens, batches, depth].map(|size| size.at(self.bounds) as u64);
        let tiles = |side: u64| rows.div_ceil(side).saturating_mul(tokens.div_ceil(side)).saturating_mul(batches);
        let suits = |side: u64| side < 2 * max_tokens && (depth < 256 || tiles(side) >= FEW_WORKGROUPS);
        [64, 32].into_iter().find(|&side| suits(side.into())).unwrap_or(16)
    }
}
