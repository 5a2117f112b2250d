//! MPNet, which is RoBERTa with T5's relative position bias: <https://arxiv.org/abs/2004.09297>

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Expr, Math, dims};
use lanecast_nn::{Scope, Value, numbers, tabulate};

use super::bert::{BERT, BertConfig};
use super::{EncoderFamily, TextBatch, TextNetwork};

pub const MPNET: EncoderFamily = EncoderFamily {
    architecture: "mpnet",
    model_types: &["mpnet"],
    read: |keys| Ok(Box::new(MpNet(BertConfig::read(keys, Some(1))?.without_token_types()))),
    tensors: &[
        ("model.pooler.dense", "classifier.dense"),
        ("model", ""),
        ("model", "mpnet"),
        ("attention.self.query", "attention.attn.q"),
        ("attention.self.key", "attention.attn.k"),
        ("attention.self.value", "attention.attn.v"),
        ("attention.output.dense", "attention.attn.o"),
        ("attention.output.LayerNorm", "attention.LayerNorm"),
        ("classifier", "classifier.out_proj"),
    ],
    ..BERT
};

/// Half are for the keys before a query, and half for those after it.
const BUCKETS: usize = 32;

/// Keys from this far on share the last bucket.
const MAX_DISTANCE: i32 = 128;

struct MpNet(BertConfig);

impl TextNetwork for MpNet {
    fn context(&self) -> usize {
        self.0.context()
    }

    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value> {
        let heads = self.0.heads;
        let table = weights.constant("model.encoder.relative_attention_bias", &[BUCKETS, heads.queries])?;
        let buckets: Vec<_> = (-MAX_DISTANCE..=MAX_DISTANCE).map(|offset| Dim::from(bucket(offset)).into()).collect();
        let buckets = numbers(DType::I32, &[buckets.len()], buckets)?;
        let offset = (Expr::index(3) - Expr::index(2)).limited(-MAX_DISTANCE, MAX_DISTANCE);
        let bias = table.at([buckets.at([offset + MAX_DISTANCE]), Expr::index(1)]);
        let columns = batch.tokens.size(1);
        let bias = tabulate(DType::F32, &dims![1, heads.queries, &columns, &columns], bias)?;
        self.0.encode(weights, &batch.attention(heads)?.bias(bias), batch)
    }

    fn classify(&self, weights: &Scope, pooled: Value) -> Result<Value> {
        self.0.classify(weights, pooled)
    }
}

/// Of a key that is `offset` after its query. Distances below 8 have one each, and from there on each doubling has two.
fn bucket(offset: i32) -> usize {
    let distance = offset.unsigned_abs();
    let own = if distance < 8 { distance } else { (distance * distance).ilog2() + 2 } as usize;
    own.min(BUCKETS / 2 - 1) + if offset > 0 { BUCKETS / 2 } else { 0 }
}
