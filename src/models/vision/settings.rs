//! One name for each setting, wherever a checkpoint's JSON files or an `mmproj`'s metadata keep it.

use serde_json::Value;

use super::family::Family;
use crate::error::{Error, Result, error};
use crate::format::gguf::Metadata;

/// No size or count of a real model is larger.
const MAX_COUNT: usize = 1 << 26;

/// The first place that has a value wins. `/model` is config.json, `/tower` its `vision_config`, and `/images` the
/// image processor's settings. The others are GGUF keys.
const PLACES: &[(&str, &str)] = &[
    ("heads", "/tower/num_attention_heads /tower/num_heads clip.vision.attention.head_count"),
    ("patch", "/tower/patch_size/0 /tower/patch_size clip.vision.patch_size"),
    ("epsilon", "/tower/layer_norm_eps /tower/rms_norm_eps clip.vision.attention.layer_norm_epsilon"),
    ("text_epsilon", "/model/text_config/rms_norm_eps"),
    ("activation", "/tower/hidden_act /tower/hidden_activation"),
    ("projector_activation", "/model/projector_hidden_act"),
    ("uses_gelu", "clip.use_gelu"),
    ("uses_silu", "clip.use_silu"),
    ("rope_base", "/tower/rope_parameters/rope_theta /tower/rope_theta"),
    ("feature_layer", "/model/vision_feature_layer clip.vision.feature_layer"),
    ("feature_choice", "/model/vision_feature_select_strategy"),
    (
        "merge",
        "/model/scale_factor /model/downsample_factor /model/spatial_merge_size /tower/spatial_merge_size \
         /tower/pooling_kernel_size clip.vision.projector.scale_factor clip.vision.spatial_merge_size",
    ),
    ("tokens_per_tile", "/model/mm_tokens_per_image"),
    ("downsample_ratio", "/model/downsample_ratio"),
    ("downsample_mode", "/images/downsample_mode /model/downsample_mode"),
    ("merger_layer", "/model/insert_layer_id /tower/insert_layer_id clip.vision.wa_layer_indexes"),
    ("merger_times", "/model/merger_times"),
    ("window", "/tower/window_size clip.vision.window_size"),
    ("full_layers", "/tower/fullatt_block_indexes"),
    ("full_period", "clip.vision.n_wa_pattern"),
    ("deep_layers", "/tower/deepstack_visual_indexes"),
    ("deep_flags", "clip.vision.is_deepstack_layers"),
    ("layer_map", "/model/deepstack_layer_map"),
    ("spatial_layer", "/model/spatial_vision_layer"),
    ("spatial_targets", "/model/spatial_target_layers"),
    ("spatial_offsets", "clip.vision.projector.spatial_offsets"),
    ("mean", "/images/image_mean clip.vision.image_mean"),
    ("deviation", "/images/image_std clip.vision.image_std"),
    ("normalizes", "/images/do_normalize"),
    ("resizes", "/images/do_resize"),
    ("filter", "/images/resample"),
    ("tile", "/images/max_image_size/longest_edge /tower/image_size/0 /tower/image_size clip.vision.image_size"),
    ("whole_image", "/images/size/height clip.vision.image_size"),
    ("lfm2_tile", "/images/tile_size"),
    ("resolution", "/images/scale_resolution clip.vision.image_size"),
    ("longest_edge", "/images/size/longest_edge clip.vision.preproc_image_size"),
    ("shortest_edge", "/images/size/shortest_edge"),
    ("splits", "/images/do_image_splitting /images/slice_mode"),
    ("pans", "/images/do_pan_and_scan"),
    ("pads", "/images/do_pad"),
    ("thumbnail", "/images/use_thumbnail"),
    ("numbers_images", "/images/use_image_id"),
    ("tolerance", "/images/max_pixels_tolerance"),
    ("least_tiles", "/images/min_tiles /images/min_patches clip.vision.preproc_min_tiles"),
    ("most_tiles", "/images/max_tiles /images/max_patches /images/max_slice_nums clip.vision.preproc_max_tiles"),
    ("least_tokens", "/images/min_image_tokens"),
    ("most_tokens", "/images/max_image_tokens /images/max_soft_tokens"),
    ("least_pixels", "/images/min_pixels /images/size/shortest_edge clip.vision.image_min_pixels"),
    ("most_pixels", "/images/max_pixels /images/size/longest_edge clip.vision.image_max_pixels"),
    ("canvases", "/images/image_grid_pinpoints /model/image_grid_pinpoints clip.vision.image_grid_pinpoints"),
];

pub struct Settings<'a> {
    json: Value,
    metadata: Option<&'a Metadata>,
    defaults: Value,
}

impl<'a> Settings<'a> {
    pub fn new(family: &Family, json: Value, metadata: Option<&'a Metadata>) -> Result<Self> {
        let defaults = serde_json::from_str(family.defaults).map_err(|cause| error!(Internal, "{cause}"))?;
        Ok(Self { json, metadata, defaults })
    }

    pub fn is_gguf(&self) -> bool {
        self.metadata.is_some()
    }

    /// With the name of its place.
    pub fn given(&self, name: &str) -> Option<(&'static str, Value)> {
        let (_, places) = PLACES.iter().find(|(own, _)| *own == name)?;
        places.split_whitespace().find_map(|place| {
            let value = match self.metadata {
                Some(metadata) => match metadata.number(place) {
                    Ok(number) => number?.into(),
                    Err(_) => metadata.numbers(place).ok()??.into(),
                },
                None => self.json.pointer(place).filter(|value| !value.is_null())?.clone(),
            };
            Some((place, value))
        })
    }

    pub fn value(&self, name: &str) -> Value {
        self.given(name).map_or_else(|| self.defaults[name].clone(), |(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        !self.value(name).is_null()
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        let value = self.value(name);
        value.as_bool().or(value.as_f64().map(|number| number != 0.0))
    }

    /// One number is a list of one, and lists within a list are laid flat.
    pub fn numbers(&self, name: &str) -> Result<Vec<f64>> {
        fn flatten(value: &Value, numbers: &mut Vec<f64>) -> Option<()> {
            match value {
                Value::Null => Some(()),
                Value::Array(items) => items.iter().try_for_each(|item| flatten(item, numbers)),
                number => number.as_f64().map(|number| numbers.push(number)),
            }
        }
        let mut numbers = Vec::new();
        flatten(&self.value(name), &mut numbers).map(|()| numbers).ok_or_else(|| self.invalid(name, "numbers"))
    }

    pub fn positive(&self, name: &str, usually: f64) -> Result<f64> {
        match self.numbers(name)?[..] {
            [] => Ok(usually),
            [number] if number > 0.0 && (number as f32).is_normal() => Ok(number),
            _ => Err(self.invalid(name, "a positive number")),
        }
    }

    pub fn count(&self, name: &str) -> Result<usize> {
        self.count_up_to(name, MAX_COUNT)
    }

    pub fn count_up_to(&self, name: &str, most: usize) -> Result<usize> {
        match self.numbers(name)?[..] {
            [number] if number.fract() == 0.0 && (1.0..=most as f64).contains(&number) => Ok(number as usize),
            _ => Err(self.invalid(name, &format!("a whole number from 1 to {most}"))),
        }
    }

    pub fn invalid(&self, name: &str, wanted: &str) -> Error {
        error!(InvalidModel, "{}; it must be {wanted}", self.describe(name))
    }

    pub fn unsupported(&self, name: &str) -> Error {
        error!(UnsupportedArchitecture, "{}, which is not supported", self.describe(name))
    }

    fn describe(&self, name: &str) -> String {
        let place = self.given(name).map_or(name, |(place, _)| place.splitn(3, '/').last().unwrap_or(place));
        format!("the vision setting {place} is {:.80}", self.value(name).to_string())
    }
}
