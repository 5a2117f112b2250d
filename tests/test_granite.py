"""Schemas and tools on a trained model, whose vocabulary has `<think>` though its template has no thoughts."""

import json

import openai
import pydantic

from support.hub import download
from support.serve import serving

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather now.", "parameters": WEATHER}}
]
ASKED = {"model": "granite", "temperature": 0, "max_tokens": 48}


class Capital(pydantic.BaseModel):
    city: str


class Cryptic(pydantic.BaseModel):
    x: str = pydantic.Field(description="The name of the person's cat")


def ask(question):
    return [{"role": "user", "content": question}]


def schemas(chat):
    question = ask("Name the capital of France.")
    message = chat.parse(messages=question, response_format=Capital, **ASKED).choices[0].message
    assert (message.parsed, message.model_extra) == (Capital(city="Paris"), {})
    choice = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"enum": ["Oslo", "Paris", "Rome"]}}}
    assert chat.create(messages=question, response_format=choice, **ASKED).choices[0].message.content == '"Paris"'
    # Only its description tells what the field is for.
    story = {"messages": ask("Anna lives in Oslo with her cat Milo."), "response_format": Cryptic}
    assert chat.parse(**story, **ASKED).choices[0].message.parsed.x == "Milo"


def tool_loop(chat):
    messages = ask("What is the weather in Oslo?")
    with chat.stream(messages=messages, tools=TOOLS, **ASKED) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert len(pieces) > 3

    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": -17}'}]
    second = chat.create(messages=messages, tools=TOOLS, **ASKED).choices[0]
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
    assert "-17" in second.message.content


def test_schemas_and_a_tool_loop():
    files = ["model.safetensors", "generation_config.json", "chat_template.jinja"]
    with serving(download("ibm-granite/granite-4.0-350m", *files), "--backend", "cpu") as url:
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions
        schemas(chat)
        tool_loop(chat)
