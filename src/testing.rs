//! Random weights and small graphs for the unit tests.

use half::{bf16, f16};

use crate::encoding::Encoding;
use crate::graph::{DType, Dim, Graph, Op, Value, dims};
use crate::weight::{Span, Weight};

pub fn uniform(rng: &mut fastrand::Rng) -> f32 {
    rng.f32() * 2.0 - 1.0
}

/// Random codes, with scales that keep the weights near 1.
pub fn weight(encoding: Encoding, rows: usize, cols: usize, seed: u64) -> Weight {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let shape = [rows as u64, cols as u64];
    let (scale_offsets, size): (&[usize], f32) = match encoding {
        Encoding::F32 | Encoding::F16 | Encoding::BF16 => {
            return Weight::stored(&shape, encoding, floats(encoding, rows * cols, 1.0, rng)).unwrap();
        }
        Encoding::NBits(layout) => {
            let [codes, _, zero_points] = layout.sections(cols).map(|length| Span::of_bytes(bytes(rows * length, rng)));
            let scale_type = if layout.half_scales { Encoding::F16 } else { Encoding::F32 };
            let scales = floats(scale_type, rows * cols.div_ceil(layout.block), 0.1, rng);
            let sections = [codes, scales].into_iter().chain(layout.zero_points.then_some(zero_points));
            return Weight::nbits(shape, layout, sections.collect()).unwrap();
        }
        Encoding::Raw(size) => {
            return Weight::stored(&shape, encoding, Span::of_bytes(bytes(rows * cols * size, rng))).unwrap();
        }
        Encoding::Q4_0 | Encoding::Q5_0 => (&[0], 0.1),
        Encoding::Q8_0 => (&[0], 0.01),
        Encoding::Q4_K => (&[0, 2], 0.002),
        Encoding::Q6_K => (&[208], 0.0005),
    };
    let mut data = bytes(rows * encoding.row_bytes(cols), rng);
    for block in data.chunks_mut(encoding.row_bytes(encoding.row_multiple())) {
        for &at in scale_offsets {
            block[at..at + 2].copy_from_slice(&f16::from_f32(uniform(rng) * size).to_le_bytes());
        }
    }
    Weight::stored(&shape, encoding, Span::of_bytes(data)).unwrap()
}

fn bytes(count: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    (0..count).map(|_| rng.u8(..)).collect()
}

fn floats(encoding: Encoding, count: usize, size: f32, rng: &mut fastrand::Rng) -> Span {
    let encode = |value: f32| match encoding {
        Encoding::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Encoding::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    Span::of_bytes((0..count).flat_map(|_| encode(uniform(rng) * size)).collect())
}

impl Graph {
    pub fn test_input(&mut self, dtype: DType, shape: Vec<Dim>) -> Value {
        let index = self.nodes().iter().filter(|node| matches!(node.op, Op::Input { .. })).count();
        self.input(index, dtype, shape).unwrap()
    }

    pub fn floats(&mut self, shape: Vec<Dim>) -> Value {
        self.test_input(DType::F32, shape)
    }

    pub fn gain(&mut self, width: usize) -> Value {
        self.constant(weight(Encoding::F16, 1, width, 1), DType::F32, dims![width]).unwrap()
    }

    /// Cosines and sines for this step's positions.
    pub fn angles(&mut self, pairs: usize) -> [Value; 2] {
        let frequencies: Vec<f32> = (0..pairs).map(|pair| 0.8f32.powi(pair as i32)).collect();
        Weight::rotary_tables(&frequencies, 2048).map(|table| {
            let table = self.matrix(table, DType::F32).unwrap();
            self.at_positions(table).unwrap()
        })
    }
}
