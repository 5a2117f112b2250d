"""Runs the lanecast binary as a user would."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]


class Lanecast:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cache = folder / "cache"
        self.env = os.environ | {"LANECAST_CACHE": str(self.cache)}

    def run(self, *args: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = [os.environ.get("LANECAST", str(ROOT / "target/debug/lanecast")), *map(str, args)]
        result = subprocess.run(command, input=stdin.encode(), capture_output=True, env=self.env, cwd=self.folder)
        return subprocess.CompletedProcess(command, result.returncode, result.stdout.decode(), result.stderr.decode())

    def output(self, *args: object, stdin: str = "") -> str:
        result = self.run(*args, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *args: object) -> Any:
        return json.loads(self.output(*args, *([] if args[0] == "tokenize" else ["--json"])))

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

    def cached_files(self) -> list[Path]:
        return sorted(file for file in self.cache.rglob("*") if file.is_file())
