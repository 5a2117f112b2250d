//! The parts of an ONNX file that the importer needs. Field numbers are those of `onnx.proto`.

mod tensor;
mod wire;

use std::collections::HashMap;

use crate::error::{Result, error};
use crate::source::{Location, Reader};
pub use tensor::{ElementType, Tensor};
use wire::Field::{Number, Until};
use wire::Wire;

#[derive(Default)]
pub struct Model {
    pub nodes: Vec<Node>,
    pub initializers: HashMap<String, Tensor>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Default)]
pub struct Node {
    pub name: String,
    pub domain: String,
    pub op: String,
    /// An empty name stands for an omitted input or output.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: HashMap<String, Attribute>,
}

pub enum Attribute {
    Int(i64),
    Float(f32),
    Ints(Vec<i64>),
    Text(String),
    Tensor(Tensor),
    /// A kind that no supported op takes.
    Other,
}

/// An input or output of the graph.
#[derive(Default)]
pub struct Port {
    pub name: String,
    pub element: ElementType,
    /// `None` for an axis of varying size.
    pub shape: Vec<Option<i64>>,
}

pub async fn read(location: &Location, path: &str) -> Result<Model> {
    let file = location.require(path).await?;
    let mut parser = Parser { wire: Wire(Reader::new(file.clone())), location, path };
    let mut model = None;
    while let Some(field) = parser.wire.next(file.size()).await? {
        match field {
            (7, Until(end)) => model = Some(parser.graph(end).await?),
            (_, other) => parser.wire.skip(other)?,
        }
    }
    model.ok_or_else(|| error!(TruncatedFile, "{} is truncated: it ends before its ONNX graph", file.name()))
}

struct Parser<'a> {
    wire: Wire,
    location: &'a Location,
    path: &'a str,
}

impl Parser<'_> {
    async fn graph(&mut self, end: u64) -> Result<Model> {
        let mut model = Model::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => model.nodes.push(self.node(end).await?),
                (5, Until(end)) => model.initializers.extend([self.tensor(end).await?]),
                (11, Until(end)) => model.inputs.push(self.port(end).await?),
                (12, Until(end)) => model.outputs.push(self.port(end).await?),
                (_, other) => self.wire.skip(other)?,
            }
        }
        // Old writers list the initializers among the inputs.
        model.inputs.retain(|input| !model.initializers.contains_key(&input.name));
        Ok(model)
    }

    async fn node(&mut self, end: u64) -> Result<Node> {
        let mut node = Node::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => node.inputs.push(self.wire.text(end).await?),
                (2, Until(end)) => node.outputs.push(self.wire.text(end).await?),
                (3, Until(end)) => node.name = self.wire.text(end).await?,
                (4, Until(end)) => node.op = self.wire.text(end).await?,
                (5, Until(end)) => node.attributes.extend([self.attribute(end).await?]),
                (7, Until(end)) => node.domain = self.wire.text(end).await?,
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(node)
    }

    async fn attribute(&mut self, end: u64) -> Result<(String, Attribute)> {
        let (mut name, mut value, mut kind, mut ints) = (String::new(), None, 0, Vec::new());
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => name = self.wire.text(end).await?,
                (2, Number(bits)) => value = Some(Attribute::Float(f32::from_bits(bits as u32))),
                (3, Number(bits)) => value = Some(Attribute::Int(bits.cast_signed())),
                (4, Until(end)) => value = Some(Attribute::Text(self.wire.text(end).await?)),
                (5, Until(end)) => value = Some(Attribute::Tensor(self.tensor(end).await?.1)),
                (8, list) => self.wire.integers(list, &mut ints).await?,
                (20, Number(number)) => kind = number,
                (_, other) => self.wire.skip(other)?,
            }
        }
        // A writer may leave out a value that is zero or empty.
        let zero = match kind {
            1 => Attribute::Float(0.0),
            2 => Attribute::Int(0),
            7 => Attribute::Ints(ints),
            _ => Attribute::Other,
        };
        Ok((name, value.unwrap_or(zero)))
    }

    async fn port(&mut self, end: u64) -> Result<Port> {
        let mut port = Port::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => port.name = self.wire.text(end).await?,
                (2, Until(end)) => self.port_type(end, &mut port).await?,
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(port)
    }

    async fn port_type(&mut self, end: u64, port: &mut Port) -> Result<()> {
        while let Some(tensor_end) = self.next_message(1, end).await? {
            while let Some(field) = self.wire.next(tensor_end).await? {
                match field {
                    (1, Number(element)) => port.element = ElementType(element),
                    (2, Until(shape_end)) => {
                        while let Some(axis_end) = self.next_message(1, shape_end).await? {
                            port.shape.push(self.axis(axis_end).await?);
                        }
                    }
                    (_, other) => self.wire.skip(other)?,
                }
            }
        }
        Ok(())
    }

    async fn axis(&mut self, end: u64) -> Result<Option<i64>> {
        let mut size = None;
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Number(number)) => size = Some(number.cast_signed()).filter(|&size| size >= 0),
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(size)
    }

    /// Enters the next message with this field number, and returns its end.
    async fn next_message(&mut self, wanted: u64, end: u64) -> Result<Option<u64>> {
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (number, Until(end)) if number == wanted => return Ok(Some(end)),
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(None)
    }
}
