//! A buffer that is counted, and freed when it is dropped, which in a browser wgpu's own are not.

use std::any::Any;
use std::cell::Cell;
use std::ops::Deref;
use std::rc::Rc;

use super::Gpu;
use lanecast_base::{Result, error};
use lanecast_ir::session::{Data, Splice};

/// The bytes in a device's buffers.
#[derive(Default)]
pub struct Ledger {
    pub live: Cell<u64>,
    pub peak: Cell<u64>,
}

pub struct Buffer {
    raw: wgpu::Buffer,
    /// Kept here, since in a browser wgpu asks JavaScript for it.
    size: u64,
    owned: bool,
    ledger: Rc<Ledger>,
}

impl Buffer {
    pub(super) fn new(device: &wgpu::Device, ledger: &Rc<Ledger>, bytes: u64, usage: wgpu::BufferUsages) -> Self {
        // Shaders may see any buffer as an array of `vec4`.
        let size = bytes.max(1).next_multiple_of(16);
        let raw = device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        ledger.live.update(|live| live + size);
        ledger.peak.update(|peak| peak.max(ledger.live.get()));
        Self { raw, size, owned: true, ledger: ledger.clone() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Leaves it to the caller to destroy.
    pub fn give_away(mut self) -> wgpu::Buffer {
        self.owned = false;
        self.raw.clone()
    }
}

impl Deref for Buffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.raw
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.ledger.live.update(|live| live - self.size);
        if self.owned {
            self.raw.destroy();
        }
    }
}

/// A page's buffer, which we cannot bind. It is a function that fills one of ours.
pub struct ForeignBuffer(pub Box<CopyTo>);

type CopyTo = dyn Fn(&wgpu::Buffer) -> Result<()>;

/// Fills an input from what a `Data::Device` holds.
pub fn copy(encoder: &mut wgpu::CommandEncoder, from: &dyn Any, to: &wgpu::Buffer) -> Result<()> {
    if let Some(ForeignBuffer(copy_to)) = from.downcast_ref() {
        return copy_to(to);
    }
    let from: &Buffer = from.downcast_ref().ok_or_else(|| error!(Internal, "an input is of another backend"))?;
    encoder.copy_buffer_to_buffer(from, 0, to, 0, from.size().min(to.size()));
    Ok(())
}

/// Fills the input that starts at `origin` from a `Data::spliced`, at once.
pub fn splice(gpu: &Gpu, splices: &[Splice], to: &wgpu::Buffer, origin: usize) -> Result<()> {
    let mut encoder = gpu.encoder();
    for splice in splices {
        let from = if let Data::Device(from) = &splice.from { from.downcast_ref::<Buffer>() } else { None };
        let from = from.ok_or_else(|| error!(Internal, "an input is of another backend"))?;
        let [first, place, length] = [splice.bytes.start, origin + splice.to, splice.bytes.len()].map(|it| it as u64);
        encoder.copy_buffer_to_buffer(from, first, to, place, length);
    }
    gpu.queue.submit([encoder.finish()]);
    Ok(())
}
