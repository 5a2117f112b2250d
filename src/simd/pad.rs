//! Lays out a convolution's input so that each tap reads one contiguous run of it, with no test for the edges.

use crate::vector::{Vector, fill};
use crate::{Rows, Size, Tensor};

/// One spatial axis, as a few *phases*: runs of input positions that are a stride apart. Taps that are a whole number
/// of strides apart share one, each from a start of its own.
pub struct PaddedAxis {
    /// The input position of each phase's first element.
    pub phases: Vec<i64>,
    pub stride: usize,
    pub length: usize,
}

pub struct Pad {
    /// Words, as `[channels, d, h, w]` with contiguous rows.
    pub x: Tensor,
    pub axes: [PaddedAxis; 3],
    /// `[channels, phases.., lengths..]`
    pub out: *mut u32,
}

impl Pad {
    /// Each is one channel in one phase.
    fn volumes(&self) -> Rows {
        let phases = self.axes.iter().map(|axis| axis.phases.len()).product::<usize>();
        Rows { count: self.x.size(0) * phases, width: self.axes.iter().map(|axis| axis.length).product() }
    }

    pub(crate) fn size(&self) -> Size {
        self.volumes().size(16)
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        let [planes, lines, cols] = &self.axes;
        let volumes = self.volumes();
        for volume in volumes.of_task(task) {
            let mut channel = volume;
            let mut starts = [0; 3];
            for (start, axis) in starts.iter_mut().zip(&self.axes).rev() {
                *start = axis.phases[channel % axis.phases.len()];
                channel /= axis.phases.len();
            }
            let source = |axis: usize, index: usize| {
                let position = starts[axis] + index as i64 * self.axes[axis].stride as i64;
                usize::try_from(position).ok().filter(|&position| position < self.x.size(1 + axis))
            };
            // How many of a row's elements come before that position of the input.
            let before = |position: usize| {
                let distance = (position as i64 - starts[2]).max(0).cast_unsigned();
                distance.div_ceil(cols.stride as u64).min(cols.length as u64) as usize
            };
            let inside = before(0)..before(self.x.size(3));
            let first = source(2, inside.start);
            let mut out = self.out.add(volume * volumes.width);
            fill!(V, out, volumes.width, |at| V::zero());
            for plane in 0..planes.length {
                for line in 0..lines.length {
                    if let (Some(plane), Some(line), Some(col)) = (source(0, plane), source(1, line), first) {
                        let from = self.x.at::<u32, 4>([channel, plane, line, col]);
                        let to = out.add(inside.start);
                        match cols.stride {
                            1 => fill!(V, to, inside.len(), |at| V::load(from.add(at))),
                            stride => (0..inside.len()).for_each(|at| to.add(at).write(from.add(at * stride).read())),
                        }
                    }
                    out = out.add(cols.length);
                }
            }
        }
    }
}
