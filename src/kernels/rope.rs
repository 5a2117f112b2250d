//! Rotary position embedding and cache writes. Tensors are `[batch, heads, tokens, width]`.

use super::builder::Kernel;
use super::{Count, Dispatch, Tensor, wgsl};
use crate::graph::dims;

const THREADS: u32 = 64;

pub struct Rotation<'a> {
    pub interleaved: bool,
    pub cos: &'a Tensor,
    pub sin: &'a Tensor,
}

impl Rotation<'_> {
    pub fn rope(&self, q: &Tensor, y: &Tensor) -> Dispatch {
        launch(self.kernel("rope", wgsl!("rope"), q, y), q, 0)
    }

    /// `keys` and `values` are the parts of the caches to write.
    pub fn rope_append(&self, [q, k, v]: [&Tensor; 3], [y, keys, values]: [&Tensor; 3]) -> Dispatch {
        let kernel = self
            .kernel("rope_append", wgsl!("rope_append"), q, y)
            .constant("KV_HEADS", k.size(1))
            .read("k", k)
            .read("v", v)
            .write_pairs("keys", keys)
            .write_pairs("values", values);
        launch(kernel, q, k.size(1))
    }

    fn kernel(&self, name: &str, body: &str, q: &Tensor, y: &Tensor) -> Kernel {
        let angles = dims![&q.shape[0], &q.shape[2], self.cos.width()];
        Kernel::new(name, THREADS, body)
            .code(wgsl!("lib/rope"))
            .constant("INTERLEAVED", self.interleaved)
            .constant("ANGLES", self.cos.width())
            .read("cosines", &self.cos.expand(&angles))
            .read("sines", &self.sin.expand(&angles))
            .read("q", q)
            .write_pairs("y", y)
    }
}

/// Copies `x` to `y`, a part of a cache.
pub fn append(x: &Tensor, y: &Tensor) -> Dispatch {
    launch(Kernel::new("append", THREADS, wgsl!("append")).read("x", x).write_pairs("y", y), x, 0)
}

/// A thread for each pair of columns of `x`, and of `more_heads` like its own.
fn launch(kernel: Kernel, x: &Tensor, more_heads: usize) -> Dispatch {
    let pairs = (&x.shape[1] + more_heads) * x.width().div_ceil(2);
    let kernel = kernel.code(wgsl!("lib/pairs")).constant("WIDTH", x.width()).constant("HEADS", x.size(1));
    kernel.launch([Count::groups(pairs, THREADS), (&x.shape[2]).into(), (&x.shape[0]).into()])
}
