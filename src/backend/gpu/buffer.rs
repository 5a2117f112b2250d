//! A buffer that is freed when it is dropped, which in a browser wgpu's own are not.

use std::ops::Deref;

pub struct Buffer {
    raw: wgpu::Buffer,
    owned: bool,
}

impl Buffer {
    pub(super) fn new(device: &wgpu::Device, bytes: u64, usage: wgpu::BufferUsages) -> Self {
        // Shaders may see any buffer as an array of `vec4`.
        let size = bytes.max(1).next_multiple_of(16);
        let raw = device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        Self { raw, owned: true }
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
        if self.owned {
            self.raw.destroy();
        }
    }
}
