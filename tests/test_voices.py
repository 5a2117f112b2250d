"""The real Piper and Kokoro graphs against onnxruntime, natively and through `lanecast/onnx`."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from bench.speech import kokoro
from support.browser import run_session
from support.marks import only_full
from support.piper import real_voice
from support.recorded import whole_error
from support.sound import wav
from support.whisper import real_whisper, words_of


@pytest.fixture
def run_graph(request, lanecast, site):
    """Gives lanecast's sound and onnxruntime's."""

    def both(where, model, feeds):
        if where in ["cpu", "gpu"]:
            [got] = lanecast.graph(model, feeds, "--backend", where)
        else:
            (site / "voice.onnx").symlink_to(model)
            page = request.getfixturevalue("page")
            if where == "wasm":
                page.evaluate("delete Navigator.prototype.gpu")
            [[got]] = run_session(page, "/voice.onnx", [feeds], executionProviders=[where])
        [want] = onnxruntime.InferenceSession(model).run(None, feeds)
        assert got.shape == want.shape
        return got.ravel(), want.ravel()

    return both


@pytest.mark.parametrize("where", ["cpu", *map(only_full, ["gpu", "wasm", "webgpu"])])
def test_piper_matches_onnxruntime_and_whisper_understands_it(lanecast, run_graph, where):
    model = real_voice()
    known = json.loads(Path(f"{model}.json").read_text())["phoneme_id_map"]
    ids = [it for phoneme in "^ɡˈʊd mˈɔːɹnɪŋ tə juː." for it in known[phoneme] + known["_"]] + known["$"]
    feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
    got, want = run_graph(where, model, feeds)
    assert whole_error(got, want) < 2e-3
    (lanecast.folder / "said.wav").write_bytes(wav(got, 22050))
    heard = lanecast.output("transcribe", real_whisper(), "said.wav", "--backend", "cpu")
    assert words_of(heard) == ["good", "morning", "to", "you"]


def log_mel(samples):
    filters = mel_filter_bank(513, 80, 0, 12000, 24000, "slaney", "slaney")
    return spectrogram(samples, window_function(1024), 1024, 256, mel_filters=filters, mel_floor=1e-5, log_mel="log")


@pytest.mark.parametrize("where", ["cpu", *map(only_full, ["gpu", "wasm", "webgpu"])])
def test_kokoro_has_the_length_and_the_spectrogram_of_onnxruntime(run_graph, where):
    """Its phase is chaotic: onnxruntime's own waveform changes wholly with its optimizations."""
    got, want = run_graph(where, *kokoro("həlˈoʊ."))
    assert whole_error(log_mel(got), log_mel(want)) < 0.1
