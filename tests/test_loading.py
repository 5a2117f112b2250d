"""Folders, URLs and the Hub, and the cache behind the last two."""

import hashlib
import json
import shutil
import zlib

import pytest

from support.gguf_model import write_gguf
from support.llama import TINY, random_weights
from support.onnx_model import Style, write_onnx
from support.server import CHUNK, Server

RUN = ["--tokens", "5,70000,9", "--max-tokens", 3, "--temperature", 0, "--backend", "cpu"]
TINY_RUN = ["--tokens", "5,6", *RUN[2:]]


@pytest.fixture
def big(site):
    """Three chunks long."""
    config = TINY | {"vocab_size": 70_001}
    return write_gguf(site / "big model.gguf", config, random_weights(config))


def test_a_url_is_read_once_by_ranges_and_then_from_the_cache(lanecast, server, big):
    url, local = f"{server.url}/{big.name}?signature=secret", lanecast.json("complete", big, *RUN)
    assert lanecast.json("complete", url, *RUN) == local
    ends = [(0, CHUNK), (CHUNK, 2 * CHUNK), (2 * CHUNK, big.stat().st_size)]
    assert sorted(seen.range for seen in server.downloads()) == sorted(f"bytes={a}-{b - 1}" for a, b in ends)
    assert not any(b"secret" in file.read_bytes() for file in lanecast.cached_files())

    server.seen.clear()
    assert lanecast.json("complete", url, *RUN) == local
    assert [seen.method for seen in server.seen] == ["HEAD"]
    server.stop()
    assert lanecast.json("complete", url, *RUN) == local


@pytest.mark.parametrize(("model", "path"), [("tiny", "owner/tiny/"), ("tiny_onnx", "export/onnx/model.onnx")])
@pytest.mark.parametrize("html", [False, True])
def test_companions_are_found_beside_a_url_also_offline(lanecast, server, request, model, path, html):
    run = ["--prompt", "hi", *RUN[2:]]
    local = lanecast.json("chat", request.getfixturevalue(model), *run)
    server.behaviour.answers_missing_with_html = html
    assert lanecast.json("chat", f"{server.url}/{path}", *run) == local
    server.stop()
    assert lanecast.json("chat", f"{server.url}/{path}", *run) == local


def test_a_replaced_file_is_noticed(lanecast, server, tiny_gguf):
    before = lanecast.json("complete", f"{server.url}/tiny.gguf", *TINY_RUN)
    write_gguf(tiny_gguf, TINY, {name: weight[::-1].copy() for name, weight in random_weights(TINY).items()})
    after = lanecast.json("complete", f"{server.url}/tiny.gguf", *TINY_RUN)
    assert before != after == lanecast.json("complete", tiny_gguf, *TINY_RUN)
    assert len(lanecast.cached_files()) == 2


def test_a_damaged_entry_alone_is_fetched_again(lanecast, server, big):
    before = lanecast.json("complete", f"{server.url}/{big.name}", *RUN)
    [entry] = lanecast.cache.rglob("*-1")
    entry.write_bytes(b"\xff" * 64 + entry.read_bytes()[64:])
    server.seen.clear()
    assert lanecast.json("complete", f"{server.url}/{big.name}", *RUN) == before
    assert [seen.range for seen in server.downloads()] == [f"bytes={CHUNK}-{2 * CHUNK - 1}"]


def test_a_truncated_file_does_not_stay_in_the_cache(lanecast, server, big):
    big.write_bytes(big.read_bytes()[:-1000])
    lanecast.fails("TRUNCATED_FILE", "big model.gguf", "complete", f"{server.url}/{big.name}", *RUN)
    assert lanecast.cached_files() == []


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_cache_that_cannot_be_written_is_only_a_warning(lanecast, server, big, ignores_ranges):
    lanecast.cache.write_text("a file where the folder should be")
    server.behaviour.ignores_ranges = ignores_ranges
    result = lanecast.run("complete", f"{server.url}/{big.name}", *RUN)
    assert result.stdout == lanecast.output("complete", big, *RUN)
    assert result.stderr.count("warning: the model will not be cached") == 1


def test_a_cache_written_to_the_v1_specification_opens(lanecast, server, big):
    """Users keep their caches across releases. This writes one from docs/loading.md alone."""
    server.stop()
    url, data = f"{server.url}/{big.name}", big.read_bytes()
    folder = lanecast.cache / "v1" / hashlib.sha256(url.encode()).hexdigest()[:24]
    folder.mkdir(parents=True)
    entries = {f"abc-{index}": data[index * CHUNK :][:CHUNK] for index in range(3)}
    entries["about"] = json.dumps({"url": url, "version": "abc", "size": len(data)}).encode()
    for name, entry in entries.items():
        (folder / name).write_bytes(entry + zlib.crc32(entry).to_bytes(4, "little"))
    assert lanecast.json("complete", url, *RUN) == lanecast.json("complete", big, *RUN)


def test_a_hub_repository_is_pinned_cached_and_available_offline(lanecast, server, tiny):
    lanecast.env["HF_ENDPOINT"] = server.url
    local = lanecast.json("complete", tiny, *TINY_RUN)
    assert lanecast.json("complete", "owner/tiny", *TINY_RUN) == local
    server.seen.clear()
    assert lanecast.json("complete", "owner/tiny", *TINY_RUN) == local
    assert [seen.path for seen in server.seen] == ["/api/models/owner/tiny/revision/main"]

    server.behaviour.commit = "b" * 40
    server.seen.clear()
    assert lanecast.json("complete", "owner/tiny@refs/pr/1", *TINY_RUN) == local
    assert server.downloads(f"{'b' * 40}/model.safetensors")

    server.seen.clear()
    lanecast.env["HF_HUB_OFFLINE"] = "1"
    assert lanecast.json("complete", "owner/tiny", *TINY_RUN) == local
    lanecast.fails("NOT_FOUND", "offline", "complete", "owner/other", *TINY_RUN)
    assert server.seen == []
    del lanecast.env["HF_HUB_OFFLINE"]
    lanecast.fails("NOT_FOUND", "owner/other", "complete", "owner/other", *TINY_RUN)
    server.stop()
    assert lanecast.json("complete", "owner/tiny", *TINY_RUN) == local


@pytest.mark.usefixtures("tiny")
def test_a_token_goes_to_the_hub_only(lanecast, server, site):
    lanecast.env |= {"HF_ENDPOINT": server.url, "HF_TOKEN": "made-up"}
    lanecast.output("complete", "owner/tiny", *TINY_RUN)
    assert {seen.authorization for seen in server.seen} == {"Bearer made-up"}
    assert not any(b"made-up" in file.read_bytes() for file in lanecast.cached_files())

    shutil.rmtree(lanecast.cache)
    storage = Server(site)
    server.behaviour.redirects_to = storage.url
    lanecast.output("complete", "owner/tiny", *TINY_RUN)
    lanecast.output("complete", f"{storage.url}/owner/tiny/model.safetensors", *TINY_RUN)
    storage.stop()
    assert {seen.authorization for seen in storage.seen} == {None}


@pytest.mark.usefixtures("tiny")
def test_a_gated_repository_loads_once_a_token_is_given(lanecast, server):
    lanecast.env["HF_ENDPOINT"], server.behaviour.gated = server.url, True
    lanecast.env.pop("HF_TOKEN", None)
    lanecast.fails("NOT_FOUND", "needs an access token", "complete", "owner/tiny", *TINY_RUN)
    lanecast.env["HF_TOKEN"] = "made-up"
    lanecast.output("complete", "owner/tiny", *TINY_RUN)


@pytest.mark.usefixtures("tiny_gguf")
def test_a_passing_refusal_costs_no_cached_weights(lanecast, server):
    run = ["complete", f"{server.url}/tiny.gguf", *TINY_RUN]
    lanecast.output(*run)
    server.behaviour.gated = True
    lanecast.fails("NOT_FOUND", "HTTP 401", *run)
    server.behaviour.gated = False
    server.seen.clear()
    lanecast.output(*run)
    assert server.downloads() == []


def test_the_choice_among_several_forms(lanecast, server, tiny):
    lanecast.env["HF_ENDPOINT"] = server.url

    def taken(model):
        result = lanecast.run("complete", model, *TINY_RUN)
        assert result.returncode == 0, result.stderr
        return result.stderr.split()[2]

    write_onnx(tiny / "onnx/model.onnx", Style())
    assert taken(tiny) == "model.safetensors"
    (tiny / "config.json").write_text('{"model_type": "unheard-of"}')
    assert taken(tiny) == "onnx/model.onnx"
    for tag in ("BF16", "F16", "Q8_0", "Q4_K_M"):
        write_gguf(tiny / f"tiny-{tag}.gguf", TINY, random_weights(TINY))
    assert taken(tiny) == taken("owner/tiny") == "tiny-Q4_K_M.gguf"
    assert taken("owner/tiny:f16") == "tiny-F16.gguf"
    (tiny / "tiny-Q4_K_M.gguf").unlink()
    assert taken(tiny) == "tiny-Q8_0.gguf"
    lanecast.output("complete", "owner/tiny:onnx/model.onnx", *TINY_RUN)
    assert server.downloads("model.onnx.data")
    lanecast.fails("NOT_FOUND", "Q2_K.*tiny-F16.gguf", "complete", "owner/tiny:Q2_K", *TINY_RUN)


def test_a_local_path_wins_over_a_repository(lanecast, server, tiny):
    lanecast.env["HF_ENDPOINT"] = server.url
    shutil.copytree(tiny, lanecast.folder / "owner/tiny")
    lanecast.output("complete", "owner/tiny", *TINY_RUN)
    assert server.seen == []
