//! Chooses among a kernel's paths and shapes, by the device and the sizes.

use serde::{Deserialize, Serialize};

use crate::graph::{Bindings, Dim};

/// Up to this many tokens a step uses the vector kernels; above it, the tiled ones.
pub const VECTOR_TOKENS: usize = 8;

/// From this many, it uses matrix units if it may.
pub const MATRIX_TOKENS: usize = 32;

/// Cooperative matrices that multiply halves and sum in f32.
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

/// How a matrix-vector product is shared out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// For each workgroup: 2, 4 or 8.
    pub rows: u32,
    /// Of each row for each thread, as far as the size of a workgroup allows.
    pub units: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shapes {
    /// For products of up to `SMALL_PRODUCT` weights, which are bound by latency and not by bandwidth.
    pub small: Shape,
    pub large: Shape,
}

const SMALL_PRODUCT: usize = 8 << 20;

impl Default for Shapes {
    fn default() -> Self {
        Self { small: Shape { rows: 2, units: 2 }, large: Shape { rows: 4, units: 4 } }
    }
}

/// What kernels are chosen for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The smallest size that a subgroup can have, if the device has them.
    pub subgroup_size: Option<u32>,
    /// If the device has them, and the graph can bear their rounding.
    pub matrix_units: Option<MatrixUnits>,
    pub shapes: Shapes,
    pub binding_limit: u64,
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

    pub fn is_vector(&self, tokens: &Dim) -> bool {
        self.path(tokens) == Path::Vector
    }

    pub fn shape(&self, weights: usize) -> Shape {
        if weights <= SMALL_PRODUCT { self.shapes.small } else { self.shapes.large }
    }

    /// Smaller tiles fetch more in all, so they are only for deep products that would leave most of a GPU idle.
    pub fn tile_side(&self, [rows, cols, batches]: [&Dim; 3], depth: &Dim) -> u32 {
        const FEW_WORKGROUPS: u64 = 48;
        let [rows, cols, batches, depth] = [rows, cols, batches, depth].map(|size| size.at(self.bounds) as u64);
        let tiles = |side: u64| rows.div_ceil(side).saturating_mul(cols.div_ceil(side)).saturating_mul(batches);
        [64, 32].into_iter().find(|&side| depth < 256 || tiles(side.into()) >= FEW_WORKGROUPS).unwrap_or(16)
    }
}
