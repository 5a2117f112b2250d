//! Places, and the values that are not arithmetic.

use naga::proc::TypeResolution;
use naga::{
    AddressSpace, ArraySize, BinaryOperator, CooperativeData, CooperativeRole, Expression, Handle, MathFunction,
    RelationalFunction, Scalar, ScalarKind, TypeInner,
};

use super::statements::FunctionBody;
use super::types::{literal, scalar_name, vector_name};
use super::{Result, list, unsupported, variant};

pub type ExprHandle = Handle<Expression>;

/// A component, by its column and its row. A vector is one column.
pub type At = [usize; 2];

impl FunctionBody<'_> {
    pub fn ty(&self, value: ExprHandle) -> &TypeInner {
        self.info[value].ty.inner_with(&self.shader.module.types)
    }

    pub fn type_name(&self, value: ExprHandle) -> Result<String> {
        match &self.info[value].ty {
            TypeResolution::Handle(ty) => self.shader.type_name(*ty),
            TypeResolution::Value(inner) => self.shader.inner_name(inner),
        }
    }

    pub fn scalar(&self, value: ExprHandle) -> Result<Scalar> {
        self.ty(value)
            .scalar()
            .map_or_else(|| unsupported(format_args!("arithmetic on {}", variant(self.ty(value)))), Ok)
    }

    /// The type of 32 bits in which its components are computed.
    pub fn word_name(&self, value: ExprHandle) -> Result<&'static str> {
        scalar_name(match self.scalar(value)? {
            Scalar::F16 => Scalar::F32,
            Scalar::BOOL => Scalar::U32,
            own => own,
        })
    }

    /// Its columns and its rows.
    pub fn shape(&self, value: ExprHandle) -> At {
        match *self.ty(value) {
            TypeInner::Vector { size, .. } => [1, size as usize],
            TypeInner::Matrix { columns, rows, .. } => [columns as usize, rows as usize],
            _ => [1, 1],
        }
    }

    pub fn is_atomic(&self, pointer: ExprHandle) -> bool {
        self.ty(pointer).is_atomic_pointer(&self.shader.module.types)
    }

    /// Whether it has no variable. A part of a value needs none, since no value changes while it is in use.
    pub fn is_inline(&self, value: ExprHandle) -> bool {
        let own = &self.function.expressions[value];
        own.needs_pre_emit()
            || self.is_initializer(value)
            || matches!(own, Expression::Access { .. } | Expression::AccessIndex { .. })
    }

    pub fn value(&self, value: ExprHandle) -> Result<String> {
        if self.is_inline(value) { self.computed(value) } else { Ok(format!("e{}", value.index())) }
    }

    /// A variable's first value is needed before any statement has run, and is made of these.
    fn is_initializer(&self, value: ExprHandle) -> bool {
        match self.function.expressions[value] {
            Expression::Literal(_) | Expression::Constant(_) | Expression::ZeroValue(_) => true,
            Expression::Splat { value, .. } => self.is_initializer(value),
            Expression::Compose { ref components, .. } => components.iter().all(|&it| self.is_initializer(it)),
            _ => false,
        }
    }

    /// A scalar stands for each component. A half is widened.
    pub fn part(&self, value: ExprHandle, [col, row]: At) -> Result<String> {
        let whole = self.value(value)?;
        let part = match self.ty(value) {
            TypeInner::Vector { .. } => format!("{whole}.at[{row}]"),
            TypeInner::Matrix { .. } => format!("{whole}.at[{col}].at[{row}]"),
            TypeInner::Scalar(_) => whole,
            other => return unsupported(format_args!("arithmetic on {}", variant(other))),
        };
        Ok(if self.scalar(value)? == Scalar::F16 { format!("widen({part})") } else { part })
    }

    /// `result`, from each of its components. Those are converted as C++ does.
    pub fn by_parts(&self, result: ExprHandle, part: impl Fn(At) -> Result<String>) -> Result<String> {
        let scalar = self.scalar(result)?;
        let [cols, rows] = self.shape(result);
        let convert = if scalar == Scalar::F16 { "narrow" } else { scalar_name(scalar)? };
        let converted = |at| Ok(format!("{convert}({})", part(at)?));
        let column = |col, size| -> Result<String> {
            let parts = (0..rows).map(|row| converted([col, row])).collect::<Result<Vec<_>>>()?;
            Ok(format!("{}{{{{{}}}}}", vector_name(size, scalar)?, list(parts)))
        };
        match *self.ty(result) {
            TypeInner::Vector { size, .. } => column(0, size),
            TypeInner::Matrix { rows, .. } => {
                let columns = (0..cols).map(|col| column(col, rows)).collect::<Result<Vec<_>>>()?;
                Ok(format!("{}{{{{{}}}}}", self.type_name(result)?, list(columns)))
            }
            _ => converted([0, 0]),
        }
    }

    /// What `part` makes of each number below `count`, with `sign` between.
    pub fn joined(&self, count: usize, sign: &str, part: impl Fn(usize) -> Result<String>) -> Result<String> {
        Ok(format!("({})", (0..count).map(part).collect::<Result<Vec<_>>>()?.join(sign)))
    }

    pub fn computed(&self, result: ExprHandle) -> Result<String> {
        Ok(match self.function.expressions[result] {
            Expression::Literal(value) => literal(value)?,
            Expression::Constant(handle) => format!("c{}", handle.index()),
            Expression::ZeroValue(ty) => format!("{}{{}}", self.shader.type_name(ty)?),
            Expression::FunctionArgument(index) => format!("a{index}"),
            Expression::LocalVariable(handle) => format!("l{}", handle.index()),
            Expression::GlobalVariable(handle) => {
                let is_span = matches!(self.container(result), TypeInner::Array { size: ArraySize::Dynamic, .. });
                format!("({}g{})", if self.shader.is_pointer(handle) && !is_span { "*" } else { "" }, handle.index())
            }
            Expression::Access { base, index } => self.element(base, &self.value(index)?)?,
            Expression::AccessIndex { base, index } => match self.container(base) {
                TypeInner::Struct { .. } => format!("{}.m{index}", self.value(base)?),
                TypeInner::Array { size: ArraySize::Dynamic, .. } => self.element(base, &index.to_string())?,
                _ => format!("{}.at[{index}]", self.value(base)?),
            },
            Expression::ArrayLength(array) => format!("{}.length", self.value(array)?),
            Expression::Load { pointer } if self.is_atomic(pointer) => {
                format!("*(volatile {}*)&{}", self.type_name(result)?, self.value(pointer)?)
            }
            Expression::Load { pointer } => self.value(pointer)?,
            Expression::Compose { ty, ref components } => {
                let is_vector = matches!(self.ty(result), TypeInner::Vector { .. });
                let mut parts = Vec::new();
                for &component in components {
                    match (self.value(component)?, self.shape(component)) {
                        (whole, [_, rows]) if is_vector && rows > 1 => {
                            parts.extend((0..rows).map(|at| format!("{whole}.at[{at}]")))
                        }
                        (whole, _) => parts.push(whole),
                    }
                }
                self.shader.composed(ty, parts)?
            }
            Expression::Splat { value, .. } => self.by_parts(result, |at| self.part(value, at))?,
            Expression::Swizzle { vector, pattern, .. } => {
                self.by_parts(result, |[_, row]| self.part(vector, [0, pattern[row] as usize]))?
            }
            Expression::Select { condition, accept, reject } => self.by_parts(result, |at| {
                Ok(format!("{} ? {} : {}", self.part(condition, at)?, self.part(accept, at)?, self.part(reject, at)?))
            })?,
            Expression::Relational { fun: fun @ (RelationalFunction::All | RelationalFunction::Any), argument } => {
                let sign = if fun == RelationalFunction::All { " && " } else { " || " };
                self.joined(self.shape(argument)[1], sign, |row| self.part(argument, [0, row]))?
            }
            Expression::As { expr, target } => self.by_parts(result, |at| {
                let saturates =
                    self.scalar(expr)?.kind == ScalarKind::Float && matches!(target, Scalar::I32 | Scalar::U32);
                let part = self.part(expr, at)?;
                Ok(if saturates { format!("to_{}({part})", scalar_name(target)?) } else { part })
            })?,
            Expression::Bitcast { expr, ty } => {
                format!("bitcast<{}>({})", self.shader.type_name(ty)?, self.value(expr)?)
            }
            Expression::Unary { op, expr } => self.unary(result, op, expr)?,
            // NVIDIA's compiler would not join these two.
            Expression::Binary { op: BinaryOperator::Add, left, right } if let Some([a, b]) = self.byte_dot(left) => {
                format!("dot_bytes({}, {}, {})", self.value(a)?, self.value(b)?, self.value(right)?)
            }
            Expression::Binary { op, left, right } => self.binary(result, op, left, right)?,
            Expression::Math { fun, arg, arg1, arg2, arg3 } => {
                self.math(result, fun, &[Some(arg), arg1, arg2, arg3].into_iter().flatten().collect::<Vec<_>>())?
            }
            Expression::CooperativeLoad { data, .. } => {
                let (form, place) = self.fragment_access(result, data)?;
                let is_shared = self.ty(data.pointer).pointer_space() == Some(AddressSpace::WorkGroup);
                let of_halves = matches!(self.container(data.pointer), TypeInner::Vector { scalar: Scalar::F16, .. });
                format!("load{}_fragment<{form}>({place})", if is_shared && of_halves { "_shared" } else { "" })
            }
            Expression::CooperativeMultiplyAdd { a, b, c } => {
                if [self.scalar(a), self.scalar(c)] != [Ok(Scalar::F16), Ok(Scalar::F32)] {
                    return unsupported("a cooperative product other than of f16 into f32");
                }
                format!("multiply_add({}, {}, {})", self.value(a)?, self.value(b)?, self.value(c)?)
            }
            ref other => return unsupported(format_args!("the expression {}", variant(other))),
        })
    }

    /// The operands of a `dot4I8Packed`.
    fn byte_dot(&self, value: ExprHandle) -> Option<[ExprHandle; 2]> {
        match self.function.expressions[value] {
            Expression::Math { fun: MathFunction::Dot4I8Packed, arg, arg1, .. } => Some([arg, arg1?]),
            _ => None,
        }
    }

    /// What a value is, or what a pointer points to.
    fn container(&self, base: ExprHandle) -> &TypeInner {
        match self.ty(base) {
            TypeInner::Pointer { base, .. } => &self.shader.module.types[*base].inner,
            own => own,
        }
    }

    fn element(&self, base: ExprHandle, index: &str) -> Result<String> {
        let whole = self.value(base)?;
        let length = match *self.container(base) {
            TypeInner::Array { size: ArraySize::Constant(count), .. } => count.to_string(),
            TypeInner::Matrix { columns: size, .. }
            | TypeInner::Vector { size, .. }
            | TypeInner::ValuePointer { size: Some(size), .. } => (size as u32).to_string(),
            _ => return Ok(format!("{whole}.at[within({index}, {whole}.length)]")),
        };
        Ok(format!("{whole}.at[within_own({index}, {length})]"))
    }

    /// The template's arguments, and those for the place.
    pub fn fragment_access(&self, matrix: ExprHandle, data: CooperativeData) -> Result<(String, String)> {
        let is_right = matches!(self.ty(matrix), TypeInner::CooperativeMatrix { role: CooperativeRole::B, .. });
        let first = self.value(data.pointer)?;
        let stride = self.value(data.stride)?;
        let place = match *self.container(data.pointer) {
            TypeInner::Vector { size, .. } => format!("{first}.at, {stride} * {}u", size as u32),
            _ => format!("&{first}, {stride}"),
        };
        Ok((format!("{is_right}, {}", data.row_major), place))
    }
}
