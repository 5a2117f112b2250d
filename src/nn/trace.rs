//! Records a graph while a model's function runs.
//!
//! The graph belongs to the thread for that time, as in JAX. So a [`Value`] is `Copy` and has no lifetime, and
//! `x + y` needs no third operand.

use std::cell::RefCell;

use lanecast_base::{Error, Result};
use lanecast_ir::{self as ir, DType, Dim, Expr, Graph, Name, Number, Op, Reducer, Type};

use crate::Value;

#[derive(Default)]
struct TraceState {
    graph: Graph,
    /// An operator cannot return its error, so the next call that can does.
    failure: Option<Error>,
}

thread_local! {
    static CURRENT: RefCell<TraceState> = RefCell::default();
}

/// Adds what `model` computes to `graph`. A [`Value`] means nothing outside the call that made it.
pub fn trace(graph: Graph, model: impl FnOnce() -> Result<()>) -> Result<Graph> {
    trace_with(graph, model).map(|(graph, ())| graph)
}

/// As [`trace`], and with what `model` returns, such as the [`id`](Value::id)s of values to build on later.
pub fn trace_with<T>(graph: Graph, model: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
    let outer = CURRENT.replace(TraceState { graph, failure: None });
    let result = model();
    let TraceState { graph, failure } = CURRENT.replace(outer);
    failure.map_or(result, Err).map(|returned| (graph, returned))
}

/// For what the kit lacks: adds nodes to the graph itself. `add` must not call the kit, nor ask a [`Value`] for more
/// than its [`id`](Value::id).
pub fn with_graph(add: impl FnOnce(&mut Graph) -> Result<ir::Value>) -> Result<Value> {
    CURRENT.with_borrow_mut(|trace| trace.graph().and_then(add)).map(Value::from)
}

impl TraceState {
    fn graph(&mut self) -> Result<&mut Graph> {
        self.failure.clone().map_or(Ok(&mut self.graph), Err)
    }
}

pub(crate) fn type_of(value: Value) -> Type {
    CURRENT.with_borrow(|trace| trace.graph.ty(value.id()).clone())
}

/// How many nodes the graph has so far.
pub fn node_count() -> usize {
    CURRENT.with_borrow(|trace| trace.graph.nodes().len())
}

/// As [`map`], for an operator. If that fails, `stand_in` takes the result's place until the error is returned.
pub(crate) fn map_or_defer(expr: Expr, stand_in: Value) -> Value {
    map(expr).unwrap_or_else(|error| {
        CURRENT.with_borrow_mut(|trace| trace.failure = Some(error));
        stand_in
    })
}

/// The graph's input of this name. Asking twice gives the same value.
pub fn input(name: impl Into<Name>, dtype: DType, shape: &[Dim]) -> Result<Value> {
    with_graph(|graph| graph.input(name, dtype, shape.to_vec()))
}

/// Makes `value` the graph's next output.
pub fn output(name: impl Into<Name>, value: Value) {
    CURRENT.with_borrow_mut(|trace| trace.graph.output(name, value.id()));
}

/// Any op of the IR.
pub fn op(op: Op, inputs: &[Value]) -> Result<Value> {
    let inputs: Vec<_> = inputs.iter().map(|input| input.id()).collect();
    with_graph(|graph| graph.add(op, &inputs))
}

/// A formula as one elementwise op, with the type of its first value: `map(x.tanh() * 2.0)`.
pub fn map(expr: Expr) -> Result<Value> {
    with_graph(|graph| graph.map(expr))
}

/// As [`map`], with a type of its own.
pub fn map_to(dtype: DType, expr: Expr) -> Result<Value> {
    with_graph(|graph| graph.map_to(dtype, expr))
}

/// `expr` at each position of `shape`, which it knows as `Expr::index(axis)`.
pub fn tabulate(dtype: DType, shape: &[Dim], expr: Expr) -> Result<Value> {
    with_graph(|graph| graph.tabulate(dtype, shape, expr))
}

/// `expr` at each position of `shape` followed by `over`, reduced over the latter.
pub fn reduce(reducer: Reducer, shape: &[Dim], over: &[Dim], expr: Expr) -> Result<Value> {
    with_graph(|graph| graph.reduce(reducer, DType::F32, [shape, over], expr))
}

/// Numbers that the host knows.
pub fn numbers(dtype: DType, shape: &[usize], values: Vec<Number>) -> Result<Value> {
    with_graph(|graph| graph.numbers(dtype, shape, values))
}

pub fn concat(parts: &[Value], axis: usize) -> Result<Value> {
    op(Op::Concat { axis }, parts)
}

/// Floats that start as zeros and last from step to step. The next call of [`update`] gives their next value.
pub fn recurrent_state(shape: &[Dim]) -> Result<Value> {
    let ty = Type { dtype: DType::F32, shape: shape.to_vec() };
    with_graph(|graph| graph.add(Op::Recurrent { index: graph.updates.len(), ty }, &[]))
}

/// Makes `next` what the latest state holds in the next step.
pub fn update(next: Value) {
    CURRENT.with_borrow_mut(|trace| trace.graph.updates.push(next.id()));
}

#[test]
fn an_operator_that_fails_fails_the_trace() {
    let traced = trace(Graph::default(), || {
        let narrow = input("narrow", DType::F32, &[2.into()])?;
        let wide = input("wide", DType::F32, &[3.into()])?;
        output("sum", narrow + wide);
        Ok(())
    });
    assert!(traced.is_err_and(|error| error.code == lanecast_base::Code::InvalidModel));
}
