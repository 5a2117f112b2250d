"""openai/whisper-tiny, and a random Whisper whose window is five seconds."""

import json
import re
from pathlib import Path

from support.audio import Case
from support.hub import download
from support.llama import Config

END, FIRST_TIMESTAMP = 301, 311
NAMES = "end start en de translate transcribe lm previous nospeech notimestamps"
MARKS = [f"<|{it}|>" for it in NAMES.split()]
IDS = {"eos_token_id": END, "bos_token_id": END, "pad_token_id": END, "decoder_start_token_id": 302}
TINY: Config = {"model_type": "whisper", "d_model": 32, "vocab_size": 562, "vocabulary": 562} | IDS
TINY |= {"max_source_positions": 250, "max_target_positions": 200, "encoder_attention_heads": 2}
TINY |= {"decoder_attention_heads": 4, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48}
TINY |= {"decoder_ffn_dim": 48, "begin_suppress_tokens": None}
GENERATION: Config = IDS | {"no_timestamps_token_id": 310, "prev_sot_token_id": 308, "max_length": 200}
GENERATION |= {"is_multilingual": True, "lang_to_id": {"<|en|>": 303, "<|de|>": 304}, "max_initial_timestamp_index": 5}
GENERATION |= {"task_to_id": {"translate": 305, "transcribe": 306}, "alignment_heads": [[0, 3], [1, 0], [1, 2]]}
GENERATION |= {"suppress_tokens": [*range(3), *range(97, 259), *range(302, 311)], "begin_suppress_tokens": [END]}


def real_whisper() -> Path:
    return download("openai/whisper-tiny", "model.safetensors", "generation_config.json")


def write_whisper(folder: Path, case: Case, **changes: object) -> Path:
    """`changes` are to its generation config."""
    (case.write(folder) / "generation_config.json").write_text(json.dumps(GENERATION | changes))
    return folder


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
