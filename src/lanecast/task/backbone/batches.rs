//! Runs an encoder on padded batches of inputs of similar lengths.
//!
//! Its graph is traced with symbolic sizes, so four traces serve all batches: for one row and for several, each
//! small and large. They share the weights and the shaders.

use std::cell::Cell;
use std::cmp::Reverse;

use async_trait::async_trait;
use lanecast_backend::{Device, TensorMap};
use lanecast_base::{Reporter, Result, sort};
use lanecast_ir::{Dim, Graph, names};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_models::encoder::{EncoderGraph, LENGTHS, TextEncoder};
use lanecast_onnx::Check;
use lanecast_text::Encoding;
use tokio::sync::Mutex;

use crate::task::LoadOptions;
use crate::task::Progress;
use crate::task::traces::{Loader, SizedTraces, Sizes, Traceable, exact, symbolic};

/// With the padding, unless one input has more. It bounds scratch memory and another request's wait. The CPU gains
/// nothing from as many.
const MAX_TOKENS: usize = 2048;
const MAX_TOKENS_ON_CPU: usize = 256;

/// Up to this many, matmuls take smaller tiles.
const FEW_TOKENS: usize = 128;

/// Shorter rows would need kernels of their own.
const MIN_COLUMNS: usize = VECTOR_TOKENS + 1;

/// An ONNX graph may need one for each exact shape.
const KEPT_TRACES: usize = 6;

pub struct Batches {
    encoder: TextEncoder,
    /// Overlapping calls take turns, batch by batch.
    traces: Mutex<SizedTraces>,
    max_tokens: usize,
    /// Only a graph tells these two.
    pub vocabulary: Cell<usize>,
    pub width: Cell<usize>,
}

impl Batches {
    /// Brings in the weights, with the trace for one short input.
    pub async fn load(encoder: TextEncoder, device: Device, options: &LoadOptions, reporter: Reporter) -> Result<Self> {
        let max_tokens = if device.gpu().is_some() { MAX_TOKENS } else { MAX_TOKENS_ON_CPU };
        let traces = SizedTraces::new(Loader::new(device, options.clone(), reporter), KEPT_TRACES);
        let batches =
            Self { encoder, traces: traces.into(), max_tokens, vocabulary: Cell::new(0), width: Cell::new(0) };
        batches.traces.lock().await.prepare(&batches, [1, batches.columns(1)]).await?;
        Ok(batches)
    }

    /// No input is empty or longer than the context.
    pub async fn run(&self, inputs: &[Encoding], progress: Progress<'_>) -> Result<Vec<Vec<f32>>> {
        let mut order: Vec<_> = (0..inputs.len()).collect();
        sort::by_key(&mut order, |&index| Reverse(inputs[index].ids.len()));
        let mut vectors = vec![Vec::new(); inputs.len()];
        let mut rest = &order[..];
        while !rest.is_empty() {
            let batch;
            (batch, rest) =
                rest.split_at(rows_to_take(self.max_tokens, rest.iter().map(|&index| inputs[index].ids.len())));
            let rows: Vec<_> = batch.iter().map(|&index| &inputs[index]).collect();
            let pooled = self.run_batch(&rows).await?;
            for (&index, vector) in batch.iter().zip(pooled.chunks(self.width.get())) {
                vectors[index] = vector.into();
            }
            progress(inputs.len() - rest.len(), inputs.len());
        }
        Ok(vectors)
    }

    /// The first row is the longest.
    async fn run_batch(&self, rows: &[&Encoding]) -> Result<Vec<f32>> {
        let columns = self.columns(rows[0].ids.len());
        let padded = rows.iter().flat_map(|row| row.ids.iter().copied().chain(std::iter::repeat(0)).take(columns));
        let tokens: Vec<_> = padded.collect();
        let lengths: Vec<_> = rows.iter().flat_map(|row| [row.ids.len() as u32, row.first_type as u32]).collect();
        let inputs = TensorMap::new().with(names::TOKENS, &tokens).with(LENGTHS, &lengths);
        Ok(self.traces.lock().await.run(self, [rows.len(), columns], &inputs).await?[0].data.values())
    }

    fn columns(&self, longest: usize) -> usize {
        longest.max(MIN_COLUMNS).min(self.encoder.context())
    }
}

/// The sizes are the rows and columns of a batch.
#[async_trait(?Send)]
impl Traceable for Batches {
    /// If the symbolic one fails, the exact one will succeed, or give the error in plain numbers.
    fn shapes(&self, sizes: Sizes) -> Vec<[Dim; 2]> {
        vec![symbolic(sizes), exact(sizes)]
    }

    fn class(&self, [rows, columns]: Sizes) -> usize {
        usize::from(rows * columns > FEW_TOKENS)
    }

    async fn build(&self, graph: Graph, shape: &[Dim; 2]) -> Result<(Graph, Vec<Check>)> {
        let EncoderGraph { graph, checks, vocabulary } = self.encoder.build(graph, shape).await?;
        self.vocabulary.set(vocabulary);
        self.width.set(graph.ty(graph.outputs[0]).width().unwrap_or(1));
        Ok((graph, checks))
    }
}

/// How many of the inputs of these falling `lengths` go in the next batch. Beyond a small batch, no row is more
/// than half padding.
fn rows_to_take(max_tokens: usize, mut lengths: impl Iterator<Item = usize>) -> usize {
    let columns = lengths.next().unwrap_or(0).max(MIN_COLUMNS);
    let fits = |&(rows, length): &(usize, usize)| {
        rows * columns <= if 2 * length.max(MIN_COLUMNS) >= columns { max_tokens } else { FEW_TOKENS }
    };
    1 + (2..).zip(lengths).take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::{MAX_TOKENS, rows_to_take};

    #[test]
    fn a_batch_is_bounded_and_has_little_padding() {
        let rows = |lengths: &[usize]| rows_to_take(MAX_TOKENS, lengths.iter().copied());
        assert_eq!(rows(&[512; 9]), 4);
        assert_eq!(rows(&[8192, 8192]), 1);
        assert_eq!(rows(&[200, 150, 100, 99]), 3);
        assert_eq!(rows(&[40, 3, 3, 3]), 3);
        assert_eq!(rows(&[1; 1000]), 227);
    }
}
