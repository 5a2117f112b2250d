//! Gives each value a place and each op its dispatches.

use std::collections::HashMap;

use super::{Kept, Program, Size, scratch};
use crate::error::{Result, bail, error};
use crate::graph::{Dim, Expr, Graph, Node, Op, Storage, Symbol, TOKEN_AXIS, Value, View, dims};
use crate::kernels::{self, Attention, BufferId, Dispatch, Rotation, Target, Tensor, WeightPart};

pub fn program(graph: &Graph, target: Target, kept: &mut Kept) -> Result<Program> {
    let mut lowering =
        Lowering { graph, target, kept, places: HashMap::new(), dispatches: Vec::new(), scratch: Vec::new() };
    for (index, node) in graph.nodes().iter().enumerate() {
        let places = lowering.node(node)?;
        lowering
            .places
            .extend(places.into_iter().enumerate().map(|(port, place)| (Value { node: index, port }, place)));
    }
    let outputs = graph.outputs.iter().map(|&output| lowering.output(output)).collect::<Result<_>>()?;
    lowering.update_states()?;
    let Lowering { dispatches, scratch, .. } = lowering;
    let mut program = Program { max_new: target.bounds.new, dispatches, scratch, outputs };
    scratch::share(&mut program, target.bounds);
    Ok(program)
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: Target,
    kept: &'a mut Kept,
    places: HashMap<Value, Tensor>,
    dispatches: Vec<Dispatch>,
    scratch: Vec<Size>,
}

impl Lowering<'_> {
    /// Returns the places of the node's outputs.
    fn node(&mut self, Node { op, inputs, outputs }: &Node) -> Result<Vec<Tensor>> {
        let shape = &outputs[0].shape;
        let place = match op {
            // How a constant is stored depends on who reads it.
            Op::Constant { .. } | Op::Literal { .. } => return Ok(Vec::new()),
            Op::Input { index, ty } => self.kept.input(*index, ty),
            Op::State { index, ty, storage } => {
                self.kept.state(*index, ty, *storage).slice(TOKEN_AXIS, 0, Symbol::Past)
            }
            Op::View(view) => {
                let x = self.place(inputs[0])?;
                self.view(&x, view)
            }
            Op::Map { expr, .. } => {
                let (args, y) = (self.places_of(inputs)?, self.dense(shape));
                self.dispatches.push(kernels::map(expr, &args, &y));
                y
            }
            Op::Concat { axis } => self.concat(inputs, *axis, shape)?,
            Op::Gather => self.gather(inputs, shape)?,
            Op::MatMul { gated } => self.product(inputs, *gated, shape)?,
            Op::Norm { epsilon } | Op::AddNorm { epsilon } => return self.norm(inputs, epsilon.0, shape),
            Op::Rope { interleaved } => {
                let (places, y) = (self.places_of(inputs)?, self.by_token(shape));
                self.dispatches.push(
                    Rotation { interleaved: *interleaved, cos: &places[1], sin: &places[2] }.rope(&places[0], &y),
                );
                y
            }
            Op::Append => {
                let places = self.places_of(inputs)?;
                let (tail, whole) = extend(&places[0], &places[1]);
                self.dispatches.push(kernels::append(&places[1], &tail));
                whole
            }
            Op::RopeAppend { interleaved } => return self.rope_append(inputs, *interleaved, shape),
            Op::Attention { scale, causal_offset } => {
                let (places, y, target) = (self.places_of(inputs)?, self.by_token(shape), self.target);
                let [q, k, v] = [0, 1, 2].map(|input| &places[input]);
                let attention = Attention { q, k, v, y: &y, scale: scale.0, causal_offset: causal_offset.as_ref() };
                let dispatches = attention.dispatches(&target, |shape| self.dense(&shape))?;
                self.dispatches.extend(dispatches);
                y
            }
            Op::Sample { position } => {
                let [logits, settings, tokens] = [self.flat(inputs[0])?, self.flat(inputs[1])?, self.flat(inputs[2])?];
                let peaks = self.dense(&kernels::peaks_shape(&logits));
                self.dispatches.extend(kernels::sample(&self.target, position, [&logits, &settings, &peaks, &tokens]));
                tokens.slice(0, 0, 1)
            }
        };
        Ok(vec![place])
    }

    fn concat(&mut self, inputs: &[Value], axis: usize, shape: &[Dim]) -> Result<Tensor> {
        let (y, mut start) = (self.dense(shape), Dim::ZERO);
        for part in self.places_of(inputs)? {
            self.copy(&part, &y.slice(axis, &start, &part.shape[axis]));
            start = start + &part.shape[axis];
        }
        Ok(y)
    }

    fn gather(&mut self, inputs: &[Value], shape: &[Dim]) -> Result<Tensor> {
        let (indices, y) = (self.flat(inputs[1])?, self.dense(shape));
        let rows = self.rows(&y);
        for part in self.parts(inputs[0])? {
            self.dispatches.push(kernels::gather(&part, &indices, &rows));
        }
        Ok(y)
    }

    fn product(&mut self, inputs: &[Value], gated: bool, shape: &[Dim]) -> Result<Tensor> {
        let (x, y) = (self.place(inputs[0])?, self.dense(shape));
        let (x, rows) = (self.rows(&x), self.rows(&y));
        for part in self.parts(inputs[1])? {
            self.dispatches.push(kernels::product(&self.target, &part, gated, &x, &rows));
        }
        Ok(y)
    }

    /// With three inputs it is the fused form, which has two outputs.
    fn norm(&mut self, inputs: &[Value], epsilon: f32, shape: &[Dim]) -> Result<Vec<Tensor>> {
        let places = self.places_of(inputs)?;
        let (addends, gain) = places.split_at(inputs.len() - 1);
        let outputs: Vec<_> = addends.iter().map(|_| self.dense(shape)).collect();
        let [from, to] =
            [addends, &outputs].map(|tensors| tensors.iter().map(|tensor| self.rows(tensor)).collect::<Vec<_>>());
        let residual = from.get(1).zip(to.get(1)).map(Into::into);
        self.dispatches.push(kernels::norm(&self.target, epsilon, [&from[0], &gain[0], &to[0]], residual));
        Ok(outputs)
    }

    fn rope_append(&mut self, inputs: &[Value], interleaved: bool, shape: &[Dim]) -> Result<Vec<Tensor>> {
        let (places, y) = (self.places_of(inputs)?, self.by_token(shape));
        let [q, k, v, cos, sin, keys, values] = std::array::from_fn(|input| &places[input]);
        let ((new_keys, keys), (new_values, values)) = (extend(keys, k), extend(values, v));
        self.dispatches.push(Rotation { interleaved, cos, sin }.rope_append([q, k, v], [&y, &new_keys, &new_values]));
        Ok(vec![y, keys, values])
    }

    /// Copies each new state into its buffer, unless it was made there.
    fn update_states(&mut self) -> Result<()> {
        for node in self.graph.nodes() {
            let Op::State { index, ty, storage } = &node.op else { continue };
            let (state, update) = (self.kept.state(*index, ty, *storage), self.place(self.graph.updates[*index])?);
            if update.buffer != state.buffer {
                self.dispatches.push(kernels::append(&update, &state));
            }
        }
        Ok(())
    }

    fn output(&mut self, value: Value) -> Result<Tensor> {
        let place = self.place(value)?;
        Ok(if place.is_dense() && place.storage == Storage::F32 { place } else { self.dense_copy(&place) })
    }

    fn place(&mut self, value: Value) -> Result<Tensor> {
        match self.graph.op(value) {
            Op::Constant { weight, ty } => Ok(self.kept.plain(weight, &ty.shape)),
            Op::Literal { .. } => {
                bail!(UnsupportedOp, "integers ({:?}) can only be used as shapes", self.graph.ty(value))
            }
            _ => Ok(self.places[&value].clone()),
        }
    }

    fn places_of(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        values.iter().map(|&value| self.place(value)).collect()
    }

    fn parts(&mut self, value: Value) -> Result<Vec<WeightPart>> {
        let weight = self.graph.weight(value).ok_or_else(|| error!(Internal, "a weight is not a constant"))?;
        Ok(self.kept.parts(weight))
    }

    fn allocate(&mut self, shape: &[Dim]) -> BufferId {
        self.scratch.push(Size(vec![Dim::product(shape) * 4]));
        BufferId::Scratch(self.scratch.len() - 1)
    }

    fn dense(&mut self, shape: &[Dim]) -> Tensor {
        Tensor::dense(self.allocate(shape), Storage::F32, shape)
    }

    /// For `[batch, heads, tokens, width]`: a token's heads lie together, so joining them is free.
    fn by_token(&mut self, shape: &[Dim]) -> Tensor {
        Tensor::ordered(self.allocate(shape), Storage::F32, shape, &[0, 2, 1, 3])
    }

    fn copy(&mut self, from: &Tensor, to: &Tensor) {
        self.dispatches.push(kernels::map(&Expr::Arg(0), std::slice::from_ref(from), to));
    }

    fn dense_copy(&mut self, x: &Tensor) -> Tensor {
        let y = self.dense(&x.shape);
        self.copy(x, &y);
        y
    }

    fn view(&mut self, x: &Tensor, view: &View) -> Tensor {
        match (x.view(view), view) {
            (Some(viewed), _) => viewed,
            (None, View::Reshape(shape)) => Tensor::dense(self.dense_copy(x).buffer, Storage::F32, shape),
            (None, _) => unreachable!("only a reshape can need a copy"),
        }
    }

    fn flat(&mut self, value: Value) -> Result<Tensor> {
        let x = self.place(value)?;
        Ok(self.view(&x, &View::Reshape(dims![x.count()])))
    }

    /// As `[rows, width]`.
    fn rows(&mut self, x: &Tensor) -> Tensor {
        self.view(x, &View::Reshape(dims![Dim::product(&x.shape[..x.shape.len() - 1]), x.width()]))
    }
}

/// Where `x` goes at the end of `state`, and the state with it.
fn extend(state: &Tensor, x: &Tensor) -> (Tensor, Tensor) {
    let (past, new) = (&state.shape[TOKEN_AXIS], &x.shape[TOKEN_AXIS]);
    (state.slice(TOKEN_AXIS, past, new), state.slice(TOKEN_AXIS, 0, past + new))
}
