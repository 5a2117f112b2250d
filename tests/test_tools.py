"""Tool calls and thoughts in each family's syntax. `src/text/reply/tests.rs` reads them at every cut."""

import json
import os
import re
from contextlib import contextmanager

import jsonschema
import pytest
from transformers import AutoTokenizer

from support.protocol import Client, refusal
from support.serve import serving
from support.templates import (
    ARGUMENTS,
    EOS,
    LEARNED,
    MARKER,
    PLAIN_TOOLS,
    TOOLS,
    WORDS,
    call,
    families,
    template,
    tokenizer_for,
    write_model,
)

ASK = [{"role": "user", "content": "The weather?"}]
ANSWER = {"role": "assistant", "content": "Clear."}
THINKERS = ["qwen3", "qwen3_5_think", "gemma4_v5"]
WRITERS = [*THINKERS, "qwen2_5", "llama3_2", "lfm2_v2", "lfm2_2_5", "mistral_medium_3_5", "granite4", "mistral_nemo"]
WRITERS += ["qwen3_coder"]

PLACE = {"type": "object", "properties": {"zip": {"type": "string", "pattern": "^[0-9]{4}$"}}, "required": ["zip"]}
BOOKING = {
    "type": "object",
    "properties": {
        "seats": {"type": "integer", "minimum": 1, "maximum": 99},
        "note": {"type": "string", "description": "Free text"},
        "code": {"type": "string", "minLength": 2, "maxLength": 3},
        "class": {"type": "string", "enum": ["1", "12", "first"]},
        "window": {"type": "boolean"},
        "seat": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
    },
    "required": ["note", "class", "stops"],
    "additionalProperties": False,
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
SCHEMAS = {"book": BOOKING, "book_later": {"type": "object", "additionalProperties": False}}
STRICT = [
    {"type": "function", "function": {"name": "book", "description": "Books.", "parameters": BOOKING, "strict": True}},
    {"type": "function", "function": {"name": "book_later", "description": "Waits."}},
]


def joined(chunks):
    """The message and the finish reason that a client makes of a stream."""
    message, calls = {"content": ""}, []
    for chunk in chunks:
        delta = chunk["choices"][0]["delta"]
        for piece in delta.pop("tool_calls", []):
            if piece["index"] == len(calls):
                calls.append(piece)
            else:
                assert piece == {"index": len(calls) - 1, "function": {"arguments": piece["function"]["arguments"]}}
                calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
        for key, text in delta.items():
            message[key] = message.get(key, "") + text
    return message | {"tool_calls": calls}, chunks[-1]["choices"][0]["finish_reason"]


def reply_to(client, **request):
    """The thought, text, calls and finish reason, which must be the same in a stream, but for a call cut short."""
    response = client.chat(ASK, **request)
    assert "choices" in response, response
    (whole,), outcomes = response["choices"], []
    for message, reason in (whole["message"], whole["finish_reason"]), joined(client.chat(ASK, stream=True, **request)):
        calls = message.get("tool_calls", [])
        assert len({made["id"] for made in calls if re.fullmatch("[a-z0-9]{9}", made["id"])}) == len(calls)
        if reason == "length" and len(calls) > len(whole["message"].get("tool_calls", [])):
            with pytest.raises(json.JSONDecodeError):
                json.loads(calls.pop()["function"]["arguments"])
        calls = [(made["function"]["name"], json.loads(made["function"]["arguments"])) for made in calls]
        outcomes.append((message.get("reasoning_content", ""), message["content"] or "", calls, reason))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@contextmanager
def saying(folder, source, text):
    """A server, and the fields that make its model say `text`: each token is the favourite until it is penalized."""
    tokenizer, pieces = tokenizer_for(source), []
    while text:
        fresh = [found for found in MARKER.finditer(text) if found[0] not in pieces]
        length = min(fresh[0].start(), 17) or fresh[0].end() if fresh else 17
        while text[:length] in pieces and length < len(text):
            length += 1
        pieces.append(text[:length])
        text = text[length:]
    tokenizer.add_tokens([piece for piece in pieces if tokenizer.token_to_id(piece) is None])
    biases = {tokenizer.token_to_id(piece): 90 - at / 32 for at, piece in enumerate([*pieces, EOS])}
    with serving(write_model(folder, source, tokenizer, blank=True), "--backend", "cpu") as url:
        yield Client(url), {"logit_bias": biases, "presence_penalty": 2, "temperature": 0}


@pytest.mark.parametrize("family", families(*WRITERS))
def test_what_the_template_writes_is_read_back(tmp_path, family):
    calls = [("weather", ARGUMENTS | {"unit": "12"}), ("now", {})][: 1 if family == "llama3_2" else 2]
    thought = "Let me look." if family in THINKERS else ""
    message = {"role": "assistant", "content": "", "reasoning_content": thought}
    message["tool_calls"] = [call(*made) for made in calls]
    source = template(family)
    render = AutoTokenizer.from_pretrained(write_model(tmp_path, source, tokenizer_for(source))).apply_chat_template
    prompt = render(ASK, TOOLS, tokenize=False, add_generation_prompt=True, enable_thinking=True)
    text = render([*ASK, message], TOOLS, tokenize=False, enable_thinking=True)
    assert text.startswith(prompt)
    text = re.split(r"<\|(?:eos|im_end|eot_id|end_of_text)\|>|<\|tool_response>", text[len(prompt) :])[0]
    with saying(tmp_path, source, text) as (client, script):
        request = script | {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
        assert reply_to(client, **request) == (thought, "", calls, "tool_calls")
        assert reply_to(client, **request, parallel_tool_calls=False)[2] == calls[:1]
        assert reply_to(client, **request, tool_choice="none")[2:] == ([], "stop")
        assert client.chat(ASK, **request)["choices"][0]["message"]["content"] is None


@pytest.mark.parametrize("family", families("glm4_7", "laguna", *LEARNED))
def test_a_syntax_is_learned_from_the_template(tmp_path, family):
    calls = [("weather", ARGUMENTS | {"city": "<b>\n1", "unit": "12"}), ("now", {})][: 1 if family == "gigachat" else 2]
    message = {"role": "assistant", "content": "", "tool_calls": [call(*made) for made in calls]}
    source = template(family)
    render = AutoTokenizer.from_pretrained(write_model(tmp_path, source, tokenizer_for(source))).apply_chat_template
    calling, answering = (render([*ASK, turn], TOOLS[:1], tokenize=False) for turn in (message, ANSWER))
    text = calling[calling.rindex("<", 0, len(os.path.commonprefix([calling, answering])) + 1) :]
    text = text[re.search("<[^<>]*(call|CALL|function|tools_|ACTION)", text).start() :]
    tools = [TOOLS[0], {"type": "function", "function": PLAIN_TOOLS[0]["function"] | {"name": "now"}}]
    with saying(tmp_path, source, f"</think>{text}") as (client, script):
        assert reply_to(client, tools=tools, **script)[2:] == (calls, "tool_calls")


def test_harmony_s_channels(tmp_path):
    source, reasoning = template("gptoss"), "Let me look."
    render = AutoTokenizer.from_pretrained(write_model(tmp_path, source, tokenizer_for(source))).apply_chat_template
    prompt = render(ASK, TOOLS, tokenize=False, add_generation_prompt=True)
    calling = {"role": "assistant", "tool_calls": [call("weather", ARGUMENTS)]}
    answer, made = (
        render([*ASK, turn | {"thinking": reasoning}], TOOLS, tokenize=False).removeprefix(prompt)
        for turn in (ANSWER, calling)
    )
    with saying(tmp_path, source, f"{answer}Never said.") as (client, script):
        assert reply_to(client, **script) == (reasoning, "Clear.", [], "stop")
        assert reply_to(client, tools=TOOLS, **script) == (reasoning, "Clear.", [], "stop")
        assert reply_to(client, max_tokens=7, **script) == (reasoning, "", [], "length")
    with saying(tmp_path, source, f"{made}Never said.") as (client, script):
        assert reply_to(client, tools=TOOLS, **script) == (reasoning, "", [("weather", ARGUMENTS)], "tool_calls")
    with saying(tmp_path, source, " and dry.<|return|>") as (client, script):
        reply = client.chat([*ASK, ANSWER], continue_final_message=True, **script)
        assert reply["choices"][0]["message"]["content"] == " and dry."


def test_text_before_a_call_and_a_call_cut_short(tmp_path):
    text = 'One <|im_start|>moment.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    with saying(tmp_path, template("qwen2_5"), text) as (client, script):
        assert reply_to(client, tools=TOOLS, **script) == ("", "One moment.", [("now", {})], "tool_calls")
        cut = ("", 'One moment.\n<tool_call>\n{"name": "now"', [], "length")
        assert reply_to(client, tools=TOOLS, max_tokens=4, **script) == cut


def test_arguments_stream_as_they_are_made(tmp_path):
    city = "Llanfairpwllgwyngyllgogerychwyrndrobwllllantysiliogogogoch"
    text = f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    with saying(tmp_path, template("qwen2_5"), text) as (client, script):
        assert reply_to(client, tools=TOOLS, **script) == ("", "", [("weather", {"city": city})], "tool_calls")
        assert reply_to(client, tools=TOOLS, max_tokens=5, **script) == ("", text[:85], [], "length")
        message, _ = joined(client.chat(ASK, tools=TOOLS, max_tokens=5, stream=True, **script))
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city":"' + text[:85].rpartition('"')[2]


def test_a_bare_value_takes_its_schema_s_type(tmp_path):
    code, nothing = {"$ref": "#/$defs/code"}, {"type": "null"}
    cases = [
        (code, "123", "123"),
        ({"allOf": [code], "description": "A code"}, "true", "true"),
        ({"anyOf": [code, nothing]}, "124", "124"),
        ({"anyOf": [code, nothing]}, "None", None),
        ({"anyOf": [code, nothing]}, '"quoted"', '"quoted"'),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "[3]"}, "[3]", "[3]"),
        ({"type": ["integer", "string"]}, "1.5", "1.5"),
        ({"type": "string", "minLength": 1}, "'a'", "'a'"),
        ({"$ref": "#/$defs/count"}, "125", 125),
        ({"$ref": "#/$defs/ring"}, "126", 126),
    ]
    definitions = {"code": {"type": "string"}, "count": {"type": "integer"}, "ring": {"$ref": "#/$defs/ring"}}
    own = {"properties": {f"p{n}": schema for n, (schema, *_) in enumerate(cases)}, "additionalProperties": code}
    parameters = {"$ref": "#/$defs/own", "$defs": definitions | {"own": own}}
    cases += [(None, "127", "127")]
    written = "".join(f"<parameter=p{n}>\n{text}\n</parameter>\n" for n, (_, text, _) in enumerate(cases))
    text = f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"
    with saying(tmp_path, template("qwen3_5_nothink"), text) as (client, script):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        assert reply_to(client, tools=tools, **script)[2] == [("f", {f"p{n}": case[2] for n, case in enumerate(cases)})]


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_a_schema_lets_a_marker_begin_only_by_its_token_and_the_template(tmp_path, family):
    tokenizer = tokenizer_for(source := template(family))
    tokenizer.add_tokens(WORDS)
    favourites = ["<", "<think>"][: 2 if family == "qwen2_5" else 1]
    biases = {tokenizer.token_to_id(piece): 100 for piece in favourites} | {tokenizer.token_to_id("7"): 50}
    request = {"response_format": {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}}
    with serving(write_model(tmp_path, source, tokenizer, blank=True), "--backend", "cpu") as url:
        for tools in None, TOOLS:
            reply = reply_to(Client(url), tools=tools, logit_bias=biases, temperature=0, max_tokens=9, **request)
            assert reply == ("", "7", [], "stop")


@contextmanager
def babbling(folder, family):
    """A server whose model says anything at all, and fields that make it likely to come to an end."""
    source = template(family)
    tokenizer = tokenizer_for(source)
    tokenizer.add_special_tokens(["<|tool_call|>", "<|/tool_call|>"] if family == "phi4_mini" else [])
    ends = [EOS, '<|"|>', "<channel|>", "<|channel>", "[THINK]", "[/THINK]", '"', "]", *WORDS]
    ends += ["<|tool_calls_section_end|>"] + ["<|end|>"] * (family == "gptoss")
    if family == "deepseek_v4":
        # Its template puts these together from parts.
        ends += [f"</\uff5cDSML\uff5c{name}>" for name in ("parameter", "tool_calls")]
        tokenizer.add_tokens(ends[-2:])
    biases = {token: 5 for end in ends if (token := tokenizer.token_to_id(end)) is not None}
    with serving(write_model(folder, source, tokenizer, blank=True), "--backend", "cpu") as url:
        yield Client(url), {"logit_bias": biases, "temperature": 1, "top_p": 1, "max_tokens": 600}


HELD = [*THINKERS, "llama3_2", "lfm2_v2", "mistral_medium_3_5", "phi4_mini", "granite3", "mistral_nemo"]
HELD += ["gptoss", "glm4_7", "minicpm5", "kimi_k2", "nemotron_nano", "deepseek_v4"]


@pytest.mark.parametrize("family", families(*HELD))
def test_a_required_or_named_call_meets_its_schema(tmp_path, family):
    named = {"type": "function", "function": {"name": "book"}}
    with babbling(tmp_path, family) as (client, fields):
        # It may make one call after another.
        fields["max_tokens"] = 1500
        for seed, choice in enumerate([named, "required"] * 4):
            _, text, calls, reason = reply_to(client, tools=STRICT, tool_choice=choice, seed=seed, **fields)
            assert (text, reason) == ("", "tool_calls")
            assert choice != named or [name for name, _ in calls] == ["book"]
            for name, arguments in calls:
                jsonschema.validate(arguments, SCHEMAS[name])


def test_a_required_call_follows_a_continued_message_in_harmony(tmp_path):
    with babbling(tmp_path, "gptoss") as (client, fields):
        request = {"tools": STRICT, "tool_choice": "required", "continue_final_message": True, "seed": 1}
        assert client.chat([*ASK, ANSWER], **request, **fields)["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("family", ["qwen3", "gemma4_v5", "gptoss"])
def test_a_strict_tool_may_be_called_but_only_rightly(tmp_path, family):
    with babbling(tmp_path, family) as (client, fields):
        opener = {"qwen3": "<tool_call>", "gemma4_v5": "<|tool_call>", "gptoss": "<|channel|>"}[family]
        fields["logit_bias"][tokenizer_for(template(family)).token_to_id(opener)] = 5
        replies = [reply_to(client, tools=STRICT, seed=seed, **fields) for seed in range(12)]
    # A reply that babbles up to the limit may end inside a call.
    replies = [reply for reply in replies if reply[-1] != "length"]
    assert {reason for *_, reason in replies} == {"stop", "tool_calls"}
    for _, text, calls, _ in replies:
        assert "tool_call>" not in text.replace("</tool_call>", "")
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("family", [*THINKERS, "gptoss"])
def test_a_schema_applies_after_the_thought(tmp_path, family):
    request = {"response_format": {"type": "json_schema", "json_schema": {"name": "booking", "schema": BOOKING}}}
    with babbling(tmp_path, family) as (client, fields):
        replies = [reply_to(client, seed=seed, **request, **fields) for seed in range(6)]
        if family.startswith("qwen"):
            assert (
                reply_to(client, seed=0, chat_template_kwargs={"enable_thinking": False}, **request, **fields)[0] == ""
            )
    assert any(thought for thought, *_ in replies)
    for _, text, _, reason in replies:
        assert reason == "stop"
        jsonschema.validate(json.loads(text), BOOKING)


def test_parameters_that_cannot_be_enforced(tmp_path):
    cases = {
        "uniqueItems": {"properties": {"a": {"type": "array", "uniqueItems": True}}},
        "the tool f: minProperties": {"minProperties": 1},
        "the tool f: .*must point into": {"properties": {"a": {"$ref": "#"}}},
        'the tool f: the parameter "a>b"': {"properties": {"a>b": {}}},
    }
    with babbling(tmp_path, "qwen3_5_think") as (client, _):
        for cause, parameters in cases.items():
            tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
            assert re.match(
                f"UNSUPPORTED_SCHEMA: .*{cause}", refusal(client.chat(ASK, tools=tools, tool_choice="required"))
            )
