//! Values that are a weight, perhaps transposed or cast, and so can be had while it streams.

use lanecast_io::encoding::Conversion;
use lanecast_io::weight::Weight;

use super::{DType, Graph, Op, Value, View};

/// No export has a longer chain, and a hostile one would overflow the stack.
const MAX_CHAIN: usize = 16;

impl Graph {
    /// What its constants take in their files.
    pub fn weight_bytes(&self) -> u64 {
        let weights = (0..self.nodes().len()).filter_map(|node| self.weight(Value { node, port: 0 }));
        weights.flat_map(Weight::spans).map(|span| span.length()).sum()
    }

    /// About what they take in memory.
    pub fn loaded_bytes(&self) -> u64 {
        let weights = (0..self.nodes().len()).filter_map(|node| self.weight(Value { node, port: 0 }));
        weights.map(|weight| weight.rows as u64 * weight.row_bytes() as u64).sum()
    }

    /// The weight whose elements, in row-major order, are those of `value`.
    pub fn stored(&self, value: Value) -> Option<Weight> {
        self.stored_within(value, MAX_CHAIN)
    }

    fn stored_within(&self, value: Value, depth: usize) -> Option<Weight> {
        let source = || self.stored_within(self.inputs(value)[0], depth.checked_sub(1)?);
        match self.op(value) {
            Op::Constant { weight, .. } => Some(weight.clone()),
            Op::View(View::Transpose(order)) if order.len() == 2 => source()?.transpose(),
            _ => {
                let [from, to] = [self.uncast(value)?, value].map(|x| self.dtype(x));
                let weight = source().filter(|_| from.is_float())?;
                match to {
                    _ if to == from || to == DType::F32 => Some(weight),
                    DType::F16 if weight.encoding.is_float() => Some(weight.convert(Conversion::F16)),
                    DType::BF16 if weight.encoding.is_float() => Some(weight.convert(Conversion::BF16)),
                    _ => None,
                }
            }
        }
    }
}
