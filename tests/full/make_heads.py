"""Writes fixtures/heads/ with transformers and llama.cpp's converter. support/heads.py says what they are.

Run from tests/, with full/requirements.txt installed: python -m full.make_heads LLAMA_CPP
"""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from full.make_families import as_json, load, with_gguf
from support.families import Family, family
from support.heads import FIXTURES, KNOWN, Fitted

# In logits. Rounding the matrix to f16 takes a little of it.
MARGIN = 0.04
DEPTH = 3


def fit(name: str, matrix: torch.Tensor, logits: Callable[[], torch.Tensor], wanted: torch.Tensor) -> None:
    def margins() -> torch.Tensor:
        rows = logits()
        return rows.gather(-1, wanted[..., None])[..., 0] - rows.scatter(-1, wanted[..., None], -1e9).amax(-1)

    optimizer = torch.optim.Adam([matrix.requires_grad_()], 3e-3)
    while (found := margins()).min() < MARGIN:
        optimizer.zero_grad()
        torch.autograd.backward((1.5 * MARGIN - found).relu().sum())
        optimizer.step()
    matrix.data = matrix.data.half().float()
    assert margins().min() > MARGIN / 2
    np.save(FIXTURES / f"{name}.npy", matrix.detach().half().numpy())


def make_qwen(folder: Path) -> None:
    """transformers has the head's layer, but does not build the head. It is joined as in vLLM and llama.cpp."""
    case = family("qwen35-multimodal")
    model = load(case, folder).requires_grad_(False)
    text = model.model.language_model
    weights = {name[4:]: torch.tensor(it) for name, it in case.weights().items() if name.startswith("mtp.")}
    layer = qwen3_5.Qwen3_5DecoderLayer(text.config, text.config.layer_types.index("full_attention"))
    layer.load_state_dict({name[9:]: it for name, it in weights.items() if name.startswith("layers.0.")})

    def norm(name: str, x: torch.Tensor) -> Any:
        module = qwen3_5.Qwen3_5RMSNorm(text.config.hidden_size, text.config.rms_norm_eps)
        module.load_state_dict({"weight": weights[f"{name}.weight"]})
        return module(x)

    tokens = torch.tensor([case.prompt + case.continuation[:KNOWN]])
    count = tokens.shape[1] - 2
    hidden = text(tokens[:, :count], use_cache=False).last_hidden_state
    embedded = text.embed_tokens(tokens[:, 1:-1])
    both = torch.cat([norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", hidden)], -1).detach()
    angles = text.rotary_emb(hidden, torch.arange(count).expand(3, 1, -1))
    causal = torch.full((count, count), -torch.inf).triu(1)

    def logits() -> Any:
        x = layer(both @ weights["fc.weight"].T, position_embeddings=angles, attention_mask=causal[None, None])
        return model.lm_head(norm("norm", x))[0, 1 - KNOWN :]

    fit(case.name, weights["fc.weight"], logits, tokens[0, 1 - KNOWN :])


def described_assistant(target: Family, folder: Path) -> Family:
    changes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
    changes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    kinds = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "final_logit_softcapping": None}
    text = {key: value for key, value in target.config.items() if key != "architectures"} | changes | kinds
    config: dict[str, Any] = {
        "model_type": "gemma4_assistant",
        "architectures": ["Gemma4AssistantForCausalLM"],
        "text_config": text,
    }
    config |= {"backbone_hidden_size": target.config["hidden_size"], "tie_word_embeddings": True}
    own = {key: value for key, value in config.items() if key != "model_type"}
    transformers.Gemma4AssistantForCausalLM(transformers.Gemma4AssistantConfig(**own)).save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(folder / "model.safetensors").items())}
    return Family("assistant", config, {}, shapes, [], [], {})


def make_assistant(folder: Path) -> None:
    case = family("gemma4")
    model = load(case, folder / "model").requires_grad_(False)
    described = described_assistant(case, folder / "described")
    assistant = load(described, folder / "assistant").requires_grad_(False)
    tokens = torch.tensor(case.prompt + case.continuation[: KNOWN + DEPTH])
    whole = model.model(tokens[None], use_cache=False, return_shared_kv_states=True)
    # The position of the first token that the assistant takes in, for each draft.
    starts = range(len(case.prompt), len(case.prompt) + KNOWN)
    keys = torch.arange(len(tokens))
    ends = torch.tensor(starts)[:, None]
    seen = {
        "full_attention": keys < ends,
        "sliding_attention": (keys < ends) & (keys >= ends - case.config["sliding_window"]),
    }
    # The drafts side by side, each with the keys that the model has by then.
    assistant.create_attention_masks = lambda *_: {
        kind: torch.where(it, 0, -torch.inf)[None, None] for kind, it in seen.items()
    }

    def logits() -> torch.Tensor:
        hidden, rows = whole.last_hidden_state[:, ends[:, 0] - 1], []
        for depth in range(DEPTH):
            embedded = model.get_input_embeddings()(tokens[ends.T + depth])
            both = torch.cat([embedded, hidden], -1)
            result = assistant(inputs_embeds=both, position_ids=ends.T, shared_kv_states=whole.shared_kv_states)
            hidden = result.last_hidden_state
            rows.append(result.logits[0])
        return torch.stack(rows, 1)

    fit("assistant", assistant.pre_projection.weight, logits, tokens[ends + 1 + torch.arange(DEPTH)])
    fitted = Fitted(**asdict(described), matrix="pre_projection.weight")
    check_with_generate(model, load(fitted, folder / "fitted"), case)
    fitted = replace(fitted, gguf_metadata=with_gguf(fitted, folder).gguf_metadata)
    (FIXTURES / "assistant.json").write_text(as_json(asdict(fitted)) + "\n")


def check_with_generate(model: Any, assistant: Any, case: Family) -> None:
    """transformers' own assisted generation must accept every draft."""

    def within_window(_module: Any, _args: Any, inputs: dict[str, Any]) -> None:
        """transformers lets the assistant see one key more than the model does."""
        states = inputs["shared_kv_states"]
        last = [it[:, :, -case.config["sliding_window"] :] for it in states["sliding_attention"]]
        inputs["shared_kv_states"] = states | {"sliding_attention": last}

    steps: list[None] = []
    assistant.register_forward_pre_hook(within_window, with_kwargs=True)
    model.register_forward_hook(lambda *_: steps.append(None))
    assistant.generation_config.update(num_assistant_tokens=DEPTH, num_assistant_tokens_schedule="constant")
    count = 1 + 5 * (DEPTH + 1)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "assistant_model": assistant}
    assert model.generate(torch.tensor([case.prompt]), **settings)[0, -count:].tolist() == case.continuation[:count]
    assert len(steps) == 1 + 5, len(steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make_qwen(Path(temporary, "qwen"))
        make_assistant(Path(temporary))
