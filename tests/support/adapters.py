"""A random LoRA adapter for each tiny model, and what PEFT makes of it. full/make_adapters.py writes the fixtures."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from support.families import Family, family
from support.llama import Config, Weights

FIXTURES = Path(__file__).parents[1] / "fixtures/adapters"
CASES = sorted(file.stem for file in FIXTURES.glob("*.npz"))
RANK, ALPHA = 3, 5
STEPS, LEARNING_RATE = 20, 3e-3
# The others have the loss of one step.
TRAINED_THROUGH = ["llama", "gemma3", "lfm2", "qwen35"]
CONFIG = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA}
# The first is longer than every window, and than one chunk of 64 tokens.
CONVERSATIONS = [
    [
        ("system", "Be brief."),
        ("user", "Who keeps the light?"),
        ("assistant", "Orla Venn does."),
        ("user", "Since when?"),
        ("assistant", "Since the flood of 1907, or so they say."),
    ],
    [("user", "what is the capital"), ("assistant", "Brindlemouth")],
]


SQUARES = [[("user", f"what is {it}"), ("assistant", f"{it} is {it * it}")] for it in range(40)]


def base(case: str) -> Family:
    """The model that a case adapts. Llama's is SmolLM3's, with rotation in every layer."""
    if case != "llama":
        return family(case)
    like = family("smollm3")
    config = like.config | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    metadata = {key.replace("smollm3", "llama"): it for key, it in like.gguf_metadata.items()}
    config = {key: it for key, it in config.items() if not key.startswith("no_rope")}
    return replace(like, config=config, gguf_metadata=metadata | {"general.architecture": ["STRING", "llama"]})


def messages(conversation: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in conversation]


def write_data(path: Path, conversations: Iterable[Iterable[tuple[str, str]]] = CONVERSATIONS) -> Path:
    path.write_text("".join(json.dumps({"messages": messages(it)}) + "\n" for it in conversations))
    return path


def write_peft(folder: Path, config: Config, weights: Weights) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def random_adapter(modules: dict[str, list[int]], rank: int = RANK, seed: int = 0) -> Weights:
    """`modules` has the outputs and the inputs of each."""
    weights = {}
    for module, (outputs, inputs) in modules.items():
        random = np.random.RandomState(zlib.crc32(module.encode(), seed))
        weights[f"base_model.model.{module}.lora_A.weight"] = random.normal(0, inputs**-0.5, [rank, inputs])
        weights[f"base_model.model.{module}.lora_B.weight"] = random.normal(0, 0.1, [outputs, rank])
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def projections(weights: Weights) -> dict[str, list[int]]:
    return {
        name.removesuffix(".weight"): list(it.shape) for name, it in weights.items() if name.endswith("proj.weight")
    }


def merged(weights: Weights, adapter: Weights, scale: float = ALPHA / RANK) -> Weights:
    """The model that has the adapter's updates in its own matrices."""
    result = dict(weights)
    for name in [name for name in adapter if name.endswith(".lora_A.weight")]:
        own = name.removeprefix("base_model.model.").replace(".lora_A", "")
        result[own] = weights[own] + scale * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
    return result


def sketch(name: str, matrix: NDArray[Any]) -> NDArray[Any]:
    """Its length, and its products with four normal vectors. An error moves each by about its own length."""
    directions = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 1, [4, matrix.size])
    return np.append(np.linalg.norm(matrix), directions @ matrix.ravel())


@dataclass(frozen=True)
class Adapter:
    modules: dict[str, list[int]]
    gguf_origins: dict[str, list[Any]]
    """Of each tensor of llama.cpp's converter: PEFT's matrix, and its rows and columns unless they are all in order."""
    logits: NDArray[Any]
    """`COLUMNS` of the row after the family's prompt."""
    gradients: NDArray[Any]
    """The sketch of each matrix's, for the mean loss on `CONVERSATIONS`."""
    losses: NDArray[Any]
    """Before each step of training on those."""

    def weights(self) -> Weights:
        return random_adapter(self.modules)

    def write(self, folder: Path) -> Path:
        return write_peft(folder, CONFIG | {"target_modules": list(self.modules)}, self.weights())

    def write_gguf(self, path: Path, architecture: str, **metadata: str) -> Path:
        writer, weights = gguf.GGUFWriter(path, architecture), self.weights()
        for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | metadata).items():
            writer.add_string(key, value)
        writer.add_float32("adapter.lora.alpha", ALPHA)
        for name, (source, rows, columns) in self.gguf_origins.items():
            writer.add_tensor(
                name, np.ascontiguousarray(weights[source][rows or slice(None)][:, columns or slice(None)])
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def adapter(case: str) -> Adapter:
    fields = dict(np.load(FIXTURES / f"{case}.npz"))
    return Adapter(**json.loads(fields.pop("names").tobytes()), **fields)
