"""A tiny random model of each family that hears or speaks, and what its reference makes of it.

full/make_audio.py, full/make_more_audio.py, full/make_speech.py and full/make_whisper.py write the fixtures.
"""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.llama import Weights
from support.recorded import Recorded, digest, tensor
from support.sound import RATE, babble, wav

FIXTURES = Path(__file__).parents[1] / "fixtures/audio"
SPEECH_RATE = 24000


@dataclass(frozen=True)
class Case(Recorded):
    given: Any
    """What the reference was given."""
    made: Any
    """What it made, other than arrays."""

    def weights(self) -> Weights:
        """Each is exact in f16, in which the converters keep some."""
        kind = self.config.get("text_config", {}).get("model_type", "").replace("_unified", "")
        all_ = {name: audio_tensor(kind, name, shape) for name, shape in self.shapes.items()}
        return {name: np.asarray(it, np.float16).astype(np.float32) for name, it in all_.items()}

    def expected(self) -> dict[str, NDArray[Any]]:
        return dict(np.load(FIXTURES / f"{self.name}.npz"))


def case(name: str) -> Case:
    return Case(name, **json.loads((FIXTURES / f"{name}.json").read_text()))


def audio_tensor(text_type: str, name: str, shape: list[int]) -> Any:
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name == "a.gen.out_eos.bias":
        # The speech then ends after some twenty frames.
        return np.full(shape, -6.0)
    if name == "a.gen.flow.final.proj.weight":
        # With a stronger flow the talker is chaotic, and its rounding errors double every few frames.
        return random.normal(0, 0.04, shape)
    if name.startswith("model.decoder.embed_"):
        # Later positions lean towards the end token, so Whisper ends within its context.
        rows = np.arange(shape[0])[:, None]
        return random.normal(0, 0.3, shape) + (rows == 301 if "tokens" in name else rows / 60) * np.cos(range(shape[1]))
    if re.search(r"(post_conv|seanet\.conv_out)\.(weight|bias)", name):
        # Few samples then need clipping.
        return random.normal(0, 0.04, shape)
    if "wav.dac" in name and len(shape) == 3:
        # Louder Snakes would magnify the reference's rounding to f16.
        return random.normal(0, 0.6 / np.prod(shape[1:]) ** 0.5, shape)
    if len(shape) == 3 and not re.search("codebook|code.embd|code.head|vision", name):
        return random.normal(0, 1.3 / np.prod(shape[1:]) ** 0.5, shape)
    if "rvq.codebook" in name:
        return random.normal(0, 0.5, shape)
    if re.search("running_mean|emb_mean|bias_[uv]", name):
        return random.normal(0, 0.3, shape)
    return tensor("" if "audio_tower" in name else text_type, name, shape)


def recordings(folder: Path, lengths: list[int], option: str = "--audio", rate: int = RATE) -> list[object]:
    """Writes one of each length, and gives the options that name them."""
    options: list[object] = []
    for length in lengths:
        (path := folder / f"{length}.wav").write_bytes(wav(babble(length), rate))
        options += [option, path]
    return options


def sound_digest(samples: NDArray[Any]) -> NDArray[Any]:
    return digest(samples.reshape(-1, 64))[:, 0]
