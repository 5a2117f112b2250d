"""Prints what rounding activations costs, beside what each weight format itself costs.

Usage: rounding_cost.py LIBGGML_BASE MODEL [FORMAT...]

LIBGGML_BASE is llama.cpp's libggml-base.so, which holds the quantizers of llama-quantize. MODEL is a transformers model
with BF16 weights. A cost is a mean KL divergence in nats over 512 tokens: a format's is from the original model, and a
rounding's is from f32 arithmetic on that format's weights. Their ratio follows, with its standard error.

A format applies to each matrix whose rows are whole blocks, and only those products are rounded. The output layer is
rounded too but keeps its weights, as files keep it in a finer format: quantizing it would flatter the ratio.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnxruntime
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 512
GGML_FORMATS = ["Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "Q4_1", "Q5_1", "Q5_K", "Q3_K", "IQ4_NL"]
Product = Callable[..., Tensor]
linear = torch.nn.functional.linear


def int8_product(x: Tensor, weight: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return linear(((blocks / scale).round() * scale).flatten(-2), weight)


def f16_product(x: Tensor, weight: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 4096
    return linear((x / scale).half().float() * scale, weight.half().float())


def f16_sums_product(x: Tensor, weight: Tensor) -> Tensor:
    """Noise stands in for summing runs of 16 products in f16."""
    y = f16_product(x, weight)
    return y.mul_(torch.empty_like(y).normal_(1, 1e-3))


ROUNDINGS = {"int8": int8_product, "f16": f16_product, "f16 with f16 sums": f16_sums_product}


def through_ggml(ggml: ctypes.CDLL, kind: gguf.GGMLQuantizationType, weight: Tensor) -> Tensor:
    packed = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
    pointers = map(ctypes.c_void_p, (weight.data_ptr(), packed.ctypes.data))
    extent = map(ctypes.c_int64, (0, *weight.shape))
    ggml.ggml_quantize_chunk(kind.value, *pointers, *extent, None)
    return torch.from_numpy(gguf.dequantize(packed, kind))


def through_matmul_nbits(weight: Tensor) -> Tensor:
    """Four bits in symmetric blocks of 32, as onnxruntime-genai exports them."""
    rows, width = weight.shape
    blocks = width // 32
    packed = np.zeros((rows, blocks, 16), np.uint8)
    scales = np.zeros((rows, blocks, 1), np.float32)
    zero_points = np.zeros((rows, (blocks + 1) // 2), np.uint8)
    quantize = onnxruntime.capi._pybind_state.quantize_matmul_4bits
    quantize(packed, weight.T.contiguous().numpy(), scales, zero_points, 32, rows, width, True)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(rows, blocks, 32)
    return torch.from_numpy((codes.astype(np.float32) - 8) * scales).flatten(-2)


def before_bf16(weight: Tensor) -> Tensor:
    """Weights that round to these in BF16, as the ones that were trained are not published."""
    half_unit = torch.exp2(weight.abs().log2().floor() - 8)
    return weight + half_unit * torch.empty_like(weight).uniform_(-1, 1)


def predict(model: Any, tokens: Tensor, weights: dict[Any, Tensor], product: Product = linear) -> Tensor:
    """Log-probabilities at each position, with these linear layers computed by `product` on these weights."""
    for layer, weight in weights.items():
        assert layer.bias is None
        layer.forward = partial(product, weight=weight)
    logits = model(tokens, use_cache=False).logits[0]
    for layer in weights:
        del layer.forward
    return logits.log_softmax(-1)


def divergences(want: Tensor, got: Tensor) -> Tensor:
    """KL(want ‖ got) at each position. No term of this form is negative, so f32 resolves tiny divergences."""
    return torch.stack([p.exp() @ ((q - p).expm1() - (q - p)) for p, q in zip(want, got, strict=True)])


def beside(cost: Tensor, format_cost: Tensor) -> str:
    ratio = cost.mean() / format_cost.mean()
    error = (cost - ratio * format_cost).std() / format_cost.mean() / len(cost) ** 0.5
    return f"{cost.mean():.2e} | {ratio:.3g} ± {error:.1g}"


def main(library: str, folder: str, *formats: str) -> None:
    ggml = ctypes.CDLL(library)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    text = Path(__file__).with_suffix(".txt").read_text()
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :TOKENS]
    assert tokens.numel() == TOKENS
    stored = {layer: layer.weight for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)}
    published = predict(model, tokens, {})

    print("| Format | Matrices | Format's cost |", *(f"{name} | Ratio |" for name in ROUNDINGS))
    print("|---" * (3 + 2 * len(ROUNDINGS)) + "|")
    for name in formats or [*GGML_FORMATS, "MatMulNBits", "BF16"]:
        torch.manual_seed(0)
        original, block = published, 32
        if name == "BF16":
            original = predict(model, tokens, {layer: before_bf16(w) for layer, w in stored.items()})
            weights = dict(stored)
        elif name == "MatMulNBits":
            weights = {layer: through_matmul_nbits(w) for layer, w in stored.items()}
        else:
            kind = gguf.GGMLQuantizationType[name]
            block, _ = gguf.GGML_QUANT_SIZES[kind]
            weights = {layer: through_ggml(ggml, kind, w) for layer, w in stored.items() if w.shape[1] % block == 0}
        matrices = f"{len(weights)} of {len(stored)}"
        if model.lm_head.in_features % block == 0:
            weights[model.lm_head] = model.lm_head.weight
        exact = predict(model, tokens, weights)
        format_cost = divergences(original, exact)
        costs = [divergences(exact, predict(model, tokens, weights, product)) for product in ROUNDINGS.values()]
        cells = " | ".join(beside(cost, format_cost) for cost in costs)
        print(f"| {name} | {matrices} | {format_cost.mean():.2e} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
