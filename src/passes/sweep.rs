//! One visit of a rule to every node, and the questions that a rule may ask.

use std::collections::HashMap;

use super::Rule;
use crate::error::{Error, Result, error};
use crate::graph::{DType, Expr, Formula, Graph, Op, Value, broadcast};

pub struct Sweep {
    /// A rule adds nodes to it. The nodes they replace stay until the sweep ends.
    pub graph: Graph,
    users: Users,
    replacements: HashMap<Value, Value>,
    failure: Option<Error>,
}

/// For each value, the nodes that read it, each by its first output; `None` is the graph's caller.
pub struct Users(HashMap<Value, Vec<Option<Value>>>);

impl Users {
    pub fn new(graph: &Graph) -> Self {
        let mut users: HashMap<_, Vec<_>> = HashMap::new();
        for (node, definition) in graph.nodes().iter().enumerate() {
            definition
                .inputs
                .iter()
                .for_each(|&input| users.entry(input).or_default().push(Some(Value { node, port: 0 })));
        }
        graph.roots().for_each(|root| users.entry(root).or_default().push(None));
        Self(users)
    }

    pub fn of(&self, value: Value) -> &[Option<Value>] {
        self.0.get(&value).map_or(&[], Vec::as_slice)
    }
}

impl Sweep {
    /// Returns the new graph, and whether the rule fired.
    pub fn run(graph: Graph, rule: Rule) -> Result<(Graph, bool)> {
        let mut sweep = Self { users: Users::new(&graph), graph, replacements: HashMap::new(), failure: None };
        for node in 0..sweep.graph.nodes().len() {
            let value = Value { node, port: 0 };
            if !sweep.is_replaced(value) {
                rule(&mut sweep, value);
            }
        }
        match (sweep.failure, sweep.replacements.is_empty()) {
            (Some(failure), _) => Err(failure),
            (None, true) => Ok((sweep.graph, false)),
            (None, false) => Ok((sweep.graph.rebuild(&sweep.replacements)?, true)),
        }
    }

    pub fn users(&self, value: Value) -> impl Iterator<Item = Value> {
        self.users.of(value).iter().flatten().copied()
    }

    /// Whether one node reads the value and it is no output, so that fusing it away saves its work.
    pub fn is_private(&self, value: Value) -> bool {
        matches!(self.users.of(value), [Some(_)])
    }

    pub fn is_replaced(&self, value: Value) -> bool {
        self.replacements.contains_key(&value)
    }

    /// The inputs of the node that makes `value`, if its op passes the test.
    pub fn operands<const N: usize>(&self, value: Value, test: impl Fn(&Op) -> bool) -> Option<[Value; N]> {
        self.graph.inputs(value).try_into().ok().filter(|_| test(self.graph.op(value)))
    }

    /// The inputs of a map of floats that is this function of them and nothing else.
    pub fn map_operands<const N: usize>(&self, value: Value, wanted: fn([Value; N]) -> Expr) -> Option<[Value; N]> {
        let operands = self.operands(value, |op| matches!(op, Op::Map { .. }))?;
        let Op::Map { formula, ty } = self.graph.op(value) else { return None };
        let shapes = operands.map(|operand| self.graph.shape(operand));
        let same = operands.iter().all(|&operand| self.graph.dtype(operand) == ty.dtype)
            && *formula == Formula::of([DType::F32; N], DType::F32, wanted).ok()?
            && ty.shape == broadcast(&shapes).ok()?;
        same.then_some(operands)
    }

    /// The factors of a product, in both orders.
    pub fn factors(&self, value: Value) -> Option<[[Value; 2]; 2]> {
        self.map_operands(value, |[a, b]| a * b).map(|[a, b]| [[a, b], [b, a]])
    }

    /// Replaces each of `old` with the value that `build` makes for it.
    pub fn replace<const N: usize>(
        &mut self,
        old: [Value; N],
        build: impl FnOnce(&mut Graph) -> Result<[Value; N]>,
    ) -> Option<()> {
        match build(&mut self.graph) {
            Ok(new) if old.map(|old| self.graph.ty(old)) == new.map(|new| self.graph.ty(new)) => {
                self.replacements.extend(old.into_iter().zip(new).filter(|(old, new)| old != new));
            }
            Ok(_) => self.failure = Some(error!(Internal, "it changed the type of {:?}", self.graph.op(old[0]))),
            Err(failure) => self.failure = Some(failure),
        }
        Some(())
    }
}
