//! Elements in memory, as a kernel finds them.

use lanecast_ir::DType;
use smallvec::SmallVec;

/// A kernel may read this many bytes past a tensor's last element, and so needs no special case for the ends of rows.
pub const SLACK: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub size: usize,
    /// In elements.
    pub stride: isize,
}

/// A strided view. Its methods give no element that it does not have itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub first: *mut u8,
    /// As the elements are stored.
    pub dtype: DType,
    pub axes: SmallVec<[Axis; 5]>,
}

impl Tensor {
    /// In row-major order.
    pub fn dense(first: *mut u8, dtype: DType, shape: &[usize]) -> Self {
        let mut axes: SmallVec<[_; 5]> = shape.iter().map(|&size| Axis { size, stride: 0 }).collect();
        let mut stride = 1isize;
        for axis in axes.iter_mut().rev() {
            axis.stride = stride;
            stride = stride.wrapping_mul(axis.size as isize);
        }
        Self { first, dtype, axes }
    }

    pub fn size(&self, axis: usize) -> usize {
        self.axes[axis].size
    }

    pub fn stride(&self, axis: usize) -> isize {
        self.axes[axis].stride
    }

    pub fn shape(&self) -> SmallVec<[usize; 5]> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The size of the last axis.
    pub fn width(&self) -> usize {
        self.axes.last().map_or(1, |axis| axis.size)
    }

    /// Whether the last `rank` axes are in row-major order.
    pub fn is_dense_in(&self, rank: usize) -> bool {
        let mut stride = 1;
        self.axes.iter().rev().take(rank).filter(|axis| axis.size != 1).all(|axis| {
            let fits = axis.stride == stride;
            stride = stride.wrapping_mul(axis.size as isize);
            fits
        })
    }

    /// `length` elements that are `step` apart.
    pub fn strided(mut self, axis: usize, start: usize, step: isize, length: usize) -> Option<Self> {
        let Axis { size, stride } = self.axes[axis];
        if length > 0 {
            let last = start.checked_add_signed(step.checked_mul(length as isize - 1)?)?;
            (start.max(last) < size).then_some(())?;
            self.first = self.first.wrapping_offset(start as isize * stride * self.dtype.bytes() as isize);
        }
        self.axes[axis] = Axis { size: length, stride: stride.wrapping_mul(step) };
        Some(self)
    }

    pub fn slice(self, axis: usize, start: usize, length: usize) -> Option<Self> {
        self.strided(axis, start, 1, length)
    }

    pub fn transpose(&self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis]).collect(), ..*self }
    }

    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let missing = shape.len().checked_sub(self.axes.len())?;
        let axis = |(index, &size): (usize, &usize)| match index.checked_sub(missing).map(|own| self.axes[own]) {
            None | Some(Axis { size: 1, .. }) => Some(Axis { size, stride: 0 }),
            own => own.filter(|own| own.size == size),
        };
        Some(Self { axes: shape.iter().enumerate().map(axis).collect::<Option<_>>()?, ..*self })
    }

    /// `None` if that would take a copy.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self::dense(self.first, self.dtype, shape);
        if result.count() != self.count() || self.count() == 0 {
            return Some(result).filter(|result| result.count() == 0);
        }
        let mut own = self.axes.iter().rev().filter(|axis| axis.size > 1);
        // What is left of the run of evenly spaced elements that the next axis is cut from.
        let mut run = Axis { size: 1, stride: 1 };
        for axis in result.axes.iter_mut().rev() {
            while !run.size.is_multiple_of(axis.size) {
                let next = own.next()?;
                if run.size == 1 {
                    run = *next;
                } else {
                    (next.stride == run.stride * run.size as isize).then_some(())?;
                    run.size *= next.size;
                }
            }
            axis.stride = run.stride;
            run = Axis { size: run.size / axis.size, stride: run.stride * axis.size as isize };
        }
        Some(result)
    }

    /// The element at these coordinates on the first axes, and zero on the rest.
    #[inline(always)]
    pub fn at<T, const N: usize>(&self, coordinates: [usize; N]) -> *mut T {
        let mut offset = 0;
        for (axis, coordinate) in self.axes.iter().zip(coordinates) {
            offset += coordinate as isize * axis.stride;
        }
        self.first.cast::<T>().wrapping_offset(offset)
    }

    /// The first element of a row, where rows are counted through all axes but the last.
    #[inline(always)]
    pub fn row<T>(&self, mut index: usize) -> *mut T {
        let mut offset = 0;
        for axis in self.axes.iter().rev().skip(1).filter(|axis| axis.size > 1) {
            offset += (index % axis.size) as isize * axis.stride;
            index /= axis.size;
        }
        self.first.cast::<T>().wrapping_offset(offset)
    }
}
