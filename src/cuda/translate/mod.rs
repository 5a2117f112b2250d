//! WGSL to CUDA C++, through naga's IR.
//!
//! A shader becomes a struct, with its bindings and private variables as fields and its functions as methods. Each
//! value gets a variable, and each operation on vectors is written out by component. The compiler undoes both.

mod expressions;
mod functions;
mod operators;
mod statements;
mod types;
mod unrolling;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, ArraySize, Binding, BuiltIn, EntryPoint, Module, ShaderStage, TypeInner};
use statements::FunctionBody;

type Result<T> = std::result::Result<T, String>;

/// By the names under which a translation includes them.
pub const HEADERS: [(&str, &str); 2] =
    [("prelude.cuh", include_str!("prelude.cuh")), ("ptx.cuh", include_str!("ptx.cuh"))];

/// As in `prelude.cuh`.
pub const MAX_BINDINGS: usize = 16;

pub struct Translation {
    /// Its kernel is `entry`, which takes one `Bindings`.
    pub source: String,
    /// Of a block, all along x.
    pub threads: u32,
}

struct ShaderWriter<'a> {
    module: &'a Module,
    info: &'a ModuleInfo,
    threads: u32,
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(format!("the translation to CUDA does not support {what}"))
}

/// The name of an enum's variant.
fn variant(of: &impl std::fmt::Debug) -> String {
    format!("{of:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// Of a module with one compute shader. Its workgroup memory starts undefined.
pub fn translate(wgsl: &str) -> Result<Translation> {
    let validate = |module: &Module| {
        let validated = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(module);
        validated.map_err(|error| error.emit_to_string(wgsl))
    };
    let mut module = naga::front::wgsl::parse_str(wgsl).map_err(|error| error.emit_to_string(wgsl))?;
    validate(&module)?;
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    let [entry @ EntryPoint { stage: ShaderStage::Compute, workgroup_size_overrides: None, .. }] =
        &module.entry_points[..]
    else {
        return unsupported("a module other than one compute shader of a fixed size");
    };
    let threads = entry.workgroup_size.iter().product();
    Ok(Translation {
        source: ShaderWriter { module: &module, info: &validate(&module)?, threads }.source(entry)?,
        threads,
    })
}

impl ShaderWriter<'_> {
    fn source(&self, entry: &EntryPoint) -> Result<String> {
        let mut outside = format!("#include \"prelude.cuh\"\n{}", self.structs()?);
        for (handle, constant) in self.module.constants.iter() {
            let ty = self.type_name(constant.ty)?;
            let value = self.constant(constant.init)?;
            outside += &format!("__device__ constexpr {ty} c{} = {value};\n", handle.index());
        }
        let mut inside = String::new();
        let mut start = String::new();
        for (handle, global) in self.module.global_variables.iter() {
            let name = format!("g{}", handle.index());
            let ty = self.type_name(global.ty)?;
            match (global.space, &global.binding) {
                (AddressSpace::WorkGroup, _) => outside += &format!("alignas(16) __shared__ {ty} {name};\n"),
                (AddressSpace::Private, _) => {
                    let value = global.init.map_or(Ok("{}".into()), |init| self.constant(init))?;
                    inside += &format!("{ty} {name} = {value};\n");
                }
                (AddressSpace::Uniform | AddressSpace::Storage { .. }, Some(place))
                    if place.group == 0 && (place.binding as usize) < MAX_BINDINGS =>
                {
                    self.check_layout(global.ty)?;
                    let own = format!("bindings.at[{}]", place.binding);
                    let (pointer, value) = match self.module.types[global.ty].inner {
                        TypeInner::Array { base, size: ArraySize::Dynamic, stride } => {
                            ("", format!("{{({}*){own}.address, u32({own}.bytes / {stride}u)}}", self.type_name(base)?))
                        }
                        // As a copy, it is known not to change with each store.
                        _ if !self.is_pointer(handle) => ("", format!("*({ty}*){own}.address")),
                        _ => ("*", format!("({ty}*){own}.address")),
                    };
                    inside += &format!("{ty}{pointer} {name};\n");
                    start += &format!("shader.{name} = {value};\n");
                }
                (space, place) => return unsupported(format_args!("a variable of {} at {place:?}", variant(&space))),
            }
        }
        for (handle, function) in self.module.functions.iter() {
            inside += &FunctionBody::write(self, function, &self.info[handle], &format!("call{}", handle.index()))?;
        }
        inside += &FunctionBody::write(self, &entry.function, self.info.get_entry_point(0), "run")?;
        let arguments = entry.function.arguments.iter().map(|it| built_in(it.binding.as_ref(), entry.workgroup_size));
        let threads = self.threads;
        let arguments = list(arguments.collect::<Result<Vec<_>>>()?);
        Ok(format!(
            "{outside}struct Shader {{\n{inside}}};\n\
             extern \"C\" __global__ void __launch_bounds__({threads}) entry(Bindings bindings) {{\n\
             Shader shader;\n{start}shader.run({arguments});\n}}\n"
        ))
    }

    /// Whether a variable stays in its buffer. A copy of an array would lie in local memory, which is slower.
    fn is_pointer(&self, variable: naga::Handle<naga::GlobalVariable>) -> bool {
        let variable = &self.module.global_variables[variable];
        let is_array = matches!(self.module.types[variable.ty].inner, TypeInner::Array { .. });
        matches!(variable.space, AddressSpace::Storage { .. }) || variable.space == AddressSpace::Uniform && is_array
    }
}

fn built_in(binding: Option<&Binding>, [x, y, z]: [u32; 3]) -> Result<String> {
    let Some(Binding::BuiltIn(built_in)) = binding else { return unsupported("a struct of built-in values") };
    let local =
        [format!("threadIdx.x % {x}u"), format!("threadIdx.x / {x}u % {y}u"), format!("threadIdx.x / {}u", x * y)];
    let global = ["x", "y", "z"].iter().zip([x, y, z]).zip(&local);
    Ok(match built_in {
        BuiltIn::WorkGroupId => "{{blockIdx.x, blockIdx.y, blockIdx.z}}".into(),
        BuiltIn::NumWorkGroups => "{{gridDim.x, gridDim.y, gridDim.z}}".into(),
        BuiltIn::LocalInvocationIndex => "threadIdx.x".into(),
        BuiltIn::LocalInvocationId => format!("{{{{{}}}}}", local.join(", ")),
        BuiltIn::GlobalInvocationId => {
            format!(
                "{{{{{}}}}}",
                list(global.map(|((axis, size), local)| format!("blockIdx.{axis} * {size}u + {local}")))
            )
        }
        BuiltIn::SubgroupId => "threadIdx.x / 32u".into(),
        BuiltIn::SubgroupInvocationId => "threadIdx.x % 32u".into(),
        BuiltIn::SubgroupSize => "32u".into(),
        BuiltIn::NumSubgroups => format!("{}u", (x * y * z).div_ceil(32)),
        other => return unsupported(format_args!("the built-in value {}", variant(other))),
    })
}
