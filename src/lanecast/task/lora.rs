//! Runs a model with a LoRA adapter, and changes the adapter while the model's own weights stay on the device.

use std::cell::OnceCell;
use std::rc::Rc;

use lanecast_backend::Device;
use lanecast_base::{Reporter, Result, bail, ensure, error, parts};
use lanecast_io::format::{self, ModelFile};
use lanecast_io::source::Location;
use lanecast_io::weight::Weight;
use lanecast_models::adapter::{Adapter, AdapterFiles};
use lanecast_models::{Decoder, Head, Linears, Role};
use sha2::{Digest, Sha256};

use super::engine::{Blueprint, DraftModel, Engine};
use super::slots::Slots;
use super::{LoadOptions, Model, OpenModel, forget_if_damaged};

/// What a model keeps, to make an engine with another adapter.
pub struct Base {
    pub blueprint: Blueprint,
    /// It has the model's weights.
    pub device: Device,
    pub draft: Option<Rc<dyn DraftModel>>,
    pub location: Location,
    pub path: String,
    pub options: LoadOptions,
}

/// An adapter that fits the model.
pub struct Lora {
    pub adapter: Adapter,
    pub files: AdapterFiles,
}

/// The decoder without a multi-token head, and its linear layers.
pub async fn with_linears(file: &ModelFile, location: &Location, options: &LoadOptions) -> Result<(Decoder, Linears)> {
    let linears = OnceCell::new();
    let building = lanecast_models::Options { head: Head::None, linears: Some(&linears), ..options.for_building() };
    let decoder = forget_if_damaged(location, lanecast_models::decoder(file, location, building).await).await?;
    let path = &file.path;
    let refusal = || error!(UnsupportedArchitecture, "{path} is ONNX; an adapter needs a model in GGUF or safetensors");
    Ok((decoder, linears.into_inner().ok_or_else(refusal)?))
}

impl Lora {
    pub async fn read(source: Location, linears: &Linears) -> Result<Self> {
        let files = AdapterFiles::open(source).await?;
        let adapter = forget_if_damaged(&files.location, files.read(linears).await).await?;
        Ok(Self { adapter, files })
    }

    /// `source` is the adapter's place, and the rest are the model's.
    pub async fn open(source: Location, file: &ModelFile, location: &Location, options: &LoadOptions) -> Result<Self> {
        Self::read(source, &with_linears(file, location, options).await?.1).await
    }

    /// Tells it from any other.
    pub fn digest(&self) -> String {
        let mut hasher = Sha256::new_with_prefix(bytemuck::cast_slice::<_, u8>(&self.adapter.values));
        for update in &self.adapter.updates {
            hasher.update(format!("{} {} {}\n", update.linear.name, update.rank, update.scale.to_bits()));
        }
        hex::encode(hasher.finalize())
    }
}

impl OpenModel {
    /// Makes it load with the adapter at `location`.
    pub fn with_lora(self, location: Location) -> Result<Self> {
        self.expect(Role::Generator)?;
        Ok(Self { lora: Some(location), ..self })
    }
}

impl Base {
    /// Also gives the adapter's digest.
    pub async fn engine(&mut self, lora: Option<&Lora>, reporter: &Reporter) -> Result<(Engine, Option<String>)> {
        let Self { blueprint, device, .. } = self;
        let Some(lora) = lora else {
            return Ok((blueprint.load(blueprint.graph.clone(), device, reporter).await?, None));
        };
        parts::adapters(async || {
            let mut added: Vec<Weight> = Vec::new();
            let mut unmet: Vec<_> = lora.adapter.updates.iter().collect();
            let graph = lanecast_passes::add_low_rank(&blueprint.graph, &mut |weight| {
                unmet.retain(|update| update.runs_in(weight).is_empty());
                lora.adapter.factors(weight).inspect(|both| added.extend(both.clone()))
            })?;
            if let Some(name) = unmet.first().map(|update| &update.linear.name) {
                bail!(UnsupportedArchitecture, "{name} cannot be adapted, since this model has it among experts");
            }
            let engine = blueprint.load(graph, device, reporter).await;
            device.forget(&added);
            Ok((engine?, Some(lora.digest())))
        })
        .await
    }
}

impl Model {
    /// Takes the adapter at `source` in place of the one that it has, or none. All conversations are computed anew. If
    /// it fails, the model is as it was.
    pub async fn set_lora(&mut self, source: Option<Location>) -> Result<()> {
        let Base { location, path, options, .. } = &self.base;
        ensure!(
            options.memory_limit.is_none(),
            InvalidArgument,
            "a memory limit has room for one engine, so the adapter cannot be changed; load the model again"
        );
        let lora = match source {
            Some(source) => {
                Some(Lora::open(source, &format::read(location, path.clone()).await?, location, options).await?)
            }
            None => None,
        };
        let (engine, digest) = self.base.engine(lora.as_ref(), &Reporter::new(drop)).await?;
        if let Some(lora) = lora {
            lora.files.location.keep().await?;
        }
        self.base.draft.clone().into_iter().for_each(|draft| engine.draft_with(draft));
        let context = engine.context();
        self.slots = Slots::new(engine, self.parallel)?;
        self.context = context;
        self.prefixes.adapter = digest;
        Ok(())
    }
}
