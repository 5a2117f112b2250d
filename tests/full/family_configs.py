"""A tiny config.json for each family, with the keys and the features of its published checkpoints."""

from support.llama import Config

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

SIZES: Config = {"vocab_size": 301, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
COMMON = SIZES | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 4e-3,
    "tie_word_embeddings": True,
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "use_cache": True,
    "torch_dtype": "float32",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SILU = COMMON | {"hidden_act": "silu", "rope_theta": 5000.0, "rope_scaling": None}
UNTIED = {"tie_word_embeddings": False}


def named(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def without(config: Config, *keys: str) -> Config:
    return {key: value for key, value in config.items() if key not in keys}


def multimodal(model_type: str, architecture: str, text: Config, vision: Config) -> Config:
    parts = {"text_config": without(text, "architectures"), "vision_config": vision}
    return named(model_type, architecture) | parts | {"eos_token_id": 2, "tie_word_embeddings": True}


# Qwen 2.5 names a window that it does not use.
QWEN2 = named("qwen2", "Qwen2ForCausalLM") | SILU
QWEN2 |= {"sliding_window": 20, "use_sliding_window": False, "max_window_layers": 1}
QWEN3 = QWEN2 | named("qwen3", "Qwen3ForCausalLM") | {"head_dim": 32, "attention_bias": False, "sliding_window": None}
QWEN3_YARN = QWEN3 | UNTIED | {"max_position_embeddings": 1024}
QWEN3_YARN |= {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
QWEN3_MOE = QWEN3 | named("qwen3_moe", "Qwen3MoeForCausalLM") | UNTIED
QWEN3_MOE |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
QWEN3_MOE |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "output_router_logits": False}

QWEN35 = named("qwen3_5_text", "Qwen3_5ForCausalLM") | COMMON
QWEN35 |= {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "full_attention_interval": 3,
    "head_dim": 32,
    "hidden_act": "silu",
    "attention_bias": False,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
# The smallest ones have as many value heads as key heads. All have a layer that predicts a further token.
QWEN35_SMALL = QWEN35 | {"layer_types": [LINEAR, LINEAR, LINEAR, FULL], "full_attention_interval": 4}
QWEN35_SMALL |= {"linear_num_value_heads": 2, "linear_value_head_dim": 16}
QWEN35_SMALL |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
QWEN35_VISION = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
QWEN35_VISION |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 4}

GEMMA = COMMON | {"head_dim": 32, "hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
GEMMA |= {"sliding_window": 20}
GEMMA2 = named("gemma2", "Gemma2ForCausalLM") | without(GEMMA, "tie_word_embeddings")
GEMMA2 |= {
    "num_hidden_layers": 3,
    "rope_theta": 10_000.0,
    "query_pre_attn_scalar": 32,
    "hidden_act": "gelu_pytorch_tanh",
}
GEMMA2 |= {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, "cache_implementation": "hybrid"}
GEMMA3 = without(GEMMA2, "hidden_act") | named("gemma3_text", "Gemma3ForCausalLM")
GEMMA3 |= {"num_hidden_layers": 6, "num_key_value_heads": 1, "sliding_window_pattern": 6}
GEMMA3 |= {"attn_logit_softcapping": None, "final_logit_softcapping": None}
GEMMA3 |= {"rope_theta": 5000.0, "rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA3_SCALED = GEMMA3 | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
# Gemma 3 4B leaves out whatever is a default: eight heads of 256, both bases, the pattern and the scale.
GEMMA3_DEFAULTS = SIZES | {
    key: GEMMA3[key] for key in ("model_type", "num_hidden_layers", "sliding_window", "rope_scaling")
}
GEMMA3_DEFAULTS |= {"hidden_size": 16, "intermediate_size": 32}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
SIGLIP = VISION | {"model_type": "siglip_vision_model", "image_size": 32, "vision_use_head": False}

GEMMA4 = named("gemma4_text", "Gemma4ForCausalLM") | GEMMA
GEMMA4 |= {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": None,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 301,
    "final_logit_softcapping": 4.0,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "use_bidirectional_attention": None,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
    },
}
GEMMA4_E4B = GEMMA4 | {"num_key_value_heads": 2, "use_double_wide_mlp": False}
GEMMA4_E4B |= {"layer_types": [SLIDING, SLIDING, FULL] * 2, "num_kv_shared_layers": 3}
GEMMA4_VISION = VISION | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 4}
GEMMA4_VISION |= {"position_embedding_size": 4}

LFM2 = named("lfm2", "Lfm2ForCausalLM") | without(COMMON, "rms_norm_eps", "intermediate_size", "tie_word_embeddings")
LFM2 |= {
    "num_hidden_layers": 4,
    "full_attn_idxs": [1],
    "num_heads": 4,
    "rope_theta": 5000.0,
    "norm_eps": 4e-3,
    "block_norm_eps": 4e-3,
    "block_dim": 64,
    "block_ff_dim": 130,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 32,
    "block_use_swiglu": True,
    "conv_L_cache": 3,
    "conv_bias": False,
    "conv_dim": 64,
    "use_pos_enc": True,
}
LFM2_LATER = without(LFM2, "full_attn_idxs") | {"layer_types": ["conv", FULL, "conv", FULL], "tie_embedding": True}
LFM2_LATER |= {"block_auto_adjust_ff_dim": False, "block_ff_dim": 80, "intermediate_size": 80}

PHI3 = named("phi3", "Phi3ForCausalLM") | SILU | {"attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
PHI3_WINDOW = PHI3 | UNTIED | {"num_key_value_heads": 4, "sliding_window": 20, "original_max_position_embeddings": 2048}
PHI4_MINI = PHI3 | {"partial_rotary_factor": 0.75, "sliding_window": 4096, "original_max_position_embeddings": 256}
PHI4_MINI |= {"mlp_bias": False, "lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1}
PHI4_MINI["rope_scaling"] = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.25, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 1.9, 3.5, 7.0, 14.0, 30.0],
}

MINISTRAL3 = named("ministral3", "Ministral3ForCausalLM") | COMMON
MINISTRAL3 |= {"head_dim": 32, "hidden_act": "silu", "sliding_window": None, "max_position_embeddings": 768}
MINISTRAL3["rope_parameters"] = {
    "type": "yarn",
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 48,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
PIXTRAL = VISION | {"model_type": "pixtral", "image_size": 32, "head_dim": 4}

SMOLLM3 = named("smollm3", "SmolLM3ForCausalLM") | without(SILU, "tie_word_embeddings")
SMOLLM3 |= {"num_hidden_layers": 5, "no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0, 1]}
SMOLLM3 |= {"layer_types": [FULL] * 5, "sliding_window": None, "use_sliding_window": False, "max_window_layers": 28}
SMOLLM3 |= {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 2}

GRANITE = named("granite", "GraniteForCausalLM") | SILU | {"attention_bias": False}
GRANITE |= {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 2.5,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE_HYBRID = GRANITE | named("granitemoehybrid", "GraniteMoeHybridForCausalLM")
GRANITE_HYBRID |= {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "normalization_function": "rmsnorm",
    "shared_intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_expand": 2,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 32,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
GRANITE_EXPERTS = GRANITE_HYBRID | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
# Granite 4.0 without the H has the hybrid's class and no Mamba layer.
GRANITE4 = GRANITE_HYBRID | {
    "num_hidden_layers": 2,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
}

GPT2 = named("gpt2", "GPT2LMHeadModel") | {"vocab_size": 301, "n_embd": 64, "n_head": 4, "n_layer": 2}
GPT2 |= {"n_ctx": 256, "n_positions": 256, "activation_function": "gelu_new", "layer_norm_epsilon": 4e-3}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
# Stanford's GPT-2 models scale each layer's scores down, and Cerebras-GPT has the exact GELU.
GPT2_SCALED = GPT2 | UNTIED | {"n_inner": 96, "activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}

GPT_OSS = named("gpt_oss", "GptOssForCausalLM") | SILU | UNTIED
GPT_OSS |= {"head_dim": 32, "attention_bias": True, "sliding_window": 20, "layer_types": [SLIDING, FULL]}
GPT_OSS |= {"num_local_experts": 6, "num_experts_per_tok": 2, "experts_per_token": 2, "swiglu_limit": 7.0}
GPT_OSS |= {"initial_context_length": 64, "output_router_logits": False, "router_aux_loss_coef": 0.9}
GPT_OSS["rope_scaling"] = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "truncate": False,
}
NOT_QUANTIZED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
GPT_OSS_MXFP4 = GPT_OSS | {"quantization_config": {"modules_to_not_convert": NOT_QUANTIZED, "quant_method": "mxfp4"}}
GPT_OSS_CHANGED = GPT_OSS | {"layer_types": [FULL, SLIDING], "swiglu_limit": 3.0, "swiglu_alpha": 1.2}

CONFIGS: dict[str, Config] = {
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3-yarn": QWEN3_YARN,
    "qwen3moe": QWEN3_MOE,
    "qwen35": QWEN35,
    "qwen35-multimodal": multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", QWEN35_SMALL, QWEN35_VISION),
    "gemma2": GEMMA2,
    "gemma2-scaled": GEMMA2 | {"query_pre_attn_scalar": 16},
    "gemma3": GEMMA3,
    "gemma3-scaled": GEMMA3_SCALED,
    "gemma3-multimodal": multimodal("gemma3", "Gemma3ForConditionalGeneration", GEMMA3_DEFAULTS, SIGLIP),
    "gemma4": GEMMA4,
    "gemma4-multimodal": multimodal("gemma4", "Gemma4ForConditionalGeneration", GEMMA4_E4B, GEMMA4_VISION),
    "lfm2": LFM2,
    "lfm2-layer-types": LFM2_LATER,
    "phi3": PHI4_MINI,
    "phi3-long": PHI4_MINI | {"original_max_position_embeddings": 64},
    "phi3-window": PHI3_WINDOW,
    "mistral3": MINISTRAL3 | UNTIED,
    "mistral3-multimodal": multimodal("mistral3", "Mistral3ForConditionalGeneration", MINISTRAL3, PIXTRAL),
    "smollm3": SMOLLM3,
    "granite": GRANITE | {"mlp_bias": False},
    "granite-4": GRANITE4,
    "granitehybrid": GRANITE_HYBRID,
    "granitehybrid-experts": GRANITE_EXPERTS,
    "gpt2": GPT2,
    "gpt2-scaled": GPT2_SCALED,
    "gptoss": GPT_OSS,
    "gptoss-mxfp4": GPT_OSS_MXFP4,
    "gptoss-changed": GPT_OSS_CHANGED,
}
# The converter does not write what sets these apart, such as Gemma's query_pre_attn_scalar or a pattern of windows.
NOT_IN_GGUF = ["gemma2-scaled", "gemma3-scaled", "gpt2-scaled", "gptoss-changed", "more-llama4"]
