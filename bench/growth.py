"""Shows how the time and the memory of loops, recurrences, transforms and pools grow with ten times the size.

`scripts/bench growth [OPTIONS]` builds what it needs first. The weights are random.
"""

import re
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from bench import machine, native, options
from bench.results import LANECAST

Feeds = dict[str, NDArray[Any]]
# The nodes of a graph that gives `y`, and its inputs.
Job = tuple[str, Feeds]

TARGET = 13
# A child's peak memory starts from its parent's, so a small process starts it.
PEAK = (
    "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, 'peak')"
)
rng = np.random.default_rng(0)


def floats(*shape: int) -> NDArray[np.float32]:
    return rng.normal(0, 1 / 8, shape).astype(np.float32)


def recurrence(op: str, gates: int, attributes: str = "") -> Callable[[int], Job]:
    weights = {"w": floats(1, gates * 64, 64), "r": floats(1, gates * 64, 64)}
    return lambda steps: (f"y = {op} <hidden_size = 64 {attributes}> (x, w, r)", {"x": floats(steps, 1, 64), **weights})


def loop(most: str, condition: str, more: str = "") -> Callable[[int], Job]:
    body = f"u = Add (v, one)  z = Tanh (u)  peak = ReduceMax <keepdims = 0> (u)  again = {condition}  {more}"
    ports = "(int64 i, bool on, float[64] v) => (bool again, float[64] u, float[64] z)"
    nodes = f'one = Constant <value_float = 1.0> ()  last, y = Loop ({most}, "", x) <body = b {ports} {{ {body} }}>'
    return lambda trips: (nodes, {"x": floats(64), "n": np.array(trips), "bound": np.array(trips, np.float32)})


def stft(window: int) -> Job:
    return "y = STFT (x, hop, w)", {"x": floats(1, 16 * window, 1), "hop": np.array(window // 4), "w": floats(window)}


def pool(taps: int) -> Job:
    attributes = f"kernel_shape = {[taps] * 2}, pads = {[taps // 2] * 4}"
    return f"y = AveragePool <{attributes}> (x)", {"x": floats(1, 256, 7, 7)}


# With the smaller size.
CASES: dict[str, tuple[Callable[[int], Job], int]] = {
    "LSTM, steps": (recurrence("LSTM", 4), 2000),
    "GRU, steps": (recurrence("GRU", 3, ", linear_before_reset = 1"), 2000),
    "RNN, steps": (recurrence("RNN", 1), 2000),
    "Loop with a scan output, trips": (loop("n", "Identity (on)"), 2000),
    "Loop with a condition, trips": (loop('""', "Less (peak, bound)"), 2000),
    "Loop with a shape that depends on data, trips": (loop("n", "Identity (on)", "at = NonZero (u)"), 400),
    "DFT, length": (lambda length: ("y = DFT (x)", {"x": floats(4, length, 1)}), 16_384),
    "STFT, window": (stft, 1024),
    "AveragePool of 7×7, window": (pool, 128),
}


def measure(found: options.Options, backend: str, job: Job) -> list[float]:
    """The whole command's seconds, those of the quickest further run, and the process's peak memory."""
    nodes, feeds = job
    kinds = {"float32": "float", "int64": "int64"}
    inputs = ", ".join(f"{kinds[str(it.dtype)]}{list(it.shape) or ''} {name}" for name, it in feeds.items())
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => (float[] y) {{{nodes}}}')
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        command: list[object] = [found.lanecast, "run", f"{folder}/model.onnx", "--output-dir", folder]
        for name, tensor in feeds.items():
            np.save(Path(folder, name), tensor)
            command += ["--input", f"{name}={folder}/{name}.npy"]
        command += ["--backend", backend]
        further = native.execute([*command, "--runs", found.runs], found.timeout).stdout
        start = time.perf_counter()
        peak = native.execute([sys.executable, "-c", PEAK, *command], found.timeout).stdout.split()[-2]
        whole = time.perf_counter() - start
    return [whole, min(float(it) / 1000 for it in re.findall(r"^([\d.]+) ms$", further, re.MULTILINE)), float(peak)]


def main() -> None:
    parser = ArgumentParser("scripts/bench growth", description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", native.BACKENDS[LANECAST]])
    backends, found = parser.parse_args().backends, options.parse([])
    print(f"{machine.hardware()}. The target is at most {TARGET} times.\n")
    print("| Ten times as many | Backend | Whole command | A further run | Peak memory |\n|---|---|---|---|---|")
    for name, (job, size) in CASES.items():
        for backend in backends:
            small, large = (measure(found, backend, job(it)) for it in [size, 10 * size])
            whole, further, peak = (f"{after / before:.1f}" for before, after in zip(small, large, strict=True))
            times = f"{whole} ({large[0]:.2g} s) | {further} ({1000 * large[1]:,.0f} ms)"
            print(f"| {name} from {size:,} | {backend} | {times} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
