//! The ops with subgraphs. Each describes a `Flow`, which the importer then follows.

use std::collections::HashSet;

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::onnx::{self, ValueInfo};
use lanecast_ir::{Dim, Expr, Graph, Value};

use super::scatter::zeros;
use super::sequence::items;
use super::{Operator, standard};
use crate::call::{Call, Either, Flow, LoopFlow, Operand, Outputs, Repeated, Trip, axis, dtype, fixed, known};

pub const OPS: &[Operator] = &[
    standard("If", branch)
        .note("A condition that depends on data costs a readback, unless both branches are constants"),
    standard("Loop", repeat_while)
        .note("A condition that depends on data costs a readback in each of the first 32 trips, and then ever fewer"),
    standard("Scan", scan).note("In opset 8, not `sequence_lens`"),
    standard("SequenceMap", sequence_map),
];

fn follow<'a>(
    call: &mut Call<'_, 'a>,
    repeats: Vec<LoopFlow<'a>>,
    finish: impl FnOnce(&mut Graph, Vec<Repeated>) -> Outputs + 'a,
) -> Outputs {
    call.flow = Some(Flow { repeats, finish: Box::new(finish) });
    Ok(Vec::new())
}

impl<'a> LoopFlow<'a> {
    fn new(body: &'a onnx::GraphProto, trips: usize) -> Self {
        Self { body, trips, is_loop: false, carried: Vec::new(), slices: Box::new(|_, _| Ok(Vec::new())) }
    }
}

fn values(graph: &mut Graph, operands: Vec<Operand>) -> Result<Vec<Value>> {
    operands.into_iter().map(|operand| operand.value(graph)).collect()
}

fn branch(call: &mut Call) -> Outputs {
    let bodies = [call.subgraph("then_branch")?, call.subgraph("else_branch")?];
    let flag = call.scalar(0)?;
    if call.is_known(flag) || !bodies.iter().all(|body| is_constant(body)) {
        let is_false = call.elements(flag)? == [Dim::ZERO.into()];
        return follow(call, vec![LoopFlow::new(bodies[usize::from(is_false)], 1)], |_, mut runs| {
            Ok(runs.remove(0).collected.concat())
        });
    }
    follow(call, bodies.map(|body| LoopFlow::new(body, 1)).into(), move |graph, runs| {
        let [taken, other] = [0, 1].map(|run| values(graph, runs[run].collected.concat()));
        Ok(taken?.into_iter().zip(other?).map(|pair| Operand::Either(Either { flag, choices: pair.into() })).collect())
    })
}

/// Whether each output is an initializer or a Constant of its own.
fn is_constant(body: &onnx::GraphProto) -> bool {
    let mut own: HashSet<_> = body.initializers.keys().collect();
    for node in &body.nodes {
        if node.domain.is_empty()
            && ["Constant", "Identity"].contains(&&node.op[..])
            && node.inputs.iter().all(|name| own.contains(name))
        {
            own.extend(&node.outputs);
        } else {
            return false;
        }
    }
    body.outputs.iter().all(|port| own.contains(&port.name))
}

fn repeat_while(call: &mut Call) -> Outputs {
    let body = call.subgraph("body")?;
    let most = if call.has(0) { known(&call.dim(0)?)?.max(0).try_into().unwrap_or(usize::MAX) } else { usize::MAX };
    let trips = if call.has(1) && known(&call.dim(1)?)? == 0 { 0 } else { most };
    let carried = (2..call.input_count()).map(|input| call.operand(input)).collect();
    follow(call, vec![LoopFlow { is_loop: true, carried, ..LoopFlow::new(body, trips) }], |graph, mut runs| {
        let run = runs.remove(0);
        let stacks = stacks(graph, body, &run, |_| false)?;
        Ok(run.carried.into_iter().chain(stacks.into_iter().map(Operand::Value)).collect())
    })
}

/// Each collected output with its trips along a new first axis, the last first where `backwards`.
fn stacks(
    graph: &mut Graph,
    body: &onnx::GraphProto,
    run: &Repeated,
    backwards: impl Fn(usize) -> bool,
) -> Result<Vec<Value>> {
    if !run.stacks.is_empty() {
        let in_order = |(index, &stack): (usize, &Value)| {
            let trips = graph.shape(stack)[0].clone();
            if backwards(index) { graph.strided(stack, 0, &trips - 1, -1, trips) } else { Ok(stack) }
        };
        return run.stacks.iter().enumerate().map(in_order).collect();
    }
    let ports = &body.outputs[body.outputs.len() - run.collected.len()..];
    let stacks = run.collected.iter().zip(ports).enumerate().map(|(index, (trips, port))| {
        let mut trips = values(graph, trips.clone())?;
        if backwards(index) {
            trips.reverse();
        }
        if trips.is_empty() { no_trips(graph, run.examples.get(index), port) } else { graph.stack(&trips, 0) }
    });
    stacks.collect()
}

fn no_trips(graph: &mut Graph, example: Option<&Operand>, port: &ValueInfo) -> Result<Value> {
    let (dtype, shape): (_, Vec<Dim>) = match example {
        Some(example) => example.clone().value(graph).map(|example| (graph.dtype(example), graph.sizes(example)))?,
        None => {
            let declared = port.shape.iter().flatten().map(|axis| Dim::int(axis.size().unwrap_or(0).cast_signed()));
            (dtype(port.element)?, declared.collect())
        }
    };
    zeros(graph, dtype, &[vec![Dim::ZERO], shape].concat())
}

/// Entry `index` of a list that may be short or missing.
fn entries<'a>(call: &mut Call<'_, 'a>, name: &str) -> Result<impl Fn(usize) -> i64 + Copy + use<'a>> {
    let list = call.ints(name)?.unwrap_or_default();
    Ok(move |index: usize| list.get(index).copied().unwrap_or(0))
}

fn scan(call: &mut Call) -> Outputs {
    // Opset 8 has an input before the rest, and a batch axis on all of them.
    let body = call.subgraph("body")?;
    let scanned = call.size("num_scan_inputs")?;
    let is_batched = call.opset < 9;
    let inputs =
        (usize::from(is_batched)..call.input_count()).map(|input| call.value(input)).collect::<Result<Vec<_>>>()?;
    let states =
        inputs.len().checked_sub(scanned).ok_or_else(|| error!(InvalidModel, "it has fewer than {scanned} inputs"))?;
    let input_axis = entries(call, "scan_input_axes")?;
    let output_axis = entries(call, "scan_output_axes")?;
    let input_direction = entries(call, if is_batched { "directions" } else { "scan_input_directions" })?;
    let output_direction = entries(call, "scan_output_directions")?;

    let mut repeats = Vec::new();
    for row in 0..if is_batched { fixed(&call.shape(inputs[0], 1)?[0])?.max(1) } else { 1 } {
        let graph = &mut *call.graph;
        let own = inputs.iter().map(|&input| if is_batched { graph.pick(input, 0, row) } else { Ok(input) });
        let mut own = own.collect::<Result<Vec<_>>>()?;
        let mut sources = Vec::new();
        for (index, source) in own.split_off(states).into_iter().enumerate() {
            let axis = axis(&Dim::int(input_axis(index)), graph.rank(source))?;
            sources.push((graph.move_axis(source, axis, 0)?, input_direction(index) != 0));
        }
        let lengths: Vec<_> = sources.iter().map(|&(source, _)| &graph.shape(source)[0]).collect();
        ensure!(
            lengths.iter().all(|&length| length == lengths[0]),
            InvalidModel,
            "its sequences have the lengths {lengths:?}"
        );
        let trips = fixed(lengths[0])?;
        let carried = own.into_iter().map(Operand::Value).collect();
        let slices = Box::new(move |graph: &mut Graph, trip: Trip| {
            let slice = |&(source, backwards): &(Value, bool)| match trip {
                _ if trips == 0 => zeros(graph, graph.dtype(source), &graph.sizes(source)[1..]),
                Trip::Known(trip) => graph.pick(source, 0, if backwards { trips - 1 - trip } else { trip }),
                Trip::Counted(trip) => {
                    let shape = &graph.sizes(source)[1..];
                    let own = if backwards { -trip + Dim::from(trips - 1) } else { trip.into() };
                    graph.tabulate(
                        graph.dtype(source),
                        shape,
                        source.at([vec![own], Expr::position(shape.len())].concat()),
                    )
                }
            };
            sources.iter().map(slice).collect()
        });
        repeats.push(LoopFlow { carried, slices, ..LoopFlow::new(body, trips) });
    }
    follow(call, repeats, move |graph, runs| {
        let mut rows = Vec::new();
        for run in runs {
            let mut outputs = values(graph, run.carried.clone())?;
            for (index, stack) in
                stacks(graph, body, &run, |index| output_direction(index) != 0)?.into_iter().enumerate()
            {
                outputs.push(graph.move_axis(stack, 0, axis(&Dim::int(output_axis(index)), graph.rank(stack))?)?);
            }
            rows.push(outputs);
        }
        let outputs = (0..rows[0].len()).map(|index| match is_batched {
            true => graph.stack(&rows.iter().map(|row| row[index]).collect::<Vec<_>>(), 0).map(Operand::Value),
            false => Ok(rows[0][index].into()),
        });
        outputs.collect()
    })
}

fn sequence_map(call: &mut Call) -> Outputs {
    let body = call.subgraph("body")?;
    let mut sources = vec![items(call, 0)?];
    let trips = sources[0].len();
    for input in 1..call.input_count() {
        let is_sequence = matches!(call.peek(input), Some(Operand::Sequence(_)));
        sources.push(if is_sequence { items(call, input)? } else { vec![call.value(input)?; trips] });
    }
    ensure!(sources.iter().all(|source| source.len() == trips), InvalidModel, "its sequences differ in length");
    let slices = Box::new(move |_: &mut Graph, trip: Trip| {
        let Trip::Known(trip) = trip else { bail!(UnsupportedOp, "a sequence's tensors may differ in shape") };
        Ok(sources.iter().filter_map(|source| source.get(trip).copied()).collect())
    });
    follow(call, vec![LoopFlow { slices, ..LoopFlow::new(body, trips) }], |graph, mut runs| {
        runs.remove(0).collected.into_iter().map(|trips| values(graph, trips).map(Operand::Sequence)).collect()
    })
}
