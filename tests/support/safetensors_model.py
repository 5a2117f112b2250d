"""Writes a Llama as transformers does."""

import json
from pathlib import Path

from safetensors.numpy import save_file

from support.llama import Config, Weights
from support.vocabulary import write_text_files


def write_safetensors(folder: Path, config: Config, weights: Weights, shards: int = 1) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_text_files(folder)
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder
    homes = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(weights)}
    for shard in set(homes.values()):
        save_file({name: weights[name] for name, home in homes.items() if home == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder
