//! Walks an ONNX graph once, for inputs of given shapes, and leaves a flat graph of the IR.
//!
//! Functions are inlined, a branch is chosen, and a loop is unrolled unless it can be `rolled`. When an op needs the
//! elements of a value on the host, and they do not follow from shapes and constants, an `Evaluator` runs the graph so
//! far, and the op is lowered again.

mod rolled;

use std::collections::HashMap;

use async_trait::async_trait;
use lanecast_base::{Error, Result, bail, ensure, error};
use lanecast_io::format::onnx::{self, Attribute, FunctionProto, MAX_NESTING, NodeProto, Opsets};
use lanecast_ir::{DType, Dim, Graph, Numbers, Value};

use super::call::{Call, Check, Flow, ImportState, LoopFlow, Operand, Repeated, Trip};
use super::{OnnxFile, ops};

/// Ends loops and functions that multiply without adding to the graph, which has a limit of its own. A node or a
/// trip costs `CALL`, and what it copies costs more.
const MAX_WORK: usize = CALL << 22;
const CALL: usize = 16;

/// How often one import may run the graph so far, and how many elements it may read then.
const MAX_READBACKS: usize = 1 << 14;
const MAX_READ_BACK: usize = 1 << 18;

/// The trips of a loop with a condition that are unrolled before it goes on in spans. Those need readbacks, so they
/// wait longer where the condition itself needs none.
const UNROLLED_WITH_READBACKS: usize = 32;
const UNROLLED: usize = 1024;

const MOST_COLLECTED: usize = 64;

#[async_trait(?Send)]
pub trait Evaluator {
    /// The elements of `wanted`. Of all computed so far, only `live` will be read again.
    /// It may take `checks` and settle them.
    async fn evaluate(
        &mut self,
        graph: &mut Graph,
        wanted: Value,
        live: &[Value],
        checks: &mut Vec<Check>,
    ) -> Result<Numbers>;
}

pub struct Imported {
    /// With its outputs set.
    pub graph: Graph,
    pub checks: Vec<Check>,
    /// What chooses between constants on the device.
    pub flags: Vec<Value>,
}

/// What the nodes of a function, or of the model, see of it.
#[derive(Clone, Copy)]
struct GraphFrame<'f, 'a> {
    opsets: &'a Opsets,
    arguments: &'f HashMap<&'a str, &'a Attribute>,
    depth: usize,
}

pub struct Importer<'a> {
    shared: ImportState<'a>,
    evaluator: Option<&'a mut dyn Evaluator>,
    /// The names of each graph that has been entered, innermost last.
    scopes: Vec<HashMap<&'a str, Operand>>,
    /// What each loop that has been entered holds between its trips.
    loops: Vec<Repeated>,
    is_rolling: bool,
    work: usize,
    readbacks: usize,
}

impl<'a> Importer<'a> {
    /// `entropy` seeds the random ops that name no seed.
    pub fn new(model: &'a OnnxFile, graph: Graph, evaluator: Option<&'a mut dyn Evaluator>, entropy: u32) -> Self {
        let shared = ImportState {
            model,
            graph,
            known: HashMap::new(),
            checks: Vec::new(),
            flags: Vec::new(),
            calls: 0,
            entropy,
        };
        Self { shared, evaluator, scopes: Vec::new(), loops: Vec::new(), is_rolling: false, work: 0, readbacks: 0 }
    }

    /// `inputs` has a value for each input of the model, or `None` to take its default.
    pub async fn import(self, inputs: Vec<Option<Value>>, outputs: &[usize]) -> Result<Imported> {
        self.import_operands(inputs.into_iter().map(|input| input.map(Operand::Value)).collect(), outputs).await
    }

    pub async fn import_operands(mut self, inputs: Vec<Option<Operand>>, outputs: &[usize]) -> Result<Imported> {
        let header = &*self.shared.model.header;
        let frame = GraphFrame { opsets: &header.opsets, arguments: &HashMap::new(), depth: 0 };
        let results = self.graph(&header.graph, inputs, frame).await?;
        let ImportState { mut graph, checks, flags, .. } = self.shared;
        for &output in outputs {
            let value = results[output].clone().value(&mut graph);
            let name = &header.graph.outputs[output].name;
            graph.outputs.push(value.map_err(|error| error.within(format_args!("output {name:?}")))?);
        }
        Ok(Imported { graph, checks, flags })
    }

    async fn graph(
        &mut self,
        graph: &'a onnx::GraphProto,
        inputs: Vec<Option<Operand>>,
        frame: GraphFrame<'_, 'a>,
    ) -> Result<Vec<Operand>> {
        ensure!(
            frame.depth < MAX_NESTING,
            InvalidModel,
            "functions and subgraphs are nested more than {MAX_NESTING} deep"
        );
        let given = inputs.len();
        let declared = graph.inputs.len();
        ensure!(given <= declared, InvalidModel, "its graph takes {declared} inputs, not {given}");
        self.spend(declared + graph.initializers.len() + graph.outputs.len())?;
        let tensors = &self.shared.model.tensors;
        let mut scope: HashMap<_, _> = graph.inputs.iter().map(|port| (port.name.as_str(), Operand::Omitted)).collect();
        scope.extend(
            graph.initializers.iter().map(|(name, id)| (name.as_str(), Operand::Stored(tensors[id.0].clone()))),
        );
        scope.extend(graph.inputs.iter().zip(inputs).filter_map(|(port, input)| Some((port.name.as_str(), input?))));
        self.scopes.push(scope);
        let walk = async {
            for node in &graph.nodes {
                let place = |error: Error| error.within(format_args!("node {:?} ({})", node.label(), node.op));
                self.node(node, GraphFrame { depth: frame.depth + 1, ..frame }).await.map_err(place)?;
            }
            let mut outputs: Vec<_> =
                graph.outputs.iter().map(|port| self.operand(&port.name)).collect::<Result<_>>()?;
            for output in &mut outputs {
                if let Operand::Either(either) = *output
                    && either.value(&mut self.shared.graph).is_none()
                {
                    *output = either.chosen(self.holds(Some(either.flag.into())).await?).into();
                }
            }
            Ok(outputs)
        };
        let outputs = walk.await;
        self.scopes.pop();
        outputs
    }

    fn operand(&mut self, name: &str) -> Result<Operand> {
        let operand = self.scopes.iter().rev().find_map(|scope| scope.get(name)).cloned().unwrap_or(Operand::Omitted);
        self.spend(1 + operand.values().len() / CALL).map(|()| operand)
    }

    async fn node(&mut self, node: &'a NodeProto, frame: GraphFrame<'_, 'a>) -> Result<()> {
        self.count_call()?;
        let inputs: Vec<_> = node.inputs.iter().map(|name| self.operand(name)).collect::<Result<_>>()?;
        let attributes = node.attributes.iter().filter_map(|(name, value)| match value {
            Attribute::Reference(parameter) => Some((name.as_str(), *frame.arguments.get(parameter.as_str())?)),
            _ => Some((name.as_str(), value)),
        });
        let outputs = match self.shared.model.header.function_for(node) {
            Some(function) => Box::pin(self.function(function, inputs, attributes.collect(), frame)).await?,
            None => self.operator(node, &inputs, &attributes.collect(), frame).await?,
        };
        let Some(scope) = self.scopes.last_mut() else { return Ok(()) };
        self.shared.flags.extend(
            outputs
                .iter()
                .flat_map(|output| if let Operand::Either(either) = output { Some(either.flag) } else { None }),
        );
        let mut outputs = outputs.into_iter();
        for (index, name) in node.outputs.iter().enumerate() {
            match outputs.next() {
                _ if name.is_empty() => {}
                // Exports name outputs for training, and never read them.
                None | Some(Operand::Omitted) if !node.last_reads.contains(name) => {
                    bail!(UnsupportedOp, "its output {index} ({name:?}) is not supported")
                }
                operand => scope.extend(operand.map(|operand| (name.as_str(), operand))),
            }
        }
        node.last_reads.iter().for_each(|name| _ = scope.remove(name.as_str()));
        Ok(())
    }

    fn count_call(&mut self) -> Result<()> {
        self.shared.calls += 1;
        self.spend(CALL)
    }

    fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        ensure!(
            self.work <= MAX_WORK,
            OutOfMemory,
            "with its loops unrolled and its functions inlined, the graph takes more work than {} nodes",
            MAX_WORK / CALL
        );
        Ok(())
    }

    async fn function(
        &mut self,
        function: &'a FunctionProto,
        inputs: Vec<Operand>,
        mut arguments: HashMap<&'a str, &'a Attribute>,
        frame: GraphFrame<'_, 'a>,
    ) -> Result<Vec<Operand>> {
        let is_declared =
            |name: &str| function.parameters.iter().chain(function.defaults.keys()).any(|own| own == name);
        if let Some(name) = arguments.keys().filter(|name| !is_declared(name)).min() {
            bail!(UnsupportedOp, "its function has no attribute {name}");
        }
        function.defaults.iter().for_each(|(name, value)| _ = arguments.entry(name).or_insert(value));
        let frame = GraphFrame { opsets: &function.opsets, arguments: &arguments, ..frame };
        self.graph(&function.body, inputs.into_iter().map(Some).collect(), frame).await
    }

    async fn operator(
        &mut self,
        node: &'a NodeProto,
        inputs: &[Operand],
        attributes: &HashMap<&'a str, &'a Attribute>,
        frame: GraphFrame<'_, 'a>,
    ) -> Result<Vec<Operand>> {
        let opset = frame.opsets.get(&node.domain).or(self.shared.model.header.opsets.get(&node.domain)).copied();
        let operator = ops::find(node, opset).ok_or_else(|| error!(UnsupportedOp, "it is not supported"))?;
        loop {
            let mut call = Call::new(&mut self.shared, node, opset.unwrap_or(0), inputs.to_vec(), attributes.clone());
            match ((operator.lower)(&mut call), call.needs) {
                (Err(_), Some(wanted)) => {
                    let kept = call.kept;
                    self.resolve(wanted, kept).await?;
                }
                (outputs, _) => {
                    let outputs = outputs?;
                    let Some(flow) = call.finish()? else { return Ok(outputs) };
                    return Box::pin(self.follow(flow, frame)).await;
                }
            }
        }
    }

    /// Makes the elements of `wanted` known.
    async fn resolve(&mut self, wanted: Value, mut live: Vec<Value>) -> Result<()> {
        self.readbacks += 1;
        ensure!(
            self.readbacks <= MAX_READBACKS,
            OutOfMemory,
            "shapes, branches and loops depend on data more than {MAX_READBACKS} times in one run"
        );
        let ImportState { graph, known, checks, .. } = &mut self.shared;
        ensure!(
            graph.count(wanted).fixed().is_none_or(|count| count <= MAX_READ_BACK),
            OutOfMemory,
            "it takes {:?} for a list of sizes, which may have {MAX_READ_BACK}",
            graph.ty(wanted)
        );
        let Some(evaluator) = &mut self.evaluator else {
            bail!(
                UnsupportedArchitecture,
                "it needs the elements of a {:?} that only running the graph gives",
                graph.ty(wanted)
            );
        };
        let looping = self.loops.iter().flat_map(|held| held.carried.iter().chain(held.collected.iter().flatten()));
        live.extend(self.scopes.iter().flat_map(HashMap::values).chain(looping).flat_map(Operand::values));
        live.extend(self.loops.iter().flat_map(|held| &held.stacks));
        let elements = evaluator.evaluate(graph, wanted, &live, checks).await?;
        let work = live.len() + 2 * elements.len();
        known.insert(wanted, elements);
        self.spend(work)
    }

    async fn follow(&mut self, Flow { repeats, finish }: Flow<'a>, frame: GraphFrame<'_, 'a>) -> Result<Vec<Operand>> {
        let first = self.loops.len();
        for mut repeat in repeats {
            let collected = repeat.body.outputs.len().checked_sub(repeat.carried.len() + usize::from(repeat.is_loop));
            let collected = collected.ok_or_else(|| error!(InvalidModel, "its body has too few outputs"))?;
            if let Some(rolled) = self.rolled(&repeat, frame).await {
                self.loops.push(rolled);
                continue;
            }
            let carried = std::mem::take(&mut repeat.carried);
            self.loops.push(Repeated { carried, collected: vec![Vec::new(); collected], ..Repeated::default() });
            let own = self.loops.len() - 1;
            let (readbacks, mut may_roll) = (self.readbacks, self.evaluator.is_some() && repeat.is_loop);
            for trip in 0..repeat.trips {
                let is_due = trip >= if self.readbacks > readbacks { UNROLLED_WITH_READBACKS } else { UNROLLED };
                if is_due && std::mem::take(&mut may_roll) && self.in_spans(&repeat, trip, frame).await? {
                    break;
                }
                let (goes_on, carried, collected) =
                    self.trip(&repeat, self.loops[own].carried.clone(), Trip::Known(trip), frame).await?;
                self.spend(collected.iter().map(|operand| CALL + 2 * operand.values().len()).sum())?;
                self.loops[own].carried = carried;
                self.loops[own].collected.iter_mut().zip(collected).for_each(|(list, operand)| list.push(operand));
                // Each readback goes through all that is still needed.
                if self.readbacks > readbacks && repeat.is_loop && (trip + 1).is_multiple_of(MOST_COLLECTED) {
                    self.loops[own].stack_collected(&mut self.shared.graph)?;
                }
                if trip + 1 < repeat.trips && !self.holds(goes_on).await? {
                    break;
                }
            }
            if !self.loops[own].stacks.is_empty() {
                self.loops[own].stack_collected(&mut self.shared.graph)?;
            }
            if repeat.trips == 0 {
                self.loops[own].examples = self.rehearse(&repeat, own, frame).await;
            }
        }
        finish(&mut self.shared.graph, self.loops.split_off(first))
    }

    /// Returns the body's condition, if it has one, then what it carries on and what it adds to the lists.
    async fn trip(
        &mut self,
        repeat: &LoopFlow<'a>,
        carried: Vec<Operand>,
        trip: Trip,
        frame: GraphFrame<'_, 'a>,
    ) -> Result<(Option<Operand>, Vec<Operand>, Vec<Operand>)> {
        self.count_call()?;
        let graph = &mut self.shared.graph;
        let mut inputs = Vec::new();
        let carried_count = carried.len();
        if repeat.is_loop {
            inputs.push(Operand::Value(match trip {
                Trip::Known(trip) => graph.numbers(DType::I64, &[], [Dim::from(trip)])?,
                Trip::Counted(trip) => graph.cast(trip, DType::I64)?,
            }));
            inputs.push(Operand::Value(graph.numbers(DType::Bool, &[], [Dim::ONE])?));
        }
        inputs.extend(carried);
        inputs.extend((repeat.slices)(graph, trip)?.into_iter().map(Operand::Value));
        let mut outputs = self.graph(repeat.body, inputs.into_iter().map(Some).collect(), frame).await?;
        let goes_on = repeat.is_loop.then(|| outputs.remove(0));
        let collected = outputs.split_off(carried_count);
        Ok((goes_on, outputs, collected))
    }

    async fn holds(&mut self, condition: Option<Operand>) -> Result<bool> {
        let Some(condition) = condition else { return Ok(true) };
        let condition = condition.value(&mut self.shared.graph)?;
        let flag = self.integer(condition).await?;
        flag.map(|flag| flag != 0).ok_or_else(|| error!(InvalidModel, "its body's condition is not one bool"))
    }

    /// Its first element.
    async fn integer(&mut self, value: Value) -> Result<Option<i64>> {
        if self.shared.elements(value).is_none() {
            self.resolve(value, Vec::new()).await?;
        }
        Ok(self.shared.elements(value).and_then(|elements| Some(elements.first()?.scalar()?.int())))
    }

    /// A loop that makes no trip still has empty lists to give, whose types only its body can tell.
    async fn rehearse(&mut self, repeat: &LoopFlow<'a>, own: usize, frame: GraphFrame<'_, 'a>) -> Vec<Operand> {
        let evaluator = self.evaluator.take();
        let checks = self.shared.checks.len();
        let outcome = self.trip(repeat, self.loops[own].carried.clone(), Trip::Known(0), frame).await;
        self.evaluator = evaluator;
        self.shared.checks.truncate(checks);
        self.loops.truncate(own + 1);
        outcome.map(|(_, _, collected)| collected).unwrap_or_default()
    }
}
