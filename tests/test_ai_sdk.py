"""`lanecast/ai` under the AI SDK's own functions, in Node."""

import json
import shutil

import jsonschema
import numpy as np
import pytest

from support import encoders, llama
from support.cli import ROOT
from support.llama import TINY, random_weights
from support.projects import MODULES
from support.vocabulary import TEMPLATE, chat_text, tiny_tokenizer

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize("sdk", ["ai", "ai7"])
def test_text_streams_objects_tools_and_embeddings(project, site, tiny, sdk):
    (tiny / "chat_template.jinja").write_text('{# <tool_call>{"name" #}{{ tools | length if tools }}' + TEMPLATE)
    project.borrow("ai", MODULES / sdk)
    shutil.copy(ROOT / "tests/projects/sdk.js", project.folder)
    embedder = encoders.write_encoder(site / "bert")
    job = {"chat": str(tiny), "embedder": str(embedder), "schema": SCHEMA, "texts": encoders.TEXTS}
    report = json.loads(project.run("node", "sdk.js", json.dumps(job)).splitlines()[-1])

    prompt = tiny_tokenizer().encode(chat_text(("user", "hi"))).ids
    text = tiny_tokenizer().decode(llama.greedy(TINY, random_weights(TINY), prompt, 12))
    assert report["generated"] == [text, "length", len(prompt), 12]
    assert report["streamed"] == [text, "length", len(prompt)]
    assert len(report["pieces"]) > 3
    assert "".join(report["pieces"]) == text
    assert report["again"] == [text, text]

    jsonschema.validate(report["object"], SCHEMA)
    whole, streamed = report["steps"]
    jsonschema.validate(whole["input"], SCHEMA)
    assert whole == streamed
    assert (whole["reason"], whole["output"], whole["grew"]) == ("tool-calls", {"twice": 2 * whole["input"]["a"]}, True)

    want = np.load(encoders.FIXTURE)["bert"]
    assert llama.error(np.array([report["one"], *report["many"]]), want[[0, *range(len(want))]]) < 1e-4
    assert report["failures"] == ["NOT_FOUND", "INVALID_ARGUMENT", "stop"]
