"""Audio encoders against what transformers or libmtmd made of tiny ones, and recordings in a chat."""

import json
from dataclasses import replace

import numpy as np
import openai
import pytest

from support.audio import case, recordings
from support.browser import run
from support.families import family
from support.families_gguf import write_family_gguf
from support.marks import only_full
from support.recorded import TOKENS, digest, whole_error
from support.serve import serving
from support.sound import RATE, babble, base64, ffmpeg, wav
from support.vision import images

CPU = ["--backend", "cpu"]
EXACT = ["--temperature", 0, "--max-tokens", TOKENS, "--ignore-eos", "--kv-cache", "f32"]
WITH_DECODERS = ["qwen2a", "voxtral", "qwen3a", "gemma4a", "gemma4ua"]
WITH_DECODERS += ["audioflamingo", "musicflamingo", "glma", "granite_speech", "qwen25o"]
BY_LIBMTMD = ["ultravox", "lfm2a", "mimo_audio"]
FORMS = [(name, form) for name in WITH_DECODERS for form in ["safetensors", "gguf"]]
FORMS += [("parakeet", "safetensors"), *((name, "gguf") for name in ["nemotron", "meralion", *BY_LIBMTMD])]
FORMS.remove(("musicflamingo", "gguf"))
# These differ from Qwen2-Audio and Voxtral in no kernel.
ALIKE = ["audioflamingo", "glma", "meralion"]
RUNS = [(*it, "cpu") for it in FORMS] + [only_full("musicflamingo", "safetensors", "gpu")]
RUNS += [
    only_full(name, form, "gpu") if name in ALIKE else (name, form, "gpu") for name, form in FORMS if form == "gguf"
]


@pytest.fixture
def qwen(site):
    return case("qwen3a").write(site / "qwen")


@pytest.mark.parametrize(("name", "form", "backend"), RUNS)
def test_embeddings_and_the_logits_that_follow(lanecast, name, form, backend):
    tiny, folder = case(name), lanecast.folder / "model"
    model, want = tiny.write(folder) if form == "safetensors" else tiny.write_gguf(folder), tiny.expected()
    encoder = folder / "mmproj.gguf" if form == "gguf" else model
    for index, length in enumerate(tiny.given["lengths"]):
        options = [*recordings(lanecast.folder, [length], rate=tiny.given.get("rate", RATE)), "--backend", backend]
        got = lanecast.encode(encoder, *options, "--kv-cache", "f32")
        assert whole_error(digest(got), want[str(index)]) < (5e-3 if name in BY_LIBMTMD else 1e-3)
    if name in WITH_DECODERS:
        prompt = tiny.given["prompt"]
        assert lanecast.json("tokenize", model, "--text", prompt, *options[:2]) == tiny.made["tokens"]
        reply = lanecast.json("complete", model, "--prompt", prompt, *options, *EXACT, "--logits", "logits.npy")
        assert reply["tokens"] == tiny.made["continuation"]
        assert whole_error(digest(np.load(lanecast.folder / "logits.npy")), want["logits"]) < 1e-3


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_an_image_and_a_recording_in_one_prompt_of_qwen_omni(lanecast, form):
    tiny, folder = case("qwen25o"), lanecast.folder / "model"
    model = tiny.write(folder) if form == "safetensors" else tiny.write_gguf(folder)
    files = [*images(lanecast.folder, [tiny.given["image"]]), *recordings(lanecast.folder, tiny.given["lengths"][:1])]
    lanecast.json("complete", model, "--prompt", tiny.given["both"], *files, *CPU, *EXACT, "--logits", "logits.npy")
    assert whole_error(digest(np.load(lanecast.folder / "logits.npy")), tiny.expected()["both"]) < 1e-3


def test_meralions_embeddings_are_scaled_as_the_tokens_of_its_gemma(lanecast):
    tiny = case("meralion")
    tiny.write_gguf(lanecast.folder)
    model = write_family_gguf(lanecast.folder / "model.gguf", family("gemma2"))
    options = [*recordings(lanecast.folder, tiny.given["lengths"]), *CPU, *EXACT, "--logits", "logits.npy"]
    lanecast.json("complete", model, "--prompt", "<SpeechHere> is", *options)
    assert whole_error(digest(np.load(lanecast.folder / "logits.npy")[:1]), tiny.expected()["logits"]) < 1e-3


def test_granite_speech_is_not_heard_without_the_adapter_that_it_needs(lanecast):
    tiny = case("granite_speech")
    model = replace(tiny, config=tiny.config | {"has_lora_adapter": True}).write(lanecast.folder / "model")
    sound = [*recordings(lanecast.folder, [4000]), *CPU]
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "has_lora_adapter", "encode", model, "--out", "out.npy", *sound)


# For 1, 161 and 700 samples, by the formulas of transformers' processors. But those give Gemma 4 and Parakeet no frame
# for a single sample, where lanecast pads it to one.
SHORTEST = {
    "qwen2a": [0, 0, 1],
    "qwen3a": [7, 7, 7],
    "gemma4a": [1, 1, 1],
    "gemma4ua": [1, 1, 2],
    "parakeet": [1, 1, 1],
}


@pytest.mark.parametrize("name", SHORTEST)
def test_the_shortest_recordings_and_one_of_several_pieces(lanecast, name):
    model = case(name).write(lanecast.folder / "model")
    for length, tokens in zip([1, 161, 700], SHORTEST[name], strict=True):
        sound = [*recordings(lanecast.folder, [length]), *CPU]
        if tokens:
            got = lanecast.encode(model, *sound)
            assert (len(got), np.isfinite(got).all()) == (tokens, True)
        else:
            lanecast.fails("INVALID_AUDIO", "too few for a token", "encode", model, "--out", "out.npy", *sound)
    short, long = (lanecast.encode(model, *recordings(lanecast.folder, [it]), *CPU) for it in [160000, 640000])
    assert abs(len(long) - 4 * len(short)) <= 4
    assert np.isfinite(long).all()


def test_what_does_not_go_together(lanecast, tiny, qwen):
    sound, ask = [*recordings(lanecast.folder, [150000]), *CPU], ["--prompt", "hi"]
    lanecast.fails("INVALID_ARGUMENT", "takes no audio", "chat", tiny, *ask, *sound)
    lanecast.fails("INVALID_ARGUMENT", "takes no images", "chat", qwen, *ask, *images(lanecast.folder, [[9, 9]]))
    lanecast.fails("CONTEXT_OVERFLOW", "tokens", "chat", qwen, *ask, "--context", 100, *sound)
    lanecast.fails("INVALID_AUDIO", "audio 2: ", "chat", qwen, *ask, *sound, "--audio", qwen / "config.json")
    lanecast.fails("NOT_FOUND", "absent", "chat", qwen, *ask, "--audio", "absent")


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"clip.audio.projector_type": "ear"}, "UNSUPPORTED_ARCHITECTURE", "encoder ear"),
        ({"clip.audio.attention.head_count": 5}, "INVALID_MODEL", "heads"),
        ({"clip.audio.num_mel_bins": 0}, "INVALID_MODEL", "num_mel_bins: it is 0"),
        ({"clip.audio.num_mel_bins": 80}, "INVALID_MODEL", "conv_out"),
    ],
    ids=str,
)
def test_a_damaged_mmproj(lanecast, changes, code, cause):
    model = case("qwen3a").write_gguf(lanecast.folder, **changes)
    lanecast.fails(code, cause, "chat", model, "--prompt", "hi", *recordings(lanecast.folder, [5000]))


@pytest.mark.parametrize(
    ("name", "key", "value", "code"),
    [
        ("qwen3a", "n_window", 100, "UNSUPPORTED_ARCHITECTURE"),
        ("voxtral", "activation_function", "relu", "UNSUPPORTED_ARCHITECTURE"),
        ("gemma4a", "attention_context_right", 1, "UNSUPPORTED_ARCHITECTURE"),
        ("gemma4a", "rms_norm_eps", "small", "INVALID_MODEL"),
        ("parakeet", "scale_input", 0, "INVALID_MODEL"),
    ],
)
def test_a_key_that_the_graph_cannot_follow_is_named(lanecast, name, key, value, code):
    model = case(name).write(lanecast.folder / "model")
    config = json.loads((model / "config.json").read_text())
    config["encoder_config" if name == "parakeet" else "audio_config"][key] = value
    (model / "config.json").write_text(json.dumps(config))
    lanecast.fails(code, key, "encode", model, "--out", "out.npy", *recordings(lanecast.folder, [5000]), *CPU)


def test_a_chat_with_an_image_and_a_recording(lanecast):
    model = case("gemma4a").write(lanecast.folder / "model")
    files = [*images(lanecast.folder, [[40, 60]]), *recordings(lanecast.folder, [9000])]
    prompt = "<|im_start|>user\n<|image|><|audio|>what<|im_end|>\n<|im_start|>assistant\n"
    want = lanecast.json("complete", model, "--prompt", prompt, *files, *EXACT, *CPU)
    assert lanecast.json("chat", model, "--prompt", "what", *files, *EXACT, *CPU) == want


def test_input_audio_through_the_server(lanecast, qwen):
    want = lanecast.json("chat", qwen, "--prompt", "what", *recordings(lanecast.folder, [30000]), *EXACT, *CPU)
    with serving(qwen, "--kv-cache", "f32", *CPU) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create

        def ask(data):
            content = [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]
            messages = [{"role": "user", "content": [*content, {"type": "text", "text": "what"}]}]
            return create(
                model="", messages=messages, temperature=0, max_tokens=TOKENS, extra_body={"ignore_eos": True}
            )

        first, again, other = (ask(base64(wav(it))) for it in [babble(30000), babble(30000), babble(30000)[::-1]])
        assert first.choices[0].message.content == again.choices[0].message.content == want["text"]
        assert again.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 8
        assert other.usage.prompt_tokens_details.cached_tokens < 12
        for data, cause in [("no base64!", "base64"), (base64(b"no sound"), "is not WAV")]:
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(data)


@pytest.mark.parametrize("name", ["qwen3a", *map(only_full, ["gemma4a", "voxtral", "lfm2a"])])
def test_a_page_answers_as_the_binary_does(lanecast, page, site, name):
    model, sound = case(name).write_gguf(site / "m"), recordings(site, [9000])
    (site / "9000.flac").write_bytes(ffmpeg(wav(babble(9000)), "-f flac"))
    script = """
    const model = await loadOnGpu('/m/model.gguf', { kvCache: 'f32', mmproj: '/m/mmproj.gguf' });
    const { createLanecast } = await import('/app/lanecast/ai/index.js');
    const [bytes, flac] = [await (await fetch('/9000.wav')).bytes(), await (await fetch('/9000.flac')).blob()];
    const [what, texts] = [{ type: 'text', text: 'what' }, []];
    for (const data of [bytes.toBase64(), flac, new Float32Array(bytes.slice(44).buffer)]) {
      const request = ask([{ type: 'input_audio', input_audio: { data } }, what], { max_tokens: 6 });
      texts.push((await model.chat.completions.create(request)).choices[0].message.content);
    }
    const prompt = [{ role: 'user', content: [{ type: 'file', mediaType: 'audio/wav', data: bytes }, what] }];
    const reply = await createLanecast()(model).doGenerate({ prompt, temperature: 0, maxOutputTokens: 6 });
    return [model.takesAudio, ...texts, reply.content[0].text];
    """
    want = lanecast.json("chat", model, "--prompt", "what", *sound, *EXACT, *CPU)["text"]
    assert run(page, script) == [True, *[want] * 4]
