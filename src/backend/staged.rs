//! Runs a graph that has doubles beside a GPU, which has none. The interpreter takes the nodes that need them, and
//! the two take turns: even stages are the GPU's, and odd ones the CPU's.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use async_trait::async_trait;
use lanecast_base::{Reporter, Result, error, sort};
use lanecast_ir::{Bindings, DType, DeclaredInputs, Dim, Graph, Name, Value};

use super::Interpreter;
use super::gpu::{GpuWeights, Replay};
use super::{Data, Gpu, Place, Session, Step, TensorMap};

/// Each costs a plan and a readback. With more, as in a loop, the CPU runs the whole graph.
const MAX_STAGES: usize = 64;

struct Staged {
    gpu: Rc<Gpu>,
    bounds: Bindings,
    declared_inputs: DeclaredInputs,
    stages: Vec<ProcessorStage>,
    finished: VecDeque<Vec<Data>>,
}

struct ProcessorStage {
    session: Box<dyn Session>,
    is_on_cpu: bool,
    /// The name and the bytes of each input that it reads.
    inputs: Vec<(Name, Dim)>,
    /// Where each of its outputs goes.
    results: Vec<Destination>,
}

enum Destination {
    /// An input of later stages.
    Input(Name, Place),
    /// An output of the graph.
    Output(usize),
}

pub async fn load(
    gpu: &Rc<Gpu>,
    mut graph: Graph,
    bounds: Bindings,
    weights: &mut GpuWeights,
    reporter: &Reporter,
) -> Result<Box<dyn Session>> {
    if !graph.updates.is_empty() {
        reporter.warn("the model computes in float64, so it runs on the CPU, which is far slower".into());
        return interpret(graph, bounds, reporter).await;
    }
    let numbers = stage_numbers(&graph);
    let handed_on = handed_on(&graph, &numbers);
    let outputs = std::mem::take(&mut graph.outputs);
    let declared_inputs = graph.declared_inputs().clone();
    let mut stages = Vec::new();
    let mut earlier = HashMap::new();
    for number in 0..MAX_STAGES {
        let mut roots = Vec::new();
        let mut results = Vec::new();
        let mut made = Vec::new();
        for &(value, place) in handed_on.iter().filter(|(value, _)| numbers[value.node] == number) {
            let (name, input) = graph.input_for(value)?;
            made.push((value, input));
            roots.push(value);
            results.push(Destination::Input(name, place));
        }
        for (index, &value) in outputs.iter().enumerate().filter(|(_, value)| numbers[value.node] == number) {
            roots.push(value);
            results.push(Destination::Output(index));
        }
        if roots.is_empty() {
            continue;
        }
        graph.outputs = roots;
        let part = graph.rebuild(&earlier)?;
        earlier.extend(made);
        let inputs = inputs_of(&part);
        let is_on_cpu = number % 2 == 1;
        let session = match is_on_cpu {
            true => interpret(part, bounds, reporter).await?,
            false => Box::new(Replay::load(gpu.clone(), &part, bounds, weights, reporter).await?),
        };
        stages.push(ProcessorStage { session, is_on_cpu, inputs, results });
    }
    Ok(Box::new(Staged { gpu: gpu.clone(), bounds, declared_inputs, stages, finished: VecDeque::new() }))
}

async fn interpret(graph: Graph, bounds: Bindings, reporter: &Reporter) -> Result<Box<dyn Session>> {
    Ok(Box::new(Interpreter::load(graph, bounds, &mut Default::default(), reporter).await?))
}

/// For each node, the first stage of its processor that has all of its inputs.
fn stage_numbers(graph: &Graph) -> Vec<usize> {
    let mut numbers: Vec<usize> = Vec::new();
    for (node, own) in graph.nodes().iter().enumerate() {
        let ready = own.inputs.iter().map(|input| numbers[input.node]).max().unwrap_or(0);
        numbers.push(ready + usize::from((ready % 2 == 1) != graph.needs_doubles(Value { node, port: 0 })));
    }
    if numbers.iter().any(|&number| number >= MAX_STAGES) {
        numbers.fill(1);
    }
    numbers
}

/// The values that a later stage reads, and where it wants them. Each stage has its own inputs and constants.
fn handed_on(graph: &Graph, numbers: &[usize]) -> Vec<(Value, Place)> {
    let mut reads = Vec::new();
    for (node, &number) in graph.nodes().iter().zip(numbers) {
        for &input in node.inputs.iter().filter(|&&x| numbers[x.node] < number && !graph.inputs(x).is_empty()) {
            reads.push((input, number % 2 == 0));
        }
    }
    // A read by the CPU sorts first, and decides.
    let mut reads = sort::distinct(reads);
    reads.dedup_by_key(|(value, _)| *value);
    reads.into_iter().map(|(value, by_gpu)| (value, if by_gpu { Place::Device } else { Place::Host })).collect()
}

fn inputs_of(graph: &Graph) -> Vec<(Name, Dim)> {
    graph.input_nodes().map(|(name, ty, stored)| (name.clone(), Dim::product(&ty.shape) * stored.bytes())).collect()
}

async fn run(session: &mut dyn Session, step: Step<'_>) -> Result<Vec<Data>> {
    // What a cancelled step left.
    while session.receive().await?.is_some() {}
    session.submit(step).await?;
    Ok(session.receive().await?.unwrap_or_default())
}

/// The same bytes in the other place, by way of a graph that only passes them on.
async fn moved(gpu: &Rc<Gpu>, data: Data, bytes: usize, to: Place) -> Result<Data> {
    let mut graph = Graph::default();
    let at = Bindings::default();
    graph.outputs = vec![graph.input("bytes", DType::U32, vec![bytes.div_ceil(4).into()])?];
    let mut session = Replay::load(gpu.clone(), &graph, at, &mut GpuWeights::default(), &Reporter::new(|_| {})).await?;
    let inputs = &TensorMap::from_iter([("bytes", data)]);
    let mut results = run(&mut session, Step { at, inputs, outputs: &[to] }).await?;
    results.pop().ok_or_else(|| error!(Internal, "a tensor was not moved"))
}

#[async_trait(?Send)]
impl Session for Staged {
    fn bounds(&self) -> Bindings {
        self.bounds
    }

    fn most_in_flight(&self) -> usize {
        1
    }

    fn kernels(&self, new: usize) -> Vec<&str> {
        self.stages.iter().flat_map(|stage| stage.session.kernels(new)).collect()
    }

    async fn submit(&mut self, Step { at, inputs, outputs: wanted }: Step<'_>) -> Result<()> {
        inputs.iter().try_for_each(|(name, _)| self.declared_inputs.check(name))?;
        let mut given: HashMap<Name, Data> = inputs.iter().cloned().collect();
        let mut outputs = vec![Data::from(Vec::new()); wanted.len()];
        for ProcessorStage { session, is_on_cpu, inputs, results } in &mut self.stages {
            let mut own = Vec::new();
            for (name, bytes) in inputs {
                let Some(mut data) = given.get(name).cloned() else { continue };
                if *is_on_cpu && data.bytes().is_none() {
                    data = moved(&self.gpu, data, bytes.at(at) as usize, Place::Host).await?;
                }
                own.push((name.clone(), data));
            }
            let place = |result: &Destination| match *result {
                Destination::Input(_, place) => place,
                Destination::Output(index) => wanted.get(index).copied().unwrap_or(Place::Host),
            };
            let places: Vec<_> = results.iter().map(place).collect();
            let made = run(&mut **session, Step { at, inputs: &own.into_iter().collect(), outputs: &places }).await?;
            for (result, data) in results.iter().zip(made) {
                match (result, data.bytes().map(<[u8]>::len)) {
                    (Destination::Input(name, _), _) => _ = given.insert(name.clone(), data),
                    (&Destination::Output(index), _) if index >= wanted.len() => {}
                    (&Destination::Output(index), Some(bytes)) if wanted[index] == Place::Device => {
                        outputs[index] = moved(&self.gpu, data, bytes, Place::Device).await?;
                    }
                    (&Destination::Output(index), _) => outputs[index] = data,
                }
            }
        }
        self.finished.extend((!wanted.is_empty()).then_some(outputs));
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        Ok(self.finished.pop_front())
    }
}
