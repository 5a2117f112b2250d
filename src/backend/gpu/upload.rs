//! Writes the weights into their buffers.

use futures::channel::oneshot;

use super::Gpu;
use crate::backend::transfer;
use crate::error::Result;
use crate::plan::Upload;
use crate::report::Reporter;

/// Writes wait in staging memory until they have run, so the queue is drained this often.
const STAGED_BYTES: usize = 64 << 20;

pub async fn upload(gpu: &Gpu, uploads: &[Upload], buffers: &[wgpu::Buffer], reporter: &Reporter) -> Result<()> {
    let wanted: Vec<_> = uploads.iter().map(|upload| (&upload.weight, upload.rows.clone())).collect();
    let mut staged = 0;
    transfer::stream(&wanted, reporter, async |index, first_row, data| {
        let Upload { weight, rows, buffer, repacked, side } = &uploads[index];
        let write = |buffer: usize, row_bytes: usize, data: &[u8]| {
            gpu.queue.write_buffer(&buffers[buffer], (first_row - rows.start) as u64 * row_bytes as u64, data);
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
    drain(gpu).await
}

async fn drain(gpu: &Gpu) -> Result<()> {
    let (sender, mut done) = oneshot::channel();
    let submission = gpu.queue.submit([]);
    gpu.queue.on_submitted_work_done(move || _ = sender.send(()));
    gpu.wait(submission, &mut done).await
}
