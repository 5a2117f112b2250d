//! Rows in the layout of the CPU's matmul, and their products with a query.

use bytemuck::{Pod, Zeroable};
use lanecast_base::{Result, error};
use lanecast_ir::DType;
use lanecast_simd::{
    ALIGNMENT, Bias, Epilogue, Grid, Isa, Job, Layout, MatMul, Panels, Product, Right, Round, SLACK, Strips, Tensor,
};

use crate::Settings;

/// Of one `Packed`. It is a multiple of what any kernel takes at once.
pub const ROWS: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

/// Memory that a kernel may use: it is aligned, and has slack after it.
#[derive(Clone, Default)]
struct Buffer(Vec<Line>);

impl Buffer {
    fn zeroed(bytes: usize) -> Result<Self> {
        let count = (bytes + SLACK).div_ceil(ALIGNMENT);
        let mut lines = Vec::new();
        lines.try_reserve_exact(count).map_err(|_| error!(OutOfMemory, "there is no more memory for the index"))?;
        lines.resize(count, Line::zeroed());
        Ok(Self(lines))
    }

    fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    fn first<T>(&mut self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }
}

#[derive(Clone, Copy)]
enum Packing {
    Panels(Panels),
    Strips(Strips),
}

impl Packing {
    fn of(settings: Settings, isa: Isa) -> Self {
        let panels = Panels { layout: Layout::Floats, depth: settings.cols(), lanes: isa.lanes };
        Strips::of(settings.encoding(), settings.cols(), isa.lanes).map_or(Self::Panels(panels), Self::Strips)
    }
}

#[cfg(not(target_arch = "wasm32"))]
pub fn best_isa() -> Isa {
    Isa::all()[0]
}

/// The products of quantized rows gain nothing from relaxed SIMD, and those of floats wait for memory.
#[cfg(target_arch = "wasm32")]
pub fn best_isa() -> Isa {
    Isa::simd()
}

/// Room for `ROWS` rows.
#[derive(Clone)]
pub struct Packed {
    settings: Settings,
    packing: Packing,
    buffer: Buffer,
}

impl Packed {
    pub fn new(settings: Settings, isa: Isa) -> Result<Self> {
        Ok(Self { settings, packing: Packing::of(settings, isa), buffer: Buffer::zeroed(ROWS * settings.row_bytes())? })
    }

    pub fn write(&mut self, row: usize, codes: &[u8]) {
        let all = self.buffer.as_mut_slice();
        match self.packing {
            Packing::Panels(panels) => panels.write_column(row, codes, all),
            Packing::Strips(strips) => strips.write_row(row, self.settings.encoding(), codes, all),
        }
    }

    /// What `write` was given.
    pub fn read(&self, row: usize) -> Vec<u8> {
        let all = self.buffer.as_slice();
        match self.packing {
            Packing::Panels(panels) => {
                let mut floats = vec![0.0; panels.depth];
                panels.read_column(row, all, &mut floats);
                bytemuck::cast_slice(&floats).to_vec()
            }
            Packing::Strips(strips) => strips.read_plain_blocks(row, all),
        }
    }
}

/// A query as the matmul takes it, and the memory to multiply it in.
pub struct Multiplier {
    isa: Isa,
    left: Buffer,
    out: Buffer,
    scratch: Buffer,
}

impl Multiplier {
    /// `query` has a number for each column.
    pub fn new(settings: Settings, isa: Isa, query: &[f32]) -> Result<Self> {
        let mut left = Buffer::zeroed(size_of_val(query))?;
        left.as_mut_slice()[..query.len()].copy_from_slice(query);
        let mut own = Self { isa, left, out: Buffer::zeroed(4 * ROWS)?, scratch: Buffer::default() };
        if let Packing::Strips(strips) = Packing::of(settings, isa) {
            let [rows, words] = Round::shape(Product::Pairs, 1, query.len());
            let mut rounded = Buffer::zeroed(4 * rows * words)?;
            let x = Tensor::dense(own.left.first(), DType::F32, &[1, query.len()]);
            // SAFETY: both buffers are alive, and were made for these shapes.
            unsafe { own.run(Round { x, product: Product::Pairs, strips, out: rounded.first() }.into()) }?;
            own.left = rounded;
        }
        Ok(own)
    }

    /// With each of the first `rows`. They must be of the settings and the instruction set that `new` was given.
    pub fn multiply(&mut self, packed: &Packed, rows: usize) -> Result<&[f32]> {
        assert!((1..=ROWS).contains(&rows));
        let first = packed.buffer.as_slice().as_ptr();
        let (product, right) = match packed.packing {
            Packing::Panels(panels) => (Product::Floats, Right::Panels(first, panels.layout)),
            Packing::Strips(strips) => (Product::Pairs, Right::Strips(first, strips)),
        };
        let job = MatMul {
            product,
            rows: 1,
            depth: packed.settings.cols(),
            left: (self.left.first(), [0, 1]),
            right,
            batch: Vec::new(),
            bias: Bias::None,
            out: (self.out.first(), ROWS),
            grid: Grid::row(rows),
            epilogue: Epilogue::None,
            is_few: true,
            block: [0; 2],
        };
        // SAFETY: the buffers are alive, and were made for this depth and for `ROWS` rows.
        unsafe { self.run(job.divide(self.isa.lanes, 1).into()) }?;
        Ok(&self.out.as_slice()[..rows])
    }

    /// # Safety
    /// As for the job's kernel.
    unsafe fn run(&mut self, job: Job) -> Result<()> {
        let size = job.size();
        if self.scratch.as_slice::<u8>().len() < size.scratch {
            self.scratch = Buffer::zeroed(size.scratch)?;
        }
        (0..size.tasks).for_each(|task| unsafe { (self.isa.runner)(&job, task, self.scratch.first()) });
        Ok(())
    }
}
