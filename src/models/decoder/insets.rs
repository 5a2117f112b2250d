//! Tokens whose embeddings are given, as an image's are.

use super::Builder;
use crate::error::{Result, ensure};
use crate::graph::{DType, Math, Symbol, Value, dims};
use crate::models::{INSETS_INPUT, PLACES_INPUT};

impl Builder<'_> {
    pub(super) fn places(&mut self) -> Result<Value> {
        self.graph.input(PLACES_INPUT, DType::I32, dims![1, Symbol::New, 4])
    }

    /// Puts the given embeddings in place of those that were looked up.
    pub(super) fn with_insets(&mut self, embedded: Value) -> Result<Value> {
        let Some(insets) = self.options.insets else { return Ok(embedded) };
        let (given, own, layers) = (insets.width, self.config.hidden_size, self.config.num_hidden_layers);
        ensure!(given == own, InvalidModel, "the encoder's tokens are {given} wide, and the decoder's {own}");
        let are_there = insets.layers.iter().all(|&layer| layer < layers);
        ensure!(are_there, InvalidModel, "the vision encoder has features for more than the decoder's {layers} layers");
        let [is_given, given] = self.inset_part(0)?;
        self.graph.map_to(DType::F32, is_given.select(given, embedded))
    }

    /// Adds the further features that are meant for the current layer.
    pub(super) fn with_deep_insets(&mut self, mut stream: Value) -> Result<Value> {
        for (index, &layer) in self.options.insets.into_iter().flat_map(|insets| &insets.layers).enumerate() {
            if layer == self.tensors.layer {
                let [is_given, given] = self.inset_part(index + 1)?;
                stream = self.graph.map(stream + is_given.select(given, 0.0))?;
            }
        }
        Ok(stream)
    }

    fn inset_part(&mut self, index: usize) -> Result<[Value; 2]> {
        let (places, width) = (self.places()?, self.config.hidden_size);
        let all = self.options.insets.map_or(0, |insets| insets.all());
        let all = self.graph.input(INSETS_INPUT, DType::F32, dims![1, Symbol::New, all])?;
        Ok([self.graph.slice(places, 2, 0, 1)?, self.graph.slice(all, 2, index * width, width)?])
    }

    /// Whether an image's tokens see each other in this layer. A Gemma 4 with embeddings for each layer is causal.
    pub(super) fn sees_ahead(&self, has_window: bool) -> bool {
        let is_set = self.config.use_bidirectional_attention == "vision"
            || self.tensors.is_gguf() && self.config.hidden_size_per_layer_input.unwrap_or(0) == 0;
        self.options.insets.is_some()
            && match self.family.architecture {
                "gemma3" => true,
                "gemma4" => has_window && is_set,
                _ => false,
            }
    }
}
