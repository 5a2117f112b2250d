//! The ops on KV caches. A cache that would outgrow a binding lies in several buffers, each with a run of its
//! heads, and these ops then have their dispatches once for each run.

use lanecast_base::Result;
use lanecast_io::encoding::UNIT;
use lanecast_ir::{
    self, Bindings, DType, Dim, Extras, Float, Graph, Node, Norm, NormKind, Op, Rope, Storage, Symbol, TOKEN_AXIS,
    Type, Value, View, dims,
};
use lanecast_kernels::{AttentionKernel, RopeKernel, TensorView};

use super::BufferSize;
use super::rings::Rings;
use super::tensors::Lowering;

/// Each head's codes are whole blocks.
pub fn stored_width(ty: &Type, storage: Storage) -> Dim {
    match (storage, ty.width()) {
        (Storage::Codes(_), Some(width)) => width.next_multiple_of(UNIT).into(),
        _ => ty.shape[3].clone(),
    }
}

/// Of some heads of a cache, which is a ring if it has a `period`.
pub fn size(ty: &Type, storage: Storage, heads: &Dim, period: Option<usize>) -> BufferSize {
    let token_bytes = match (storage, ty.width()) {
        (Storage::Codes(bits), Some(width)) => &ty.shape[0] * (width.div_ceil(UNIT) * 4 * (bits + 1)),
        _ => &ty.shape[0] * &ty.shape[3] * storage.dtype().bytes(),
    };
    BufferSize { period, ..BufferSize::of(token_bytes * heads * Dim::total()) }
}

/// The same for all of a graph's caches, so that keys and values are split alike.
pub fn heads_per_buffer(graph: &Graph, rings: &Rings, bounds: Bindings, binding_limit: u64) -> usize {
    let heads = graph.nodes().iter().filter_map(|node| match &*node.op {
        Op::State { index, ty, storage } => Some(size(ty, *storage, &Dim::ONE, rings.tokens(*index)).exactly(bounds)),
        _ => None,
    });
    (binding_limit / heads.fold(1, u64::max)).max(1) as usize
}

/// `x` in as many runs of heads as a cache has. It may have several heads for each of the cache's.
pub fn by_runs(x: &TensorView, runs: &[TensorView]) -> Vec<TensorView> {
    if runs.len() == 1 {
        return vec![x.clone()];
    }
    let group = x.size(1) / runs.iter().map(|run| run.size(1)).sum::<usize>();
    let mut end = 0;
    let slice = |run: &TensorView| {
        end += group * run.size(1);
        x.slice(1, end - group * run.size(1), group * run.size(1))
    };
    runs.iter().map(slice).collect()
}

/// Where `x` goes at the end of each run of a cache, and the runs with it.
fn extend(runs: &[TensorView], x: &TensorView) -> (Vec<TensorView>, Vec<TensorView>) {
    let past = &runs[0].shape[TOKEN_AXIS];
    let new = &x.shape[TOKEN_AXIS];
    runs.iter().map(|run| (run.slice(TOKEN_AXIS, past, new), run.slice(TOKEN_AXIS, 0, past + new))).unzip()
}

impl Lowering<'_> {
    /// The runs of each output, if it is one of these ops.
    pub(super) fn on_caches(
        &mut self,
        Node { op, inputs, outputs, .. }: &Node,
    ) -> Result<Option<Vec<Vec<TensorView>>>> {
        Ok(Some(match &**op {
            Op::State { index, ty, storage } => {
                vec![
                    self.persistent
                        .state(*index, ty, *storage)
                        .iter()
                        .map(|run| run.slice(TOKEN_AXIS, 0, Symbol::Past))
                        .collect(),
                ]
            }
            Op::Append => {
                let x = self.tensor(inputs[1]);
                let (tails, whole) = extend(&self.tensors[&inputs[0]], &x);
                self.dispatches
                    .extend(by_runs(&x, &tails).iter().zip(&tails).map(|(x, tail)| lanecast_kernels::append(x, tail)));
                vec![whole]
            }
            Op::RopeAppend { rope, epsilons } => self.rope_append(inputs, *rope, *epsilons),
            Op::Attention(attrs) => vec![vec![self.attention(inputs, attrs, &outputs[0])?]],
            _ => return Ok(None),
        }))
    }

    fn rope_append(&mut self, inputs: &[Value], attrs: Rope, mut epsilons: Option<[Float; 2]>) -> Vec<Vec<TensorView>> {
        let mut tensors = self.tensors_of(&inputs[..5]);
        let norm_weights = inputs.get(7).map(|&norm_weights| self.tensor(norm_weights));
        // The norm weights fit among the bindings only where two of the others share one.
        let shares = |(a, b): (usize, usize)| tensors[a].buffer == tensors[b].buffer;
        if let Some(norm_weights) = norm_weights.as_ref().filter(|_| ![(0, 1), (0, 2), (1, 2)].into_iter().any(shares))
        {
            for (side, epsilon) in epsilons.take().into_iter().flatten().enumerate() {
                tensors[side] = self.norm_heads(&tensors[side], epsilon, &norm_weights.slice(0, side, 1));
            }
        }
        let [q, k, v, cos, sin] = std::array::from_fn(|input| &tensors[input]);
        let y = self.by_token(&tensors[0].shape);
        let [(new_keys, keys), (new_values, values)] = [5, 6].map(|input| extend(&self.tensors[&inputs[input]], k));
        let [q, k, v, rotated] = [q, k, v, &y].map(|x| by_runs(x, &keys));
        let rotation = RopeKernel { attrs, cos, sin };
        if let ([new_keys], [new_values], None) = (&new_keys[..], &new_values[..], &norm_weights)
            && let Some(fused) = self.rotated_matmul(&inputs[..3], &rotation, [&y, new_keys, new_values])
        {
            self.dispatches.push(fused);
            return vec![vec![y], keys, values];
        }
        for run in 0..keys.len() {
            let from = [&q[run], &k[run], &v[run]];
            let to = [&rotated[run], &new_keys[run], &new_values[run]];
            self.dispatches.push(rotation.rope_append(&self.target, from, epsilons.zip(norm_weights.as_ref()), to));
        }
        vec![vec![y], keys, values]
    }

    fn norm_heads(&mut self, x: &TensorView, epsilon: Float, norm_weight: &TensorView) -> TensorView {
        let x = self.view(x, &View::Transpose(vec![0, 2, 1, 3]));
        let norm_weight = self.joined(norm_weight, 0);
        let y = self.dense(DType::F32, &x.shape);
        let rows = [self.rows(&x), self.rows(&y)];
        let attrs = Norm { epsilon, kind: NormKind::Rms };
        self.dispatches.push(lanecast_kernels::norm(&self.target, attrs, rows.each_ref(), &[norm_weight], None, None));
        self.view(&y, &View::Transpose(vec![0, 2, 1, 3]))
    }

    fn attention(&mut self, inputs: &[Value], attrs: &lanecast_ir::AttentionForm, ty: &Type) -> Result<TensorView> {
        let runs = [1, 2].map(|input| self.tensors.get(&inputs[input]).filter(|runs| runs.len() > 1).cloned());
        let [k, v] = match runs {
            [Some(k), Some(v)] => [k, v],
            _ => [1, 2].map(|input| vec![self.tensor(inputs[input])]),
        };
        let q = self.tensor(inputs[0]);
        let y = self.by_token(&ty.shape);
        let target = self.target;
        let Extras { rows, mask, sinks, slopes } = attrs.extras.take(self.tensors_of(&inputs[3..]));
        let masks = mask.map(|mask| by_runs(&mask.expand(&[&q.shape[..3], &k[0].shape[2..3]].concat()), &k));
        let [sinks, slopes] = [sinks, slopes].map(|by_head| {
            let runs = by_runs(&by_head?.expand(&dims![1, &q.shape[1]]), &k);
            runs.iter().map(|run| run.reshape(&run.shape[1..])).collect::<Option<Vec<_>>>()
        });
        for (run, (q, own)) in by_runs(&q, &k).iter().zip(&by_runs(&y, &k)).enumerate() {
            let [mask, sinks, slopes] = [&masks, &sinks, &slopes].map(|runs| runs.as_ref().map(|runs| &runs[run]));
            let attention = AttentionKernel {
                q,
                k: &k[run],
                v: &v[run],
                y: own,
                attrs,
                extras: Extras { rows: rows.as_ref(), mask, sinks, slopes },
            };
            let dispatches = attention.dispatches(&target, |shape| self.after(&y, &shape))?;
            self.dispatches.extend(dispatches);
        }
        Ok(y)
    }
}
