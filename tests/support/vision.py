"""A tiny random model of each vision family, and what transformers makes of it, from full/make_vision.py."""

import json
import zlib
from base64 import b64encode
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from support.recorded import Recorded

FIXTURES = Path(__file__).parents[1] / "fixtures/vision"
FORMS = ["safetensors", "gguf"]
CASES = sorted(file.stem for file in FIXTURES.glob("*.json"))
# Heights and widths. They have ties in rounding, sizes at which f32 would give another grid, and extremes.
SWEEP = [(720, 960), (960, 720), (1, 1), (3, 500), (499, 4), (42, 70), (98, 126), (512, 512), (513, 511), (448, 896)]
SWEEP += [(int(h), int(w)) for h, w in np.exp(np.random.RandomState(0).uniform(2.5, 7.2, (30, 2)))]


@dataclass(frozen=True)
class Case(Recorded):
    image: str
    """What a prompt has for an image."""
    sizes: list[list[int]]
    sweep: list[list[int]]
    """For each size of SWEEP, how many tokens `image` becomes, and their CRC."""
    continuation: list[int]
    forms: list[str] = field(default_factory=FORMS.copy)
    reference: str = "transformers"

    @property
    def prompt(self) -> str:
        return f"the user {self.image} asks what is {self.image} and the capital"

    def expected(self) -> dict[str, NDArray[Any]]:
        """Digests of the embeddings of each size, and of the logits that chose the continuation."""
        return dict(np.load(FIXTURES / f"{self.name}.npz"))


def case(name: str) -> Case:
    return Case(name, **json.loads((FIXTURES / f"{name}.json").read_text()))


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


def checksum(ids: list[int]) -> list[int]:
    return [len(ids), zlib.crc32(np.array(ids, np.uint32).tobytes())]
