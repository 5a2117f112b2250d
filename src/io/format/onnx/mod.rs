//! The parts of an ONNX file that the importer needs. Field numbers are those of `onnx.proto`.

mod order;
mod port;
mod tensor;
mod wire;

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::{Result, bail, ensure, error};
pub use port::{Dimension, ValueInfo};
pub use tensor::{Declared, ElementType, TensorId, TensorProto};
use wire::Field::{self, Number, Until};
use wire::Wire;

use crate::source::{File, HeaderReader};

/// How deep graphs may lie in one another. It bounds the stack.
pub const MAX_NESTING: usize = 32;

/// Nodes, tensors, ports and functions, in all.
const MAX_PARTS: u64 = 1 << 19;
const MAX_RANK: u64 = 32;

/// The version of each domain. The standard one is `""`.
pub type Opsets = HashMap<String, i64>;

pub type Attributes = HashMap<String, Attribute>;

#[derive(Default)]
pub struct OnnxHeader {
    pub graph: GraphProto,
    pub opsets: Opsets,
    pub functions: Vec<FunctionProto>,
    /// Of all graphs. No external file has been opened for them yet.
    pub tensors: Vec<Declared>,
    path: String,
}

#[derive(Default)]
pub struct GraphProto {
    /// Each follows those that make its inputs.
    pub nodes: Vec<NodeProto>,
    pub initializers: HashMap<String, TensorId>,
    /// One that is also an initializer has that as its default.
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    /// The names that it reads from the graphs around it.
    captures: Vec<String>,
}

#[derive(Default)]
pub struct FunctionProto {
    pub domain: String,
    pub name: String,
    pub overload: String,
    pub body: GraphProto,
    pub parameters: Vec<String>,
    pub defaults: Attributes,
    pub opsets: Opsets,
}

#[derive(Default)]
pub struct NodeProto {
    pub name: String,
    pub domain: String,
    pub op: String,
    pub overload: String,
    /// An empty name stands for an omitted input or output.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Attributes,
    /// The names of its graph that nothing reads after it.
    pub last_reads: Vec<String>,
}

pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(TensorId),
    Graph(GraphProto),
    /// In a function: whatever its caller gave for this parameter.
    Reference(String),
    /// A kind that no supported op takes.
    Other,
}

impl NodeProto {
    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attributes
            .values()
            .filter_map(|value| if let Attribute::Graph(graph) = value { Some(graph) } else { None })
    }

    /// Its name or, since many have none, that of its first output.
    pub fn label(&self) -> &str {
        self.outputs.iter().fold(&self.name, |label, output| if label.is_empty() { output } else { label })
    }
}

pub async fn read(file: Rc<dyn File>, path: &str) -> Result<OnnxHeader> {
    let wire = Wire::new(HeaderReader::new(file.clone()));
    let mut parser = Parser { wire, tensors: Vec::new(), parts: 0, depth: 0 };
    let mut header = OnnxHeader { path: path.into(), ..OnnxHeader::default() };
    let mut graph = None;
    while let Some(field) = parser.wire.next(file.size()).await? {
        match field {
            (7, Until(end)) => graph = Some(parser.graph(end).await?),
            (8, Until(end)) => header.opsets.extend([parser.opset(end).await?]),
            (25, Until(end)) => header.functions.push(parser.function(end).await?),
            (_, other) => parser.wire.skip(other)?,
        }
    }
    let graph =
        graph.ok_or_else(|| error!(TruncatedFile, "{} is truncated: it ends before its ONNX graph", file.name()))?;
    ensure!(!header.opsets.is_empty(), TruncatedFile, "{} is truncated: it ends before its opsets", file.name());
    graph.check_closed()?;
    Ok(OnnxHeader { graph, tensors: parser.tensors, ..header })
}

struct Parser {
    wire: Wire,
    tensors: Vec<Declared>,
    parts: u64,
    depth: usize,
}

impl Parser {
    fn count_part(&mut self) -> Result<()> {
        self.parts += 1;
        self.wire.within(self.parts, MAX_PARTS, "nodes, tensors, ports and functions")
    }

    async fn graph(&mut self, end: u64) -> Result<GraphProto> {
        self.depth += 1;
        ensure!(self.depth <= MAX_NESTING, InvalidModel, "graphs are nested more than {MAX_NESTING} deep");
        let mut graph = GraphProto::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => graph.nodes.push(self.node(end).await?),
                (5, Until(end)) => {
                    let id = self.tensor(end).await?;
                    graph.initializers.insert(self.tensors[id.0].name.clone(), id);
                }
                (11, Until(end)) => graph.inputs.push(self.port(end).await?),
                (12, Until(end)) => graph.outputs.push(self.port(end).await?),
                (15, _) => bail!(UnsupportedWeightFormat, "sparse initializers are not supported; save them dense"),
                (_, other) => self.wire.skip(other)?,
            }
        }
        self.depth -= 1;
        graph.ordered()
    }

    async fn function(&mut self, end: u64) -> Result<FunctionProto> {
        self.count_part()?;
        let mut function = FunctionProto::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => function.name = self.wire.text(end).await?,
                (4, Until(end)) => function.body.inputs.push(ValueInfo::named(self.wire.text(end).await?)),
                (5, Until(end)) => function.body.outputs.push(ValueInfo::named(self.wire.text(end).await?)),
                (6, Until(end)) => function.parameters.push(self.wire.text(end).await?),
                (7, Until(end)) => function.body.nodes.push(self.node(end).await?),
                (9, Until(end)) => function.opsets.extend([self.opset(end).await?]),
                (10, Until(end)) => function.domain = self.domain(end).await?,
                (11, Until(end)) => function.defaults.extend([self.attribute(end).await?]),
                (13, Until(end)) => function.overload = self.wire.text(end).await?,
                (_, other) => self.wire.skip(other)?,
            }
        }
        let body = function.body.ordered().and_then(|body| body.check_closed().map(|()| body));
        Ok(FunctionProto {
            body: body.map_err(|error| error.within(format_args!("function {}", function.name)))?,
            ..function
        })
    }

    async fn opset(&mut self, end: u64) -> Result<(String, i64)> {
        let mut opset = (String::new(), 0);
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => opset.0 = self.domain(end).await?,
                (2, Number(version)) => opset.1 = version.cast_signed(),
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(opset)
    }

    async fn domain(&mut self, end: u64) -> Result<String> {
        Ok(Some(self.wire.text(end).await?).filter(|domain| domain != "ai.onnx").unwrap_or_default())
    }

    async fn node(&mut self, end: u64) -> Result<NodeProto> {
        self.count_part()?;
        let mut node = NodeProto::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => node.inputs.push(self.wire.text(end).await?),
                (2, Until(end)) => node.outputs.push(self.wire.text(end).await?),
                (3, Until(end)) => node.name = self.wire.text(end).await?,
                (4, Until(end)) => node.op = self.wire.text(end).await?,
                (5, Until(end)) => node.attributes.extend([self.attribute(end).await?]),
                (7, Until(end)) => node.domain = self.domain(end).await?,
                (8, Until(end)) => node.overload = self.wire.text(end).await?,
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(node)
    }

    async fn attribute(&mut self, end: u64) -> Result<(String, Attribute)> {
        let mut name = String::new();
        let mut value = None;
        let mut kind = 0;
        let mut ints = Vec::new();
        let mut floats = Vec::new();
        let mut texts = Vec::new();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => name = self.wire.text(end).await?,
                (2, Number(bits)) => value = Some(Attribute::Float(f32::from_bits(bits as u32))),
                (3, Number(bits)) => value = Some(Attribute::Int(bits.cast_signed())),
                (4, Until(end)) => value = Some(Attribute::Text(self.wire.text(end).await?)),
                (5, Until(end)) => value = Some(Attribute::Tensor(self.tensor(end).await?)),
                (6, Until(end)) => value = Some(Attribute::Graph(Box::pin(self.graph(end)).await?)),
                (7, list) => self.floats(list, &mut floats).await?,
                (8, list) => self.wire.integers(list, &mut ints).await?,
                (9, Until(end)) => texts.push(self.wire.text(end).await?),
                (20, Number(number)) => kind = number,
                (21, Until(end)) => {
                    let parameter = Some(self.wire.text(end).await?).filter(|parameter| !parameter.is_empty());
                    value = parameter.map(Attribute::Reference).or(value);
                }
                (_, other) => self.wire.skip(other)?,
            }
        }
        // A writer may leave out a value that is zero or empty.
        let zero = match kind {
            1 => Attribute::Float(0.0),
            2 => Attribute::Int(0),
            3 => Attribute::Text(String::new()),
            6 => Attribute::Floats(floats),
            7 => Attribute::Ints(ints),
            8 => Attribute::Texts(texts),
            _ => Attribute::Other,
        };
        Ok((name, value.unwrap_or(zero)))
    }

    /// Adds one float of a repeated field, or all of a packed one.
    async fn floats(&mut self, field: Field, list: &mut Vec<f32>) -> Result<()> {
        match field {
            Number(bits) => list.push(f32::from_bits(bits as u32)),
            Until(end) => list.extend(self.wire.bytes(end).await?.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x))),
        }
        Ok(())
    }
}
