//! One node while it is lowered. An input or attribute that its function does not read is an
//! error, so that no variant of an op is silently taken for another.

use std::collections::HashSet;

use ndarray::ArrayD;

use crate::encoding::Encoding;
use crate::error::{Result, bail, ensure, error};
use crate::format::onnx::{Attribute, ElementType, Node, Tensor};
use crate::graph::{DType, Dim, Graph, Op, Storage, Value};
use crate::weight::Weight;

#[derive(Clone)]
pub enum Operand {
    Value(Value),
    /// An initializer. What its bytes mean can depend on the op that reads it.
    Stored(Tensor),
    /// A cache input. Exports leave its sizes open, so the attention that reads it gives them.
    Past {
        index: usize,
        shape: Vec<Option<i64>>,
        storage: Storage,
    },
}

pub type Outputs = Result<Vec<Option<Operand>>>;

pub fn one(value: Value) -> Outputs {
    Ok(vec![Some(Operand::Value(value))])
}

pub fn dtype(element: ElementType) -> Result<DType> {
    Ok(match element {
        ElementType::FLOAT => DType::F32,
        ElementType::FLOAT16 => DType::F16,
        ElementType::BFLOAT16 => DType::BF16,
        ElementType::INT32 => DType::I32,
        ElementType::INT64 => DType::I64,
        other => bail!(UnsupportedWeightFormat, "tensors of {other} are not supported here"),
    })
}

pub struct Call<'a> {
    pub graph: &'a mut Graph,
    node: &'a Node,
    /// Each is taken as it is read.
    inputs: Vec<Option<Operand>>,
    read_attributes: HashSet<&'static str>,
}

impl<'a> Call<'a> {
    pub fn new(graph: &'a mut Graph, node: &'a Node, inputs: Vec<Option<Operand>>) -> Self {
        Self { graph, node, inputs, read_attributes: HashSet::new() }
    }

    pub fn finish(self) -> Result<()> {
        if let Some(index) = self.inputs.iter().position(Option::is_some) {
            bail!(UnsupportedOp, "its input {index} ({:?}) is not supported", self.node.inputs[index]);
        }
        match self.node.attributes.keys().filter(|name| !self.read_attributes.contains(name.as_str())).min() {
            Some(name) => bail!(UnsupportedOp, "its attribute {name} is not supported"),
            None => Ok(()),
        }
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn has(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    pub fn operand(&mut self, input: usize) -> Result<Operand> {
        self.inputs
            .get_mut(input)
            .and_then(Option::take)
            .ok_or_else(|| error!(InvalidModel, "its input {input} is missing"))
    }

    pub fn value(&mut self, input: usize) -> Result<Value> {
        let operand = self.operand(input)?;
        self.value_of(operand).map_err(|error| error.within(format_args!("input {:?}", self.node.inputs[input])))
    }

    pub fn value_of(&mut self, operand: Operand) -> Result<Value> {
        let tensor = match operand {
            Operand::Value(value) => return Ok(value),
            Operand::Stored(tensor) => tensor,
            Operand::Past { .. } => bail!(UnsupportedOp, "only GroupQueryAttention can read a cache"),
        };
        let dtype = dtype(tensor.element)?;
        let shape: Vec<usize> = tensor.shape.iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
        let encoding = match dtype {
            DType::F32 => Encoding::F32,
            DType::F16 => Encoding::F16,
            DType::BF16 => Encoding::BF16,
            DType::I32 | DType::I64 => {
                let bytes = tensor
                    .small
                    .ok_or_else(|| error!(UnsupportedOp, "integer constants of {shape:?} are too large for shapes"))?;
                let values = match dtype {
                    DType::I32 => {
                        bytes.as_chunks().0.iter().map(|&int| Dim::int(i32::from_le_bytes(int).into())).collect()
                    }
                    _ => bytes.as_chunks().0.iter().map(|&int| Dim::int(i64::from_le_bytes(int))).collect(),
                };
                return self.literal(&shape, values, dtype);
            }
        };
        let weight = Weight::stored(&tensor.shape, encoding, tensor.data)?;
        self.graph.constant(weight, dtype, shape.into_iter().map(Dim::from).collect())
    }

    pub fn literal(&mut self, shape: &[usize], values: Vec<Dim>, dtype: DType) -> Result<Value> {
        let values = ArrayD::from_shape_vec(shape, values)
            .map_err(|_| error!(InvalidModel, "the shape {shape:?} is invalid"))?;
        self.graph.add(Op::Literal { values, dtype }, &[])
    }

    pub fn stored(&mut self, input: usize) -> Result<Tensor> {
        match self.operand(input)? {
            Operand::Stored(tensor) => Ok(tensor),
            _ => Err(error!(UnsupportedOp, "its input {input} must be an initializer")),
        }
    }

    /// The elements of an input that must be known on the host.
    pub fn dims(&mut self, input: usize) -> Result<Vec<Dim>> {
        let value = self.value(input)?;
        let known = self.graph.literal(value).map(|values| values.iter().cloned().collect());
        known.ok_or_else(|| error!(UnsupportedOp, "its input {input} must follow from shapes and constants"))
    }

    /// A list that newer opsets take as an input, and older ones as an attribute.
    pub fn list(&mut self, input: usize, attribute: &'static str) -> Result<Option<Vec<Dim>>> {
        match self.has(input) {
            true => self.dims(input).map(Some),
            false => Ok(self.ints(attribute)?.map(|ints| ints.iter().copied().map(Dim::int).collect())),
        }
    }

    pub fn attribute(&mut self, name: &'static str) -> Option<&'a Attribute> {
        self.read_attributes.insert(name);
        self.node.attributes.get(name)
    }

    fn typed<T>(&mut self, name: &'static str, pick: impl FnOnce(&'a Attribute) -> Option<T>) -> Result<Option<T>> {
        let wrong = || error!(InvalidModel, "its attribute {name} has the wrong type");
        self.attribute(name).map(|attribute| pick(attribute).ok_or_else(wrong)).transpose()
    }

    pub fn int(&mut self, name: &'static str) -> Result<Option<i64>> {
        self.typed(name, |attribute| if let Attribute::Int(value) = attribute { Some(*value) } else { None })
    }

    pub fn float(&mut self, name: &'static str) -> Result<Option<f32>> {
        self.typed(name, |attribute| if let Attribute::Float(value) = attribute { Some(*value) } else { None })
    }

    pub fn ints(&mut self, name: &'static str) -> Result<Option<&'a [i64]>> {
        self.typed(name, |attribute| if let Attribute::Ints(values) = attribute { Some(&values[..]) } else { None })
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<&'a str>> {
        self.typed(name, |attribute| if let Attribute::Text(text) = attribute { Some(text.as_str()) } else { None })
    }

    /// An attribute that must be there, and be a size.
    pub fn size(&mut self, name: &'static str) -> Result<usize> {
        let size = self.int(name)?.filter(|size| (1..=i32::MAX.into()).contains(size));
        size.map(|size| size as usize)
            .ok_or_else(|| error!(InvalidModel, "its attribute {name} is missing or not a size"))
    }

    /// Accepts an attribute only with its default value.
    pub fn only(&mut self, name: &'static str, supported: i64) -> Result<()> {
        let value = self.int(name)?.unwrap_or(supported);
        ensure!(value == supported, UnsupportedOp, "{name}={value} is not supported; {supported} is");
        Ok(())
    }
}

/// An axis that may count from the end.
pub fn axis(axis: impl Into<Dim>, rank: usize) -> Result<usize> {
    let axis = axis.into();
    let within = axis.as_int().filter(|axis| (-(rank as i64)..rank as i64).contains(axis));
    within
        .map(|axis| axis.rem_euclid(rank as i64) as usize)
        .ok_or_else(|| error!(InvalidModel, "there is no axis {axis:?} among {rank}"))
}
