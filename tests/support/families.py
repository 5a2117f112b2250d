"""A tiny random model of each family, and what transformers makes of it. full/make_families.py writes the fixtures.

`family("gemma3").write(folder)` makes a checkpoint, and `families_gguf.write_family_gguf` its GGUF.
"""

import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.llama import Config, Weights
from support.safetensors_model import write_safetensors

FIXTURES = Path(__file__).parents[1] / "fixtures/families"
CASES = sorted(file.stem for file in FIXTURES.glob("*.json"))
# A case is named for its GGUF architecture without dashes, after "more-" if few pages use it. What follows a further
# dash tells it from that family's first case.
FAMILIES = [case for case in CASES if "-" not in case]
# Between them: windows, shared caches, convolutions, linear attention, state spaces, experts, sinks and LayerNorm.
VARIED = ["gemma4", "gpt2", "gptoss", "granitehybrid", "lfm2", "qwen35", "qwen3moe"]
# The logits that a fixture keeps of each row.
COLUMNS = slice(5, None, 19)


@dataclass(frozen=True)
class Family:
    name: str
    config: Config
    """With the keys of the published checkpoints."""
    resaved_config: Config
    """The same, as today's `save_pretrained` writes it."""
    shapes: dict[str, list[int]]
    prompt: list[int]
    continuation: list[int]
    """Greedy, and with no near tie."""
    gguf_metadata: dict[str, Any]
    """The converter's types and values. Empty where a GGUF cannot describe the model."""
    gguf_origins: dict[str, Any] = field(default_factory=dict)
    """How it derives each tensor, for the families that `families_gguf` does not imitate."""

    @property
    def text_config(self) -> Config:
        return dict(self.config.get("text_config", self.config))

    def weights(self) -> Weights:
        kind = self.text_config["model_type"]
        drawn = {name: random_tensor(kind, name, shape) for name, shape in self.shapes.items()}
        return {name: it.astype(np.float32) if it.dtype.kind == "f" else it for name, it in drawn.items()}

    def write(self, folder: Path) -> Path:
        return write_safetensors(folder, self.config, self.weights())

    def logits(self) -> NDArray[Any]:
        """`COLUMNS` of the rows that chose the continuation."""
        return np.asarray(np.load(FIXTURES / f"{self.name}.npy"))


def family(case: str) -> Family:
    return Family(case, **json.loads((FIXTURES / f"{case}.json").read_text()))


def has_centred_weight(model_type: str, name: str) -> bool:
    """Whether this is a norm that multiplies by one plus its weight."""
    centred = model_type in ("gemma2", "gemma3_text", "qwen3_5_text")
    return centred and name.endswith("norm.weight") and "linear_attn" not in name


def random_tensor(model_type: str, name: str, shape: list[int]) -> Any:
    # This generator's stream is frozen, so the fixtures stay valid.
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("bias"):
        return random.normal(0, 0.3, shape)
    if name.endswith("tid2eid"):
        return np.stack([random.permutation(6)[: shape[1]] for _ in range(shape[0])]).astype(np.int64)
    if name.endswith("A_log"):
        # Some heads remember for hundreds of tokens, and others for one or two.
        return random.permutation(np.linspace(-5, 0, shape[0])) + random.normal(0, 0.1, shape)
    if model_type == "gpt_oss" and re.search("experts|sinks", name):
        return gpt_oss_tensor(random, name, shape)
    if name.endswith("wpe.weight"):
        # Large enough that the biases do not lead to the same few tokens at every position.
        return random.normal(0, 1, shape)
    if name.endswith("c_proj.weight"):
        return random.normal(0, 1.3 / shape[0] ** 0.5, shape)
    if re.search(r"embed_tokens|lm_head|wte\.", name):
        # Small beside what the layers add, so that their faults show in the logits.
        return random.normal(0, 0.15, shape)
    if len(shape) > 1:
        return random.normal(0, 1.3 / shape[-1] ** 0.5, shape)
    scale = random.uniform(0.5, 1.5, shape)
    if re.search(r"model\.(embedding_)?norm\.weight|ln_f\.weight", name):
        # With tied embeddings and a positive last norm, a random model repeats its last token for ever.
        scale *= random.choice([-1, 1], shape)
    if model_type == "gemma4_text" and "q_norm" in name:
        # Its attention has no scale but this.
        scale /= shape[0] ** 0.5
    return scale - has_centred_weight(model_type, name)


def gpt_oss_tensor(random: np.random.RandomState, name: str, shape: list[int]) -> Any:
    """Its sinks take a good share of the attention, and its gates often pass their limit of 7."""
    if name.endswith("sinks"):
        return random.normal(3, 1.5, shape)
    if name.endswith("_blocks"):
        return random.randint(0, 256, shape, np.uint8)
    if name.endswith("_scales"):
        least = 123 if "gate_up" in name else 118
        return random.randint(least, least + 3, shape, np.uint8)
    return random.normal(0, 0.5 if "gate_up" in name else 0.01, shape)
