"""Text to speech with Piper's voices. test_voices.py has the graph alone."""

import json
import re
import shutil
from base64 import b64decode
from pathlib import Path

import numpy as np
import onnxruntime
import openai
import pytest

from support.browser import run
from support.piper import LJSPEECH, VOICES, real_voice, write_toy_voice
from support.projects import MODULES
from support.serve import serving
from support.sound import decoded, wav
from support.whisper import real_whisper, words_of

CPU = ["--backend", "cpu"]
TEXT = "Good morning, my friend. How are you?"


def heard(lanecast, file):
    (lanecast.folder / "heard.wav").write_bytes(file)
    return words_of(lanecast.output("transcribe", real_whisper(), "heard.wav", *CPU))


def speech(url, text="", voice="alloy", **more):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    return client.audio.speech.create(
        model="any", input=text, voice=voice, response_format="pcm", extra_body=more
    ).content


def fed(voice, pcm):
    """For each sentence that the toy voice said: its phonemes, its speaker and its scales."""
    symbols = list(json.loads(Path(f"{voice}.json").read_text())["phoneme_id_map"])
    numbers = np.rint(np.frombuffer(pcm, "<i2") / (0.95 * 32767) * 1000).astype(int)
    sentences = []
    for *ids, length, speaker, noise, pace, pace_noise, _ in np.split(numbers, np.flatnonzero(numbers == 1000) + 1)[
        :-1
    ]:
        assert length == len(ids)
        assert (ids[:1], set(ids[1::2]), ids[-1:]) == ([1], {0}, [2])
        sentences.append(("|".join(symbols[id] for id in ids[2:-1:2]), speaker, [noise, pace, pace_noise]))
    return sentences


def said(voice, pcm):
    return [phonemes.replace("|", "") for phonemes, _, _ in fed(voice, pcm)]


def test_a_voice_by_its_name_is_understood(lanecast, server, site):
    (site / VOICES / LJSPEECH).parent.mkdir(parents=True)
    for ending in ["", ".json"]:
        (site / VOICES / f"{LJSPEECH}{ending}").symlink_to(f"{real_voice()}{ending}")
    write_toy_voice(site / VOICES / "en/en_GB/cori/high/en_GB-cori-high.onnx")
    lanecast.env["HF_ENDPOINT"] = server.url
    lanecast.output("speak", f"{VOICES}:en_US-ljspeech-medium", *CPU, "--text", TEXT, "--seed", 1, "--out", "said.wav")
    assert heard(lanecast, (lanecast.folder / "said.wav").read_bytes()) == words_of(TEXT)


def test_the_sound_is_onnxruntime_s_at_24_khz_and_a_seed_repeats_it():
    phonemes = "ɡˈʊd dˈeɪ."
    known = json.loads(Path(f"{real_voice()}.json").read_text())["phoneme_id_map"]
    ids = [it for phoneme in f"^{phonemes}" for it in known[phoneme] + known["_"]] + known["$"]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 0.8, 0])}
    sound = onnxruntime.InferenceSession(real_voice()).run(None, feeds)[0].ravel()
    want = decoded(wav(0.95 * sound / np.abs(sound).max(), 22050), 24000)
    with serving(real_voice(), *CPU) as url:
        got = np.frombuffer(speech(url, phonemes=phonemes, temperature=0, speed=1.25), "<i2") / 32767
        first, other, again = (speech(url, phonemes=phonemes, seed=seed) for seed in [1, 2, 1])
    assert abs(len(got) - len(want)) <= 1
    # Two resamplers may be a part of a sample apart, so the spectra are compared.
    spectra = [np.abs(np.fft.rfft(it[: len(want) - 1])) for it in (got, want)]
    assert np.linalg.norm(spectra[0] - spectra[1]) < 0.01 * np.linalg.norm(spectra[1])
    assert first == again != other


def test_what_a_voice_is_fed(site):
    voice = write_toy_voice(site / "toy.onnx", vowel_clusters=[["a", "ɪ"]])
    with serving(voice, *CPU) as url:
        assert said(voice, speech(url, "Hello, bird! Go?\n\nGo")) == ["həlˈəʊ, bˈɜːd!", "ɡˈəʊ?", "ɡˈəʊ."]
        # Its letters are spelled, and not taken for eSpeak's own code of phonemes.
        assert said(voice, speech(url, "[[h]]")) != said(voice, speech(url, phonemes="h."))
        assert fed(voice, speech(url, phonemes="ç(en)aɪ#$a")) == [("c|\u0327|aɪ|a", 0, [20, 40, 60])]
        assert fed(voice, speech(url, voice="p7", phonemes="a", speed=2, temperature=0.5)) == [("a", 7, [10, 20, 30])]
        long = "ab " * 300 + "c" * 900
        parts = said(voice, speech(url, phonemes=long))
        assert max(map(len, parts)) == 400
        assert "".join(parts).replace(" ", "") == long.replace(" ", "")
        for cause, request in {
            "default, ann, p7": {"voice": "bob"},
            "recording": {"voice": "data:;base64,AAAA"},
            "speed": {"speed": 0},
            "language": {"language": "de"},
            "no text": {"text": " … "},
            "limit is 4096": {"text": "a" * 4097},
        }.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                speech(url, **({"text": "a"} | request))


def test_what_is_missing_is_named(lanecast, site):
    def fails(code, cause, **changes):
        voice = write_toy_voice(site / "toy.onnx", **changes)
        lanecast.fails(code, cause, "speak", voice, *CPU, "--text", "a", "--out", "said.wav")

    fails("INVALID_MODEL", "voice", espeak={"voice": "--path=/"})
    fails("IO", "espeak-ng failed for the voice nowhere", espeak={"voice": "nowhere"})
    fails("UNSUPPORTED_ARCHITECTURE", "pinyin", phoneme_type="pinyin")
    fails("INVALID_MODEL", r"no \^", phoneme_id_map={})
    lanecast.env["PATH"] = ""
    fails("NOT_FOUND", "eSpeak NG")
    assert not (lanecast.folder / "said.wav").exists()

    voice = write_toy_voice(site / "toy.onnx", phoneme_type="text")
    lanecast.output("speak", voice, *CPU, "--text", "Ab, c. D", "--speaker", "p7", "--out", "said.wav")
    assert said(voice, (lanecast.folder / "said.wav").read_bytes()[44:]) == ["ab, c.", "d"]
    Path(f"{voice}.json").unlink()
    lanecast.fails("NOT_FOUND", "toy.onnx.json", "speak", voice, *CPU, "--text", "a", "--out", "said.wav")


def test_in_a_page_with_the_phonemizer_package(lanecast, page, site):
    for ending in ["", ".json"]:
        (site / f"voice.onnx{ending}").symlink_to(f"{real_voice()}{ending}")
    toy = write_toy_voice(site / "toy.onnx")
    shutil.copy(MODULES / "phonemizer/dist/phonemizer.js", site)
    script = """
    const { phonemize } = await import('/phonemizer.js');
    const bytes = async (model, request) =>
      new Uint8Array(await (await model.audio.speech.create(request)).arrayBuffer()).toBase64();
    const real = await load('/voice.onnx', { backend: 'cpu', phonemize });
    const mute = await loadOnGpu('/toy.onnx');
    return [
      await bytes(real, { input: text, seed: 1 }),
      await bytes(mute, { input: '', phonemes: 'ab', voice: 'p7', response_format: 'pcm' }),
      await failure(bytes(mute, { input: 'a' })),
    ];
    """
    spoken, given, missing = run(page, script, text=TEXT)
    assert heard(lanecast, b64decode(spoken)) == words_of(TEXT)
    assert fed(toy, b64decode(given)) == [("a|b", 7, [20, 40, 60])]
    assert re.match("NOT_FOUND: .*eSpeak NG.*'phonemizer'", missing)


IN_NODE = """
import { load } from 'lanecast';
const model = await load(process.argv[2]);
const speak = () => model.audio.speech.create({ input: '-v Hello, bird!', response_format: 'pcm' });
const sound = Buffer.from(await (await speak()).arrayBuffer()).toString('base64');
process.env.PATH = '/nowhere';
console.log('%j', [sound, await speak().catch(({ code, message }) => `${code}: ${message}`)]);
await model.dispose();
"""


def test_node_runs_the_program(project, site):
    project.write({"speak.js": IN_NODE})
    sound, missing = json.loads(project.run("node", "speak.js", voice := write_toy_voice(site / "toy.onnx")))
    assert said(voice, b64decode(sound)) == ["vˈiː həlˈəʊ, bˈɜːd!"]
    assert re.match("NOT_FOUND: .*espeak-ng", missing)
