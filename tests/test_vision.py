"""Each family of vision encoders, from safetensors and from GGUF, against what its reference made of a tiny one."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.marks import only_full
from support.recorded import TOKENS, digest, whole_error
from support.vision import CASES, SWEEP, case, checksum, images, picture

EVERY_FORM = [(name, form) for name in CASES for form in case(name).forms]
# Between them: every block, every kind of position, and every hook of the decoder.
VARIED = ["gemma3", "internvl", "qwen25vl", "qwen3vl", "minicpmv4_6", "granite4_vision", "mobilenetv5"]
VARIED += ["paddleocr", "minicpmv", "minimax_m3"]
RUNS = [(name, form, "cpu") for name, form in EVERY_FORM]
RUNS += [
    (name, form, "gpu") if name in VARIED else only_full(name, form, "gpu") for name, form in dict(EVERY_FORM).items()
]


def written(lanecast, tiny, form):
    return (
        tiny.write(lanecast.folder / "model") if form == "safetensors" else tiny.write_gguf(lanecast.folder / "model")
    )


@pytest.mark.parametrize(("name", "form", "backend"), RUNS)
def test_embeddings_and_the_logits_that_follow(lanecast, name, form, backend):
    tiny = case(name)
    model, want = written(lanecast, tiny, form), tiny.expected()
    # The converters keep a few tensors in f16, whatever they are asked for.
    has_halves = form == "gguf" and any(kind == "float16" for _, kind, *_ in tiny.files["mmproj"]["tensors"].values())
    # libmtmd rounds the inputs of its convolutions and of its GELU to f16.
    bound = 3e-3 if tiny.reference == "libmtmd" else 1e-3 if has_halves else 1e-4
    for index, size in enumerate(tiny.sizes):
        got = lanecast.encode(model, *images(lanecast.folder, [size]), "--backend", backend, "--kv-cache", "f32")
        assert whole_error(digest(got), want[str(index)]) < bound
    options = ["--temperature", 0, "--max-tokens", TOKENS, "--ignore-eos", "--kv-cache", "f32", "--backend", backend]
    options += ["--logits", "logits.npy", *images(lanecast.folder, tiny.sizes)]
    assert lanecast.json("complete", model, "--prompt", tiny.prompt, *options)["tokens"] == tiny.continuation
    assert whole_error(digest(np.load(lanecast.folder / "logits.npy")), want["logits"]) < bound


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for height, width in SWEEP:
        picture(1, 1).resize((width, height)).save(folder / f"{height}x{width}.png")
    return [folder / f"{height}x{width}.png" for height, width in SWEEP]


@pytest.mark.parametrize(("name", "form"), EVERY_FORM)
def test_prompt_tokens_over_a_sweep_of_sizes(lanecast, sweep, name, form):
    """An empty entry is a size that the processor refuses, and that must work all the same."""
    tiny = case(name)
    model, row = written(lanecast, tiny, form), tiny.config["image_token_id"]
    for file, want in list(zip(sweep, tiny.sweep, strict=True))[:: 1 if form == tiny.forms[0] else 4]:
        ids = lanecast.json("tokenize", model, "--text", tiny.image, "--image", file)
        assert checksum(ids) == want or (not want and row in ids), file.name


@pytest.mark.parametrize("name", ["idefics3", "qwen25vl", "gemma3"])
def test_a_quantized_mmproj(lanecast, name):
    tiny = case(name)
    tiny.write_gguf(lanecast.folder, quantized=True)
    got = lanecast.encode("mmproj.gguf", *images(lanecast.folder, tiny.sizes[:1]))
    assert 1e-3 < whole_error(digest(got), tiny.expected()["0"]) < 3e-2


def test_an_image_of_16384_patches_under_default_limits(lanecast):
    """Its feed-forward block is too wide for one binding. The expected rows are the CPU's, which the above holds."""
    tiny = case("qwen25vl")
    shapes = {
        name: [2304 if size == 64 and "visual.blocks" in name else size for size in shape]
        for name, shape in tiny.shapes.items()
        if not re.search(r"blocks\.[12]", name)
    }
    model, image = (
        replace(tiny, shapes=shapes).write(lanecast.folder / "model"),
        images(lanecast.folder, [[1792, 1792]]),
    )
    got = lanecast.encode(model, *image, "--baseline")
    assert got.shape == (4096, 64)
    assert whole_error(got, lanecast.encode(model, *image, "--backend", "cpu")) < 1e-4
    # Each window stands alone in the only layer, so a corner is also an image that is not computed in parts.
    picture(1792, 1792).crop((0, 0, 224, 224)).save(lanecast.folder / "corner.png")
    corner = lanecast.encode(model, "--image", "corner.png", "--backend", "cpu")
    assert whole_error(got.reshape(64, 64, -1)[:8, :8].reshape(64, -1), corner) < 1e-4


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"clip.vision.image_size": 0}, "INVALID_MODEL", "image_size"),
        ({"clip.vision.preproc_image_size": 2**31}, "INVALID_MODEL", "preproc_image_size"),
        ({"general.name": "Other"}, "UNSUPPORTED_ARCHITECTURE", "custom"),
    ],
    ids=str,
)
def test_a_visionpsy_that_cannot_be_right(lanecast, changes, code, cause):
    model = case("visionpsy_flash").write_gguf(lanecast.folder, **changes)
    lanecast.fails(code, cause, "chat", model, "--mmproj", "mmproj.gguf", "--prompt", "hi")


def test_a_visionpsy_whose_vocabulary_lacks_a_mark(lanecast):
    tiny = case("visionpsy")
    marks = ["<other>" if mark == "<row_2_col_1>" else mark for mark in tiny.marks]
    model = replace(tiny, marks=marks).write_gguf(lanecast.folder)
    lanecast.fails("TOKENIZER", "<row_2_col_1>", "chat", model, "--mmproj", "mmproj.gguf", "--prompt", "hi")


def test_an_option_makes_flash_of_a_visionpsy_that_does_not_say_so(lanecast, sweep):
    base, flash = case("visionpsy"), case("visionpsy_flash")
    model = base.write_gguf(lanecast.folder)
    assert base.sweep != flash.sweep
    for file, want in list(zip(sweep, flash.sweep, strict=True))[::3]:
        assert (
            checksum(
                lanecast.json("tokenize", model, "--text", base.image, "--image", file, "--image-upscale", "false")
            )
            == want
        )


def test_internlm2_is_llama_under_another_name(lanecast):
    tiny = case("llava")
    metadata = {key.replace("llama.", "internlm2."): it for key, it in tiny.files["model"]["metadata"].items()}
    decoder = tiny.files["model"] | {"metadata": metadata | {"general.architecture": ["STRING", "internlm2"]}}
    model = replace(tiny, files=tiny.files | {"model": decoder}).write_gguf(lanecast.folder)
    options = ["--temperature", 0, "--max-tokens", TOKENS, "--ignore-eos", "--kv-cache", "f32", "--backend", "cpu"]
    reply = lanecast.json("complete", model, "--prompt", tiny.prompt, *images(lanecast.folder, tiny.sizes), *options)
    assert reply["tokens"] == tiny.continuation


def test_deepseek_ocr_chats_though_it_has_no_template(lanecast):
    model, image = case("deepseekocr2").write(lanecast.folder / "model"), images(lanecast.folder, [[30, 40]])
    (model / "tokenizer_config.json").write_text("{}")
    options = [*image, "--temperature", 0, "--max-tokens", 3, "--backend", "cpu"]
    got = lanecast.json("chat", model, "--prompt", "what", *options)
    want = lanecast.json("complete", model, "--prompt", "<image>\nwhat", *options)
    assert (got["tokens"], got["usage"]) == (want["tokens"], want["usage"])


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_embeddings_that_are_not_finite(lanecast, backend):
    tiny = case("qwen2vl")
    model, weights = tiny.write(lanecast.folder / "model"), tiny.weights()
    weights[next(name for name in weights if name.endswith("merger.mlp.2.bias"))][5] = np.inf
    save_file(weights, model / "model.safetensors")
    options = ["--prompt", "what", *images(lanecast.folder, [[30, 40]]), "--backend", backend]
    lanecast.fails("NON_FINITE_LOGITS", "embeddings are not finite", "chat", model, *options)


def test_an_encoder_has_matrix_units_where_its_decoder_has(lanecast):
    tiny = case("qwen25vl")
    if driver := os.environ.get("MATRIX_DRIVER"):
        lanecast.env["VK_ICD_FILENAMES"] = driver
    tiny.write_gguf(lanecast.folder, quantized=True)
    image = images(lanecast.folder, tiny.sizes[1:])
    exact = lanecast.encode("mmproj.gguf", *image, "--backend", "cpu")
    assert whole_error(lanecast.encode("mmproj.gguf", *image, "--kv-cache", "f32"), exact) < 2e-5
    assert 5e-5 < whole_error(lanecast.encode("mmproj.gguf", *image), exact) < 5e-3


@pytest.mark.parametrize("name", [name for name in CASES if "gguf" in case(name).forms])
def test_each_family_chats(lanecast, name):
    """The template knows nothing of images, so each family's own marks must stand in."""
    tiny = case(name)
    model, image = tiny.write_gguf(lanecast.folder), images(lanecast.folder, tiny.sizes[:1])
    reply = lanecast.json("chat", model, "--prompt", "hi", *image, "--max-tokens", 1, "--backend", "cpu")
    assert reply["usage"]["prompt_tokens"] > len(tiny.expected()["0"])
