//! MXFP4 in safetensors, as OpenAI publishes gpt-oss: the codes and the scales of a matrix are two tensors of bytes.
//!
//! They are joined into GGML's blocks as they stream, so the same kernels serve both file formats.

use std::any::Any;
use std::ops::Range;

use futures::future::{FutureExt, LocalBoxFuture};
use lanecast_base::{Result, ensure};

use super::TensorInfo;
use crate::encoding::{Encoding, UNIT};
use crate::weight::{Computation, Weight};

/// A block's codes have four bits each.
const CODE_BYTES: usize = UNIT / 2;

#[derive(PartialEq)]
struct Joined {
    codes: Weight,
    scales: Weight,
}

/// `codes` is `[.., rows, blocks, 16]` and `scales` is `[.., rows, blocks]`. The result is `[.., rows, blocks * 32]`.
pub fn join(codes: &TensorInfo, scales: &TensorInfo) -> Result<TensorInfo> {
    let fits = codes.shape.split_last() == Some((&(CODE_BYTES as u64), &scales.shape)) && !scales.shape.is_empty();
    ensure!(fits, InvalidModel, "its blocks have the shape {:?}, and its scales {:?}", codes.shape, scales.shape);
    let mut shape = scales.shape.clone();
    let scales = scales.weight.clone()?;
    shape.pop();
    shape.push((scales.cols * UNIT) as u64);
    let (rows, cols) = Weight::measure(&shape, Encoding::MXFP4)?;
    let codes = codes.weight.clone()?.with_rows_of(cols / 2)?;
    let weight = Ok(Weight::computed(rows, cols, Encoding::MXFP4, Joined { codes, scales }));
    Ok(TensorInfo { shape, weight, integers: None })
}

impl Computation for Joined {
    fn sources(&self) -> Vec<&Weight> {
        vec![&self.codes, &self.scales]
    }

    fn read(&self, rows: Range<usize>) -> LocalBoxFuture<'_, Result<Vec<u8>>> {
        async move {
            let codes = self.codes.read(rows.clone()).await?;
            let scales = self.scales.read(rows).await?;
            let mut blocks = Vec::with_capacity(codes.len() + scales.len());
            for (codes, scale) in codes.as_chunks().0.iter().zip(scales) {
                blocks.push(scale);
                blocks.extend(in_ggml_order(codes));
            }
            Ok(blocks)
        }
        .boxed_local()
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// Here a byte holds two neighbours. In GGML it holds a code of each half of the block.
fn in_ggml_order(codes: &[u8; CODE_BYTES]) -> [u8; CODE_BYTES] {
    let code = |index: usize| (codes[index / 2] >> (index % 2 * 4)) & 0xf;
    std::array::from_fn(|index| code(index) | code(index + CODE_BYTES) << 4)
}
