"""What the fixtures of vision and of sound keep of transformers and of llama.cpp's converter."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from full.make_families import conversion, metadata
from full.vision_configs import FIRST_MARK
from support.llama import Weights
from support.recorded import DERIVATIONS, TOKENS, padded


def continued(model: Any, inputs: Any) -> tuple[list[int], NDArray[Any]]:
    """Greedily, and each time over the whole text, with no cache."""
    inputs, rows = dict(inputs), []
    for _ in range(TOKENS):
        rows.append(model(**inputs, use_cache=False).logits[0, -1].numpy())
        second, first = np.sort(rows[-1])[-2:]
        assert first - second > 2e-3, "a near tie"
        added = {"input_ids": int(rows[-1].argmax()), "attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}
        assert added["input_ids"] < FIRST_MARK
        for key in added.keys() & inputs.keys():
            inputs[key] = torch.cat([inputs[key], torch.tensor([[added[key]]])], 1)
    return [int(row.argmax()) for row in rows], np.stack(rows)


def convert(source: Path, mmproj: bool, without: str | None = None) -> gguf.GGUFReader:
    """Runs the converter but for its vocabulary step, which knows only the published tokenizers."""
    path, kind = source / f"{mmproj}.gguf", conversion().ModelType(2 if mmproj else 1)
    architecture = conversion().get_model_architecture(json.loads((source / "config.json").read_text()), kind)
    converter = conversion().get_model_class(architecture, mmproj=mmproj)
    converter.no_mtp = True
    model = converter(source, gguf.LlamaFileType.ALL_F32, path, eager=True)
    getattr(model, "impl", model).set_vocab = lambda: None
    model.model_tensors = {name: it for name, it in model.model_tensors.items() if not without or without not in name}
    model.write()
    return gguf.GGUFReader(path)


def origin(name: str, data: NDArray[Any], weights: Weights) -> list[Any]:
    for how, derive in DERIVATIONS.items():
        for source, weight in weights.items():
            with suppress(ValueError, IndexError):
                if np.array_equal(padded(derive(weight), data.shape).astype(data.dtype), data):
                    return [source, how]
    assert data.size <= 512, f"{name} has no known origin"
    return [[float(str(it)) for it in data.ravel()]]


def recorded(file: gguf.GGUFReader, weights: Weights, without: str = "") -> dict[str, Any]:
    kept = [it for it in file.tensors if it.name != without]
    tensors = {it.name: [it.data.shape, it.data.dtype.name, *origin(it.name, it.data, weights)] for it in kept}
    return {"metadata": metadata(file), "tensors": tensors}
