"""Real vectors of real text: WordNet's definitions, as onnxruntime embeds them with all-MiniLM-L6-v2."""

import random
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 32


def definitions(wordnet: Path, count: int) -> list[str]:
    """Distinct ones, in a fixed random order. Each follows its entry's bar, and examples follow it in quotes."""
    lines = (line for file in wordnet.glob("data.*") for line in file.read_text().splitlines())
    texts = {line.partition("| ")[2].partition('; "')[0].strip() for line in lines}
    return random.Random(0).sample(sorted(texts - {""}), count)


def embed(texts: list[str]) -> NDArray[np.float32]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    lengths = [len(tokenizer.encode(text)) for text in texts]
    tokenizer.enable_padding()
    vectors = np.empty((len(texts), 384), np.float32)
    # Texts of like lengths need little padding.
    for batch in np.array_split(np.argsort(lengths), len(texts) // BATCH):
        encoded = tokenizer.encode_batch([texts[index] for index in batch])
        ids = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        states, *_ = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        vectors[batch] = (states * mask[..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def load(wordnet: Path, count: int, cache: Path) -> NDArray[np.float32]:
    """Embedding takes some minutes, so they are kept."""
    file = cache / f"wordnet-{count}.npy"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.save(file, embed(definitions(wordnet, count)))
    return np.asarray(np.load(file), np.float32)
