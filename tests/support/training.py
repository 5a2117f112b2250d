"""Runs `lanecast finetune`, and reads what it leaves."""

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from support.cli import Lanecast
from support.llama import Weights


def finetune(lanecast: Lanecast, model: object, data: Path, out: Path, *options: object) -> list[dict[str, Any]]:
    """What it tells before the first step, and after each."""
    lines = lanecast.output("finetune", model, "--data", data, "--out", out, "--json", *options).splitlines()
    return [json.loads(line) for line in lines[:-1]]


def trained(out: Path) -> Weights:
    return load_file(out / "adapter_model.safetensors")


def checkpoints(out: Path) -> list[int]:
    return sorted(int(file.stem.removeprefix("checkpoint-")) for file in out.glob("checkpoint-*.safetensors"))
