//! Puts a weight of floats or of bytes into panels.

use half::{bf16, f16};

/// What the elements of a panel are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    Floats,
    Halves,
    BrainFloats,
    /// Words of two steps of the depth.
    Pairs,
    /// Words of four. Signed bytes are stored with 128 added.
    Bytes,
}

impl Layout {
    fn bytes(self) -> usize {
        if matches!(self, Self::Halves | Self::BrainFloats) { 2 } else { 4 }
    }

    /// The steps of the depth in one element.
    pub fn steps(self) -> usize {
        match self {
            Self::Pairs => 2,
            Self::Bytes => 4,
            _ => 1,
        }
    }

    /// `depth` counts elements.
    pub fn panel_bytes(self, depth: usize, lanes: usize) -> usize {
        depth * 2 * lanes * self.bytes()
    }
}

#[derive(Clone, Copy)]
pub struct Panels {
    pub layout: Layout,
    /// In elements.
    pub depth: usize,
    pub lanes: usize,
}

impl Panels {
    pub fn bytes(self, cols: usize) -> u64 {
        cols.div_ceil(2 * self.lanes) as u64 * self.layout.panel_bytes(1, self.lanes) as u64 * self.depth as u64
    }

    /// Of a column's first element, in elements.
    fn start(self, col: usize) -> usize {
        let width = 2 * self.lanes;
        col / width * width * self.depth + col % width
    }

    /// A row of a weight of floats, as its file has it, is a column.
    pub fn write_column(self, col: usize, row: &[u8], panels: &mut [u8]) {
        fn write<const BYTES: usize>(own: Panels, col: usize, row: &[u8], panels: &mut [u8]) {
            let places = panels.as_chunks_mut::<BYTES>().0[own.start(col)..].iter_mut().step_by(2 * own.lanes);
            places.zip(row.as_chunks().0).for_each(|(place, element)| *place = *element);
        }
        if self.layout == Layout::Floats {
            write::<4>(self, col, row, panels)
        } else {
            write::<2>(self, col, row, panels)
        }
    }

    pub fn read_column(self, col: usize, panels: &[u8], out: &mut [f32]) {
        for (index, out) in (self.start(col)..).step_by(2 * self.lanes).zip(out) {
            *out = match self.layout {
                Layout::Halves => f16::from_le_bytes(panels.as_chunks().0[index]).to_f32(),
                Layout::BrainFloats => bf16::from_le_bytes(panels.as_chunks().0[index]).to_f32(),
                _ => f32::from_le_bytes(panels.as_chunks().0[index]),
            };
        }
    }

    /// One step of the depth of a weight of bytes. It is also added to the `totals` of the columns.
    pub fn write_step(self, step: usize, row: &[u8], is_signed: bool, panels: &mut [u8], totals: &mut [i32]) {
        let steps = self.layout.steps();
        let words = panels.as_chunks_mut::<4>().0;
        let width = 2 * self.lanes;
        for (panel, (row, totals)) in row.chunks(width).zip(totals.chunks_mut(width)).enumerate() {
            let words = &mut words[(panel * self.depth + step / steps) * width..];
            for ((word, &byte), total) in words.iter_mut().zip(row).zip(totals) {
                let number = if is_signed { byte.cast_signed().into() } else { i16::from(byte) };
                *total = total.wrapping_add(number.into());
                match self.layout {
                    Layout::Bytes => word[step % 4] = if is_signed { byte ^ 128 } else { byte },
                    _ => word.as_chunks_mut().0[step % 2] = number.to_le_bytes(),
                }
            }
        }
    }
}
