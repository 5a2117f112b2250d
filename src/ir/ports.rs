//! A graph's inputs and outputs, and their names.

use std::borrow::Cow;
use std::collections::HashSet;
use std::rc::Rc;

use lanecast_base::{Result, ensure};

use crate::{DType, Dim, Graph, Op, Type, Value, names};

pub type Name = Cow<'static, str>;

/// The inputs that a graph was built with. One may still be fed after the passes have found that nothing reads it.
#[derive(Clone, Default, PartialEq)]
pub struct DeclaredInputs {
    names: Rc<HashSet<Name>>,
    /// Those of `input_for` are numbered up to here. A long loop has too many to list.
    numbered: usize,
}

impl DeclaredInputs {
    pub fn check(&self, name: &str) -> Result<()> {
        let is_numbered =
            name.strip_prefix('#').and_then(|it| it.parse().ok()).is_some_and(|it: usize| it < self.numbered);
        ensure!(is_numbered || self.names.contains(name), InvalidArgument, "the graph has no input {name:?}");
        Ok(())
    }
}

impl Graph {
    pub fn input(&mut self, name: impl Into<Name>, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        self.input_stored_as(name, dtype, Type { dtype, shape })
    }

    /// An input that is fed as elements of `stored`, and read as those of `ty`.
    pub fn input_stored_as(&mut self, name: impl Into<Name>, stored: DType, ty: Type) -> Result<Value> {
        let name = name.into();
        Rc::make_mut(&mut self.declared_inputs.names).insert(name.clone());
        self.add(Op::Input { name, ty, stored }, &[])
    }

    /// An input to stand for `value`, which another run computes and hands on. Its name is a new one.
    pub fn input_for(&mut self, value: Value) -> Result<(Name, Value)> {
        let DeclaredInputs { names, numbered } = &mut self.declared_inputs;
        let candidates = (*numbered..).inspect(|number| *numbered = number + 1);
        let name = candidates.map(|it| Name::from(format!("#{it}"))).find(|it| !names.contains(it)).unwrap_or_default();
        let ty = self.ty(value).clone();
        Ok((name.clone(), self.add(Op::Input { name, stored: ty.dtype.widened(), ty }, &[])?))
    }

    pub fn declared_inputs(&self) -> &DeclaredInputs {
        &self.declared_inputs
    }

    /// The name, the type and the stored type of each input that the graph has a node for.
    pub fn input_nodes(&self) -> impl Iterator<Item = (&Name, &Type, DType)> {
        self.nodes.iter().filter_map(|node| match &*node.op {
            Op::Input { name, ty, stored } => Some((name, ty, *stored)),
            _ => None,
        })
    }

    /// Appends a named output.
    pub fn output(&mut self, name: impl Into<Name>, value: Value) {
        self.output_names.resize(self.outputs.len(), Name::default());
        self.output_names.push(name.into());
        self.outputs.push(value);
    }

    /// Names the outputs that it has, from the first.
    pub fn name_outputs(&mut self, names: impl IntoIterator<Item = Name>) {
        self.output_names = names.into_iter().collect();
    }

    /// In the order of `outputs`. An unnamed output has an empty one, or none if it is at the end.
    pub fn output_names(&self) -> &[Name] {
        &self.output_names
    }

    /// The index of the first output that is computed only if a step asks for all: `names::DRAFT` or `names::GRADIENTS`.
    pub fn optional_output(&self) -> Option<usize> {
        self.output_names.iter().position(|name| name == names::DRAFT || name == names::GRADIENTS)
    }

    /// For each node, whether a step that wants no optional output can skip it.
    pub fn optional_nodes(&self) -> Vec<bool> {
        let Some(first) = self.optional_output() else { return vec![false; self.nodes.len()] };
        let mut is_optional = vec![true; self.nodes.len()];
        self.outputs[..first].iter().chain(&self.updates).for_each(|root| is_optional[root.node] = false);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if !is_optional[index] {
                node.inputs.iter().for_each(|input| is_optional[input.node] = false);
            }
        }
        is_optional
    }
}
