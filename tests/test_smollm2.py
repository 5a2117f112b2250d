"""A real model, end to end. Its GGUF and ONNX forms take torch and llama.cpp to make, so they are marked `full`."""

import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from support import llama
from support.browser import WATCH, run
from support.gguf_model import read_weights
from support.marks import only_full
from support.onnx_model import onnxruntime_logits

QUESTION = "What is the capital of France?"
MADE = ["q4_0.gguf", "q4_k_m.gguf", "onnx-cpu/model.onnx", "onnx-webgpu/model.onnx"]
full = pytest.mark.full


@pytest.fixture(params=["safetensors", *map(only_full, MADE)])
def model(request):
    if request.param == "safetensors":
        return request.getfixturevalue("smollm2") / "model.safetensors"
    return request.getfixturevalue("forms") / request.param


@pytest.fixture
def prompt(smollm2):
    text = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids


def test_it_names_paris_from_the_hub(lanecast, pytestconfig):
    lanecast.env["LANECAST_CACHE"] = str(pytestconfig.cache.mkdir("weights"))
    reply = lanecast.output("chat", "HuggingFaceTB/SmolLM2-135M-Instruct", "--prompt", QUESTION, "--temperature", 0)
    assert "Paris" in reply


@full
@pytest.mark.parametrize("form", MADE)
def test_each_form_names_paris_in_few_dispatches(lanecast, forms, form):
    for options, per_layer in [([], 8), (["--force-pass", "all"], 6)]:
        assert "Paris" in lanecast.output("chat", forms / form, "--prompt", QUESTION, "--temperature", 0, *options)
        dispatches = lanecast.json("bench", forms / form, "-p", 1, "-n", 1, *options)["dispatches_per_token"]
        print("dispatches", dispatches)
        assert dispatches <= 30 * per_layer + 10


@full
def test_granite_names_paris_in_q4_0(lanecast, forms):
    assert "Paris" in lanecast.output("chat", forms / "granite-q4_0.gguf", "--prompt", QUESTION, "--temperature", 0)


@full
def test_rounding_costs_under_a_tenth_of_what_q4_0_does(lanecast, forms, prompt, smollm2, smollm2_config):
    """Of the last token of each of eight prompts, by the real kernels."""

    def divergence(want, got):
        both = np.array([want, got], np.float64)
        want, got = both - np.logaddexp.reduce(both, axis=-1, keepdims=True)
        return (np.exp(want) * (want - got)).sum(-1).mean()

    model = forms / "q4_0.gguf"
    weights = {name: weight.astype(np.float32) for name, weight in load_file(smollm2 / "model.safetensors").items()}
    original = llama.logits(smollm2_config, weights, prompt)[-8:]
    exact = llama.logits(smollm2_config, read_weights(model, smollm2_config, list(weights)), prompt)[-8:]
    got = np.concatenate([lanecast.logits(model, prompt[: len(prompt) - cut], 1)[1] for cut in range(7, -1, -1)])
    print("divergence", divergence(exact, got), "of", divergence(original, exact))
    assert divergence(exact, got) < 0.1 * divergence(original, exact)


def test_logits(lanecast, model, prompt, smollm2, smollm2_config):
    """Quantized weights would have their activations rounded too, which the test above bounds."""
    generated, got = lanecast.logits(model, prompt, 4, *["--kv-cache", "f32"] * (model.suffix != ".safetensors"))
    weights = {name: weight.astype(np.float32) for name, weight in load_file(smollm2 / "model.safetensors").items()}
    if model.suffix == ".gguf":
        weights = read_weights(model, smollm2_config, list(weights))
    if model.suffix == ".onnx":
        want = onnxruntime_logits(model, prompt, generated, 64)
    else:
        want = llama.logits(smollm2_config, weights, prompt + generated)[len(prompt) - 1 : -1]
    print("error", llama.error(got, want))
    has_f16 = model.suffix == ".safetensors" or model.parent.name == "onnx-webgpu"
    assert llama.error(got, want) < (2e-2 if has_f16 else 1e-4)


@full
def test_logits_against_transformers_itself(lanecast, smollm2, forms):
    reference = np.load(forms / "transformers.npz")
    generated, got = lanecast.logits(smollm2, reference["prompt"].tolist(), 6, "--temperature", 0)
    assert generated == reference["generated"].tolist()
    print("error", llama.error(got, reference["logits"]))
    assert llama.error(got, reference["logits"]) < 2e-2


def test_it_names_paris_in_chromium_within_128_mib(page, server, site, model):
    (site / "model").symlink_to(model.parent)
    page.evaluate(f"() => {{ {WATCH} }}")
    script = """
    const model = await loadOnGpu(url, { worker: false });
    const reply = await model.chat.completions.create(ask(question, { max_tokens: 8 }));
    return [reply.choices[0].message.content, model.device.backend, memories[0].buffer.byteLength];
    """
    text, backend, memory = run(page, script, url=f"/model/{model.name}", question=QUESTION)
    print("wasm MiB", memory / 2**20)
    assert ("Paris" in text, backend) == (True, "webgpu")
    assert memory < 128 << 20
    downloads = [seen for seen in server.downloads() if seen.path.startswith("/model/")]
    assert len(downloads) > 10
    assert all(seen.range for seen in downloads)

    server.seen.clear()
    run(page, "await (await loadOnGpu(url)).dispose()", url=f"/model/{model.name}")
    assert [seen for seen in server.downloads() if seen.path.startswith("/model/")] == []
