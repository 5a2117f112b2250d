"""A real voice of Piper, and a toy one whose sound tells what it was fed."""

import json
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download

from support.graphs import parse

VOICES = "rhasspy/piper-voices"
LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Each id is one sample, and the speaker and the scales follow. The last is the loudest, so the others keep their size.
TOY = """(int64[1, n] input, int64[1] input_lengths, float[3] scales, int64[1] sid) => (float[m] output) {
    flat = Constant<value_ints = [-1]>()
    ids = Reshape(input, flat)
    integers = Concat<axis = 0>(ids, input_lengths, sid)
    numbers = Cast<to = 1>(integers)
    loudest = Constant<value_floats = [1000.0]>()
    output = Concat<axis = 0>(numbers, scales, loudest)
}"""


def real_voice() -> Path:
    hf_hub_download(VOICES, f"{LJSPEECH}.json")
    return Path(hf_hub_download(VOICES, LJSPEECH))


def write_toy_voice(path: Path, **changes: object) -> Path:
    symbols = "_^$ !,.?:;abcdefghijklmnopqrstuvwxyzəʊˈˌːɜɪɡ\u0327"
    config = {"audio": {"sample_rate": 24000}, "espeak": {"voice": "en"}, "speaker_id_map": {"ann": 0, "p7": 7}}
    config |= {"inference": {"noise_scale": 20, "length_scale": 40, "noise_w": 60}}
    config |= {"phoneme_id_map": {symbol: [id] for id, symbol in enumerate([*symbols, "aɪ"])}}
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(parse(TOY), path)
    Path(f"{path}.json").write_text(json.dumps(config | changes))
    return path
