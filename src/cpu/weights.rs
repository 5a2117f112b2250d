//! Streams weights into the forms that their kernels read.

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::{Reporter, Result, ensure};
use lanecast_io::encoding::Encoding;
use lanecast_io::weight::{Weight, transfer};
use lanecast_simd::{Layout, Panels, Right, Strips};

use crate::memory::Buffer;

/// A browser gives a module 4 GiB, some of which go to the tokenizer, the caches and the values between ops.
const WASM_WEIGHT_BYTES: u64 = 7 << 29;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// As in the file.
    Rows,
    /// For `Op::MatMul`: this many stacked matrices, of all rows or else of the even or the odd ones.
    Matrices { count: usize, parity: Option<usize> },
    /// Bytes, as the right factor of `Op::BatchMatMul`. The sum of each column follows them.
    Bytes { layout: Layout, is_signed: bool },
}

pub type Loaded = HashMap<(Weight, Form), Rc<Stored>>;

#[derive(Clone, Copy)]
pub enum Packing {
    Encoded(Encoding),
    Panels(Panels),
    Strips(Strips),
}

pub struct Stored {
    pub buffer: Buffer,
    pub packing: Packing,
    /// Of one matrix: its rows, and the bytes that they take.
    pub rows: usize,
    pub bytes: usize,
    pub bears_int8: bool,
}

/// The packing, the rows and the bytes of one matrix, and the bytes of all.
fn measure(weight: &Weight, form: Form, lanes: usize) -> (Packing, usize, u64, u64) {
    let Weight { rows, cols, encoding, .. } = *weight;
    let panels = |layout: Layout, depth: usize| Panels { layout, depth: depth.div_ceil(layout.steps()), lanes };
    let (packing, rows, count) = match form {
        Form::Rows => (Packing::Encoded(encoding), rows, 1),
        Form::Bytes { layout, .. } => {
            let panels = panels(layout, rows);
            return (Packing::Panels(panels), cols, panels.bytes(cols), panels.bytes(cols) + 4 * cols as u64);
        }
        Form::Matrices { count, parity } => {
            let rows = rows / count / if parity.is_some() { 2 } else { 1 };
            let packing = match encoding {
                Encoding::F32 => Packing::Panels(panels(Layout::Floats, cols)),
                Encoding::F16 => Packing::Panels(panels(Layout::Halves, cols)),
                Encoding::BF16 => Packing::Panels(panels(Layout::BrainFloats, cols)),
                _ => Strips::of(encoding, cols, lanes).map_or(Packing::Encoded(encoding), Packing::Strips),
            };
            (packing, rows, count)
        }
    };
    let bytes = match packing {
        Packing::Encoded(_) => rows as u64 * weight.row_bytes() as u64,
        Packing::Panels(panels) => panels.bytes(rows),
        Packing::Strips(strips) => rows.div_ceil(2 * lanes) as u64 * 2 * strips.bytes() as u64,
    };
    (packing, rows, bytes, bytes.saturating_mul(count as u64))
}

/// Adds to `loaded` what it lacks of `wanted`. Each weight is read once, however many forms it has.
pub async fn load(wanted: &[(Weight, Form)], lanes: usize, loaded: &mut Loaded, reporter: &Reporter) -> Result<()> {
    let mut missing: HashMap<&Weight, Vec<Form>> = HashMap::new();
    let mut total = 0u64;
    for key @ (weight, form) in wanted.iter().filter(|key| !loaded.contains_key(key)) {
        let forms = missing.entry(&key.0).or_default();
        if !forms.contains(form) {
            forms.push(*form);
            total = total.saturating_add(measure(weight, *form, lanes).3);
        }
    }
    ensure!(
        !cfg!(target_arch = "wasm32") || total <= WASM_WEIGHT_BYTES,
        OutOfMemory,
        "the model's weights take {total} bytes, and the cpu backend holds {WASM_WEIGHT_BYTES} in wasm memory; \
         try a smaller or a quantized one"
    );
    let mut ranges = Vec::new();
    let mut all = Vec::new();
    for (weight, forms) in missing {
        let stored = forms.into_iter().map(|form| {
            let (packing, rows, bytes, total) = measure(weight, form, lanes);
            Ok((
                form,
                Stored {
                    buffer: Buffer::new(total)?,
                    packing,
                    rows,
                    bytes: bytes as usize,
                    bears_int8: weight.encoding.bears_int8(),
                },
            ))
        });
        all.push(stored.collect::<Result<Vec<_>>>()?);
        ranges.push((weight, 0..weight.rows));
    }
    transfer::stream(&ranges, reporter, async |index, first, piece| {
        for (form, stored) in &mut all[index] {
            stored.write(ranges[index].0, *form, first, &piece);
        }
        Ok(())
    })
    .await?;
    for ((weight, _), forms) in ranges.into_iter().zip(all) {
        loaded.extend(forms.into_iter().map(|(form, stored)| ((weight.clone(), form), stored.into())));
    }
    Ok(())
}

impl Stored {
    /// Some of the weight's rows, from `first` on.
    fn write(&mut self, weight: &Weight, form: Form, first: usize, piece: &[u8]) {
        let all = self.buffer.bytes_mut();
        let size = weight.row_bytes();
        let rows = (first..).zip(piece.chunks_exact(size));
        match (form, self.packing) {
            (Form::Bytes { is_signed, .. }, Packing::Panels(panels)) => {
                let (all, totals) = all.split_at_mut(self.bytes);
                rows.for_each(|(step, row)| {
                    panels.write_step(step, row, is_signed, all, bytemuck::cast_slice_mut(totals))
                });
            }
            (Form::Matrices { parity, .. }, packing) => {
                for (index, row) in rows.filter(|(index, _)| parity.is_none_or(|parity| index % 2 == parity)) {
                    let index = if parity.is_some() { index / 2 } else { index };
                    let matrix = &mut all[index / self.rows * self.bytes..];
                    let index = index % self.rows;
                    match packing {
                        Packing::Encoded(_) => matrix[index * size..][..size].copy_from_slice(row),
                        Packing::Panels(panels) => panels.write_column(index, row, matrix),
                        Packing::Strips(strips) => strips.write_row(index, weight.encoding, row, matrix),
                    }
                }
            }
            _ => all[first * size..][..piece.len()].copy_from_slice(piece),
        }
    }

    /// One of its matrices, as a kernel reads it.
    pub fn matrix(&self, index: usize) -> Right {
        let first = self.buffer.first().wrapping_add(index * self.bytes).cast_const();
        match self.packing {
            Packing::Encoded(encoding) => Right::Encoded(first, encoding),
            Packing::Panels(panels) => Right::Panels(first, panels.layout),
            Packing::Strips(strips) => Right::Strips(first, strips),
        }
    }

    /// Of the first matrix.
    pub fn read_row(&self, index: usize, out: &mut [f32]) {
        let all = self.buffer.bytes();
        match self.packing {
            Packing::Encoded(encoding) => {
                let size = encoding.row_bytes(out.len());
                encoding.decode_row(&all[index * size..][..size], out);
            }
            Packing::Panels(panels) => panels.read_column(index, all, out),
            Packing::Strips(strips) => strips.read_row(index, all, out),
        }
    }
}
