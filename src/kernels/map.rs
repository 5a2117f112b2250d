//! Formulas at each position, alone or reduced. A copy between layouts is the simplest.

use std::ops::Range;

use super::builder::{Kernel, coordinates};
use super::print::type_name;
use super::{Count, Dispatch, Target, Tensor, wgsl};
use crate::error::Result;
use crate::graph::{DType, Dim, Formula, Reducer, dims};

pub fn map(formula: &Formula, inputs: &[Tensor], y: &Tensor) -> Dispatch {
    const THREADS: u32 = 64;
    let (inputs, y) = arranged(formula, inputs, y);
    let (rank, count) = (y.shape.len(), y.count());
    let kernel = Kernel::new("map", THREADS, wgsl!("map")).parameter("count", &count).write("y", &y);
    let (kernel, locate) = unravel(kernel.formula("formula", formula, &inputs, rank, None), "index", &y.shape, 0..rank);
    let at = coordinates(rank, "");
    let apply = format!("fn apply(index: u32) {{ {locate} set_y({at}formula({at})); }}");
    kernel.code(&apply).launch([Count::groups(count, THREADS), 1.into(), 1.into()])
}

/// The inputs and the result of a map, over as few axes as they allow.
fn arranged(formula: &Formula, inputs: &[Tensor], y: &Tensor) -> (Vec<Tensor>, Tensor) {
    let mut tensors = [vec![y.clone()], broadcast(formula, inputs, &y.shape)].concat();
    if formula.is_elementwise() {
        merge_axes(&mut tensors, 0..y.shape.len());
    }
    (tensors.split_off(1), tensors.swap_remove(0))
}

/// A map that another kernel applies to its result as it stores it.
#[derive(Clone)]
pub struct Epilogue<'a> {
    pub formula: &'a Formula,
    /// The one at `slot` is dense, and stands for that result: only its shape and type count.
    pub inputs: Vec<Tensor>,
    pub slot: usize,
}

impl Kernel {
    /// Provides `set_y`. With an epilogue, `y` must be all or part of a dense buffer.
    pub fn result(self, y: &Tensor, epilogue: Option<&Epilogue>) -> Self {
        let Some(&Epilogue { formula, ref inputs, slot }) = epilogue else { return self.write("y", y) };
        let (inputs, whole) = arranged(formula, inputs, &inputs[slot]);
        let (rank, given, stored) = (whole.shape.len(), type_name(y.element), type_name(formula.dtype()));
        let (kernel, locate) = unravel(
            self.variant("then").formula("epilogue", formula, &inputs, rank, Some(slot)),
            "place",
            &whole.shape,
            0..rank,
        );
        let at = coordinates(rank, "");
        kernel
            .code(&format!(
                "fn finished(place: u32, value: {given}) -> {stored} {{ {locate} return epilogue({at}value); }}"
            ))
            .accessor("y", y, stored, true, &format!("set_y(%value: {given})"), "y_data[at] = finished(at, value);")
    }
}

pub struct Reduction<'a> {
    pub formula: &'a Formula,
    pub reducer: Reducer,
    /// What the result means, which decides the result for no elements.
    pub dtype: DType,
    pub inputs: &'a [Tensor],
    pub over: &'a [Dim],
    /// Dense.
    pub y: &'a Tensor,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Reduction<'_> {
    /// `scratch` allocates a tensor of a shape.
    pub fn dispatches(&self, target: &Target, scratch: impl FnOnce(Vec<Dim>) -> Tensor) -> Result<Vec<Dispatch>> {
        const PARTS: usize = 64;
        let (outputs, count) = (self.y.count(), Dim::product(self.over));
        let column = Tensor::dense(self.y.buffer, self.y.element, &dims![&outputs, 1]);
        // A few long sums would leave most of the GPU idle.
        if outputs.at(target.bounds) >= PARTS as i64 || count.at(target.bounds) <= 1 << 15 {
            return Ok(vec![self.stage(target, &column, self.epilogue)?]);
        }
        let partial = scratch(dims![&outputs, PARTS]);
        let joining = Reduction {
            formula: &Formula::copy(self.dtype),
            reducer: if self.reducer == Reducer::Mean { Reducer::Sum } else { self.reducer },
            dtype: self.dtype,
            inputs: std::slice::from_ref(&partial),
            over: &dims![PARTS],
            y: &Tensor::dense(self.y.buffer, self.y.element, &[outputs]),
            epilogue: None,
        };
        Ok(vec![self.stage(target, &partial, None)?, joining.stage(target, &column, self.epilogue)?])
    }

    /// `results` is `[outputs, parts]`.
    fn stage(&self, target: &Target, results: &Tensor, epilogue: Option<&Epilogue>) -> Result<Dispatch> {
        let (mut space, mut kept) = ([&self.y.shape[..], self.over].concat(), self.y.shape.len());
        let mut inputs = broadcast(self.formula, self.inputs, &space);
        if self.formula.is_elementwise() && !inputs.is_empty() {
            merge_axes(&mut inputs, kept..space.len());
            kept = merge_axes(&mut inputs, 0..kept);
            space = inputs[0].shape.clone();
        }
        let (outputs, count) = (&results.shape[0], Dim::product(self.over));
        // With enough outputs to fill the GPU, sharing one among threads only adds barriers.
        let (lanes, threads) = match (count.at(target.bounds), outputs.at(target.bounds)) {
            (..64, _) | (..1024, 65_536..) => (1, 64),
            (..2048, _) => (32, 64),
            _ => (256, 256),
        };
        let kernel = Kernel::new("reduce", threads, wgsl!("reduce"))
            .constant("LANES", lanes)
            .parameter("outputs", outputs)
            .work(&count * (threads as usize / lanes))
            .parameter("count", count)
            .formula("formula", self.formula, &inputs, space.len(), None)
            .reducer(self.reducer, self.dtype)?
            .result(results, epilogue);
        let (kernel, outer) = unravel(kernel, "output", &space, 0..kept);
        let (kernel, inner) = unravel(kernel, "index", &space, kept..space.len());
        let (at, divide) = (coordinates(space.len(), ""), self.reducer == Reducer::Mean);
        let functions = format!(
            "fn term(output: u32, index: u32) -> T {{ {outer} {inner} return formula({at}); }}\n\
             fn finish(total: T) -> T {{ return total{}; }}",
            if divide { " / f32(p.count)" } else { "" }
        );
        Ok(kernel.code(&functions).launch([
            Count::groups(outputs, threads / lanes as u32),
            (&results.shape[1]).into(),
            1.into(),
        ]))
    }
}

impl Kernel {
    /// Provides `T`, `identity` and `combine`.
    pub fn reducer(self, reducer: Reducer, dtype: DType) -> Result<Self> {
        let kernel = self.element_type(dtype).scalar("identity", reducer.identity(dtype), dtype);
        Ok(kernel.operator("combine", &reducer.combine(dtype)?, dtype))
    }
}

fn broadcast(formula: &Formula, inputs: &[Tensor], shape: &[Dim]) -> Vec<Tensor> {
    let shaped =
        |(index, input): (usize, &Tensor)| if formula.loads(index) { input.clone() } else { input.expand(shape) };
    inputs.iter().enumerate().map(shaped).collect()
}

/// Joins the neighbours among `axes` that all the tensors step through evenly, so that threads
/// divide less. Returns the new end of the range.
fn merge_axes(tensors: &mut [Tensor], axes: Range<usize>) -> usize {
    let mut end = axes.end;
    for inner in (axes.start + 1..axes.end).rev() {
        let [outer_size, size] = [inner - 1, inner].map(|axis| tensors[0].shape[axis].clone());
        let even = |tensor: &Tensor| &tensor.strides[inner] * &size == tensor.strides[inner - 1];
        if outer_size.is(1) || size.is(1) || tensors.iter().all(even) {
            for tensor in &mut *tensors {
                tensor.strides.remove(if size.is(1) { inner } else { inner - 1 });
                tensor.shape.splice(inner - 1..=inner, [&outer_size * &size]);
            }
            end -= 1;
        }
    }
    end
}

/// The statements that turn `index` into a coordinate `i{axis}` for each of `axes`.
fn unravel(mut kernel: Kernel, index: &str, shape: &[Dim], axes: Range<usize>) -> (Kernel, String) {
    let first = axes.start;
    let mut code = if axes.is_empty() { String::new() } else { format!("var i{first} = {index};") };
    for axis in axes.skip(1).rev() {
        code += &format!(" let i{axis} = i{first} % p.{index}_size{axis}; i{first} /= p.{index}_size{axis};");
        kernel = kernel.parameter(&format!("{index}_size{axis}"), &shape[axis]);
    }
    (kernel, code)
}
