//! The vision encoders. Each family is one file and one row of a table of them, and reads an `mmproj` and
//! safetensors alike.
//!
//! A family says how an image is resized and cut into tiles, which tokens take its place in the prompt, and what its
//! network computes of one tile.

mod anyres;
mod checkpoint;
mod clip;
mod cogvlm;
mod deepseek_ocr;
mod dots_ocr;
mod gemma3;
mod gemma3n;
mod gemma4;
mod glm4v;
mod glm_edge;
mod granite;
mod grid;
mod hunyuan;
mod idefics3;
mod internvl;
mod janus;
mod kimi;
mod layout;
mod lfm2;
mod llama4;
mod llava;
mod mimo;
mod minicpm;
mod minicpm_resampler;
mod minimax;
mod mobilevlm;
mod model;
mod muse_glimmer;
mod nemotron;
mod paddleocr;
mod phi4;
mod pixtral;
mod positions;
mod preprocessor;
mod qwen2_vl;
mod qwen3_vl;
mod rope;
mod sam;
mod slices;
mod step3;
mod tile;
mod visionpsy;
mod vit;
mod windows;
mod yasa2;
mod youtu;

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_media::image::Size;
use lanecast_nn::{Aliases, Defaults, Scope, Value};

use crate::InputEmbeddings;
use checkpoint::VisionCheckpoint;
pub use checkpoint::shelf;
pub use layout::Layout;
pub use model::{TileInputs, VisionModel};
use preprocessor::Preprocessor;
use tile::Tile;

/// Those that most pages use. See [`Shelf`](crate::Shelf).
pub const FAMILIES: &[VisionFamily] = &[
    idefics3::IDEFICS3,
    gemma3::GEMMA3,
    gemma3n::GEMMA3N,
    lfm2::LFM2,
    llava::LLAVA,
    internvl::INTERNVL,
    qwen2_vl::QWEN2_VL,
    qwen2_vl::QWEN2_5_VL,
    qwen2_vl::QWEN2_5_OMNI,
    qwen2_vl::EXAONE4_5,
    qwen3_vl::QWEN3_VL,
    pixtral::PIXTRAL,
    pixtral::LIGHTON_OCR,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    minicpm::MINICPM,
    granite::GRANITE,
];

pub const MORE_FAMILIES: &[VisionFamily] = &[
    paddleocr::PADDLEOCR,
    dots_ocr::DOTS_OCR,
    deepseek_ocr::DEEPSEEK_OCR,
    deepseek_ocr::DEEPSEEK_OCR2,
    hunyuan::HUNYUAN,
    glm4v::GLM4V,
    glm_edge::GLM_EDGE,
    minicpm_resampler::RESAMPLER,
    visionpsy::VISIONPSY,
    janus::JANUS,
    phi4::PHI4,
    mobilevlm::LDP,
    mobilevlm::LDP_V2,
    kimi::KIMI_VL,
    kimi::KIMI_K25,
    llama4::LLAMA4,
    step3::STEP3,
    muse_glimmer::MUSE_GLIMMER,
    minimax::MINIMAX_M3,
    mimo::MIMO,
    youtu::YOUTU,
    nemotron::NEMOTRON,
    cogvlm::COGVLM,
    yasa2::YASA2,
];

pub struct VisionFamily {
    /// GGUF's name for it, and those of transformers.
    projector_type: &'static str,
    model_types: &'static [&'static str],
    read: fn(&VisionCheckpoint) -> Result<Configured>,
    /// For the keys that a file may leave out, in whichever configuration they belong.
    defaults: Defaults,
    /// The same for `image_mean` and `image_std`.
    statistics: [[f64; 3]; 2],
    /// What else checkpoints call its tensors, and what GGUF does where that is not as `lanecast_nn::gguf` has it.
    tensors: Aliases,
    gguf_tensors: Aliases,
    /// What stands for an image in a prompt, and what a chat template puts around that.
    pub placeholder: &'static str,
    pub around: [&'static str; 2],
    /// The token that its processor gives an image's rows, if that is not the placeholder.
    pub row_token: Option<&'static str>,
    /// Its models are published with no chat template, and take a bare prompt.
    pub has_bare_chat: bool,
    /// Those that the vocabulary must have.
    special_tokens: &'static [&'static str],
}

impl VisionFamily {
    const fn new(
        projector_type: &'static str,
        model_types: &'static [&'static str],
        read: fn(&VisionCheckpoint) -> Result<Configured>,
    ) -> Self {
        Self {
            projector_type,
            model_types,
            read,
            defaults: &[],
            statistics: [[0.5; 3]; 2],
            tensors: &[],
            gguf_tensors: &[],
            placeholder: "<image>",
            around: ["", ""],
            row_token: None,
            has_bare_chat: false,
            special_tokens: &[],
        }
    }
}

/// What a family's configuration implements.
trait Architecture {
    /// Cuts an image of `size` into tiles, and writes its part of the prompt.
    fn layout(&self, out: &mut Layout, size: Size);

    /// The rows of a batch of tiles, `[batch, rows, width]`.
    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value>;

    /// How `decoder` must take tokens of this `width`.
    fn input_embeddings(&self, width: usize, _decoder: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings::plain(width))
    }

    /// The special tokens that follow from its configuration.
    fn further_tokens(&self) -> Vec<String> {
        Vec::new()
    }
}

type Configured = (Box<dyn Architecture>, Preprocessor);
