"""Servers and networks that misbehave, met by the command line and by a page on another origin."""

import functools
import itertools
import json
import random
import re
import shutil
import threading
import time
from email.utils import formatdate

import numpy as np
import onnx
import pytest

from support import llama
from support.browser import navigate, run
from support.gguf_model import write_gguf
from support.llama import TINY, random_weights
from support.marks import only_full
from support.onnx_model import Style, write_onnx
from support.safetensors_model import write_safetensors
from support.server import CHUNK, Behaviour, Server
from support.vocabulary import chat_text, tiny_tokenizer, write_text_files

# Three chunks long, and the reply depends on each.
BIG = TINY | {"intermediate_size": 13_000}
REQUEST = ["--prompt", "hi", "--max-tokens", 6, "--temperature", 0, "--backend", "cpu", "--kv-cache", "f32"]
ANSWER = """
const answer = async (source, options) => {
  const model = await load(source, { backend: 'cpu', kvCache: 'f32', ...options });
  const reply = await model.chat.completions.create(ask('hi', { max_tokens: 6 }));
  await model.dispose();
  return reply.choices[0].message.content;
};
"""


@functools.cache
def expected():
    prompt = tiny_tokenizer().encode(chat_text(("user", "hi"))).ids
    return tiny_tokenizer().decode(llama.greedy(BIG, random_weights(BIG), prompt, 6))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("big") / "model.gguf", BIG, random_weights(BIG))


@pytest.fixture
def big(site, original):
    (site / "owner/big").mkdir(parents=True)
    return shutil.copyfile(original, site / "owner/big/model.gguf")


@pytest.fixture
def host(site, big):
    host = Server(site)
    host.model = f"{host.url}/owner/big/model.gguf"
    yield host
    host.stop()


@pytest.fixture(params=["native", "page"])
def answer(request, lanecast, host):
    """Gives the reply, or `CODE: message`."""

    def natively(model, token=""):
        lanecast.env |= {"HF_ENDPOINT": host.url, "HF_TOKEN": token}
        result = lanecast.run("chat", model, *REQUEST, "--json")
        if result.returncode == 0:
            return json.loads(result.stdout)["text"]
        return ": ".join(re.search(r"error\[(\w+)\]: (.*)", result.stderr).groups())

    def in_page(model, token=None):
        script = f"{ANSWER} return answer(model, options).catch((error) => `${{error.code}}: ${{error.message}}`);"
        return run(
            request.getfixturevalue("page"), script, model=model, options={"hfEndpoint": host.url, "hfToken": token}
        )

    return natively if request.param == "native" else in_page


BEHAVIOURS = {
    "ignores ranges": ({"ignores_ranges": True}, 1),
    "refuses HEAD": ({"refuses_head": True}, 4),
    "shifts a range and is busy": ({"faults": ["shift", (503, {})]}, 5),
    "hides its headers and compresses": ({"hides_headers": True, "compresses": True}, 3),
}


@pytest.mark.parametrize(("behaviour", "downloads"), BEHAVIOURS.values(), ids=BEHAVIOURS)
def test_awkward_servers(answer, request, host, behaviour, downloads):
    host.behaviour = Behaviour(**behaviour | {"faults": list(behaviour.get("faults", []))})
    assert answer(host.model) == expected()
    # Only a page has headers hidden from it, and then asks for the size.
    asks_size = host.behaviour.hides_headers and request.node.callspec.params["answer"] == "page"
    assert len(host.downloads()) == downloads + asks_size


def test_a_server_that_refuses_a_range_past_the_end(answer, host, tiny_gguf):
    plain = answer(f"{host.url}/tiny.gguf?first")
    host.behaviour.refuses_long_ranges = True
    assert answer(f"{host.url}/tiny.gguf") == plain
    assert len(host.downloads()) == 1 + 2


def test_replies_that_break_off_go_on_from_their_last_byte(answer, host):
    host.behaviour.faults = ["drop"] * 6
    assert answer(host.model) == expected()
    # A browser may discard what it had not yet handed over.
    assert len({start for start in host.starts(".gguf") if 0 < start < CHUNK}) >= 2


def test_a_stall_is_timed_out(lanecast, page, host):
    """Both at once, since it takes half a minute."""
    host.behaviour.faults = ["stall"] * 2
    with lanecast.start("chat", host.model, *REQUEST, "--json") as native:
        assert run(page, f"{ANSWER} return answer(model);", model=host.model) == expected()
        assert json.load(native.stdout)["text"] == expected()
    assert host.starts(".gguf").count(CHUNK // 2) == 2


@pytest.mark.parametrize("header", ["seconds", "date", "limit"])
def test_a_server_that_asks_for_a_pause_gets_it(answer, host, header):
    times = []

    def before(_):
        times.append(time.time())
        asks = {"seconds": {"Retry-After": "2"}, "limit": {"RateLimit": '"resolvers";r=0;t=2'}}
        if len(times) == 1:
            host.behaviour.faults = [(429, asks.get(header, {"Retry-After": formatdate(times[0] + 3, usegmt=True)}))]

    host.behaviour.before = before
    assert answer(host.model) == expected()
    assert times[1] - times[0] >= 1.9


def test_failures_that_last(answer, host, site):
    for faults, outcome in [
        ([(500, {})] * 4, "NETWORK: .*HTTP 500"),
        ([(400, {})], "NETWORK: .*HTTP 400"),
        ([(429, {"Retry-After": "3600"})], "NETWORK: .*too many requests.*3600 s"),
    ]:
        host.behaviour.faults, count = faults, len(host.downloads()) + len(faults)
        assert re.match(outcome, answer(f"{host.model}?secret"))
        assert len(host.downloads()) == count
    (site / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert re.match("UNKNOWN_FORMAT: .*Git LFS", answer(f"{host.url}/pointer.gguf"))
    assert "secret" not in answer(host.url.replace("//", "//me:secret@") + "/absent.gguf?secret")


def test_a_failed_download_leaves_no_entry(lanecast, host):
    host.behaviour.faults = ["drop", *[(503, {})] * 4]
    lanecast.fails("NETWORK", "HTTP 503", "chat", host.model, *REQUEST)
    assert lanecast.cached_files() == []


def test_a_file_that_is_replaced_during_a_load_is_never_mixed(answer, host, big):
    right = big.read_bytes()
    write_gguf(big, BIG, {name: weight[::-1].copy() for name, weight in random_weights(BIG).items()})
    once = threading.Lock()

    def replace(start):
        if start > 0 and once.acquire(blocking=False):
            (new := big.with_suffix(".new")).write_bytes(right)
            new.replace(big)

    host.behaviour.before = replace
    assert re.match("NETWORK: .*changed while it was loading", answer(host.model))
    assert answer(host.model) == expected()


def test_a_hub_whose_signed_addresses_expire_gets_the_token_alone(answer, host, site):
    storage = Server(site)
    host.behaviour, storage.behaviour.faults = Behaviour(gated=True, redirects_to=storage.url), [(403, {})]
    assert answer("owner/big", "made-up") == expected()
    storage.stop()
    assert len(host.downloads(".gguf")) == len(storage.downloads()) == 4
    assert {seen.authorization for seen in storage.seen} == {None}


def test_the_hub_says_why_it_refuses(answer, host):
    for code, outcome in {
        "GatedRepo": "ACCESS_DENIED: .*accept its terms",
        "RepoNotFound": "NOT_FOUND: owner/big: there is no such repository",
        "RevisionNotFound": "NOT_FOUND: owner/big: .*no such revision",
    }.items():
        host.behaviour.error_code = code
        assert re.match(outcome, answer("owner/big", "made-up"))
    assert answer("owner/big", "made\nup") == "INVALID_ARGUMENT: the token has a space or a character outside ASCII"


def test_a_gguf_in_parts(answer, host, site):
    write_gguf(site / "owner/big/split.gguf", BIG, random_weights(BIG), tensors_per_part=8)
    assert answer(f"{host.url}/owner/big/split-00002-of-00003.gguf") == expected()
    (site / "owner/big/model.gguf").unlink()
    assert answer("owner/big") == expected()
    (site / "owner/big/split-00002-of-00003.gguf").replace(site / "owner/big/split-00003-of-00003.gguf")
    assert re.match(
        "INVALID_MODEL: .*is not part 3|NOT_FOUND: .*00002", answer(f"{host.url}/owner/big/split-00001-of-00003.gguf")
    )


def test_later_chunks_are_fetched_while_earlier_ones_are_awaited(answer, host):
    last, overlapped = threading.Event(), []
    host.behaviour.before = lambda start: last.set() if start > CHUNK else start and overlapped.append(last.wait(20))
    assert answer(host.model) == expected()
    assert overlapped == [True]


def test_an_onnx_file_with_inline_weights_is_read_ahead_once_and_with_progress(page, host, site):
    model = write_onnx(site / "inline/model.onnx", Style(external=False))
    write_text_files(model.parent)
    # Unused weights, so that the file has five chunks.
    proto = onnx.load(model)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.zeros(1 << 20, np.float32), f"pad{index}") for index in range(9)
    )
    onnx.save(proto, model)
    later, overlapped = threading.Event(), []
    host.behaviour.before = lambda start: later.set() if start > CHUNK else start and overlapped.append(later.wait(20))
    script = "const seen = []; await load(url, { backend: 'cpu', onProgress: (it) => seen.push(it) }); return seen;"
    progress = run(page, script, url=f"{host.url}/inline/model.onnx")
    loaded, size = [update["loaded"] for update in progress], model.stat().st_size
    assert loaded == sorted(loaded)
    assert (progress[0]["total"], progress[-1]["total"]) == (size, loaded[-1])
    assert any(0.3 < bytes / size < 0.7 for bytes in loaded)
    assert (overlapped, len(host.downloads(".onnx"))) == ([True], 5)


PROGRESS = """
const seen = [];
const stop = new AbortController();
const onProgress = (it) => seen.push(it) && it.loaded >= until && stop.abort();
const options = { backend: 'cpu', hfEndpoint, onProgress, signal: stop.signal };
await load(model, options).then((it) => it.dispose(), (error) => { if (error.code !== 'ABORTED') throw error; });
return seen;
"""


def progress_of(page, host, model, until=1e12):
    return run(page, PROGRESS, model=model, hfEndpoint=host.url, until=until)


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_progress_moves_within_the_first_chunk(page, host, big, ignores_ranges):
    """The server sends no more than a megabyte, so the load ends only if that is reported."""
    host.behaviour = Behaviour(ignores_ranges=ignores_ranges, budget=1e6)
    last = progress_of(page, host, host.model, until=900_000)[-1]
    assert 900_000 <= last["loaded"] == last["downloaded"] <= 1e6
    assert last["total"] == big.stat().st_size


def test_progress_counts_each_byte_of_each_file_once_and_tells_the_cache_from_the_network(page, host, site):
    write_safetensors(site / "owner/sharded", BIG, random_weights(BIG), shards=2)
    host.behaviour.faults = ["drop"]
    first, again = progress_of(page, host, "owner/sharded"), progress_of(page, host, "owner/sharded")
    fetched = {it.path for it in host.downloads() if it.path.startswith("/owner/") and "/resolve/" not in it.path}
    size = sum((site / path[1:]).stat().st_size for path in fetched)
    for progress in first, again:
        loaded = [it["loaded"] for it in progress]
        assert loaded == sorted(loaded)
        assert [it["total"] for it in progress if it["loaded"] == it["total"]] == [loaded[-1]] == [size]
    assert max(b["loaded"] - a["loaded"] for a, b in itertools.pairwise(first[1:])) <= 64 << 10
    assert (first[-1]["downloaded"], again[-1]["downloaded"]) == (size - 1, 0)


UNTIL_A_CHUNK_IS_STORED = """
globalThis.loading = failure(load(model, { backend: 'cpu' }));
while ((await cache.list()).length === 0) await new Promise((go) => setTimeout(go, 10));
"""
NAMES = "return (await cache.list()).map((it) => it.model);"


def test_a_whole_file_that_is_still_arriving_is_listed_by_its_name(page, host):
    host.behaviour = Behaviour(ignores_ranges=True, budget=1.5 * CHUNK)
    assert run(page, UNTIL_A_CHUNK_IS_STORED + NAMES, model=host.model) == [host.model]


def test_a_download_that_goes_on_after_its_removal_is_listed_by_its_name(page, host):
    asked, removed = threading.Event(), threading.Event()
    host.behaviour.before = lambda start: start and (asked.set(), removed.wait(60))
    run(page, UNTIL_A_CHUNK_IS_STORED, model=host.model)
    assert asked.wait(60)
    assert run(page, f"await cache.remove(model); {NAMES}", model=host.model) == []
    removed.set()
    assert run(page, f"await loading; {NAMES}") == [host.model]


@pytest.mark.parametrize("seeds", [range(6), only_full(range(6, 50))], ids=str)
def test_a_load_that_is_killed_resumes_with_what_is_missing(lanecast, host, big, seeds):
    options = ["--temperature", 0, "--backend", "cpu"]
    _, logits = lanecast.logits(big, [5, 6], 2, *options)
    for seed in seeds:
        url, host.behaviour.budget = f"{host.model}?{seed}", random.Random(seed).randrange(big.stat().st_size)
        host.stalled.clear()
        with lanecast.start("complete", url, "--tokens", 5, *options) as killed:
            assert host.stalled.wait(60)
            time.sleep(random.Random(seed).random() / 20)
            killed.kill()
        kept = {int(file.name.split("-")[1]) for file in lanecast.cached_files() if "-" in file.name}
        # The first chunk counts once the file's size has been recorded.
        kept -= set() if any(lanecast.cache.rglob("about")) else {0}
        assert sum(model["bytes"] for model in lanecast.json("cache", "list")) >= len(kept - {2}) * CHUNK
        host.behaviour.budget, host.seen = float("inf"), []
        assert np.array_equal(lanecast.logits(url, [5, 6], 2, *options)[1], logits)
        assert host.starts(".gguf") == [index * CHUNK for index in range(3) if index not in kept]
        lanecast.output("cache", "remove", url)


def test_a_page_that_is_reloaded_resumes_and_heals(page, host):
    host.behaviour.budget = CHUNK + 1000
    run(page, "load(model, { backend: 'cpu' }).catch(() => {})", model=host.model)
    assert host.stalled.wait(60)
    page.reload()
    host.behaviour.budget, host.seen = float("inf"), []
    assert run(page, f"{ANSWER} return answer(model);", model=host.model) == expected()
    assert host.starts(".gguf") == [CHUNK, 2 * CHUNK]

    damage = """
    let root = await navigator.storage.getDirectory();
    for (const name of ['lanecast', 'v1']) root = await root.getDirectoryHandle(name);
    const [folder] = await Array.fromAsync(root.values());
    const file = (await Array.fromAsync(folder.values())).find(({ name }) => name.endsWith('-1'));
    const stream = await file.createWritable({ keepExistingData: true });
    await stream.write('damage');
    await stream.close();
    """
    host.seen = []
    assert run(page, f"{ANSWER} {damage} return answer(model);", model=host.model) == expected()
    assert host.starts(".gguf") == [CHUNK]


def test_several_processes_at_once(lanecast, host):
    for process in [lanecast.start("chat", host.model, *REQUEST, "--json") for _ in range(3)]:
        output, warnings = process.communicate()
        assert (json.loads(output)["text"], warnings) == (expected(), b"")
    assert len(lanecast.cached_files()) == 4


def test_two_tabs_at_once_share_the_download(browser, app, host):
    together = threading.Barrier(2)
    host.behaviour.before = lambda start: time.sleep(0.5) if start else together.wait(60)
    with browser.new_context() as context:
        tabs = [context.new_page() for _ in range(2)]
        for tab in tabs:
            navigate(tab, app)
            run(tab, f"{ANSWER} globalThis.reply = answer(model);", model=host.model)
        assert [tab.evaluate("reply") for tab in tabs] == [expected()] * 2
    assert host.starts(".gguf") == [0, 0, CHUNK, 2 * CHUNK]


@pytest.mark.parametrize(
    "method", ["StorageManager.prototype.getDirectory", "FileSystemWritableFileStream.prototype.write"]
)
def test_a_forbidden_or_full_store_is_one_warning(page, host, method):
    warnings = []
    page.on("console", lambda message: warnings.append(message.text))
    script = f"{method} = async () => {{ throw new DOMException('no', 'QuotaExceededError'); }}; {ANSWER}"
    assert run(page, f"{script} return answer(model, {{ worker: false }});", model=host.model) == expected()
    assert len([text for text in warnings if "will not be cached" in text]) == 1


def test_offline_the_hub_gets_no_request_for_a_missing_chunk(lanecast, host):
    lanecast.env["HF_ENDPOINT"] = host.url
    lanecast.output("chat", "owner/big", *REQUEST)
    next(lanecast.cache.rglob("*-2")).unlink()
    lanecast.env["HF_HUB_OFFLINE"], host.seen = "1", []
    lanecast.fails("NOT_FOUND", "not wholly in the cache", "chat", "owner/big", *REQUEST)
    assert host.seen == []


def test_listing_and_removing_natively(lanecast, host, big, tiny_gguf):
    lanecast.env["HF_ENDPOINT"], small = host.url, f"{host.url}/tiny.gguf"
    (big.parent / "small-Q8_0.gguf").write_bytes(tiny_gguf.read_bytes())
    for model in ["owner/big:model.gguf", "owner/big:Q8_0", f"{small}?secret"]:
        lanecast.output("chat", model, *REQUEST)
    sizes = [file.stat().st_size for file in (big, tiny_gguf)]

    def listed():
        return {model["model"]: model["bytes"] for model in lanecast.json("cache", "list")}

    assert listed() == {"owner/big": sum(sizes), small: sizes[1]}
    assert re.search(r"MiB  owner/big\n.*MiB    model.gguf\n", lanecast.output("cache", "list"))
    lanecast.fails("NOT_FOUND", "owner/big:Q4_0 is not in the cache", "cache", "remove", "owner/big:Q4_0")
    lanecast.fails("INVALID_ARGUMENT", "without a revision", "cache", "remove", "owner/big@v2")
    lanecast.output("cache", "remove", "owner/big:Q8_0")
    assert listed() == {"owner/big": sizes[0], small: sizes[1]}
    for model in ["owner/big", small]:
        lanecast.output("cache", "remove", model)
    assert lanecast.cached_files() == []


def test_listing_and_removing_in_a_page(page, server, tiny_gguf):
    script = """
    const empty = await cache.list();
    await (await load('/tiny.gguf', { backend: 'cpu' })).dispose();
    const [held, freed] = [await cache.list(), await cache.remove('/tiny.gguf')];
    return [empty, held, freed, await cache.list(), await failure(cache.remove('a/b'))];
    """
    url, size = f"{server.url}/tiny.gguf", tiny_gguf.stat().st_size
    held = [{"model": url, "bytes": size, "files": [{"url": url, "bytes": size, "size": size}], "prefixes": []}]
    assert run(page, script) == [[], held, size, [], "NOT_FOUND: a/b is not in the cache"]
