"""Writes Whisper's part of fixtures/audio/: sentences of espeak-ng, and what transformers makes of them with
openai/whisper-tiny and of other sound with a tiny random model.

Run from tests/, with full/requirements.txt, espeak-ng and ffmpeg installed: python -m full.make_whisper
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from full.audio_shapes import save
from full.make_families import as_json
from support.audio import FIXTURES, Case
from support.sound import RATE, babble, decoded, ffmpeg, spoken, wav
from support.whisper import GENERATION, MARKS, TINY, real_whisper, write_whisper

SENTENCES = {
    "english": ("en-us", "We are going to the park today. Please bring some water with you."),
    "german": ("de", "Guten Morgen. Ich habe heute keine Zeit, aber morgen komme ich."),
}


def heard(model: Any, features: Any, **options: Any) -> dict[str, Any]:
    """The tokens of the first window, and if they are timed, where each ends."""
    is_timed = options["return_timestamps"]
    options |= {
        "return_token_timestamps": is_timed,
        "return_dict_in_generate": True,
        "force_unique_generate_call": True,
    }
    result = model.generate(**features, **options)
    tokens, marks = result["sequences"][0].tolist(), model.generation_config
    assert tokens[-1] == marks.eos_token_id, "it did not end"
    start = tokens.index(marks.decoder_start_token_id)
    first = start + 4 - is_timed
    ends = [round(it, 2) for it in result["token_timestamps"][0, first:-1].tolist()] if is_timed else []
    [language] = [mark[2:-2] for mark, token in marks.lang_to_id.items() if token == tokens[start + 1]]
    return {"language": language, "tokens": tokens[first:-1], "ends": ends}


def ways(model: Any, features: Any, **more: Any) -> dict[str, Any]:
    usual = {"return_timestamps": True, "task": "transcribe"}
    all_ = {"timed": {}, "translated": {"task": "translate"}} | more
    return {name: heard(model, features, **(usual | it)) for name, it in all_.items()}


def load(folder: Path) -> Any:
    return transformers.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")


def make_real() -> None:
    model, made = load(real_whisper()), {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_whisper())
    for name, (voice, text) in SENTENCES.items():
        file = ffmpeg(
            wav(spoken(text, voice)), "-sample_fmt s16 -compression_level 12 -metadata_header_padding 0 -f flac"
        )
        (FIXTURES / f"{name}.flac").write_bytes(file)
        options = {"sampling_rate": RATE, "return_tensors": "pt", "return_attention_mask": True}
        features = transformers.WhisperFeatureExtractor()(decoded(file), **options)
        made[name] = ways(model, features, plain={"return_timestamps": False})
        for it in made[name].values():
            it["text"] = tokenizer.decode(it["tokens"], skip_special_tokens=True).strip()
    (FIXTURES / "whisper-tiny.json").write_text(as_json(made) + "\n")


def make_random(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(TINY))
    state = transformers.WhisperForConditionalGeneration(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    shapes = {name: list(it.shape) for name, it in state.items() if name != "proj_out.weight"}
    case = Case(
        "whisper", TINY, {}, MARKS, shapes, {}, {"lengths": [47000, 80000], "prompt": "the capital of France"}, None
    )
    model, tokenizer, made = load(write_whisper(folder / "model", case)), case.tokenizer(), []
    prompt = torch.tensor([GENERATION["prev_sot_token_id"], *tokenizer.encode(" " + case.given["prompt"]).ids])
    for length in case.given["lengths"]:
        options = {"sampling_rate": RATE, "return_tensors": "pt", "return_attention_mask": True}
        features = transformers.WhisperFeatureExtractor(chunk_length=5)(babble(length), **options)
        all_ = ways(model, features, prompted={"prompt_ids": prompt, "language": "en"})
        made.append({name: it["tokens"] for name, it in all_.items()})
    save(replace(case, made=made))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        make_random(Path(folder))
    make_real()
