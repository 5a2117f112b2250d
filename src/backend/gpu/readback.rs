//! Brings outputs back through a ring of buffers, so that later steps run while earlier ones are read.

use std::collections::VecDeque;
use std::ops::Range;

use futures::channel::oneshot;

use super::Gpu;
use crate::error::{Result, error};

/// Waiting for one readback costs as much as hundreds of dispatches; this many hide it.
pub const STEPS_IN_FLIGHT: usize = 4;

struct Pending {
    staging: wgpu::Buffer,
    /// The bytes of each output.
    lengths: Vec<u64>,
    submission: Option<wgpu::SubmissionIndex>,
    mapped: oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

pub struct Readback {
    idle: Vec<wgpu::Buffer>,
    pending: VecDeque<Pending>,
}

impl Readback {
    pub fn new(gpu: &Gpu) -> Self {
        Self { idle: (0..STEPS_IN_FLIGHT).map(|_| staging(gpu, 16)).collect(), pending: VecDeque::new() }
    }

    /// Submits the encoder, with copies of `outputs` at its end.
    pub fn submit(&mut self, gpu: &Gpu, mut encoder: wgpu::CommandEncoder, outputs: &[(&wgpu::Buffer, Range<u64>)]) {
        if outputs.is_empty() {
            gpu.queue.submit([encoder.finish()]);
            return;
        }
        let lengths: Vec<u64> = outputs.iter().map(|(_, range)| range.end - range.start).collect();
        let staging = self.take(gpu, lengths.iter().sum());
        let mut at = 0;
        for ((buffer, range), &length) in outputs.iter().zip(&lengths) {
            encoder.copy_buffer_to_buffer(buffer, range.start, &staging, at, length);
            at += length;
        }
        let submission = gpu.queue.submit([encoder.finish()]);
        let (sender, mapped) = oneshot::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        self.pending.push_back(Pending { staging, lengths, submission, mapped });
    }

    fn take(&mut self, gpu: &Gpu, bytes: u64) -> wgpu::Buffer {
        match self.idle.pop() {
            Some(buffer) if buffer.size() >= bytes => buffer,
            too_small => {
                too_small.inspect(wgpu::Buffer::destroy);
                staging(gpu, bytes)
            }
        }
    }

    pub async fn receive(&mut self, gpu: &Gpu) -> Result<Option<Vec<Vec<f32>>>> {
        let Some(oldest) = self.pending.front_mut() else { return Ok(None) };
        let mapped = gpu.wait(oldest.submission.clone(), &mut oldest.mapped).await;
        let Some(Pending { staging, lengths, .. }) = self.pending.pop_front() else { return Ok(None) };
        mapped?.map_err(|cause| error!(Gpu, "a result could not be read back: {cause}"))?;
        let bytes =
            staging.get_mapped_range(..).map_err(|cause| error!(Gpu, "a result could not be read back: {cause}"))?;
        let mut rest = &bytes[..];
        let outputs = lengths
            .iter()
            .filter_map(|&length| rest.split_off(..length as usize))
            .map(bytemuck::pod_collect_to_vec)
            .collect();
        drop(bytes);
        staging.unmap();
        self.idle.push(staging);
        Ok(Some(outputs))
    }
}

fn staging(gpu: &Gpu, bytes: u64) -> wgpu::Buffer {
    gpu.buffer(bytes, wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST)
}
