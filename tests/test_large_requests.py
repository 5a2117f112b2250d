"""Requests that are too large, or too many at once, are refused within a cap on memory and time."""

import json
import re
import selectors
import socket
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from support import encoders, vision
from support.audio import case, recordings
from support.llama import TINY, random_weights
from support.protocol import Client, refusal
from support.safetensors_model import write_safetensors
from support.serve import Served
from support.sound import babble, base64, wav
from support.whisper import write_whisper

CPU = ["--backend", "cpu"]
MEGABYTE = 1_000_000
TEXT = "a the " * 5 * MEGABYTE
LONG_SCHEMA = {"type": "json_schema", "schema": {"const": TEXT}}


def calls_with_numbers():
    """Each call's arguments are within the limit on values, and are one string until they are parsed."""
    function = {"name": "f", "arguments": '{"a": [' + "1," * MEGABYTE + "1]}"}
    return {"messages": [{"role": "assistant", "tool_calls": [{"id": "a", "function": function}] * 15}]}


@contextmanager
def capped(lanecast, model, *flags):
    """The server's address. Its peak of memory may grow by 400 MB, and it may compute for five seconds."""

    def used():
        peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())
        ticks = (process / "stat").read_text().split()[13:15]
        return int(peak[1]) / 1000, sum(map(int, ticks)) / 100

    with Served(lanecast, model, *CPU, "--client-timeout", 600, *flags) as served:
        process = Path(f"/proc/{served.process.pid}")
        before = used()
        yield served.url
        memory, seconds = (now - then for now, then in zip(used(), before, strict=True))
        print(f"{memory:.0f} MB, {seconds:.2f} s")
        assert memory < 400
        assert seconds < 5


def test_unfinished_uploads_share_one_limit(lanecast, tiny):
    start = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(TEXT) + 1}\r\n\r\n{TEXT}".encode()
    )
    padded = {"max_tokens": 1, "metadata": {"padding": TEXT}}
    with capped(lanecast, tiny) as url:
        with ExitStack() as stack, selectors.DefaultSelector() as answered:
            for _ in range(64):
                upload = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60))
                upload.sendall(start)
                answered.register(upload, selectors.EVENT_READ)
            deadline = time.monotonic() + 30
            while len(refused := answered.select(1)) < 64 - 9:
                assert time.monotonic() < deadline
            assert {key.fileobj.recv(12) for key, _ in refused} == {b"HTTP/1.1 429"}
            assert refusal(Client(url).complete("the", **padded)).startswith("QUEUE_FULL")
            assert "choices" in Client(url).complete("the", max_tokens=1)
        # Their room is free again.
        while "choices" not in Client(url).complete("the", **padded):
            assert time.monotonic() < deadline + 30


@pytest.mark.parametrize(
    ("path", "make", "cause"),
    [
        ("chat/completions", lambda: {"messages": [{"role": "user", "content": TEXT}]}, "CONTEXT_OVERFLOW"),
        (
            "chat/completions",
            lambda: {"messages": [{"role": "user", "content": TEXT[:3000]}] * 10_000},
            "CONTEXT_OVERFLOW",
        ),
        ("chat/completions", calls_with_numbers, "more than 1048576 JSON values"),
        ("completions", lambda: {"prompt": "the", "stop": TEXT}, "65536 bytes in all"),
        ("responses", lambda: {"input": "the", "text": {"format": LONG_SCHEMA}}, "UNSUPPORTED_SCHEMA"),
        ("responses", lambda: {"input": TEXT}, "CONTEXT_OVERFLOW"),
        ("responses", lambda: {"input": "the", "instructions": TEXT}, "CONTEXT_OVERFLOW"),
        ("completions", lambda: {"prompt": TEXT}, "CONTEXT_OVERFLOW"),
        ("completions", lambda: {"prompt": [TEXT[:300_000]] * 100}, "CONTEXT_OVERFLOW"),
        ("completions", lambda: {"prompt": [TEXT[:300]] * 90_000}, "90000 choices"),
        ("completions", lambda: {"prompt": [5] * 10 * MEGABYTE}, "more than 1048576 JSON values"),
        ("embeddings", lambda: {"input": TEXT}, "CONTEXT_OVERFLOW"),
        ("embeddings", lambda: {"input": [TEXT[:15_000]] * 2000}, "CONTEXT_OVERFLOW"),
        ("audio/speech", lambda: {"input": TEXT}, "4096 characters"),
    ],
)
def test_thirty_megabytes_are_refused_at_once(lanecast, site, tiny, path, make, cause):
    writers = {
        "embeddings": lambda: encoders.write_encoder(site / "bert"),
        "audio/speech": lambda: case("pockettts").write_gguf(lanecast.folder),
    }
    with capped(lanecast, writers.get(path, lambda: tiny)()) as url:
        assert cause in refusal(Client(url).post(path, **make()))


def test_so_are_they_with_a_context_of_a_million_tokens(lanecast, site):
    config = TINY | {"max_position_embeddings": 1 << 20}
    with capped(lanecast, write_safetensors(site, config, random_weights(config))) as url:
        assert "the limit is 9437184" in refusal(Client(url).chat([{"role": "user", "content": TEXT}]))


def test_so_is_whisper_s_prompt(lanecast, site):
    _, sound = recordings(lanecast.folder, [16000])
    with capped(lanecast, write_whisper(site, case("whisper"))) as url:
        audio = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").audio
        with pytest.raises(openai.BadRequestError) as refused:
            audio.transcriptions.create(model="any", file=sound, prompt=TEXT)
        assert refused.value.code == "CONTEXT_OVERFLOW"


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_copies_of_a_file_are_refused_at_the_first_that_does_not_fit(lanecast, site, kind):
    if kind == "image":
        model = vision.case("qwen2vl").write(site)
        part = {"type": "image_url", "image_url": {"url": vision.data_url(vision.picture(60, 90))}}
    else:
        model = case("qwen3a").write(site)
        part = {"type": "input_audio", "input_audio": {"data": base64(wav(babble(30000)))}}
    with capped(lanecast, model, "--context", 128) as url:
        refused = refusal(Client(url).chat([{"role": "user", "content": [part] * 200}]))
    found = re.fullmatch(rf"CONTEXT_OVERFLOW: {kind} (\d+): it has (\d+) tokens, .*", refused)
    assert found, refused
    assert int(found[1]) == 128 // int(found[2]) + 1


def test_commas_in_a_text_are_no_values(lanecast, tiny):
    with capped(lanecast, tiny) as url:
        assert "choices" in Client(url).complete("the", max_tokens=1, metadata={"a": '\\",[{' * MEGABYTE})


IN_NODE = """
import { load } from 'lanecast';
const [chat, embedder, speaker] = await Promise.all(process.argv.slice(2).map((name) => load(name)));
const text = 'a the '.repeat(5e6);
const calls = [
  () => chat.chat.completions.create({ messages: [{ role: 'user', content: text }] }),
  () => chat.completions.create({ prompt: text }),
  () => embedder.embeddings.create({ input: text }),
  () => speaker.audio.speech.create({ input: text }),
];
const report = [];
for (const call of calls) {
  const [peak, start] = [process.resourceUsage().maxRSS, process.cpuUsage()];
  const code = await call().catch((error) => error.code);
  report.push([code, (process.resourceUsage().maxRSS - peak) / 1e3, process.cpuUsage(start).user / 1e6]);
}
console.log(JSON.stringify(report));
await Promise.all([chat, embedder, speaker].map((model) => model.dispose()));
"""


def test_the_package_refuses_them_too(project, site, tiny):
    (site / "speaker").mkdir()
    models = [tiny, encoders.write_encoder(site / "bert"), case("pockettts").write_gguf(site / "speaker")]
    project.write({"large.js": IN_NODE})
    report = json.loads(project.run("node", "large.js", *models).splitlines()[-1])
    print(report)
    codes, megabytes, seconds = zip(*report, strict=True)
    assert codes == ("CONTEXT_OVERFLOW",) * 3 + ("INVALID_ARGUMENT",)
    assert max(megabytes) < 400
    assert max(seconds) < 5
