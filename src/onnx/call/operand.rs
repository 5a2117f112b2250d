//! What a name in an ONNX graph can stand for.

use lanecast_base::{Result, bail};
use lanecast_io::encoding::Encoding;
use lanecast_io::format::onnx::{self, Dimension, ElementType, TensorProto};
use lanecast_io::weight::Weight;
use lanecast_ir::{DType, Dim, Graph, Storage, Value};

use super::Either;

#[derive(Clone)]
pub enum Operand {
    /// An input that was left out.
    Omitted,
    /// An optional with nothing in it. One with something is that thing.
    Nothing,
    Value(Value),
    /// An initializer. What its bytes mean can depend on the op that reads it.
    Stored(TensorProto),
    Sequence(Vec<Value>),
    Either(Either),
    /// A decoder's cache input whose sizes are left open, so that the op that adds to it must give them.
    Past {
        index: usize,
        shape: Option<Vec<Dimension>>,
        storage: Storage,
    },
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<Option<Value>> for Operand {
    fn from(value: Option<Value>) -> Self {
        value.map_or(Self::Omitted, Self::Value)
    }
}

pub fn dtype(element: ElementType) -> Result<DType> {
    use DType::*;
    Ok(match element.0 {
        1 => F32,
        2 => U8,
        3 => I8,
        4 => U16,
        5 => I16,
        6 => I32,
        7 => I64,
        9 => Bool,
        10 => F16,
        11 => F64,
        12 => U32,
        13 => U64,
        16 => BF16,
        _ => bail!(UnsupportedWeightFormat, "tensors of {element} are not supported here"),
    })
}

impl Operand {
    pub fn values(&self) -> &[Value] {
        match self {
            Self::Value(value) | Self::Either(Either { flag: value, .. }) => std::slice::from_ref(value),
            Self::Sequence(values) => values,
            _ => &[],
        }
    }

    pub fn value(self, graph: &mut Graph) -> Result<Value> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Stored(tensor) => constant(graph, tensor),
            Self::Either(either) => {
                either.value(graph).unwrap_or_else(|| bail!(UnsupportedOp, "its shape depends on a branch"))
            }
            Self::Omitted | Self::Nothing => bail!(InvalidModel, "it is missing"),
            Self::Sequence(_) => bail!(InvalidModel, "it is a sequence, where a tensor is needed"),
            Self::Past { .. } => {
                bail!(UnsupportedOp, "in a decoder, only an attention op or a Concat can read a cache of open sizes")
            }
        }
    }
}

fn constant(graph: &mut Graph, tensor: TensorProto) -> Result<Value> {
    let dtype = dtype(tensor.element)?;
    let shape: Vec<usize> = tensor.shape.iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
    if let Some(bytes) = &tensor.small {
        return graph.numbers(dtype, &shape, dtype.decode(bytes));
    }
    let encoding = match dtype {
        DType::F32 => Encoding::F32,
        DType::F16 => Encoding::F16,
        DType::BF16 => Encoding::BF16,
        _ => Encoding::Raw(dtype.bytes()),
    };
    let weight = Weight::stored(&tensor.shape, encoding, tensor.data)?;
    graph.constant(weight, dtype, shape.into_iter().map(Dim::from).collect())
}

/// How an op with subgraphs wants them run: each repeat in turn, and then `finish` on their results.
pub struct Flow<'a> {
    pub repeats: Vec<LoopFlow<'a>>,
    pub finish: Box<Finish<'a>>,
}

pub type Finish<'a> = dyn FnOnce(&mut Graph, Vec<Repeated>) -> Result<Vec<Operand>> + 'a;
pub type Slices = dyn Fn(&mut Graph, Trip) -> Result<Vec<Value>>;

#[derive(Clone, Copy)]
pub enum Trip {
    /// Of a loop that is unrolled.
    Known(usize),
    /// An I32.
    Counted(Value),
}

/// A body takes what is carried and then a trip's slices. It gives what is carried on, and then
/// what is collected.
pub struct LoopFlow<'a> {
    pub body: &'a onnx::GraphProto,
    pub trips: usize,
    /// Whether the body first takes the trip's number and a condition, and first gives a condition.
    pub is_loop: bool,
    pub carried: Vec<Operand>,
    pub slices: Box<Slices>,
}

#[derive(Default)]
pub struct Repeated {
    pub carried: Vec<Operand>,
    /// For each such output, its value in each trip.
    pub collected: Vec<Vec<Operand>>,
    /// Of the trips before those, or of all that were not unrolled: each with its trips along a new first axis.
    pub stacks: Vec<Value>,
    /// After no trip: what one would have collected, if that could be told.
    pub examples: Vec<Operand>,
}

impl Repeated {
    /// Moves what has been collected to the end of the stacks.
    pub fn stack_collected(&mut self, graph: &mut Graph) -> Result<()> {
        let mut stacks = Vec::new();
        for trips in self.collected.iter_mut().filter(|trips| !trips.is_empty()) {
            let trips = trips.drain(..).map(|trip| trip.value(graph)).collect::<Result<Vec<_>>>()?;
            stacks.push(graph.stack(&trips, 0)?);
        }
        self.append(graph, stacks)
    }

    pub fn append(&mut self, graph: &mut Graph, stacks: Vec<Value>) -> Result<()> {
        for (index, later) in stacks.into_iter().enumerate() {
            match self.stacks.get_mut(index) {
                Some(stack) => *stack = graph.concat(&[*stack, later], 0)?,
                None => self.stacks.push(later),
            }
        }
        Ok(())
    }
}
