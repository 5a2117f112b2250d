"""A tiny random model of each vision family, and what transformers makes of it, from full/make_vision.py.

A fixture also tells how llama.cpp's converter derives each tensor of the GGUF pair, so the tests can write that.
"""

import json
import re
import zlib
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import AddedToken, Tokenizer

from support.families import random_tensor
from support.gguf_model import add_byte_level_vocabulary, finish, swap_rows
from support.llama import Config, Weights
from support.safetensors_model import write_safetensors
from support.vocabulary import TEMPLATE, tiny_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures/vision"
CASES = sorted(file.stem for file in FIXTURES.glob("*.json"))
TOKENS = 6
# Heights and widths. They have ties in rounding, sizes at which f32 would give another grid, and extremes.
SWEEP = [(720, 960), (960, 720), (1, 1), (3, 500), (499, 4), (42, 70), (98, 126), (512, 512), (513, 511), (448, 896)]
SWEEP += [(int(h), int(w)) for h, w in np.exp(np.random.RandomState(0).uniform(2.5, 7.2, (30, 2)))]


def colours_first(weight: NDArray[Any]) -> NDArray[Any]:
    return weight.reshape(*weight.shape[:-1], -1, 3).swapaxes(-1, -2)


DERIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "same": lambda it: it,
    "plus one": lambda it: it + 1,
    "first third": lambda it: np.split(it, 3)[0],
    "second third": lambda it: np.split(it, 3)[1],
    "last third": lambda it: np.split(it, 3)[2],
    "first frame": lambda it: it[:, :, 0],
    "second frame": lambda it: it[:, :, 1],
    "pairs in heads of 16": lambda it: swap_rows(it, (2, 8)),
    "colours first": colours_first,
    "axes first": lambda it: it.swapaxes(0, 1),
}


@dataclass(frozen=True)
class Case:
    name: str
    config: Config
    processor: Config
    marks: list[str]
    image: str
    """What a prompt has for an image."""
    sizes: list[list[int]]
    shapes: dict[str, list[int]]
    sweep: list[list[int]]
    """For each size of SWEEP, how many tokens `image` becomes, and their CRC."""
    continuation: list[int]
    files: dict[str, Any]
    """For each GGUF file its metadata, and for each tensor a shape, a type, and a source and a derivation or values."""

    @property
    def prompt(self) -> str:
        return f"the user {self.image} asks what is {self.image} and the capital"

    def tokenizer(self) -> Tokenizer:
        tokenizer = tiny_tokenizer()
        marks = self.marks + [f"<unused{index}>" for index in range(len(self.marks), 19)]
        tokenizer.add_special_tokens([AddedToken(mark, normalized=False) for mark in marks])
        return tokenizer

    def weights(self) -> Weights:
        kind = self.config.get("text_config", self.config)["model_type"].replace("_unified", "")
        return {name: np.asarray(tensor(kind, name, shape), np.float32) for name, shape in self.shapes.items()}

    def write(self, folder: Path) -> Path:
        write_safetensors(folder, self.config, self.weights())
        self.tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        return folder

    def write_gguf(self, folder: Path, quantized: bool = False, **changes: Any) -> Path:
        """`changes` are to the metadata. The result is the decoder's file."""
        folder.mkdir(parents=True, exist_ok=True)
        weights = with_stacks(self.weights())
        for name, file in self.files.items():
            writer = gguf.GGUFWriter(folder / f"{name}.gguf", file["metadata"]["general.architecture"][1])
            for key, (kind, value) in file["metadata"].items():
                if isinstance(value := changes.get(key, value), list):
                    writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind])
                elif key != "general.architecture":
                    writer.add_key_value(key, value, gguf.GGUFValueType[kind])
            if name == "model":
                add_byte_level_vocabulary(writer, self.tokenizer(), "gpt-2")
                writer.add_eos_token_id(2)
                writer.add_chat_template(TEMPLATE)
            for own, (shape, kind, *origin) in file["tensors"].items():
                data = DERIVATIONS[origin[1]](weights[origin[0]]) if len(origin) == 2 else np.array(origin[0])
                data = padded(data, shape).astype(kind)
                if quantized and name == "mmproj" and data.ndim == 2 and shape[1] % 32 == 0:
                    q8_0 = gguf.GGMLQuantizationType.Q8_0
                    writer.add_tensor(own, gguf.quantize(data.astype(np.float32), q8_0), raw_dtype=q8_0)
                else:
                    writer.add_tensor(own, data)
            finish(writer)
        return folder / "model.gguf"

    def expected(self) -> dict[str, NDArray[Any]]:
        """Digests of the embeddings of each size, and of the logits that chose the continuation."""
        return dict(np.load(FIXTURES / f"{self.name}.npz"))


def with_stacks(weights: Weights) -> Weights:
    """Adds Gemma 3n's matrices for its streams, as one tensor."""
    firsts = [name for name in weights if name.endswith("projections.0.weight")]
    return weights | {f"{it}*": np.stack([weights[it.replace(".0.", f".{at}.")] for at in range(3)]) for it in firsts}


def padded(data: NDArray[Any], shape: Any) -> NDArray[Any]:
    return np.pad(data.ravel(), (0, int(np.prod(shape)) - data.size)).reshape(shape)


def case(name: str) -> Case:
    return Case(name, **json.loads((FIXTURES / f"{name}.json").read_text()))


def tensor(text_type: str, name: str, shape: list[int]) -> Any:
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if found := re.search("put_(min|max)$", name):
        return random.uniform(1.5, 2.5, shape) * (1 if found[1] == "max" else -1)
    if re.search(r"pos(ition)?s?(_embed.*)?$|class_emb|cls_token|\.query$|newline", name):
        return random.normal(0, 0.5, shape)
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


def picture(height: int, width: int) -> Image.Image:
    """Waves with some noise, so that neither a shift nor another filter goes unnoticed."""
    y, x, colour = np.indices((height, width, 3))
    waves = np.sin(y / height * (5 + colour)) * 50 + np.cos(x / width * (9 - colour)) * 50
    noise = np.random.RandomState(height * width).uniform(-25, 25, waves.shape)
    return Image.fromarray((128 + waves + noise).astype(np.uint8))


def data_url(image: Image.Image) -> str:
    image.save(file := BytesIO(), "png")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def images(folder: Path, sizes: list[list[int]]) -> list[object]:
    """Writes a picture of each size, and gives the options that name them."""
    options: list[object] = []
    for height, width in sizes:
        picture(height, width).save(path := folder / f"{height}x{width}.png", compress_level=0)
        options += ["--image", path]
    return options


def whole_error(got: NDArray[Any], want: NDArray[Any]) -> float:
    assert got.shape == want.shape
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def checksum(ids: list[int]) -> list[int]:
    return [len(ids), zlib.crc32(np.array(ids, np.uint32).tobytes())]
