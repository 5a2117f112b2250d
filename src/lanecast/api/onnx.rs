//! Any ONNX graph.

use std::collections::HashMap;

use lanecast_backend::Place;
use lanecast_base::Result;
use pollster::block_on;

use super::ModelSource;
use crate::native;
use crate::task::{LoadOptions, OnnxModel, OnnxSession, Tensor};

/// An ONNX graph, loaded and ready to run on inputs of any shapes that it allows.
///
/// ```
/// use lanecast::{InferenceSession, LoadOptions, Tensor};
///
/// let mut session = InferenceSession::load("Xenova/all-MiniLM-L6-v2:onnx/model.onnx", &LoadOptions::default())?;
/// assert!(session.input_names().eq(["input_ids", "attention_mask", "token_type_ids"]));
/// let outputs = session.run([
///     ("input_ids", Tensor::new([1, 3], &[101_i64, 7592, 102])?),
///     ("attention_mask", Tensor::new([1, 3], &[1_i64; 3])?),
///     ("token_type_ids", Tensor::new([1, 3], &[0_i64; 3])?),
/// ])?;
/// assert_eq!(outputs["last_hidden_state"].shape, [1, 3, 384]);
/// # Ok::<(), lanecast::Error>(())
/// ```
pub struct InferenceSession {
    session: OnnxSession,
    fetches: Vec<(String, Place)>,
}

impl InferenceSession {
    /// Fetches the graph and its weights, or takes them from the cache. An error lists all ops that lanecast lacks.
    pub fn load(source: impl Into<ModelSource>, options: &LoadOptions) -> Result<Self> {
        options.check()?;
        let source = source.into();
        let host = source.host();
        block_on(async {
            let location = native::locate(&source.name, &host).await?;
            let model = OnnxModel::open(location, &HashMap::new(), &host.reporter).await?;
            let fetches = model.ports.all_on_host();
            let mut session = model.start(options, host.store).await?;
            session.prepare(&fetches).await?;
            Ok(Self { session, fetches })
        })
    }

    /// The inputs that [`run`](Self::run) needs, in the graph's order. Those that have a default are left out.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.session.ports.inputs.iter().filter(|port| !port.optional).map(|port| port.name.as_str())
    }

    /// The outputs, in the graph's order.
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.fetches.iter().map(|(name, _)| name.as_str())
    }

    /// Runs the graph, and returns each output by its name. No types are converted: a tensor must have its input's.
    pub fn run(
        &mut self,
        inputs: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<HashMap<String, Tensor>> {
        let feeds = inputs.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
        let outputs = block_on(self.session.run(feeds, &self.fetches))?;
        Ok(self.output_names().map(String::from).zip(outputs).collect())
    }
}
