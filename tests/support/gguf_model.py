"""Writes and reads Llamas as GGUF, with the gguf package as the reference for every weight format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray
from tokenizers import Tokenizer

from support.llama import Config, Weights, frequencies, plain_frequencies
from support.vocabulary import TEMPLATE, tiny_tokenizer


def write_gguf(path: Path, config: Config, weights: Weights, formats: str = "F32", architecture: str = "llama") -> Path:
    """The matrices take the comma-separated `formats` in turn."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    scaling = config.get("rope_scaling", {})
    if scaling.get("rope_type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling["factor"])
    elif scaling:
        writer.add_tensor("rope_freqs.weight", (plain_frequencies(config) / frequencies(config)).astype(np.float32))
    add_byte_level_vocabulary(writer, tiny_tokenizer(), "gpt-2")
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)

    kinds = [Format[name] for name in formats.split(",")]
    for index, (name, weight) in enumerate(weights.items()):
        kind = kinds[index % len(kinds)] if weight.ndim == 2 else Format.F32
        if "q_proj" in name or "k_proj" in name:
            weight = swap_rows(weight, (2, config["head_dim"] // 2))
        writer.add_tensor(gguf_name(config)(name), encode(weight, kind, index), raw_dtype=kind)
    finish(writer)
    return path


def read_weights(path: Path, config: Config, names: list[str]) -> Weights:
    """Dequantized, under their transformers names."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights = {}
    for name in names:
        tensor = tensors[gguf_name(config)(name)]
        weights[name] = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            weights[name] = swap_rows(weights[name], (config["head_dim"] // 2, 2))
    return weights


def gguf_name(config: Config) -> Callable[[str], str]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return lambda name: str(names.get_name(name, (".weight", ".bias")))


def swap_rows(weight: NDArray[Any], head: tuple[int, int]) -> NDArray[Any]:
    """Between RoPE's two orders: pairs half a head apart, and pairs side by side."""
    return weight.reshape(-1, *head, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def encode(weight: NDArray[Any], kind: Format, seed: int) -> NDArray[Any]:
    # The package cannot quantize to these, so they get random blocks. Each has its f16 factors at these offsets.
    factors = {Format.Q4_K: {0: 1 / 200, 2: 7.5 / 200}, Format.Q6_K: {208: 1 / 1400}, Format.Q3_K: {}}
    if kind not in factors:
        return np.asarray(gguf.quantize(weight, kind))
    block, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (weight.size // block, size), np.uint8)
    for offset, factor in factors[kind].items():
        scales = random.uniform(0.8, 1.2, (len(blocks), 1)) * factor * weight.std()
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def add_byte_level_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, pre: str) -> None:
    description = json.loads(tokenizer.to_str())
    special = {token["id"] for token in description["added_tokens"]}
    ids = range(tokenizer.get_vocab_size())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([str(tokenizer.id_to_token(token)) for token in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
