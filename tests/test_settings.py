"""A model's own settings for generating, against transformers and llama.cpp."""

import json
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import openai
import pytest
from tokenizers import AddedToken, Tokenizer

from support import audio, llama, settings
from support.families import COLUMNS, family
from support.families_gguf import write_family_gguf
from support.gguf_model import add_byte_level_vocabulary, add_metadata, encode_all, finish, gguf_name
from support.llama import TINY, error, random_weights
from support.serve import serving
from support.settings import GREEDY, PROMPT, write_llama
from support.vocabulary import tiny_tokenizer
from support.whisper import write_whisper

SAVED = json.loads(settings.FIXTURE.read_text())
CONFIGS = settings.configs(SAVED["plain"])
RUN = ["--tokens", ",".join(map(str, PROMPT)), "--backend", "cpu", "--kv-cache", "f32"]


def reply(lanecast, model, *options):
    return lanecast.json("complete", model, *RUN, *options)["tokens"]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_setting_equals_transformers(lanecast, site, name):
    want, ends = SAVED["replies"][name], np.atleast_1d(CONFIGS[name]["eos_token_id"])
    assert want != SAVED["plain"]
    assert reply(lanecast, write_llama(site, CONFIGS[name])) == (want[:-1] if want[-1] in ends else want)


def test_a_ban_yields_where_a_schema_allows_nothing_else(site):
    model = write_llama(site, GREEDY | {"suppress_tokens": list(range(3, TINY["vocab_size"]))})
    schema = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
    with serving(model, "--backend", "cpu") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        made = client.chat.completions.create(
            model="", messages=[{"role": "user", "content": "a"}], extra_body={"response_format": schema}
        )
    assert made.choices[0].message.content == "7"


def test_a_request_overrules_the_models_penalty(lanecast, site):
    model = write_llama(site, CONFIGS["repetition_penalty"])
    assert reply(lanecast, model, "--repetition-penalty", 1) == SAVED["plain"]


@pytest.mark.parametrize("name", ["config.json", "genai_config.json"])
def test_settings_in_other_files(lanecast, site, name):
    model, own = write_llama(site, {}), CONFIGS["repetition_penalty"]
    (model / "generation_config.json").unlink()
    config = json.loads((model / "config.json").read_text())
    (model / name).write_text(json.dumps(config | own if name == "config.json" else {"search": own}))
    assert reply(lanecast, model) == SAVED["replies"]["repetition_penalty"]


def test_what_a_sampling_config_leaves_out_is_transformers_default(lanecast, site):
    model = write_llama(site, GREEDY | {"do_sample": True})
    spelled = ["--temperature", 1, "--top-k", 50, "--top-p", 1]
    assert reply(lanecast, model, "--seed", 1) == reply(lanecast, model, "--seed", 1, *spelled) != SAVED["plain"]


def test_stop_strings(lanecast, site):
    text = tiny_tokenizer().decode(SAVED["plain"])
    stop = next(it for it in text[1:] if it.isascii())
    made = lanecast.json("complete", write_llama(site, GREEDY | {"stop_strings": stop}), *RUN)
    assert (made["text"], made["finish_reason"]) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("change", [{"num_beams": 4}, {"do_sample": True, "typical_p": 0.9}], ids=str)
def test_a_way_to_generate_that_is_not_built(lanecast, site, change):
    model = write_llama(site, GREEDY | change)
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", f"{[*change][-1]}.*temperature", "complete", model, *RUN)
    assert reply(lanecast, model, "--temperature", 0) == SAVED["plain"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("repetition_penalty", "1.1"),
        ("repetition_penalty", 0),
        ("temperature", [1]),
        ("do_sample", "false"),
        ("eos_token_id", "2"),
        ("suppress_tokens", 5),
        ("stop_strings", [1]),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(lanecast, site, key, value):
    model = write_llama(site, GREEDY | {key: value})
    lanecast.fails("INVALID_MODEL", f"generation_config.json.*{key}", "complete", model, *RUN)


def write_llama_gguf(path, metadata, tokenizer=None):
    """Greedy, unless `metadata` says otherwise."""
    writer, sizes = gguf.GGUFWriter(path, "llama"), {"block_count": 2, "embedding_length": 64, "context_length": 99}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    add_metadata(writer, {f"llama.{key}": ["UINT32", size] for key, size in sizes.items()})
    writer.add_rope_freq_base(TINY["rope_theta"])
    writer.add_layer_norm_rms_eps(TINY["rms_norm_eps"])
    add_metadata(writer, {"general.sampling.temp": ["FLOAT32", 0.0]} | metadata)
    add_byte_level_vocabulary(writer, tokenizer or tiny_tokenizer(), "gpt-2")
    for name, (_, data) in encode_all(TINY, random_weights(TINY), "F32").items():
        writer.add_tensor(gguf_name(TINY)(name), data.view(np.float32))
    finish(writer)
    return path


def penalized(penalty, window, suppressed=()):
    """llama.cpp's penalty, in numpy."""
    sequence, weights = list(PROMPT), random_weights(TINY)
    while len(sequence) < len(PROMPT) + 16:
        scores, recent = llama.logits(TINY, weights, sequence)[-1], sequence[-window:]
        scores[recent] = np.where(scores[recent] < 0, scores[recent] * penalty, scores[recent] / penalty)
        scores[list(suppressed)] = -np.inf
        sequence.append(int(scores.argmax()))
    return sequence[len(PROMPT) :]


def test_the_sampling_of_a_gguf(lanecast, site):
    plain, penalty = penalized(1, 1), {"general.sampling.penalty_repeat": ["FLOAT32", 0.5]}
    cases = [
        ({}, plain),
        (penalty, penalized(0.5, 64)),
        (penalty | {"general.sampling.penalty_last_n": ["INT32", 2]}, penalized(0.5, 2)),
        ({"tokenizer.ggml.suppress_tokens": ["INT32", plain[:1]]}, penalized(1, 1, plain[:1])),
    ]
    assert len({tuple(want) for _, want in cases}) == len(cases)
    for metadata, want in cases:
        assert (
            reply(lanecast, write_llama_gguf(site / "model.gguf", metadata), "--max-tokens", 16, "--ignore-eos") == want
        )
    model = write_llama_gguf(site / "model.gguf", {"general.sampling.mirostat": ["INT32", 2]})
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "mirostat", "complete", model, *RUN)


def renamed(token, text, special, *others):
    """A vocabulary in which `token` has this text, and the tokens from 3 on have the `others`."""
    description, texts = json.loads(tiny_tokenizer().to_str()), {token: text} | dict(enumerate(others, 3))
    pieces = {texts.get(id, f"piece{id}"): id for id in range(TINY["vocab_size"]) if id > 2}
    description["model"] |= {"vocab": pieces | {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}
    description["added_tokens"] = []
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens([AddedToken(text)] if special else [])
    return tokenizer


@pytest.mark.parametrize(
    ("text", "special", "others", "stops"),
    [
        ("<|endoftext|>", True, [], True),
        ("<|endoftext|>", False, [], True),
        ("<｜end▁of▁sentence｜>", True, [], True),
        ("<|file_sep|>", True, [], True),
        ("</s>", True, [], True),
        ("</s>", False, [], False),
        ("<|end|>", True, [], True),
        ("<|end|>", True, ["<|call|>", "<|return|>"], False),
        ("<|other|>", True, [], False),
    ],
)
def test_the_end_tokens_of_a_gguf(lanecast, site, text, special, others, stops):
    first = penalized(1, 1)[0]
    model = write_llama_gguf(site / "model.gguf", {}, renamed(first, text, special, *others))
    assert reply(lanecast, model, "--max-tokens", 1) == ([] if stops else [first])


@pytest.mark.parametrize("is_written", [True, False])
def test_the_mark_of_a_turn_ends_a_reply_only_if_the_template_writes_it(lanecast, site, is_written):
    model, first = write_llama(site, GREEDY), SAVED["plain"][0]
    renamed(first, "<|eot_id|>", True).save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}" + "<|eot_id|>" * is_written)
    assert reply(lanecast, model, "--max-tokens", 1) == ([] if is_written else [first])


@pytest.mark.parametrize(("form", "backend"), [("safetensors", "cpu"), ("gguf", "gpu")])
def test_a_reply_that_crosses_longropes_threshold(lanecast, site, form, backend):
    phi3, want = family("phi3-long"), np.array(SAVED["crossing"])
    model = write_family_gguf(site / "model.gguf", phi3) if form == "gguf" else phi3.write(site)
    options = ["--temperature", 0, "--kv-cache", "f32", "--backend", backend]
    _, rows = lanecast.logits(model, phi3.prompt[: settings.BEFORE_THRESHOLD], len(want), *options)
    assert error(rows[:, COLUMNS], want) < 1e-4


def test_overlapping_replies_that_cross_longropes_threshold(lanecast, site):
    """A bias of next to nothing has the host choose the tokens of some. The single replies are the interpreter's."""
    phi3, options = family("phi3-long"), ["--temperature", 0, "--kv-cache", "f32", "--backend", "cpu"]
    model, lengths = phi3.write(site), [settings.BEFORE_THRESHOLD - back for back in [0, 3, 7]]
    with serving(model, "--kv-cache", "f32") as url, ThreadPoolExecutor(3) as pool:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

        def likeliest(length):
            given = {"prompt": phi3.prompt[:length], "logit_bias": {"0": length % 2 * 1e-9}, "temperature": 0}
            made = client.completions.create(model="", max_tokens=16, logprobs=0, **given)
            return made.choices[0].logprobs.token_logprobs

        for length, got in zip(lengths, pool.map(likeliest, lengths), strict=True):
            _, rows = lanecast.logits(model, phi3.prompt[:length], 16, *options)
            np.testing.assert_allclose(got, rows.max(-1) - np.logaddexp.reduce(rows, -1), atol=1e-4)


def test_whisper_hears_the_language_of_its_config(lanecast, site):
    """Each case names both languages in turn, since detection would give one of them."""
    _, sound = audio.recordings(lanecast.folder, [8000])

    def heard(change, *options):
        model = write_whisper(site, audio.case("whisper"), **change)
        made = lanecast.output("transcribe", model, sound, "--format", "json", "--backend", "cpu", *options)
        return json.loads(made)["language"]

    for code, name, token in [("de", "German", 304), ("en", "<|en|>", 303)]:
        assert heard({"language": name}) == code
        assert heard({"forced_decoder_ids": [[1, token], [2, 306]]}) == code
        assert heard({"language": "de"}, "--language", code) == code
    model = write_whisper(site, audio.case("whisper"), language="elvish")
    lanecast.fails("INVALID_MODEL", "elvish", "transcribe", model, sound, "--backend", "cpu")
