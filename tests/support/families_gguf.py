"""Writes a family's tiny model as llama.cpp's converter does, which full/make_families.py checks."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from support.derivations import derived
from support.families import Family, has_centred_weight
from support.gguf_model import add_byte_level_vocabulary, add_metadata, finish, swap_rows
from support.llama import Config, Weights
from support.vocabulary import TEMPLATE, tiny_tokenizer

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
ARCHITECTURES["gemma4-assistant"] = ARCHITECTURES["gemma4"]
ADJACENT_PAIRS = ["llama", "mistral3", "smollm3", "granite", "granitehybrid"]
NOT_TEXT = re.compile("vision|visual|multi_modal")
NEXT_TOKEN_PARTS = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
NEXT_TOKEN_PARTS |= {"norm": "shared_head_norm"}


def write_family_gguf(
    path: Path, family: Family, tensors: Weights | None = None, tokenizer: Tokenizer | None = None
) -> Path:
    writer = gguf.GGUFWriter(path, architecture(family))
    add_metadata(writer, family.gguf_metadata)
    add_byte_level_vocabulary(writer, tokenizer or tiny_tokenizer(), "gpt-2")
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)
    for name, tensor in (tensors or gguf_tensors(family)).items():
        if tensor.dtype == np.uint8:
            writer.add_tensor(name, np.ascontiguousarray(tensor), raw_dtype=gguf.GGMLQuantizationType.MXFP4)
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.int32 if "tid2eid" in name else np.float32))
    finish(writer)
    return path


def architecture(family: Family) -> str:
    return str(family.gguf_metadata["general.architecture"][1])


def layer_count(config: Config) -> int:
    return int(config.get("n_layer") or config["num_hidden_layers"])


def gguf_tensors(family: Family) -> Weights:
    if family.gguf_origins:
        return derived(family.gguf_origins, family.weights())
    config = family.text_config
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture(family)], layer_count(config) + 1)
    tensors = dict(rope_factors(config))
    for name, weight in regrouped(config, text_weights(family)):
        gguf_name = name if name.startswith(("blk.", "nextn.")) else names.get_name(name, (".weight", ".bias"))
        assert gguf_name, name
        tensors[gguf_name] = transformed(family, name, weight)
    return tensors


def text_weights(family: Family) -> Weights:
    """Under the names by which the gguf package knows them."""
    extra = layer_count(family.text_config)
    renames = {r"language_model\.": "", "dt_bias": "dt_proj.bias", "layer_scalar": "layer_scalar.weight"}
    renames |= {"sinks": "sinks.weight", "^(pre|post)_projection": r"nextn.\g<0>"}
    renames |= {r"^mtp\.layers\.0": f"model.layers.{extra}"}
    renames |= {rf"^mtp\.{old}": f"blk.{extra}.nextn.{new}" for old, new in NEXT_TOKEN_PARTS.items()}
    weights = {}
    for name, weight in family.weights().items():
        for old, new in renames.items():
            name = re.sub(old, new, name)
        if not NOT_TEXT.search(name):
            weights[name] = weight
    return weights


def regrouped(config: Config, weights: Weights) -> Iterator[tuple[str, NDArray[Any]]]:
    """Stacks Qwen's experts, and parts the gate from the up projection in Granite and gpt-oss."""
    shared = "mlp.shared_expert" if config.get("num_local_experts") else "mlp"
    for name, weight in weights.items():
        if ".experts.0." in name:
            experts = [weights[name.replace("experts.0", f"experts.{it}")] for it in range(config["num_experts"])]
            yield name.replace("experts.0", "experts"), np.stack(experts)
        elif found := re.fullmatch(r"(.*)(shared_mlp|block_sparse_moe)\.(input|output)_linear.weight", name):
            prefix = found[1] + (shared if found[2] == "shared_mlp" else "mlp.experts")
            parts = ["gate", "up"] if found[3] == "input" else ["down"]
            for part, rows in zip(parts, np.split(weight, len(parts), -2), strict=True):
                yield f"{prefix}.{part}_proj.weight", rows
        elif found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias|_blocks|)", name):
            if found[3] == "_blocks":
                weight = ggml_blocks(weight, weights[name.replace("_blocks", "_scales")])
            rows = weight if found[3] else weight.swapaxes(1, 2)
            parts = found[2].split("_")
            for first, part in enumerate(parts):
                kind = "bias" if found[3] == "_bias" else "weight"
                yield f"{found[1]}.{part}_proj.{kind}", rows[:, first :: len(parts)]
        elif ".experts." not in name:
            yield name, weight


def ggml_blocks(blocks: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    """MXFP4. A byte of OpenAI's has two neighbours, and one of GGML's has a code of each half of the block."""
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 2, 16)
    joined = np.concatenate([scales[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], -1)
    return joined.reshape(*scales.shape[:-1], -1)


def transformed(family: Family, name: str, weight: NDArray[Any]) -> Any:
    config = family.text_config
    if has_centred_weight(config["model_type"], name):
        return weight + 1
    if architecture(family) in ADJACENT_PAIRS and re.search("[qk]_proj", name):
        width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        return swap_rows(weight, (2, width // 2))
    if re.search(r"\.c_(attn|proj|fc)\.weight", name):
        return weight.T
    if name.endswith("A_log"):
        weight = -np.exp(weight)
    if re.search(r"conv(1d)?\.weight", name):
        weight = weight[:, 0]
    if re.search(r"mamba\.(A_log|D)$", name):
        return weight[:, None]
    if "mamba.norm" in name:
        return weight.reshape(config["mamba_n_groups"], -1)
    if "linear_attn" in name and "norm" not in name:
        return tiled_value_heads(config, name, weight)
    return weight


def tiled_value_heads(config: Config, name: str, weight: NDArray[Any]) -> NDArray[Any]:
    """In transformers the value heads of one key head are side by side. In GGUF the key heads take turns."""
    if "out_proj" in name:
        return tiled_value_heads(config, "", weight.T).T
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    start = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    heads = weight[start:].reshape(keys, values // keys, -1).swapaxes(0, 1)
    return np.concatenate([weight[:start], heads.reshape(weight[start:].shape)])


def rope_factors(config: Config) -> Iterator[tuple[str, NDArray[Any]]]:
    if config["model_type"] == "phi3" and (scaling := config["rope_scaling"]):
        for length in ("long", "short"):
            yield f"rope_factors_{length}.weight", np.array(scaling[f"{length}_factor"])
    if config["model_type"] == "gemma4_text":
        pairs = config["global_head_dim"] // 2
        turning = pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
        yield "rope_freqs.weight", np.where(np.arange(pairs) < turning, 1, 1e30)
