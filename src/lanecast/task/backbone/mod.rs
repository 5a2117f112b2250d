//! The network behind embeddings and classifiers, which makes one vector of each input: an encoder, or a decoder at its
//! last token.

mod batches;

use std::rc::Rc;

use batches::Batches;
use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::ModelFile;
use lanecast_io::source::{Location, Store};
use lanecast_models::encoder::{Dense, Pooling, Readout, TextEncoder};
use lanecast_models::{Decoder, Head};
use lanecast_text::{CacheScope, Encoding, Prompt, Text};

use super::engine::check_prompt;
use super::{GenerateOptions, LoadOptions, Model, OpenModel, Placement, Progress, forget_if_damaged};

pub struct Backbone {
    network: Network,
    /// The most tokens of one input.
    pub context: usize,
    vocabulary: usize,
    /// Of its vectors.
    pub width: usize,
    pub placement: Placement,
}

enum Network {
    Encoder(Box<Text>, Box<Batches>),
    /// The vector is its logits, or only those of some tokens.
    Decoder(Box<Model>, Option<Vec<usize>>),
}

impl OpenModel {
    pub(super) async fn load_encoder(
        self,
        readout: Readout,
        options: &LoadOptions,
        store: Rc<dyn Store>,
    ) -> Result<Backbone> {
        let Self { text, file, location, reporter, .. } = self;
        let encoder = forget_if_damaged(&location, TextEncoder::open(&file, &location, readout).await).await?;
        drop(file);
        let context = encoder.context().min(options.context.unwrap_or(usize::MAX));
        if let Some(wanted) = options.context.filter(|&wanted| wanted > context) {
            reporter.warn(format!("the context is {context} tokens, not {wanted}: the model allows no more"));
        }
        let device = options.open_device(&[], store, &reporter).await?;
        let placement = Placement::of(&device);
        let batches = forget_if_damaged(&location, Batches::load(encoder, device, options, reporter).await).await?;
        location.keep().await?;
        Ok(Backbone {
            placement,
            context,
            vocabulary: batches.vocabulary.get(),
            width: batches.width.get(),
            network: Network::Encoder(text.into(), batches.into()),
        })
    }

    pub(super) async fn load_pooled_decoder(
        self,
        pooling: Option<Pooling>,
        dense: &[Dense],
        options: &LoadOptions,
        store: Rc<dyn Store>,
    ) -> Result<Backbone> {
        // The engine keeps a position for the token that it samples.
        let context = options.context.map(|context| context.saturating_add(1));
        let options = &LoadOptions { context, parallel: Some(1), ..options.clone() };
        let decoder = pooled_decoder(&self.file, &self.location, pooling, dense, options).await;
        let decoder = forget_if_damaged(&self.location, decoder).await?;
        Backbone::of_decoder(self.start(decoder, options, store).await?, None)
    }
}

/// A decoder with its hidden state in the place of its logits, so that its output layer is never loaded.
pub(super) async fn pooled_decoder(
    file: &ModelFile,
    location: &Location,
    pooling: Option<Pooling>,
    dense: &[Dense],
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
    let hidden = decoder.hidden.ok_or_else(|| error!(UnsupportedArchitecture, "the decoder has no hidden state"))?;
    let (graph, logits) = Dense::extend(dense, decoder.graph, hidden)?;
    Ok(Decoder { graph, logits, ..decoder })
}

impl Backbone {
    /// With `tokens`, a vector has only their logits.
    pub(super) fn of_decoder(model: Model, tokens: Option<Vec<usize>>) -> Result<Self> {
        let all = model.logits_width();
        if let Some(token) = tokens.iter().flatten().find(|&&token| token >= all) {
            bail!(InvalidModel, "the reranker answers with token {token}, and has logits for {all}");
        }
        Ok(Self {
            placement: model.placement.clone(),
            context: model.context().saturating_sub(1),
            vocabulary: model.vocabulary,
            width: tokens.as_ref().map_or(all, Vec::len),
            network: Network::Decoder(model.into(), tokens),
        })
    }

    pub fn text(&self) -> &Text {
        match &self.network {
            Network::Encoder(text, _) => text,
            Network::Decoder(model, _) => &model.text,
        }
    }

    /// Its decoder, if that still has its output layer.
    pub fn generator(&self) -> Option<&Model> {
        if let Network::Decoder(model, Some(_)) = &self.network { Some(model) } else { None }
    }

    pub fn check(&self, input: &[u32]) -> Result<()> {
        let Self { context, vocabulary, .. } = *self;
        let length = input.len();
        let remedy = "split it, or set truncate (--truncate) to cut it";
        ensure!(
            length <= context,
            ContextOverflow,
            "it has {length} tokens, and the context holds {context}; {remedy}"
        );
        check_prompt(input, context, vocabulary)
    }

    /// A vector for each input. `progress` counts inputs. Dropping the future cancels it.
    pub async fn run(&self, inputs: &[Encoding], scope: CacheScope, progress: Progress<'_>) -> Result<Vec<Vec<f32>>> {
        inputs.iter().try_for_each(|input| self.check(&input.ids))?;
        progress(0, inputs.len());
        let vectors = match &self.network {
            Network::Encoder(_, batches) => batches.run(inputs, progress).await?,
            Network::Decoder(model, tokens) => last_logits(model, tokens.as_deref(), inputs, scope, progress).await?,
        };
        if let Some(index) = vectors.iter().position(|vector| !vector.iter().all(|x| x.is_finite())) {
            bail!(NonFiniteLogits, "the result for input {index} is not finite; the weights are damaged");
        }
        Ok(vectors)
    }
}

/// Inputs that start alike, as with an instruction or a query, share that part of the cache.
async fn last_logits(
    model: &Model,
    tokens: Option<&[usize]>,
    inputs: &[Encoding],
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
    let mut vectors = Vec::new();
    for input in inputs {
        let prompt = Prompt { scope, ..Prompt::from_tokens(input.ids.clone()) };
        let mut logits = Vec::new();
        model.generate(&prompt, &options, &mut |_, _| {}, |piece| logits.extend(piece.logits)).await?;
        vectors.push(match tokens {
            Some(tokens) => tokens.iter().map(|&token| logits[token]).collect(),
            None => logits,
        });
        progress(vectors.len(), inputs.len());
    }
    Ok(vectors)
}
