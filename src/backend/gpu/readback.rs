//! Brings outputs back through a ring of buffers, so that later steps run while earlier ones are read.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use futures::channel::oneshot;
use lanecast_base::Result;
use lanecast_kernels::VECTOR_TOKENS;

use super::device::lost;
use super::{Buffer, Gpu};
use crate::{Data, Place};

/// Enough for 300 tokens a second where a readback takes 100 ms.
pub const MAX_IN_FLIGHT: usize = 32;

/// An output of a step that has been submitted.
enum PendingOutput {
    Ready(Data),
    Staged { staging: Buffer, length: u64, mapped: oneshot::Receiver<Result<(), wgpu::BufferAsyncError>> },
}

/// Where the outputs of a step go, once it has run.
pub struct Copies(Vec<Option<Copy>>);

struct Copy {
    from: wgpu::Buffer,
    start: u64,
    length: u64,
    to: Buffer,
    place: Place,
}

pub struct Pending {
    submission: Option<wgpu::SubmissionIndex>,
    outputs: Vec<PendingOutput>,
}

/// The buffers that no output is on its way through. All slots share them.
#[derive(Clone, Default)]
pub struct Staging(Rc<RefCell<Vec<Buffer>>>);

#[derive(Default)]
pub struct Readback {
    staging: Staging,
    pending: VecDeque<Pending>,
}

impl Copies {
    pub fn encode(&self, encoder: &mut wgpu::CommandEncoder) {
        for Copy { from, start, length, to, .. } in self.0.iter().flatten().filter(|copy| copy.length > 0) {
            encoder.copy_buffer_to_buffer(from, *start, to, 0, *length);
        }
    }

    /// For when they have been submitted.
    pub fn map(self, submission: Option<wgpu::SubmissionIndex>) -> Pending {
        let outputs = self.0.into_iter().map(|copy| {
            let Some(Copy { length, to, place, .. }) = copy else { return PendingOutput::Ready(Vec::new().into()) };
            if place == Place::Device {
                return PendingOutput::Ready(Data::Device(Rc::new(to)));
            }
            let (sender, mapped) = oneshot::channel();
            to.map_async(wgpu::MapMode::Read, ..length.max(4), move |outcome| _ = sender.send(outcome));
            PendingOutput::Staged { staging: to, length, mapped }
        });
        Pending { submission, outputs: outputs.collect() }
    }
}

impl Staging {
    /// With buffers for the tokens of that many steps.
    pub fn new(gpu: &Gpu, steps: usize) -> Self {
        Self(Rc::new((0..steps).map(|_| staging(gpu, 4 * VECTOR_TOKENS as u64)).collect::<Vec<_>>().into()))
    }

    pub fn copies<'a>(&self, gpu: &Gpu, outputs: impl Iterator<Item = (&'a Buffer, Range<u64>, Place)>) -> Copies {
        let copies = outputs.map(|(buffer, range, place)| {
            let length = range.end - range.start;
            let to = match place {
                Place::Host => self.take(gpu, length),
                Place::Device => gpu.storage(length),
                Place::Nowhere => return None,
            };
            Some(Copy { from: wgpu::Buffer::clone(buffer), start: range.start, length, to, place })
        });
        Copies(copies.collect())
    }

    /// The smallest idle buffer that is large enough. One that outputs have outgrown is dropped.
    fn take(&self, gpu: &Gpu, bytes: u64) -> Buffer {
        let idle = &mut *self.0.borrow_mut();
        let fitting = (0..idle.len()).filter(|&index| idle[index].size() >= bytes);
        if let Some(index) = fitting.min_by_key(|&index| idle[index].size()) {
            return idle.swap_remove(index);
        }
        let largest = (0..idle.len()).max_by_key(|&index| idle[index].size()).map(|index| idle.swap_remove(index));
        staging(gpu, gpu.with_headroom(bytes, largest.as_ref()))
    }
}

impl Readback {
    pub fn new(staging: Staging) -> Self {
        Self { staging, pending: VecDeque::new() }
    }

    /// Submits the encoder, with copies of `outputs` at its end.
    pub fn submit<'a>(
        &mut self,
        gpu: &Gpu,
        mut encoder: wgpu::CommandEncoder,
        outputs: impl Iterator<Item = (&'a Buffer, Range<u64>, Place)>,
    ) {
        let copies = self.staging.copies(gpu, outputs);
        copies.encode(&mut encoder);
        self.push(copies.map(gpu.queue.submit([encoder.finish()])));
    }

    pub fn push(&mut self, pending: Pending) {
        if !pending.outputs.is_empty() {
            self.pending.push_back(pending);
        }
    }

    pub async fn receive(&mut self, gpu: &Gpu) -> Result<Option<Vec<Data>>> {
        let Some(Pending { submission, outputs }) = self.pending.front_mut() else { return Ok(None) };
        let mut outcome = Ok(());
        for output in outputs {
            let PendingOutput::Staged { staging, length, mapped } = output else { continue };
            match read(gpu, submission.clone(), staging, *length, mapped).await {
                Ok(bytes) => {
                    if let PendingOutput::Staged { staging, .. } =
                        std::mem::replace(output, PendingOutput::Ready(bytes.into()))
                    {
                        self.staging.0.borrow_mut().push(staging);
                    }
                }
                Err(failure) => outcome = outcome.and(Err(failure)),
            }
        }
        let outputs = self.pending.pop_front().into_iter().flat_map(|pending| pending.outputs);
        let ready =
            outputs.filter_map(|output| if let PendingOutput::Ready(data) = output { Some(data) } else { None });
        outcome.map(|()| Some(ready.collect()))
    }
}

async fn read(
    gpu: &Gpu,
    submission: Option<wgpu::SubmissionIndex>,
    staging: &Buffer,
    length: u64,
    mapped: &mut oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>,
) -> Result<Vec<u8>> {
    // A browser may tell of a loss only after the mapping has failed.
    gpu.wait(submission, mapped).await?.map_err(|cause| lost(&cause))?;
    let bytes = staging.get_mapped_range(..length.max(4)).map_err(|cause| lost(&cause))?[..length as usize].to_vec();
    staging.unmap();
    Ok(bytes)
}

fn staging(gpu: &Gpu, bytes: u64) -> Buffer {
    gpu.buffer(bytes, wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST)
}
