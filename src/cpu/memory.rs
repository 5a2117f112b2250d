//! The memory that jobs work in. They keep only addresses, so a buffer never moves.

use std::alloc::{Layout, alloc_zeroed, dealloc};

use lanecast_base::{Error, Result, error};
use lanecast_ir::{DType, Graph, Op};
use lanecast_simd::{ALIGNMENT, SLACK, Tensor};

/// Aligned, at first zero, and with the slack that kernels read.
pub struct Buffer {
    allocation: *mut u8,
    layout: Layout,
    bytes: usize,
}

impl Buffer {
    pub fn new(bytes: u64) -> Result<Self> {
        let allocate = || {
            let bytes = usize::try_from(bytes).ok()?;
            // With its own alignment, the allocator would write the zeros rather than take fresh pages.
            let layout = Layout::array::<u8>(bytes.checked_add(ALIGNMENT + SLACK)?).ok()?;
            // SAFETY: the size is not zero.
            let allocation = unsafe { alloc_zeroed(layout) };
            (!allocation.is_null()).then(|| Self { allocation, layout, bytes })
        };
        allocate().ok_or_else(|| no_memory(bytes))
    }

    pub fn of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len() as u64)?;
        buffer.bytes_mut().copy_from_slice(bytes);
        Ok(buffer)
    }

    pub fn first(&self) -> *mut u8 {
        self.allocation.map_addr(|address| address.next_multiple_of(ALIGNMENT))
    }

    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Whether the tensor is a view of it.
    pub fn holds(&self, tensor: &Tensor) -> bool {
        (self.first()..self.first().wrapping_add(self.bytes)).contains(&tensor.first)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: jobs write only while their plan waits for them.
        unsafe { std::slice::from_raw_parts(self.first(), self.bytes) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.first(), self.bytes) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it is that allocation.
        unsafe { dealloc(self.allocation, self.layout) }
    }
}

fn no_memory(bytes: u64) -> Error {
    error!(OutOfMemory, "there is no memory for a tensor of {bytes} bytes")
}

/// As `to_vec`, which would end the process if it found no memory.
pub fn copied(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len()).map_err(|_| no_memory(bytes.len() as u64))?;
    copy.extend(bytes);
    Ok(copy)
}

pub fn bytes_for(dtype: DType, shape: &[usize]) -> u64 {
    shape.iter().fold(dtype.bytes() as u64, |bytes, &size| bytes.saturating_mul(size as u64))
}

/// The elements of a dense tensor, for the host to work on between two jobs.
///
/// # Safety
/// Its buffer is alive, and no other slice of it is written meanwhile.
pub unsafe fn elements<'a, T>(tensor: &Tensor) -> &'a mut [T] {
    unsafe {
        std::slice::from_raw_parts_mut(tensor.first.cast(), tensor.count() * tensor.dtype.bytes() / size_of::<T>())
    }
}

/// The buffers of a plan's intermediate values. The next plan takes them over.
#[derive(Default)]
pub struct Pool {
    blocks: Vec<Block>,
    /// For each class of size, the blocks that nothing uses now. The last is the likeliest to be in the cache.
    free: Vec<Vec<usize>>,
    /// Whether a value takes a block of at most twice its size, and not of four times.
    is_tight: bool,
}

struct Block {
    buffer: Buffer,
    class: usize,
    users: usize,
    is_in_plan: bool,
}

impl Pool {
    /// There are four classes for each power of two.
    const CLASSES: usize = 4 * 64;

    /// In training, small values that live long would hold on to the large blocks.
    pub fn for_graph(graph: &Graph) -> Self {
        Self { is_tight: graph.nodes().iter().any(|node| matches!(*node.op, Op::Gradient(_))), ..Self::default() }
    }

    /// The plan before is never run again.
    pub fn begin(&mut self) {
        self.blocks.retain(|block| block.is_in_plan);
        self.free.resize_with(Self::CLASSES, Vec::new);
        self.free.iter_mut().for_each(Vec::clear);
        for (index, block) in self.blocks.iter_mut().enumerate().rev() {
            block.users = 0;
            block.is_in_plan = false;
            self.free[block.class].push(index);
        }
    }

    /// A block with one user.
    pub fn take(&mut self, bytes: u64) -> Result<usize> {
        let bytes = bytes.clamp(64, 1 << 60);
        let shift = (bytes - 1).ilog2() - 2;
        let quarters = ((bytes - 1) >> shift) + 1;
        let class = (4 * u64::from(shift) + quarters) as usize;
        let index = match self.free[class..].iter_mut().take(if self.is_tight { 5 } else { 9 }).find_map(Vec::pop) {
            Some(index) => index,
            None => {
                self.blocks.push(Block { buffer: Buffer::new(quarters << shift)?, class, users: 0, is_in_plan: true });
                self.blocks.len() - 1
            }
        };
        self.blocks[index].is_in_plan = true;
        self.share(index);
        Ok(index)
    }

    pub fn buffer(&self, block: usize) -> &Buffer {
        &self.blocks[block].buffer
    }

    pub fn share(&mut self, block: usize) {
        self.blocks[block].users += 1;
    }

    pub fn release(&mut self, index: usize) {
        let block = &mut self.blocks[index];
        block.users -= 1;
        if block.users == 0 {
            self.free[block.class].push(index);
        }
    }
}
