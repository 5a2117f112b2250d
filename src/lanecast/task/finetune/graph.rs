//! Makes of a decoder the graph that gives one sequence's loss, and the gradients of an adapter.
//!
//! It is one graph, in three stretches. The forward pass keeps only what passes from layer to layer. A loop then takes
//! the trained tokens through the output layer and back, a chunk at a time, so their logits are never all there. The
//! backward pass computes each layer again, from the last to the first, just before that layer's gradients.

use std::collections::HashMap;
use std::ops::Range;

use lanecast_base::{Result, ensure, error, sort};
use lanecast_ir::{Bindings, DType, Dim, Expr, GradientOp, Graph, Guards, Math, Node, Op, Symbol, Value, dims, names};
use lanecast_models::Decoder;
use lanecast_models::adapter::Adapter;
use lanecast_passes::gradients::{accumulate, add_differentiable, backward};

/// The adapter's values.
pub const PARAMETERS: &str = "parameters";

/// `[chunks, rows]`: the position of each trained token's logits, and that token. Padding has the label -1.
pub const POSITIONS: &str = "positions";
pub const LABELS: &str = "labels";

/// `[tokens]`: where each position is among those, or -1.
pub const ROWS: &str = "rows";

/// The tokens of the sequence, and the chunks of its trained ones with the rows of each.
const SIZES: [Symbol; 3] = [Symbol::Free(0), Symbol::Free(1), Symbol::Free(2)];

/// Of a chunk's logits.
const MAX_LOGITS: usize = 1 << 23;

/// How a sequence of so many tokens is run, of which so many are trained.
pub fn sizes(tokens: usize, trained: usize, vocabulary: usize) -> Bindings {
    let chunks = trained.div_ceil(most_rows(vocabulary));
    let mut at = Bindings::default();
    at.free[..3].copy_from_slice(&[tokens.max(2), chunks, trained.div_ceil(chunks).max(2)]);
    at
}

fn most_rows(vocabulary: usize) -> usize {
    (MAX_LOGITS / vocabulary / 64 * 64).clamp(64, 256)
}

/// What each value of one graph is in another, or in another stretch of the same.
type Copies = HashMap<Value, Value>;

/// Its first output has the loss of each row. The others are the gradients of each update's B and A, last update first.
pub fn build(decoder: &Decoder, adapter: &Adapter, bounds: Bindings) -> Result<Graph> {
    let guards = Guards::new(bounds);
    let mut graph = Graph::guarded(guards.clone());
    let hidden = decoder.hidden.ok_or_else(|| error!(Internal, "the decoder has no hidden state"))?;
    let parameters = graph.input(PARAMETERS, DType::F32, dims![adapter.values.len()])?;
    let mut builder = Builder { graph, decoder, adapter, parameters, factors: HashMap::new() };

    let mut copies = Copies::new();
    let mut layers = Vec::new();
    let edges = [&[0][..], &decoder.layer_starts, &[hidden.node + 1]].concat();
    for &[start, end] in edges.array_windows() {
        let first = builder.graph.nodes().len();
        builder.forward(&decoder.graph, start..end, SIZES[0], &mut copies)?;
        layers.push(first..builder.graph.nodes().len());
    }
    let trained = builder.factors.len();
    ensure!(trained == adapter.updates.len(), UnsupportedArchitecture, "an adapter of lm_head cannot be trained");
    let last = copies[&hidden];
    let [losses, of_hidden] = builder.cross_entropy(hidden, copies)?;
    let mut gradients = Copies::from([(last, of_hidden)]);
    builder.backward(layers, &mut gradients)?;

    let Builder { mut graph, factors, .. } = builder;
    graph.output("losses", losses);
    for factor in (0..trained).rev().flat_map(|update| factors[&update].into_iter().rev()) {
        let gradient = gradients.get(&factor).map_or_else(|| graph.zeros(&graph.sizes(factor)), |&own| Ok(own))?;
        graph.output(if graph.outputs.len() == 1 { names::GRADIENTS } else { "" }, gradient);
    }
    ensure!(guards.hold(sizes(2, 1, 1)), UnsupportedArchitecture, "the model's graph is not the same for all lengths");
    Ok(graph)
}

struct Builder<'a> {
    graph: Graph,
    decoder: &'a Decoder,
    adapter: &'a Adapter,
    parameters: Value,
    /// The A and the B of each update that has been met, by its index.
    factors: HashMap<usize, [Value; 2]>,
}

fn record(copies: &mut Copies, index: usize, node: &Node, copy: Value) {
    copies.extend((0..node.outputs.len()).map(|port| (Value { node: index, port }, copy.port(copy.port + port))));
}

impl Builder<'_> {
    /// Adds those nodes of a graph of the decoder, for so many tokens that have no past.
    fn forward(&mut self, source: &Graph, nodes: Range<usize>, tokens: Symbol, copies: &mut Copies) -> Result<()> {
        let size = |size: &Dim| size.with(Symbol::New, &tokens.into()).with(Symbol::Past, &Dim::ZERO);
        for index in nodes {
            let node = &source.nodes()[index];
            let is_cached = |input: &Value| matches!(source.op(*input), Op::State { .. });
            let inputs: Vec<_> = node.inputs.iter().filter(|it| !is_cached(it)).map(|input| copies[input]).collect();
            let copy = match node.op.resized(&size) {
                Op::State { .. } => continue,
                Op::Recurrent { ty, .. } => self.graph.zeros(&ty.shape)?,
                Op::Input { name, ty, .. } => self.graph.input(name, ty.dtype, ty.shape)?,
                op @ Op::MatMul(_) => self.graph.add(op, &inputs).and_then(|y| self.adapted(y))?,
                op => add_differentiable(&mut self.graph, op, &inputs)?,
            };
            record(copies, index, node, copy);
        }
        Ok(())
    }

    /// A matmul's result with its update, if it has one.
    fn adapted(&mut self, y: Value) -> Result<Value> {
        let graph = &mut self.graph;
        let [x, weight] = [0, 1].map(|input| graph.inputs(y)[input]);
        let mut updates = self.adapter.updates.iter().enumerate();
        let found =
            updates.find_map(|(index, update)| Some((index, update, update.runs_in(graph.weight(weight)?).pop()?)));
        let Some((index, update, run)) = found else { return Ok(y) };
        let [a, b] = update.ranges().map(|range| {
            let values = graph.slice(self.parameters, 0, range.start, range.len())?;
            graph.reshape(values, &dims![update.rank, range.len() / update.rank])
        });
        let [a, b] = [a?, b?];
        self.factors.insert(index, [a, b]);

        let shape = graph.sizes(y);
        let x = graph.reshape(x, &dims![Dim::product(&shape[..shape.len() - 1]), update.linear.inputs()])?;
        let a = graph.transpose(a, &[1, 0])?;
        let b = graph.slice(b, 1, run.from, run.count)?;
        let down = graph.add(Op::BatchMatMul, &[x, a])?;
        let down = graph.map(down * update.scale)?;
        let up = graph.add(Op::BatchMatMul, &[down, b])?;
        let up = graph.reshape(up, &shape)?;
        graph.map(y + up)
    }

    /// The losses, and the gradient of their sum for the decoder's `hidden` state.
    fn cross_entropy(&mut self, hidden: Value, mut copies: Copies) -> Result<[Value; 2]> {
        let [_, chunks, rows] = SIZES;
        let all = copies[&hidden];
        let graph = &mut self.graph;
        let shape = graph.sizes(all);
        let positions = graph.input(POSITIONS, DType::I32, dims![chunks, rows])?;
        let labels = graph.input(LABELS, DType::I32, dims![chunks, rows])?;
        let places = graph.input(ROWS, DType::I32, dims![&shape[1]])?;
        let [zero, row, col] = &std::array::from_fn(Expr::index);

        let chunk = graph.begin_loop(&[])?;
        let own = |table: Value| table.at([&chunk.trip().into(), row]);
        let x = graph.tabulate(DType::F32, &dims![1, rows, &shape[2]], all.at([zero, &own(positions), col]))?;
        copies.insert(hidden, x);
        let decoder = self.decoder;
        self.forward(&decoder.graph, hidden.node + 1..decoder.logits.node + 1, rows, &mut copies)?;
        let graph = &mut self.graph;
        let logits = copies[&decoder.logits];
        let logs = graph.add(Op::Softmax { log: true }, &[logits])?;
        let label = graph.tabulate(DType::I32, &dims![1, rows, 1], own(labels))?;
        let loss = graph.map_to(DType::F32, label.less(0).select(0.0, -logs.at([zero, row, &label.into()])))?;
        let of_logits = label.less(0).select(0.0, logs.exp() - label.equals(col));
        let of_logits = graph.map_to(DType::F32, of_logits)?;
        let of_x = backward(graph, Copies::from([(logits, of_logits)]), &[x])?.swap_remove(0);
        let of_x = of_x.ok_or_else(|| error!(Internal, "the logits do not follow from the hidden state"))?;
        let stacks = graph.end_loop(chunk, chunks.into(), &[], &[loss, of_x])?;

        let by_row = graph.reshape(stacks[1], &dims![Dim::from(chunks) * rows, &shape[2]])?;
        let place = places.at([row]);
        Ok([stacks[0], graph.tabulate(DType::F32, &shape, place.less(0).select(0.0, by_row.at([&place, col])))?])
    }

    /// Takes `gradients` back through the layers, until they are those of the factors.
    fn backward(&mut self, layers: Vec<Range<usize>>, gradients: &mut Copies) -> Result<()> {
        let graph = &mut self.graph;
        let [is_trained, is_activation] = [PARAMETERS, names::TOKENS].map(|name| dependents(graph, name));
        let factors: Vec<_> = sort::distinct(self.factors.values().flatten().copied());
        for layer in layers.into_iter().rev() {
            let pending = sort::distinct(gradients.keys().copied().filter(|it| !factors.contains(it)));
            let after: Vec<_> = pending.iter().map(|value| gradients[value]).collect();
            let mut copies = Copies::new();
            let mut leaves: Vec<_> = factors.iter().filter(|it| layer.contains(&it.node)).map(|&it| [it; 2]).collect();
            for index in layer.clone().filter(|&index| is_activation[index]) {
                let node = graph.nodes()[index].clone();
                for &input in node.inputs.iter().filter(|it| it.node < layer.start && is_activation[it.node]) {
                    if !copies.contains_key(&input) && graph.dtype(input).is_float() {
                        let recalled = graph.add(Op::Gradient(GradientOp::Recall), &[&[input], &after[..]].concat())?;
                        copies.insert(input, recalled);
                        leaves.extend(is_trained[input.node].then_some([input, recalled]));
                    }
                }
                let inputs: Vec<_> = node.inputs.iter().map(|input| *copies.get(input).unwrap_or(input)).collect();
                let copy = graph.add(node.op.clone(), &inputs)?;
                record(&mut copies, index, &node, copy);
            }
            let ends = pending.iter().filter(|value| layer.contains(&value.node));
            let seeds = ends.filter_map(|value| Some((copies[value], gradients.remove(value)?))).collect();
            let found = backward(graph, seeds, &Vec::from_iter(leaves.iter().map(|[_, own]| *own)))?;
            for ([value, _], gradient) in leaves.into_iter().zip(found) {
                gradient.map_or(Ok(()), |gradient| accumulate(graph, gradients, value, gradient))?;
            }
        }
        Ok(())
    }
}

/// For each node, whether it is the input of that name or follows from it.
fn dependents(graph: &Graph, name: &str) -> Vec<bool> {
    let mut flags: Vec<bool> = Vec::new();
    for node in graph.nodes() {
        let is_itself = matches!(&*node.op, Op::Input { name: own, .. } if own == name);
        flags.push(is_itself || node.inputs.iter().any(|input| flags[input.node]));
    }
    flags
}
