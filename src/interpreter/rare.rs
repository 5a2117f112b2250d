//! The lightning indexer, sparse attention and Sinkhorn's iteration.

use lanecast_base::sort;
use lanecast_ir::{DType, RareOp, Scalar};
use ndarray::Array1;

use super::Array;
use super::ops::softmax;

/// `shape` is that of the result.
pub fn apply(op: RareOp, args: &[Array], shape: &[usize]) -> Option<Array> {
    let floats = match op {
        RareOp::Indexer { stride, chosen } => {
            return Array::collect(DType::I32, shape, indexer(args, stride, chosen)?.into_iter().map(Scalar::Int));
        }
        RareOp::SparseAttention { scale, window } => sparse_attention(args, scale.0, window)?,
        RareOp::Sinkhorn { rounds, epsilon } => sinkhorn(&args[0], rounds, epsilon.0)?,
    };
    Some(Array::Floats(super::Floats::from_shape_vec(shape, floats).ok()?))
}

/// Along its last axis.
fn rows(x: &Array) -> Option<Vec<&[f32]>> {
    Some(x.floats()?.as_slice()?.chunks(*x.shape().last()?).collect())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn indexer(args: &[Array], stride: usize, chosen: usize) -> Option<Vec<i64>> {
    let [q, k, weights] = [rows(&args[0])?, rows(&args[1])?, rows(&args[2])?];
    let new = weights.len();
    let mut all = Vec::new();
    for (query, weights) in weights.iter().enumerate() {
        let keys: Vec<usize> = (stride - 1..=k.len().checked_sub(new)? + query).step_by(stride).collect();
        let term = |key: usize, head: usize| weights[head] * dot(q[head * new + query], k[key]).max(0.0);
        let score = |&key: &usize| (0..weights.len()).fold(0.0, |sum, head| sum + term(key, head));
        let scores: Vec<f32> = keys.iter().map(score).collect();
        let mut best = sort::indices(keys.len(), &|a, b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        best.truncate(chosen);
        all.extend(sort::sorted(&best).into_iter().map(|index| keys[index] as i64));
        all.resize((query + 1) * chosen, -1);
    }
    Some(all)
}

fn sparse_attention(args: &[Array], scale: f32, window: usize) -> Option<Vec<f32>> {
    let [q, k, v] = [rows(&args[0])?, rows(&args[1])?, rows(&args[2])?];
    let positions = args[3].ints()?.as_slice()?;
    let (recent, sinks) = if window > 0 { (rows(&args[4])?, rows(&args[5])?[0]) } else { (Vec::new(), &[][..]) };
    let &[_, kv_heads, new, count] = args[3].shape() else { return None };
    let [heads, tokens] = [q.len() / new, k.len() / kv_heads];
    let mut y = Vec::new();
    for (row, q) in q.iter().enumerate() {
        let [head, query] = [row / new, row % new];
        let kv_head = head / (heads / kv_heads);
        let chosen = positions[(kv_head * new + query) * count..][..count].iter().filter(|&&position| position >= 0);
        let chosen = chosen.map(|&position| kv_head * tokens + (position as usize).min(tokens - 1));
        let end = tokens.checked_sub(new)? + query + 1;
        let near = (end.saturating_sub(window)..end).map(|position| [recent[kv_head * tokens + position]; 2]);
        let seen: Vec<_> = chosen.map(|at| [k[at], v[at]]).chain(near).collect();
        let scores: Array1<f32> = seen.iter().map(|[k, _]| scale * dot(q, k)).chain(sinks.get(head).copied()).collect();
        let weights = softmax(&scores.into_dyn().into_shared(), false);
        y.extend(
            (0..v[0].len()).map(|col| seen.iter().zip(&weights).map(|([_, v], weight)| v[col] * weight).sum::<f32>()),
        );
    }
    Some(y)
}

fn sinkhorn(x: &Array, rounds: usize, epsilon: f32) -> Option<Vec<f32>> {
    let side = *x.shape().last()?;
    let mut all = softmax(x.floats()?, false).as_slice()?.to_vec();
    for matrix in all.chunks_mut(side * side) {
        matrix.iter_mut().for_each(|x| *x += epsilon);
        for [between, along] in [[1, side], [side, 1]].into_iter().cycle().take(2 * rounds - 1) {
            for line in 0..side {
                let places = (0..side).map(|index| line * between + index * along);
                let sum = places.clone().map(|place| matrix[place]).sum::<f32>() + epsilon;
                places.for_each(|place| matrix[place] /= sum);
            }
        }
    }
    Some(all)
}
