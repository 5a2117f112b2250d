//! Writes the weights into their buffers, once for all the plans of a model.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use lanecast_base::{Reporter, Result};
use lanecast_io::weight::{Member, Weight, transfer};
use lanecast_plan::WeightUpload;

use super::{Buffer, Gpu};

/// Writes wait in staging memory until they have run, so the queue is drained this often.
const STAGED_BYTES: usize = 64 << 20;

/// Rows of a weight, and whether they are repacked.
type Key = (Weight, Range<usize>, bool);

/// The buffer of each upload that has been made.
#[derive(Default)]
pub struct GpuWeights(HashMap<Key, Rc<Buffer>>);

fn key(upload: &WeightUpload) -> Key {
    (upload.weight.clone(), upload.rows.clone(), upload.repacked)
}

type UploadRows<'a> = (&'a Weight, Range<usize>);

/// What is read for an upload, and the first byte of each plane that it goes to.
fn members(WeightUpload { weight, rows, repacked, .. }: &WeightUpload) -> Vec<(UploadRows<'_>, Vec<u64>)> {
    if !repacked {
        return vec![((weight, rows.clone()), vec![0])];
    }
    let members = weight.packing(rows.clone()).members.into_iter();
    members.map(|Member { index, rows, starts, .. }| ((&weight.members()[index], rows), starts)).collect()
}

impl GpuWeights {
    /// The buffers that need no upload, by their index among the persistent ones.
    pub(super) fn resident(&self, uploads: &[WeightUpload]) -> HashMap<usize, Rc<Buffer>> {
        uploads.iter().filter_map(|upload| Some((upload.buffer, self.0.get(&key(upload))?.clone()))).collect()
    }

    pub(super) async fn upload(
        &mut self,
        gpu: &Gpu,
        mut uploads: Vec<WeightUpload>,
        buffers: &[Rc<Buffer>],
        reporter: &Reporter,
    ) -> Result<()> {
        uploads.retain(|upload| !self.0.contains_key(&key(upload)));
        if uploads.is_empty() {
            return Ok(());
        }
        let all = uploads
            .iter()
            .flat_map(|upload| members(upload).into_iter().map(move |(read, starts)| (read, (upload, starts))));
        let (wanted, places): (Vec<_>, Vec<_>) = all.unzip();
        let mut staged = 0;
        transfer::stream(&wanted, reporter, async |index, first_row, data| {
            let (weight, rows) = &wanted[index];
            let (upload, starts) = &places[index];
            let write = |plane: usize, row_bytes: usize, data: &[u8]| {
                gpu.write(
                    &buffers[upload.buffer],
                    starts[plane] + (first_row - rows.start) as u64 * row_bytes as u64,
                    data,
                );
            };
            if upload.repacked {
                let planes = weight
                    .encoding
                    .plane_bytes(weight.cols)
                    .into_iter()
                    .zip(weight.encoding.repack(&data, weight.cols));
                planes.enumerate().for_each(|(plane, (row_bytes, data))| write(plane, row_bytes, &data));
            } else {
                write(0, weight.row_bytes(), &data);
            }
            staged += data.len();
            if staged >= STAGED_BYTES {
                staged = 0;
                gpu.drain().await?;
            }
            Ok(())
        })
        .await?;
        gpu.drain().await?;
        self.adopt(&uploads, buffers);
        Ok(())
    }

    pub fn forget(&mut self, weights: &[Weight]) {
        self.0.retain(|(own, ..), _| !weights.contains(own));
    }

    /// Takes the buffers to hold those weights.
    pub(super) fn adopt(&mut self, uploads: &[WeightUpload], buffers: &[Rc<Buffer>]) {
        self.0.extend(uploads.iter().map(|upload| (key(upload), buffers[upload.buffer].clone())));
    }
}
