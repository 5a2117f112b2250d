//! Turns texts into vectors, as sentence-transformers does.

use std::rc::Rc;

use lanecast_base::{Result, ensure};
use lanecast_io::source::Store;
use lanecast_models::Role;
use lanecast_models::encoder::{EmbeddingRecipe, InputSettings, Readout};
use lanecast_text::{CacheScope, Encoding, InputTemplate, TemplateInput, Truncation, check_length};

use super::{Backbone, LoadOptions, OpenModel, Progress, forget_if_damaged};

pub struct Embedder {
    settings: InputSettings,
    template: Option<InputTemplate>,
    normalizes: bool,
    pub backbone: Backbone,
}

/// How texts are embedded.
#[derive(Clone, Debug, Default)]
pub struct EmbedOptions {
    /// Which of the model's prompts goes before each text. `query` and `document` suit any model, and are empty where it
    /// has none.
    pub prompt_name: Option<String>,
    /// Cut a long text as sentence-transformers does. Otherwise one that is longer than the context is an error.
    pub truncate: bool,
}

impl OpenModel {
    /// `store` keeps what is tested and measured of the GPU.
    pub async fn load_embedder(mut self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Embedder> {
        options.check()?;
        self.expect(Role::Encoder)?;
        let recipe = EmbeddingRecipe::of(&mut self.file, &self.location, options.pooling).await;
        let EmbeddingRecipe { settings, pooling, dense, normalizes, source } =
            forget_if_damaged(&self.location, recipe).await?;
        self.location.join(source);
        let template =
            settings.is_message.then(|| self.text.input_template(settings.message_form.clone())).transpose()?;
        let backbone = match self.role {
            Role::Encoder => self.load_encoder(Readout::Embedding(pooling, dense), options, store).await?,
            _ => self.load_pooled_decoder(pooling, &dense, options, store).await?,
        };
        Ok(Embedder { settings, template, normalizes, backbone })
    }
}

impl Embedder {
    pub fn check_options(&self, options: &EmbedOptions) -> Result<()> {
        self.settings.prompt(options.prompt_name.as_deref()).map(drop)
    }

    /// With its prompt, and the special tokens that the model's tokenizer adds.
    pub fn encode(&self, text: &str, options: &EmbedOptions) -> Result<Encoding> {
        let truncation = self.truncation(options);
        let text = truncation.clip(text);
        check_length(text.len(), self.backbone.context)?;
        let prompt = self.settings.prompt(options.prompt_name.as_deref())?;
        let tokenizer = self.backbone.text().tokenizer()?;
        let Some(template) = &self.template else {
            return self.frame(&tokenizer.encode(&self.settings.input(prompt, text))?, options);
        };
        let ids = template.encode(tokenizer, TemplateInput { instruction: prompt, query: None, text }, truncation)?;
        self.backbone.check(&ids).map(|()| ids.into())
    }

    /// For ids with no special tokens around them.
    pub fn frame(&self, ids: &[u32], options: &EmbedOptions) -> Result<Encoding> {
        let ids = self.backbone.text().tokenizer()?.frame(ids, self.truncation(options));
        self.backbone.check(&ids).map(|()| ids.into())
    }

    fn truncation(&self, options: &EmbedOptions) -> Truncation {
        self.settings.truncation(options.truncate, self.backbone.context)
    }

    /// A vector for each input, cut to `dimensions` before it is normalized. `progress` counts inputs.
    pub async fn embed(
        &self,
        inputs: &[Encoding],
        dimensions: Option<usize>,
        scope: CacheScope,
        progress: Progress<'_>,
    ) -> Result<Vec<Vec<f32>>> {
        let width = self.settings.truncate_dim.unwrap_or(usize::MAX).min(self.backbone.width);
        let kept = dimensions.unwrap_or(width);
        ensure!((1..=width).contains(&kept), InvalidArgument, "dimensions is {kept}; it must be from 1 to {width}");
        let mut vectors = self.backbone.run(inputs, scope, progress).await?;
        for vector in &mut vectors {
            vector.truncate(dimensions.unwrap_or(usize::MAX));
            if self.normalizes {
                normalize(vector);
            }
            // sentence-transformers makes the model's own cut last.
            vector.truncate(width);
        }
        Ok(vectors)
    }
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
}
