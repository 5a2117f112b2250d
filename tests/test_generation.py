"""Penalties, logit bias and logprobs, against numpy on the reference Llama's logits."""

import json

import numpy as np
import openai
import pytest

from support import llama
from support.llama import TINY, random_weights
from support.safetensors_model import write_safetensors
from support.serve import serving
from support.vocabulary import chat_text, tiny_tokenizer

WEIGHTS = random_weights(TINY)
TOKENIZER = tiny_tokenizer()
QUESTION = "what is the capital of France"
PROMPT = TOKENIZER.encode(chat_text(("user", QUESTION))).ids
# Makes a few tokens recur, so that how often they did matters.
FAVOURED = {70: 4.0, 71: 3.5, 72: 3.0, PROMPT[1]: 4.0}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    model = write_safetensors(tmp_path_factory.mktemp("tiny"), TINY, WEIGHTS)
    with serving(model, "--backend", "cpu", "--kv-cache", "f32") as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
        messages = [{"role": "user", "content": QUESTION}]
        yield lambda **fields: create(model="tiny", messages=messages, max_tokens=30, extra_body=fields).choices[0]


def scramble(words):
    words = np.atleast_1d(words).astype(np.uint32)
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> 16


def draw(scores, position, temperature=0, top_k=0, top_p=1, min_p=0, seed=0):
    """Filters by sorting, as transformers does, and then runs the race of wgsl/sample.wgsl."""
    if not temperature:
        return int(scores.argmax())
    order = np.argsort(-scores)[: top_k or None]
    p = np.exp((scores[order] - scores.max()) / temperature)
    kept = (np.cumsum(p) - p < top_p * p.sum()) & (p >= min_p)
    bits = scramble(scramble(scramble(seed) + position) + order * 0x9E3779B9)
    return int(order[np.argmax(kept * p / -np.log1p(-(bits + 0.5) / 2**32))])


def generate(logit_bias=None, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, **sampling):
    reply: list[int] = []
    while len(reply) < 30:
        scores, seen = llama.logits(TINY, WEIGHTS, PROMPT + reply)[-1], PROMPT + reply
        for token, bias in (logit_bias or {}).items():
            scores[token] += bias
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * repetition_penalty, scores[seen] / repetition_penalty)
        counts = np.bincount(np.array(reply, int), minlength=len(scores))
        token = draw(scores - presence_penalty * (counts > 0) - frequency_penalty * counts, len(seen), **sampling)
        if token == TINY["eos_token_id"]:
            break
        reply.append(token)
    return reply


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.7, "seed": 5},
        {"temperature": 1.2, "top_p": 0.9, "top_k": 20, "min_p": 0.02, "seed": 2},
    ],
    ids=["greedy", "top-p", "all filters"],
)
def test_bias_and_penalties_equal_numpy(chat, sampling):
    cases = [
        {},
        {"logit_bias": {generate(**sampling)[0]: -100}},
        {"logit_bias": FAVOURED},
        {"logit_bias": FAVOURED, "presence_penalty": 1.5},
        {"logit_bias": FAVOURED, "frequency_penalty": 1.5},
        {"logit_bias": FAVOURED, "repetition_penalty": 1.5},
        {"presence_penalty": -2, "frequency_penalty": 0.3, "repetition_penalty": 0.7},
    ]
    wanted = [TOKENIZER.decode(generate(**case, **sampling)) for case in cases]
    assert len(set(wanted)) == len(cases)
    assert [chat(**case, **sampling).message.content for case in cases] == wanted


@pytest.mark.parametrize("changes", [{}, {"logit_bias": FAVOURED, "frequency_penalty": 1}], ids=["plain", "penalized"])
def test_logprobs_are_the_models_own(chat, changes):
    fields = {"temperature": 0.8, "top_p": 0.9, "seed": 3, **changes}
    reply = generate(**fields)
    logits = llama.logits(TINY, WEIGHTS, PROMPT + reply)[len(PROMPT) - 1 : -1]
    want = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    entries = chat(logprobs=True, top_logprobs=5, **fields).logprobs.content
    np.testing.assert_allclose([entry.logprob for entry in entries], want[range(len(reply)), reply], atol=1e-4)
    tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, -np.sort(-want)[:, :5], atol=1e-4)
    likeliest = [TOKENIZER.decode([token], skip_special_tokens=False) for token in want.argmax(-1)]
    assert [bytes(entry.top_logprobs[0].bytes).decode(errors="replace") for entry in entries] == likeliest


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"presence_penalty": 2.1}, "presence_penalty"),
        ({"frequency_penalty": -2.1}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {5: 101}}, "logit_bias"),
        ({"logit_bias": {301: 1}}, "token id 301"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_a_value_out_of_range_is_refused(chat, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(**fields)


def test_the_host_draws_what_the_gpu_does(lanecast, tiny):
    arguments = ["complete", tiny, "--tokens", "5,6", "--max-tokens", 40, "--ignore-eos", "--kv-cache", "f32"]
    arguments += ["--seed", 7, "--temperature", 1.1, "--top-k", 100, "--top-p", 0.8, "--min-p", 0.01]
    arguments += ["--repetition-penalty", 1.2, "--frequency-penalty", 0.3]
    on_gpu = lanecast.json(*arguments)
    # A ban that never applies still takes the host's path.
    (tiny / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 1000}))
    assert lanecast.json(*arguments) == on_gpu
