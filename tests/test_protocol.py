"""The fields and shapes of OpenAI's requests and responses."""

import re

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from support import llama
from support.llama import TINY, random_weights
from support.protocol import Client, refusal
from support.safetensors_model import write_safetensors
from support.serve import serving
from support.templates import TOOLS, call, template, tokenizer_for, write_model
from support.vocabulary import chat_text, tiny_tokenizer

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model = write_safetensors(tmp_path_factory.mktemp("tiny"), TINY, random_weights(TINY))
    with serving(model, "--backend", "cpu", "--kv-cache", "f32") as url:
        yield Client(url)


def greedy(text, count):
    tokenizer = tiny_tokenizer()
    return tokenizer.decode(llama.greedy(TINY, random_weights(TINY), tokenizer.encode(text).ids, count))


def of_choice(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def test_roles_parts_nulls_and_harmless_fields(client):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    messages = [{"role": "developer", "content": "ask"}, {"role": "user", "content": parts, "audio": None}]
    idle = {"user": "u", "model": "m", "stop": None, "tools": [], "audio": None, "response_format": {"type": "text"}}
    reply = client.chat(messages, temperature=0, max_tokens=1, max_completion_tokens=5, **idle)
    assert reply["choices"][0]["message"]["content"] == greedy(chat_text(("system", "ask"), ("user", "hi")), 5)


def test_minus_one_is_no_limit(tiny):
    (tiny / "generation_config.json").write_text('{"top_k": 1}')
    request = {"seed": 1, "temperature": 5, "max_tokens": 8}
    with serving(tiny, "--backend", "cpu", "--context", 40) as url:
        texts = [Client(url).complete("the", top_k=k, **request)["choices"][0]["text"] for k in [-1, 301, None]]
        assert texts[0] == texts[1] != texts[2]
        assert Client(url).complete("the", max_tokens=-1, ignore_eos=True)["usage"]["total_tokens"] == 40


STARTED = [*HI, {"role": "assistant", "content": "It is"}]
REPLYING = {"add_generation_prompt": True}


@pytest.mark.parametrize(
    ("messages", "fields", "arguments"),
    [
        (HI, {"reasoning_effort": "none"}, REPLYING | {"reasoning_effort": "none", "enable_thinking": False}),
        (HI, {"reasoning_effort": "low"}, REPLYING | {"reasoning_effort": "low", "enable_thinking": True}),
        (
            HI,
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            REPLYING | {"reasoning_effort": "low", "enable_thinking": False},
        ),
        (HI, {"add_generation_prompt": False}, {}),
        (STARTED, {"continue_final_message": True}, {"continue_final_message": True}),
        (STARTED, {"continue_final_message": True, "add_generation_prompt": False}, {"continue_final_message": True}),
    ],
)
def test_fields_for_the_template_give_transformers_prompt(tmp_path, messages, fields, arguments):
    source = "{{ reasoning_effort }} {{ enable_thinking }}" + template("qwen3")
    model = write_model(tmp_path, source, tokenizer_for(source))
    ids = AutoTokenizer.from_pretrained(model).apply_chat_template(messages, **arguments)["input_ids"]
    with serving(model, "--backend", "cpu") as url:
        Client(url).complete(ids, max_tokens=1)
        usage = Client(url).chat(messages, max_tokens=1, **fields)["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (len(ids), len(ids) - 1)


def test_each_prompt_has_n_choices(client):
    texts = ["the user", "what is"]
    ids = [tiny_tokenizer().encode(text).ids for text in texts]
    for prompt in texts, ids:
        reply = Completion.model_validate(client.complete(prompt, n=2, temperature=0, max_tokens=4))
        assert [(it.index, it.text) for it in reply.choices] == [(at, greedy(texts[at // 2], 4)) for at in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids[0] + ids[1]), 16)
    assert client.complete(ids[0], temperature=0)["choices"][0]["text"] == greedy(texts[0], 16)


@pytest.mark.parametrize("stop", [None, "e", ["zzz", "t "]])
def test_chat_chunks_add_up_to_the_choices(client, stop):
    request = {"n": 3, "seed": 5, "max_tokens": 12, "temperature": 1, "logprobs": True, "top_logprobs": 2, "stop": stop}
    whole = client.chat(HI, **request)
    chunks = client.chat(HI, stream=True, stream_options={"include_usage": True}, **request)
    ChatCompletion.model_validate(whole)
    assert len({ChatCompletionChunk.model_validate(chunk).id for chunk in chunks}) == 1
    assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert len({choice["message"]["content"] for choice in whole["choices"]}) == 3
    for choice in whole["choices"]:
        first, *middle, last = of_choice(chunks, choice["index"])
        assert (first["delta"]["role"], last["finish_reason"]) == ("assistant", choice["finish_reason"])
        assert "".join(part["delta"].get("content", "") for part in middle) == choice["message"]["content"]
        streamed = [entry for part in middle if part["logprobs"] for entry in part["logprobs"]["content"]]
        entries = choice["logprobs"]["content"]
        assert [(entry["bytes"], len(entry["top_logprobs"])) for entry in streamed] == [
            (it["bytes"], 2) for it in entries
        ]
        spelt = b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
        assert spelt.startswith(choice["message"]["content"])


def test_the_legacy_form_of_logprobs(client):
    word = tiny_tokenizer().token_to_id("Ġthe")
    request = {"logit_bias": {word: 100}, "max_tokens": 3, "logprobs": 2}
    (whole,) = client.complete("what is", **request)["choices"]
    logprobs = whole["logprobs"]
    assert (whole["text"], logprobs["tokens"], logprobs["text_offset"]) == (" the" * 3, [" the"] * 3, [0, 4, 8])
    assert [top[" the"] for top in logprobs["top_logprobs"]] == logprobs["token_logprobs"]
    assert all(len(top) in (2, 3) for top in logprobs["top_logprobs"])
    *parts, last = of_choice(client.complete("what is", stream=True, **request), 0)
    assert [(part["text"], *part["logprobs"]["text_offset"]) for part in parts] == [(" the", at) for at in (0, 4, 8)]
    assert last["finish_reason"] == "length"


def calling(arguments):
    return [*HI, {"role": "assistant", "tool_calls": [call("now", arguments)]}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": "hi"}, "messages: must be a list"),
        ({"messages": [7]}, "messages[0] must be an object"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [HI[0] | {"function_call": {}}]}, "messages[0].function_call"),
        ({"messages": calling("{")}, "messages[1].tool_calls[0].function.arguments"),
        ({"n": 0}, "n: "),
        ({"n": 129}, "n: "),
        ({"stop": [1]}, "stop: "),
        ({"stop": ["a"] * 65}, "stop: "),
        ({"logit_bias": {"a": 1}}, "logit_bias: "),
        ({"top_logprobs": 1}, "top_logprobs: "),
        ({"reasoning_effort": "great"}, "reasoning_effort: "),
        ({"top_k": -2}, "top_k: "),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt: "),
        ({"modalities": ["audio"]}, "modalities: "),
        ({"response_format": {"type": "yaml"}}, "response_format.type: "),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema: "),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema: "),
        ({"tools": [{"type": "custom"}]}, "tools[0].type: "),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name: "),
        (
            {"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]},
            "tools[0].function.parameters.type",
        ),
        ({"tools": TOOLS * 2}, "tools: two are named"),
        ({"tool_choice": "required"}, "tool_choice: there are no tools"),
        ({"tool_choice": "any"}, "tool_choice: must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice: other is not among"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs: messages"),
        ({"prompt": ["a", 1]}, "prompt: must be"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": "a", "echo": True}, "echo: "),
        ({"prompt": "a", "best_of": 2}, "best_of: "),
        ({"prompt": "a", "suffix": "b"}, "suffix: "),
    ],
)
def test_a_bad_field_is_named(client, fields, cause):
    response = client.complete(**fields) if "prompt" in fields else client.chat(**{"messages": HI} | fields)
    assert refusal(response).startswith(f"INVALID_ARGUMENT: {cause}")


def test_a_chat_model_makes_no_embeddings(client):
    assert re.match("INVALID_ARGUMENT: .* makes no embeddings", refusal(client.post("embeddings", input="a")))
