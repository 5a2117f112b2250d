//! The ops of sparse attention and of hyper-connections. Few decoders have them, so a page fetches their code with those.

use lanecast_base::{Result, error};

use super::{AttentionForm, DType, Dim, Float, Type, dims};

/// The queries are those of the last tokens of the keys. Neighbouring heads of queries share a head of keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RareOp {
    /// DeepSeek's lightning indexer: `q, k, weights`, as `[1, heads, new, width]`, `[1, 1, tokens, width]` and
    /// `[1, new, heads]`. A key's score is the weighted sum over the heads of `relu(q . k)`. Of the keys that end a group
    /// of `stride` tokens, up to the query's own, it gives the I32 positions of the best: `[1, 1, new, chosen]`. They
    /// are in order, and -1 follows them. Of equal scores, the earlier wins.
    Indexer { stride: usize, chosen: usize },
    /// `q, k, v, positions`: each query attends to the keys at its I32 `positions`, `[1, heads of k, new, count]`, but for
    /// the negative ones. With a `window` there are also `recent, sinks`: it sees so many of `recent` too, up to its
    /// own, which are keys and values at once.
    SparseAttention { scale: Float, window: usize },
    /// Makes each matrix of `[count, side, side]` doubly stochastic: a softmax of its rows plus `epsilon`, and then so
    /// many `rounds` of dividing its rows and its columns by their sums plus `epsilon`. The first leaves out the rows.
    Sinkhorn { rounds: usize, epsilon: Float },
}

impl RareOp {
    /// A thread holds a matrix, and a workgroup some heads of the indexer.
    pub const MAX_SIDE: usize = 8;
    const MAX_INDEX_WIDTH: usize = 256;

    pub(super) fn output(self, inputs: &[&Type]) -> Result<Type> {
        let misfit = || error!(InvalidModel, "it cannot take {inputs:?}");
        let by_heads = |ty: &Type| match &ty.shape[..] {
            [batch, heads, tokens, width] if batch.is(1) => Some((heads.fixed()?, tokens.clone(), width.fixed()?)),
            _ => None,
        };
        let [q, k, v, positions] = [0, 1, 2, 3].map(|input| inputs.get(input).and_then(|ty| by_heads(ty)));
        let (fits, output) = match (self, inputs) {
            (Self::Indexer { stride, chosen }, [_, _, weights]) => {
                let ((heads, new, width), (one, _, key_width)) = q.zip(k).ok_or_else(misfit)?;
                let fits = [one, key_width] == [1, width] && width <= Self::MAX_INDEX_WIDTH && stride > 0;
                let shape = dims![1, 1, &new, chosen];
                (fits && weights.shape == dims![1, new, heads], Type { dtype: DType::I32, shape })
            }
            (Self::SparseAttention { window, .. }, [_, keys, _, indices, others @ ..]) => {
                let (((heads, new, width), k), (v, positions)) = q.zip(k).zip(v.zip(positions)).ok_or_else(misfit)?;
                let has_others = match others {
                    [recent, sinks] => {
                        window > 0 && recent.shape == keys.shape && k == v && sinks.shape == dims![heads]
                    }
                    _ => window == 0 && others.is_empty(),
                };
                let fits = heads.is_multiple_of(k.0)
                    && (k.0, &k.1, k.2) == (v.0, &v.1, width)
                    && (positions.0, &positions.1, indices.dtype) == (k.0, &new, DType::I32)
                    && width.max(v.2) <= AttentionForm::MAX_WIDTH;
                (fits && has_others, Type { dtype: DType::F32, shape: dims![1, heads, new, v.2] })
            }
            (Self::Sinkhorn { rounds, .. }, &[x]) => {
                let side = x.width().filter(|side| (1..=Self::MAX_SIDE).contains(side)).ok_or_else(misfit)?;
                (x.shape.len() == 3 && x.shape[1] == Dim::from(side) && rounds > 0, x.clone())
            }
            _ => return Err(misfit()),
        };
        fits.then_some(output).ok_or_else(misfit)
    }
}
