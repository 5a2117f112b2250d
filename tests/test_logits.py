"""Logits against independent references, for every format, backend and option that changes how they are computed."""

import os
import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from support import llama
from support.gguf_model import as_stored, read_weights, write_gguf
from support.llama import EXPERTS, TINY, VARIANTS, WIDE, WINDOWED, error, random_weights, some_tokens
from support.marks import only_full
from support.onnx_model import MICROSOFT, Style, onnxruntime_logits, write_onnx
from support.safetensors_model import write_safetensors

EXACT, WITH_F16 = 1e-4, 2e-2
F32_CACHE = ["--kv-cache", "f32"]
EMBEDDING = "model.embed_tokens.weight"
TARGETS = {"cpu": ["--backend", "cpu"], "gpu": [], "baseline": only_full(["--baseline"])}

on_each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def measure(lanecast, model, config, weights, *options, prompt=21, count=6):
    tokens = some_tokens(prompt)
    generated, got = lanecast.logits(model, tokens, count, *options)
    return error(got, llama.logits(config, weights, tokens + generated)[prompt - 1 : -1])


@pytest.mark.parametrize("variant", [*VARIANTS, "windowed"])
def test_the_reference_equals_transformers(variant):
    config = VARIANTS.get(variant, WINDOWED)
    want = np.load(Path(__file__).parent / "fixtures/transformers_logits.npz")[variant]
    assert error(llama.logits(config, random_weights(config), some_tokens(120))[:, :12], want) < 2e-5


@on_each_target
@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_f32_llama_over_many_positions(lanecast, tmp_path, variant, form, target):
    config = VARIANTS[variant]
    weights = random_weights(config)
    model = (write_gguf if form == "gguf" else write_safetensors)(tmp_path / "model", config, weights)
    assert measure(lanecast, model, config, weights, *F32_CACHE, *target, prompt=41, count=110) < EXACT


@on_each_target
def test_a_prompt_of_several_chunks_and_a_cache_that_grows_while_decoding(lanecast, tiny, target):
    assert measure(lanecast, tiny, TINY, random_weights(TINY), *F32_CACHE, *target, prompt=1020, count=12) < EXACT


@on_each_target
def test_the_default_cache_is_f16(lanecast, tiny, target):
    assert 1e-5 < measure(lanecast, tiny, TINY, random_weights(TINY), *target) < WITH_F16


def through(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    return lambda x: gguf.dequantize(gguf.quantize(x.astype(np.float32), kind), kind)


@on_each_target
@pytest.mark.parametrize("cache", ["bf16", "q8_0", "q4_0"])
def test_coarser_caches_round_as_gguf_does(lanecast, tmp_path, cache, target):
    weights, tokens = random_weights(WIDE), some_tokens(21)
    model = write_safetensors(tmp_path / "model", WIDE, weights)
    generated, got = lanecast.logits(model, tokens, 6, "--kv-cache", cache, *target)
    rounded, exact = (llama.logits(WIDE, weights, tokens + generated, it)[20:-1] for it in (through(cache), np.asarray))
    print(error(got, rounded), error(got, exact))
    assert error(got, rounded) < min(WITH_F16, error(got, exact) / 2)


@on_each_target
def test_a_mixtral_with_a_window(lanecast, tmp_path, target):
    model = write_safetensors(tmp_path / "model", WINDOWED, random_weights(WINDOWED))
    assert measure(lanecast, model, WINDOWED, random_weights(WINDOWED), *F32_CACHE, *target) < EXACT


@on_each_target
@pytest.mark.parametrize(("formats", "stacked"), [("Q4_K", True), ("IQ2_S", True), ("Q8_0", False)])
def test_quantized_experts_and_a_shared_one(lanecast, tmp_path, formats, stacked, target):
    config = WIDE | EXPERTS | {"intermediate_size": 256, "shared_expert": True}
    model = write_gguf(tmp_path / "model.gguf", config, random_weights(config), formats, stacked=stacked)
    weights = as_stored(config, random_weights(config), formats)
    assert measure(lanecast, model, config, weights, *F32_CACHE, *target) < EXACT


@pytest.fixture
def with_matrix_units(lanecast):
    if driver := os.environ.get("MATRIX_DRIVER"):
        lanecast.env["VK_ICD_FILENAMES"] = driver


@pytest.mark.usefixtures("with_matrix_units")
@pytest.mark.parametrize("config", [WIDE, WIDE | EXPERTS | {"num_experts_per_tok": 5}], ids=["dense", "experts"])
def test_prompts_on_matrix_units(lanecast, tmp_path, config):
    """All experts are chosen, since rounding could change a choice."""
    model = write_gguf(tmp_path / "model.gguf", config, random_weights(config), "Q4_0")
    assert measure(lanecast, model, config, as_stored(config, random_weights(config), "Q4_0"), prompt=70) < WITH_F16
    kernels = lanecast.json("bench", model, "-p", 70, "-n", 1, "--runs", 1)["prefill_kernels"]
    assert ("attention_matrix" in kernels, any("matmul_matrix" in name for name in kernels)) == (True, True)


@pytest.mark.usefixtures("with_matrix_units")
def test_short_prompts_and_exact_caches_keep_off_matrix_units(lanecast, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", WIDE, random_weights(WIDE), "Q4_0")
    for length, cache, wanted in [(32, "f16", True), (31, "f16", False), (32, "f32", False)]:
        kernels = lanecast.json("bench", model, "-p", length, "-n", 1, "--kv-cache", cache)["prefill_kernels"]
        assert ("attention_matrix" in kernels, any("matmul_matrix" in name for name in kernels)) == (wanted, wanted)


def test_an_embedding_larger_than_a_binding(lanecast, tmp_path):
    config = TINY | {"hidden_size": 896, "num_hidden_layers": 1}
    weights = random_weights(config)
    # A prime number of distinct rows, so that no two parts are alike.
    rows = np.arange(151_936) % 293
    model = write_gguf(tmp_path / "model.gguf", config, weights | {EMBEDDING: weights[EMBEDDING][rows]}, "Q8_0")
    prompt = [0, 75_000, 140_900, 141_100, 151_935]
    generated, got = lanecast.logits(model, prompt, 2, "--baseline", *F32_CACHE)
    want = llama.logits(config, as_stored(config, weights, "Q8_0"), rows[prompt + generated].tolist())
    assert error(got, want[4:-1, rows]) < EXACT
    assert lanecast.json("inspect", model, "--baseline")["needs"]["dispatches"].count("gather.q8_0") == 2


def test_only_the_caches_grow_with_the_context(lanecast, tmp_path):
    config = TINY | {"max_position_embeddings": 32_768}
    model = write_gguf(tmp_path / "model.gguf", config, random_weights(config))
    short, long = (lanecast.json("inspect", model, "--baseline", "--context", size)["needs"] for size in (4096, 32_768))
    # Two layers of keys and values, in two heads of 16 halves, and the token's id.
    assert long["other_bytes"] - short["other_bytes"] == (32_768 - 4096) * (2 * 2 * 2 * 16 * 2 + 4)


def test_gguf_version_2(lanecast, tiny_gguf):
    tiny_gguf.write_bytes(b"GGUF\2" + tiny_gguf.read_bytes()[5:])
    assert measure(lanecast, tiny_gguf, TINY, random_weights(TINY), *F32_CACHE) < EXACT


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("named", ["", "model.safetensors.index.json", "model-00002-of-00003.safetensors"])
def test_sharded_half_precision_safetensors(lanecast, tmp_path, dtype, named):
    stored = {name: weight.astype(dtype) for name, weight in random_weights(TINY).items()}
    model = write_safetensors(tmp_path / "model", TINY, stored, shards=3) / named
    weights = {name: weight.astype(np.float32) for name, weight in stored.items()}
    assert measure(lanecast, model, TINY, weights, *F32_CACHE) < EXACT


def test_rope_settings_as_transformers_5_writes_them(lanecast, tmp_path):
    config = VARIANTS["llama3"]
    newer = {key: value for key, value in config.items() if not key.startswith("rope")}
    newer["rope_parameters"] = config["rope_scaling"] | {"rope_theta": config["rope_theta"]}
    model = write_safetensors(tmp_path / "model", newer, random_weights(config))
    assert measure(lanecast, model, config, random_weights(config), *F32_CACHE) < EXACT


@on_each_target
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantizing_while_loading_equals_the_gguf_quantizer(lanecast, tmp_path, name, target):
    config, kept = TINY | EXPERTS if name == "q8_0" else TINY, re.compile("norm|moe.gate")
    model = write_safetensors(tmp_path / "model", config, random_weights(config))
    weights = {
        key: weight if kept.search(key) else through(name)(weight) for key, weight in random_weights(config).items()
    }
    assert measure(lanecast, model, config, weights, "--quantize", name, *F32_CACHE, *target) < EXACT


ONNX_STYLES = {
    "packed": Style(),
    "zero-points": Style(block=16, zero_points=True, packed_qkv=False, last_only=True, external=False),
    "interleaved": Style(block=64, interleaved=True, last_only=True),
    "int4-table": Style(table_type=TensorProto.INT4),
    "int4-zeros": Style(table_type=TensorProto.INT4, zero_points=True),
    "uint4-zeros": Style(table_type=TensorProto.UINT4, zero_points=True),
    "floats": Style(block=None, packed_qkv=False),
    "position-ids": Style(positions=True, packed_qkv=False),
    "window": Style(attention={"local_window_size": 8, "softcap": 2.0, "smooth_softmax": 1}),
    "hybrid": Style(hybrid=MICROSOFT),
    "hybrid-standard": Style(hybrid="", block=None),
    "f16": Style(half=True, packed_qkv=False),
}


def measure_onnx(lanecast, style, *options):
    model, prompt = write_onnx(lanecast.folder / "export/model.onnx", style), some_tokens(21)
    generated, got = lanecast.logits(model, prompt, 12, *F32_CACHE, *options)
    return error(got, onnxruntime_logits(model, prompt, generated, TINY["head_dim"]))


@on_each_target
@pytest.mark.parametrize("style", ONNX_STYLES.values(), ids=ONNX_STYLES)
def test_onnx_equals_onnxruntime(lanecast, style, target):
    assert measure_onnx(lanecast, style, *target) < (WITH_F16 if style.half else EXACT)


@on_each_target
@pytest.mark.parametrize("formats", ["F32", "Q4_0", "Q6_K,Q4_K,Q4_K,Q6_K,Q4_K,Q4_K,Q4_K,Q6_K,F32"])
def test_every_fusion_forced(lanecast, tmp_path, formats, target):
    weights = random_weights(WIDE)
    model = write_gguf(tmp_path / "model.gguf", WIDE, weights, formats)
    weights = read_weights(model, WIDE, list(weights))
    assert measure(lanecast, model, WIDE, weights, *F32_CACHE, "--force-pass", "all", *target) < EXACT
