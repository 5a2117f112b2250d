"""Writes fixtures/families/ with transformers and llama.cpp's converter.

Run from tests/, with full/requirements.txt installed: python -m full.make_families LLAMA_CPP [CASE...]
LLAMA_CPP is the folder with convert_hf_to_gguf.py, which make_forms.sh unpacks.
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import load_file

from full.converter import convert, metadata, recorded
from full.family_configs import CONFIGS, NOT_IN_GGUF
from full.more_family_configs import MORE_CONFIGS
from support.families import COLUMNS, FIXTURES, Family
from support.families_gguf import write_family_gguf
from support.llama import Config, error

# The prompt is longer than every window, and than one chunk of 64 tokens.
PROMPT, CONTINUATION = 70, 104
# Each of these must move the logits by far more than the tests allow, in every model that has the key.
OTHERWISE: Config = {
    "sliding_window": 21,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "query_pre_attn_scalar": 30,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 7000.0,
    "factor": 6.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "llama_4_scaling_beta": 0.1,
    "norm_topk_prob": False,
    "no_rope_layers": [1] * 5,
    "rms_norm_eps": 1e-6,
    "norm_eps": 1e-6,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "layer_norm_epsilon": 1e-5,
    "scale_attn_by_inverse_layer_idx": False,
    "swiglu_limit": 9.0,
    "swiglu_alpha": 1.702,
    "truncate": True,
    "routed_scaling_factor": 1.0,
    "topk_group": 4,
    "mscale_all_dim": 0.2,
    "swiglu_limits": None,
    "swiglu_limits_shared": None,
    "attention_value_scale": 1.0,
    "attention_chunk_size": 1000,
    "floor_scale": 8192,
}
# Published configs have these keys too, to no effect.
INERT = {"qwen2": "sliding_window", "phi3": "sliding_window", "phi3-long": "sliding_window"}
INERT |= {"more-mimo2": "sliding_window rope_theta", "more-deepseek4": "norm_topk_prob"}
INERT |= {"granitehybrid": "rope_theta", "granitehybrid-experts": "rope_theta"}
DEEPSEEK_V4_NAMES = {"^model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}


def described(case: str, folder: Path) -> Family:
    """With the tensors and the config that `save_pretrained` writes."""
    config = (CONFIGS | MORE_CONFIGS)[case]
    (folder / "config.json").write_text(json.dumps(config))
    model_class(config)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(folder / "model.safetensors").items())}
    if "quantization_config" in config:
        shapes = in_mxfp4(shapes)
    if case == "more-deepseek4":
        # As published, and as the converter needs them.
        for old, new in DEEPSEEK_V4_NAMES.items():
            shapes = {re.sub(old, new, name): shape for name, shape in shapes.items()}
    resaved = json.loads((folder / "config.json").read_text())
    return Family(case, config, resaved, shapes | unused_tensors(case, shapes), [], [], {})


def in_mxfp4(shapes: dict[str, list[int]]) -> dict[str, list[int]]:
    """As OpenAI publishes gpt-oss's experts."""
    packed = {}
    for name, shape in shapes.items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = shape
            packed[f"{name}_blocks"] = [experts, outputs, inputs // 32, 16]
            packed[f"{name}_scales"] = [experts, outputs, inputs // 32]
        else:
            packed[name] = shape
    return packed


def unused_tensors(case: str, shapes: dict[str, list[int]]) -> dict[str, list[int]]:
    """What published checkpoints have, and transformers neither reads nor writes."""

    def layer(index: int) -> dict[str, list[int]]:
        prefix = f"model.language_model.layers.{index}."
        return {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}

    if case == "qwen35-multimodal":
        width = CONFIGS[case]["text_config"]["hidden_size"]
        norms = {f"mtp.{name}.weight": [width] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        return norms | {"mtp.fc.weight": [width, 2 * width]} | {f"mtp.layers.0.{k}": v for k, v in layer(3).items()}
    if case == "gemma4-multimodal":
        # The layers that take another's keys and values still have projections for them.
        return {f"model.language_model.layers.{it + 3}.{k}": v for it in range(3) for k, v in layer(it).items()}
    return {}


def model_class(config: Config) -> Any:
    return getattr(transformers, config["architectures"][0])


def load(family: Family, folder: Path) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if "quantization_config" in family.config:
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, report = model_class(family.config).from_pretrained(family.write(folder), **options)
    assert not any(report.values()), report
    return model.float()


def logits(model: Any, family: Family) -> NDArray[Any]:
    """From one pass over the whole text, with no cache."""
    rows = model(torch.tensor([family.prompt + family.continuation]), use_cache=False).logits[0]
    return np.asarray(rows[PROMPT - 1 : -1])


def continued(model: Any, family: Family) -> Family:
    """With the first random prompt whose continuation is varied and has no near tie."""
    for seed in range(50):
        prompt = np.random.RandomState(seed).randint(3, 301, PROMPT).tolist()
        settings = {"max_new_tokens": CONTINUATION, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
        result = model.generate(torch.tensor([prompt]), **settings, output_logits=True, return_dict_in_generate=True)
        rows = torch.cat(result.logits).numpy()
        family = replace(family, prompt=prompt, continuation=rows.argmax(-1).tolist())
        second, first = np.sort(rows)[:, -2:].T
        if (first - second).min() > 1e-3 and len(set(family.continuation)) >= 25:
            noise = error(rows[:, COLUMNS], logits(model, family)[:, COLUMNS])
            assert noise < 2e-5, f"transformers differs from itself by {noise}"
            return family
    raise AssertionError("no prompt will do")


def variations(config: Config) -> Iterator[tuple[str, Config]]:
    for key, value in config.items():
        if isinstance(value, dict) and key != "vision_config":
            yield from ((inner, config | {key: varied}) for inner, varied in variations(value))
        elif value is not None and OTHERWISE.get(key, value) != value:
            yield key, config | {key: OTHERWISE[key]}


def check_sensitivity(family: Family, want: NDArray[Any], folder: Path) -> None:
    for key, config in variations(family.config):
        change = error(logits(load(replace(family, config=config), folder), family)[:, COLUMNS], want[:, COLUMNS])
        assert change > 1e-3 or key in INERT.get(family.name, "").split(), f"{key} moves the logits by only {change}"


def with_gguf(family: Family, folder: Path) -> Family:
    theirs = convert(family.write(folder), mmproj=False, mtp="mtp.fc.weight" in family.shapes)
    family = replace(family, gguf_metadata=metadata(theirs))
    if family.name in MORE_CONFIGS:
        family = replace(family, gguf_origins=recorded(theirs, family.weights())["tensors"])
    ours = gguf.GGUFReader(write_family_gguf(folder / "written.gguf", family))
    assert metadata(ours) == metadata(theirs)
    got, want = ({tensor.name: tensor.data for tensor in file.tensors} for file in (ours, theirs))
    assert got.keys() == want.keys(), got.keys() ^ want.keys()
    for name in want:
        # Only torch's and numpy's exponentials may differ, by a rounding.
        np.testing.assert_allclose(got[name], want[name], 3e-7 * name.endswith("ssm_a"), err_msg=name, strict=True)
    return family


def as_json(value: Any, depth: int = 2) -> str:
    """One line for each key of a config, and for each tensor."""
    if not (depth and value and isinstance(value, dict)):
        return json.dumps(value, separators=(",", ":"))
    return "{\n" + ",\n".join(f'"{key}":{as_json(it, depth - 1)}' for key, it in value.items()) + "\n}"


def make(case: str, folder: Path) -> None:
    family = described(case, folder)
    model = load(family, folder / "first")
    family = continued(model, family)
    want = logits(model, family)
    assert error(logits(load(replace(family, config=family.resaved_config), folder / "resaved"), family), want) == 0
    check_sensitivity(family, want, folder / "varied")
    if case not in NOT_IN_GGUF:
        family = with_gguf(family, folder / "source")
    fields = {key: value for key, value in asdict(family).items() if key != "name" and (value or key != "gguf_origins")}
    (FIXTURES / f"{case}.json").write_text(as_json(fields) + "\n")
    np.save(FIXTURES / f"{case}.npy", want[:, COLUMNS])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case in sys.argv[2:] or CONFIGS | MORE_CONFIGS:
        print(case)
        with tempfile.TemporaryDirectory() as folder:
            make(case, Path(folder))
