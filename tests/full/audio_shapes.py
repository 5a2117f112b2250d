"""Describes tiny GGUF files tensor by tensor, for the models of sound of which transformers has no whole class.

libmtmd loads each, which shows that the names and the layouts are its own.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from full.make_families import as_json
from support.audio import FIXTURES, Case

Shapes = dict[str, list[int]]


def biased(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": list(shape), f"{name}.bias": [shape[0]]}


def plain(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": list(shape)}


def numbered(prefix: str, count: int, shapes: Shapes, first: int = 0) -> Shapes:
    return {f"{prefix}.{at}.{name}": shape for at in range(first, first + count) for name, shape in shapes.items()}


def gated_layer(width: int, queries: int, keys: int, names: str) -> Shapes:
    """`names` are those of its output and of its two norms."""
    output, first, second = names.split()
    shapes = plain("attn_q", queries, width) | plain("attn_k", keys, width) | plain("attn_v", keys, width)
    shapes |= plain(output, width, queries) | plain(first, width) | plain(second, width)
    return shapes | plain("ffn_gate", 32, width) | plain("ffn_up", 32, width) | plain("ffn_down", width, 32)


def decoder_metadata(architecture: str, width: int, heads: int, layers: int) -> dict[str, Any]:
    keys = {"block_count": layers, "context_length": 2048, "embedding_length": width, "feed_forward_length": 32}
    keys |= {"attention.head_count": heads}
    return {"general.architecture": architecture} | {f"{architecture}.{key}": it for key, it in keys.items()}


def clip_metadata(part: str, projector: str, widths: tuple[int, int], heads: int, layers: int) -> dict[str, Any]:
    """`widths` are its own and the decoder's."""
    keys = {"projector_type": projector, "embedding_length": widths[0], "projection_dim": widths[1]}
    keys |= {"feed_forward_length": 32, "block_count": layers, "attention.head_count": heads}
    keys |= {"attention.layer_norm_epsilon": 1e-5}
    flags = {"general.architecture": "clip", f"clip.has_{part.replace('.', '_')}_encoder": True}
    return flags | {f"clip.{part}.{key}": it for key, it in keys.items()}


def file(metadata: dict[str, Any], shapes: Shapes, halves: Any = lambda _: False) -> dict[str, Any]:
    """`halves` tells which tensors the converter keeps in f16."""
    kinds = {str: "STRING", bool: "BOOL", int: "UINT32", float: "FLOAT32", list: "INT32"}
    tensors = {name: [it, "float16" if halves(name) else "float32", name, "same"] for name, it in shapes.items()}
    return {"metadata": {key: [kinds[type(it)], it] for key, it in metadata.items()}, "tensors": tensors}


def gguf_case(name: str, files: dict[str, Any], marks: list[str], given: Any, **config: Any) -> Case:
    shapes = {name: tensor[0] for it in files.values() for name, tensor in it["tensors"].items()}
    return Case(name, config, {}, marks, shapes, files, given, None)


def save(case: Case, **arrays: Any) -> None:
    FIXTURES.mkdir(exist_ok=True)
    fields = asdict(case)
    (FIXTURES / f"{fields.pop('name')}.json").write_text(as_json(fields, 4) + "\n")
    if arrays:
        np.savez(FIXTURES / f"{case.name}.npz", allow_pickle=False, **arrays)
