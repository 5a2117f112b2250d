"""Runs the lanecast binary as a user would."""

import json
import os
import re
import subprocess
import threading
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("LANECAST", str(ROOT / "target/debug/lanecast"))
# Seconds for any one process, after which it counts as hung.
TIMEOUT = 900
LOADING = {
    "bench",
    "chat",
    "classify",
    "complete",
    "embed",
    "encode",
    "finetune",
    "inspect",
    "rerank",
    "run",
    "serve",
    "speak",
    "transcribe",
}


@cache
def gpu() -> str:
    """The backend of this machine's first adapter, be it software."""
    devices = json.loads(subprocess.check_output([BINARY, "devices", "--json"], timeout=TIMEOUT))
    assert devices[0]["backend"] != "cpu", "the tests need a GPU or a software adapter"
    return str(devices[0]["backend"])


def with_deadline(process: subprocess.Popen[Any]) -> None:
    """Kills it in the end, which also frees whoever waits on its pipes."""
    timer = threading.Timer(TIMEOUT, process.kill)
    timer.daemon = True
    timer.start()


class Lanecast:
    """A command that names no backend, or `gpu`, runs on `gpu()`: `auto` would take the CPU over a software adapter."""

    def __init__(self, folder: Path, binary: str = BINARY) -> None:
        self.folder, self.binary = folder, binary
        self.cache = folder / "cache"
        self.env = os.environ | {"LANECAST_CACHE": str(self.cache)}
        self.backend = "gpu"

    def command(self, *args: object) -> list[str]:
        words = [self.binary, *map(str, args)]
        if args and args[0] in LOADING and "--backend" not in words:
            words[2:2] = ["--backend", self.backend]
        return [gpu() if pair == ("--backend", "gpu") else pair[1] for pair in pairwise(["", *words])]

    def run(self, *args: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = self.command(*args)
        result = subprocess.run(
            command, input=stdin.encode(), capture_output=True, env=self.env, cwd=self.folder, timeout=TIMEOUT
        )
        return subprocess.CompletedProcess(command, result.returncode, result.stdout.decode(), result.stderr.decode())

    def start(self, *args: object) -> subprocess.Popen[bytes]:
        command, pipe = self.command(*args), subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=self.env, cwd=self.folder)
        with_deadline(process)
        return process

    def output(self, *args: object, stdin: str = "") -> str:
        result = self.run(*args, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *args: object) -> Any:
        """A reply comes without its counts of drafts, which depend on timing."""
        result = json.loads(self.output(*args, *([] if args[0] == "tokenize" else ["--json"])))
        if args[0] in ("chat", "complete"):
            del result["draft"]
        return result

    def fails(self, code: str, cause: str, *args: object, status: int = 1) -> None:
        result = self.run(*args)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert re.fullmatch(rf"((note|warning): .*\n)*error\[{code}\]: .*{cause}.*\n", result.stderr), result.stderr

    def logits(self, model: object, prompt: list[int], count: int, *options: object) -> tuple[list[int], NDArray[Any]]:
        """Samples `count` tokens, and returns them with the rows that chose them."""
        tokens, file = ",".join(map(str, prompt)), self.folder / "logits.npy"
        fixed = ["--max-tokens", count, "--seed", 1, "--ignore-eos", "--logits", file]
        generated = self.json("complete", model, "--tokens", tokens, *fixed, *options)["tokens"]
        assert len(generated) == count
        return generated, np.load(file)

    def encode(self, model: object, *options: object) -> Any:
        self.output("encode", model, "--out", "encoded.npy", *options)
        return np.load(self.folder / "encoded.npy")

    def graph_arguments(self, model: onnx.ModelProto | Path, feeds: dict[str, NDArray[Any]]) -> list[object]:
        """Writes the files for `lanecast run`."""
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, path := self.folder / "model.onnx")
            model = path
        arguments: list[object] = ["run", model, "--output-dir", self.folder / "outputs"]
        for index, (name, array) in enumerate(feeds.items()):
            np.save(self.folder / f"input{index}.npy", array)
            arguments += ["--input", f"{name}=input{index}.npy"]
        return arguments

    def graph(
        self, model: onnx.ModelProto | Path, feeds: dict[str, NDArray[Any]], *options: object
    ) -> list[NDArray[Any]]:
        lines = self.output(*self.graph_arguments(model, feeds), *options).splitlines()
        arrays = [np.load(self.folder / f"outputs/{index}.npy") for index in range(len(lines))]
        return [array.view(ml_dtypes.bfloat16) if array.dtype.kind == "V" else array for array in arrays]

    def cached_files(self) -> list[Path]:
        return sorted(file for file in self.cache.rglob("*") if file.is_file())
