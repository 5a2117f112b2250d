"""Pretrained models for the references."""

from pathlib import Path

from huggingface_hub import hf_hub_download

TEXT_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]


def download(repository: str, *files: str) -> Path:
    """The folder with `files` and TEXT_FILES. They are asked for by name, since not every mirror lists folders."""
    config, *_ = [hf_hub_download(repository, file) for file in [*TEXT_FILES, *files]]
    return Path(config).parent
