//! Products of two ordinary tensors, and convolutions, which share their tiling.

use super::builder::Kernel;
use super::{Count, Dispatch, Epilogue, Target, Tensor, wgsl};
use crate::graph::{Conv, Dim};

/// `a` is `[outer, inner, rows, depth]`, `b` is `[outer, inner, depth, cols]`.
pub fn batch_product(target: &Target, [a, b, y]: [&Tensor; 3], epilogue: Option<&Epilogue>) -> Dispatch {
    let kernel = Kernel::new("batch_matmul", 256, wgsl!("batch_matmul"))
        .element_type(y.element)
        .parameter("rows", &y.shape[2])
        .parameter("cols", &y.shape[3])
        .parameter("inner", &y.shape[1])
        .read("a", a)
        .read("b", b)
        .result(y, epilogue);
    let grid = [&y.shape[3], &y.shape[2], &(&y.shape[0] * &y.shape[1])];
    tiled(kernel, target, [a.strides[3].is(1), b.strides[2].is(1)], &a.shape[3], grid)
}

pub struct Convolution<'a> {
    pub form: &'a Conv,
    /// `[batch, channels, d, h, w]`
    pub x: &'a Tensor,
    /// `[outputs, channels of a group * taps]`, and the sizes that make up the taps.
    pub weight: &'a Tensor,
    pub taps: &'a [Dim],
    pub bias: Option<&'a Tensor>,
    /// `[batch, outputs, positions]`
    pub y: &'a Tensor,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Convolution<'_> {
    pub fn dispatch(&self, target: &Target) -> Dispatch {
        const THREADS: u32 = 64;
        let Self { form, x, weight, y, .. } = self;
        let [inputs, outputs] = [x, y].map(|all| all.shape[1].checked_div(&form.groups.into()).unwrap_or_default());
        let common = |kernel: Kernel| self.window(kernel).parameter("inputs", &inputs).parameter("rows", &outputs);
        if outputs.at(target.bounds) < 8 && weight.shape[1].at(target.bounds) <= 4096 {
            let kernel = common(Kernel::new("conv_direct", THREADS, wgsl!("conv_direct")));
            return kernel.work(&weight.shape[1] * THREADS as usize).launch([
                Count::groups(&y.shape[1] * &y.shape[2], THREADS),
                (&y.shape[0]).into(),
                1.into(),
            ]);
        }
        let grid = [&y.shape[2], &outputs, &(&y.shape[0] * form.groups)];
        tiled(common(Kernel::new("conv", 256, wgsl!("conv"))), target, [true, false], &weight.shape[1], grid)
    }

    fn window(&self, kernel: Kernel) -> Kernel {
        let Self { form, x, weight, taps, y, .. } = self;
        let flat_axes = (0..2).take_while(|&axis| form.output[axis].is(1) && taps[axis].is(1)).count();
        let mut kernel = kernel
            .code(wgsl!("lib/window"))
            .element_type(y.element)
            .constant("AXES", 3 - flat_axes)
            .constant("TRANSPOSED", form.transposed)
            .parameter("groups", form.groups)
            .parameter("taps", Dim::product(*taps))
            .parameter("cols", &y.shape[2])
            .read("x", x)
            .read("weight", weight)
            .result(y, self.epilogue);
        let vectors: [(&str, &[Dim]); 6] = [
            ("input_sizes", &x.shape[2..]),
            ("output_sizes", &form.output),
            ("kernel_sizes", taps),
            ("strides", &form.strides.map(Dim::from)),
            ("dilations", &form.dilations.map(Dim::from)),
            ("padding", &form.padding),
        ];
        for (name, values) in vectors {
            kernel = (0..3).fold(kernel, |kernel, axis| kernel.parameter(&format!("{name}{axis}"), &values[axis]));
            kernel = kernel.code(&format!("fn {name}() -> vec3u {{ return vec3u(p.{name}0, p.{name}1, p.{name}2); }}"));
        }
        match self.bias {
            Some(bias) => kernel.read("bias", bias),
            None => kernel.code("fn bias(channel: u32) -> T { return T(); }"),
        }
    }
}

/// `along_depth` tells of each matrix whether its elements lie side by side in that direction.
fn tiled(kernel: Kernel, target: &Target, along_depth: [bool; 2], depth: &Dim, grid: [&Dim; 3]) -> Dispatch {
    let ([cols, rows, batches], side) = (grid, target.tile_side(grid, depth));
    kernel
        .code(wgsl!("lib/tiles"))
        .fixed_indices()
        .constant("SIDE", side as usize)
        .constant("LEFT_ALONG_DEPTH", along_depth[0])
        .constant("RIGHT_ALONG_DEPTH", along_depth[1])
        .parameter("depth", depth)
        .work(depth * (side * side) as usize)
        .launch([Count::groups(cols, side), Count::groups(rows, side), batches.into()])
}
