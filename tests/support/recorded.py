"""A tiny random model with encoders, as a checkpoint and as a GGUF pair.

A fixture tells how llama.cpp's converter derives each tensor of the pair, so the tests can write that.
"""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from support.derivations import derived
from support.families import random_tensor
from support.gguf_model import add_byte_level_vocabulary, add_metadata, finish
from support.llama import Config, Weights, error
from support.safetensors_model import write_safetensors
from support.vocabulary import TEMPLATE, tiny_tokenizer

LEARNED_ROWS = (
    r"pos(ition)?s?(_embed.*)?$|class_emb|cls_token|\.query$|newline|positional_|v\.position_embd|\.pos_emb\."
)
# Of a continuation.
TOKENS = 6


@dataclass(frozen=True)
class Recorded:
    name: str
    config: Config
    processor: Config
    marks: list[str]
    shapes: dict[str, list[int]]
    files: dict[str, Any]
    """For each GGUF file its metadata, and how each tensor is derived."""

    def tokenizer(self) -> Tokenizer:
        tokenizer = tiny_tokenizer()
        tokenizer.add_special_tokens(self.config.get("words", []))
        room = self.config.get("vocabulary", 320) - tokenizer.get_vocab_size()
        marks = self.marks + [f"<unused{index}>" for index in range(len(self.marks), room)]
        tokenizer.add_special_tokens([AddedToken(mark, normalized=False) for mark in marks])
        return tokenizer

    def weights(self) -> Weights:
        kind = self.config.get("text_config", self.config).get("model_type", "").replace("_unified", "")
        return {name: np.asarray(tensor(kind, name, shape), np.float32) for name, shape in self.shapes.items()}

    def write(self, folder: Path) -> Path:
        write_safetensors(folder, self.config, self.weights())
        self.tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        return folder

    def write_gguf(self, folder: Path, quantized: bool = False, **changes: Any) -> Path:
        """`changes` are to the metadata. The result is the decoder's file."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, file in self.files.items():
            writer = gguf.GGUFWriter(folder / f"{name}.gguf", file["metadata"]["general.architecture"][1])
            add_metadata(writer, {key: [kind, changes.get(key, it)] for key, (kind, it) in file["metadata"].items()})
            if name == "model":
                add_byte_level_vocabulary(writer, self.tokenizer(), "gpt-2")
                writer.add_eos_token_id(self.config.get("end", 2))
                writer.add_chat_template(TEMPLATE)
            for own, data in derived(file["tensors"], self.weights()).items():
                if quantized and name == "mmproj" and data.ndim == 2 and data.shape[1] % 32 == 0:
                    q8_0 = gguf.GGMLQuantizationType.Q8_0
                    writer.add_tensor(own, gguf.quantize(data.astype(np.float32), q8_0), raw_dtype=q8_0)
                else:
                    writer.add_tensor(own, data)
            finish(writer)
        return folder / "model.gguf"


def tensor(text_type: str, name: str, shape: list[int]) -> Any:
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if found := re.search("put_(min|max)$", name):
        return random.uniform(1.5, 2.5, shape) * (1 if found[1] == "max" else -1)
    if re.search(LEARNED_ROWS, name):
        return random.normal(0, 0.5, shape)
    if re.search(r"\.experts\.(gate_up|down)_proj$", name):
        return random.normal(0, 0.15, shape)
    if len(shape) > 3:
        return random.normal(0, 1.3 / np.prod(shape[1:]) ** 0.5, shape)
    if "altup.modality_router" in name:
        # Its input is divided by the width.
        return random.normal(0, shape[1] ** 0.5, shape)
    if "_coefs" in name:
        return random.normal(0, 0.2, shape)
    if re.search(r"embed_tokens\.|lm_head", name):
        # A reply must have no mark, or transformers takes it for one more image.
        return random.normal(0, 0.15, shape) * np.where(np.arange(shape[0]) > 300, 0.3, 1)[:, None]
    if text_type == "gemma3n_text":
        return random_tensor("gemma4_text", name, shape)
    is_centred_as_text = "mm_soft_emb" in name or not re.search("vis(ion|ual)|projector|merger", name)
    return random_tensor(text_type if is_centred_as_text or text_type == "gemma4_text" else "", name, shape)


def digest(rows: NDArray[Any]) -> NDArray[Any]:
    """A few numbers for each row, to which every column adds."""
    return np.asarray(rows @ np.random.RandomState(0).normal(0, 1, (rows.shape[-1], 4)), np.float32)


def whole_error(got: NDArray[Any], want: NDArray[Any]) -> float:
    assert got.shape == want.shape
    return error(got.ravel(), want.ravel())
