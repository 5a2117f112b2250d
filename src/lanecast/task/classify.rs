//! Scores texts with a classifier, and pairs of a query and a document with a reranker, which is a classifier of pairs.

use std::rc::Rc;

use lanecast_base::{Result, bail, ensure, error};
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::Store;
use lanecast_models::encoder::{AnswerTokens, Dense, InputSettings, Labels, Readout};
use lanecast_models::{Role, Scoring};
use lanecast_text::{Encoding, InputTemplate, TemplateInput, check_length};

use super::{Backbone, LoadOptions, OpenModel, forget_if_damaged};

pub struct Classifier {
    pub labels: Labels,
    settings: InputSettings,
    /// A decoder's. Without one, a pair gets the tokenizer's special tokens.
    template: Option<InputTemplate>,
    /// A decoder's head reads the last token that is not this.
    padding: Option<u32>,
    pub backbone: Backbone,
}

impl OpenModel {
    /// `store` keeps what is tested and measured of the GPU.
    pub async fn load_classifier(mut self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Classifier> {
        options.check()?;
        let Role::Classifier(scoring) = self.role else {
            return Err(self.refusal(Role::Classifier(Scoring::Encoder)));
        };
        let Self { file, location, text, .. } = &self;
        let read = async {
            let settings = match file.content {
                Content::Gguf(_) => InputSettings::default(),
                _ => InputSettings::read(&file.path, location).await?,
            };
            let (labels, answers) = match scoring {
                Scoring::NextToken => {
                    let AnswerTokens { ids, labels } = AnswerTokens::read(file, location, text.tokenizer()?).await?;
                    (labels, Some(ids))
                }
                _ => (Labels::read(file, location).await?, None),
            };
            Ok((self.pair_template(scoring, &settings).await?, settings, labels, answers))
        };
        let (template, settings, labels, answers) = forget_if_damaged(location, read.await).await?;
        let padding = match (scoring, &file.content) {
            (Scoring::DecoderHead, Content::Safetensors(_)) => file.config(location).await?["pad_token_id"].as_u64(),
            _ => None,
        };
        let padding = padding.and_then(|id| u32::try_from(id).ok());
        let backbone = match scoring {
            Scoring::Encoder => self.load_encoder(Readout::Logits(options.pooling), options, store).await?,
            Scoring::DecoderHead => {
                let head = decoder_head(&mut self.file)?;
                self.load_pooled_decoder(options.pooling, &[head], options, store).await?
            }
            Scoring::NextToken => Backbone::of_decoder(self.load(options, store).await?, answers)?,
        };
        Ok(Classifier { labels: labels.complete(backbone.width)?, settings, template, padding, backbone })
    }

    async fn pair_template(&self, scoring: Scoring, settings: &InputSettings) -> Result<Option<InputTemplate>> {
        if scoring == Scoring::Encoder {
            return Ok(None);
        }
        let is_qwen3 = match &self.file.content {
            Content::Gguf(gguf) => match gguf.metadata.text("tokenizer.chat_template.rerank")? {
                Some(text) => return InputTemplate::with_placeholders(text).map(Some),
                None => gguf.metadata.text("general.architecture")? == Some("qwen3"),
            },
            _ => self.file.config(&self.location).await?["model_type"] == "qwen3",
        };
        match self.text.input_template(settings.message_form.clone()).ok().filter(InputTemplate::takes_pairs) {
            None if is_qwen3 => InputTemplate::qwen3_reranker().map(Some),
            None if scoring == Scoring::NextToken => {
                bail!(ChatTemplate, "the reranker has no chat template for the roles query and document")
            }
            // A head may have been trained on the tokenizer's pairs, whatever template the decoder came with.
            own => Ok(own.filter(|_| is_qwen3 || scoring == Scoring::NextToken || settings.is_message)),
        }
    }
}

pub(super) fn decoder_head(file: &mut ModelFile) -> Result<Dense> {
    let head = ["score", "cls.output"].into_iter().find_map(|name| Dense::take(file, name));
    head.ok_or_else(|| error!(InvalidModel, "the reranker's tensor cls.output.weight is missing"))
}

impl Classifier {
    /// The names of special tokens in it stay text.
    pub fn encode(&self, text: &str, truncates: bool) -> Result<Encoding> {
        let is_asked = self.template.is_some() && self.labels.names[0] == "yes";
        ensure!(!is_asked, InvalidArgument, "the model scores only pairs; use rerank");
        let truncation = self.settings.truncation(truncates, self.backbone.context);
        let ids = self.tokens(&self.settings.default_prompt, text, truncates)?;
        self.finish(self.backbone.text().tokenizer()?.frame(&ids, truncation).into())
    }

    pub fn check_instruction(&self) -> Result<()> {
        let takes = self.template.as_ref().is_some_and(InputTemplate::takes_instruction);
        ensure!(takes, InvalidArgument, "instruction: the model takes none");
        Ok(())
    }

    pub fn encode_pair(
        &self,
        instruction: Option<&str>,
        [query, document]: [&str; 2],
        truncates: bool,
    ) -> Result<Encoding> {
        let tokenizer = self.backbone.text().tokenizer()?;
        let truncation = self.settings.truncation(truncates, self.backbone.context);
        let prompt = &self.settings.default_prompt[..];
        let encoding = match &self.template {
            Some(template) => {
                let input = TemplateInput {
                    instruction: instruction.unwrap_or(prompt),
                    query: Some(self.clip(query, truncates)?),
                    text: self.clip(document, truncates)?,
                };
                template.encode(tokenizer, input, truncation)?.into()
            }
            None => {
                let first = self.tokens(prompt, query, truncates)?;
                tokenizer.frame_pair(&first, &self.tokens("", document, truncates)?, truncation)
            }
        };
        self.finish(encoding)
    }

    fn finish(&self, mut encoding: Encoding) -> Result<Encoding> {
        let last = encoding.ids.iter().rposition(|&id| Some(id) != self.padding).unwrap_or(0);
        encoding.ids.truncate(last + 1);
        self.backbone.check(&encoding.ids).map(|()| encoding)
    }

    fn tokens(&self, prompt: &str, text: &str, truncates: bool) -> Result<Vec<u32>> {
        self.backbone.text().tokenizer()?.encode_plain(&self.settings.input(prompt, self.clip(text, truncates)?))
    }

    fn clip<'a>(&self, text: &'a str, truncates: bool) -> Result<&'a str> {
        let text = self.settings.truncation(truncates, self.backbone.context).clip(text);
        check_length(text.len(), self.backbone.context).map(|()| text)
    }
}
