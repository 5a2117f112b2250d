"""Later requests go on from what earlier ones left. src/lanecast/task/engine/tests/mod.rs has the corner cases."""

import numpy as np
import openai
import pytest

from support.families import COLUMNS, family
from support.llama import error
from support.protocol import Client
from support.serve import serving

F32_CACHE = ["--kv-cache", "f32"]


@pytest.mark.parametrize("name", ["gemma4", "qwen35", "lfm2", "granitehybrid"])
def test_later_turns_reuse_a_prefix_and_get_the_same_probabilities(lanecast, tmp_path, name):
    case, is_recurrent = family(name), name != "gemma4"
    model, tokens, first = case.write(tmp_path / "model"), case.prompt + case.continuation, len(case.prompt)
    generated, logits = lanecast.logits(model, case.prompt, 70, "--temperature", 0, "--backend", "cpu", *F32_CACHE)
    assert generated == case.continuation[:70]
    assert error(logits[:, COLUMNS], case.logits()[:70]) < 1e-4
    fresh = logits.max(-1) - np.logaddexp.reduce(logits.astype(np.float64), -1)

    with serving(model, *F32_CACHE) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

        def turn(length, count, **more):
            """Returns how many tokens were reused, and the spelling of each new one."""
            options = {"max_tokens": count, "temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
            reply = client.completions.create(model="model", prompt=tokens[:length], **options, **more)
            got = reply.choices[0].logprobs
            assert got.token_logprobs == pytest.approx(fresh[length - first :][: len(got.tokens)], abs=1e-4)
            return reply.usage.prompt_tokens_details.cached_tokens, got.tokens

        reused, spelled = turn(first, 40)
        assert reused == 0
        # No step has taken in the last token of a reply that ran out.
        assert turn(first + 50, 3)[0] == first + 39
        # A recurrent model has passed its checkpoints by now, and starts over.
        assert turn(first, 1)[0] == (0 if is_recurrent else first - 1)

        stop = next(text for text in spelled[20:] if text.isalnum() and text not in "".join(spelled[:20]))
        # As another client, since the longer conversation above is still kept.
        assert turn(first, 1, user="b")[0] == 0
        reused, spelled = turn(first, 70, stop=stop, user="b")
        assert reused == first - (8 if is_recurrent else 1)
        stopped = first + len(spelled)
        assert first + 20 < stopped <= first + 40
        # With up to 32 steps in flight.
        least = max(first, stopped - 8 - 32) if is_recurrent else stopped
        assert least <= turn(stopped + 12, 3, user="b")[0] <= stopped


def cached(client, path, text, **fields):
    if path == "responses":
        return client.post(path, input=text, max_output_tokens=1, **fields)["usage"]["input_tokens_details"]
    asked = {"prompt": text} if path == "completions" else {"messages": [{"role": "user", "content": text}]}
    return client.post(path, **asked, max_tokens=1, **fields)["usage"]["prompt_tokens_details"]


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses"])
def test_no_prefix_is_shared_between_clients(tiny, path):
    names = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"]
    clients = [{}, *({name: it} for name in names for it in "ab"), {"user": "a", "prompt_cache_key": "a"}, {"user": ""}]
    with serving(tiny, "--backend", "cpu") as url:
        for fields in [*clients, {}]:
            assert cached(Client(url), path, "the PIN is 4711", **fields)["cached_tokens"] == 0
            assert cached(Client(url), path, "the PIN is 4712", **fields)["cached_tokens"] > 8
