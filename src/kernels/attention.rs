//! Flash attention. Scores are never stored, and scratch has a bound that no context or batch moves.

use lanecast_base::{Result, ensure};
use lanecast_ir::{AttentionForm, Dim, Extras, Symbol, dims};

use super::builder::Kernel;
use super::minify::matrix_wgsl;
use super::{Count, Dispatch, Path, Target, TensorView, wgsl, within};

const MAX_SPLITS: usize = 256;

/// This many workgroups fill a GPU, so the keys need no splitting.
const ENOUGH_WORKGROUPS: usize = 256;

/// Where they are split, as in Flash-Decoding, it is among about this many: each waits for memory most of the time.
const SPLIT_WORKGROUPS: usize = 2048;

/// The most elements of keys and values that one workgroup goes through. Some drivers end longer loops early.
const MAX_ELEMENTS: usize = 1 << 20;

/// Further than any two tokens are apart, and small enough to add up in an I32.
const UNBOUNDED: usize = 1 << 29;

/// The most tokens of a cache's past that a step's queries see. `None` if it may be all.
pub fn reach(attrs: &AttentionForm) -> Option<usize> {
    attrs.before.filter(|_| attrs.extras.rows.is_none() && Dim::from(Symbol::Past).at_most(&attrs.offset))
}

/// Tensors are `[batch, heads, tokens, width]`.
pub struct AttentionKernel<'a> {
    pub q: &'a TensorView,
    pub k: &'a TensorView,
    pub v: &'a TensorView,
    pub y: &'a TensorView,
    pub attrs: &'a AttentionForm,
    pub extras: Extras<&'a TensorView>,
}

impl AttentionKernel<'_> {
    /// `scratch` allocates a tensor of a shape in y's buffer, since there may be no binding to spare.
    pub fn dispatches(&self, target: &Target, scratch: impl FnOnce(Vec<Dim>) -> TensorView) -> Result<Vec<Dispatch>> {
        for (width, most) in
            [(self.v.width(), AttentionForm::MAX_WIDTH), (self.q.width(), AttentionForm::MAX_KEY_WIDTH)]
        {
            ensure!(width <= most, UnsupportedOp, "attention heads of {width} are wider than the supported {most}");
        }
        let tile =
            |name| self.with_memory(self.kernel(name, 128, wgsl!("attention_tile"))).constant("HEADS", self.q.size(1));
        let kernel = match target.path(&self.q.shape[2]) {
            Path::Vector => {
                return Ok(self.vector(target, &|it| self.with_memory(it).read_octets("k", self.k), scratch));
            }
            Path::Tile => tile("attention_tile").code(wgsl!("lib/scalar_tiles")),
            Path::Matrix(units) => tile("attention_matrix").matrix_units(units).code(matrix_wgsl!("lib/matrix_tiles")),
        };
        let grid = [(&self.q.shape[0] * self.q.size(1)).into(), Count::groups(&self.q.shape[2], 64)];
        Ok(vec![self.in_rounds(kernel.read_quads("k", self.k).work(self.work(64)), grid, target, scratch)])
    }

    /// `memory` provides `k8`, `v4`, `visible` and `adjust`.
    pub(super) fn vector(
        &self,
        target: &Target,
        memory: &dyn Fn(Kernel) -> Kernel,
        scratch: impl FnOnce(Vec<Dim>) -> TensorView,
    ) -> Vec<Dispatch> {
        const MERGE_COLUMNS: usize = 16;
        const THREADS: u32 = 128;
        let Self { q, k, v, .. } = self;
        let rows = self.rows();
        let teams = k.size(1) * self.group().div_ceil(4);
        let kernel = self.kernel("attention_vector", THREADS, wgsl!("attention_vector")).code(wgsl!("lib/dot4"));
        let kernel = memory(kernel).reductions_of("vec4f", target);
        let Some(cap) = self.max_splits(target, teams, THREADS) else {
            let kernel = kernel.constant("SPLIT", false).work(self.work(4));
            return vec![self.in_rounds(kernel, [teams.into(), rows.into()], target, scratch)];
        };
        // One more, so that there is a split where there is no key.
        let keys = &k.shape[2] + 1;
        let splits = Count::groups(&keys, THREADS).at_most(cap);
        let partial = scratch(dims![&rows, q.size(1), cap, v.width() + 2]);
        let merge = Kernel::new("attention_merge", 8 * MERGE_COLUMNS as u32, wgsl!("attention_merge"))
            .constant("COLUMNS", MERGE_COLUMNS)
            .constant("V_WIDTH", v.width())
            .parameter("splits", splits.clone())
            .parameter("queries", &q.shape[2]);
        let merges = q.size(1) * v.width().div_ceil(MERGE_COLUMNS);
        let is_split = Count::is_above(keys, THREADS);
        let keys_each = (self.max_keys(target) / cap).max(THREADS as usize);
        let kernel = kernel.constant("SPLIT", true).work(4 * keys_each * (k.width() + v.width()));
        vec![
            self.with_result(kernel, &partial).launch([teams.into(), (&rows).into(), splits]),
            self.with_result(merge, &partial).launch([merges.into(), rows.into(), is_split]),
        ]
    }

    /// Among how many workgroups a query's keys may be split, if that is of use.
    fn max_splits(&self, target: &Target, teams: usize, tile: u32) -> Option<usize> {
        let rows = self.rows().at(target.bounds).clamp(1, u32::MAX.into()) as usize;
        let unsplit = rows.saturating_mul(teams).max(1);
        let keys = self.max_keys(target);
        let needed = keys.div_ceil(self.keys_per_round());
        let wanted = (SPLIT_WORKGROUPS / unsplit).min(MAX_SPLITS).max(needed);
        let useful = reach(self.attrs).map_or(wanted, |_| keys.div_ceil(tile as usize));
        let room =
            (target.binding_limit as usize / 4 / rows).saturating_sub(self.y.strides[2].upper_bound(target.bounds));
        let splits = wanted.min(useful).min(room / self.q.size(1).max(1) / (self.v.width() + 2));
        // Rounds would cut a decode step into several submissions.
        let is_few = unsplit < ENOUGH_WORKGROUPS || target.is_decoding;
        (is_few && splits >= needed.max(2)).then_some(splits)
    }

    fn in_rounds(
        &self,
        kernel: Kernel,
        [x, y]: [Count; 2],
        target: &Target,
        scratch: impl FnOnce(Vec<Dim>) -> TensorView,
    ) -> Dispatch {
        let most = reach(self.attrs).map_or(usize::MAX, |_| self.max_keys(target) / self.keys_per_round() + 1);
        let rounds = Count::groups(&self.k.shape[2] + 1, self.keys_per_round() as u32).at_most(most);
        let state = scratch(dims![self.rows(), self.q.size(1), 2, 2]);
        self.with_result(kernel, &state).launch([x, y, rounds]).in_rounds()
    }

    fn keys_per_round(&self) -> usize {
        MAX_ELEMENTS / (self.k.width() + self.v.width()).max(256)
    }

    /// That any query sees.
    fn max_keys(&self, target: &Target) -> usize {
        self.k.shape[2].upper_bound(within(reach(self.attrs), target.bounds))
    }

    /// The queries of all of the batch.
    fn rows(&self) -> Dim {
        &self.q.shape[0] * &self.q.shape[2]
    }

    /// Of this many queries with all the keys.
    fn work(&self, queries: usize) -> Dim {
        &self.k.shape[2] * (queries * (self.k.width() + self.v.width()))
    }

    pub(super) fn kernel(&self, name: &str, threads: u32, body: &str) -> Kernel {
        Kernel::new(name, threads, body)
            .reach(reach(self.attrs))
            .constant("K_WIDTH", self.k.width())
            .constant("V_WIDTH", self.v.width())
            .constant("GROUP", self.group())
            .constant("SCALE", self.attrs.scale.0)
            .parameter("queries", &self.q.shape[2])
            .read_quads("q", self.q)
    }

    /// Provides `v4`, `visible` and `adjust`.
    pub(super) fn with_memory(&self, kernel: Kernel) -> Kernel {
        let attrs = self.attrs;
        let keys = &self.k.shape[2];
        let [before, after] = [attrs.before, attrs.after].map(|reach| reach.unwrap_or(UNBOUNDED).min(UNBOUNDED));
        let kernel = [wgsl!("lib/scalar"), wgsl!("lib/math"), wgsl!("lib/scores")]
            .into_iter()
            .fold(kernel, Kernel::library)
            .fixed_indices()
            .read_quads("v", self.v)
            .constant("UNBOUNDED", UNBOUNDED)
            .constant("SOFTCAP", attrs.softcap.map_or(0.0, |softcap| softcap.0))
            .constant("PER_SOFTCAP", attrs.softcap.map_or(0.0, |softcap| softcap.0.recip()))
            .constant("PADDED_ROWS", self.extras.rows.is_some())
            .constant("CHUNKED", attrs.is_chunked)
            .constant("MASKED", self.extras.mask.is_some())
            .parameter("keys", keys)
            .parameter("before", before)
            .parameter(
                "after",
                if attrs.sees_ahead { Dim::from(Symbol::Ahead) + Dim::from(after) } else { after.into() },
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
            None => (kernel.parameter("offset", &attrs.offset), "i32(p.offset), i32(p.keys)"),
        };
        kernel.code(&format!("fn row_bounds(batch: u32) -> vec2i {{ return vec2i({bounds}); }}"))
    }

    /// Provides `shares`, `finish` and `partial`.
    fn with_result(&self, kernel: Kernel, partial: &TensorView) -> Kernel {
        let kernel = kernel.code(wgsl!("lib/finish")).constant("SINKS", self.extras.sinks.is_some());
        let kernel = self.by_head(kernel, "sinks", self.extras.sinks).write("y", self.y);
        kernel.uncounted(|it| it.read("so_far", self.y).read("partial", partial).write("state", partial))
    }

    pub(super) fn by_head(&self, kernel: Kernel, name: &str, tensor: Option<&TensorView>) -> Kernel {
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
