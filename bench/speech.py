"""Real-time factors of whisper-tiny and Kokoro on the GPU in Chromium, beside onnxruntime-web's.

After scripts/build, with espeak-ng and ffmpeg installed: python -m bench.speech [OPTIONS]
It downloads the real weights. onnxruntime-web is given Whisper's features; lanecast's time includes making them.
"""

import json
import subprocess
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from transformers import WhisperFeatureExtractor

from bench import browser, native, options
from bench.results import Problem

TEXT = """We are going to the park today. Please bring some water with you. My mother likes the garden a lot, and she
wrote a book about the river. Do you know where the market is? There is a story about the mountain in the winter. You
should not forget the letter. It is time to think of the morning."""
PHONEMES = "plˈiːz bɹˈɪŋ sˌʌm wˈɔːɾɚ wɪð juː."
WHISPER_FILES = ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
ONNX_FILES = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]

Jobs = dict[str, dict[str, Any]]


def kokoro(phonemes: str) -> tuple[Path, dict[str, NDArray[Any]]]:
    """The graph and its inputs. Most random styles make it far too loud; this seed's does not."""
    files = ["onnx/model.onnx", "tokenizer.json"]
    model, tokenizer = (Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", it)) for it in files)
    known = json.loads(tokenizer.read_text())["model"]["vocab"]
    style = np.random.RandomState(2).normal(0, 0.1, (1, 256))
    ids = np.array([[0, *(known[it] for it in phonemes), 0]])
    return model, {"input_ids": ids, "style": style.astype(np.float32), "speed": np.ones(1, np.float32)}


def kokoro_jobs(folder: Path, peer: str) -> Jobs:
    model, feeds = kokoro(PHONEMES)
    (folder / "kokoro.onnx").symlink_to(model)
    (folder / "feeds.json").write_text(json.dumps({name: it.ravel().tolist() for name, it in feeds.items()}))
    return {library: {"task": "speak", "url": "kokoro.onnx", "library": library} for library in ["lanecast/onnx", peer]}


def whisper_jobs(folder: Path, peer: str) -> Jobs:
    for repository, files in [("openai/whisper-tiny", WHISPER_FILES), ("Xenova/whisper-tiny", ONNX_FILES)]:
        for file in files:
            (folder / Path(file).name).symlink_to(hf_hub_download(repository, file))
    wav = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", " ".join(TEXT.split())])
    convert = ["ffmpeg", "-v", "error", "-i", "-", "-ar", "16000", "-f", "f32le", "-"]
    samples = np.frombuffer(subprocess.check_output(convert, input=wav), np.float32)
    samples.tofile(folder / "samples")
    WhisperFeatureExtractor()(samples, sampling_rate=16000).input_features[0].tofile(folder / "features")
    own = {"task": "transcribe", "url": "model.safetensors"}
    return {"lanecast": own, peer: {"task": "transcribeExport", "url": "encoder_model.onnx", "library": peer}}


MODELS = {"whisper": whisper_jobs, "kokoro": kokoro_jobs}


def main() -> None:
    parser = ArgumentParser("python -m bench.speech", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runs", type=options.at_least(1), default=3, help="samples for each figure")
    parser.add_argument("--timeout", type=options.at_least(1), default=600, help="seconds for one engine on one model")
    own = parser.parse_args()
    found = options.parse([])
    usual = {"module": "speech", "runs": own.runs, "shards": []}
    peer = "onnxruntime-web/webgpu"
    found.timeout = own.timeout
    has_gpu = native.has_gpu(found)
    with tempfile.TemporaryDirectory() as folder, browser.chromium(found, Path(folder), has_gpu) as chromium:
        for model in own.models:
            for engine, job in MODELS[model](Path(folder), peer).items():
                try:
                    outcome = chromium.run(usual | job | {"url": f"{chromium.origin}/models/{job['url']}"})
                    factors = [it / 1000 / outcome["seconds"] for it in outcome["times"]]
                    figure = f"{median(factors):.3f} ({min(factors):.3f} to {max(factors):.3f})"
                    print(f"{model}, {engine}: {figure}, for {outcome['seconds']:.2f} s of sound{outcome['more']}")
                except Problem as problem:
                    print(f"{model}, {engine}: {problem}")


if __name__ == "__main__":
    main()
