//! Flash attention. Scores are never stored, and scratch has a bound that no context or batch moves.

use super::builder::Kernel;
use super::{Count, Dispatch, Path, Target, Tensor, wgsl, within};
use crate::error::{Result, ensure};
use crate::graph::{self, Dim, Extras, Symbol, dims};

const MAX_WIDTH: usize = graph::Attention::MAX_WIDTH;
const MAX_SPLITS: i64 = 256;

/// This many workgroups fill a GPU, so the keys need no splitting.
const ENOUGH_WORKGROUPS: i64 = 256;

/// Where they are split, it is among about this many: each waits for memory most of the time.
const SPLIT_WORKGROUPS: i64 = 2048;

/// Further than any two tokens are apart, and small enough to add up in an I32.
const UNBOUNDED: usize = 1 << 29;

/// The most tokens of a cache's past that a step's queries see. `None` if it may be all.
pub fn reach(form: &graph::Attention) -> Option<usize> {
    form.before.filter(|_| form.extras.rows.is_none() && Dim::from(Symbol::Past).at_most(&form.offset))
}

/// Tensors are `[batch, heads, tokens, width]`.
pub struct Attention<'a> {
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
    pub y: &'a Tensor,
    pub form: &'a graph::Attention,
    pub extras: Extras<&'a Tensor>,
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
        Ok(match target.path(&self.q.shape[2]) {
            Path::Vector => self.vector(target, scratch),
            Path::Tile => self.tile("attention_tile", |kernel| kernel.code(wgsl!("lib/scalar_tiles"))),
            Path::Matrix(units) => {
                self.tile("attention_matrix", |kernel| kernel.matrix_units(units).code(wgsl!("lib/matrix_tiles")))
            }
        })
    }

    fn vector(&self, target: &Target, scratch: impl FnOnce(Vec<Dim>) -> Tensor) -> Vec<Dispatch> {
        const MERGE_COLUMNS: u32 = 16;
        let Self { q, k, v, .. } = self;
        let threads = v.width().div_ceil(4).next_power_of_two().max(64) as u32;
        let (rows, teams) = (&q.shape[0] * &q.shape[2], k.size(1) * self.group().div_ceil(4));
        let kernel = self.kernel("attention_vector", threads, wgsl!("attention_vector")).reductions(target);
        let whole = |kernel| self.with_result(kernel).code(wgsl!("lib/finish_whole"));
        let unsplit = (&rows * teams).at(target.bounds).max(1);
        if unsplit >= ENOUGH_WORKGROUPS {
            return vec![whole(kernel).work(self.work(4)).launch([1.into(), teams.into(), rows.into()])];
        }
        let split_bytes = (&rows * (4 * q.size(1) * (v.width() + 2))).at(target.bounds).max(1);
        let fitting = target.binding_limit.cast_signed() / split_bytes;
        let keys = k.shape[2].at(within(reach(self.form), target.bounds)) as usize;
        let useful = reach(self.form).map_or(MAX_SPLITS, |_| keys.div_ceil(threads as usize) as i64);
        let cap = (SPLIT_WORKGROUPS / unsplit).min(fitting).min(useful).clamp(1, MAX_SPLITS) as u32;
        let splits = Count { cap, ..Count::groups(&k.shape[2], threads) };
        let partial = scratch(dims![&rows, q.size(1), cap as usize, v.width() + 2]);
        let split = kernel.code(wgsl!("lib/finish_split")).uncounted(|it| it.write("partial", &partial));
        let merge = whole(Kernel::new("attention_merge", 8 * MERGE_COLUMNS, wgsl!("attention_merge")))
            .constant("COLUMNS", MERGE_COLUMNS as usize)
            .constant("V_WIDTH", v.width())
            .parameter("splits", splits.clone())
            .parameter("queries", &q.shape[2])
            .uncounted(|it| it.read("partial", &partial))
            .launch([Count::groups(v.width(), MERGE_COLUMNS), q.size(1).into(), (&rows).into()]);
        let keys_each = (keys / cap as usize).max(threads as usize);
        vec![split.work(4 * keys_each * (k.width() + v.width())).launch([splits, teams.into(), rows.into()]), merge]
    }

    fn tile(&self, name: &str, with_products: impl FnOnce(Kernel) -> Kernel) -> Vec<Dispatch> {
        let (kernel, shape) = (with_products(self.kernel(name, 64, wgsl!("attention_tile"))), &self.q.shape);
        let grid = [Count::groups(&shape[2], 32), (&shape[1]).into(), (&shape[0]).into()];
        vec![self.with_result(kernel).work(self.work(32)).launch(grid)]
    }

    /// Of this many queries with all the keys.
    fn work(&self, queries: usize) -> Dim {
        &self.k.shape[2] * (queries * (self.k.width() + self.v.width()))
    }

    fn kernel(&self, name: &str, threads: u32, body: &str) -> Kernel {
        self.with_scores(Kernel::new(name, threads, body))
            .fixed_indices()
            .reach(reach(self.form))
            .constant("K_WIDTH", self.k.width())
            .constant("V_WIDTH", self.v.width())
            .constant("GROUP", self.group())
            .constant("SCALE", self.form.scale.0)
            .parameter("queries", &self.q.shape[2])
            .read_quads("q", self.q)
            .read_quads("k", self.k)
            .read_quads("v", self.v)
    }

    /// Provides `visible` and `adjust`.
    fn with_scores(&self, kernel: Kernel) -> Kernel {
        let (form, keys) = (self.form, &self.k.shape[2]);
        let [before, after] = [form.before, form.after].map(|reach| reach.unwrap_or(UNBOUNDED).min(UNBOUNDED));
        let kernel = [wgsl!("lib/scalar"), wgsl!("lib/math"), wgsl!("lib/scores")]
            .into_iter()
            .fold(kernel, Kernel::library)
            .constant("UNBOUNDED", UNBOUNDED)
            .constant("SOFTCAP", form.softcap.map_or(0.0, |softcap| softcap.0))
            .constant("PER_SOFTCAP", form.softcap.map_or(0.0, |softcap| softcap.0.recip()))
            .constant("PADDED_ROWS", self.extras.rows.is_some())
            .constant("MASKED", self.extras.mask.is_some())
            .parameter("keys", keys)
            .parameter("before", before)
            .parameter(
                "after",
                if form.sees_ahead { Dim::from(Symbol::Ahead) + Dim::from(after) } else { after.into() },
            );
        let kernel =
            self.by_head(kernel.constant("SLOPED", self.extras.slopes.is_some()), "slopes", self.extras.slopes);
        let kernel = match self.extras.mask {
            Some(mask) => kernel.read("mask", &mask.expand(&[&self.q.shape[..3], &dims![keys]].concat())),
            None => kernel.code("fn mask(batch: u32, head: u32, query: u32, key: u32) -> f32 { return 0.0; }"),
        };
        let (kernel, bounds) = match self.extras.rows {
            Some(rows) => {
                (kernel.read("rows", &rows.expand(&dims![&self.q.shape[0], 2])), "rows(batch, 0u), rows(batch, 1u)")
            }
            None => (kernel.parameter("offset", &form.offset), "i32(p.offset), i32(p.keys)"),
        };
        kernel.code(&format!("fn row_bounds(batch: u32) -> vec2i {{ return vec2i({bounds}); }}"))
    }

    /// Provides `normalizer` and `set_y`.
    fn with_result(&self, kernel: Kernel) -> Kernel {
        let kernel = kernel.code(wgsl!("lib/sinks")).constant("SINKS", self.extras.sinks.is_some());
        self.by_head(kernel, "sinks", self.extras.sinks).write("y", self.y)
    }

    fn by_head(&self, kernel: Kernel, name: &str, tensor: Option<&Tensor>) -> Kernel {
        match tensor {
            Some(tensor) => kernel.read(name, &tensor.expand(&self.q.shape[1..2])),
            None => kernel.code(&format!("fn {name}(head: u32) -> f32 {{ return 0.0; }}")),
        }
    }

    /// How many query heads share a KV head.
    fn group(&self) -> usize {
        self.q.size(1) / self.k.size(1)
    }
}
