"""Writes and reads Llamas as GGUF, with the gguf package as the reference for every weight format."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from support.formats import LAYOUTS, decode, encode
from support.llama import Config, Weights, frequencies, plain_frequencies
from support.vocabulary import TEMPLATE, tiny_tokenizer


def write_gguf(
    path: Path,
    config: Config,
    weights: Weights,
    formats: str = "F32",
    architecture: str = "llama",
    stacked: bool = True,
    tensors_per_part: int = 0,
) -> Path:
    """The matrices take the comma-separated `formats` in turn. Older files do not have their experts `stacked`."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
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
    if experts := config.get("num_local_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])

    tensors: dict[str, Any] = {}
    for name, (kind, data) in encode_all(config, weights, formats).items():
        if found := re.fullmatch(r"model.layers.(\d+).block_sparse_moe.experts.(\w+).(w\d).weight", name):
            part = {"w1": "gate", "w2": "down", "w3": "up"}[found[3]]
            if stacked and found[2] != "shared":
                name = f"blk.{found[1]}.ffn_{part}_exps.weight"
                tensors[name] = kind, np.stack([*tensors.get(name, (kind, []))[1], data])
            else:
                tensors[f"blk.{found[1]}.ffn_{part}{'_shexp' if found[2] == 'shared' else '.' + found[2]}.weight"] = (
                    kind,
                    data,
                )
        else:
            tensors[gguf_name(config)(name)] = kind, data
    for name, (kind, data) in tensors.items():
        number, block, size = LAYOUTS[kind]
        shape = [*data.shape[:-1], data.shape[-1] // size * block]
        writer.add_tensor(name, data.view(np.int8), shape, cast(gguf.GGMLQuantizationType, number))
    finish(writer)
    return path


def encode_all(config: Config, weights: Weights, formats: str) -> dict[str, tuple[str, NDArray[Any]]]:
    kinds, tensors = formats.split(","), {}
    for index, (name, weight) in enumerate(weights.items()):
        kind = kinds[index % len(kinds)] if weight.ndim == 2 and "moe.gate" not in name else "F32"
        if "q_proj" in name or "k_proj" in name:
            weight = swap_rows(weight, (2, config["head_dim"] // 2))
        tensors[name] = kind, encode(kind, weight, index)
    return tensors


def as_stored(config: Config, weights: Weights, formats: str) -> Weights:
    """What the file that `write_gguf` makes of these has in it."""
    return {
        name: unswapped(config, name, decode(*tensor)) for name, tensor in encode_all(config, weights, formats).items()
    }


def read_weights(path: Path, config: Config, names: list[str]) -> Weights:
    """Dequantized, under their transformers names."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    found = {name: tensors[gguf_name(config)(name)] for name in names}
    return {name: unswapped(config, name, gguf.dequantize(it.data, it.tensor_type)) for name, it in found.items()}


def unswapped(config: Config, name: str, weight: NDArray[Any]) -> NDArray[Any]:
    return swap_rows(weight, (config["head_dim"] // 2, 2)) if "q_proj" in name or "k_proj" in name else weight


def gguf_name(config: Config) -> Callable[[str], str]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return lambda name: str(names.get_name(name, (".weight", ".bias")))


def swap_rows(weight: NDArray[Any], head: tuple[int, int]) -> NDArray[Any]:
    """Between RoPE's two orders: pairs half a head apart, and pairs side by side."""
    return weight.reshape(-1, *head, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def add_byte_level_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, pre: str) -> None:
    description = json.loads(tokenizer.to_str())
    special = {token["id"] for token in description["added_tokens"]}
    ids = range(tokenizer.get_vocab_size())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([str(tokenizer.id_to_token(token)) for token in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])


def add_metadata(writer: gguf.GGUFWriter, metadata: dict[str, Any]) -> None:
    """Each key has the name of a type, and a value."""
    for key, (kind, value) in metadata.items():
        if isinstance(value, list):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind])
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType[kind])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
