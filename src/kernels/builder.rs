//! Writes a shader's prelude, so that each constant, parameter and binding is declared once for
//! both Rust and WGSL.

use lanecast_ir::{DType, Dim, TOKEN_AXIS};

use super::minify::matrix_wgsl;
use super::print::type_name;
use super::slots::Origin;
use super::{Binding, BufferId, Count, Dispatch, MatrixUnits, Parameters, Target, TensorView, wgsl};

const ENTRY: &str = "@compute @workgroup_size(THREADS) \
    fn entry(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) { enter(id, thread); }\n";

pub(super) const ENTER: &str = wgsl!("lib/entry");

/// Stands in for minus infinity, which WGSL may assume away.
const LOWEST: &str = "const LOWEST = -1e30f;";

/// Ends the struct of the parameters, and binds it.
pub(super) const UNIFORM: &str = "}\n@group(0) @binding(0) var<uniform> p: Parameters;\n";

pub trait Literal {
    fn wgsl(self) -> String;
}

impl Literal for usize {
    fn wgsl(self) -> String {
        format!("{self}u")
    }
}

impl Literal for f32 {
    fn wgsl(self) -> String {
        // The shortest digits of the largest f32 are above it, which a browser refuses.
        format!("{:e}f", f64::from(self))
    }
}

impl Literal for bool {
    fn wgsl(self) -> String {
        self.to_string()
    }
}

pub struct Kernel {
    name: String,
    threads: u32,
    source: String,
    uses_subgroups: bool,
    uses_f16: bool,
    uses_matrices: bool,
    has_fixed_indices: bool,
    work: Dim,
    bits: Dim,
    reach: Option<usize>,
    /// Each with the name and the element type of its array.
    bindings: Vec<(Binding, String, String)>,
    parameters: Vec<(String, Count)>,
    origins: Vec<Origin>,
}

impl Kernel {
    pub fn new(name: &str, threads: u32, body: &str) -> Self {
        let kernel = Self {
            name: name.into(),
            threads,
            source: String::new(),
            uses_subgroups: false,
            uses_f16: false,
            uses_matrices: false,
            has_fixed_indices: false,
            work: (threads as usize).into(),
            bits: Dim::ZERO,
            reach: None,
            bindings: Vec::new(),
            parameters: Vec::new(),
            origins: Vec::new(),
        };
        kernel.constant("THREADS", threads as usize).code(ENTER).code(LOWEST).code(body)
    }

    pub fn variant(mut self, name: &str) -> Self {
        self.name = format!("{}.{name}", self.name);
        self
    }

    pub fn code(mut self, code: &str) -> Self {
        self.source.extend([code, "\n"]);
        self
    }

    /// Adds a file unless it is there.
    pub fn library(self, code: &str) -> Self {
        if self.source.contains(code) { self } else { self.code(code) }
    }

    /// Declares `T`.
    pub fn element_type(self, dtype: DType) -> Self {
        self.code(&format!("alias T = {};", type_name(dtype)))
    }

    pub fn constant(self, name: &str, value: impl Literal) -> Self {
        self.code(&format!("const {name} = {};", value.wgsl()))
    }

    /// Declares `p.{name}`.
    pub fn parameter(mut self, name: &str, value: impl Into<Count>) -> Self {
        self.parameters.push((name.into(), value.into()));
        self
    }

    /// Declares `p.{name}`, which counts elements of the tensor from the start of its sequence's part of the buffer.
    pub fn offset(mut self, name: &str, tensor: &TensorView, value: &Dim) -> Self {
        let parameter = self.parameters.len();
        self.origins.push(Origin { parameter, buffer: tensor.buffer, element_bytes: tensor.element.bytes() });
        self.parameter(name, value)
    }

    /// Provides `sum_across` and `max_across`, of a float.
    pub fn reductions(self, target: &Target) -> Self {
        self.reductions_of("f32", target)
    }

    pub fn reductions_of(mut self, ty: &str, target: &Target) -> Self {
        self = self.code(&format!("alias Reduced = {ty};"));
        let Some(size) = target.subgroup_size else { return self.code(wgsl!("lib/reduce")) };
        self.uses_subgroups = true;
        let one_subgroup = size >= self.threads;
        self.variant("subgroups").constant("ONE_SUBGROUP", one_subgroup).code(wgsl!("lib/reduce_subgroups"))
    }

    /// Provides what `lib/matrix_units.wgsl` tells, and the types `Left`, `Right` and `Sums`.
    pub fn matrix_units(mut self, MatrixUnits { side, largest_subgroup }: MatrixUnits) -> Self {
        self.uses_matrices = true;
        let teams = self.threads / largest_subgroup.max(32);
        let matrix = format!("coop_mat{side}x{side}");
        self.constant("SIDE", side).constant("TEAMS", teams as usize).code(matrix_wgsl!("lib/matrix_units")).code(
            &format!("alias Left = {matrix}<f16, A>; alias Right = {matrix}<f16, B>; alias Sums = {matrix}<f32, C>;"),
        )
    }

    pub fn with_f16(self) -> Self {
        Self { uses_f16: true, ..self }
    }

    /// About how many multiplications one workgroup does.
    pub fn work(self, work: impl Into<Dim>) -> Self {
        Self { work: work.into(), ..self }
    }

    /// Its work and its bytes grow no further once the past is this long.
    pub fn reach(self, reach: Option<usize>) -> Self {
        Self { reach, ..self }
    }

    /// Vouches for what `Dispatch::has_fixed_indices` tells.
    pub fn fixed_indices(self) -> Self {
        Self { has_fixed_indices: true, ..self }
    }

    /// Counts bytes that it reads other than through an accessor.
    pub fn reads(self, bytes: Dim) -> Self {
        Self { bits: bytes * 8 + &self.bits, ..self }
    }

    /// For a tensor that is mostly unused, and so is left out of the count of bytes.
    pub fn uncounted(self, bind: impl FnOnce(Self) -> Self) -> Self {
        Self { bits: self.bits.clone(), ..bind(self) }
    }

    /// Binds a buffer as a plain array.
    pub fn array(mut self, name: &str, element: &str, buffer: BufferId, writable: bool) -> Self {
        self.bindings.push((Binding { buffer, writable }, name.into(), element.into()));
        let binding = self.bindings.len();
        let access = if writable { "read_write" } else { "read" };
        self.code(&format!("@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;"))
    }

    /// Binds a tensor, and defines a function whose body finds the element's index in `at`. It shares the
    /// binding of an earlier tensor in its buffer, if that allows as much.
    pub fn accessor(
        mut self,
        name: &str,
        tensor: &TensorView,
        element: &str,
        writable: bool,
        signature: &str,
        body: &str,
    ) -> Self {
        let mut at = format!("p.{name}_offset");
        self.bits = tensor.bits() + &self.bits;
        self = self.offset(&format!("{name}_offset"), tensor, &tensor.offset);
        for (axis, stride) in tensor.strides.iter().enumerate() {
            match tensor.ring.as_ref().filter(|_| axis == TOKEN_AXIS) {
                Some(ring) => {
                    at += &format!(" + (p.{name}_first + i{axis}) % {}u", ring.period);
                    self = self.parameter(&format!("{name}_first"), &ring.first);
                }
                None => at += &format!(" + i{axis}"),
            }
            if axis + 1 < tensor.strides.len() || !stride.is(1) {
                at += &format!(" * p.{name}_stride{axis}");
                self = self.parameter(&format!("{name}_stride{axis}"), stride);
            }
        }
        let own = format!("{name}_data");
        let body = format!("let at = {at}; {body}");
        let shared = self.bindings.iter().find(|(binding, _, of)| binding.buffer == tensor.buffer && of == element);
        match shared
            .filter(|(binding, ..)| binding.writable || !writable)
            .map(|(_, array, _)| body.replace(&own, array))
        {
            Some(body) => self.function(signature, tensor, &body),
            None => self.array(&own, element, tensor.buffer, writable).function(signature, tensor, &body),
        }
    }

    /// In `signature`, `%` stands for the tensor's coordinates.
    pub fn function(self, signature: &str, tensor: &TensorView, body: &str) -> Self {
        let signature = signature.replace('%', &coordinates(tensor.shape.len(), ": u32"));
        self.code(&format!("fn {signature} {{ {body} }}"))
    }

    pub fn launch(self, grid: [Count; 3]) -> Dispatch {
        let (names, values): (Vec<_>, _) = self.parameters.into_iter().unzip();
        let fields: String = names.iter().flat_map(|name| [name, ": u32, "]).collect();
        let [directives, entry] = match (self.uses_matrices, self.uses_f16) {
            (true, _) => ["enable f16, wgpu_cooperative_matrix;\n", ""],
            (_, true) => ["enable f16;\n", ENTRY],
            _ => ["", ENTRY],
        };
        let source = format!(
            "{directives}struct Parameters {{ grid: vec3u, fold: u32, first_group: u32, end_group: u32, \
             {fields}{UNIFORM}{entry}{}",
            self.source
        );
        let parameters = Parameters { grid, values, work: self.work, reach: self.reach, has_rounds: false, slots: 0 };
        Dispatch {
            name: self.name,
            source: source.into(),
            uses_subgroups: self.uses_subgroups,
            has_fixed_indices: self.has_fixed_indices,
            bits: self.bits,
            bindings: self.bindings.into_iter().map(|(binding, ..)| binding).collect(),
            parameters,
            origins: self.origins,
        }
    }
}

/// `i0, i1, `, each with a suffix.
pub fn coordinates(count: usize, suffix: &str) -> String {
    (0..count).map(|axis| format!("i{axis}{suffix}, ")).collect()
}
