"""Times the CPU backend beside its peers, in Chromium and natively, and prints the table of docs/performance.md.

`scripts/bench cpu [OPTIONS]` installs and builds what it needs first. It downloads the real MiniLM, Silero VAD,
whisper-tiny and Kokoro. ResNet-50 and the 4-bit decoder, which has the shape of SmolLM2-135M, have random weights.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from bench import browser, machine, native, options, speech
from bench.models.builder import shards
from bench.models.graphs import write_graph
from bench.models.llama import SHAPES
from bench.models.llama_gguf import write_gguf
from bench.models.llama_onnx import write_onnx
from bench.results import Problem

Feeds = dict[str, NDArray[Any]]
# Milliseconds for the same work.
Measure = Callable[[], list[float]]

ORT_WEB = "onnxruntime-web/wasm"
TOKENS = 128
PROMPT, REPLY = 512, 128
# In a page the peers are too slow for more.
PAGE_REPLY = 32
# With native onnxruntime. Dynamic quantization turns a last bit into a whole step, so its own wasm is 0.15 from it.
AGREEMENT, INT8_AGREEMENT = 1e-3, 0.3


@dataclass
class Row:
    name: str
    target: float
    own: Measure
    # Of several, the fastest counts.
    peers: dict[str, Measure]


def minilm(file: str, _: Path) -> tuple[Path, Feeds]:
    ids = 1000 + 97 * np.arange(TOKENS)[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")), feeds


def resnet(folder: Path) -> tuple[Path, Feeds]:
    pixels = np.sin(np.arange(3 * 224 * 224, dtype=np.float32)).reshape(1, 3, 224, 224)
    return write_graph("resnet50", folder / "resnet50.onnx"), {"pixel_values": pixels}


def silero(folder: Path) -> tuple[Path, Feeds]:
    """One frame of 32 ms. Its makers ship it in their package."""
    subprocess.check_call([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "silero-vad==6.3"])
    with zipfile.ZipFile(next(folder.glob("silero*.whl"))) as wheel:
        path = Path(wheel.extract("silero_vad/data/silero_vad.onnx", folder))
    frame = np.sin(np.arange(576, dtype=np.float32) / 9)[None] / 4
    return path, {"input": frame, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


GRAPHS: dict[str, Callable[[Path], tuple[Path, Feeds]]] = {
    "minilm": partial(minilm, "model.onnx"),
    "minilm-int8": partial(minilm, "model_quantized.onnx"),
    "resnet50": resnet,
    "silero": silero,
}
MODELS = [*GRAPHS, *speech.MODELS, "decoder"]
PLACES = ["one", "all", "native"]


def with_float_matmuls(path: Path) -> Path:
    """The model as it is lets onnxruntime round activations to 8 bits, which need not be faster in wasm."""
    model = onnx.load(path, load_external_data=False)
    for node in (node for node in model.graph.node if node.op_type == "MatMulNBits"):
        next(it for it in node.attribute if it.name == "accuracy_level").i = 1
    (floats := path.with_stem("floats")).write_bytes(model.SerializeToString())
    return floats


@dataclass
class Bench:
    found: options.Options
    chromium: browser.Chromium
    folder: Path
    places: list[str]
    runs: int
    llama_bench: str
    threads: int = os.cpu_count() or 1

    def pages(self, model: str) -> Iterator[tuple[str, float, dict[str, Any]]]:
        """For one thread and for all: the row's name, its target, and what its jobs have in common."""
        for place, name, threads, target in [("one", "one thread", 1, 1.1), ("all", "all cores", self.threads, 1.0)]:
            if place in self.places:
                yield f"wasm, {name}: {model}", target, {"cpu": threads, "runs": self.runs, "shards": []}

    def in_page(self, job: dict[str, Any]) -> dict[str, Any]:
        return self.chromium.run(job | {"url": f"{self.chromium.origin}/models/{job['url']}"})

    def graph(self, name: str) -> Iterator[Row]:
        path, feeds = GRAPHS[name](self.folder)
        if path.parent != self.folder:
            (self.folder / f"{name}.onnx").symlink_to(path)
        tensors = {key: [str(it.dtype), it.ravel().tolist(), it.shape] for key, it in feeds.items()}
        (self.folder / f"{name}.json").write_text(json.dumps(tensors))
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.threads
        want = onnxruntime.InferenceSession(path, settings).run(None, feeds)[0].ravel()

        def check(got: NDArray[Any]) -> None:
            error = np.linalg.norm(got.ravel() - want) / np.linalg.norm(want)
            if not error <= (INT8_AGREEMENT if "int8" in name else AGREEMENT):
                raise Problem(f"its output is off by {error:.2g}")

        def in_page(job: dict[str, Any]) -> list[float]:
            outcome = self.in_page(job)
            check(np.array(outcome["output"]))
            return list(outcome["samples"]["inference"])

        def own() -> list[float]:
            command: list[object] = [self.found.lanecast, "run", path, "--backend", "cpu", "--output-dir", self.folder]
            for key, tensor in feeds.items():
                np.save(self.folder / f"{key}.npy", tensor)
                command += ["--input", f"{key}={self.folder / key}.npy"]
            done = native.execute([*command, "--runs", 10 * self.runs], self.found.timeout)
            check(np.load(self.folder / "0.npy"))
            return [float(it) for it in re.findall(r"^([\d.]+) ms$", done.stdout, re.MULTILINE)]

        def peer() -> list[float]:
            session = onnxruntime.InferenceSession(path, settings)
            times = []
            for _ in range(1 + 10 * self.runs):
                start = time.perf_counter()
                session.run(None, feeds)
                times.append(1000 * (time.perf_counter() - start))
            return times[1:]

        for row, target, usual in self.pages(name):
            job = usual | {"module": "graph", "task": "infer", "url": f"{name}.onnx", "feeds": f"{name}.json"}
            job["shards"] = [it.name for it in shards(self.folder)] if path.parent == self.folder else []
            measures = [partial(in_page, job | {"library": it}) for it in ["lanecast/onnx", ORT_WEB]]
            yield Row(row, target, measures[0], {"onnxruntime-web": measures[1]})
            if name == "minilm" and usual["cpu"] == 1:
                strict = partial(in_page, job | {"library": "lanecast/onnx", "isStrict": True})
                yield Row(f"{row}, without relaxed SIMD", 1.0, strict, {"onnxruntime-web": measures[1]})
        if "native" in self.places and name in ["minilm", "resnet50"]:
            yield Row(f"native: {name}", 0.8, own, {"onnxruntime": peer})

    def speech(self, name: str) -> Iterator[Row]:
        def measure(job: dict[str, Any]) -> list[float]:
            return list(self.in_page(job | {"module": "speech"})["times"])

        own, peer = speech.MODELS[name](self.folder, ORT_WEB).values()
        for row, target, usual in self.pages(name):
            yield Row(row, target, partial(measure, usual | own), {"onnxruntime-web": partial(measure, usual | peer)})

    def decoder(self, _: str) -> Iterator[Row]:
        gguf = write_gguf(SHAPES["135m"], self.folder / "decoder.gguf")
        graph = write_onnx(SHAPES["135m"], self.folder / "decoder.onnx", half=False)

        def in_page(job: dict[str, Any], module: str, model: Path) -> list[float]:
            rates = self.in_page(job | {"module": module, "url": model.name})["samples"]["decode"]
            return [1000 / it for it in rates]

        for row, _target, usual in self.pages("a 4-bit decode step"):
            job = usual | {"task": "generate", "prefill": 0, "decode": PAGE_REPLY, "depth": 0, "context": 512}
            job |= {"library": ORT_WEB, "shards": [it.name for it in shards(self.folder)]}
            peers = [("wllama", gguf), ("onnxruntime", graph), ("onnxruntime", with_float_matmuls(graph))]
            names = ["wllama", "onnxruntime-web", "onnxruntime-web, in floats"]
            measures = [partial(in_page, job, *peer) for peer in peers]
            yield Row(row, 1.0, partial(in_page, job, "lanecast", gguf), dict(zip(names, measures, strict=True)))

        def own(stage: str, sizes: list[object]) -> list[float]:
            command = [self.found.lanecast, "bench", gguf, "--backend", "cpu", "--runs", self.runs, "--json", *sizes]
            return [1000 / it for it in native.parse(native.execute(command, self.found.timeout))[f"{stage}_runs"]]

        def llama_cpp(sizes: list[object], flash: int) -> list[float]:
            command = [self.llama_bench, "-m", gguf, "-o", "json", "-r", self.runs, "-t", self.threads, "-fa", flash]
            [test] = native.parse(native.execute([*command, *sizes], self.found.timeout))
            return [1000 / it for it in test["samples_ts"]]

        stages: list[tuple[str, list[object], list[object]]] = [
            ("prefill", ["-p", PROMPT, "-n", 1], ["-p", PROMPT, "-n", 0]),
            ("decode", ["-p", 0, "-n", REPLY], ["-p", 0, "-n", REPLY]),
        ]
        for stage, sizes, theirs in stages if "native" in self.places else []:
            both: dict[str, Measure] = {"llama.cpp": partial(llama_cpp, theirs, 1)}
            both["llama.cpp, without flash attention"] = partial(llama_cpp, theirs, 0)
            yield Row(f"native: a Q4_0 {stage} token", 1.0, partial(own, stage, sizes), both)


def cell(times: list[float]) -> str:
    low, middle, high = (f"{it:,.0f}" if it >= 100 else f"{it:.3g}" for it in [min(times), median(times), max(times)])
    return f"{middle} ({low} to {high})"


def report(row: Row, rounds: int) -> tuple[str, bool]:
    """Its line, and whether lanecast ran. The engines take turns, so that a machine's slow spells touch them alike."""
    times: dict[str, list[float]] = {}
    problems = []
    measures = {"lanecast": row.own} | row.peers
    for _ in range(rounds):
        for name, measure in list(measures.items()):
            try:
                times[name] = times.get(name, []) + measure()
            except Problem as problem:
                problems.append(f"{name} {problem}")
                times.pop(name, None)
                del measures[name]
    own = times.pop("lanecast", None)
    if not own or not times:
        return f"| {row.name} | {'; '.join(problems)} | | | | {row.target} |", bool(own)
    peer = min(times, key=lambda name: median(times[name]))
    speed = median(times[peer]) / median(own)
    ratio = f"{speed:.2f}" if speed >= row.target else f"**{speed:.2f}**"
    return (
        f"| {row.name} | {cell(own)} | {'; '.join([peer, *problems])} | {cell(times[peer])} | {ratio} | {row.target} |",
        True,
    )


def main() -> int:
    parser = ArgumentParser("scripts/bench cpu", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--places", nargs="+", choices=PLACES, default=PLACES, help="one thread or all cores in a page, or natively")
    add("--runs", type=options.at_least(1), default=3, help="samples in each round")
    add("--rounds", type=options.at_least(1), default=3, help="how often each engine starts anew")
    add("--llama-bench", default=os.environ.get("LLAMA_BENCH_CPU", "llama-bench"), help="one built for this machine")
    own = parser.parse_args()
    found = options.parse([])
    versions = machine.versions(found) | {"onnxruntime": onnxruntime.__version__}
    print(f"{machine.hardware()}. {', '.join(f'{name} {version}' for name, version in versions.items())}.\n")
    print(
        "| Milliseconds | lanecast | Fastest peer | Its time | lanecast's speed | Target |\n|---|---|---|---|---|---|"
    )
    status = 0
    for model in own.models:
        with tempfile.TemporaryDirectory() as folder, browser.chromium(found, Path(folder)) as chromium:
            bench = Bench(found, chromium, Path(folder), own.places, own.runs, own.llama_bench)
            rows = bench.graph if model in GRAPHS else bench.speech if model in speech.MODELS else bench.decoder
            for line, has_run in (report(row, own.rounds) for row in rows(model)):
                print(line, flush=True)
                status |= not has_run
    return status


if __name__ == "__main__":
    sys.exit(main())
