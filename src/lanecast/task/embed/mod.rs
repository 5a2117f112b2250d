//! Turns texts into vectors, with an encoder or with a decoder's last hidden state.

mod batches;

use std::rc::Rc;

use batches::Batches;
use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::ModelFile;
use lanecast_io::source::{Location, Store};
use lanecast_models::Head;
use lanecast_models::encoder::{EmbeddingRecipe, Pooling, TextEncoder};
use lanecast_models::{Decoder, Role};
use lanecast_text::{CacheScope, Prompt, Text, Tokenizer};

use super::Progress;
use super::engine::check_prompt;
use super::{GenerateOptions, LoadOptions, Model, OpenModel, Placement, forget_if_damaged};

pub struct Embedder {
    network: Network,
    recipe: EmbeddingRecipe,
    context: usize,
    vocabulary: usize,
    width: usize,
    pub placement: Placement,
}

enum Network {
    Encoder(Box<Text>, Box<Batches>),
    /// Its logits are its hidden state.
    Decoder(Box<Model>),
}

impl OpenModel {
    pub fn is_embedder(&self) -> bool {
        matches!(self.role, Role::Encoder | Role::PooledDecoder)
    }

    /// `store` keeps what is tested and measured of the GPU.
    pub async fn load_embedder(self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Embedder> {
        options.check()?;
        ensure!(
            self.is_embedder(),
            UnsupportedArchitecture,
            "{} is not an embedding model: it is no BERT-style encoder, and names no pooling in modules.json or in \
             its GGUF metadata",
            self.file.path
        );
        let recipe = EmbeddingRecipe::of(&self.file, &self.location, options.pooling).await;
        let recipe = forget_if_damaged(&self.location, recipe).await?;
        match self.role {
            Role::Encoder => self.load_encoder(recipe, options, store).await,
            _ => self.load_pooled_decoder(recipe, options, store).await,
        }
    }

    async fn load_encoder(
        self,
        recipe: EmbeddingRecipe,
        options: &LoadOptions,
        store: Rc<dyn Store>,
    ) -> Result<Embedder> {
        let Self { text, file, location, reporter, .. } = self;
        let encoder = forget_if_damaged(&location, TextEncoder::open(&file, &location, recipe.pooling).await).await?;
        drop(file);
        let context = encoder.context().min(options.context.unwrap_or(usize::MAX));
        if let Some(wanted) = options.context.filter(|&wanted| wanted > context) {
            reporter.warn(format!("the context is {context} tokens, not {wanted}: the model allows no more"));
        }
        let device = options.open_device(&[], store, &reporter).await?;
        let placement = Placement::of(&device);
        let batches = forget_if_damaged(&location, Batches::load(encoder, device, options, reporter).await).await?;
        location.keep().await?;
        Ok(Embedder {
            placement,
            context,
            vocabulary: batches.vocabulary.get(),
            width: recipe.width(batches.width.get()),
            recipe,
            network: Network::Encoder(text.into(), batches.into()),
        })
    }

    async fn load_pooled_decoder(
        self,
        recipe: EmbeddingRecipe,
        options: &LoadOptions,
        store: Rc<dyn Store>,
    ) -> Result<Embedder> {
        // The engine keeps a position for the token that it samples.
        let context = options.context.map(|context| context.saturating_add(1));
        let options = &LoadOptions { context, parallel: Some(1), ..options.clone() };
        let decoder = pooled_decoder(&self.file, &self.location, recipe.pooling, options).await;
        let decoder = forget_if_damaged(&self.location, decoder).await?;
        let model = self.start(decoder, options, store).await?;
        Ok(Embedder {
            placement: model.placement.clone(),
            context: model.context().saturating_sub(1),
            vocabulary: model.vocabulary,
            width: recipe.width(model.logits_width()),
            recipe,
            network: Network::Decoder(Box::new(model)),
        })
    }
}

/// A decoder with its hidden state in the place of its logits, so that its output layer is never loaded.
pub(super) async fn pooled_decoder(
    file: &ModelFile,
    location: &Location,
    pooling: Option<Pooling>,
    options: &LoadOptions,
) -> Result<Decoder> {
    let building = lanecast_models::Options { logits: false, head: Head::None, ..options.for_building() };
    let decoder = lanecast_models::decoder(file, location, building).await?;
    if let Some(pooling) = pooling.filter(|&pooling| pooling != Pooling::Last) {
        bail!(
            UnsupportedArchitecture,
            "the model's pooling is {pooling:?}, and a decoder is only pooled by its last token"
        );
    }
    let logits = decoder.hidden.ok_or_else(|| error!(UnsupportedArchitecture, "the decoder has no hidden state"))?;
    Ok(Decoder { logits, ..decoder })
}

impl Embedder {
    /// The most tokens of one input.
    pub fn context(&self) -> usize {
        self.context
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        match &self.network {
            Network::Encoder(text, _) => text.tokenizer(),
            Network::Decoder(model) => model.text.tokenizer(),
        }
    }

    /// With the special tokens that the model's tokenizer adds.
    pub fn tokens(&self, input: &str) -> Result<Vec<u32>> {
        self.tokenizer()?.encode_framed(&self.recipe.input(input))
    }

    pub fn check(&self, input: &[u32]) -> Result<()> {
        check_prompt(input, self.context, self.vocabulary)
    }

    /// A vector for each input, cut to `dimensions` before it is normalized. `progress` counts inputs. Dropping the future cancels it.
    pub async fn embed(
        &self,
        inputs: &[Vec<u32>],
        dimensions: Option<usize>,
        scope: CacheScope,
        progress: Progress<'_>,
    ) -> Result<Vec<Vec<f32>>> {
        let width = self.width;
        let kept = dimensions.unwrap_or(self.width);
        ensure!((1..=width).contains(&kept), InvalidArgument, "dimensions is {kept}; it must be from 1 to {width}");
        inputs.iter().try_for_each(|input| self.check(input))?;
        progress(0, inputs.len());
        let mut vectors = match &self.network {
            Network::Encoder(_, batches) => batches.run(inputs, progress).await?,
            Network::Decoder(model) => last_states(model, inputs, scope, progress).await?,
        };
        for (index, vector) in vectors.iter_mut().enumerate() {
            ensure!(
                vector.iter().all(|x| x.is_finite()),
                NonFiniteLogits,
                "the embedding of input {index} is not finite; the weights are damaged"
            );
            vector.truncate(dimensions.unwrap_or(usize::MAX));
            if self.recipe.normalizes {
                normalize(vector);
            }
            // sentence-transformers makes the model's own cut last.
            vector.truncate(width);
        }
        Ok(vectors)
    }
}

/// Inputs that start alike, as with an instruction, share that part of the cache.
async fn last_states(
    model: &Model,
    inputs: &[Vec<u32>],
    scope: CacheScope,
    progress: Progress<'_>,
) -> Result<Vec<Vec<f32>>> {
    let options = GenerateOptions {
        max_tokens: Some(1),
        temperature: Some(0.0),
        ignore_eos: true,
        logits: true,
        ..GenerateOptions::default()
    };
    let mut states = vec![Vec::new(); inputs.len()];
    for (done, (input, state)) in (1..).zip(inputs.iter().zip(&mut states)) {
        let prompt = Prompt { scope, ..Prompt::from_tokens(input.clone()) };
        model.generate(&prompt, &options, &mut |_, _| {}, |piece| state.extend(piece.logits)).await?;
        progress(done, inputs.len());
    }
    Ok(states)
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
}
