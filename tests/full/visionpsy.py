"""VisionPsy Nano as its description has it, in torch, on the tensors and the metadata of an mmproj."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from support.llama import Config, Weights


def views(keys: Config, image: Image.Image, index: int, count: int) -> list[str | Image.Image]:
    tile, most, long = keys["image_size"], keys["preproc_image_size"], max(image.size)
    edge = min(math.ceil(long / tile) * tile, most) if keys.get("preproc_no_upscale") else most
    cols, rows = (edge // tile if side == long else math.ceil(side * (edge / long) / tile) for side in image.size)
    refined = image.resize((cols * tile, rows * tile), Image.Resampling.BICUBIC)
    parts: list[str | Image.Image] = [f"<image: {index}>"] if count > 1 else []
    if rows * cols > 1:
        parts += ["<|global_image|>", refined.resize((tile, tile), Image.Resampling.BILINEAR)]
    for row, col in np.ndindex(rows, cols):
        box = (col * tile, row * tile, (col + 1) * tile, (row + 1) * tile)
        parts += [f"<row_{row + 1}_col_{col + 1}>", refined.crop(box)]
    return parts


def encode(keys: Config, weights: Weights, tile: Image.Image) -> NDArray[Any]:
    def own(name: str) -> list[Any]:
        return [torch.tensor(weights[it]) for it in (f"{name}.weight", f"{name}.bias") if it in weights]

    def norm(name: str, x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], *own(name), eps=1e-6)

    pixels = torch.tensor(np.array(tile)).permute(2, 0, 1) / 127.5 - 1
    planes = functional.conv2d(pixels, *own("v.patch_embd"), stride=keys["patch_size"])
    (width, side, _), (table,) = planes.shape, own("v.position_embd")
    table = table.T.reshape(1, width, math.isqrt(len(table)), -1)
    x = (planes + functional.interpolate(table, (side, side), mode="bilinear", antialias=True)[0]).flatten(1).T
    for layer in (f"v.blk.{index}." for index in range(3)):
        normed = norm(layer + "ln1", x)
        heads = [
            functional.linear(normed, *own(f"{layer}attn_{it}")).unflatten(1, (2, -1)).transpose(0, 1) for it in "qkv"
        ]
        x = x + functional.linear(
            functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1), *own(layer + "attn_out")
        )
        inner = functional.linear(norm(layer + "ln2", x), *own(layer + "ffn_up"))
        x = x + functional.linear(functional.gelu(inner, approximate="tanh"), *own(layer + "ffn_down"))
    scale = keys["projector.scale_factor"]
    shuffled = norm("v.post_ln", x).reshape(side // scale, scale, side // scale, -1).transpose(1, 2)
    return np.asarray(functional.linear(shuffled.reshape(-1, scale * scale * width), *own("mm.model.fc")))
