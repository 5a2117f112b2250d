"""Requests that overlap decode together. src/lanecast/task/engine/tests/batching.rs has the corner cases."""

from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import numpy as np
import openai
import pytest

from support.families import COLUMNS, FAMILIES, VARIED, family
from support.llama import error, some_tokens
from support.marks import only_full
from support.protocol import Client
from support.serve import serving

F32_CACHE = ["--kv-cache", "f32"]
COUNT = 40


@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, []) if name in VARIED else only_full(name, []) for name in FAMILIES]
    + [("more-deepseek2", []), ("more-deepseek4", []), only_full("more-llama4", [])]
    + [("qwen2", ["--force-pass", "all"]), ("gemma2", ["--disable-pass", "all"])],
)
def test_overlapping_requests_get_the_probabilities_of_single_ones(lanecast, tmp_path, name, flags):
    case = family(name)
    model, tokens, first = case.write(tmp_path / "model"), case.prompt + case.continuation, len(case.prompt)
    generated, logits = lanecast.logits(model, case.prompt, 70, "--temperature", 0, "--backend", "cpu", *F32_CACHE)
    assert generated == case.continuation[:70]
    assert error(logits[:, COLUMNS], case.logits()[:70]) < 1e-4
    single = np.sort(logits)[:, :-4:-1] - np.logaddexp.reduce(logits.astype(np.float64), -1, keepdims=True)

    with serving(model, "--parallel", 3, *F32_CACHE, *flags) as url, ThreadPoolExecutor(4) as pool:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

        def likeliest(start):
            options = {"max_tokens": COUNT, "temperature": 0, "logprobs": 3, "extra_body": {"ignore_eos": True}}
            reply = client.completions.create(model="model", prompt=tokens[: first + start], **options)
            return [sorted(top.values(), reverse=True) for top in reply.choices[0].logprobs.top_logprobs]

        starts = [0, 30, 11, 19]
        for start, got in zip(starts, pool.map(likeliest, starts), strict=True):
            np.testing.assert_allclose(got, single[start : start + COUNT], atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_choices_decode_together_and_are_those_of_single_requests(tiny, backend):
    request = {"prompt": some_tokens(40), "max_tokens": 16, "temperature": 1, "ignore_eos": True}
    with serving(tiny, "--backend", backend, *F32_CACHE) as url:
        chunks = Client(url).complete(**request, n=6, seed=5, stream=True)
        singles = [Client(url).complete(**request, seed=5 + index)["choices"][0]["text"] for index in range(6)]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(it["text"] for it in choices if it["index"] == index) for index in range(6)] == singles
    before_any_end = takewhile(lambda it: not it["finish_reason"], choices)
    assert {it["index"] for it in before_any_end} == {0, 1, 2, 3}


@pytest.mark.parametrize("name", ["llama", "onnx", "qwen3moe", "qwen35"])
def test_eight_sequences_take_no_more_dispatches_than_one(lanecast, tmp_path, tiny, tiny_onnx, name):
    model = {"llama": tiny, "onnx": tiny_onnx}.get(name) or family(name).write(tmp_path / "model")
    batch = lanecast.json("bench", model, "-p", 0, "-n", 8, "--sequences", 8)["batch"]
    assert 0 < batch["dispatches_per_step"] <= batch["dispatches_per_step_of_one"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parallel", 0], "parallel is 0; it must be from 1 to 8"),
        (["--parallel", 9], "parallel is 9; it must be from 1 to 8"),
        (["--parallel", 2, "--memory-limit", "1GiB"], "parallel must be 1"),
    ],
)
def test_a_number_of_slots_that_cannot_be_had_is_refused(lanecast, tiny_gguf, flags, message):
    with lanecast.start("serve", tiny_gguf, "--port", 0, *flags) as server:
        assert message in server.stderr.readline().decode()
        assert server.wait(60) == 2
