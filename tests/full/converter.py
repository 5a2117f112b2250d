"""Runs llama.cpp's converter, and records what it writes. Its folder is the first argument of the command."""

import importlib
import json
import re
import sys
from contextlib import nullcontext, suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
from numpy.typing import NDArray

from support.derivations import DERIVATIONS, padded, with_stacks
from support.llama import Weights


@cache
def conversion() -> Any:
    """It takes the gguf package that comes with it. The modules above keep the one that the tests have."""
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    return importlib.import_module("conversion")


def convert(source: Path, mmproj: bool, without: str | None = None, mtp: bool = False) -> gguf.GGUFReader:
    """But for its vocabulary step, which knows only the published tokenizers."""
    path, kind = source / f"{mmproj}.gguf", conversion().ModelType(2 if mmproj else 1)
    config = json.loads((source / "config.json").read_text())
    # A checkpoint with code of its own is read as it is, and not through transformers.
    raw = patch.object(conversion().base.AutoConfig, "from_pretrained", side_effect=ValueError)
    with raw if "auto_map" in config else nullcontext():
        hparams = conversion().ModelBase.load_hparams(source, False)
        converter = conversion().get_model_class(conversion().get_model_architecture(hparams, kind), mmproj=mmproj)
        converter.no_mtp = not mtp
        model = converter(source, gguf.LlamaFileType.ALL_F32, path, eager=True)
    getattr(model, "impl", model).set_vocab = lambda: None
    # DeepSeek V4's experts are published in FP4, which is all that the converter takes.
    model._write_mxfp4_expert_tensor = partial(write_float_experts, model)
    kept = [name for name in model.model_tensors if not without or not re.search(without, name)]
    model.model_tensors = {name: model.model_tensors[name] for name in kept}
    model.write()
    return gguf.GGUFReader(path)


def write_float_experts(model: Any, layer: int, matrix: str, kind: Any) -> list[str]:
    names = [f"layers.{layer}.ffn.experts.{it}.{matrix}.weight" for it in range(model.hparams["n_routed_experts"])]
    stack = np.stack([model.model_tensors[name]().numpy() for name in names])
    model.gguf_writer.add_tensor(model.format_tensor_name(kind, layer), stack)
    return names


def metadata(file: gguf.GGUFReader) -> dict[str, Any]:
    """What describes the network."""
    kept = ("general.architecture", file.fields["general.architecture"].contents() + ".")
    return {key: [it.types[-1].name, it.contents()] for key, it in file.fields.items() if key.startswith(kept)}


def origin(name: str, data: NDArray[Any], weights: Weights) -> list[Any]:
    first = data.flat[0]
    likely = [source for source, weight in weights.items() if (weight.astype(data.dtype) == first).any()]
    for sources, depth in [(list(weights), 1), (likely, 2), (likely, 3)]:
        for steps, source in product(product(DERIVATIONS, repeat=depth), sources):
            with suppress(ValueError, IndexError, TypeError):
                made = weights[source]
                for step in steps:
                    made = DERIVATIONS[step](made)
                if np.array_equal(padded(made, data.shape).astype(data.dtype), data):
                    return [source, *steps]
    assert data.size <= 512, f"{name} has no known origin"
    return [[float(str(it)) for it in data.ravel()]]


def recorded(file: gguf.GGUFReader, weights: Weights, without: str = "") -> dict[str, Any]:
    kept, sources = [it for it in file.tensors if it.name != without], with_stacks(weights)
    tensors = {it.name: [it.data.shape, it.data.dtype.name, *origin(it.name, it.data, sources)] for it in kept}
    return {"metadata": metadata(file), "tensors": tensors}
