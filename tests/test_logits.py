"""Logits against independent references, for every format, backend and option that changes how they are computed."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from support import llama
from support.gguf_model import read_weights, write_gguf
from support.llama import TINY, VARIANTS, WIDE, error, random_weights, some_tokens
from support.onnx_model import MICROSOFT, Style, onnxruntime_logits, write_onnx
from support.safetensors_model import write_safetensors

EXACT, WITH_F16 = 1e-4, 2e-2
F32_CACHE = ["--kv-cache", "f32"]
TARGETS = {"cpu": ["--backend", "cpu"], "gpu": [], "baseline": ["--baseline"]}

on_each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def measure(lanecast, model, config, weights, *options, prompt=21, count=6):
    tokens = some_tokens(prompt)
    generated, got = lanecast.logits(model, tokens, count, *options)
    return error(got, llama.logits(config, weights, tokens + generated)[prompt - 1 : -1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_equals_transformers(variant):
    config = VARIANTS[variant]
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


@on_each_target
@pytest.mark.parametrize("formats", ["F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "Q4_K,Q6_K,Q4_K,Q5_0"])
def test_gguf_weight_formats(lanecast, tmp_path, formats, target):
    weights = random_weights(WIDE)
    model = write_gguf(tmp_path / "model.gguf", WIDE, weights, formats)
    assert measure(lanecast, model, WIDE, read_weights(model, WIDE, list(weights)), *F32_CACHE, *target) < EXACT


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
def test_quantizing_while_loading_equals_the_gguf_quantizer(lanecast, tiny, name, target):
    kind = gguf.GGMLQuantizationType[name.upper()]
    weights = {
        key: gguf.dequantize(gguf.quantize(weight, kind), kind) if weight.ndim == 2 else weight
        for key, weight in random_weights(TINY).items()
    }
    assert measure(lanecast, tiny, TINY, weights, "--quantize", name, *F32_CACHE, *target) < EXACT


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
