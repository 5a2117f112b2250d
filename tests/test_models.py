"""Pretrained ONNX models against onnxruntime, natively and in Chromium."""

import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support.browser import run_session
from support.graphs import assert_same, reference, reference_session, relative_error
from support.marks import only_full

BOUND = 2e-3

MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(params=["natively", "in Chromium"])
def runner(request, lanecast):
    """Runs a model on each of several feeds. In Chromium they share a session."""

    def in_chromium(path, runs):
        site, page = request.getfixturevalue("site"), request.getfixturevalue("page")
        (site / "models").symlink_to(path.parent)
        return run_session(page, f"/models/{path.name}", runs)

    return in_chromium if request.param == "in Chromium" else lambda path, runs: [lanecast.graph(path, x) for x in runs]


def padded_batch():
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(["A lane is one of the threads that a GPU runs in step.", "Cats sleep."])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}
    assert 0 < feeds["attention_mask"][1].mean() < 0.5
    return feeds


def test_minilm(runner):
    path, feeds = Path(hf_hub_download(MINILM, "onnx/model.onnx")), padded_batch()
    assert_same(runner(path, [feeds])[0], reference(path, feeds), BOUND)


@pytest.mark.parametrize("runner", ["natively", only_full("in Chromium")], indirect=True)
def test_minilm_quantized(runner):
    """It rounds its activations to 8 bits before each product, and now and then the last bit of a
    float decides such a rounding, which the later layers amplify. onnxruntime itself moves by up to
    0.12 when its optimizer is switched on. So some batch must have no such tie and agree tightly,
    and each must be closer to onnxruntime than the quantization is to the f32 model."""
    exact, path = (Path(hf_hub_download(MINILM, f"onnx/{name}.onnx")) for name in ("model", "model_quantized"))
    batch, errors = padded_batch(), []
    tokens = batch["attention_mask"] == 1
    runs = [batch | {"input_ids": batch["input_ids"] + tokens * shift} for shift in range(6)]
    for feeds, [got] in zip(runs, runner(path, runs), strict=True):
        [want], [truth] = reference(path, feeds), reference(exact, feeds)
        errors.append(relative_error(got[tokens], want[tokens]))
        assert errors[-1] < relative_error(want[tokens], truth[tokens])
    assert min(errors) < 1e-5, errors


def decoder_runs(path, more):
    """A prompt, then two tokens, each on the cache that onnxruntime made in the run before."""
    session, rng = reference_session(path), np.random.default_rng(0)
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    cache, runs = [np.zeros((1, port.shape[1], 0, 64), np.float32) for port in ports], []
    for new in [11, 1, 1]:
        past = cache[0].shape[2]
        feeds = {"input_ids": rng.integers(0, 30000, (1, new)), **more(past, new)}
        runs.append(feeds | {port.name: x for port, x in zip(ports, cache, strict=True)})
        cache = session.run(None, runs[-1])[1:]
    return runs


def floats(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def gpt2_inputs(past, new):
    return {"attention_mask": np.ones((1, past + new), np.int64), "position_ids": np.arange(past, past + new)[None]}


RUNS = {
    "resnet": lambda _: [{"pixels": floats(2, 3, 224, 224)}],
    "vit": lambda _: [{"pixels": floats(1, 3, 224, 224)}],
    "gpt2": lambda path: decoder_runs(path, gpt2_inputs),
    "t5_encoder": lambda _: [{name: x for name, x in padded_batch().items() if name != "token_type_ids"}],
    "t5_decoder": lambda path: decoder_runs(path, lambda *_: {"encoded": floats(1, 17, 512) / 5}),
    "whisper_encoder": lambda _: [{"features": floats(1, 80, 3000) / 2}],
    "whisper_decoder": lambda path: decoder_runs(path, lambda *_: {"encoded": floats(1, 1500, 384)}),
}


@pytest.mark.full
@pytest.mark.parametrize("exporter", ["traced", "dynamo"])
@pytest.mark.parametrize("name", RUNS)
def test_torch_exports(runner, name, exporter):
    path = Path(os.environ["TORCH_EXPORTS"], exporter, f"{name}.onnx")
    runs, session = RUNS[name](path), reference_session(path)
    for feeds, outputs in zip(runs, runner(path, runs), strict=True):
        expected = session.run(None, feeds)
        print(f"off by {max(map(relative_error, outputs, expected))}")
        assert_same(outputs, expected, BOUND)
