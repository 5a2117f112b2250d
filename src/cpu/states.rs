//! What a sequence keeps from step to step. Caches are in f32, rounded as their storage would round them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::Result;
use lanecast_ir::session::CHECKPOINTS;
use lanecast_ir::{DType, TOKEN_AXIS};
use lanecast_simd::Tensor;

use crate::memory::{Buffer, bytes_for};

/// As their widened types. One is never changed while a checkpoint or another sequence has it too.
pub type Recurrent = HashMap<usize, Rc<Buffer>>;

#[derive(Default)]
pub struct States {
    caches: HashMap<usize, Cache>,
    pub recurrent: Recurrent,
    pub checkpoints: [Recurrent; CHECKPOINTS],
    /// Its tokens, if the sampler has penalties.
    pub history: Rc<RefCell<Vec<u32>>>,
}

struct Cache {
    _buffer: Buffer,
    /// With all the tokens that it has room for.
    all: Tensor,
}

impl States {
    /// The first tokens of a cache, which grows to have them. Those that were never written are zero, as on a GPU.
    pub fn cache(&mut self, index: usize, shape: &[usize]) -> Result<Tensor> {
        let tokens = shape[TOKEN_AXIS];
        let old = self.caches.get(&index).map(|cache| &cache.all);
        let mut all = match old.filter(|old| old.size(TOKEN_AXIS) >= tokens) {
            Some(all) => all.clone(),
            None => {
                let mut room = shape.to_vec();
                room[TOKEN_AXIS] += (tokens / 8).max(64);
                let buffer = Buffer::new(bytes_for(DType::F32, &room))?;
                let all = Tensor::dense(buffer.first(), DType::F32, &room);
                old.inspect(|old| copy_tokens(old, &all));
                self.caches.insert(index, Cache { _buffer: buffer, all: all.clone() });
                all
            }
        };
        all.axes[TOKEN_AXIS].size = tokens;
        Ok(all)
    }

    /// Overwrites the first tokens of a cache.
    pub fn write_cache(&mut self, index: usize, from: &Tensor) -> Result<()> {
        self.cache(index, &from.shape()).map(|to| copy_tokens(from, &to))
    }

    pub fn write_recurrent(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        match self.recurrent.get_mut(&index).and_then(Rc::get_mut).filter(|own| own.size() == bytes.len()) {
            Some(own) => own.bytes_mut().copy_from_slice(bytes),
            None => _ = self.recurrent.insert(index, Buffer::of(bytes)?.into()),
        }
        Ok(())
    }

    /// With the first `tokens` of its caches.
    pub fn copy_to(&self, other: &mut Self, tokens: usize) -> Result<()> {
        other.recurrent = self.recurrent.clone();
        other.checkpoints = self.checkpoints.clone();
        other.history = Rc::new((*self.history).clone());
        self.caches.iter().try_for_each(|(&index, Cache { all, .. })| {
            let mut first = all.clone();
            first.axes[TOKEN_AXIS].size = tokens.min(all.size(TOKEN_AXIS));
            other.write_cache(index, &first)
        })
    }
}

/// Both are floats in which a head's tokens are dense. `to` has at least as many.
pub fn copy_tokens(from: &Tensor, to: &Tensor) {
    for batch in 0..from.size(0) {
        for head in 0..from.size(1) {
            let count = from.size(TOKEN_AXIS) * from.width();
            // SAFETY: both are alive, and no job runs.
            unsafe { to.at::<f32, 2>([batch, head]).copy_from(from.at([batch, head]), count) };
        }
    }
}
