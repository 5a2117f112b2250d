//! Writes the weights into their buffers, once for all the plans of a model.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use futures::channel::oneshot;

use super::{Buffer, Gpu};
use crate::backend::transfer;
use crate::error::Result;
use crate::plan::Upload;
use crate::report::Reporter;
use crate::weight::Weight;

/// Writes wait in staging memory until they have run, so the queue is drained this often.
const STAGED_BYTES: usize = 64 << 20;

/// Rows of a weight, and whether they are repacked.
type Key = (Weight, Range<usize>, bool);

/// The buffers of each upload that has been made.
#[derive(Default)]
pub struct Weights(HashMap<Key, Vec<Rc<Buffer>>>);

fn key(upload: &Upload) -> Key {
    (upload.weight.clone(), upload.rows.clone(), upload.repacked)
}

fn destinations(upload: &Upload) -> impl Iterator<Item = usize> {
    [upload.buffer].into_iter().chain(upload.side)
}

impl Weights {
    /// The buffers that need no upload, by their index among the kept ones.
    pub(super) fn resident(&self, uploads: &[Upload]) -> HashMap<usize, Rc<Buffer>> {
        let known =
            uploads.iter().filter_map(|upload| Some(destinations(upload).zip(self.0.get(&key(upload))?.clone())));
        known.flatten().collect()
    }

    pub(super) async fn upload(
        &mut self,
        gpu: &Gpu,
        mut uploads: Vec<Upload>,
        buffers: &[Rc<Buffer>],
        reporter: &Reporter,
    ) -> Result<()> {
        uploads.retain(|upload| !self.0.contains_key(&key(upload)));
        if uploads.is_empty() {
            return Ok(());
        }
        let wanted: Vec<_> = uploads.iter().map(|upload| (&upload.weight, upload.rows.clone())).collect();
        let mut staged = 0;
        transfer::stream(&wanted, reporter, async |index, first_row, data| {
            let Upload { weight, rows, buffer, repacked, side } = &uploads[index];
            let write = |buffer: usize, row_bytes: usize, data: &[u8]| {
                gpu.write(&buffers[buffer], (first_row - rows.start) as u64 * row_bytes as u64, data);
            };
            if *repacked {
                let planes = weight.encoding.repack(&data, weight.cols);
                let [code_bytes, side_bytes] = weight.encoding.plane_bytes(weight.cols);
                write(*buffer, code_bytes, &planes.codes);
                side.inspect(|&side| write(side, side_bytes, &planes.side));
            } else {
                write(*buffer, weight.row_bytes(), &data);
            }
            staged += data.len();
            if staged >= STAGED_BYTES {
                staged = 0;
                drain(gpu).await?;
            }
            Ok(())
        })
        .await?;
        drain(gpu).await?;
        let filled = |upload| destinations(upload).map(|buffer| buffers[buffer].clone()).collect();
        self.0.extend(uploads.iter().map(|upload| (key(upload), filled(upload))));
        Ok(())
    }
}

async fn drain(gpu: &Gpu) -> Result<()> {
    let (sender, mut done) = oneshot::channel();
    let submission = gpu.queue.submit([]);
    gpu.queue.on_submitted_work_done(move || _ = sender.send(()));
    gpu.wait(submission, &mut done).await
}
