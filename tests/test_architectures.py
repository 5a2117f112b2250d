"""Each family of text models against transformers, from safetensors and from GGUF."""

import re
from dataclasses import replace
from itertools import cycle

import pytest

from support.families import CASES, COLUMNS, FAMILIES, VARIED, family
from support.families_gguf import architecture, gguf_tensors, write_family_gguf
from support.llama import error
from support.marks import only_full

EXACT = 1e-4
CPU = ["--backend", "cpu"]
RUN = ["--tokens", "5,6", "--max-tokens", 1, *CPU]
EVERY_FORM = [(case, "safetensors") for case in CASES] + [
    (case, "gguf") for case in CASES if family(case).gguf_metadata
]


def write(lanecast, model, form):
    path = lanecast.folder / "model"
    return write_family_gguf(path.with_suffix(".gguf"), model) if form == "gguf" else model.write(path)


def assert_equals_transformers(lanecast, model, form, count, *options):
    greedy = ["--temperature", 0, "--kv-cache", "f32", *options]
    generated, rows = lanecast.logits(write(lanecast, model, form), model.prompt, count, *greedy)
    got, want = rows[:, COLUMNS], model.logits()[:count]
    assert error(got[:1], want[:1]) < EXACT, "after the prompt"
    assert error(got, want) < EXACT
    assert generated == model.continuation[:count]


def test_latent_attention_in_a_gguf_from_before_its_matrix_was_split(lanecast):
    model = family("more-deepseek2-v3")
    origins = {name: it for name, it in model.gguf_origins.items() if not name.endswith(("k_b.weight", "v_b.weight"))}
    for name in [name for name in model.shapes if "kv_b_proj" in name]:
        origins[f"blk.{name.split('.')[2]}.attn_kv_b.weight"] = [model.shapes[name], "float32", name, "same"]
    new = [key for key in model.gguf_metadata if key.endswith("_mla")]
    metadata = {key: it for key, it in model.gguf_metadata.items() if key not in new}
    metadata |= {key.removesuffix("_mla"): model.gguf_metadata[key] for key in new}
    assert_equals_transformers(lanecast, replace(model, gguf_origins=origins, gguf_metadata=metadata), "gguf", 8, *CPU)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize("case", ["more-deepseek2", "more-deepseek4"])
def test_deepseeks_attention_on_narrow_caches(lanecast, case, cache):
    """Against the CPU with the same cache, since its rounding may change which keys and experts are chosen."""
    model = family(case)
    path, options = write(lanecast, model, "gguf"), [model.prompt, 1, "--kv-cache", cache]
    (_, got), (_, want) = (lanecast.logits(path, *options, *backend) for backend in [[], CPU])
    assert error(got, want) < 1e-2


def test_a_gguf_that_names_a_further_layer_and_has_none_keeps_its_last(lanecast):
    """As DeepSeek V4 was published."""
    model = family("more-deepseek4")
    metadata = model.gguf_metadata | {"deepseek4.nextn_predict_layers": ["UINT32", 1]}
    assert_equals_transformers(lanecast, replace(model, gguf_metadata=metadata), "gguf", 2, *CPU)


def test_every_family_has_a_fixture_of_over_100_steps_in_both_forms():
    names = "gemma2 gemma3 gemma4 gpt2 gptoss granite granitehybrid lfm2 mistral3 phi3 qwen2 qwen3 qwen35 qwen3moe"
    assert [*names.split(), "smollm3"] == FAMILIES
    for model in map(family, FAMILIES):
        assert architecture(model).replace("-", "") == model.name
        assert len(model.logits()) == len(model.continuation) > 100


@pytest.mark.parametrize(("case", "form"), EVERY_FORM)
def test_on_the_interpreter(lanecast, case, form):
    """A family's further cases stop sooner, just past position 100."""
    model = family(case)
    assert_equals_transformers(lanecast, model, form, len(model.continuation) if case in FAMILIES else 32, *CPU)


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (case, form) if case in VARIED else only_full(case, form)
        for case, form in zip([*FAMILIES, "phi3-long", "granitehybrid-experts"], cycle(["gguf", "safetensors"]))
    ]
    + [("more-deepseek2", "gguf"), ("more-deepseek4", "gguf")]
    + [only_full(case, "safetensors") for case in CASES if case.startswith("more-")]
    + [only_full(case, "safetensors") for case in ["gptoss", "gptoss-mxfp4"]]
    + [only_full(case, "gguf") for case in ["gpt2", "gptoss-mxfp4"]],
)
def test_on_the_gpu(lanecast, case, form):
    model = family(case)
    assert_equals_transformers(lanecast, model, form, len(model.continuation))


@pytest.mark.parametrize("case", CASES)
def test_a_config_as_transformers_5_writes_it(lanecast, case):
    model = family(case)
    assert_equals_transformers(lanecast, replace(model, config=model.resaved_config), "safetensors", 1, *CPU)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("case", [*FAMILIES, "granitehybrid-experts"])
def test_a_step_is_fused(lanecast, case, form):
    def tensors(pattern):
        return sum(bool(re.search(pattern, name)) for name in gguf_tensors(model) if not name.endswith(".bias"))

    def dispatches(pattern):
        return sum(bool(re.match(pattern, name)) for name in kernels)

    model = family(case)
    kernels = lanecast.json("inspect", write(lanecast, model, form), "--baseline")["needs"]["dispatches"]
    assert dispatches("attention_vector") == tensors("attn_output"), kernels
    assert dispatches("linear_recurrent") == tensors("ssm_out"), kernels
    # Gemma 4's last layers have no keys of their own, and so nothing to append.
    appending = tensors("attn_output") - model.config.get("num_kv_shared_layers", 0)
    assert dispatches(r"rope_append|matvec.*\.rotated") >= appending, kernels
    # GPT-2 has no gate, and gpt-oss's is a dispatch of its own.
    kernel = {"gpt2": r"matvec.*\.then", "gptoss": "map"}.get(case, r"matvec\.(gelu_)?gated")
    assert dispatches(kernel) >= tensors("ffn_down"), kernels
    assert dispatches("softmax|batch_matmul|append|attention_tile|matmul") == 0, kernels


def changed(case, change):
    model = family(case)
    nested = {"text_config": model.text_config | change} if "text_config" in model.config else change
    return replace(model, config=model.config | nested)


UNKNOWN_ROPE = {"rope_type": "spiral", "rope_theta": 100.0, "factor": 2.0}


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("qwen3", {"model_type": "qwen9"}, "qwen9"),
        ("mistral3-multimodal", {"model_type": "mistral4"}, "mistral4"),
        ("qwen2", {"hidden_act": "xielu"}, "xielu"),
        ("gemma2", {"hidden_activation": "xielu"}, "xielu"),
        ("gemma3-multimodal", {"hidden_activation": "xielu"}, "xielu"),
        ("granitehybrid", {"hidden_act": "xielu"}, "xielu"),
        ("gpt2", {"activation_function": "xielu"}, "xielu"),
        ("qwen3", {"rope_scaling": UNKNOWN_ROPE}, "spiral"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("mistral3", {"rope_parameters": UNKNOWN_ROPE}, "spiral"),
        ("gemma4", {"rope_parameters": dict.fromkeys(["sliding_attention", "full_attention"], UNKNOWN_ROPE)}, "spiral"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"use_bidirectional_attention": True}, "makes embeddings"),  # That is EmbeddingGemma.
        ("gemma4-multimodal", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("qwen3", {"is_causal": False}, "(is_causal|bidirectional)"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen35", {"layer_types": ["linear_attention", "hyena", "full_attention", "linear_attention"]}, "hyena"),
        ("granitehybrid", {"layer_types": ["mamba", "attention", "hyena"]}, "hyena"),
    ],
    ids=str,
)
def test_a_config_that_asks_for_what_is_not_there(lanecast, case, change, cause):
    model = write(lanecast, changed(case, change), "safetensors")
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", cause, "complete", model, *RUN)


@pytest.mark.parametrize(
    ("case", "key", "value", "cause"),
    [
        ("qwen3", "general.architecture", ["STRING", "qwen3next"], "qwen3next"),
        ("mistral3", "mistral3.rope.scaling.type", ["STRING", "spiral"], "spiral"),
        ("gemma3", "gemma3.attention.causal", ["BOOL", False], "(causal|bidirectional)"),
    ],
    ids=str,
)
def test_gguf_metadata_that_asks_for_what_is_not_there(lanecast, tmp_path, case, key, value, cause):
    model = family(case)
    changed = replace(model, gguf_metadata=model.gguf_metadata | {key: value})
    path = write_family_gguf(tmp_path / "model.gguf", changed, gguf_tensors(model))
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", cause, "complete", path, *RUN)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("lfm2-layer-types", {"layer_types": ["conv", "full_attention"]}, "layer"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "layer"),
        ("gemma4", {"num_kv_shared_layers": 6}, "shar"),
        ("gemma4", {"num_kv_shared_layers": 7}, "shar"),
        ("gemma3", {"sliding_window_pattern": 0}, "pattern"),
        ("qwen35", {"linear_num_key_heads": 0}, "head"),
        ("granitehybrid", {"mamba_n_groups": 0}, "share 0"),
        ("qwen3moe", {"num_experts_per_tok": 7}, "expert"),
        ("gptoss", {"num_local_experts": 0}, "num_local_experts"),
        ("gpt2", {"n_head": 5}, "5 heads"),
        ("gpt2", {"n_positions": 512}, "wpe"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}}, "factor"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_right(lanecast, case, change, cause):
    lanecast.fails("INVALID_MODEL", cause, "complete", write(lanecast, changed(case, change), "safetensors"), *RUN)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("case", "name", "gguf_name"),
    [
        ("qwen3", "layers.1.self_attn.k_norm.weight", "blk.1.attn_k_norm.weight"),
        ("qwen3moe", "layers.1.mlp.experts.5.up_proj.weight", "blk.1.ffn_up_exps.weight"),
        ("qwen35", "layers.0.linear_attn.A_log", "blk.0.ssm_a"),
        ("gemma2", "layers.2.post_feedforward_layernorm.weight", "blk.2.post_ffw_norm.weight"),
        ("gemma3-multimodal", "layers.0.self_attn.q_norm.weight", "blk.0.attn_q_norm.weight"),
        ("gemma4", "embed_tokens_per_layer.weight", "per_layer_token_embd.weight"),
        ("lfm2", "layers.0.conv.conv.weight", "blk.0.shortconv.conv.weight"),
        ("phi3", "layers.1.mlp.gate_up_proj.weight", "blk.1.ffn_up.weight"),
        ("granitehybrid", "layers.2.mamba.D", "blk.2.ssm_d"),
        ("gpt2", "h.1.attn.c_attn.weight", "blk.1.attn_qkv.weight"),
        ("gptoss", "layers.1.self_attn.sinks", "blk.1.attn_sinks"),
    ],
)
def test_a_missing_tensor_is_named(lanecast, tmp_path, case, name, gguf_name, form):
    def without(tensors, name):
        return {key: value for key, value in tensors.items() if not key.endswith((name, f"{name}.weight"))}

    model = family(case)
    if form == "gguf":
        name = gguf_name
        path = write_family_gguf(tmp_path / "model.gguf", model, without(gguf_tensors(model), name))
    else:
        path = replace(model, shapes=without(model.shapes, name)).write(tmp_path / "model")
    lanecast.fails("INVALID_MODEL", f"{name}.*missing", "complete", path, *RUN)
