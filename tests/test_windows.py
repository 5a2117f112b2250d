"""A layer with a sliding window keeps only that window, in a ring."""

import pytest

from support import llama
from support.families import family
from support.llama import WINDOWED, error, random_weights, some_tokens
from support.onnx_model import Style, write_onnx
from support.safetensors_model import write_safetensors

# The window's past, the longest step, and the slack.
RING = WINDOWED["sliding_window"] - 1 + 512 + 128
# Two layers of keys and values, in two heads of 16.
# The penalties count the ids of all tokens, whatever the window.
ID_BYTES = 4
TOKEN_BYTES = {"f32": 8 * 16 * 4, "f16": 8 * 16 * 2, "bf16": 8 * 16 * 2, "q8_0": 8 * 36, "q4_0": 8 * 20}


@pytest.fixture
def windowed(tmp_path):
    return write_safetensors(tmp_path / "model", WINDOWED, random_weights(WINDOWED))


@pytest.mark.parametrize("target", [[], ["--baseline"]], ids=["gpu", "baseline"])
def test_a_prompt_and_then_its_reply_wrap_around(lanecast, windowed, target):
    prompt = some_tokens(2 * RING - 4)
    generated, got = lanecast.logits(windowed, prompt, 16, "--kv-cache", "f32", *target)
    want = llama.logits(WINDOWED, random_weights(WINDOWED), prompt + generated)
    assert error(got, want[len(prompt) - 1 : -1]) < 1e-4


def test_the_cache_and_what_a_token_reads_stop_growing(lanecast, windowed):
    def bench(depth):
        result = lanecast.json("bench", windowed, "-p", 0, "-n", 1, "--depth", depth, "--profile")
        (attention,) = (kernel for kernel in result["profile"]["decode"] if "attention_vector" in kernel["kernel"])
        return (result["memory"]["cache_bytes"] - ID_BYTES * (depth + 1)) / TOKEN_BYTES["f16"], attention["bytes"]

    (short, read), long = bench(99), bench(1099)
    assert (short, long) == (100, (RING, read))


def needs(lanecast, window, *options):
    config = WINDOWED | {"sliding_window": window, "max_position_embeddings": 32_768}
    model = write_safetensors(lanecast.folder / "model", config, random_weights(config))
    return lanecast.json("inspect", model, *options)["needs"]


@pytest.mark.parametrize("cache", TOKEN_BYTES)
def test_the_memory_needed_follows_the_window_and_not_the_context(lanecast, cache):
    narrow, wide = (
        needs(lanecast, window, "--context", context, "--kv-cache", cache)["other_bytes"]
        for window, context in [(9, 32_768), (41, 1000)]
    )
    assert wide - narrow == 32 * TOKEN_BYTES[cache] - (32_768 - 1000) * ID_BYTES


def test_a_memory_limit_that_holds_the_ring_leaves_the_whole_context(lanecast):
    unlimited = needs(lanecast, 9)
    limit = ["--memory-limit", int(1.04 * (unlimited["weight_bytes"] + unlimited["other_bytes"])) + 500_000]
    assert needs(lanecast, 9, *limit)["context"] == 32_768
    assert needs(lanecast, 30_000, *limit)["context"] < 4096


@pytest.mark.parametrize("half", [False, True])
def test_an_onnx_decoder_has_rings_too(lanecast, tmp_path, half):
    # Past the threshold its position tables reach 1,024 tokens.
    style = Style(attention={"local_window_size": 9}, threshold=900, half=half)
    model = write_onnx(tmp_path / "model.onnx", style)
    memory = lanecast.json("bench", model, "-p", 0, "-n", 1, "--depth", 699)["memory"]
    assert memory["cache_bytes"] == RING * TOKEN_BYTES["f16"] + 700 * ID_BYTES


# Keys and values, times the layers that see all tokens and have a cache of their own, times their heads' width.
@pytest.mark.parametrize(("name", "floats"), [("gemma2", 2 * 1 * 64), ("gemma3", 2 * 1 * 32), ("gemma4", 2 * 2 * 64)])
def test_only_the_global_layers_of_a_gemma_grow(lanecast, tmp_path, name, floats):
    model = family(name).write(tmp_path / "model")
    short, long = (lanecast.json("inspect", model, "--context", size)["needs"]["other_bytes"] for size in (1000, 2000))
    assert long - short == 1000 * (floats * 2 + ID_BYTES)


def test_a_ring_that_layers_share_equals_the_interpreter_s_whole_cache(lanecast, tmp_path):
    model, options = family("gemma4").write(tmp_path / "model"), ["--kv-cache", "f32", "--temperature", 0]
    prompt = some_tokens(20 - 1 + 512 + 128 - 2)
    (_, got), (_, want) = (lanecast.logits(model, prompt, 6, *options, "--backend", it) for it in ("gpu", "cpu"))
    assert error(got, want) < 1e-4
