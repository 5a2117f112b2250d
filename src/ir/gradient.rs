//! The ops that only a backward pass has. Most gradients need none of these, since they are formulas or forward ops.

use lanecast_base::{Result, error};

use super::{AttentionForm, DType, Dim, Type};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GradientOp {
    /// `x, others..`: `x` itself, once the others have been computed. What is computed from it is therefore computed
    /// again, and not kept from the forward pass.
    Recall,
    /// `dy, weight, choices?`: `dy` times a matrix that is not transposed. If the weight is a stack of `experts`, each
    /// row of `dy` has a choice among those.
    MatMul { experts: usize },
    /// `q, k, v, y, dy` and the extras, to the gradients of `q`, `k` and `v`. The last two have a head for each head
    /// of queries. The first query stands at the first key, and the only extras are a mask and sinks.
    Attention(Box<AttentionForm>),
}

impl GradientOp {
    pub(super) fn outputs(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let floats = |shape: &[&[Dim]]| Type { dtype: DType::F32, shape: shape.concat() };
        let outputs = match (self, inputs) {
            (Self::Recall, [x, ..]) => Some(vec![(*x).clone()]),
            (Self::MatMul { experts }, [dy, weight, choices @ ..]) => {
                dy.shape.split_last().zip(weight.shape.split_first()).and_then(|((height, vectors), (rows, cols))| {
                    let fits = height * *experts == *rows && choices.iter().all(|choices| choices.shape == vectors);
                    fits.then(|| vec![floats(&[vectors, cols])])
                })
            }
            (Self::Attention(form), [q, k, v, y, dy, ..]) => {
                let is_plain = form.offset.is(0) && form.extras.rows.is_none() && form.extras.slopes.is_none();
                let fits = [q, k, v, y].iter().all(|ty| ty.shape.len() == 4) && y.shape == dy.shape;
                (is_plain && fits).then(|| [q, k, v].map(|ty| floats(&[&q.shape[..2], &ty.shape[2..]])).into())
            }
            _ => None,
        };
        outputs.ok_or_else(|| error!(UnsupportedOp, "there is no gradient of this kind for {inputs:?}"))
    }
}
