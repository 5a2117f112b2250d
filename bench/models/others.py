"""Two layers of models whose kernels are not a Llama's, as GGUF files of random F16 weights."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from bench.models.llama import CONTEXT
from bench.models.llama_gguf import add_vocabulary

Shapes = dict[str, tuple[int, ...]]
VOCABULARY = 8192


def write(writer: GGUFWriter, keys: dict[str, Any], shapes: Shapes) -> None:
    for key, value in keys.items():
        writer.add_key_value(key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = (random.random(shape, np.float32) - 0.5) / shape[-1] ** 0.5
        writer.add_tensor(name, weight.astype(np.float16) if len(shape) > 1 and "position" not in name else weight + 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compressor(name: str, tokens: int, width: int, halves: int) -> Shapes:
    projections: Shapes = {f"{name}_compressor_{part}": (halves * width, 4096) for part in ["kv", "gate"]}
    return projections | {f"{name}_compressor_ape": (tokens, halves * width), f"{name}_compressor_norm": (width,)}


def write_deepseek4(path: Path) -> Path:
    """The attention and the hyper-connections of V4-Flash, in one layer of each kind. Its experts are few and small."""
    layer: Shapes = {"attn_norm": (4096,), "attn_q_a": (1024, 4096), "attn_q_a_norm": (1024,), "attn_sinks": (64,)}
    layer |= {"attn_q_b": (32768, 1024), "attn_kv": (512, 4096), "attn_kv_a_norm": (512,), "ffn_norm": (4096,)}
    layer |= {"attn_output_a": (8192, 4096), "attn_output_b": (4096, 8192), "ffn_gate_inp": (8, 4096)}
    for part, shape in {"gate": (64, 4096), "up": (64, 4096), "down": (4096, 64)}.items():
        layer |= {f"ffn_{part}_exps": (8, *shape), f"ffn_{part}_shexp": shape}
    for block in ["attn", "ffn"]:
        layer |= {f"hc_{block}_fn": (24, 16384), f"hc_{block}_base": (24,), f"hc_{block}_scale": (3,)}
    indexed = compressor("attn", 4, 512, 2) | compressor("indexer", 4, 128, 2)
    indexed |= {"indexer.attn_q_b": (8192, 1024), "indexer.proj": (64, 4096)}
    shapes: Shapes = {"token_embd": (VOCABULARY, 4096), "output_norm": (4096,)}
    shapes |= {"output_hc_fn": (4, 16384), "output_hc_base": (4,), "output_hc_scale": (1,)}
    for index, own in enumerate([indexed, compressor("attn", 128, 512, 1)]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (layer | own).items()}
    keys = {"block_count": 2, "context_length": CONTEXT, "embedding_length": 4096, "attention.head_count": 64}
    keys |= {"expert_count": 8, "expert_used_count": 6, "attention.key_length": 512, "attention.sliding_window": 128}
    writer = GGUFWriter(path, "deepseek4")
    add_vocabulary(writer, VOCABULARY)
    writer.add_layer_norm_rms_eps(1e-6)
    write(writer, {f"deepseek4.{key}": it for key, it in keys.items()}, {f"{it}.weight": shapes[it] for it in shapes})
    return path


def write_siglip(path: Path, decoder_width: int) -> Path:
    """The vision tower of SmolVLM-256M, for 512 pixels, under Janus' projector, which needs no special tokens."""
    layer: Shapes = {f"attn_{part}": (768, 768) for part in ["q", "k", "v", "out"]}
    layer |= {"ffn_up": (3072, 768), "ffn_down": (768, 3072), "ln1": (768,), "ln2": (768,)}
    biased: Shapes = {f"v.blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    biased |= {"v.patch_embd": (768, 3, 16, 16), "v.post_ln": (768,)}
    biased |= {"mm.0": (768, 768), "mm.1": (decoder_width, 768)}
    shapes: Shapes = {"v.position_embd.weight": (1024, 768)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    keys: dict[str, Any] = {"projection_dim": decoder_width, "image_size": 512, "patch_size": 16, "block_count": 2}
    keys |= {"embedding_length": 768, "feed_forward_length": 3072, "attention.head_count": 12}
    keys |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "attention.layer_norm_epsilon": 1e-6}
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True, "clip.projector_type": "janus_pro"}
    write(GGUFWriter(path, "clip"), flags | {f"clip.vision.{key}": it for key, it in keys.items()}, shapes)
    return path
