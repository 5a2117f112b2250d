"""Runs `lanecast finetune`, and reads what it leaves."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from support.adapters import adapter, base, sketch, write_data
from support.cli import Lanecast
from support.families_gguf import write_family_gguf
from support.llama import Weights


def finetune(lanecast: Lanecast, model: object, data: Path, out: Path, *options: object) -> list[dict[str, Any]]:
    """What it tells before the first step, and after each."""
    lines = lanecast.output("finetune", model, "--data", data, "--out", out, "--json", *options).splitlines()
    return [json.loads(line) for line in lines[:-1]]


def trained(out: Path) -> Weights:
    return load_file(out / "adapter_model.safetensors")


def checkpoints(out: Path) -> list[int]:
    return sorted(int(file.stem.removeprefix("checkpoint-")) for file in out.glob("checkpoint-*.safetensors"))


def start(lanecast: Lanecast, case: str, form: str) -> tuple[Lanecast, Path, Path, Path]:
    """The first arguments of `finetune`, for a case of `adapters`."""
    model, folder = base(case), lanecast.folder
    path = write_family_gguf(folder / "model.gguf", model) if form == "gguf" else model.write(folder / "model")
    return lanecast, path, write_data(folder / "data.jsonl"), folder / "out"


def unwrapped(weights: Weights) -> Weights:
    return {name.replace("language_model.", ""): it for name, it in weights.items()}


def assert_gradients(lanecast: Lanecast, case: str, form: str, bound: float, *options: object) -> None:
    """Holds the loss and each gradient to PEFT's. After one step, AdamW's mean is a tenth of the gradient."""
    want = adapter(case)
    lora = want.write(lanecast.folder / "lora")
    _, step = finetune(*start(lanecast, case, form), "--lora", lora, "--steps", 1, *options)
    state = unwrapped(load_file(lanecast.folder / "out/checkpoint-1.safetensors"))
    unclipped = 10 * max(1, step["gradient_norm"])
    errors = {"loss": abs(step["loss"] / want.losses[0] - 1)}
    for name, own, theirs in zip(want.weights(), unwrapped(want.weights()), want.gradients, strict=True):
        errors[name] = np.abs(sketch(name, unclipped * state[f"{own}.exp_avg"]) - theirs).max() / theirs[0]
    assert not (wrong := {name: error for name, error in errors.items() if not error < bound}), wrong
