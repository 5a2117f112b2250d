"""Tiny multi-token heads that are right about their model's continuation. full/make_heads.py writes the fixtures.

A random head is never right, so nothing would show what it computes. One matrix of each of these has been fitted, by
way of the reference, until its guesses win by a little. So a head that is computed otherwise gets drafts rejected.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from support.families import Family, family
from support.llama import Weights

FIXTURES = Path(__file__).parents[1] / "fixtures/heads"
# How many tokens of the continuation they know.
KNOWN = 24


@dataclass(frozen=True, kw_only=True)
class Fitted(Family):
    matrix: str
    """The name of the tensor that was fitted."""

    def weights(self) -> Weights:
        return super().weights() | {self.matrix: np.load(FIXTURES / f"{self.name}.npy").astype(np.float32)}


def qwen() -> Fitted:
    """The model, with the head among its tensors."""
    return Fitted(**asdict(family("qwen35-multimodal")), matrix="mtp.fc.weight")


def assistant() -> Fitted:
    """The drafter of `family("gemma4")`."""
    return Fitted(**json.loads((FIXTURES / "assistant.json").read_text()))
