"""The ways in which llama.cpp's converter makes a tensor of a checkpoint's.

A fixture records each GGUF tensor as a shape, a type and an origin: a source and some derivations, or else its values.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.gguf_model import swap_rows
from support.llama import Weights


def colours_first(weight: NDArray[Any]) -> NDArray[Any]:
    return weight.reshape(*weight.shape[:-1], -1, 3).swapaxes(-1, -2)


def in_heads(order: list[int]) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Puts the rows of each head in this order."""
    return lambda it: it.reshape(-1, len(order), *it.shape[1:])[:, order].reshape(it.shape)


def but_for_values(derive: Callable[[NDArray[Any]], NDArray[Any]]) -> Callable[[NDArray[Any]], NDArray[Any]]:
    return lambda it: np.concatenate([derive(it[: len(it) // 3 * 2]), it[len(it) // 3 * 2 :]])


DERIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "same": lambda it: it,
    "plus one": lambda it: it + 1,
    "first third": lambda it: np.split(it, 3)[0],
    "second third": lambda it: np.split(it, 3)[1],
    "last third": lambda it: np.split(it, 3)[2],
    "first half": lambda it: np.split(it, 2, -2)[0],
    "second half": lambda it: np.split(it, 2, -2)[1],
    "without the first row": lambda it: it[1:],
    "first frame": lambda it: it[:, :, 0],
    "second frame": lambda it: it[:, :, 1],
    "sum of two frames": lambda it: it.reshape(len(it), 2, -1).sum(1),
    "pairs in heads of 16": lambda it: swap_rows(it, (2, 8)),
    "halves in heads of 16": lambda it: swap_rows(it, (8, 2)),
    "halves in half of heads of 16": in_heads([0, 2, 4, 6, 1, 3, 5, 7, *range(8, 16)]),
    "pairs in half of heads of 16": in_heads([0, 4, 1, 5, 2, 6, 3, 7, *range(8, 16)]),
    "two axes in heads of 16": but_for_values(in_heads([0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15])),
    "three axes in heads of 80": in_heads([*np.arange(78).reshape(2, 3, 13).swapaxes(0, 1).ravel().tolist(), 78, 79]),
    "in 4 heads": lambda it: it.reshape(4, -1, it.shape[-1]),
    "colours first": colours_first,
    "axes first": lambda it: it.swapaxes(0, 1),
    "turned": lambda it: it.swapaxes(-1, -2),
}


def with_stacks(weights: Weights) -> Weights:
    """Adds each list of experts' matrices as one tensor, and Gemma 3n's for its streams."""
    stacks = {}
    for first in [name for name in weights if re.search(r"projections\.0\.weight|experts\.0\.", name)]:
        before, _, after = first.rpartition(".0.")
        names = (f"{before}.{index}.{after}" for index in range(len(weights)))
        stacks[f"{first}*"] = np.stack([weights[name] for name in names if name in weights])
    return weights | stacks


def padded(data: NDArray[Any], shape: Any) -> NDArray[Any]:
    return np.pad(data.ravel(), (0, int(np.prod(shape)) - data.size)).reshape(shape)


def derived(records: dict[str, Any], weights: Weights) -> Weights:
    sources, tensors = with_stacks(weights), {}
    for name, (shape, kind, source, *steps) in records.items():
        data = sources[source] if steps else np.array(source)
        for step in steps:
            data = DERIVATIONS[step](data)
        tensors[name] = padded(data, shape).astype(kind)
    return tensors
