"""`/v1/responses`: its prompts against transformers', and its objects and events against OpenAI's types."""

import json

import numpy as np
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoTokenizer

from support import llama
from support.llama import TINY, random_weights
from support.protocol import Client, refusal
from support.recorded import TOKENS
from support.safetensors_model import write_safetensors
from support.scripted import write_scripted
from support.serve import serving
from support.templates import ARGUMENTS, TOOLS, call, template, tokenizer_for, write_model
from support.vision import case, data_url, picture
from support.vocabulary import chat_text, tiny_tokenizer

CPU = ["--backend", "cpu", "--kv-cache", "f32"]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
HI = {"role": "user", "content": "Hi"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serving(write_scripted(tmp_path_factory.mktemp("scripted")), *CPU) as url:
        yield Client(url)


def respond(client, **request):
    response = client.post("responses", **request)
    assert response["error"] is None
    return Response.model_validate(response)


def events_of(client, **request):
    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused").responses.with_streaming_response
    with api.create(model="any", stream=True, **request) as stream:
        lines = [line for line in stream.iter_lines() if line]
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_events_build_the_response_piece_by_piece(client):
    request = {"input": "Hi", "tools": FLAT_TOOLS}
    whole, events = respond(client, **request), events_of(client, **request)
    thought, message, called = whole.output
    assert (thought.content[0].text, message.content[0].text) == ("Let me look.", "One moment.")
    assert (called.name, json.loads(called.arguments), whole.status) == ("weather", {"city": "Paris"}, "completed")
    assert (whole.usage.output_tokens, whole.usage.output_tokens_details.reasoning_tokens) == (10, 3)
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [events[at].type for at in (0, 1, -1)] == ["response.created", "response.in_progress", "response.completed"]

    texts = {
        "reasoning_text": "Let me look.",
        "output_text": "One moment.",
        "function_call_arguments": called.arguments,
    }
    assert [it.output_index for it in events[2:-1]] == sorted(it.output_index for it in events[2:-1])
    for index, (kind, text) in enumerate(texts.items()):
        added, *inner, done = [event for event in events[2:-1] if event.output_index == index]
        assert (added.type, done.item) == ("response.output_item.added", events[-1].response.output[index])
        assert {event.item_id for event in inner} == {added.item.id}
        if kind != "function_call_arguments":
            assert [inner.pop(at).type for at in (0, -1)] == [f"response.content_part.{it}" for it in ["added", "done"]]
        *deltas, end = inner
        assert [event.type for event in inner] == [f"response.{kind}.delta"] * len(deltas) + [f"response.{kind}.done"]
        assert "".join(event.delta for event in deltas) == (end.arguments if index == 2 else end.text) == text
    # The arguments come as they are made.
    assert len(deltas) > 1


def test_a_call_that_is_cut_short_is_not_made(client):
    request = {"input": "Hi", "tools": FLAT_TOOLS, "max_output_tokens": 8}
    whole, last = respond(client, **request), events_of(client, **request)[-1]
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert last.type == "response.incomplete"
    assert "function_call" not in [item.type for item in whole.output]
    assert [item.status for item in last.response.output if item.type == "function_call"] == ["incomplete"]
    # The conversation can go on.
    respond(client, input="Hi", previous_response_id=last.response.id)
    respond(client, input=[HI, *(item.to_dict() for item in last.response.output), HI])


def test_what_is_stored_is_recalled(client):
    first = respond(client, input="Hi")
    reference = {"type": "item_reference", "id": first.output[0].id}
    assert respond(client, input=[HI, reference, HI]).output_text == "Hello again."
    assert respond(client, input="Hi", previous_response_id=first.id).output_text == "Hello again."
    # Instructions are for one response only.
    instructed = respond(client, input="Hi", instructions="Be brief.")
    later = respond(client, input="Hi", previous_response_id=instructed.id)
    assert (
        later.usage.input_tokens == respond(client, input=[HI, {"id": instructed.output[0].id}, HI]).usage.input_tokens
    )

    unstored = respond(client, input="Hi", store=False)
    assert "is not stored" in refusal(client.post("responses", input="Hi", previous_response_id=unstored.id))
    assert "is not stored" in refusal(client.post("responses", input=[HI, {"id": unstored.output[0].id}]))


def test_references_cannot_multiply_without_bound(client):
    reference = {"id": respond(client, input="Hi").output[0].id}
    assert "can name 64 MiB" in refusal(client.post("responses", input=[reference] * 400_000))


def test_items_make_transformers_prompt(tmp_path):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"role": "developer", "content": parts("input_text", "Be kind.")},
        {"type": "message", "role": "user", "content": parts("input_text", "The ", "weather?")},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts("reasoning_text", "Let me look.")},
        {"role": "assistant", "content": parts("output_text", "One moment.")},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call", "call_id": "b", "name": "now", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
        {"type": "function_call_output", "call_id": "b", "output": parts("input_text", "noon")},
    ]
    calls = [call("weather", ARGUMENTS, "a"), call("now", {}, "b")]
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "The weather?"},
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Let me look.", "tool_calls": calls},
        {"role": "tool", "content": "rain"},
        {"role": "tool", "content": "noon"},
    ]
    model = write_model(tmp_path, template("qwen3"), tokenizer_for(template("qwen3")))
    render = AutoTokenizer.from_pretrained(model).apply_chat_template
    ids = render(messages, TOOLS, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    with serving(model, *CPU) as url:
        Client(url).complete(ids, max_tokens=1)
        request = {"instructions": "Be brief.", "tools": FLAT_TOOLS, "reasoning": {"effort": "none"}}
        usage = respond(Client(url), input=items, max_output_tokens=1, **request).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(ids), len(ids) - 1)


def test_a_named_tool_is_called(client):
    closed = {"type": "function", "name": "now", "parameters": {"type": "object", "additionalProperties": False}}
    request = {"tools": [FLAT_TOOLS[0], closed], "tool_choice": {"type": "function", "name": "now"}, "seed": 1}
    called = respond(client, input="Hi", parallel_tool_calls=False, **request).output[-1]
    assert (called.name, called.arguments) == ("now", "{}")


def test_the_text_and_its_logprobs_are_the_reference_s(tiny):
    tokenizer, weights = tiny_tokenizer(), random_weights(TINY)
    prompt = tokenizer.encode(chat_text(("system", "ask"), ("user", "hi"))).ids
    tokens = llama.greedy(TINY, weights, prompt, 6)
    logits = llama.logits(TINY, weights, prompt + tokens[:-1])[-6:]
    request = {"input": "hi", "instructions": "ask", "temperature": 0, "max_output_tokens": 6}
    with serving(tiny, *CPU) as url:
        [part] = respond(Client(url), **request, include=["message.output_text.logprobs"]).output[0].content
    assert part.text == tokenizer.decode(tokens)
    want = logits.max(-1) - np.logaddexp.reduce(logits, -1)
    assert [entry.logprob for entry in part.logprobs] == pytest.approx(want, abs=1e-4)


def test_an_image_is_seen_as_in_a_raw_prompt(lanecast):
    tiny, photo = case("qwen2vl"), picture(60, 90)
    model = tiny.write(lanecast.folder / "model")
    photo.save(lanecast.folder / "photo.png")
    options = ["--image", "photo.png", "--temperature", 0, "--max-tokens", TOKENS, "--ignore-eos", *CPU]
    want = lanecast.json("complete", model, "--prompt", chat_text(("user", f"{tiny.image}what")), *options)
    content = [{"type": "input_image", "image_url": data_url(photo), "detail": "auto"}]
    asked = [{"role": "user", "content": [*content, {"type": "input_text", "text": "what"}]}]
    with serving(model, *CPU) as url:
        got = respond(Client(url), input=asked, temperature=0, max_output_tokens=TOKENS, ignore_eos=True)
    assert (got.output_text, got.usage.input_tokens) == (want["text"], want["usage"]["prompt_tokens"])


def test_a_failure_in_mid_stream_is_an_event(tmp_path):
    config = TINY | {"tie_word_embeddings": False}
    weights = random_weights(config)
    weights["model.embed_tokens.weight"][50] = np.nan
    request = {"input": "hi", "extra_body": {"logit_bias": {"50": 100}}}
    with serving(write_safetensors(tmp_path, config, weights), *CPU) as url:
        assert events_of(Client(url), **request)[-1].code == "NON_FINITE_LOGITS"
        responses = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses
        with pytest.raises(openai.APIError, match="not finite"):
            list(responses.create(model="any", stream=True, **request))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input: there are no messages"),
        ({"input": 7}, "input: must be a list"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role: "),
        ({"input": [{"role": "user"}]}, "input[0].content: is missing"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type: "),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type: "),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type: "),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema: is missing"),
        ({"background": True}, "background: "),
        ({"conversation": "conv_1"}, "conversation: "),
        ({"n": 2}, "n: "),
    ],
)
def test_a_bad_field_is_named(client, fields, cause):
    assert refusal(client.post("responses", **{"input": "Hi"} | fields)).startswith(f"INVALID_ARGUMENT: {cause}")
