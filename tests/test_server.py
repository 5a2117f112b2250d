"""`lanecast serve`, through OpenAI's own client and through bare sockets; `embed`; and the flags that shape a reply."""

import http.client
import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import jsonschema
import numpy as np
import openai
import pytest

from support import llama
from support.llama import TINY, random_weights
from support.safetensors_model import write_safetensors
from support.serve import Served, serving
from support.vocabulary import chat_text, tiny_tokenizer

CPU = ("--backend", "cpu", "--kv-cache", "f32")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = "what is the capital of France"
MESSAGES = [{"role": "user", "content": QUESTION}]
SHORT = {"model": "any", "prompt": "the user", "max_tokens": 2}
# It runs until it is cancelled.
ENDLESS = {"model": "any", "prompt": "the user", "logit_bias": {"50": 100}, "max_tokens": 65_000}
ROOMY = TINY | {"max_position_embeddings": 1 << 16}
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_safetensors(tmp_path_factory.mktemp("private") / "tiny", ROOMY, random_weights(ROOMY))
    (folder / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def url(model):
    with serving(model, *CPU) as url:
        yield url


@pytest.fixture(scope="module")
def strict(model):
    """A server whose limits are soon reached."""
    with serving(model, *CPU, "--max-queue", 2, "--max-body", "1kB", "--client-timeout", 2) as url:
        yield url


def client(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def send(url, path, body=None, headers=None, method=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
    return connection


def ask(*request, **options):
    with closing(send(*request, **options)) as connection:
        response = connection.getresponse()
        response.body = response.read().decode()
        return response


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)


def refusal(response):
    assert response.headers["Content-Type"] == "application/json"
    error = json.loads(response.body)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["code"]


def events(stream):
    *data, last = [line.removeprefix("data: ") for line in stream.split("\n\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(text) for text in data]


def await_requests(url, count):
    deadline = time.monotonic() + 30
    while (health := json.loads(ask(url, "/health").body)) != {"status": "ok", "requests": count}:
        assert time.monotonic() < deadline, health
        time.sleep(0.02)


def greedy(text, count, adjust=lambda logits, prompt, reply: logits):
    """The numpy Llama's tokens after the text."""
    prompt, reply, weights = tiny_tokenizer().encode(text).ids, [], random_weights(TINY)
    for _ in range(count):
        reply.append(int(adjust(llama.logits(TINY, weights, prompt + reply)[-1], prompt, reply).argmax()))
    return reply


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_official_client_chats_streams_and_completes(tiny, backend):
    prompt = chat_text(("user", QUESTION))
    expected = tiny_tokenizer().decode(greedy(prompt, 8))
    options = {"model": "any", "max_tokens": 8, "temperature": 0}
    with serving(tiny, "--backend", backend, "--kv-cache", "f32") as url:
        api = client(url)
        assert [model.id for model in api.models.list()] == ["tiny"]
        reply = api.chat.completions.create(messages=MESSAGES, **options)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tiny_tokenizer().encode(prompt)), 8)
        chunks = api.chat.completions.create(messages=MESSAGES, stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        assert api.completions.create(prompt=prompt, **options).choices[0].text == expected
        chunks = api.completions.create(prompt=prompt, stream=True, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_sixty_four_clients_get_a_lone_request_s_answer_or_429(url):
    api, together = client(url), threading.Barrier(64)

    def answer(kind, stream):
        messages = [{"role": "user", "content": QUESTION[: 5 + 5 * kind]}]
        reply = api.chat.completions.create(model="any", messages=messages, max_tokens=6, seed=kind, stream=stream)
        parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
        return "".join(part.content or "" for part in parts)

    def is_answered(index):
        together.wait()
        try:
            assert answer(index % 4, index % 8 < 4) == alone[index % 4]
        except openai.RateLimitError as error:
            refusals.append((error.code, error.response.headers["Retry-After"]))
            return False
        return True

    alone, refusals = [answer(kind, False) for kind in range(4)], []
    assert len(set(alone)) == 4
    with ThreadPoolExecutor(64) as pool:
        assert sum(pool.map(is_answered, range(64))) >= 32
    assert set(refusals) <= {("QUEUE_FULL", "1")}
    await_requests(url, 0)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/nothing", None, (404, "NOT_FOUND")),
        ("/v1/../../etc/passwd", None, (404, "NOT_FOUND")),
        (CHAT, None, (405, "INVALID_ARGUMENT")),
        ("/health", "{}", (405, "INVALID_ARGUMENT")),
        (CHAT, "{", (400, "INVALID_ARGUMENT")),
        (CHAT, "", (400, "INVALID_ARGUMENT")),
        (CHAT, "[]", (400, "INVALID_ARGUMENT")),
        (CHAT, b'"\xff"', (400, "INVALID_ARGUMENT")),
        pytest.param(CHAT, "[" * 100_000, (400, "INVALID_ARGUMENT"), id="nested"),
        (CHAT, {"messages": MESSAGES, "temperature": -1, "stream": True}, (400, "INVALID_ARGUMENT")),
        (COMPLETIONS, {"prompt": [5] * 70_000, "stream": True}, (400, "CONTEXT_OVERFLOW")),
        (COMPLETIONS, {"prompt": [301], "stream": True}, (400, "TOKEN_OUT_OF_RANGE")),
    ],
)
def test_a_bad_request_gets_an_error_in_openai_s_shape(url, path, body, expected):
    assert refusal(ask(url, path, body)) == expected


def test_a_failure_in_mid_stream_is_an_event(tmp_path):
    config = TINY | {"tie_word_embeddings": False}
    weights = random_weights(config)
    weights["model.embed_tokens.weight"][50] = np.nan
    with serving(write_safetensors(tmp_path, config, weights), *CPU) as url:
        response = ask(url, COMPLETIONS, ENDLESS | {"stream": True})
        assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
        *chunks, last = events(response.body)
        assert [chunk["choices"][0]["text"] for chunk in chunks] == [tiny_tokenizer().decode([50])]
        assert last["error"]["code"] == "NON_FINITE_LOGITS"
        with pytest.raises(openai.APIError, match="not finite"):
            list(client(url).completions.create(**ENDLESS, stream=True))
        assert refusal(ask(url, COMPLETIONS, ENDLESS)) == (500, "NON_FINITE_LOGITS")
        assert ask(url, COMPLETIONS, SHORT | {"max_tokens": 1}).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(strict, stream):
    first = send(strict, COMPLETIONS, ENDLESS | {"stream": stream})
    await_requests(strict, 1)
    second = send(strict, COMPLETIONS, ENDLESS | {"stream": stream})
    await_requests(strict, 2)
    full = ask(strict, COMPLETIONS, SHORT)
    assert (refusal(full), full.headers["Retry-After"]) == ((429, "QUEUE_FULL"), "1")
    second.close()
    await_requests(strict, 1)
    first.close()
    await_requests(strict, 0)
    assert ask(strict, COMPLETIONS, SHORT).status == 200


def test_eight_clients_that_take_turns_each_keep_their_conversation(model):
    def cached(user):
        usage = json.loads(ask(url, COMPLETIONS, SHORT | {"prompt": [5] * 30, "user": user}).body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with serving(model, *CPU) as url:
        assert [cached(user) for user in "abcdefgh" * 2] == [0] * 8 + [29] * 8
        # A ninth takes the place of the one that has been idle longest.
        assert [cached(user) for user in "aiab"] == [29, 0, 29, 0]


def test_a_body_past_the_limit_is_refused(strict):
    exact = json.dumps(SHORT).ljust(1000).encode()
    assert ask(strict, COMPLETIONS, exact).status == 200
    # One byte more; the same in chunks; more than the sockets hold, so that the refusal comes in mid-upload.
    for body in [exact + b" ", iter([exact, b" "]), exact * 30_000]:
        assert refusal(ask(strict, COMPLETIONS, body)) == (413, "BODY_TOO_LARGE")
    assert refusal(ask(strict, COMPLETIONS, b"", {"Content-Length": str(1 << 40)})) == (413, "BODY_TOO_LARGE")


def test_slow_clients_are_dropped_and_slow_answers_are_not(strict):
    answering = [send(strict, COMPLETIONS, ENDLESS | {"stream": stream}) for stream in (False, True)]
    await_requests(strict, 2)
    slow_body = send(strict, COMPLETIONS, b"{", {"Content-Length": "100"})
    with connect(strict) as silent, connect(strict) as trickling:

        def trickle():
            for _ in range(300):
                trickling.sendall(b"a")
                time.sleep(0.1)

        trickling.sendall(b"GET /health HTTP/1.1\r\nSlow: ")
        with pytest.raises(ConnectionError):
            trickle()
        assert silent.recv(1) == b""
    response = slow_body.getresponse()
    response.body = response.read()
    assert refusal(response) == (408, "BODY_TOO_SLOW")
    await_requests(strict, 2)
    for connection in answering:
        connection.close()
    await_requests(strict, 0)


def test_a_client_that_stops_reading_holds_neither_the_model_nor_memory(tmp_path):
    write_safetensors(tmp_path, ROOMY | {"vocab_size": 302}, random_weights(ROOMY | {"vocab_size": 302}))
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["x" * 100_000] = 301
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serving(tmp_path, *CPU, "--client-timeout", 600) as url:
        stalled = send(url, COMPLETIONS, ENDLESS | {"logit_bias": {"301": 100}, "stream": True}).getresponse()
        await_requests(url, 0)
        assert ask(url, COMPLETIONS, SHORT).status == 200
        stream = stalled.read().decode()
        assert 4 << 20 < len(stream) < 32 << 20
        assert "fell 4 MiB behind" in events(stream)[-1]["error"]["message"]


def test_a_request_reads_no_file_and_fetches_no_url(url, model, server, site):
    (site / "schema.json").write_text('{"const": "secret"}')
    for target in [f"{server.url}/schema.json", (site / "schema.json").as_uri(), str(site / "schema.json")]:
        labelled = ask(url, COMPLETIONS, SHORT | {"model": target})
        assert (labelled.status, json.loads(labelled.body)["model"]) == (200, "tiny")
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": target}}]}]
        assert refusal(ask(url, CHAT, {"messages": image})) == (400, "INVALID_ARGUMENT")
        reference = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"$ref": target}}}
        response = ask(url, CHAT, {"messages": MESSAGES, "response_format": reference})
        assert refusal(response) == (400, "UNSUPPORTED_SCHEMA")
    assert server.seen == []
    assert model.parent.name not in ask(url, "/v1/models").body


def test_pages_and_rebound_names_are_refused(url):
    for origin in ["https://example.com", "null", url]:
        for method in ["POST", "OPTIONS"]:
            response = ask(url, COMPLETIONS, SHORT, {"Origin": origin, "Content-Type": "text/plain"}, method)
            assert refusal(response) == (403, "ACCESS_DENIED")
            assert "Access-Control-Allow-Origin" not in response.headers
    for host in ["example.com:8080", "localhost.example.com", "127.0.0.1.example.com"]:
        assert refusal(ask(url, "/v1/models", headers={"Host": host})) == (403, "ACCESS_DENIED")
    for host in ["localhost:8080", "LOCALHOST", "[::1]:8080"]:
        assert ask(url, "/v1/models", headers={"Host": host}).status == 200


@pytest.mark.parametrize("by_flag", [False, True])
def test_a_key_and_an_allowed_origin(lanecast, model, by_flag):
    lanecast.env["LANECAST_API_KEY"] = "sesam" if by_flag else "sesame"
    flags = ["--allow-origin", "https://Example.com:443/", *["--api-key", "sesame"] * by_flag]
    with Served(lanecast, model, *CPU, *flags) as served:
        assert client(served.url, "sesame").completions.create(**SHORT).usage.completion_tokens == 2
        for key in ["sesam", "sesamE", "sesamesesame"]:
            with pytest.raises(openai.AuthenticationError):
                client(served.url, key).models.list()
        assert ask(served.url, "/health").status == 200

        page = {"Origin": "https://example.com"}
        wish = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = ask(served.url, CHAT, headers=page | wish, method="OPTIONS")
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
        keyless = ask(served.url, COMPLETIONS, SHORT, page)
        assert refusal(keyless) == (401, "ACCESS_DENIED")
        keyed = ask(served.url, COMPLETIONS, SHORT, page | {"Authorization": "bearer sesame"})
        assert keyed.status == 200
        for response in [preflight, keyless, keyed]:
            assert response.headers["Access-Control-Allow-Origin"] == "https://example.com"
        assert ask(served.url, "/health", headers={"Origin": "https://example.com:8443"}).status == 403
    assert served.log == f"listening on {served.url}\n"


def test_what_is_wrong_at_the_start_shows_before_the_download(lanecast, server, tiny_gguf):
    model = f"{server.url}/tiny.gguf"
    lanecast.fails("IO", "cannot listen on port", "serve", model, "--port", urlsplit(server.url).port)
    lanecast.fails("INVALID_ARGUMENT", "API key", "serve", model, "--api-key", "", status=2)
    assert lanecast.run("serve", model, "--allow-origin", "https://example.com/page").returncode == 2
    assert server.seen == []
    # The model is missing, so nothing is ever served on this address.
    wide = ["serve", "missing", "--host", "0.0.0.0", "--port", 0]
    assert "warning: whoever can reach 0.0.0.0" in lanecast.run(*wide).stderr
    assert "warning" not in lanecast.run(*wide, "--api-key", "sesame").stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_open_requests_with_an_error(lanecast, model, ending):
    with Served(lanecast, model, *CPU) as served, ThreadPoolExecutor(2) as pool, connect(served.url):
        whole, streamed = (pool.submit(ask, served.url, COMPLETIONS, ENDLESS | {"stream": s}) for s in (False, True))
        await_requests(served.url, 2)
        # It is refused only after both have been taken up.
        assert ask(served.url, CHAT, "{").status == 400
        served.process.send_signal(ending)
        assert served.process.wait(30) == 0
        assert refusal(whole.result()) == (503, "ABORTED")
        assert events(streamed.result().body)[-1]["error"]["code"] == "ABORTED"


def test_the_official_client_calls_a_tool(url):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    options = {"model": "any", "messages": MESSAGES, "tools": tools, "tool_choice": "required", "seed": 1}
    options |= {"parallel_tool_calls": False, "max_tokens": 200}
    chat = client(url).chat.completions
    choice = chat.create(**options).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    deltas = [call for chunk in chat.create(**options, stream=True) for call in chunk.choices[0].delta.tool_calls or []]
    assert "".join(delta.function.arguments or "" for delta in deltas) == call.function.arguments

    messages = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert chat.create(model="any", messages=messages, tools=tools, max_tokens=2).usage.completion_tokens == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_keeps_to_a_schema(lanecast, tiny, encoding):
    (lanecast.folder / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding)
    reply = lanecast.json("chat", tiny, "--prompt", QUESTION, "--json-schema", "schema.json", "--seed", 1, *CPU)
    assert reply["finish_reason"] == "stop"
    jsonschema.validate(json.loads(reply["text"]), SCHEMA)


def test_chat_shows_the_model_its_schema(lanecast, tiny):
    def prompt_tokens(prompt, *options):
        return lanecast.json("chat", tiny, "--prompt", prompt, "--max-tokens", 1, *options, *CPU)["usage"][
            "prompt_tokens"
        ]

    (lanecast.folder / "schema.json").write_text('{"properties": {"a": {}}}')
    shown = 'hi\n\nGive your answer as JSON that matches this JSON schema:\n{"properties":{"a":{}}}'
    assert prompt_tokens("hi", "--json-schema", "schema.json") == prompt_tokens(shown)
    assert prompt_tokens("hi", "--json-schema", "schema.json", "--hide-schema") == prompt_tokens("hi")


def test_a_schema_file_is_read_before_the_download(lanecast, server, tiny_gguf):
    command = ["chat", f"{server.url}/tiny.gguf", "--prompt", QUESTION, "--json-schema", "schema.json"]
    lanecast.fails("NOT_FOUND", "schema.json", *command)
    (lanecast.folder / "schema.json").write_text('{"type": ')
    lanecast.fails("INVALID_ARGUMENT", "schema.json is not valid JSON", *command)
    assert server.seen == []


def counts(tokens):
    return np.bincount(np.array(tokens, int), minlength=TINY["vocab_size"])


PENALTIES = {
    "presence": (-1.5, lambda logits, _, reply: logits + 1.5 * (counts(reply) > 0)),
    "frequency": (-1.5, lambda logits, _, reply: logits + 1.5 * counts(reply)),
    "repetition": (0.5, lambda x, prompt, reply: np.where(counts(prompt + reply), np.where(x > 0, x * 2, x / 2), x)),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_flag_gives_the_reference_s_tokens(lanecast, tiny, name):
    expected = {other: greedy(QUESTION, 16, adjust) for other, (_, adjust) in PENALTIES.items()}
    assert expected[name] not in [greedy(QUESTION, 16), *(expected[other] for other in expected if other != name)]
    flags = [f"--{name}-penalty", PENALTIES[name][0], "--temperature", 0, "--max-tokens", 16, "--ignore-eos"]
    assert lanecast.json("complete", tiny, "--prompt", QUESTION, *flags, *CPU)["tokens"] == expected[name]
