//! Flash attention. Scores are never stored, so scratch does not grow with the context.

use super::builder::Kernel;
use super::{Count, Dispatch, Target, Tensor, wgsl};
use crate::error::{Result, ensure};
use crate::graph::{Dim, dims};

/// The vector path holds the queries in workgroup memory, which bounds their size.
const MAX_WIDTH: usize = 512;
const MAX_SPLITS: u32 = 32;

/// Tensors are `[batch, heads, tokens, width]`.
pub struct Attention<'a> {
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
    pub y: &'a Tensor,
    pub scale: f32,
    pub causal_offset: Option<&'a Dim>,
}

impl Attention<'_> {
    /// `scratch` allocates a tensor of a shape.
    pub fn dispatches(&self, target: &Target, scratch: impl FnOnce(Vec<Dim>) -> Tensor) -> Result<Vec<Dispatch>> {
        let width = self.q.width().max(self.v.width());
        ensure!(
            width <= MAX_WIDTH,
            UnsupportedOp,
            "attention heads of {width} are wider than the supported {MAX_WIDTH}"
        );
        Ok(if target.is_vector(&self.q.shape[2]) { self.vector(target, scratch) } else { vec![self.tile()] })
    }

    fn vector(&self, target: &Target, scratch: impl FnOnce(Vec<Dim>) -> Tensor) -> Vec<Dispatch> {
        const MERGE_THREADS: u32 = 64;
        let Self { q, k, v, y, .. } = self;
        let threads = v.width().div_ceil(4).next_power_of_two().max(64) as u32;
        let splits = Count { cap: MAX_SPLITS, ..Count::groups(&k.shape[2], threads) };
        let rows = &q.shape[0] * &q.shape[2];
        let partial = scratch(dims![&rows, q.size(1), MAX_SPLITS as usize, v.width() + 2]);
        let split = self
            .kernel("attention_vector", threads, wgsl!("attention_vector"))
            .reductions(target)
            .write("partial", &partial)
            .launch([splits.clone(), (k.size(1) * self.group().div_ceil(4)).into(), (&rows).into()]);
        let merge = Kernel::new("attention_merge", MERGE_THREADS, wgsl!("attention_merge"))
            .constant("V_WIDTH", v.width())
            .parameter("splits", splits)
            .parameter("queries", &q.shape[2])
            .read("partial", &partial)
            .write("y", y)
            .launch([Count::groups(v.width(), MERGE_THREADS), q.size(1).into(), rows.into()]);
        vec![split, merge]
    }

    fn tile(&self) -> Dispatch {
        let shape = &self.q.shape;
        let kernel = self.kernel("attention_tile", 64, wgsl!("attention_tile")).write("y", self.y);
        kernel.launch([Count::groups(&shape[2], 32), (&shape[1]).into(), (&shape[0]).into()])
    }

    fn kernel(&self, name: &str, threads: u32, body: &str) -> Kernel {
        let keys = &self.k.shape[2];
        Kernel::new(name, threads, body)
            .constant("K_WIDTH", self.k.width())
            .constant("V_WIDTH", self.v.width())
            .constant("GROUP", self.group())
            .constant("SCALE", self.scale)
            .parameter("queries", &self.q.shape[2])
            .parameter("keys", keys)
            // An offset of all the keys hides none.
            .parameter("offset", self.causal_offset.unwrap_or(keys))
            .read_quads("q", self.q)
            .read_quads("k", self.k)
            .read_quads("v", self.v)
    }

    /// How many query heads share a KV head.
    fn group(&self) -> usize {
        self.q.size(1) / self.k.size(1)
    }
}
