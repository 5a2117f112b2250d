"""OpenAI's clients, the AI SDK and LangChain at their defaults, against the server."""

import hashlib
import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from support import audio, encoders
from support.cli import ROOT
from support.hub import download
from support.llama import error
from support.projects import command
from support.protocol import Client, refusal
from support.scripted import write_scripted
from support.serve import Served, serving
from support.vocabulary import tiny_tokenizer
from support.whisper import write_whisper

CPU = ["--backend", "cpu", "--kv-cache", "f32"]
HI = {"role": "user", "content": "Hi"}
# Two turns, the end of a tool loop, and an object.
SAID = ["Good morning.", "Hello again.", "It rains there.", {"city": "Rome"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
VECTORS = dict(np.load(encoders.FIXTURE))


class Rome(pydantic.BaseModel):
    city: Literal["Rome"]


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    with serving(write_scripted(tmp_path_factory.mktemp("scripted")), *CPU) as url:
        yield f"{url}/v1"


def in_javascript(*arguments):
    return json.loads(command(ROOT / "tests", "node", "projects/clients.mjs", *arguments))


def test_javascript_s_clients_chat(base_url):
    report = in_javascript("conversations", base_url)
    assert report == {f"{it} {api}": SAID for it in ["openai", "ai", "langchain"] for api in ["chat", "responses"]}


def test_javascript_s_clients_embed(site):
    with serving(encoders.write_encoder(site), *CPU) as url:
        report = in_javascript("embeddings", f"{url}/v1", *encoders.TEXTS)
    assert report.keys() == {"openai", "ai", "langchain"}
    assert max(error(np.array(vectors), VECTORS["bert"]) for vectors in report.values()) < 1e-4


def test_javascript_s_clients_transcribe_as_python_s_does(lanecast, site):
    model, (_, sound) = write_whisper(site, audio.case("whisper")), audio.recordings(lanecast.folder, [16000])
    with serving(model, *CPU) as url:
        api = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        text = api.audio.transcriptions.create(model="any", file=sound).text
        assert text
        assert in_javascript("transcriptions", f"{url}/v1", sound) == {"openai": text, "ai": text}


def test_openai_s_chat(base_url):
    chat = openai.OpenAI(base_url=base_url, api_key="unused").chat.completions
    first = chat.create(model="any", messages=[HI]).choices[0].message
    second = chat.create(model="any", messages=[HI, first.model_dump(), HI]).choices[0].message
    tools = [{"type": "function", "function": WEATHER}]
    with chat.stream(model="any", messages=[HI], tools=tools) as stream:
        called = stream.get_final_completion().choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "rain"}
    told = chat.create(model="any", messages=[HI, called, result], tools=tools).choices[0].message
    parsed = chat.parse(model="any", messages=[HI], response_format=Rome).choices[0].message.parsed
    assert [first.content, second.content, told.content, dict(parsed)] == SAID


def test_openai_s_responses(base_url):
    responses = openai.OpenAI(base_url=base_url, api_key="unused").responses
    first = responses.create(model="any", input="Hi")
    second = responses.create(model="any", input=[HI, *first.output, HI])
    tools = [{"type": "function", **WEATHER}]
    with responses.stream(model="any", input="Hi", tools=tools) as stream:
        called = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": called.output[-1].call_id, "output": "rain"}
    told = responses.create(model="any", input=[result], previous_response_id=called.id, tools=tools)
    parsed = responses.parse(model="any", input="Hi", text_format=Rome).output_parsed
    assert [first.output_text, second.output_text, told.output_text, dict(parsed)] == SAID


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(base_url, use_responses_api):
    @tool
    def weather(city: str) -> str:
        """The forecast."""
        return "rain"

    llm = ChatOpenAI(base_url=base_url, api_key="unused", model="any", use_responses_api=use_responses_api)
    asked = HumanMessage("Hi")
    first = llm.invoke([asked])
    second = llm.invoke([asked, first, asked])
    calling = llm.bind_tools([weather])
    start, *chunks = calling.stream([asked])
    called = sum(chunks, start)
    told = calling.invoke([asked, called, weather.invoke(called.tool_calls[0])])
    assert [first.text, second.text, told.text, dict(llm.with_structured_output(Rome).invoke("Hi"))] == SAID


def test_a_model_is_retrieved_by_its_id(lanecast, server, tiny):
    lanecast.env["HF_ENDPOINT"] = server.url
    with Served(lanecast, "owner/tiny", *CPU) as served:
        api = openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused")
        [listed] = api.models.list()
        assert listed.id == "owner/tiny"
        assert api.models.retrieve("owner/tiny") == listed
        assert api.get("/models/owner/tiny", cast_to=object) == listed.to_dict()
        with pytest.raises(openai.NotFoundError, match="owner/tiny"):
            api.models.retrieve("other")


@pytest.fixture
def tiktoken_cache(tmp_path, monkeypatch):
    """Saves tiktoken its download. It checks the hash of the vocabulary, which js-tiktoken carries."""
    script = "console.log(require('js-tiktoken/ranks/cl100k_base').bpe_ranks)"
    _, _, *tokens = command(ROOT / "tests", "node", "-e", script).split()
    name = hashlib.sha1(b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken").hexdigest()
    ranks = "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)).encode()
    assert hashlib.sha256(ranks).hexdigest() == "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"
    (tmp_path / name).write_bytes(ranks)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))


@pytest.mark.usefixtures("tiktoken_cache")
def test_langchain_s_token_ids_are_refused_with_a_remedy_that_works():
    files = ["model.safetensors", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]
    with serving(download(encoders.MINILM, *files) / files[0], *CPU) as url:
        address = {"base_url": f"{url}/v1", "api_key": "unused"}
        # MiniLM's vocabulary is large enough for the ids of the first, and too small for those of the second.
        for text in ["the end", "Cats sleep peacefully."]:
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                OpenAIEmbeddings(**address).embed_query(text)
        vectors = OpenAIEmbeddings(**address, check_embedding_ctx_length=False).embed_documents(encoders.SENTENCES)
        assert error(np.array(vectors), VECTORS["minilm"]) < 1e-4


@pytest.mark.parametrize("case", ["bert", "qwen3"])
def test_ids_are_embedded_only_between_the_tokenizer_s_special_tokens(site, case):
    if case == "bert":
        model = encoders.write_encoder(site)
        own = [it.ids for it in encoders.word_piece_tokenizer().encode_batch(encoders.TEXTS)]
        cuts = [own[0][1:], own[0][:-1], own[0][1:-1], []]
    else:
        model = encoders.write_qwen3_embedder(site)
        own = [[*it.ids, 2] for it in tiny_tokenizer().encode_batch(encoders.TEXTS)]
        cuts = [own[0][:-1], []]
    with serving(model, *CPU) as url:
        data = Client(url).post("embeddings", input=own)["data"]
        assert error(np.array([it["embedding"] for it in data]), VECTORS[case]) < 1e-4
        for ids in cuts:
            refused = refusal(Client(url).post("embeddings", input=[own[0], ids]))
            assert refused.startswith("INVALID_ARGUMENT: input[1]: these ids lack the special tokens")


def test_a_tokenizer_without_special_tokens_takes_only_text(site):
    tiny_tokenizer().save(str(encoders.write_qwen3_embedder(site) / "tokenizer.json"))
    with serving(site, *CPU) as url:
        assert "send text" in refusal(Client(url).post("embeddings", input=[5, 6]))
        assert len(Client(url).post("embeddings", input="the user")["data"]) == 1
