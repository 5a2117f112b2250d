//! Interprets the graph, sharing nothing with the plan or the shaders. It is the reference that
//! the kernels are tested against, so it is plain rather than fast.

mod ops;
mod sample;

use std::collections::{HashMap, VecDeque};

use async_trait::async_trait;
use ndarray::{ArcArray, ArrayD, Axis, IxDyn, Slice};

use super::{Session, Step, transfer};
use crate::error::{Result, error};
use crate::graph::{Bindings, Dim, Graph, Node, Op, Sampling, Storage, TOKEN_AXIS, Unary, Value};
use crate::report::Reporter;
use crate::weight::Weight;
use ops::Matrix;

type Array = ArcArray<f32, IxDyn>;

pub struct Interpreter {
    graph: Graph,
    bounds: Bindings,
    /// As in the file: rows are decoded when they are used.
    weights: HashMap<Weight, Vec<u8>>,
    /// The constants that are read as ordinary tensors, by node, once decoded.
    constants: HashMap<usize, Array>,
    inputs: HashMap<usize, Vec<f32>>,
    states: HashMap<usize, Array>,
    /// For each node, the last node that reads one of its outputs.
    last_use: Vec<usize>,
    finished: VecDeque<Vec<Vec<f32>>>,
}

impl Interpreter {
    pub async fn load(graph: Graph, bounds: Bindings, reporter: &Reporter) -> Result<Self> {
        let mut weights = HashMap::new();
        let mut last_use = vec![0; graph.nodes().len()];
        for (index, node) in graph.nodes().iter().enumerate() {
            node.inputs.iter().for_each(|input| last_use[input.node] = index);
            if let Op::Constant { weight, .. } = &node.op {
                weights.insert(weight.clone(), Vec::new());
            }
        }
        graph.roots().for_each(|root| last_use[root.node] = usize::MAX);

        let (wanted, mut data): (Vec<_>, Vec<_>) =
            weights.iter_mut().map(|(weight, data)| ((weight, 0..weight.rows), data)).unzip();
        for ((weight, _), data) in wanted.iter().zip(&mut data) {
            let reserved = data.try_reserve_exact(weight.rows.saturating_mul(weight.row_bytes()));
            reserved.map_err(|_| error!(OutOfMemory, "there is no memory for a weight of {weight:?}"))?;
        }
        transfer::stream(&wanted, reporter, async |index, _, piece| {
            data[index].extend(piece);
            Ok(())
        })
        .await?;
        let (constants, inputs, states, finished) = Default::default();
        Ok(Self { graph, bounds, weights, constants, inputs, states, last_use, finished })
    }

    fn run(&mut self, at: Bindings, wanted_outputs: usize) -> Result<()> {
        let mut values: Vec<Vec<Array>> = Vec::new();
        for index in 0..self.graph.nodes().len() {
            let node = self.graph.nodes()[index].clone();
            values.push(self.evaluate(&node, &values, at)?);
            for input in node.inputs.iter().filter(|input| self.last_use[input.node] == index) {
                values[input.node].clear();
            }
        }
        for node in self.graph.nodes() {
            if let Op::State { index, storage, .. } = node.op {
                let update = self.graph.updates[index];
                self.states.insert(index, stored(&values[update.node][update.port], storage));
            }
        }
        if wanted_outputs > 0 {
            let outputs = self.graph.outputs[..wanted_outputs].to_vec();
            let outputs = outputs.into_iter().map(|output| Ok(self.array(output, &values)?.into_iter().collect()));
            let outputs = outputs.collect::<Result<_>>()?;
            self.finished.push_back(outputs);
        }
        Ok(())
    }

    fn evaluate(
        &mut self,
        Node { op, inputs, outputs }: &Node,
        values: &[Vec<Array>],
        at: Bindings,
    ) -> Result<Vec<Array>> {
        let size = |dim: &Dim| dim.at(at).max(0) as usize;
        let shape: Vec<usize> = outputs[0].shape.iter().map(size).collect();
        let is_matrix = |input: usize| matches!((op, input), (Op::Gather, 0) | (Op::MatMul { .. }, 1));
        let tensors = inputs.iter().enumerate().filter(|&(index, _)| !is_matrix(index));
        let args = tensors.map(|(_, &input)| self.array(input, values)).collect::<Result<Vec<_>>>()?;
        let result = match (op, &args[..]) {
            (Op::Constant { .. } | Op::Literal { .. }, _) => return Ok(Vec::new()),
            (Op::Input { index, .. }, _) => {
                let given = self.inputs.get(index).and_then(|given| given.get(..shape.iter().product()));
                given.and_then(|given| ArrayD::from_shape_vec(shape, given.to_vec()).ok())
            }
            (Op::State { index, .. }, _) => return Ok(vec![self.state(*index, &shape)]),
            (Op::View(view), [x]) => view.apply(x.view(), &shape, |dim| Some(size(dim))),
            (Op::Map { expr, .. }, _) => ops::map(expr, &args, &shape),
            (Op::Concat { axis }, _) => ops::concat(*axis, &args),
            (Op::Gather, [indices]) => self.matrix(inputs[0]).and_then(|table| table.gather(indices, &shape)),
            (Op::MatMul { gated }, [x]) => self.matrix(inputs[1]).and_then(|weight| weight.multiply(x, *gated, &shape)),
            (Op::Norm { epsilon }, [x, gain]) => Some(ops::norm(x, gain, epsilon.0)),
            (Op::AddNorm { epsilon }, [a, b, gain]) => {
                let sum = (a + b).into_shared();
                return Ok(vec![ops::norm(&sum, gain, epsilon.0).into(), sum]);
            }
            (Op::Rope { interleaved }, [x, cos, sin]) => Some(ops::rope(x, cos, sin, *interleaved)),
            (Op::Append, [state, x]) => self.append(inputs[0], state, x),
            (Op::RopeAppend { interleaved }, [q, k, v, cos, sin, keys, values]) => {
                let [q, k] = [q, k].map(|x| ops::rope(x, cos, sin, *interleaved).into_shared());
                let caches = [self.append(inputs[5], keys, &k), self.append(inputs[6], values, v)];
                return Ok([q].into_iter().chain(caches.into_iter().flatten().map(Array::from)).collect());
            }
            (Op::Attention { scale, causal_offset }, [q, k, v]) => {
                Some(ops::attention([q, k, v], scale.0, causal_offset.as_ref().map(size), &shape))
            }
            (Op::Sample { position }, [logits, settings, _]) => {
                let sampling = Sampling::decode(&settings.flatten().to_vec());
                let token = sample::sample(&logits.flatten().to_vec(), sampling, size(position) as u32);
                if let Op::Input { index, .. } = self.graph.op(inputs[2]) {
                    self.inputs.insert(*index, vec![token]);
                }
                Some(ArrayD::from_elem(shape, token))
            }
            _ => None,
        };
        result.map(|array| vec![array.into()]).ok_or_else(|| error!(Internal, "{op:?} cannot be evaluated at {at:?}"))
    }

    fn array(&mut self, value: Value, values: &[Vec<Array>]) -> Result<Array> {
        if let Some(array) = values[value.node].get(value.port).or(self.constants.get(&value.node)) {
            return Ok(array.clone());
        }
        let ty = self.graph.ty(value);
        let shape: Vec<usize> = ty.shape.iter().flat_map(Dim::fixed).collect();
        let array = self.matrix(value).and_then(|matrix| matrix.decode(&shape));
        let array = array.ok_or_else(|| error!(UnsupportedOp, "integers ({ty:?}) can only be used as shapes"))?;
        Ok(self.constants.entry(value.node).or_insert(array.into()).clone())
    }

    fn matrix(&self, value: Value) -> Option<Matrix<'_>> {
        let (weight, data) = self.weights.get_key_value(self.graph.weight(value)?)?;
        Some(Matrix { weight, data })
    }

    /// Cut to `shape`. Positions that were never written are zero, as on a GPU.
    fn state(&self, index: usize, shape: &[usize]) -> Array {
        let mut state = Array::zeros(shape);
        if let Some(kept) = self.states.get(&index) {
            let (axis, common) = (Axis(TOKEN_AXIS), Slice::from(..shape[TOKEN_AXIS].min(kept.shape()[TOKEN_AXIS])));
            state.slice_axis_mut(axis, common).assign(&kept.slice_axis(axis, common));
        }
        state
    }

    fn append(&self, source: Value, state: &Array, x: &Array) -> Option<ArrayD<f32>> {
        let &Op::State { storage, .. } = self.graph.op(source) else { return None };
        ops::concat(TOKEN_AXIS, &[state.clone(), stored(x, storage)])
    }
}

fn stored(x: &Array, storage: Storage) -> Array {
    match storage {
        Storage::F32 => x.clone(),
        Storage::F16 => x.mapv(|value| Unary::RoundToF16.apply(value)).into(),
    }
}

#[async_trait(?Send)]
impl Session for Interpreter {
    fn bounds(&self) -> Bindings {
        self.bounds
    }

    fn steps_in_flight(&self) -> usize {
        1
    }

    fn kernels(&self, _new: usize) -> Vec<&str> {
        Vec::new()
    }

    async fn submit(&mut self, Step { at, inputs, outputs }: Step<'_>) -> Result<()> {
        self.inputs.extend(inputs.iter().map(|(index, values)| (*index, values.to_vec())));
        self.run(at, outputs)
    }

    async fn receive(&mut self) -> Result<Option<Vec<Vec<f32>>>> {
        // Gives the caller a chance to cancel between steps.
        futures_lite::future::yield_now().await;
        Ok(self.finished.pop_front())
    }
}
