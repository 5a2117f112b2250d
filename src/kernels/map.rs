//! Formulas at each position, alone or reduced. A copy between layouts is the simplest.

use std::ops::Range;

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Formula, Reducer, dims};

use super::builder::{Kernel, coordinates};
use super::print::type_name;
use super::{Count, Dispatch, Target, TensorView, wgsl};

pub fn map(formula: &Formula, inputs: &[TensorView], y: &TensorView) -> Dispatch {
    const THREADS: u32 = 64;
    let (inputs, y) = arranged(formula, inputs, y);
    let rank = y.shape.len();
    let count = y.count();
    let kernel = Kernel::new("map", THREADS, wgsl!("map")).parameter("count", &count);
    let (kernel, locate) = unravel(kernel, "index", &y.shape, 0..rank);
    let at = coordinates(rank, "");
    let (kernel, elements, store) = match suits_quads(formula, &inputs, &y) {
        true => (kernel.formula_of_quads(formula, &inputs, &y).store_quads("y", &y), 4, "set_y4"),
        false => (kernel.write("y", &y).formula("formula", formula, &inputs, rank, None), 1, "set_y"),
    };
    let apply = format!("fn apply(index: u32) {{ {locate} {store}({at}formula({at})); }}");
    let grid = [Count::groups(count, THREADS * elements), 1.into(), 1.into()];
    kernel.constant("ELEMENTS", elements as usize).code(&apply).launch(grid)
}

/// Four elements a thread share the index arithmetic, and move as one vector. A long formula would gain
/// little, and take four times as long to compile.
fn suits_quads(formula: &Formula, inputs: &[TensorView], y: &TensorView) -> bool {
    let steps = formula.steps();
    let is_short = steps.len() <= 16 && steps.iter().all(|step| step.dtype.bytes() == 4);
    let suits = |input: &TensorView| {
        input.element.bytes() <= 4 && input.strides.last().is_some_and(|stride| stride.is(0) || stride.is(1))
    };
    formula.is_elementwise() && is_short && is_in_quads(y) && inputs.iter().all(suits)
}

/// Whether its rows are whole, aligned vectors of four words, whatever their width is.
fn is_in_quads(tensor: &TensorView) -> bool {
    let Some((innermost, outer)) = tensor.strides.split_last() else { return false };
    let mut sizes = outer.iter().chain([&tensor.offset, &tensor.shape[outer.len()]]);
    let is_words = tensor.element.bytes() == 4 && tensor.code_bits.is_none();
    is_words && innermost.is(1) && sizes.all(|size| size.is_multiple_of(4))
}

impl Kernel {
    /// Provides `set_x4`, for a tensor whose rows are whole, aligned vectors of four words.
    pub fn store_quads(self, name: &str, tensor: &TensorView) -> Self {
        let quad = format!("vec4<{}>", type_name(tensor.element));
        let signature = format!("set_{name}4(%value: {quad})");
        let body = format!("{name}_data[at / 4u] = value;");
        self.accessor(name, tensor, &quad, true, &signature, &body)
    }

    /// Provides `formula`, at four positions along the last axis.
    fn formula_of_quads(mut self, formula: &Formula, inputs: &[TensorView], y: &TensorView) -> Self {
        let last = y.shape.len() - 1;
        let row = coordinates(last, "");
        let mut loads = String::new();
        for (index, input) in inputs.iter().enumerate() {
            let name = format!("arg{index}");
            let quad = format!("vec4<{}>", type_name(input.element));
            let at = |col: usize| format!("{name}({row}i{last} + {col}u)");
            let value = match is_in_quads(input) {
                true => {
                    let signature = format!("{name}(%) -> {quad}");
                    let body = format!("return {name}_data[at / 4u];");
                    self = self.accessor(&name, input, &quad, false, &signature, &body);
                    at(0)
                }
                false => {
                    self = self.read(&name, input);
                    let cols = if input.strides[last].is(0) { 1 } else { 4 };
                    format!("{quad}({})", (0..cols).map(|col| at(col) + ", ").collect::<String>())
                }
            };
            loads += &format!("let e{index} = {value}; ");
        }
        let results = ["x", "y", "z", "w"].map(|col| {
            format!("of_elements({})", (0..inputs.len()).map(|index| format!("e{index}.{col}, ")).collect::<String>())
        });
        let dtypes: Vec<_> = inputs.iter().map(|input| input.element).collect();
        let signature = format!("formula(%) -> vec4<{}>", type_name(y.element));
        let body = format!("{loads}return vec4({});", results.join(", "));
        self.of_elements("of_elements", formula, &dtypes).function(&signature, y, &body)
    }
}

/// The inputs and the result of a map, over as few axes as they allow.
fn arranged(formula: &Formula, inputs: &[TensorView], y: &TensorView) -> (Vec<TensorView>, TensorView) {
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
    /// The one at `result_input` is dense, and stands for that result: only its shape and type count.
    pub inputs: Vec<TensorView>,
    pub result_input: usize,
}

impl Kernel {
    /// Provides `set_y`. With an epilogue, `y` must be all or part of a dense buffer.
    pub fn result(self, y: &TensorView, epilogue: Option<&Epilogue>) -> Self {
        let Some(&Epilogue { formula, ref inputs, result_input }) = epilogue else { return self.write("y", y) };
        let (inputs, whole) = arranged(formula, inputs, &inputs[result_input]);
        let rank = whole.shape.len();
        let given = type_name(y.element);
        let stored = type_name(formula.dtype());
        let (kernel, locate) = unravel(
            self.variant("then").formula("epilogue", formula, &inputs, rank, Some(result_input)),
            "place",
            &whole.shape,
            0..rank,
        );
        let at = coordinates(rank, "");
        let store = "y_data[at] = finished(at - p.y_origin, value);";
        kernel
            .code(&format!(
                "fn finished(place: u32, value: {given}) -> {stored} {{ {locate} return epilogue({at}value); }}"
            ))
            .offset("y_origin", y, &Dim::ZERO)
            .accessor("y", y, stored, true, &format!("set_y(%value: {given})"), store)
    }
}

/// For one thread of a reduction. A term may itself loop, as a division of 64 bits does.
const MAX_TERMS: usize = 512;

pub struct Reduction<'a> {
    pub formula: &'a Formula,
    pub reducer: Reducer,
    /// What the result means, which decides the result for no elements.
    pub dtype: DType,
    pub inputs: &'a [TensorView],
    pub over: &'a [Dim],
    /// Dense.
    pub y: &'a TensorView,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Reduction<'_> {
    /// `scratch` allocates a tensor of a shape.
    pub fn dispatches(&self, target: &Target, scratch: impl FnOnce(Vec<Dim>) -> TensorView) -> Result<Vec<Dispatch>> {
        const SPREAD: usize = 64;
        let outputs = self.y.count();
        let count = Dim::product(self.over);
        let column = TensorView::dense(self.y.buffer, self.y.element, &dims![&outputs, 1]);
        // A few long sums would leave most of the GPU idle.
        let is_sparse = outputs.at(target.bounds) < SPREAD as i64 && count.at(target.bounds) > 1 << 15;
        let parts = count.upper_bound(target.bounds).div_ceil(256 * MAX_TERMS).max(if is_sparse { SPREAD } else { 1 });
        if parts == 1 {
            return Ok(vec![self.stage(target, &column, self.epilogue)?]);
        }
        let partial = scratch(dims![&outputs, parts]);
        let joining = Reduction {
            formula: &Formula::copy(self.dtype),
            reducer: if self.reducer == Reducer::Mean { Reducer::Sum } else { self.reducer },
            dtype: self.dtype,
            inputs: std::slice::from_ref(&partial),
            over: &dims![parts],
            y: &TensorView::dense(self.y.buffer, self.y.element, &[outputs]),
            epilogue: None,
        };
        Ok(vec![self.stage(target, &partial, None)?, joining.stage(target, &column, self.epilogue)?])
    }

    /// `results` is `[outputs, parts]`.
    fn stage(&self, target: &Target, results: &TensorView, epilogue: Option<&Epilogue>) -> Result<Dispatch> {
        let mut space = [&self.y.shape[..], self.over].concat();
        let mut kept = self.y.shape.len();
        let mut inputs = broadcast(self.formula, self.inputs, &space);
        if self.formula.is_elementwise() && !inputs.is_empty() {
            merge_axes(&mut inputs, kept..space.len());
            kept = merge_axes(&mut inputs, 0..kept);
            space = inputs[0].shape.clone();
        }
        let outputs = &results.shape[0];
        let count = Dim::product(self.over);
        // With enough outputs to fill the GPU, sharing one among threads only adds barriers.
        let most = count.upper_bound(target.bounds);
        let (lanes, threads) = match (count.at(target.bounds), outputs.at(target.bounds)) {
            (..64, _) | (_, 65_536..) if most <= MAX_TERMS => (1, 64),
            (..2048, _) if most <= 32 * MAX_TERMS => (32, 64),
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
        let at = coordinates(space.len(), "");
        let divide = self.reducer == Reducer::Mean;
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

fn broadcast(formula: &Formula, inputs: &[TensorView], shape: &[Dim]) -> Vec<TensorView> {
    let shaped =
        |(index, input): (usize, &TensorView)| if formula.loads(index) { input.clone() } else { input.expand(shape) };
    inputs.iter().enumerate().map(shaped).collect()
}

/// Joins the neighbours among `axes` that all the tensors step through evenly, so that threads
/// divide less. Returns the new end of the range.
fn merge_axes(tensors: &mut [TensorView], axes: Range<usize>) -> usize {
    let mut end = axes.end;
    for inner in (axes.start + 1..axes.end).rev() {
        let [outer_size, size] = [inner - 1, inner].map(|axis| tensors[0].shape[axis].clone());
        let even = |tensor: &TensorView| &tensor.strides[inner] * &size == tensor.strides[inner - 1];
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
