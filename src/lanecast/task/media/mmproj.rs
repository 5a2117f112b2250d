//! Finds a model's encoders: in an `mmproj` that is named or lies beside it, or in its own checkpoint.

use std::rc::Rc;

use lanecast_backend::Place;
use lanecast_base::{Error, Reporter, Result, ensure, error};
use lanecast_io::format::{self, Content, ModelFile};
use lanecast_io::source::{Location, Store};
use lanecast_text::CacheScope;

use super::{LoadedEncoder, MediaEncoder, Modality, OpenEncoders, Wanted};
use crate::task::{LoadOptions, OpenModel, forget_if_damaged};

impl OpenModel {
    /// Makes `load` bring in the encoders of `mmproj`, or else the model's own. Of one that cannot be used it only
    /// warns, unless `mmproj` then has none. `upscales` is [`LoadOptions::image_upscale`].
    pub async fn with_mmproj(
        mut self,
        mmproj: Option<Location>,
        wanted: Wanted,
        upscales: Option<bool>,
    ) -> Result<Self> {
        let found = match &mmproj {
            Some(location) => Ok(Some(open_alone(location, &self.reporter).await?)),
            None => mmproj_beside(&self.file, &self.location, &self.reporter).await,
        };
        if !self.role.generates() {
            self.location.join(mmproj);
            return Ok(Self { mmproj: found?, ..self });
        }
        let file = found.as_ref().map(|found| found.as_ref().unwrap_or(&self.file)).map_err(Error::clone);
        let location = mmproj.as_ref().unwrap_or(&self.location);
        let wanted = Vec::from_iter(Modality::ALL.into_iter().filter(|it| it.choose(wanted.images, wanted.audio)));
        let mut encoders = OpenEncoders::default();
        let mut faults = Vec::new();
        for &modality in &wanted {
            let opened = async {
                let encoder = modality.open(file.clone()?, location, upscales).await?;
                encoder.map(|encoder| self.check_encoder(&*encoder).map(|()| encoder)).transpose()
            };
            match opened.await {
                Ok(None) => {}
                Ok(Some(encoder)) => encoders.0[modality as usize] = Ok(encoder),
                Err(fault) => faults.push((modality, fault)),
            }
        }
        if mmproj.is_some() && encoders.0.iter().all(Result::is_err) {
            return Err(faults.into_iter().next().map_or(lacking(file?, &wanted), |(_, fault)| fault));
        }
        for (modality, fault) in faults {
            let what = modality.choose("images", "audio");
            self.reporter.warn(format!("the model will take no {what}: {}", fault.message));
            encoders.0[modality as usize] = Err(fault);
        }
        encoders.0.iter().flatten().for_each(|encoder| encoder.complete(&mut self.text));
        self.encoders = encoders;
        self.location.join(mmproj);
        Ok(self)
    }

    /// It must go with this model's decoder and vocabulary.
    fn check_encoder(&self, encoder: &dyn MediaEncoder) -> Result<()> {
        let is_onnx = matches!(self.file.content, Content::Onnx(_));
        ensure!(!is_onnx, UnsupportedArchitecture, "an ONNX decoder cannot take an encoder of images or sound");
        let tokenizer = self.text.tokenizer()?;
        for token in encoder.special_tokens().iter().filter(|token| !token.is_empty()) {
            let is_known = tokenizer.id(token).is_some();
            ensure!(is_known, Tokenizer, "the encoder needs the token {token}, which the vocabulary lacks");
        }
        Ok(())
    }
}

impl Modality {
    /// The embeddings of one file, and the width of a token, from the encoder of `model` with no decoder.
    pub(super) async fn encode_alone(
        self,
        (model, location): (&ModelFile, &Location),
        file: &[u8],
        options: &LoadOptions,
        store: Rc<dyn Store>,
        reporter: &Reporter,
    ) -> Result<(Vec<f32>, usize)> {
        let encoder =
            self.open(model, location, options.image_upscale).await?.ok_or_else(|| lacking(model, &[self]))?;
        let encoder = LoadedEncoder::new(
            encoder,
            options.open_device(&[], store, reporter).await?,
            Place::Host,
            options,
            reporter,
        );
        let attachment = encoder.encode(file, usize::MAX, CacheScope::default()).await?;
        location.keep().await?;
        Ok((attachment.embeddings.values(), attachment.embeddings.width))
    }
}

/// The file that has the encoders of the model at `location`.
pub async fn open_alone(location: &Location, reporter: &Reporter) -> Result<ModelFile> {
    let file = forget_if_damaged(location, format::open(location, |_| true, reporter).await).await?;
    Ok(mmproj_beside(&file, location, reporter).await?.unwrap_or(file))
}

/// The one beside a GGUF.
async fn mmproj_beside(file: &ModelFile, location: &Location, reporter: &Reporter) -> Result<Option<ModelFile>> {
    let Content::Gguf(gguf) = &file.content else { return Ok(None) };
    let is_mmproj = gguf.metadata.text("general.architecture")? == Some("clip");
    let Some(path) = format::mmproj_path(location, &file.path).await?.filter(|_| !is_mmproj) else { return Ok(None) };
    reporter.note(format!("taking {path} from {}", location.name()));
    format::read(location, path).await.map(Some)
}

fn lacking(file: &ModelFile, wanted: &[Modality]) -> Error {
    let kinds = Vec::from_iter(wanted.iter().map(|it| it.choose("no vision encoder", "no audio encoder")));
    error!(InvalidModel, "{} has {}", file.path, kinds.join(" and "))
}
