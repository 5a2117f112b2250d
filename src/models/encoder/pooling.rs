//! From a vector for each token to one for the text.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, Reducer, dims};
use lanecast_nn::{Value, reduce, tabulate, with_graph};
use serde::Deserialize;

use super::TextBatch;

/// How an embedder makes one vector of those of a text's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// The largest of each element.
    Max,
    /// That of the first token, which is BERT's `[CLS]`.
    Cls,
    /// That of the last token.
    Last,
}

/// `[rows, columns, width]` to `[rows, width]`, in F32. With no `pooling`, the graph has done that already.
pub(super) fn pool(pooling: Option<Pooling>, hidden: Value, rows: TextBatch) -> Result<Value> {
    let batch = rows.tokens.shape();
    let leading = &batch[..if pooling.is_some() { 2 } else { 1 }];
    let width = hidden.width();
    ensure!(
        hidden.dtype().is_float() && width > 0 && hidden.shape() == [leading, &dims![width]].concat(),
        UnsupportedArchitecture,
        "the encoder's output is {:?} {:?}, not a vector of floats for each of {leading:?}",
        hidden.dtype(),
        hidden.shape()
    );
    let shape = dims![&batch[0], width];
    let length = rows.length();
    let token = |column: Expr| hidden.at([Expr::index(0), column, Expr::index(1)]).cast(DType::F32);
    let each = |padding: f32| Expr::index(2).less(&length).select(token(Expr::index(2)), padding);
    match pooling {
        Some(Pooling::Mean) => reduce(Reducer::Sum, &shape, &batch[1..], each(0.0) / length.cast(DType::F32)),
        Some(Pooling::Max) => reduce(Reducer::Max, &shape, &batch[1..], each(f32::MIN)),
        Some(Pooling::Cls) => tabulate(DType::F32, &shape, token(0.into())),
        Some(Pooling::Last) => tabulate(DType::F32, &shape, token(&length - 1)),
        None => with_graph(|graph| graph.cast(hidden.id(), DType::F32)),
    }
}
