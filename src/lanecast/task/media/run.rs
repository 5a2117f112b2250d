//! One run of an encoder. Its embeddings stay on the device, and only their sum comes back. That tells whether they are
//! finite, and keeps a long file from filling the GPU's queue ahead of other requests.

use lanecast_backend::TensorMap;
use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Graph, Reducer};
use lanecast_onnx::Check;

use crate::task::Tensor;
use crate::task::traces::{SizedTraces, Sizes, Traceable};

/// What `Traceable::build` gives for an encoder's graph.
pub fn with_sum(mut graph: Graph) -> Result<(Graph, Vec<Check>)> {
    let embeddings = graph.outputs[0];
    let shape = graph.shape(embeddings).to_vec();
    let sum = graph.reduce(Reducer::Sum, DType::F32, [&[], &shape], embeddings)?;
    graph.output("sum", sum);
    Ok((graph, Vec::new()))
}

pub async fn run(
    traces: &mut SizedTraces,
    encoder: &dyn Traceable,
    sizes: Sizes,
    inputs: &TensorMap,
) -> Result<Tensor> {
    let mut outputs = traces.run(encoder, sizes, inputs).await?;
    let is_finite = outputs[1].data.values::<f32>().iter().all(|sum| sum.is_finite());
    ensure!(is_finite, NonFiniteLogits, "its embeddings are not finite; the encoder's weights are damaged");
    Ok(outputs.swap_remove(0))
}
