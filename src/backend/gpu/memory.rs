//! The buffers that all of a plan's programs share, and how they grow.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use lanecast_base::{Error, Result, ensure, error};
use lanecast_ir::{Bindings, Seat};
use lanecast_plan::{Cache, Plan};

use super::regions::{self, Region, SPARE_TOKENS};
use super::{Buffer, Gpu};
use crate::Footprint;

/// WebGPU copies only between two buffers, so a copy within one goes through another, this much at a time.
const BOUNCE_BYTES: u64 = 1 << 20;

pub struct PersistentMemory {
    /// Its `past` is how many tokens the caches hold for all slots, and its slot is the highest that has been made.
    capacity: Cell<Bindings>,
    buffers: RefCell<Vec<Rc<Buffer>>>,
    /// One for each slot.
    pub regions: RefCell<Vec<Region>>,
    /// Made with the second slot.
    bounce: OnceCell<Buffer>,
    caches: HashSet<usize>,
    weights: HashSet<usize>,
}

impl PersistentMemory {
    /// Of the buffers that are for `weights`, those in `resident` are there already.
    pub async fn new(
        gpu: &Gpu,
        plan: &Plan,
        weights: HashSet<usize>,
        mut resident: HashMap<usize, Rc<Buffer>>,
    ) -> Result<Self> {
        let capacity = first_capacity(plan);
        let mut regions = vec![Region::default(); plan.bounds.slots.max(1)];
        regions[0].room = capacity.past;
        let memory = Self {
            capacity: capacity.into(),
            buffers: RefCell::default(),
            regions: regions.into(),
            bounce: OnceCell::new(),
            caches: plan.persistent.caches.values().map(|cache| cache.buffer).collect(),
            weights,
        };
        let buffers = (0..plan.persistent.sizes.len()).map(|index| {
            resident.remove(&index).unwrap_or_else(|| gpu.storage(memory.size(plan, index, capacity)).into())
        });
        memory.buffers.replace(gpu.checked(|| buffers.collect()).await?);
        Ok(memory)
    }

    pub fn buffers(&self) -> Ref<'_, Vec<Rc<Buffer>>> {
        self.buffers.borrow()
    }

    pub fn region(&self, slot: usize) -> Region {
        self.regions.borrow()[slot]
    }

    /// No device tells how much room it has, so this asks for one buffer after another until it refuses.
    pub async fn shortage(gpu: &Gpu, plan: &Plan) -> Option<Error> {
        let needed = plan.sizes(first_capacity(plan)).sum::<u64>();
        let mut held = Vec::new();
        for bytes in plan.sizes(first_capacity(plan)) {
            let Ok(buffer) = gpu.checked(|| gpu.storage(bytes)).await else {
                let given: u64 = held.iter().map(Buffer::size).sum();
                return Some(error!(
                    OutOfMemory,
                    "the model needs {needed} bytes of GPU memory, and the device gave only {given}; try a smaller \
                     or a quantized one"
                ));
            };
            held.push(buffer);
        }
        None
    }

    /// The largest steps that it has room for.
    pub fn bounds(&self, plan: &Plan) -> Bindings {
        let capacity = self.capacity.get();
        Bindings { past: capacity.past.min(plan.bounds.past), ..capacity }
    }

    fn size(&self, plan: &Plan, index: usize, capacity: Bindings) -> u64 {
        plan.persistent.sizes[index].at(match self.caches.contains(&index) {
            true => Bindings { new: 0, ..capacity },
            false => Bindings { past: capacity.past.min(plan.bounds.past), ..capacity },
        })
    }

    /// Makes room for `tokens` of a slot, and for a step with those free sizes. `on_change` hears whether buffers are
    /// about to be replaced. If this fails or is dropped, no contents are lost.
    pub async fn reserve(
        &self,
        gpu: &Gpu,
        plan: &Plan,
        Bindings { free, seat: Seat { slot, .. }, .. }: Bindings,
        tokens: usize,
        on_change: &dyn Fn(bool),
    ) -> Result<()> {
        let held = self.capacity.get();
        let mut capacity = Bindings { free, seat: Seat { slot: slot.max(held.seat.slot), ..held.seat }, ..held };
        let mut layout = None;
        if tokens > self.region(slot).room {
            let with_all_slots = Seat { slot: plan.bounds.slots.saturating_sub(1), ..held.seat };
            let most = |past| plan.most_tokens(Bindings { past, seat: with_all_slots, ..capacity });
            let grown = regions::grown(&self.regions.borrow(), slot, tokens, plan.bounds.past, &most)?;
            capacity.past = grown.iter().map(Region::end).fold(held.past, usize::max);
            layout = Some(grown);
        }
        if slot > 0 && self.bounce.get().is_none() {
            _ = self.bounce.set(gpu.checked(|| gpu.storage(BOUNCE_BYTES.min(plan.largest_buffer(capacity)))).await?);
        }
        if capacity != held {
            let lacking = self.lacking(gpu, plan, capacity)?;
            on_change(!lacking.is_empty());
            self.grow(gpu, plan, &lacking).await?;
            self.capacity.set(capacity);
        }
        layout.inspect(|layout| self.lay_out(gpu, plan, layout));
        let own = &mut self.regions.borrow_mut()[slot];
        own.used = own.used.max(tokens);
        Ok(())
    }

    fn lay_out(&self, gpu: &Gpu, plan: &Plan, layout: &[Region]) {
        let regions = &mut *self.regions.borrow_mut();
        let moves = regions::moves(regions, layout);
        let mut encoder = None;
        for slot in moves.into_iter().filter(|&slot| regions[slot].used > 0) {
            for cache in plan.persistent.caches.values().filter(|cache| cache.period.is_none()) {
                let [from, to] = [regions[slot], layout[slot]].map(|at| part(cache, slot, at, regions[slot].used));
                self.copy_within(encoder.get_or_insert_with(|| gpu.encoder()), cache.buffer, from, to.start);
            }
        }
        encoder.map(|encoder| gpu.queue.submit([encoder.finish()]));
        for (region, &Region { base, room, .. }) in regions.iter_mut().zip(layout) {
            *region = Region { base, room, ..*region };
        }
    }

    /// The two ranges may overlap.
    pub fn copy_within(&self, encoder: &mut wgpu::CommandEncoder, buffer: usize, from: Range<u64>, to: u64) {
        let Some(bounce) = self.bounce.get() else { return };
        let buffer = &self.buffers()[buffer];
        let pieces = (from.end - from.start).div_ceil(bounce.size());
        for piece in 0..pieces {
            let offset = bounce.size() * if to < from.start { piece } else { pieces - 1 - piece };
            let length = bounce.size().min(from.end - from.start - offset);
            encoder.copy_buffer_to_buffer(buffer, from.start + offset, bounce, 0, length);
            encoder.copy_buffer_to_buffer(bounce, 0, buffer, to + offset, length);
        }
    }

    /// The buffers that are too small for `capacity`.
    fn lacking(&self, gpu: &Gpu, plan: &Plan, capacity: Bindings) -> Result<Vec<(usize, u64)>> {
        let needed = plan.largest_buffer(Bindings { past: capacity.past.min(plan.bounds.past), ..capacity });
        let limit = gpu.capabilities.binding_limit;
        ensure!(
            needed <= limit,
            OutOfMemory,
            "the model needs a buffer of {needed} bytes, and this device allows {limit}"
        );
        let buffers = self.buffers();
        let sizes = (0..buffers.len()).map(|index| (index, self.size(plan, index, capacity)));
        Ok(sizes.filter(|&(index, bytes)| bytes > buffers[index].size()).collect())
    }

    /// Replaces a few buffers at a time, so that old and new are never all there at once.
    async fn grow(&self, gpu: &Gpu, plan: &Plan, mut lacking: &[(usize, u64)]) -> Result<()> {
        let share = self.bytes(|_| true) / 32;
        while !lacking.is_empty() {
            let mut bytes = 0;
            let fitting = lacking.iter().take_while(|&&(_, size)| {
                bytes += size;
                bytes <= share.max(1 << 20)
            });
            let batch;
            (batch, lacking) = lacking.split_at(fitting.count().max(1));
            let create = |&(index, bytes): &(usize, u64)| {
                let buffers = self.buffers();
                let outgrown = Some(&*buffers[index]).filter(|_| plan.bounds.past == 0);
                gpu.storage(gpu.with_headroom(bytes, outgrown))
            };
            let larger: Vec<_> = gpu.checked(|| batch.iter().map(create).collect()).await?;
            let mut encoder = gpu.encoder();
            for (&(index, _), new) in batch.iter().zip(&larger) {
                let old = &self.buffers()[index];
                encoder.copy_buffer_to_buffer(old, 0, new, 0, old.size());
            }
            gpu.queue.submit([encoder.finish()]);
            batch.iter().zip(larger).for_each(|(&(index, _), new)| self.buffers.borrow_mut()[index] = new.into());
            if !lacking.is_empty() {
                gpu.drain().await?;
            }
        }
        Ok(())
    }

    fn bytes(&self, counts: impl Fn(&usize) -> bool) -> u64 {
        let buffers = self.buffers();
        (0..buffers.len()).filter(counts).map(|index| buffers[index].size()).sum()
    }

    /// With `tokens` in the caches, and `scratch` bytes elsewhere.
    pub fn footprint(&self, gpu: &Gpu, plan: &Plan, tokens: usize, scratch: u64) -> Footprint {
        let cache_bytes = |past| {
            let one_slot = Bindings { past, seat: Seat::default(), ..self.capacity.get() };
            self.caches.iter().map(|&index| self.size(plan, index, one_slot)).sum::<u64>()
        };
        let other = self.bytes(|index| !self.caches.contains(index) && !self.weights.contains(index));
        Footprint {
            peak_bytes: gpu.ledger.peak.get(),
            weight_bytes: self.bytes(|index| self.weights.contains(index)),
            cache_bytes: cache_bytes(tokens),
            scratch_bytes: scratch + other + cache_bytes(SPARE_TOKENS.min(plan.bounds.past)),
        }
    }
}

/// The bytes of a cache that hold a slot's first `tokens`.
pub fn part(cache: &Cache, slot: usize, region: Region, tokens: usize) -> Range<u64> {
    let (first, count) = cache.period.map_or((region.base, tokens), |period| (slot * period, tokens.min(period)));
    let bytes = |tokens: usize| tokens as u64 * cache.token_bytes as u64;
    bytes(first)..bytes(first + count)
}

fn first_capacity(plan: &Plan) -> Bindings {
    Bindings { past: SPARE_TOKENS.min(plan.bounds.past), run: 0, ..plan.bounds }
}
