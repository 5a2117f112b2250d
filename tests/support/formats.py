"""GGML's weight formats, by the gguf package. ONNX's reference decodes the two that it lacks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from support.graphs import single_node

# Each id, and the weights and bytes of a block.
LAYOUTS = {kind.name: (int(kind), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
LAYOUTS |= {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18)}
BLOCKS = [name for name, (_, weights, _) in LAYOUTS.items() if weights > 1 and name not in ("Q8_1", "Q8_K")]
FORMATS = ["F32", "F16", "BF16", *BLOCKS]


def decode(name: str, rows: NDArray[Any]) -> NDArray[Any]:
    if name not in ("Q1_0", "Q2_0"):
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[name]))
    shape = [*rows.shape[:-1], rows.shape[-1] // 18 * LAYOUTS[name][1]]
    model, feeds = single_node("DequantizePacked", [rows.ravel()], opset=29, format=f"gguf:{name.lower()}", shape=shape)
    return np.asarray(list(ReferenceEvaluator(model).run(None, feeds))[0])


def random_blocks(name: str, count: int, rng: np.random.Generator, suits: Callable[[Any], Any]) -> NDArray[Any]:
    """Random bytes, of the blocks whose largest weight suits."""
    found = np.zeros((0, LAYOUTS[name][2]), np.uint8)
    while len(found) < count:
        blocks = rng.integers(0, 256, (4096, found.shape[1]), np.uint8)
        with np.errstate(all="ignore"):
            found = np.concatenate([found, blocks[suits(np.abs(decode(name, blocks)).max(1))]])
    return found[:count]


@cache
def blocks_of_size(name: str, size: float) -> NDArray[Any]:
    return random_blocks(name, 200, np.random.default_rng(0), lambda largest: (largest > size) & (largest < 3 * size))


def encode(name: str, weight: NDArray[Any], seed: int) -> NDArray[Any]:
    """The package cannot quantize to most formats, so those get random blocks of about the weights' size."""
    if name in ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"):
        return np.asarray(gguf.quantize(weight, gguf.GGMLQuantizationType[name]).view(np.uint8))
    rng, kinds = np.random.default_rng(seed), blocks_of_size(name, 2.0 ** round(np.log2(weight.std())))
    return kinds[rng.integers(len(kinds), size=weight.size // LAYOUTS[name][1])].reshape(*weight.shape[:-1], -1)


def unpacked(packed: NDArray[Any], bits: int) -> NDArray[Any]:
    """ONNX's codes, from bytes that have them lowest bits first."""
    return np.asarray(packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(*packed.shape[:-1], -1)
