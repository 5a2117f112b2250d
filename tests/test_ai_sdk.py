"""`lanecast/ai` under the AI SDK's own functions, in Node."""

import json
import shutil
import wave
from base64 import b64decode
from io import BytesIO

import jsonschema
import numpy as np
import pytest

from support import classifiers, encoders, llama
from support.cli import ROOT
from support.llama import TINY, random_weights
from support.piper import real_voice
from support.projects import MODULES
from support.scripted import write_scripted
from support.vocabulary import TEMPLATE, chat_text, tiny_tokenizer
from support.whisper import real_whisper, words_of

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


STREAMED_CALL = """
import { jsonSchema, stepCountIs, streamText, tool } from 'ai';
import { lanecast } from 'lanecast/ai';
const tools = { weather: tool({ inputSchema: jsonSchema({ type: 'object' }), execute: () => 'rain' }) };
async function run(settings) {
  const stream = streamText({ model: lanecast(process.argv[2]), prompt: 'Hi', tools, ...settings });
  const parts = [];
  for await (const part of stream.fullStream) if (part.type.startsWith('tool-')) parts.push(part);
  return { parts, text: await stream.text, usage: (await stream.steps)[0].usage };
}
const all = [{ stopWhen: stepCountIs(2) }, { maxOutputTokens: 8 }, { reasoning: 'none' }];
console.log('\\n%j', await Promise.all(all.map(run)));
await lanecast.dispose();
"""


@pytest.mark.parametrize("sdk", ["ai", "ai7"])
def test_a_call_s_input_streams_as_it_is_made(project, site, sdk):
    project.borrow("ai", MODULES / sdk)
    project.write({"call.js": STREAMED_CALL})
    whole, cut, thoughtless = json.loads(project.run("node", "call.js", write_scripted(site)).splitlines()[-1])

    start, *deltas, end, called, result = whole["parts"]
    assert [it["type"] for it in [start, end, called]] == ["tool-input-start", "tool-input-end", "tool-call"]
    assert {it["id"] for it in [start, *deltas, end]} == {called["toolCallId"]}
    assert len(deltas) > 1
    assert json.loads("".join(it["delta"] for it in deltas)) == called["input"] == {"city": "Paris"}
    assert (result["output"], whole["text"]) == ("rain", "It rains there.")
    assert whole["usage"]["outputTokenDetails"] == {"reasoningTokens": 3, "textTokens": 7}
    # A call that breaks off is not made.
    assert {it["type"] for it in cut["parts"]} == {"tool-input-start", "tool-input-delta", "tool-input-end"}
    # Qwen3's template then writes an empty thought. Only version 7 has the setting.
    assert (thoughtless["usage"]["inputTokens"] > whole["usage"]["inputTokens"]) == (sdk == "ai7")


SEARCH_AND_SOUND = """
import { experimental_generateSpeech as generateSpeech, experimental_transcribe as transcribe, rerank } from 'ai';
import { lanecast } from 'lanecast/ai';
const { reranker, voice, whisper, query, documents } = JSON.parse(process.argv[2]);
const model = lanecast.rerankingModel(reranker);
const { ranking } = await rerank({ model, query, documents, topN: 3 });
const objects = await rerank({ model, query, documents: [{ a: 1 }, { b: 2 }] });
const strings = await rerank({ model, query, documents: ['{"a":1}', '{"b":2}'] });
const settings = { text: 'Good morning.', outputFormat: 'mp3', providerOptions: { lanecast: { temperature: 0 } } };
const { audio, warnings } = await generateSpeech({ model: lanecast.speechModel(voice), ...settings });
const heard = await transcribe({ model: lanecast.transcriptionModel(whisper), audio: audio.uint8Array });
const scores = [objects, strings].map(({ ranking }) => ranking.map(({ score }) => score));
console.log('\\n%j', { ranking, scores, sound: audio.base64, mediaType: audio.mediaType, warnings, heard });
await lanecast.dispose();
"""


@pytest.mark.parametrize("sdk", ["ai", "ai7"])
def test_reranking_speech_and_transcription(project, site, sdk):
    project.borrow("ai", MODULES / sdk)
    project.write({"call.js": SEARCH_AND_SOUND})
    job = {"reranker": classifiers.write_reranker(site), "voice": real_voice(), "whisper": real_whisper()}
    job |= {"query": classifiers.QUERY, "documents": classifiers.DOCUMENTS}
    report = json.loads(project.run("node", "call.js", json.dumps(job, default=str)).splitlines()[-1])

    want = 1 / (1 + np.exp(-np.array(classifiers.expected()["bert ranks"])))
    best = np.argsort(-want)[:3]
    assert [it["document"] for it in report["ranking"]] == [classifiers.DOCUMENTS[index] for index in best]
    assert [it["score"] for it in report["ranking"]] == pytest.approx(want[best], 1e-4)
    assert report["scores"][0] == report["scores"][1]

    assert (report["mediaType"], [it["feature"] for it in report["warnings"]]) == ("audio/wav", ["outputFormat"])
    with wave.open(BytesIO(b64decode(report["sound"]))) as file:
        seconds = file.getnframes() / file.getframerate()
    heard = report["heard"]
    assert (words_of(heard["text"]), heard["language"]) == (["good", "morning"], "en")
    assert heard["durationInSeconds"] == pytest.approx(seconds, abs=0.01)
    assert [words_of(it["text"]) for it in heard["segments"]] == [["good", "morning"]]
    assert 0 <= heard["segments"][0]["startSecond"] < heard["segments"][0]["endSecond"]
