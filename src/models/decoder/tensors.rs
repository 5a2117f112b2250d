//! Finds a decoder's tensors by name, and checks their shapes.

use super::family::Family;
use crate::error::{Result, ensure, error};
use crate::format::{Tensor, Tensors};
use crate::weight::Weight;

/// Where checkpoints keep their decoder: alone, beside other parts, or without an output layer.
const PREFIXES: [&str; 6] =
    ["model.", "model.language_model.", "language_model.model.", "language_model.", "model.text_model.", ""];

/// Beside a weight, each of these would scale it.
const SCALES: [&str; 3] = ["scale", "weight_scale", "weight_scale_inv"];

/// A tensor's name in GGUF and in safetensors, without `.weight`.
#[derive(Clone, Copy)]
pub enum Name {
    Model(&'static str, &'static str),
    Layer(&'static str, &'static str),
    /// A layer's that has no `.weight`.
    Bare(&'static str, &'static str),
    /// A layer's, in which `@` stands for the expert.
    Expert(&'static str, &'static str, usize),
    /// The model's, in which `@` stands for a number. GGUF has none.
    Numbered(&'static str, usize),
    Output,
}

pub struct Finder<'a> {
    tensors: &'a Tensors,
    family: &'static Family,
    /// `None` for GGUF.
    prefix: Option<&'static str>,
    pub layer: usize,
}

impl<'a> Finder<'a> {
    pub fn gguf(tensors: &'a Tensors, family: &'static Family) -> Self {
        Self { tensors, family, prefix: None, layer: 0 }
    }

    pub fn safetensors(tensors: &'a Tensors, family: &'static Family) -> Self {
        let prefix = PREFIXES.into_iter().find(|prefix| tensors.contains_key(&format!("{prefix}embed_tokens.weight")));
        Self { tensors, family, prefix: prefix.or(Some(PREFIXES[0])), layer: 0 }
    }

    pub fn is_gguf(&self) -> bool {
        self.prefix.is_none()
    }

    pub fn has(&self, name: Name) -> bool {
        self.tensor(name).is_ok()
    }

    /// Of its first axis, and of its last.
    pub fn sizes(&self, name: Name) -> Result<[usize; 2]> {
        let shape = &self.tensor(name)?.shape;
        Ok([shape.first(), shape.last()].map(|size| size.map_or(1, |&size| size as usize)))
    }

    /// Its rows are as long as the last axis of `shape`.
    pub fn weight(&self, name: Name, shape: &[usize]) -> Result<Weight> {
        let weight = self.elements(name, shape)?;
        ensure!(shape.ends_with(&[weight.cols]), InvalidModel, "tensor {} is transposed", self.stem(name));
        Ok(weight)
    }

    pub fn elements(&self, name: Name, shape: &[usize]) -> Result<Weight> {
        let stem = self.stem(name);
        let scale = SCALES.iter().find(|scale| self.tensors.contains_key(&format!("{stem}.{scale}")));
        ensure!(scale.is_none(), UnsupportedWeightFormat, "tensor {stem}.weight has a scale of its own");
        shaped(&self.full(name), self.tensor(name)?, shape)
    }

    pub fn bias(&self, name: Name, length: usize) -> Result<Option<Weight>> {
        let name = self.stem(name) + ".bias";
        self.tensors.get(&name).map(|tensor| shaped(&name, tensor, &[length])).transpose()
    }

    fn tensor(&self, name: Name) -> Result<&Tensor> {
        let full = self.full(name);
        // transformers 5 can store experts together, under a bare name.
        let found = self.tensors.get(&full).or_else(|| self.tensors.get(&self.stem(name)));
        found.ok_or_else(|| error!(InvalidModel, "tensor {full} is missing"))
    }

    fn full(&self, name: Name) -> String {
        self.stem(name) + if matches!(name, Name::Bare(..)) { "" } else { ".weight" }
    }

    fn stem(&self, name: Name) -> String {
        let own = |gguf, safetensors| {
            let usual = if self.is_gguf() { gguf } else { safetensors };
            self.family.renames.iter().find(|(from, _)| *from == usual).map_or(usual, |(_, to)| *to)
        };
        let prefix = self.prefix.unwrap_or_default();
        match name {
            Name::Model(gguf, other) => format!("{prefix}{}", own(gguf, other)),
            Name::Layer(gguf, other) | Name::Bare(gguf, other) => {
                format!("{prefix}{}.{}.{}", own("blk", "layers"), self.layer, own(gguf, other))
            }
            Name::Expert(gguf, other, index) => self.stem(Name::Layer(gguf, other)).replace('@', &index.to_string()),
            Name::Numbered(name, index) => format!("{prefix}{}", name.replace('@', &index.to_string())),
            Name::Output if prefix == PREFIXES[2] => "language_model.lm_head".into(),
            Name::Output => own("output", "lm_head").into(),
        }
    }
}

/// The formats differ in their axes of one, so those do not count.
fn shaped(name: &str, tensor: &Tensor, shape: &[usize]) -> Result<Weight> {
    let weight = tensor.weight.clone()?;
    let wanted = shape.iter().map(|&size| size as u64).filter(|&size| size != 1);
    let fits = tensor.shape.iter().copied().filter(|&size| size != 1).eq(wanted);
    ensure!(
        fits,
        InvalidModel,
        "tensor {name} has the shape {:?}, but the configuration needs {shape:?}",
        tensor.shape
    );
    Ok(weight)
}
