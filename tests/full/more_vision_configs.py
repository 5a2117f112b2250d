"""As vision_configs.py, for the families that few pages use, and for the rarer settings of the others."""

from dataclasses import replace

from full.more_family_configs import LATENT
from full.vision_configs import (
    CLIP,
    HALF,
    LLAMA,
    PINPOINTS,
    PIXTRAL,
    PIXTRAL_IMAGES,
    QWEN2_IMAGES,
    QWEN3_ROPE,
    QWEN3_TOWER,
    QWEN_IDS,
    QWEN_TOWER,
    RECIPES,
    SIGLIP,
    TEXT,
    TOWER,
    Recipe,
    around,
    named,
)
from support.llama import Config

SAFETENSORS, GGUF = ("safetensors",), ("gguf",)
SIZES = [[72, 96], [150, 41]]
SLIDING, FULL = "sliding_attention", "full_attention"
QWEN3 = named(TEXT, "qwen3", "Qwen3ForCausalLM", head_dim=16)
EXPERTS: Config = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
# The converter takes a checkpoint with code of its own as it is.
OWN_CODE: Config = {"auto_map": {}}


def areas(least: int, most: int) -> Config:
    return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}


def mrope(sections: list[int], **more: object) -> Config:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections} | more}


HUNYUAN_ROLES = {"image_token": 102, "image_start_token": 100, "image_end_token": 101}
HUNYUAN_MARKS = {role: f"<｜hy_place▁holder▁no▁{number}｜>" for role, number in HUNYUAN_ROLES.items()}  # noqa: RUF001

GLM_MARKS = [
    "<|image|>",
    "<|begin_of_image|>",
    "<|end_of_image|>",
    "<|video|>",
    "<|begin_of_video|>",
    "<|end_of_video|>",
]
GLM_IDS = {"image_start_token_id": 302, "image_end_token_id": 303, "video_token_id": 304}
GLM_IDS |= {"video_start_token_id": 305, "video_end_token_id": 306}
GLM_TOWER = QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "image_size": 70}
GLM_TOWER |= {"hidden_act": "silu", "rms_norm_eps": 1e-5}
GLM_ROPE = mrope([2, 1, 1], partial_rotary_factor=0.5)
GLM4V = Recipe(
    "Glm4vForConditionalGeneration Glm4vProcessor Glm4vImageProcessorPil",
    around("glm4v", TEXT | {"model_type": "glm4v_text"} | GLM_ROPE, GLM_TOWER, **GLM_IDS),
    CLIP | {"size": {"shortest_edge": 12544, "longest_edge": 9633792}, "patch_size": 14, "merge_size": 2},
    GLM_MARKS,
    [[72, 96], [190, 101]],
    "<|begin_of_image|><|image|><|end_of_image|>",
)

SAM: Config = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "global_attn_indexes": [1]}
SAM |= {"output_channels": 8, "downsample_channels": [16, 32], "window_size": 6, "mlp_ratio": 2.0}
DEEPSEEK_TEXT = TEXT | EXPERTS | {"num_key_value_heads": 4, "mlp_layer_types": ["dense", "sparse"]}
# As DeepSeek publishes it.
DEEPSEEK_OWN = TEXT | EXPERTS | OWN_CODE | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "use_mla": False}
DEEPSEEK_OWN |= {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0, "topk_method": "greedy"}
DEEPSEEK_OWN |= {"model_type": "deepseek_vl_v2", "text_config": {"architectures": ["DeepseekV2ForCausalLM"]}}
SAM_OWN = {"sam_vit_b": {"width": 16, "heads": 2, "layers": 3}}

KIMI_TEXT = named(TEXT, "deepseek_v3", "DeepseekV3ForCausalLM", first_k_dense_replace=1, n_group=1, topk_group=1)
KIMI_TEXT |= EXPERTS | LATENT | {"scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.0}
KIMI_TOWER = TOWER | {"patch_size": 14, "pos_emb_height": 5, "pos_emb_width": 5, "init_pos_emb_height": 5}
KIMI = Recipe(
    "Kimi_K25ForConditionalGeneration Kimi_K25Processor Kimi_K25ImageProcessor",
    around("kimi_k25", KIMI_TEXT, KIMI_TOWER, projection_hidden_size=32, video_token_id=302, tie_word_embeddings=False),
    HALF | {"patch_size": 14, "merge_size": 2},
    ["<|media_pad|>", "<|kimi_k25_video_placeholder|>"],
    SIZES,
    "<|media_pad|>",
    converter={"architectures": ["KimiK25ForConditionalGeneration"]} | OWN_CODE,
)

LLAMA4_MARKS = ["<|patch|>", "<|image|>", "<|image_start|>", "<|image_end|>", "<|tile_x_separator|>"]
LLAMA4_TEXT = TEXT | {"model_type": "llama4_text", "head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 4}
LLAMA4_TEXT |= {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size": 32}
LLAMA4_TOWER = TOWER | {"image_size": 32, "patch_size": 4, "intermediate_size": 128, "vision_output_dim": 48}
LLAMA4_TOWER |= {"projector_input_dim": 48, "projector_output_dim": 48}

STEP_TEXT = TEXT | {"model_type": "step3p5", "head_dim": 16, "num_hidden_layers": 3, "num_attention_groups": 2}
STEP_TEXT |= {"layer_types": [FULL, SLIDING, SLIDING], "sliding_window": 40, "partial_rotary_factors": [0.5, 1.0, 1.0]}
STEP_TEXT |= {"rope_theta": [500.0, 100.0, 100.0], "moe_layers_enum": "1,2", "moe_num_experts": 6, "moe_top_k": 2}
STEP_TEXT |= {"moe_intermediate_size": 32, "share_expert_dim": 32, "moe_router_scaling_factor": 3.0}
STEP_TEXT |= {"swiglu_limits": [0.0, 0.0, 0.7], "swiglu_limits_shared": [0.0, 0.0, 1.0], "norm_expert_weight": True}
STEP_TEXT |= {"attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2}}
STEP_ROPE = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 32.0}
STEP_TEXT["rope_scaling"] = STEP_ROPE | {"original_max_position_embeddings": 512}
STEP_TOWER: Config = {"width": 32, "layers": 3, "heads": 2, "image_size": 728, "patch_size": 14, "mlp_ratio": 2.0}

MUSE_TEXT = TEXT | {"model_type": "muse_glimmer_text", "head_dim": 16, "num_hidden_layers": 4, "sliding_window": 30}
MUSE_TEXT |= {"output_multiplier": 0.8, "final_logit_softcapping": 3.0}
MUSE_TOWER = TOWER | {"num_hidden_layers": 5, "pos_emb_height": 4, "pos_emb_width": 4}

MINIMAX_MARKS = [f"]<]{name}[>[" for name in ["image", "video", "start of image", "end of image"]]
MINIMAX_SPARSE: Config = {
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 16,
    "sparse_block_size": 8,
    "sparse_topk_blocks": 3,
}
MINIMAX_SPARSE |= {"sparse_local_block": 1, "sparse_attention_freq": [0, 1]}
MINIMAX_TEXT = TEXT | {
    "model_type": "minimax_m3_vl_text",
    "head_dim": 16,
    "rotary_dim": 8,
    "partial_rotary_factor": 0.5,
}
MINIMAX_TEXT |= {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32, "n_shared_experts": 1}
MINIMAX_TEXT |= {"dense_intermediate_size": 96, "shared_intermediate_size": 32, "moe_layer_freq": [0, 1]}
MINIMAX_TEXT |= {"sparse_attention_config": MINIMAX_SPARSE, "routed_scaling_factor": 2.0, "rope_theta": 100.0}

NEMOTRON_TEXT = TEXT | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-",
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 3,
}
NEMOTRON_TEXT |= {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}

JANUS_ROLES = {"image_token": "<image_placeholder>", "boi_token": "<begin_of_image>", "eoi_token": "<end_of_image>"}
JANUS_VQ = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "latent_channels": 32}
JANUS_VQ |= {"num_embeddings": 4, "projection_dim": 64, "image_token_embed_dim": 64}

LLAVA_NEXT = Recipe(
    "LlavaNextForConditionalGeneration LlavaNextProcessor LlavaNextImageProcessorPil",
    around(
        "llava_next",
        LLAMA,
        TOWER | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
        image_grid_pinpoints=PINPOINTS,
    ),
    CLIP | {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}, "image_grid_pinpoints": PINPOINTS},
    ["<image>"],
    [[32, 96], [150, 81]],
    options={"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
)

MORE_RECIPES = {
    "llava_next": LLAVA_NEXT,
    # As Granite Vision 3 has it, with a tile that is no whole number of patches.
    "llava_layers": replace(
        LLAVA_NEXT,
        config=LLAVA_NEXT.config
        | {"vision_config": SIGLIP | {"image_size": 32, "patch_size": 7, "num_hidden_layers": 4}}
        | {"vision_feature_layer": [-4, -2, -1], "vision_feature_select_strategy": "full"},
        images=LLAVA_NEXT.images | HALF | {"size": {"height": 32, "width": 32}},
        options={"patch_size": 7, "vision_feature_select_strategy": "full"},
    ),
    "llava_padded": replace(
        RECIPES["llava"],
        classes="LlavaForConditionalGeneration LlavaProcessor LlavaImageProcessorPil",
        images=RECIPES["llava"].images | {"do_pad": True},
        forms=SAFETENSORS,
    ),
    "gemma3_crops": replace(
        RECIPES["gemma3"],
        images=RECIPES["gemma3"].images
        | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30, "pan_and_scan_max_num_crops": 4}
        | {"pan_and_scan_min_ratio_to_activate": 1.2},
        forms=SAFETENSORS,
    ),
    "gemma4uv_large": replace(
        RECIPES["gemma4uv"],
        config=RECIPES["gemma4uv"].config
        | {"vision_config": RECIPES["gemma4uv"].config["vision_config"] | {"mm_posemb_size": 1120}}
        # Past the window, transformers' forward pass and its generation disagree on what an image's token sees.
        | {"text_config": RECIPES["gemma4uv"].config["text_config"] | {"sliding_window": 1200}},
        images=RECIPES["gemma4uv"].images | {"max_soft_tokens": 1120},
        forms=SAFETENSORS,
    ),
    "qwen3vlmoe": replace(
        RECIPES["qwen3vl"],
        classes="Qwen3VLMoeForConditionalGeneration Qwen3VLProcessor Qwen2VLImageProcessorPil",
        config=around(
            "qwen3_vl_moe",
            TEXT
            | {"model_type": "qwen3_vl_moe_text", "head_dim": 16, "rope_parameters": QWEN3_ROPE}
            | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
            QWEN3_TOWER | {"deepstack_visual_indexes": [1]},
            **QWEN_IDS,
        ),
    ),
    "lightonocr": Recipe(
        "LightOnOcrForConditionalGeneration LightOnOcrProcessor PixtralImageProcessorPil",
        around("lighton_ocr", QWEN3, PIXTRAL, spatial_merge_size=2),
        # Pixtral's processor rounds up to whole blocks, and this one to the patches that its image processor has.
        PIXTRAL_IMAGES | {"patch_size": 8},
        ["<|image_pad|>", "<|vision_pad|>", "<|vision_end|>"],
        [[22, 37], [150, 41]],
        "<|image_pad|>",
        {"image_token": "<|image_pad|>", "image_break_token": "<|vision_pad|>", "image_end_token": "<|vision_end|>"},
        {"patch_size": 4, "spatial_merge_size": 2},
        converter={"architectures": ["LightOnOCRForConditionalGeneration"], "model_type": "mistral3"} | OWN_CODE,
    ),
    "exaone4_5": Recipe(
        "Exaone4_5_ForConditionalGeneration Exaone4_5_Processor Qwen2VLImageProcessorPil",
        around(
            "exaone4_5",
            TEXT | {"model_type": "exaone4", "sliding_window": 30, "layer_types": [SLIDING, FULL]},
            QWEN_TOWER
            | {"hidden_size": 64, "intermediate_size": 48, "out_hidden_size": 64, "num_heads": 4}
            | {"num_key_value_heads": 2, "fullatt_block_indexes": [1], "window_size": 112},
            video_token_id=304,
        ),
        QWEN2_IMAGES,
        ["<|image_pad|>", "<vision>", "</vision>", "<|video_pad|>"],
        [[72, 96], [290, 171]],
        "<vision><|image_pad|></vision>",
    ),
    "paddleocr": Recipe(
        "PaddleOCRVLForConditionalGeneration PaddleOCRVLProcessor PaddleOCRVLImageProcessorPil",
        TEXT
        | {"model_type": "paddleocr_vl", "head_dim": 16, "tie_word_embeddings": True, "rope_theta": 100.0}
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        | {"vision_config": TOWER | {"architectures": ["PaddleOCRVisionModel"], "image_size": 70, "patch_size": 14}}
        | {"vision_start_token_id": 302, "vision_end_token_id": 303, "video_token_id": 304}
        | OWN_CODE,
        HALF | areas(3136, 200_704) | {"patch_size": 14, "merge_size": 2},
        ["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>"],
        [[72, 96], [190, 101]],
        "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        {"image_token": "<|IMAGE_PLACEHOLDER|>"},
    ),
    "hunyuanvl": Recipe(
        "HunYuanVLForConditionalGeneration HunYuanVLProcessor HunYuanVLImageProcessorPil",
        TEXT
        | {"model_type": "hunyuan_vl", "head_dim": 16, "rope_theta": 10.0}
        | {"rope_scaling": {"type": "xdrope", "alpha": 4.0, "factor": 1.0, "xdrope_section": [2, 2, 2, 2]}}
        | {"vision_config": TOWER | {"patch_size": 16, "max_image_size": 80, "rms_norm_eps": 1e-5}}
        | OWN_CODE,
        CLIP | areas(4096, 262_144) | {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 1},
        list(HUNYUAN_MARKS.values()),
        [[72, 96], [190, 101]],
        "".join(HUNYUAN_MARKS[f"image{role}_token"] for role in ["_start", "", "_end"]),
        HUNYUAN_MARKS,
    ),
    "glm4v": GLM4V,
    "glm4v_moe": replace(
        GLM4V,
        classes="Glm4vMoeForConditionalGeneration Glm4vProcessor Glm4vImageProcessorPil",
        config=around("glm4v_moe", TEXT | {"model_type": "glm4v_moe_text"} | EXPERTS | GLM_ROPE, GLM_TOWER, **GLM_IDS),
    ),
    "glm_ocr": replace(
        GLM4V,
        classes="GlmOcrForConditionalGeneration Glm46VProcessor Glm46VImageProcessorPil",
        config=around(
            "glm_ocr",
            TEXT | {"model_type": "glm_ocr_text", "head_dim": 16} | mrope([2, 3, 3], partial_rotary_factor=1.0),
            GLM_TOWER,
            **GLM_IDS,
        ),
    ),
    "deepseekocr": Recipe(
        "UnlimitedOcrForConditionalGeneration UnlimitedOcrProcessor UnlimitedOcrImageProcessor",
        around(
            "unlimited_ocr",
            DEEPSEEK_TEXT | {"layer_types": [FULL, FULL]},
            {"sam_config": SAM | {"image_size": 64, "patch_size": 4}}
            | {"encoder_config": TOWER | {"image_size": 56, "patch_size": 14}},
        ),
        HALF | {"size": {"height": 64, "width": 64}, "tile_size": 40, "max_patches": 9},
        ["<image>"],
        [[22, 37], [150, 61]],
        options={"patch_size": 4},
        converter=DEEPSEEK_OWN
        | {"architectures": ["DeepseekOCRForCausalLM"]}
        | {
            "vision_config": {
                "width": SAM_OWN | {"clip-l-14-224": {"width": 32, "heads": 2, "layers": 4, "patch_size": 14}},
                "image_size": 64,
            }
        },
    ),
    "deepseekocr2": Recipe(
        "DeepseekOcr2ForConditionalGeneration DeepseekOcr2Processor DeepseekOcr2ImageProcessorPil",
        around(
            "deepseek_ocr2",
            DEEPSEEK_TEXT,
            {"sam_config": SAM | {"image_size": 128, "patch_size": 2, "window_size": 14}}
            | {"encoder_config": TOWER | {"num_key_value_heads": 1, "rope_theta": 1e6, "num_hidden_layers": 2}},
        ),
        HALF | {"size": {"height": 128, "width": 128}, "tile_size": 96},
        ["<image>"],
        [[22, 37], [150, 61]],
        options={"patch_size": 2},
        converter=DEEPSEEK_OWN
        | {"architectures": ["DeepseekOCR2ForCausalLM"]}
        | {
            "vision_config": {"width": SAM_OWN | {"qwen2-0-5b": {"dim": 32}}, "image_size": 128, "layers": 4}
            | {"num_attention_heads": 2, "patch_size": 2}
        },
    ),
    "kimik25": KIMI,
    # transformers has its tower as that of K2.5.
    "kimivl": replace(
        KIMI,
        images=KIMI.images | {"max_patches": 4096},
        forms=GGUF,
        converter={"architectures": ["KimiVLForConditionalGeneration"]} | OWN_CODE,
        renames={r"mm_projector.proj.0": "mm_projector.linear_1", r"mm_projector.proj.2": "mm_projector.linear_2"}
        | {"mm_projector": "multi_modal_projector"},
    ),
    "llama4": Recipe(
        "Llama4ForConditionalGeneration Llama4Processor Llama4ImageProcessor",
        around("llama4", LLAMA4_TEXT, LLAMA4_TOWER, image_token_index=301),
        HALF | {"size": {"height": 32, "width": 32}, "resample": 2},
        [*LLAMA4_MARKS, "<|tile_y_separator|>"],
        [[22, 27], [150, 41]],
        "<|image|>",
        options={"patch_size": 4},
    ),
    "step3vl": Recipe(
        "Step3p7ForConditionalGeneration Step3p7Processor Step3p7ImageProcessor",
        around("step3p7", STEP_TEXT, STEP_TOWER, **OWN_CODE),
        CLIP | {"resample": 2},
        ["<im_patch>", "<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"],
        [[20, 96], [100, 51]],
        "<im_patch>",
        # It insists on the published sizes, and writes them only where nothing reads them.
        converter={"understand_projector_stride": 2, "vision_config": STEP_TOWER | {"width": 1536, "layers": 47}},
    ),
    "muse_glimmer": Recipe(
        "MuseGlimmerForConditionalGeneration MuseGlimmerProcessor MuseGlimmerImageProcessor",
        around(
            "muse_glimmer", MUSE_TEXT, MUSE_TOWER, out_hidden_size=128, projector_hidden_size=48, video_token_id=304
        ),
        HALF | {"resample": 1},
        ["<|patch|>", "<|image_start|>", "<|image_end|>", "<|video|>"],
        [[72, 96], [190, 101]],
        "<|patch|>",
    ),
    "minimax_m3": Recipe(
        "MiniMaxM3SparseForConditionalGeneration MiniMaxM3VLProcessor MiniMaxM3VLImageProcessor",
        around(
            "minimax_m3_vl",
            MINIMAX_TEXT,
            TOWER | {"hidden_size": 160, "image_size": 56, "patch_size": 14},
            projector_hidden_size=48,
            image_token_index=301,
            video_token_index=302,
            **OWN_CODE,
        ),
        CLIP | {"patch_size": 14},
        MINIMAX_MARKS,
        [[72, 96], [190, 101]],
        MINIMAX_MARKS[0],
    ),
    "nemotron_omni": Recipe(
        "NemotronH_Omni_Reasoning_V3 NemotronH_Omni_Reasoning_V3Processor NemotronH_Omni_Reasoning_V3ImageProcessor",
        around(
            "nemotron_h_omni",
            NEMOTRON_TEXT,
            TOWER
            | {"model_type": "radio", "patch_size": 16, "max_image_size": 112, "mlp_ratio": 2.0}
            | {"video_temporal_patch_size": 2},
            vision_hidden_size=32,
            projector_hidden_size=48,
        ),
        CLIP | {"min_num_patches": 16, "max_num_patches": 300, "patch_size": 16},
        ["<image>", "<img>", "</img>"],
        SIZES,
        forms=SAFETENSORS,
    ),
    "janus_pro": Recipe(
        "JanusForConditionalGeneration JanusProcessor JanusImageProcessorPil",
        around(
            "janus",
            TEXT | {"model_type": "llama"},
            TOWER | {"image_size": 48, "patch_size": 8, "projection_dim": 64},
            vq_config=JANUS_VQ,
        ),
        HALF | {"size": {"height": 48, "width": 48}},
        list(JANUS_ROLES.values()),
        SIZES,
        "<image_placeholder>",
        JANUS_ROLES,
        {"num_image_tokens": 36},
    ),
}
