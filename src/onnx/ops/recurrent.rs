//! RNN, GRU and LSTM. The inputs of all steps are projected in one matmul. The usual LSTM and GRU are then one op, and
//! any other cell is a loop whose body is a matmul with the state and a map or two.

use lanecast_base::{Result, ensure};
use lanecast_ir::{self as ir, DType, Dim, Expr, Graph, Math, Op, Recurrence, Value, dims};

use super::activation::ActivationFn;
use super::matmul::matmul;
use super::quantize::dynamic_matmul;
use super::scatter::zeros;
use super::{Operator, microsoft, standard};
use crate::call::{Call, Outputs, fixed, many};

pub const OPS: &[Operator] = &[
    standard("RNN", |call| recurrent(call, CellKind::Plain)),
    standard("GRU", |call| {
        call.flag("linear_before_reset", false).and_then(|late| recurrent(call, CellKind::Gru { resets_late: late }))
    }),
    standard("LSTM", |call| lstm(call, false)),
    microsoft("DynamicQuantizeLSTM", |call| lstm(call, true)),
];

/// A loop takes no doubles, so those are unrolled. The graph's own limit would refuse more only after building much of it.
const MAX_UNROLLED: usize = 1 << 15;

#[derive(Clone, Copy)]
enum CellKind {
    Plain,
    Gru { resets_late: bool },
    Lstm { coupled: bool, is_quantized: bool },
}

/// What the input or the state of one direction is multiplied by.
struct CellWeights {
    /// `[width, gates * hidden]`
    elements: Value,
    /// The scale and the zero point of integers.
    quantization: Option<[Value; 2]>,
}

impl CellWeights {
    /// From those of all directions.
    fn pick(graph: &mut Graph, all: Value, quantization: Option<[Value; 2]>, direction: usize) -> Result<Self> {
        let own = graph.pick(all, 0, direction)?;
        let quantization = match quantization {
            Some([scale, zero]) => Some([graph.pick(scale, 0, direction)?, graph.pick(zero, 0, direction)?]),
            None => None,
        };
        Ok(Self { elements: graph.transpose(own, &[1, 0])?, quantization })
    }

    fn multiply(&self, graph: &mut Graph, x: Value) -> Result<Value> {
        let Some([scale, zero]) = self.quantization else { return matmul(graph, x, self.elements) };
        let y = dynamic_matmul(graph, x, self.elements, scale, Some(zero))?;
        graph.map_to(graph.dtype(x), y)
    }
}

/// One direction.
struct Cell {
    kind: CellKind,
    hidden: Dim,
    /// `[steps, batch, gates * hidden]`, without a bias.
    projected: Value,
    recurrence: CellWeights,
    /// The biases of the input, and then those of the state.
    bias: Value,
    peepholes: Option<Value>,
    lengths: Option<Value>,
    activations: Vec<ActivationFn>,
    clip: Option<f32>,
}

fn lstm(call: &mut Call, is_quantized: bool) -> Outputs {
    let coupled = call.flag("input_forget", false)?;
    recurrent(call, CellKind::Lstm { coupled, is_quantized })
}

fn recurrent(call: &mut Call, kind: CellKind) -> Outputs {
    let (gates, defaults, state_count): (usize, &[&str], _) = match kind {
        CellKind::Plain => (1, &["Tanh"], 1),
        CellKind::Gru { .. } => (3, &["Sigmoid", "Tanh"], 1),
        CellKind::Lstm { .. } => (4, &["Sigmoid", "Tanh", "Tanh"], 2),
    };
    let [x, mut weights, mut recurrences] = call.values()?;
    let bias = call.optional(3)?;
    let lengths = call.optional(4)?;
    let mut quantizations = [None; 2];
    if let CellKind::Lstm { is_quantized: true, .. } = kind {
        quantizations = [Some([call.value(8)?, call.value(9)?]), Some([call.value(10)?, call.value(11)?])];
        weights = call.graph.transpose(weights, &[0, 2, 1])?;
        recurrences = call.graph.transpose(recurrences, &[0, 2, 1])?;
    }
    let direction = call.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let batch_first = call.flag("layout", false)?;
    let swap = |graph: &mut Graph, x| if batch_first { graph.transpose(x, &[1, 0, 2]) } else { Ok(x) };
    let x = swap(call.graph, x)?;
    let directions = 1 + usize::from(direction == "bidirectional");
    let [steps, batch, width] = &call.axes(x)?;
    let [.., hidden] = &call.axes::<3>(recurrences)?;
    let dtype = call.graph.dtype(x);
    call.only("hidden_size", fixed(hidden)? as i64)?;
    let bias = bias.map_or_else(|| zeros(call.graph, dtype, &dims![directions, hidden * gates * 2]), Ok)?;
    call.expect_shape(weights, "W", &dims![directions, hidden * gates, width])?;
    call.expect_shape(recurrences, "R", &dims![directions, hidden * gates, hidden])?;
    call.expect_shape(bias, "B", &dims![directions, hidden * gates * 2])?;
    if let Some(lengths) = lengths {
        call.expect_shape(lengths, "sequence_lens", &dims![batch])?;
        call.check(4, lengths, Dim::ZERO, &(steps + 1))?;
    }
    let mut initial = Vec::new();
    let shape = dims![directions, batch, hidden];
    for input in 5..5 + state_count {
        let state = call
            .optional(input)?
            .map(|state| swap(call.graph, state))
            .unwrap_or_else(|| zeros(call.graph, dtype, &shape))?;
        initial.push(call.expect_shape(state, "initial state", &shape).map(|()| state)?);
    }
    let peepholes = if state_count == 2 { call.optional(7)? } else { None };
    peepholes.map(|peepholes| call.expect_shape(peepholes, "P", &dims![directions, hidden * 3])).transpose()?;
    let (activations, are_default) = activations(call, defaults, directions)?;
    let clip = call.float("clip")?;
    ensure!(call.at_most(&Dim::ONE, steps)?, InvalidModel, "its sequence is empty");
    let is_reversed = direction == "reverse";
    let fused = match kind {
        CellKind::Lstm { coupled: false, is_quantized: false } => Some(ir::Cell::Lstm),
        CellKind::Gru { resets_late: true } => Some(ir::Cell::Gru),
        _ => None,
    };
    let is_usual = are_default && clip.is_none() && peepholes.is_none() && dtype != DType::F64;
    let fits = (1..=Recurrence::MAX_HIDDEN).contains(&fixed(hidden)?);

    let graph = &mut *call.graph;
    let mut outputs = match fused.filter(|_| is_usual && fits) {
        Some(cell) => {
            as_one_op(graph, Recurrence { cell, is_reversed }, [x, weights, recurrences, bias], &initial, lengths)?
        }
        None => {
            let mut results = vec![Vec::new(); 1 + state_count];
            for index in 0..directions {
                let cell = Cell {
                    kind,
                    hidden: hidden.clone(),
                    projected: CellWeights::pick(graph, weights, quantizations[0], index)?.multiply(graph, x)?,
                    recurrence: CellWeights::pick(graph, recurrences, quantizations[1], index)?,
                    bias: graph.pick(bias, 0, index)?,
                    peepholes: peepholes.map(|all| graph.pick(all, 0, index)).transpose()?,
                    lengths,
                    activations: activations[index * defaults.len()..].to_vec(),
                    clip,
                };
                let states = initial.iter().map(|&all| graph.pick(all, 0, index)).collect::<Result<_>>()?;
                let outputs = cell.run(graph, states, steps, index == 1 || is_reversed)?;
                results.iter_mut().zip(outputs).for_each(|(list, output)| list.push(output));
            }
            results
                .iter()
                .enumerate()
                .map(|(index, all)| graph.stack(all, usize::from(index == 0)))
                .collect::<Result<_>>()?
        }
    };
    if batch_first {
        outputs[0] = graph.move_axis(outputs[0], 2, 0)?;
    }
    for state in &mut outputs[1..] {
        if let Some(lengths) = lengths {
            *state = graph.map_to(dtype, lengths.at([Expr::index(1)]).select(*state, 0))?;
        }
        *state = swap(graph, *state)?;
    }
    many(outputs)
}

/// Returns the output of every step, and then the last states, of all directions.
fn as_one_op(
    graph: &mut Graph,
    attrs: Recurrence,
    [x, weights, recurrences, bias]: [Value; 4],
    initial: &[Value],
    lengths: Option<Value>,
) -> Result<Vec<Value>> {
    let ([steps, batch, width], [directions, gates, _]) = (&graph.sizes(x)[..], &graph.sizes(weights)[..]) else {
        unreachable!("the shapes have been checked")
    };
    let weights = graph.reshape(weights, &dims![directions * gates, width])?;
    let projected = graph.add(Op::MatMul(Default::default()), &[x, weights])?;
    let projected = graph.reshape(projected, &dims![steps, batch, directions, gates])?;
    let [own_bias, state_bias] = [graph.slice(bias, 1, 0, gates)?, graph.slice(bias, 1, gates, gates)?];
    let inputs = [
        graph.map(projected + own_bias)?,
        graph.transpose(recurrences, &[0, 2, 1])?,
        state_bias,
        graph.stack(initial, 0)?,
        graph.tabulate(DType::I32, &dims![batch], lengths.map_or(Expr::from(steps), Expr::from))?,
    ];
    let y = graph.add(Op::Recurrence(attrs), &inputs)?;
    [Ok(y)].into_iter().chain((0..initial.len()).map(|index| graph.pick(y.port(1), 0, index))).collect()
}

/// Those of all directions, and whether they are the defaults. Each that has parameters takes the next from the lists.
fn activations(call: &mut Call, defaults: &[&str], directions: usize) -> Result<(Vec<ActivationFn>, bool)> {
    let names: Vec<&str> = call
        .texts("activations")?
        .map_or(defaults.repeat(directions), |names| names.iter().map(String::as_str).collect());
    ensure!(names.len() >= defaults.len() * directions, InvalidModel, "its activations {names:?} are too few");
    let mut lists =
        [call.floats("activation_alpha")?, call.floats("activation_beta")?].map(|list| list.unwrap_or_default().iter());
    let all = names.iter().map(|name| ActivationFn::named(name, |index| Ok(lists[index].next().copied())));
    Ok((all.collect::<Result<_>>()?, names.starts_with(&defaults.repeat(directions))))
}

impl Cell {
    /// Returns the output of every step, `[steps, batch, hidden]`, and then the last states.
    fn run(&self, graph: &mut Graph, mut states: Vec<Value>, steps: &Dim, backwards: bool) -> Result<Vec<Value>> {
        let step_of = |count: Expr| if backwards { -count + (steps - 1) } else { count };
        let y = if graph.dtype(states[0]) == DType::F64 {
            let steps = fixed(steps)?;
            ensure!(
                steps <= MAX_UNROLLED,
                OutOfMemory,
                "in float64, its {steps} steps are more than the limit of {MAX_UNROLLED}"
            );
            let mut outputs = Vec::new();
            for count in 0..steps {
                states = self.step(graph, &states, &step_of(Dim::from(count).into()))?;
                outputs.push(states[0]);
            }
            graph.stack(&outputs, 0)?
        } else {
            let own = graph.begin_loop(&states)?;
            let next = self.step(graph, own.carried(), &step_of(own.trip().into()))?;
            states = graph.end_loop(own, steps.clone(), &next, &next[..1])?;
            states.remove(next.len())
        };
        let element = y.at([step_of(Expr::index(0)), Expr::index(1), Expr::index(2)]);
        let within = |lengths: Value| Expr::index(0).less(lengths.at([Expr::index(1)])).select(&element, 0);
        let y = graph.tabulate(graph.dtype(y), &graph.sizes(y), self.lengths.map_or(element.clone(), within))?;
        Ok([vec![y], states].concat())
    }

    fn step(&self, graph: &mut Graph, states: &[Value], step: &Expr) -> Result<Vec<Value>> {
        let h = states[0];
        let row = &Expr::index(0);
        let ty = graph.ty(states[0]).clone();
        let recurred = self.recurrence.multiply(graph, h)?;
        let gates = graph.shape(self.recurrence.elements)[1].clone();
        let col = |gate: usize| Expr::index(1) + &self.hidden * gate;
        // Maps of their own, since a kernel binds only so many tensors.
        let given = self.projected.at([step, row, &Expr::index(1)]) + self.bias.at([Expr::index(1)]);
        let given = graph.tabulate(ty.dtype, &dims![&ty.shape[0], &gates], given)?;
        let is_within = self.lengths.map(|lengths| graph.map(step.less(lengths))).transpose()?;
        let input = |gate| given.at([row, &col(gate)]);
        let from = |products: Value, gate| products.at([row, &col(gate)]) + self.bias.at([col(gate) + &gates]);
        let activate = |index: usize, x: Expr| {
            self.activations[index].of(self.clip.map_or(x.clone(), |clip| x.limited(-clip, clip)))
        };
        let gate = |index| input(index) + from(recurred, index);
        // Past the end of its sequence, a row keeps its state.
        let update = |graph: &mut Graph, old: Value, new: Expr| {
            let new = is_within.map_or(new.clone(), |is_within| is_within.at([row]).select(new, old));
            graph.tabulate(ty.dtype, &ty.shape, new)
        };
        Ok(match self.kind {
            CellKind::Plain => vec![update(graph, h, activate(0, gate(0)))?],
            CellKind::Gru { resets_late } => {
                let keep = activate(0, gate(0));
                let reset = activate(0, gate(1));
                let recalled = match resets_late {
                    true => reset * from(recurred, 2),
                    false => graph
                        .map_to(ty.dtype, reset * h)
                        .and_then(|h| self.recurrence.multiply(graph, h))
                        .map(|again| from(again, 2))?,
                };
                vec![update(graph, h, (1.0 - keep.clone()) * activate(1, input(2) + recalled) + keep * h)?]
            }
            CellKind::Lstm { coupled, .. } => {
                let peeping = |index, c: Value| {
                    activate(0, self.peepholes.into_iter().fold(gate(index), |sum, p| sum + p.at([col(index)]) * c))
                };
                let admit = peeping(0, states[1]);
                let keep = if coupled { 1.0 - admit.clone() } else { peeping(2, states[1]) };
                let c = update(graph, states[1], keep * states[1] + admit * activate(1, gate(3)))?;
                vec![update(graph, h, peeping(1, c) * self.activations[2].of(c))?, c]
            }
        })
    }
}
