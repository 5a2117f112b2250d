"""Generation configs for the tiny Llama. full/make_settings.py saves what transformers generates with each."""

import json
from pathlib import Path

from support.llama import TINY, Config, random_weights
from support.safetensors_model import write_safetensors

FIXTURE = Path(__file__).parents[1] / "fixtures/settings.json"
PROMPT = [40, 41, 42, 260, 261, 40, 41]
GREEDY: Config = {"do_sample": False, "max_new_tokens": 24, "eos_token_id": 2}
# This many of phi3-long's prompt end four tokens before LongRoPE's threshold.
BEFORE_THRESHOLD = 60


def configs(plain: list[int]) -> dict[str, Config]:
    """`plain` is the reply under GREEDY alone, which each of the others is made to change."""
    other = next(at for at, token in enumerate(plain) if token != plain[0])
    eager = [[plain[:1], 30.0]]
    changes: dict[str, Config] = {
        "repetition_penalty": {"repetition_penalty": 1.3},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 3, "sequence_bias": eager},
        "suppress_tokens": {"suppress_tokens": [plain[other]]},
        "begin_suppress_tokens": {"begin_suppress_tokens": [plain[0]]},
        "bad_words_ids": {"bad_words_ids": [plain[other - 1 : other + 1]]},
        "sequence_bias": {"sequence_bias": [[[plain[0], 70], 30.0], [[70], -1.0]]},
        "min_new_tokens": {"eos_token_id": [2, plain[0]], "sequence_bias": eager, "min_new_tokens": 5},
        "min_length": {"eos_token_id": [2, plain[0]], "sequence_bias": eager, "min_length": len(PROMPT) + 3},
        "max_length": {"max_new_tokens": None, "max_length": len(PROMPT) + 9},
    }
    return {name: GREEDY | change for name, change in changes.items()}


def write_llama(folder: Path, generation: Config) -> Path:
    config = TINY | {"tie_word_embeddings": False}
    write_safetensors(folder, config, random_weights(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
