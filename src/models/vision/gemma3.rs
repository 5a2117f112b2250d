//! Gemma 3: <https://arxiv.org/abs/2503.19786>

use lanecast_base::{Result, error};
use lanecast_io::encoding::Conversion;
use lanecast_io::format::ModelFile;
use lanecast_media::image::Size;
use lanecast_nn::{Normalizer, Scope, Value, project};

use super::positions::Interpolation;
use super::preprocessor::{MAX_EDGE, MAX_MERGE, most_tiles};
use super::vit::{Vit, average_pool};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};
use crate::InputEmbeddings;

pub const GEMMA3: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 12.0),
        ("patch_size", 16.0),
        ("image_size", 224.0),
        ("mm_tokens_per_image", 256.0),
        ("scale_factor", 4.0),
        ("resample", 2.0),
        ("pan_and_scan_min_crop_size", 256.0),
        ("pan_and_scan_max_num_crops", 4.0),
        ("pan_and_scan_min_ratio_to_activate", 1.2),
    ],
    placeholder: "<start_of_image>",
    row_token: Some("<image_soft_token>"),
    special_tokens: &["<start_of_image>", "<end_of_image>"],
    ..VisionFamily::new("gemma3", &["gemma3"], read)
};

struct Gemma3 {
    vit: Vit,
    pooling: usize,
    image_size: usize,
    most_tokens: usize,
    pan_and_scan: Option<PanAndScan>,
}

/// A long image is also shown in a few crops.
struct PanAndScan {
    least_side: usize,
    most_crops: usize,
    least_ratio: f64,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, vision, processor, .. } = checkpoint;
    let patch = checkpoint.patch_size()?;
    let pooling = match config.is_gguf() {
        true => config.count("scale_factor", MAX_MERGE)?,
        false => vision.count("image_size", MAX_EDGE)? / patch / config.count("mm_tokens_per_image", 1 << 26)?.isqrt(),
    };
    let preprocessor = Preprocessor::read(checkpoint, patch, &[pooling])?;
    let image_size = preprocessor.tile_size(vision, "image_size")?;
    let pan_and_scan = PanAndScan {
        least_side: processor.count("pan_and_scan_min_crop_size", 1 << 16)?,
        most_crops: processor.count("pan_and_scan_max_num_crops", most_tiles(image_size))?,
        least_ratio: processor.need("pan_and_scan_min_ratio_to_activate")?,
    };
    let pan_and_scan = processor.or("do_pan_and_scan", false)?.then_some(pan_and_scan);
    let most_tokens = (image_size / preprocessor.unit()).pow(2);
    Ok((
        Box::new(Gemma3 { vit: clip::read_siglip(checkpoint)?, pooling, image_size, most_tokens, pan_and_scan }),
        preprocessor,
    ))
}

impl Architecture for Gemma3 {
    fn layout(&self, out: &mut Layout, size: Size) {
        let mut show = |label: &str, crop| {
            let tokens = out.whole([self.image_size; 2]);
            out.last().crop = crop;
            out.write(&format!("{label}\n\n<start_of_image>"), tokens, "<end_of_image>\n\n");
        };
        let crops = self.pan_and_scan.as_ref().map_or(Vec::new(), |rule| rule.crops(size));
        show(if crops.is_empty() { "" } else { "Here is the original image " }, None);
        for (index, crop) in crops.into_iter().enumerate() {
            show(if index == 0 { " and here are some crops to help you see better " } else { " " }, Some(crop));
        }
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = average_pool(clip::siglip(&self.vit, weights, tile, Interpolation::Nearest)?, self.pooling)?;
        let projector = weights.at("multi_modal_projector");
        let x = Normalizer::OffsetRms(self.vit.epsilon).apply(&projector.at("mm_soft_emb_norm"), x)?;

        // It is `[inputs, outputs]`, in GGUF too.
        let projection = projector.at("mm_input_projection_weight");
        let matrix = projection.rows("", projection.matrix_sizes("")?[1])?;
        let matrix = if matrix.encoding.is_float() { matrix } else { matrix.convert(Conversion::F32) };
        project(x, matrix.transpose().ok_or_else(|| error!(Internal, "Gemma's projection is not of floats"))?)
    }

    fn input_embeddings(&self, width: usize, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings { most_tokens: self.most_tokens, ..InputEmbeddings::plain(width) })
    }
}

impl PanAndScan {
    /// The corner and the size of each.
    fn crops(&self, size: Size) -> Vec<[Size; 2]> {
        let long = usize::from(size[1] >= size[0]);
        let ratio = size[long] as f64 / size[1 - long] as f64;
        let count = ((ratio + 0.5) as usize).min(size[long] / self.least_side).max(2).min(self.most_crops);
        let length = size[long].div_ceil(count);
        if ratio < self.least_ratio || length.min(size[1 - long]) < self.least_side {
            return Vec::new();
        }
        let crop = |start: usize| {
            let mut crop = [[0, 0], size];
            crop[0][long] = start;
            crop[1][long] = length.min(size[long] - start);
            crop
        };
        (0..size[long]).step_by(length).map(crop).collect()
    }
}
