"""Random Llamas, and their logits in float64. test_logits.py checks this reference against transformers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Weights = dict[str, NDArray[Any]]

TINY: Config = {
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,
    "rope_theta": 5000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2}
VARIANTS: dict[str, Config] = {
    "plain": TINY,
    "llama3": TINY | {"rope_scaling": LLAMA3_SCALING, "tie_word_embeddings": False},
    "odd": TINY
    | {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10}
    | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mixtral": TINY | EXPERTS,
}
WINDOWED: Config = TINY | EXPERTS | {"sliding_window": 9}
# Rows that are whole blocks of every weight format.
WIDE: Config = TINY | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


def random_weights(config: Config) -> Weights:
    # This generator's stream is frozen, so the committed transformers logits stay valid.
    random = np.random.RandomState(0)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"self_attn.q": (queries, hidden), "self_attn.k": (keys, hidden), "self_attn.v": (keys, hidden)}
    shapes |= {"self_attn.o": (hidden, queries), "mlp.gate": (inner, hidden), "mlp.up": (inner, hidden)}
    shapes |= {"mlp.down": (hidden, inner)}

    # The embedding is small beside what the layers add, so that their faults show in the logits.
    weights: dict[str, Any] = {"model.embed_tokens.weight": random.normal(0, 0.15, (config["vocab_size"], hidden))}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        for name, shape in shapes.items():
            if name.startswith("mlp") and (count := config.get("num_local_experts")):
                part = {"mlp.gate": "w1", "mlp.down": "w2", "mlp.up": "w3"}[name]
                weights[f"{prefix}block_sparse_moe.gate.weight"] = random.normal(0, hidden**-0.5, (count, hidden))
                for expert in [*range(count), *["shared"] * config.get("shared_expert", False)]:
                    weights[f"{prefix}block_sparse_moe.experts.{expert}.{part}.weight"] = random.normal(
                        0, 1.3 / shape[1] ** 0.5, shape
                    )
                continue
            weights[f"{prefix}{name}_proj.weight"] = random.normal(0, 1.3 / shape[1] ** 0.5, shape)
            if config.get("attention_bias"):
                weights[f"{prefix}{name}_proj.bias"] = random.normal(0, 0.3, shape[0])
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{prefix}{name}.weight"] = random.uniform(0.5, 1.5, hidden)
    weights["model.norm.weight"] = random.uniform(0.5, 1.5, hidden)
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = random.normal(0, 0.15, (config["vocab_size"], hidden))
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def plain_frequencies(config: Config) -> NDArray[Any]:
    return np.asarray(config["rope_theta"] ** -(np.arange(0, config["head_dim"], 2) / config["head_dim"]))


def frequencies(config: Config) -> NDArray[Any]:
    plain, scaling = plain_frequencies(config), config.get("rope_scaling") or {"rope_type": "linear", "factor": 1}
    slow = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return np.asarray(slow)
    turns = scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return np.asarray(kept * plain + (1 - kept) * slow)


def silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def mixture(config: Config, weights: Weights, prefix: str, x: Any) -> Any:
    def expert(name: object) -> Any:
        gate, down, up = (weights[f"{prefix}experts.{name}.w{part}.weight"] for part in "123")
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T

    scores = x @ weights[f"{prefix}gate.weight"].T
    shares = np.exp(scores) * (scores >= np.sort(scores)[:, -config["num_experts_per_tok"], None])
    mixed = sum(share[:, None] * expert(index) for index, share in enumerate(shares.T / shares.sum(-1)))
    return mixed + expert("shared") if config.get("shared_expert") else mixed


def logits(
    config: Config, weights: Weights, tokens: list[int], cached: Callable[[Any], Any] = np.asarray
) -> NDArray[Any]:
    """`cached` rounds keys and values."""
    count, width = len(tokens), config["head_dim"]
    angles = np.outer(np.arange(count), frequencies(config))

    def linear(x: Any, name: str) -> Any:
        return x @ weights[f"{name}_proj.weight"].T + weights.get(f"{name}_proj.bias", 0)

    def norm(x: Any, name: str) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def rotate(x: Any) -> Any:
        turned = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    embedding = weights["model.embed_tokens.weight"]
    stream = embedding[tokens].astype(np.float64)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        x = norm(stream, prefix + "input_layernorm")
        q, k, v = (linear(x, f"{prefix}self_attn.{name}").reshape(count, -1, width).swapaxes(0, 1) for name in "qkv")
        k, v = (np.repeat(cached(heads), len(q) // len(heads), 0) for heads in (rotate(k), v))
        seen = np.triu(np.tri(count), 1 - config.get("sliding_window", count))
        scores = np.where(seen, rotate(q) @ k.swapaxes(1, 2) / width**0.5, -np.inf)
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        attended = (attention / attention.sum(-1, keepdims=True)) @ v
        stream += linear(attended.swapaxes(0, 1).reshape(count, -1), prefix + "self_attn.o")
        x = norm(stream, prefix + "post_attention_layernorm")
        if "num_local_experts" in config:
            stream += mixture(config, weights, prefix + "block_sparse_moe.", x)
        else:
            stream += linear(silu(linear(x, prefix + "mlp.gate")) * linear(x, prefix + "mlp.up"), prefix + "mlp.down")
    return np.asarray(norm(stream, "model.norm") @ weights.get("lm_head.weight", embedding).T)


def greedy(config: Config, weights: Weights, prompt: list[int], count: int) -> list[int]:
    tokens: list[int] = []
    for _ in range(count):
        tokens.append(int(logits(config, weights, prompt + tokens)[-1].argmax()))
    return tokens


def error(got: NDArray[Any], want: NDArray[Any]) -> float:
    """The relative error of the worst row."""
    assert got.shape == want.shape
    return float((np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max())


def some_tokens(count: int) -> list[int]:
    return [(7 + 37 * position * position) % 299 for position in range(count)]
