//! Turns a graph into jobs, for the sizes of one step of some sequences.

mod advance;
mod conv;
mod elements;
mod experts;
mod gradient;
mod host;
mod integers;
mod layers;
mod loops;
mod matmul;
mod memory;

use std::cell::OnceCell;
use std::ops::Range;

use advance::Share;
use lanecast_base::{Error, Result, ensure, error, parts};
use lanecast_interpreter::limits;
use lanecast_io::encoding::Encoding;
use lanecast_ir::session::{Place, missing_input};
use lanecast_ir::{Bindings, DType, Dim, Formula, Name, Node, Op, Type, Value, View};
use lanecast_simd::{Job, Tensor};
pub use memory::Constants;
use smallvec::{SmallVec, smallvec};

use crate::memory::{Buffer, Pool, bytes_for};
use crate::model::Model;
use crate::plan::Action;
use crate::session::{Held, Sequence};
use crate::weights::Packing;

type Shape = SmallVec<[usize; 5]>;
type Outputs = SmallVec<[Tensor; 1]>;

#[derive(Default)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// For each step.
    pub endings: Vec<Ending>,
    /// The inputs that it reads, with their addresses and the bytes that it needs of them.
    inputs: Vec<(Name, *mut u8, u64)>,
    /// What the host has written for it.
    literals: Vec<Buffer>,
    /// For each step, the outputs of each node.
    values: Vec<Vec<SmallVec<[Placed; 1]>>>,
    /// The pool's blocks, in the order in which it took them.
    blocks: Vec<usize>,
    /// Of each node in the model's order, and then of the endings.
    shares: Vec<Share>,
}

/// What a step leaves. Each tensor is dense, and of its widened type.
#[derive(Default)]
pub struct Ending {
    pub outputs: Vec<Option<Tensor>>,
    /// An input, which gets the last of these tokens.
    pub drawn: Option<(Name, Tensor)>,
    /// By their indices, the states that were not updated in place.
    pub caches: Vec<(usize, Tensor)>,
    pub recurrent: Vec<(usize, Tensor)>,
}

impl Plan {
    /// Whether the sequence's inputs are still where it reads them.
    pub fn reads(&self, sequence: &Sequence) -> bool {
        self.inputs.iter().all(|(name, first, bytes)| {
            sequence.inputs.get(name).is_some_and(|(buffer, given)| buffer.first() == *first && *given as u64 >= *bytes)
        })
    }
}

/// A value's tensor, and the pool's block that it is a view of.
type Placed = (Tensor, Option<usize>);

pub struct Planner<'a> {
    model: &'a Model,
    steps: &'a [Held],
    sequences: &'a mut [Sequence],
    pool: &'a mut Pool,
    constants: &'a mut Constants,
    plan: Plan,
    /// The step and the node at hand.
    step: usize,
    at: Bindings,
    node: usize,
    /// The blocks that the node has taken.
    taken: Vec<usize>,
    /// Those of the plan's blocks that the node had at the position before, and has not yet taken again.
    reused: Range<usize>,
    /// While a constant is planned, its buffers.
    kept: Option<Vec<Buffer>>,
    /// Whether the last action is a matmul that writes all of the node's result, and so can take its epilogue.
    can_fuse: bool,
    /// The first action of the loop that is being planned.
    body_start: usize,
    formulas: [OnceCell<Result<Formula>>; 4],
}

/// The graph has been checked, so this is a fault of ours, or a step that is past its bounds.
fn misfit() -> Error {
    error!(Internal, "a tensor does not have the shape that its op needs")
}

impl<'a> Planner<'a> {
    pub fn new(
        model: &'a Model,
        steps: &'a [Held],
        sequences: &'a mut [Sequence],
        pool: &'a mut Pool,
        constants: &'a mut Constants,
    ) -> Self {
        Self {
            model,
            steps,
            sequences,
            pool,
            constants,
            plan: Plan::default(),
            step: 0,
            at: steps[0].at,
            node: 0,
            taken: Vec::new(),
            reused: 0..0,
            kept: None,
            can_fuse: false,
            body_start: 0,
            formulas: Default::default(),
        }
    }

    /// `last` is the pool's last plan, if that was for a step like this one at another position.
    pub fn plan(mut self, last: Option<Plan>) -> Result<Plan> {
        if let Some(last) = last {
            self.plan = last;
            if self.advance()? {
                return Ok(self.plan);
            }
        }
        Self::new(self.model, self.steps, self.sequences, self.pool, self.constants).whole()
    }

    fn whole(mut self) -> Result<Plan> {
        let Self { model, steps, .. } = self;
        let graph = &model.graph;
        if graph.updates.is_empty() {
            steps.iter().try_for_each(|step| limits::check_graph(graph, &graph.last_uses(), step.at))?;
        }
        self.pool.begin();
        self.plan.endings = steps.iter().map(|_| Ending::default()).collect();
        self.plan.values = steps.iter().map(|_| graph.nodes().iter().map(|_| SmallVec::new()).collect()).collect();
        for &index in &model.order {
            let node = &graph.nodes()[index];
            self.node = index;
            let is_shared = steps.len() > 1 && !model.nodes[index].is_optional;
            let mut products = if is_shared { self.joined_matmuls(node)? } else { Vec::new() }.into_iter();
            for step in 0..steps.len() {
                self.turn_to(step);
                let outputs = if self.is_skipped(index) { Outputs::new() } else { self.lower(node, products.next())? };
                self.place(node, outputs);
            }
            self.release_from(0);
            self.end_share();
        }
        for step in 0..steps.len() {
            self.turn_to(step);
            self.end()?;
        }
        self.end_share();
        Ok(self.plan)
    }

    fn is_skipped(&self, node: usize) -> bool {
        self.model.nodes[node].is_optional
            && self.steps[self.step].outputs.len() <= self.model.graph.optional_output().unwrap_or(0)
    }

    fn end_share(&mut self) {
        let Plan { actions, blocks, shares, .. } = &mut self.plan;
        let [first_action, first_block] = shares.last().map_or([0; 2], |last| [last.actions.end, last.blocks.end]);
        shares.push(Share { actions: first_action..actions.len(), blocks: first_block..blocks.len() });
    }

    fn turn_to(&mut self, step: usize) {
        self.step = step;
        self.at = self.steps[step].at;
    }

    fn sequence(&mut self) -> &mut Sequence {
        &mut self.sequences[self.steps[self.step].slot]
    }

    fn size(&self, dim: &Dim) -> usize {
        dim.at(self.at).clamp(0, isize::MAX as i64) as usize
    }

    fn shape(&self, dims: &[Dim]) -> Shape {
        dims.iter().map(|dim| self.size(dim)).collect()
    }

    fn push(&mut self, job: impl Into<Job>) {
        self.act(Action::Job(job.into()));
    }

    fn act(&mut self, action: Action) {
        self.can_fuse = false;
        if self.kept.is_some() { &mut self.constants.actions } else { &mut self.plan.actions }.push(action);
    }

    fn placed(&self, node: &Node, outputs: Outputs) -> SmallVec<[Placed; 1]> {
        let values = &self.plan.values[self.step];
        let placed = outputs.into_iter().map(|tensor| {
            let read = node.inputs.iter().filter_map(|input| values[input.node].get(input.port)?.1);
            let block = self.taken.iter().copied().chain(read).find(|&block| self.pool.buffer(block).holds(&tensor));
            (tensor, block)
        });
        placed.collect()
    }

    /// Keeps a node's outputs, and frees those of its inputs that nothing else reads.
    fn place(&mut self, node: &Node, outputs: Outputs) {
        let placed = self.placed(node, outputs);
        placed.iter().flat_map(|(_, block)| *block).for_each(|block| self.pool.share(block));
        let values = &mut self.plan.values[self.step];
        values[self.node] = placed;
        for &input in &self.model.nodes[self.node].last_reads {
            values[input].iter().flat_map(|(_, block)| *block).for_each(|block| self.pool.release(block));
        }
    }

    fn tensor(&mut self, value: Value) -> Result<Tensor> {
        if let Some((tensor, _)) = self.plan.values[self.step][value.node].get(value.port) {
            return Ok(tensor.clone());
        }
        let ty = self.model.graph.ty(value);
        let shape = self.shape(&ty.shape);
        if let Op::State { index, .. } = *self.model.graph.op(value) {
            return self.sequence().states.cache(index, &shape);
        }
        let stored = self.model.nodes[value.node].weights.first().ok_or_else(misfit)?;
        let dtype = match stored.packing {
            Packing::Encoded(Encoding::F32) => DType::F32,
            Packing::Encoded(Encoding::F16) => DType::F16,
            Packing::Encoded(Encoding::BF16) => DType::BF16,
            _ => ty.dtype,
        };
        let tensor = Tensor::dense(stored.buffer.first(), dtype, &shape);
        // A formula counts the elements that it loads with an I32.
        ensure!(
            bytes_for(DType::U8, &shape) < 1 << 31,
            OutOfMemory,
            "a tensor of {ty:?} is too large for the cpu backend"
        );
        Some(tensor).filter(|_| bytes_for(dtype, &shape) <= stored.bytes as u64).ok_or_else(misfit)
    }

    fn tensors(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        values.iter().map(|&value| self.tensor(value)).collect()
    }

    /// A matmul's `product` may have been planned already, with those of other sequences.
    fn lower(&mut self, node: &Node, product: Option<Tensor>) -> Result<Outputs> {
        let ty = &node.outputs[0];
        let result = match &*node.op {
            // These are read only if an op needs them as ordinary tensors.
            Op::Constant { .. } | Op::State { .. } => return Ok(Outputs::new()),
            Op::View(view) => self.view(view, node.inputs[0], ty)?,
            Op::Carried { .. } => self.carried(node.inputs[0])?,
            Op::Repeat { trips, carried } => {
                return self.repeat(self.size(trips), *carried, &node.inputs, &node.outputs);
            }
            _ if self.model.nodes[self.node].is_constant => {
                self.once(true, 0, |own| Ok(own.op(&node.op, &node.inputs, &node.outputs)?.remove(0)))?
            }
            Op::WithEpilogue(fused) => {
                let (inner, others) = node.inputs.split_at(fused.operands);
                let others = self.tensors(others)?;
                let result = match product {
                    Some(product) => product,
                    None => self.op(&fused.op, inner, &self.model.graph.types_of(&fused.op, inner)?)?.remove(0),
                };
                self.epilogue(&fused.formula, |result| fused.arguments(&others, result), &result, ty)?
            }
            op => return product.map_or_else(|| self.op(op, &node.inputs, &node.outputs), |it| Ok(smallvec![it])),
        };
        Ok(smallvec![result])
    }

    fn op(&mut self, op: &Op, inputs: &[Value], outputs: &[Type]) -> Result<Outputs> {
        let ty = &outputs[0];
        let shape = &self.shape(&ty.shape);
        limits::check_size(ty, shape)?;
        let keeps_state = matches!(
            op,
            Op::Append | Op::RopeAppend { .. } | Op::LinearAttention(_) | Op::Recurrence(_) | Op::Sample { .. }
        );
        if shape.contains(&0) && !keeps_state {
            return outputs.iter().map(|ty| self.allocate(ty.dtype.widened(), &self.shape(&ty.shape))).collect();
        }
        let result = match op {
            Op::Input { name, stored, .. } => self.input(name, *stored, shape)?,
            Op::Literal { values, dtype } => {
                let bytes = dtype.widened().encode(values.iter().map(|value| value.at(self.at)));
                self.literal(Buffer::of(&bytes)?, dtype.widened(), shape)
            }
            Op::Recurrent { index, .. } => {
                let has_past = self.at.past > 0;
                let bytes = bytes_for(ty.dtype.widened(), shape);
                match self
                    .sequence()
                    .states
                    .recurrent
                    .get(index)
                    .filter(|state| has_past && state.size() as u64 == bytes)
                {
                    Some(state) => Tensor::dense(state.first(), ty.dtype.widened(), shape),
                    None => self.literal(Buffer::new(bytes)?, ty.dtype.widened(), shape),
                }
            }
            Op::Map { .. } | Op::Reduce { .. } if let Some(result) = self.formula(op, inputs, shape)? => result,
            Op::Concat { axis } => self.concat(inputs, *axis, ty.dtype.widened(), shape)?,
            Op::Gather => self.gather(inputs[1], shape)?,
            Op::MatMul(attrs) => {
                let x = self.tensor(inputs[0])?;
                let y = self.matmul(*attrs, &x, &inputs[2..], None)?;
                y.reshape(shape).ok_or_else(misfit)?
            }
            Op::Experts { attrs, count } => self.experts(*attrs, *count, inputs, shape)?,
            Op::BatchMatMul if let Some(result) = self.batch_matmul(inputs, shape)? => result,
            Op::Conv(attrs) if let Some(result) = self.conv(attrs, inputs, shape)? => result,
            Op::Softmax { log } => self.softmax(inputs[0], *log)?,
            Op::Sort { descending } if self.model.graph.dtype(inputs[0]).widened() == DType::F32 => {
                self.sort(inputs[0], *descending)?
            }
            Op::Norm(attrs) => return self.norm_of(*attrs, &inputs[..1], &inputs[1..]),
            Op::AddNorm(attrs) => return self.norm_of(*attrs, &inputs[..2], &inputs[2..]),
            Op::Rope(attrs) => {
                let x = self.rows(inputs[0])?;
                self.rope(*attrs, x, &inputs[1..])?
            }
            Op::Append => {
                let x = self.tensor(inputs[1])?;
                self.append(inputs[0], &x)?
            }
            Op::RopeAppend { rope, epsilons } => return self.rope_append(*rope, *epsilons, inputs),
            Op::Attention(attrs) => self.attention(attrs, inputs, shape)?,
            Op::LinearAttention(attrs) => return self.linear_attention(*attrs, inputs, outputs),
            Op::Recurrence(attrs) => return self.recurrence(*attrs, inputs, shape),
            Op::Gradient(op) => return parts::training::fetched(|| self.gradient(op, inputs, outputs)),
            Op::Sample { position } => self.sample(self.size(position), inputs, shape)?,
            _ => return self.interpret(op, inputs, outputs),
        };
        Ok(smallvec![result])
    }

    fn input(&mut self, name: &Name, stored: DType, shape: &[usize]) -> Result<Tensor> {
        let (buffer, given) = self.sequence().inputs.get(name).ok_or_else(|| missing_input(name))?;
        let [given, needed] = [*given as u64 / stored.bytes() as u64, bytes_for(DType::U8, shape)];
        ensure!(given >= needed, InvalidArgument, "input {name:?} has {given} of its {needed} elements");
        let first = buffer.first();
        self.plan.inputs.push((name.clone(), first, bytes_for(stored, shape)));
        Ok(Tensor::dense(first, stored, shape))
    }

    fn view(&mut self, view: &View, input: Value, ty: &Type) -> Result<Tensor> {
        let shape = &self.shape(&ty.shape);
        let x = self.tensor(input)?;
        match view {
            View::Reshape(_) if let Some(same) = x.reshape(shape) => Some(same),
            View::Reshape(_) => self.dense(input)?.reshape(shape),
            View::Transpose(order) => Some(x.transpose(order)),
            View::Slice { axis, start, .. } => x.slice(*axis, self.size(start), shape[*axis]),
            View::Expand(_) => x.broadcast(shape),
            View::Widen => Some(x),
        }
        .ok_or_else(misfit)
    }

    /// Plans what is left of a step after its nodes.
    fn end(&mut self) -> Result<()> {
        let graph = &self.model.graph;
        for (&output, &place) in graph.outputs.iter().zip(&self.steps[self.step].outputs) {
            limits::check_size(graph.ty(output), &self.shape(graph.shape(output)))?;
            let tensor = (place != Place::Nowhere).then(|| self.tensor(output).and_then(|x| self.made_dense(x)));
            self.plan.endings[self.step].outputs.push(tensor.transpose()?);
        }
        for (node, state) in graph.nodes().iter().enumerate().filter(|_| !graph.updates.is_empty()) {
            let (Op::State { index, .. } | Op::Recurrent { index, .. }) = *state.op else { continue };
            let update = graph.updates[index];
            let appends = matches!(graph.op(update), Op::Append | Op::RopeAppend { .. });
            if appends && graph.inputs(update).contains(&Value { node, port: 0 }) {
                continue;
            }
            let x = self.tensor(update)?;
            if let Op::State { storage, .. } = *state.op {
                let stored = self.allocate(DType::F32, &x.shape())?;
                self.store(&x, storage, &stored)?;
                self.plan.endings[self.step].caches.push((index, stored));
            } else {
                // It may be a view of a state, which the ending overwrites.
                let is_own = self.plan.values[self.step][update.node].get(update.port).is_some_and(|it| it.1.is_some());
                let x = if is_own { self.made_dense(x)? } else { self.copied(&x)? };
                self.plan.endings[self.step].recurrent.push((index, x));
            }
        }
        Ok(())
    }
}
