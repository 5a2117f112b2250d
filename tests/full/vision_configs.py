"""The tiny models of make_vision.py. What an mmproj cannot say of its processor is as in the published models."""

from dataclasses import dataclass, field
from typing import Any

from support.llama import Config

FIRST_MARK = 301
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TEXT: Config = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The converter knows no tensor whose number is past the count of layers, and projectors are numbered up to 2.
TOWER: Config = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False, "layer_norm_eps": 1e-6}
QWEN_MARKS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_IDS = {"vision_start_token_id": 302, "vision_end_token_id": 303, "video_token_id": 304}
QWEN_TOWER: Config = {"depth": 3, "num_heads": 2, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN2_TEXT = TEXT | {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
QWEN2_IMAGES = CLIP | {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
QWEN3_TOWER = QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64, "patch_size": 16}
QWEN3_TOWER |= {"num_position_embeddings": 49}
QWEN3_IMAGES = HALF | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16, "merge_size": 2}
QWEN3_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
QWEN35_TEXT = TEXT | {
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
}
QWEN35_TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
QWEN35_TEXT |= {"linear_value_head_dim": 16, "linear_conv_kernel_dim": 4, "full_attention_interval": 2}
QWEN35_TEXT |= {"rope_parameters": QWEN3_ROPE | {"partial_rotary_factor": 0.5}}
GEMMA4_TEXT = TEXT | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 300, "num_kv_shared_layers": 0}
GEMMA4_TEXT |= {
    "layer_types": ["sliding_attention", "full_attention"],
    "rms_norm_eps": 1e-6,
    "moe_intermediate_size": None,
}
GEMMA4_TEXT["rope_parameters"] = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4_ROLES = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_ROLES |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
GEMMA4_IDS = {"boi_token_id": 302, "eoi_token_id": 303, "audio_token_id": 304, "video_token_id": 307}
GEMMA4_IMAGES = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False, "max_soft_tokens": 280}
PIXTRAL = TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16, "hidden_act": "silu"}
PIXTRAL_IMAGES = CLIP | {"size": {"longest_edge": 64}, "patch_size": 4}
# One of each kind of block, in place of timm's 84.
MOBILENET = [
    ["er_r1_k3_s2_e2_c8", "er_r1_k3_s1_e2_c8"],
    ["uir_r1_a3_k5_s2_e2_c16", "uir_r1_a5_k0_s1_e2_c16"],
    ["uir_r1_a5_k5_s2_e2_c16", "mqa_r1_k3_h2_v2_s1_d8_c16", "uir_r1_a0_k0_s1_e2_c16"],
    ["uir_r1_a5_k5_s2_e2_c24", "mqa_r1_k3_h3_s1_d8_c24", "uir_r1_a0_k0_s1_e2_c24"],
]
GEMMA3N_ROLES = {"boi_token": "<start_of_image>", "boa_token": "<start_of_audio>", "eoi_token": "<end_of_image>"}
GEMMA3N_ROLES |= {
    "image_token": "<image_soft_token>",
    "eoa_token": "<end_of_audio>",
    "audio_token": "<audio_soft_token>",
}
PINPOINTS = [[32, 32], [32, 64], [64, 32], [64, 64], [32, 96], [96, 32]]


@dataclass(frozen=True)
class Recipe:
    classes: str
    """Of the model, its processor and its image processor."""
    config: Config
    images: Config
    marks: list[str]
    """The first is the token of an image's rows."""
    sizes: list[list[int]]
    image: str = "<image>"
    roles: dict[str, str] = field(default_factory=dict)
    """The tokenizer's names for marks."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the processor."""
    forms: tuple[str, ...] = ("safetensors", "gguf")
    converter: Config = field(default_factory=dict)
    """Where the config that the converter knows departs from transformers'."""
    renames: dict[str, str] = field(default_factory=dict)
    """The same for the names of tensors, as regular expressions."""


def around(model_type: str, text: Config, vision: Config, **more: Any) -> Config:
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | more


def named(text: Config, model_type: str, architecture: str, **more: Any) -> Config:
    return text | {"model_type": model_type, "architectures": [architecture]} | more


LLAMA = named(TEXT, "llama", "LlamaForCausalLM")
MISTRAL = named(TEXT, "mistral", "MistralForCausalLM", head_dim=16, sliding_window=None)
MINICPM_ROLES = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
for role, tag in {"image": "image", "slice": "slice", "image_id": "image_id"}.items():
    MINICPM_ROLES |= {f"{role}_start_token": f"<{tag}>", f"{role}_end_token": f"</{tag}>"}

RECIPES = {
    "idefics3": Recipe(
        "Idefics3ForConditionalGeneration Idefics3Processor Idefics3ImageProcessorPil",
        around("idefics3", LLAMA, TOWER | {"image_size": 32, "patch_size": 4, "layer_norm_eps": 1e-6}, scale_factor=2),
        HALF | {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 128}, "resample": 1},
        [
            "<image>",
            "<fake_token_around_image>",
            "<global-img>",
            "<end_of_utterance>",
            "<row_1_col_1>",
            "<row_2_col_1>",
        ],
        [[72, 96], [150, 41]],
        options={"image_seq_len": 16},
    ),
    "gemma3": Recipe(
        "Gemma3ForConditionalGeneration Gemma3Processor Gemma3ImageProcessorPil",
        around(
            "gemma3",
            TEXT
            | {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20}
            | {"num_hidden_layers": 6},
            SIGLIP | {"image_size": 64, "patch_size": 4},
            mm_tokens_per_image=16,
            boi_token_index=302,
            eoi_token_index=303,
        ),
        HALF | {"size": {"height": 64, "width": 64}, "resample": 2, "image_seq_length": 16},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        [[72, 96], [150, 41]],
        "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        {"image_seq_length": 16},
    ),
    "lfm2": Recipe(
        "Lfm2VlForConditionalGeneration Lfm2VlProcessor Lfm2VlImageProcessor",
        around(
            "lfm2_vl",
            named(TEXT, "lfm2", "Lfm2ForCausalLM", layer_types=["conv", "full_attention"], norm_eps=1e-5)
            | {"conv_L_cache": 3, "block_auto_adjust_ff_dim": False, "block_ff_dim": 96}
            | {"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32},
            SIGLIP | {"model_type": "siglip2_vision_model", "patch_size": 16, "num_patches": 256},
            projector_hidden_size=96,
            downsample_factor=2,
        ),
        HALF | {"tile_size": 512, "max_tiles": 10, "resample": 2},
        ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", "<|img_row_1_col_1|>"],
        [[40, 170], [1030, 520]],
    ),
    "llava": Recipe(
        "LlavaForConditionalGeneration LlavaProcessor CLIPImageProcessorPil",
        around(
            "llava",
            LLAMA,
            TOWER | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 7},
        ),
        CLIP | {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}},
        ["<image>"],
        [[72, 97], [150, 41]],
        options={"patch_size": 7, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
    "internvl": Recipe(
        "InternVLForConditionalGeneration InternVLProcessor GotOcr2ImageProcessorPil",
        around(
            "internvl",
            named(TEXT, "qwen2", "Qwen2ForCausalLM"),
            named(TOWER, "internvl_vision", "InternVisionModel", image_size=[28, 28], patch_size=[7, 7])
            | {"num_hidden_layers": 4, "attention_bias": True, "hidden_act": "gelu", "layer_norm_eps": 1e-6},
            downsample_ratio=0.5,
        ),
        CLIP | {"size": {"height": 28, "width": 28}, "min_patches": 1, "max_patches": 12},
        ["<IMG_CONTEXT>", "<img>", "</img>", "<video>"],
        [[72, 96], [150, 41]],
        "<IMG_CONTEXT>",
        {"context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>", "end_image_token": "</img>"}
        | {"video_token": "<video>"},
        {"image_seq_length": 4},
    ),
    "qwen2vl": Recipe(
        "Qwen2VLForConditionalGeneration Qwen2VLProcessor Qwen2VLImageProcessorPil",
        QWEN2_TEXT
        | QWEN_IDS
        | {"model_type": "qwen2_vl"}
        | {"vision_config": QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}},
        QWEN2_IMAGES,
        QWEN_MARKS,
        [[72, 96], [190, 101]],
        QWEN_IMAGE,
    ),
    "qwen25vl": Recipe(
        "Qwen2_5_VLForConditionalGeneration Qwen2_5_VLProcessor Qwen2VLImageProcessorPil",
        QWEN2_TEXT
        | QWEN_IDS
        | {"model_type": "qwen2_5_vl"}
        | {
            "vision_config": QWEN_TOWER
            | {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
            | {"fullatt_block_indexes": [1], "window_size": 112}
        },
        QWEN2_IMAGES,
        QWEN_MARKS,
        [[72, 96], [290, 171]],
        QWEN_IMAGE,
    ),
    "qwen3vl": Recipe(
        "Qwen3VLForConditionalGeneration Qwen3VLProcessor Qwen2VLImageProcessorPil",
        around(
            "qwen3_vl",
            TEXT
            | {"model_type": "qwen3_vl_text", "head_dim": 16, "num_hidden_layers": 3, "rope_parameters": QWEN3_ROPE},
            QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
            **QWEN_IDS,
        ),
        QWEN3_IMAGES,
        QWEN_MARKS,
        [[72, 96], [390, 201]],
        QWEN_IMAGE,
    ),
    "qwen35": Recipe(
        "Qwen3_5ForConditionalGeneration Qwen3VLProcessor Qwen2VLImageProcessorPil",
        around("qwen3_5", QWEN35_TEXT, QWEN3_TOWER | {"deepstack_visual_indexes": []}, **QWEN_IDS),
        QWEN3_IMAGES,
        QWEN_MARKS,
        [[72, 96], [150, 41]],
        QWEN_IMAGE,
    ),
    "pixtral": Recipe(
        "LlavaForConditionalGeneration PixtralProcessor PixtralImageProcessorPil",
        around("llava", MISTRAL, PIXTRAL, vision_feature_layer=-1, vision_feature_select_strategy="full"),
        PIXTRAL_IMAGES,
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        [[22, 37], [150, 41]],
        "[IMG]",
        options={"patch_size": 4},
    ),
    "mistral3": Recipe(
        "Mistral3ForConditionalGeneration PixtralProcessor PixtralImageProcessorPil",
        around("mistral3", MISTRAL, PIXTRAL, spatial_merge_size=2),
        PIXTRAL_IMAGES,
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        [[22, 37], [150, 41]],
        "[IMG]",
        options={"patch_size": 4, "spatial_merge_size": 2},
    ),
    "gemma4v": Recipe(
        "Gemma4ForConditionalGeneration Gemma4Processor Gemma4ImageProcessorPil",
        around(
            "gemma4",
            GEMMA4_TEXT
            | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 8}
            | {"vocab_size_per_layer_input": 320},
            TOWER
            | {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 840}
            | {"use_clipped_linears": True, "standardize": True},
            **GEMMA4_IDS,
        ),
        GEMMA4_IMAGES | {"patch_size": 2},
        [*GEMMA4_ROLES.values(), "<|video|>"],
        [[72, 96], [150, 41]],
        "<|image|>",
        GEMMA4_ROLES,
    ),
    "gemma4uv": Recipe(
        "Gemma4UnifiedForConditionalGeneration Gemma4UnifiedProcessor Gemma4UnifiedImageProcessor",
        around(
            "gemma4_unified",
            GEMMA4_TEXT | {"model_type": "gemma4_unified_text"},
            {
                "patch_size": 2,
                "pooling_kernel_size": 3,
                "mm_embed_dim": 64,
                "output_proj_dims": 64,
                "mm_posemb_size": 280,
            },
            audio_config={"audio_embed_dim": 32},
            **GEMMA4_IDS,
        ),
        GEMMA4_IMAGES | {"patch_size": 2},
        [*GEMMA4_ROLES.values(), "<|video|>"],
        [[72, 96], [150, 41]],
        "<|image|>",
        GEMMA4_ROLES,
    ),
    "mobilenetv5": Recipe(
        "Gemma3nForConditionalGeneration Gemma3nProcessor SiglipImageProcessorPil",
        around(
            "gemma3n",
            TEXT
            | {"model_type": "gemma3n_text", "head_dim": 16, "sliding_window": 100, "num_hidden_layers": 4}
            | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2, "laurel_rank": 8}
            | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 303, "altup_num_inputs": 4}
            | {"altup_active_idx": 0, "activation_sparsity_pattern": [0.8, 0.0, 0.6, 0.0], "rope_theta": 5000.0}
            | {"final_logit_softcapping": 30.0},
            {"hidden_size": 2048, "vocab_offset": 303, "vocab_size": 2, "model_args": {"stem_size": 8}},
            audio_config={"hidden_size": 16, "vocab_offset": 305, "vocab_size": 15, "input_feat_size": 16}
            | {"conf_num_hidden_layers": 1, "conf_num_attention_heads": 2, "sscp_conv_channel_size": [4, 4]},
            boi_token_id=301,
            eoi_token_id=303,
            image_token_id=304,
            audio_token_id=306,
        ),
        {"size": {"height": 512, "width": 512}, "resample": 2, "do_normalize": False},
        list(GEMMA3N_ROLES.values()),
        [[72, 96], [150, 41]],
        "<image_soft_token>",
        GEMMA3N_ROLES,
    ),
    "minicpmv4_6": Recipe(
        "MiniCPMV4_6ForConditionalGeneration MiniCPMV4_6Processor MiniCPMV4_6ImageProcessorPil",
        around(
            "minicpmv4_6",
            QWEN35_TEXT,
            TOWER | {"image_size": 40, "patch_size": 4, "layer_norm_eps": 1e-6},
            insert_layer_id=0,
            video_token_id=302,
        ),
        HALF | {"scale_resolution": 48, "patch_size": 4, "max_slice_nums": 9},
        list(MINICPM_ROLES.values()),
        [[22, 37], [150, 93]],
        "<|image_pad|>",
        MINICPM_ROLES,
    ),
    "granite4_vision": Recipe(
        "Granite4VisionForConditionalGeneration Granite4VisionProcessor LlavaNextImageProcessorPil",
        around(
            "granite4_vision",
            named(TEXT, "granite", "GraniteForCausalLM", num_hidden_layers=6, embedding_multiplier=3.0)
            | {"attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0},
            SIGLIP | {"image_size": 32, "patch_size": 4, "hidden_size": 128, "num_hidden_layers": 6},
            qformer_config={"model_type": "blip_2_qformer", "num_hidden_layers": 1, "intermediate_size": 32}
            | {"cross_attention_frequency": 1, "use_qformer_text_input": False},
            vision_feature_select_strategy="full",
            downsample_rate="2/4",
            deepstack_layer_map=[[-2, 1], [-1, 0]],
            spatial_target_layers=[2, 3, 4, 5],
            image_grid_pinpoints=PINPOINTS,
        ),
        HALF
        | {"size": {"height": 32, "width": 32}, "crop_size": {"height": 32, "width": 32}}
        | {"image_grid_pinpoints": PINPOINTS},
        ["<image>"],
        [[32, 96], [150, 81]],
        options={"patch_size": 4, "vision_feature_select_strategy": "full", "downsample_rate": "2/4"},
    ),
}
