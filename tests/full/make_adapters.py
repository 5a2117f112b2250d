"""Writes fixtures/adapters/ with PEFT and llama.cpp's converter of adapters.

Run from tests/, with full/requirements.txt installed: python -m full.make_adapters LLAMA_CPP [CASE...]
"""

import json
import re
import runpy
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import peft
import torch
import transformers

from full.converter import conversion
from full.make_families import load
from support.adapters import (
    CONFIG,
    CONVERSATIONS,
    FIXTURES,
    LEARNING_RATE,
    STEPS,
    TRAINED_THROUGH,
    base,
    random_adapter,
    sketch,
    write_peft,
)
from support.families import CASES, COLUMNS
from support.llama import Weights
from support.vocabulary import tiny_tokenizer

BLOCKS = "attn|self_attn|linear_attn|conv|mamba|mixer|mlp|shared_mlp|feed_forward"
# PEFT refuses Mamba's last projection, and lanecast the one that DeepSeek's attention absorbs.
# The others choose experts, or see images.
PASSED_OVER = r"(mamba|mixer)\.out_proj|kv_b_proj|\.(gate|router|shared_expert_gate)$|vis"
# The converter fails on their adapters, or in the case of GPT-2 takes A for B.
NOT_CONVERTED = "deepseek|gpt2|mistral3|nemotron|qwen35"


def projections(model: Any) -> dict[str, list[int]]:
    found = {}
    for name, module in model.named_modules():
        if re.search(rf"\d\.({BLOCKS})(\.shared_experts?)?\.\w+$", name) and not re.search(PASSED_OVER, name):
            if type(module) is torch.nn.Linear:
                found[name] = list(module.weight.shape)
            elif isinstance(module, transformers.Conv1D):
                found[name] = list(module.weight.T.shape)
    return found


def labelled(conversation: list[tuple[str, str]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Its tokens, and those of the assistant's replies with their ends."""
    tokenizer, tokens, labels = tiny_tokenizer(), [], []
    for role, content in conversation:
        for text, counts in [
            (f"<|im_start|>{role}\n", False),
            (f"{content}<|im_end|>", role == "assistant"),
            ("\n", False),
        ]:
            own = tokenizer.encode(text).ids
            tokens += own
            labels += own if counts else [-100] * len(own)
    return torch.tensor(tokens[:-2]), torch.tensor(labels[1:-1])


def mean_loss(model: Any) -> torch.Tensor:
    tokens, labels = zip(*map(labelled, CONVERSATIONS), strict=True)
    logits = torch.cat([model(own[None], use_cache=False).logits[0] for own in tokens])
    return torch.nn.functional.cross_entropy(logits, torch.cat(labels))


def trained(model: Any, steps: int) -> tuple[Weights, list[float]]:
    """As transformers' Trainer does it. Gives the first gradients, and each loss."""
    parameters = {name.replace(".default", ""): it for name, it in model.named_parameters() if it.requires_grad}
    optimizer = torch.optim.AdamW(parameters.values(), LEARNING_RATE)
    # Its first step would have a rate of zero, so it starts one further.
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, (STEPS - step) / 18))
    gradients: Weights = {}
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = mean_loss(model)
        loss.backward()
        gradients = gradients or {name: np.copy(it.grad.numpy()) for name, it in parameters.items()}
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        warm_up.step()
        losses.append(loss.item())
    return gradients, losses


def gguf_origins(model: Path, folder: Path, weights: Weights) -> dict[str, list[Any]]:
    script, path = f"{sys.argv[1]}/convert_lora_to_gguf.py", folder / "adapter.gguf"
    arguments = [script, "--base", str(model), "--outfile", str(path), "--outtype", "f32", str(folder)]
    # It does not know the names that transformers now gives to Granite's kinds of layers.
    raw = patch.object(conversion().base.AutoConfig, "from_pretrained", side_effect=ValueError)
    with (
        patch.object(sys, "argv", arguments),
        raw if "granite" in (model / "config.json").read_text() else nullcontext(),
    ):
        runpy.run_path(script, run_name="__main__")
    origins = {}
    for tensor in gguf.GGUFReader(path).tensors:
        data = tensor.data
        source = next(name for name, weight in weights.items() if np.isin(data, weight).all())
        weight = weights[source]
        rows = [int(np.isin(weight, row).sum(1).argmax()) for row in data]
        columns = [int(np.isin(weight, column).sum(0).argmax()) for column in data.T]
        assert np.array_equal(weight[rows][:, columns], data), tensor.name
        in_order = [list(range(size)) for size in weight.shape]
        origins[tensor.name] = [
            source,
            *(None if it == own else it for it, own in zip([rows, columns], in_order, strict=True)),
        ]
    return origins


def make(case: str, folder: Path) -> None:
    family = base(case)
    model = load(family, folder / "base")
    if "youtu" in case:
        # transformers clears the padding's embedding as it loads this one.
        model.get_input_embeddings().weight.data[0] = torch.tensor(family.weights()["model.embed_tokens.weight"][0])
    modules = projections(model)
    weights = random_adapter(modules)
    write_peft(folder / "adapter", CONFIG | {"target_modules": list(modules)}, weights)
    model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True).eval()
    logits = model(torch.tensor([family.prompt]), use_cache=False).logits[0, -1, COLUMNS].detach().numpy()
    gradients, losses = trained(model, STEPS if case in TRAINED_THROUGH else 1)
    assert gradients.keys() == weights.keys(), gradients.keys() ^ weights.keys()
    is_converted = family.gguf_metadata and not re.search(NOT_CONVERTED, case)
    origins = gguf_origins(folder / "base", folder / "adapter", weights) if is_converted else {}
    np.savez_compressed(
        FIXTURES / f"{case}.npz",
        names=np.frombuffer(json.dumps({"modules": modules, "gguf_origins": origins}).encode(), np.uint8),
        logits=logits,
        gradients=np.array([sketch(name, gradients[name]) for name in weights], np.float32),
        losses=np.array(losses, np.float32),
    )


if __name__ == "__main__":
    for case in sys.argv[2:] or ["llama", *CASES]:
        print(case)
        with tempfile.TemporaryDirectory() as folder:
            make(case, Path(folder))
