//! Writes a shader's prelude, so that each constant, parameter and binding is declared once for
//! both Rust and WGSL.
//!
//! A tensor called `x` gets accessors that take one coordinate per axis: `x(..)`, `x4(..)`,
//! `set_x(.., value)` or `set_x2(.., pair)`. They hide its strides and storage from the kernel.

use super::print::type_name;
use super::{Binding, BufferId, Count, Dispatch, Parameters, Target, Tensor, wgsl};
use crate::encoding::UNIT;
use crate::graph::DType;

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
    /// Each with the name and the element type of its array.
    bindings: Vec<(Binding, String, String)>,
    parameters: Vec<(String, Count)>,
}

impl Kernel {
    pub fn new(name: &str, threads: u32, body: &str) -> Self {
        let kernel = Self {
            name: name.into(),
            threads,
            source: String::new(),
            uses_subgroups: false,
            bindings: Vec::new(),
            parameters: Vec::new(),
        };
        kernel.constant("THREADS", threads as usize).code(wgsl!("lib/entry")).code(body)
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

    /// Provides `sum_across` and `max_across`.
    pub fn reductions(mut self, target: &Target) -> Self {
        let Some(size) = target.subgroup_size else { return self.code(wgsl!("lib/reduce")) };
        self.uses_subgroups = true;
        let one_subgroup = size >= self.threads;
        self.variant("subgroups").constant("ONE_SUBGROUP", one_subgroup).code(wgsl!("lib/reduce_subgroups"))
    }

    /// Binds a buffer as a plain array.
    pub fn array(mut self, name: &str, element: &str, buffer: BufferId, writable: bool) -> Self {
        self.bindings.push((Binding { buffer, writable }, name.into(), element.into()));
        let (binding, access) = (self.bindings.len(), if writable { "read_write" } else { "read" });
        self.code(&format!("@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;"))
    }

    pub fn read(self, name: &str, tensor: &Tensor) -> Self {
        let (dtype, bits) = (tensor.element, 8 * tensor.element.bytes());
        let signature = format!("{name}(%) -> {}", type_name(dtype));
        if bits >= 32 {
            return self.accessor(
                name,
                tensor,
                type_name(dtype),
                false,
                &signature,
                &format!("return {name}_data[at];"),
            );
        }
        let field = format!("extractBits({name}_data[at / {0}u], at % {0}u * {bits}u, {bits}u)", 32 / bits);
        let (word, value) = match dtype {
            DType::F16 | DType::BF16 => ("u32", format!("from_{dtype}({field})")),
            DType::Bool => ("u32", format!("i32({field} != 0u)")),
            _ if dtype.is_signed() => ("i32", field),
            _ => ("u32", format!("i32({field})")),
        };
        self.library(wgsl!("lib/scalar")).accessor(name, tensor, word, false, &signature, &format!("return {value};"))
    }

    /// Reads four columns from a multiple of four. Up to the next multiple of 32, columns past the end are zero.
    pub fn read_quads(self, name: &str, tensor: &Tensor) -> Self {
        let (width, last) = (tensor.width(), tensor.shape.len() - 1);
        let signature = format!("{name}4(%) -> vec4f");
        if !tensor.has_aligned_quads() {
            let row = coordinates(last, "");
            let columns = [0, 1, 2, 3].map(|i| format!("{name}({row}i{last} + {i}u)")).join(", ");
            let body =
                format!("return select(vec4f(), vec4f({columns}), i{last} + vec4u(0u, 1u, 2u, 3u) < vec4u({width}u));");
            return self.read(name, tensor).function(&signature, tensor, &body);
        }
        let (element, value) = match tensor.element {
            DType::F16 => ("vec2u", "vec4f(unpack2x16float(quad.x), unpack2x16float(quad.y))"),
            _ => ("vec4f", "quad"),
        };
        let guard = if width.is_multiple_of(UNIT) {
            String::new()
        } else {
            format!("if i{last} >= {width}u {{ return vec4f(); }}")
        };
        let body = format!("{guard} let quad = {name}_data[at / 4u]; return {value};");
        self.accessor(name, tensor, element, false, &signature, &body)
    }

    /// For widened types only.
    pub fn write(self, name: &str, tensor: &Tensor) -> Self {
        let element = type_name(tensor.element);
        self.accessor(
            name,
            tensor,
            element,
            true,
            &format!("set_{name}(%value: {element})"),
            &format!("{name}_data[at] = value;"),
        )
    }

    /// Writes two adjacent columns from an even one. The second is dropped if it is past the end.
    /// Needs `lib/pairs.wgsl`.
    pub fn write_pairs(self, name: &str, tensor: &Tensor) -> Self {
        let (width, last) = (tensor.width(), tensor.shape.len() - 1);
        let (element, body) = match tensor.element {
            DType::F16 => ("u32", format!("{name}_data[at / 2u] = pack_f16(pair);")),
            _ => (
                "f32",
                format!("{name}_data[at] = pair.x; if i{last} + 1u < {width}u {{ {name}_data[at + 1u] = pair.y; }}"),
            ),
        };
        self.accessor(name, tensor, element, true, &format!("set_{name}2(%pair: vec2f)"), &body)
    }

    /// Binds a tensor, and defines a function whose body finds the element's index in `at`. A tensor that is
    /// read shares the binding of an earlier one in its buffer.
    pub fn accessor(
        mut self,
        name: &str,
        tensor: &Tensor,
        element: &str,
        writable: bool,
        signature: &str,
        body: &str,
    ) -> Self {
        let mut at = format!("p.{name}_offset");
        self = self.parameter(&format!("{name}_offset"), &tensor.offset);
        for (axis, stride) in tensor.strides.iter().enumerate() {
            if axis + 1 == tensor.strides.len() && stride.is(1) {
                at += &format!(" + i{axis}");
            } else {
                at += &format!(" + i{axis} * p.{name}_stride{axis}");
                self = self.parameter(&format!("{name}_stride{axis}"), stride);
            }
        }
        let (own, body) = (format!("{name}_data"), format!("let at = {at}; {body}"));
        let shared = self.bindings.iter().find(|(binding, _, of)| binding.buffer == tensor.buffer && of == element);
        match shared.filter(|_| !writable).map(|(_, array, _)| body.replace(&own, array)) {
            Some(body) => self.function(signature, tensor, &body),
            None => self.array(&own, element, tensor.buffer, writable).function(signature, tensor, &body),
        }
    }

    /// In `signature`, `%` stands for the tensor's coordinates.
    fn function(self, signature: &str, tensor: &Tensor, body: &str) -> Self {
        let signature = signature.replace('%', &coordinates(tensor.shape.len(), ": u32"));
        self.code(&format!("fn {signature} {{ {body} }}"))
    }

    pub fn launch(self, grid: [Count; 3]) -> Dispatch {
        let (names, values): (Vec<_>, _) = self.parameters.into_iter().unzip();
        let fields: String = names.iter().flat_map(|name| [name, ": u32, "]).collect();
        let source = format!(
            "struct Parameters {{ grid: vec3u, fold: u32, {fields}}}\n\
             @group(0) @binding(0) var<uniform> p: Parameters;\n{}",
            self.source
        );
        let parameters = Parameters { grid, values };
        Dispatch {
            name: self.name,
            source: source.into(),
            uses_subgroups: self.uses_subgroups,
            bindings: self.bindings.into_iter().map(|(binding, ..)| binding).collect(),
            parameters,
        }
    }
}

/// `i0, i1, `, each with a suffix.
pub fn coordinates(count: usize, suffix: &str) -> String {
    (0..count).map(|axis| format!("i{axis}{suffix}, ")).collect()
}
