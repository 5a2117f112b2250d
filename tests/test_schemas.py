"""Replies that are constrained to a JSON schema, validated with the jsonschema package."""

import enum
import json
import pathlib
import re
import subprocess
import uuid
from contextlib import contextmanager
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from pydantic import conint, constr
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.cli import ROOT, TIMEOUT
from support.llama import TINY, random_weights
from support.safetensors_model import write_safetensors
from support.serve import serving
from support.vocabulary import tiny_tokenizer


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def nested(levels):
    return {"items": nested(levels - 1)} if levels else {}


def chain(length, link):
    """Each definition is `link` of a reference to the next."""
    return ref(0) | {"$defs": {str(n): link(ref(n + 1)) for n in range(length)} | {str(length): {"type": "null"}}}


SHORT = {"type": "string", "maxLength": 4}
OBJECT = {"type": "object"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    True,
    {"type": "object"},
    {"type": "boolean"},
    {"type": ["string", "null"], "minLength": 2},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 1000, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    {"enum": ["é😀", 'a"\\\n', 1.5, None, [1, {"a": True}]]},
    {"type": "string", "pattern": "^[A-C]{2}-\\d{3}$"},
    record(on={"type": "string", "format": "date"}, at={"type": "string", "format": "ipv4"}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2},
    {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [DIGIT], "additionalItems": SHORT},
    record(name=SHORT, age=DIGIT, tags={"type": "array", "items": SHORT, "maxItems": 2}),
    record(a=DIGIT, b=SHORT, c={"const": "%json {"}) | {"required": ["b"]},
    {"type": "object", "patternProperties": {"^x.$": DIGIT}, "additionalProperties": False, "minProperties": 1},
    {"type": "object", "properties": {"a": SHORT}, "additionalProperties": DIGIT, "required": ["a", "ü"]},
    {"anyOf": [record(a=DIGIT), {"type": "array", "items": SHORT, "minItems": 1}]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 30}, {"multipleOf": 4}]},
    {"oneOf": [ref("a"), ref("b")], "$defs": {tag: record(kind={"const": tag}, n=DIGIT) for tag in "ab"}},
    record(v=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]
# A random model seldom closes what it opened.
CLOSING = {tiny_tokenizer().token_to_id(piece): 4 for piece in '"]},'}


@contextmanager
def chatting(model):
    with serving(model, "--backend", "cpu") as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions.create

        def chat(schema, **fields):
            response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            fields = {"max_tokens": 80, "temperature": 1, "top_p": 1, "response_format": response_format} | fields
            # Random weights would make nothing of it, and the largest schemas are longer than the context.
            hidden = {"show_schema": False}
            return create(model="tiny", messages=[{"role": "user", "content": "hi"}], extra_body=hidden, **fields)

        yield chat


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with chatting(write_safetensors(tmp_path_factory.mktemp("tiny"), TINY, random_weights(TINY))) as chat:
        yield chat


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_every_reply_that_stops_validates_and_streams_alike(chat):
    stopped = []
    for seed, schema in enumerate(SCHEMAS * 5):
        whole = chat(schema, seed=seed, logit_bias=CLOSING).choices[0]
        chunks = [chunk.choices[0] for chunk in chat(schema, seed=seed, logit_bias=CLOSING, stream=True)]
        assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
        assert chunks[-1].finish_reason == whole.finish_reason
        if whole.finish_reason == "stop":
            validate(whole.message.content, schema)
            stopped.append(schema)
    assert len(SCHEMAS) * 5 == 100
    assert len(stopped) >= 85
    assert all(schema in stopped for schema in SCHEMAS)


def test_what_zod_writes_is_enforced(chat):
    """Zod's own parser judges each reply."""
    script = ["node", ROOT / "tests/projects/zod.js"]
    schemas = json.loads(subprocess.check_output(script, timeout=TIMEOUT))
    assert len(schemas) > 60
    replies = {name: first_whole_reply(chat, schema) for name, schema in schemas.items()}
    assert json.loads(subprocess.check_output([*script, json.dumps(replies)], timeout=TIMEOUT)) == []


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


PYDANTIC = [dict[Size, bool], dict[Literal["a", "b"], bool], dict[uuid.UUID, bool], dict[constr(max_length=2), bool]]
PYDANTIC += [tuple[bool, Size], bytes, pathlib.Path, pydantic.UUID4, pydantic.SecretStr, conint(ge=-(2**63), le=2**63)]


@pytest.mark.parametrize("kind", PYDANTIC, ids=range(len(PYDANTIC)))
def test_what_pydantic_writes_is_enforced(chat, kind):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    adapter.validate_json(first_whole_reply(chat, schema))


def first_whole_reply(chat, schema):
    for seed in range(12):
        reply = chat(schema, seed=seed, logit_bias=CLOSING, max_tokens=120).choices[0]
        if reply.finish_reason == "stop" and (reply.message.content.strip("{} \n\t") or seed > 8):
            return reply.message.content
    raise AssertionError(f"no reply ends: {schema}")


def test_json_object_gives_an_object(chat):
    reply = chat(None, response_format={"type": "json_object"}, seed=0, logit_bias=CLOSING).choices[0]
    assert (reply.finish_reason, type(json.loads(reply.message.content))) == ("stop", dict)


@pytest.mark.parametrize("favourite", " \n")
def test_a_model_cannot_loop_on_white_space(chat, favourite):
    [token] = tiny_tokenizer().encode(favourite).ids
    reply = chat(record(a={"const": 1}), seed=0, logit_bias={token: 100}).choices[0]
    assert reply.finish_reason == "stop"
    assert favourite in reply.message.content
    assert json.loads(reply.message.content) == {"a": 1}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (record(a={"not": {"type": "null"}}), '"not"'),
        ({"if": SHORT, "then": SHORT}, '"if"'),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": DIGIT}, "contains"),
        ({"properties": {"a": SHORT}, "propertyNames": SHORT}, "propertyNames"),
        ({"type": "integer", "multipleOf": 99_999_989}, "multipleOf"),
        ({"allOf": [{"multipleOf": step} for step in (99_991, 99_989)]}, "multipleOf"),
        ({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": ["z"]}]} for n in range(12)]} | OBJECT, "large"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [DIGIT, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "const"),
        ({"type": "text"}, "type: text"),
        ({"minimum": "é" * 80}, "minimum"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        ({"$ref": "other.json"}, "$ref"),
        (ref("missing"), "$ref"),
        ({"$ref": "#"}, "no reply"),
        (False, "schema is false"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
        (record(a={"type": "integer", "minimum": 3, "maximum": 2}), "'a' is unsatisfiable"),
        (nested(64), "nested"),
        (chain(3000, lambda link: link), "$ref"),
        (chain(40, lambda link: record(a=link | {"type": "object"}, b=link | {"type": "object"})), "too large"),
        (record(**{f"p{n}": True for n in range(501)}), "properties"),
        ({"const": "a" * 300_000}, "bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(chat, schema, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(schema)
    assert refusal.value.code.upper() == "UNSUPPORTED_SCHEMA"
    assert cause in refusal.value.body["message"]


def test_schemas_at_the_limits_compile(chat):
    wide = {"type": "object", "properties": {f"p{n}": {"type": ["string", "null"]} for n in range(500)}}
    for schema in (nested(63), chain(199, lambda link: link), chain(99, lambda link: record(a=link)), wide):
        assert chat(schema, max_tokens=1, seed=0).choices[0].message.content


def test_each_end_token_can_end_a_reply_and_only_at_its_end(tiny):
    letter = tiny_tokenizer().token_to_id("x")
    (tiny / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2, letter, 5000]}))
    with chatting(tiny) as chat:
        for end in (0, 2, letter):
            # After one digit, the model may go on or end.
            bias = {0: -100, 2: -100, letter: -100} | {end: 100}
            reply = chat({"type": "integer", "minimum": 1}, seed=0, logit_bias=bias).choices[0]
            assert (reply.finish_reason, len(reply.message.content)) == ("stop", 1)
        reply = chat({"type": "string", "minLength": 2, "maxLength": 2}, seed=0, logit_bias={letter: 100}).choices[0]
        assert len(json.loads(reply.message.content)) == 2


@pytest.mark.parametrize("words", [10, 60], ids=["fewer tokens than logits", "more"])
def test_a_sentencepiece_reply_validates(tiny, words):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁{", '▁"', '"', "}", "a"]
    pieces += [f"▁é{n}" for n in range(words)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(tiny / "tokenizer.json"))
    schema = record(a={"const": "😀 é1"}, b=SHORT)
    with chatting(tiny) as chat:
        for seed in range(4):
            reply = chat(schema, seed=seed, logprobs=True, logit_bias={pieces.index("▁{"): 100}).choices[0]
            assert (reply.logprobs.content[0].token, reply.message.content[0]) == (" {", "{")
            validate(reply.message.content, schema)


def test_chat_takes_a_schema_file(lanecast, tmp_path):
    # Most real vocabularies fill the words of a mask exactly.
    config = TINY | {"vocab_size": 320}
    model = write_safetensors(tmp_path / "model", config, random_weights(config))
    schema, file = record(a=DIGIT, b=SHORT), lanecast.folder / "schema.json"
    arguments = ["chat", model, "--prompt", "hi", "--seed", 0, "--json-schema", file]
    file.write_text(json.dumps(schema))
    validate(reply := lanecast.output(*arguments, "--kv-cache", "f32"), schema)
    assert lanecast.output(*arguments, "--kv-cache", "f32", "--backend", "cpu") == reply
    assert "cannot be used with" in lanecast.run(*arguments, "--ignore-eos").stderr
    file.write_text(json.dumps({"not": schema}))
    lanecast.fails("UNSUPPORTED_SCHEMA", re.escape('"not"'), *arguments, "--backend", "cpu")
