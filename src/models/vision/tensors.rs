//! Finds an encoder's tensors. A name is a list of what GGUF and the checkpoints call it, with spaces between.

use crate::encoding::Conversion;
use crate::error::{Result, ensure, error};
use crate::format::Tensors;
use crate::weight::Weight;

/// A tensor of the encoder starts with one of these, perhaps after `model.`.
const PARTS: &str = "v mm vision_tower vision_model visual connector multi_modal_projector merger embed_vision \
                     vision_embedder layerwise_projectors spatial_projectors image_newline";

/// These steps of a name tell nothing.
const WRAPPERS: &str = "model v vision_tower vision_model visual timm_model encoder transformer embeddings";

/// Without the decoder's tensors, and with names such as `blk.3.attn_q.weight`.
pub struct Finder(Tensors);

impl Finder {
    pub fn new(all: &Tensors) -> Self {
        let is_in = |list: &str, step: &str| list.split(' ').any(|known| known == step);
        let own = all.iter().filter_map(|(name, tensor)| {
            let first = name.trim_start_matches("model.").split('.').next()?;
            let steps = name.split('.').skip_while(|step| is_in(WRAPPERS, step)).enumerate();
            let steps =
                steps.map(|(at, step)| if at == 0 && is_in("blocks layers layer", step) { "blk" } else { step });
            let short = steps.collect::<Vec<_>>().join(".");
            // Gemma 4 wraps each matrix, to keep its limits beside it.
            let short = if short.starts_with("blk.") { short.replace(".linear.weight", ".weight") } else { short };
            is_in(PARTS, first).then(|| (short, tensor.clone()))
        });
        Self(own.collect())
    }

    /// The first of `names` that is there after `scope`, as a tensor or as the stem of a `.weight`.
    pub fn find(&self, scope: &str, names: &str) -> Option<String> {
        let mut stems = names.split_whitespace().map(|name| [scope, name].concat());
        stems.find(|stem| self.0.contains_key(stem) || self.0.contains_key(&format!("{stem}.weight")))
    }

    pub fn require(&self, scope: &str, names: &str) -> Result<String> {
        let first = names.split(' ').next().unwrap_or(names);
        self.find(scope, names).ok_or_else(|| error!(InvalidModel, "the vision tensor {scope}{first} is missing"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn layers(&self) -> usize {
        let indices =
            self.0.keys().filter_map(|name| name.strip_prefix("blk.")?.split('.').next()?.parse::<u16>().ok());
        indices.max().map_or(0, |last| usize::from(last) + 1)
    }

    /// Outermost axis first.
    pub fn shape(&self, stem: &str) -> &[u64] {
        self.0.get(stem).or_else(|| self.0.get(&format!("{stem}.weight"))).map_or(&[], |tensor| &tensor.shape)
    }

    pub fn count(&self, stem: &str) -> usize {
        self.shape(stem).iter().fold(1, |count: usize, &size| count.saturating_mul(size as usize))
    }

    /// With rows of `width`, whatever its own shape.
    pub fn rows(&self, stem: &str, width: usize) -> Result<Weight> {
        let tensor = self.0.get(stem).or_else(|| self.0.get(&format!("{stem}.weight")));
        let tensor = tensor.ok_or_else(|| error!(InvalidModel, "the vision tensor {stem} is missing"))?;
        let mut suffixes = (0..=tensor.shape.len()).map(|first| tensor.shape[first..].iter().product::<u64>());
        let (weight, shape) = (tensor.weight.clone()?, &tensor.shape);
        let fits = suffixes.any(|size| size == width as u64);
        ensure!(fits, InvalidModel, "the vision tensor {stem} has the shape {shape:?}, not rows of {width}");
        weight.with_rows_of(width)
    }

    /// As `rows`, for a tensor that is read an element at a time.
    pub fn floats(&self, stem: &str, width: usize) -> Result<Weight> {
        let weight = self.rows(stem, width)?;
        Ok(if weight.encoding.is_float() { weight } else { weight.convert(Conversion::F32) })
    }
}
