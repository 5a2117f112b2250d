//! Where a plan's tensors come from: the pool, the constants, and copies into the layout that a kernel needs.

use std::collections::HashMap;

use lanecast_base::Result;
use lanecast_ir::{DType, Formula, Value};
use lanecast_simd::Tensor;

use super::Planner;
use crate::memory::{Buffer, bytes_for};
use crate::plan::{Action, Executor};

/// What follows from the weights alone. It is computed before the first plan that needs it.
#[derive(Default)]
pub struct Constants {
    /// By the node, and a number that tells its constants apart.
    tensors: HashMap<(usize, usize), Tensor>,
    buffers: Vec<Buffer>,
    /// What is still to be done, and the buffers that only that needs.
    pub(super) actions: Vec<Action>,
    temporary: Vec<Buffer>,
}

impl Constants {
    /// As `Executor::run`.
    pub async fn compute(&mut self, executor: &mut Executor, is_wanted: &dyn Fn() -> bool) -> Result<bool> {
        let is_done = executor.run(&self.actions, is_wanted).await?;
        if is_done {
            self.actions.clear();
            self.temporary.clear();
        }
        Ok(is_done)
    }
}

/// The number of a value's dense copy. Those below it are for an op's own use.
const DENSE: usize = usize::MAX;

impl Planner<'_> {
    /// It is the node's own until the node has been planned, and then stays if one of its outputs is a view of it.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let bytes = bytes_for(dtype, shape);
        if self.kept.is_some() {
            return Ok(self.literal(Buffer::new(bytes)?, dtype, shape));
        }
        let reused = self.reused.next().map(|index| self.plan.blocks[index]);
        let block = match reused.filter(|&block| self.pool.buffer(block).size() as u64 >= bytes) {
            Some(block) => {
                self.pool.share(block);
                block
            }
            None => self.pool.take(bytes).inspect(|&block| self.plan.blocks.push(block))?,
        };
        self.taken.push(block);
        Ok(Tensor::dense(self.pool.buffer(block).first(), dtype, shape))
    }

    /// Gives back the node's blocks from that one on.
    pub fn release_from(&mut self, first: usize) {
        self.taken.drain(first..).for_each(|block| self.pool.release(block));
    }

    /// A tensor that no other shares its memory with.
    pub fn literal(&mut self, buffer: Buffer, dtype: DType, shape: &[usize]) -> Tensor {
        let tensor = Tensor::dense(buffer.first(), dtype, shape);
        self.kept.as_mut().unwrap_or(&mut self.plan.literals).push(buffer);
        tensor
    }

    /// What `make` gives. If it `is_constant`, it is made only once for this node and number.
    pub fn once(
        &mut self,
        is_constant: bool,
        number: usize,
        make: impl FnOnce(&mut Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if is_constant { self.constant((self.node, number), make) } else { make(self) }
    }

    fn constant(&mut self, key: (usize, usize), make: impl FnOnce(&mut Self) -> Result<Tensor>) -> Result<Tensor> {
        if let Some(tensor) = self.constants.tensors.get(&key) {
            return Ok(tensor.clone());
        }
        let outer = self.kept.replace(Vec::new());
        let made = make(self);
        for buffer in std::mem::replace(&mut self.kept, outer).unwrap_or_default() {
            let stays = made.as_ref().is_ok_and(|tensor| buffer.holds(tensor));
            if stays { &mut self.constants.buffers } else { &mut self.constants.temporary }.push(buffer);
        }
        made.inspect(|tensor| _ = self.constants.tensors.insert(key, tensor.clone()))
    }

    pub fn is_constant(&self, value: Value) -> bool {
        self.model.nodes[value.node].is_constant
    }

    /// As its widened type, with its last `rank` axes in row-major order.
    pub fn dense_in(&mut self, value: Value, rank: usize) -> Result<Tensor> {
        match self.tensor(value)? {
            x if x.dtype == x.dtype.widened() && x.is_dense_in(rank) => Ok(x),
            x if self.is_constant(value) => self.constant((value.node, DENSE), |own| own.copied(&x)),
            x => self.copied(&x),
        }
    }

    pub fn dense(&mut self, value: Value) -> Result<Tensor> {
        self.dense_in(value, usize::MAX)
    }

    /// With contiguous rows.
    pub fn rows(&mut self, value: Value) -> Result<Tensor> {
        self.dense_in(value, 1)
    }

    pub fn made_dense(&mut self, x: Tensor) -> Result<Tensor> {
        if x.dtype == x.dtype.widened() && x.is_dense_in(usize::MAX) { Ok(x) } else { self.copied(&x) }
    }

    /// Dense, and widened.
    pub fn copied(&mut self, x: &Tensor) -> Result<Tensor> {
        let out = self.allocate(x.dtype.widened(), &x.shape())?;
        self.copy(x, &out).map(|()| out)
    }

    pub fn copy(&mut self, x: &Tensor, out: &Tensor) -> Result<()> {
        self.map(&Formula::copy(x.dtype), vec![x.clone()], out)
    }
}
