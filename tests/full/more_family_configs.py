"""As family_configs.py, for the families that few pages use. Those of vision models are in vision_configs.py too."""

from full.family_configs import COMMON, FULL, GEMMA4, LINEAR, QWEN35, SILU, SLIDING, UNTIED, named, without
from support.llama import Config

GLM = SILU | UNTIED | {"head_dim": 16, "partial_rotary_factor": 0.5, "attention_bias": True}
ROUTED: Config = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 1}
ROUTED |= {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 1, "first_k_dense_replace": 1}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}

EXAONE4 = named("exaone4", "Exaone4ForCausalLM") | SILU | {"head_dim": 16, "num_hidden_layers": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}

MIMO2 = named("mimo_v2_flash", "MiMoV2FlashForCausalLM") | without(SILU, "rms_norm_eps", "rope_scaling", "rope_theta")
MIMO2 |= UNTIED | without(ROUTED, "n_shared_experts", "routed_scaling_factor", "first_k_dense_replace")
MIMO2 |= {"num_hidden_layers": 3, "hybrid_layer_pattern": [0, 1, 1], "layernorm_epsilon": 1e-5}
MIMO2 |= {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "partial_rotary_factor": 0.334}
MIMO2 |= {"swa_head_dim": 48, "swa_v_head_dim": 32, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
MIMO2 |= {"sliding_window": 20, "sliding_window_size": 20, "attention_value_scale": 0.707, "topk_method": "noaux_tc"}
MIMO2 |= {"scoring_func": "sigmoid", "rope_theta": 5e6, "swa_rope_theta": 1e4, "auto_map": {}}

NEMOTRON_H = named("nemotron_h", "NemotronHForCausalLM") | without(COMMON, "rms_norm_eps") | UNTIED
NEMOTRON_H |= {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*-", "head_dim": 16, "layer_norm_epsilon": 4e-3}
NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "conv_kernel": 4}
NEMOTRON_H |= {"chunk_size": 32, "mlp_hidden_act": "relu2", "auto_map": {}}
NEMOTRON_H_MOE = NEMOTRON_H | without(ROUTED, "first_k_dense_replace") | {"hybrid_override_pattern": "ME*E"}
NEMOTRON_H_MOE |= {"moe_shared_expert_intermediate_size": 48, "moe_latent_size": 32}

GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_EXPERTS |= {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}

QWEN35_MOE = without(QWEN35, "intermediate_size") | named("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
QWEN35_MOE |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35_MOE |= {"shared_expert_intermediate_size": 32, "linear_num_value_heads": 2}
QWEN35_MOE |= {"num_hidden_layers": 3, "layer_types": [LINEAR, LINEAR, FULL]}

LATENT: Config = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 48}
YARN = {"type": "yarn", "factor": 4.0, "mscale": 0.707, "mscale_all_dim": 0.707, "original_max_position_embeddings": 64}
DEEPSEEK_V2 = (
    named("deepseek_v2", "DeepseekV2ForCausalLM") | SILU | UNTIED | LATENT | ROUTED | {"norm_topk_prob": False}
)
DEEPSEEK_V3 = named("deepseek_v3", "DeepseekV3ForCausalLM") | SILU | UNTIED | LATENT | GROUPED

LLAMA4 = named("llama4_text", "Llama4ForCausalLM") | SILU | UNTIED | {"head_dim": 16, "num_hidden_layers": 4}
LLAMA4 |= {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 96}
LLAMA4 |= {"interleave_moe_layer_step": 2, "attention_chunk_size": 24, "floor_scale": 16, "num_experts_per_tok": 2}

# Groups of 4 overlap and have an indexer, which has many heads, so that no two scores are zero.
DEEPSEEK_V4 = named("deepseek_v4", "DeepseekV4ForCausalLM") | SILU | UNTIED | {"num_hidden_layers": 4}
DEEPSEEK_V4 |= {"num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2}
DEEPSEEK_V4 |= {"o_lora_rank": 32, "sliding_window": 20, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1}
DEEPSEEK_V4 |= {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 6, "compress_rope_theta": 900.0}
DEEPSEEK_V4 |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "swiglu_limit": 1.5, "norm_topk_prob": True}
DEEPSEEK_V4 |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 32}
DEEPSEEK_V4 |= {"routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus"}
DEEPSEEK_V4["rope_scaling"] = without(YARN, "mscale", "mscale_all_dim")

MORE_CONFIGS = {
    "more-deepseek4": without(DEEPSEEK_V4, "intermediate_size"),
    # As V2-Lite, with the published widths of the cache.
    "more-deepseek2": DEEPSEEK_V2
    | {"q_lora_rank": None, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_scaling": YARN, "topk_method": "greedy"},
    "more-deepseek2-groups": DEEPSEEK_V2 | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"},
    "more-deepseek2-v3": DEEPSEEK_V3 | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "more-deepseek2-youtu": named("youtu", "YoutuForCausalLM") | SILU | LATENT,
    "more-llama4": LLAMA4,
    "more-chatglm": named("glm", "GlmForCausalLM")
    | without(GLM, "rope_theta")
    | {"seq_length": 2048, "layernorm_epsilon": 4e-3},
    "more-glm4": named("glm4", "Glm4ForCausalLM") | GLM,
    "more-glm4moe": named("glm4_moe", "Glm4MoeForCausalLM") | GLM | GROUPED | {"use_qk_norm": True},
    "more-exaone4": EXAONE4
    | {"sliding_window": 20, "sliding_window_pattern": "LLLG", "layer_types": [SLIDING] * 3 + [FULL]},
    "more-exaone4-small": EXAONE4
    | {"sliding_window": None, "sliding_window_pattern": None, "layer_types": [FULL] * 4, "rope_scaling": LLAMA3},
    "more-mimo2": MIMO2,
    "more-nemotron_h": NEMOTRON_H,
    "more-nemotron_h_moe": NEMOTRON_H_MOE,
    "more-gemma4-experts": GEMMA4_EXPERTS,
    "more-qwen35moe": QWEN35_MOE,
}
