"""`lanecast/vectors` and the Rust API's example, against numpy and a reader written from the manual."""

import json
import re
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import encoders
from support.browser import WITH_DEADLINE, navigate
from support.cli import BINARY, ROOT, TIMEOUT, Lanecast
from support.hub import download
from support.other_browsers import Listener, current_firefox, run_in
from support.projects import ENVIRONMENT, MODULES, finished
from support.server import Server
from support.vectors import CHANGE, Settings, Stored, read, read_index, removal

FIXTURES = ROOT / "tests/fixtures/vectors"
HELPERS = (ROOT / "tests/projects/vectors.js").read_text()
NAMES = "{ VectorIndex, bytesOf, failure, idsOf, refusals, search, write }"
PAGE = '<!doctype html><link rel="icon" href="data:,"><script type="module" src="./main.js"></script>'
PAIRS = Settings(2, "f32", "cosine")
EACH_KIND = [Settings(7, "f32", "euclidean"), Settings(70, "q8", "cosine"), Settings(64, "q4", "dot")]


class Node:
    """Runs the body of an async function that sees `values`, `fs`, and what projects/vectors.js exports."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "node_modules").mkdir(parents=True)
        (folder / "node_modules/lanecast").symlink_to(ROOT / "pkg")
        (folder / "vectors.mjs").write_text(HELPERS)
        self.scripts = 0

    def command(self, script, **values):
        self.scripts += 1
        body = f"(async ({{ {', '.join(values)} }}) => {{ {script} }})({json.dumps(values)})"
        imports = f"import fs from 'node:fs'; import {NAMES} from './vectors.mjs';"
        (file := self.folder / f"{self.scripts}.mjs").write_text(f"{imports} console.log('%j', await {body} ?? null);")
        return ["node", file]

    def start(self, script, **values):
        line = self.command(script, **values)
        return subprocess.Popen(line, cwd=self.folder, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)

    def __call__(self, script, **values):
        done = finished(self.folder, *self.command(script, **values))
        assert done.stderr == ""
        return json.loads(done.stdout)


class Tab:
    """The same in a page. The tabs of one context share their storage."""

    def __init__(self, context, url):
        self.page = context.new_page()
        navigate(self.page, url)

    def __call__(self, script, **values):
        function = f"async ({{ {', '.join(values)} }}) => {{ const {NAMES} = await import('/vectors.js'); {script} }}"
        return self.page.evaluate(f"(json) => ({WITH_DEADLINE})(({function})(JSON.parse(json)))", json.dumps(values))


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "app")


@pytest.fixture
def new_tab(browser, server, site):
    (site / "lanecast").symlink_to(ROOT / "pkg")
    (site / "vectors.js").write_text(HELPERS.replace("'lanecast/vectors'", "'/lanecast/vectors/index.js'"))
    (site / "index.html").write_text("<!doctype html>")
    with browser.new_context() as context:
        yield lambda: Tab(context, f"{server.url}/index.html")


@pytest.fixture
def tab(new_tab):
    return new_tab()


@pytest.fixture(params=["node", "tab"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def near(hits, tolerance=1e-6):
    return [hit | {"score": pytest.approx(hit["score"], rel=tolerance)} for hit in hits]


class Job:
    """The input of `search` in projects/vectors.js, and a check of its result."""

    def __init__(self, settings, **options):
        rng = np.random.default_rng(0)
        vectors = rng.normal(size=(900, settings.dimensions)) * rng.uniform(0.5, 2, (900, 1))
        entries = [{"id": f"é{rng.integers(1500)}", "vector": vector.round(4).tolist()} for vector in vectors]
        for entry in entries[::2]:
            entry["metadata"] = {"year": int(rng.integers(1900, 2030)), "text": entry["id"]}
        self.settings = settings
        self.input = {
            "name": f"notes/{settings.storage}",
            "options": settings._asdict() | options,
            "batches": [entries[:700], [], entries[700:]],
            "removed": [f"é{number}" for number in range(100)],
            "queries": rng.normal(size=(3, settings.dimensions)).round(4).tolist(),
            "filter": {"year": {"$gte": 2020}},
        }
        self.added = {it["id"]: it for it in entries}

    def check(self, found):
        settings, queries = self.settings, self.input["queries"]
        entries = {
            name: Stored(settings.rounded(it["vector"]), json.dumps(it["metadata"]) if "metadata" in it else "")
            for name, it in self.added.items()
            if name not in self.input["removed"]
        }
        recent = {name: it for name, it in entries.items() if json.loads(it.metadata or "{}").get("year", 0) >= 2020}
        assert (found["removed"], found["sizes"]) == (len(self.added) - len(entries), [len(entries)] * 3)
        assert (found["settings"], found["ids"]) == (list(settings), sorted(recent))
        assert found["hits"] == found["ofCopy"] == [near(settings.hits(entries, query)) for query in queries]
        assert found["filtered"] == found["byFunction"] == [near(settings.hits(recent, query, 3)) for query in queries]
        assert read(bytes(found["snapshot"]), exported := {}) == settings
        assert exported.keys() == entries.keys()
        for name, (vector, _) in entries.items():
            assert np.allclose(exported[name].vector, vector, rtol=1e-7 * (settings.storage != "f32"), atol=0)


def test_hits_and_snapshots_are_the_references(anywhere):
    for job in map(Job, EACH_KIND):
        job.check(anywhere("return search(job);", job=job.input))


def test_only_the_gpu_needs_its_part(tab, server):
    tab("await write('notes', 'a', 1); await (await VectorIndex.open('notes')).search([1, 2]);")
    assert {Path(seen.path).name for seen in server.downloads(".wasm")} == {"vectors_bg.wasm"}
    for job in [Job(settings, backend="webgpu") for settings in EACH_KIND]:
        job.check(tab("return search(job);", job=job.input))
    assert {Path(seen.path).name for seen in server.downloads(".wasm")} == {"vectors_bg.wasm", "vectors_gpu.wasm"}


def test_a_gpu_that_is_asked_for_must_be_there(node):
    script = """const index = await VectorIndex.open('notes', { dimensions: 1, backend: 'webgpu' });
    await index.add([{ id: 'a', vector: [1] }]);
    return failure(index.search([1]));"""
    assert node(script).startswith("NO_ADAPTER")


def test_firefox(site):
    (site / "vectors.js").write_text(HELPERS.replace("'lanecast/vectors'", "'/lanecast/vectors/index.js'"))
    script = """const { idsOf, search, write } = await import('/vectors.js');
    await Promise.all([write('shared', 'a', 14), write('shared', 'b', 14)]);
    return [await search(job), await idsOf('shared')];"""
    listener, job = Listener(site), Job(EACH_KIND[1])
    try:
        found, ids = run_in(current_firefox, listener, script, job=job.input)
    finally:
        listener.stop()
    job.check(found)
    assert set(ids) == left_by("ab", 14)


@pytest.mark.parametrize("way", ["vite", "vite build", "webpack", "worker", "cdn"])
def test_each_way_to_serve_it(browser, project, server, site, way):
    main = "import { search } from './vectors.js'; globalThis.search = search;"
    project.write({"index.html": PAGE, "main.js": main, "vectors.js": HELPERS})
    job, host = Job(EACH_KIND[1], backend="webgpu"), Server(project.folder)
    host.behaviour.policy = "script-src 'self' 'wasm-unsafe-eval'"
    unbundled = HELPERS.replace("'lanecast/vectors'", f"'{host.url}/node_modules/lanecast/vectors/index.js'")

    def visit(url):
        with browser.new_page() as page:
            navigate(page, url)
            ready = "while (!globalThis.search) await new Promise((go) => setTimeout(go, 50))"
            work = f"(async () => {{ {ready}; return search(JSON.parse(job)); }})()"
            job.check(page.evaluate(f"(job) => ({WITH_DEADLINE})({work})", json.dumps(job.input)))

    try:
        if way == "vite":
            with project.serving(MODULES / ".bin/vite", "--host", "127.0.0.1") as url:
                visit(url)
        elif way == "vite build":
            project.run(MODULES / ".bin/vite", "build", "--base", "./")
            visit(f"{host.url}/dist/index.html")
        elif way == "webpack":
            project.write({"dist/index.html": PAGE.replace('type="module" ', "")})
            project.run(MODULES / ".bin/webpack", "./main.js", "--mode", "production")
            visit(f"{host.url}/dist/index.html")
        elif way == "worker":
            own = f"{main} onmessage = async ({{ data }}) => postMessage(await search(data).catch(String));"
            caller = """globalThis.search = (job) => new Promise((resolve) => {
              const worker = new Worker('./own.js', { type: 'module' });
              worker.onmessage = ({ data }) => resolve(data);
              worker.postMessage(job);
            });"""
            project.write({"main.js": caller, "own.js": own, "vectors.js": unbundled})
            visit(f"{host.url}/index.html")
        else:
            for name, text in {"index.html": PAGE, "main.js": main, "vectors.js": unbundled}.items():
                (site / name).write_text(text)
            visit(f"{server.url}/index.html")
    finally:
        host.stop()


def test_version_1_opens(node, tab):
    """A page has each commit as a file where the disk has a folder."""
    want = json.loads((FIXTURES / "hits.json").read_text())
    store = """const root = await navigator.storage.getDirectory();
    const all = await root.getDirectoryHandle('lanecast-vectors', { create: true });
    const folder = await all.getDirectoryHandle(`my%20${name}.index`, { create: true });
    for (const [number, bytes] of Object.entries(commits)) {
      await new Blob([Uint8Array.from(bytes)]).stream()
        .pipeTo(await (await folder.getFileHandle(number, { create: true })).createWritable());
    }"""
    script = """const stored = await VectorIndex.open(`my ${name}`);
    const { dimensions, storage, metric } = stored;
    const imported = await VectorIndex.open(`imported ${name}`, { dimensions, storage, metric });
    await imported.import(Uint8Array.from(snapshot).buffer);
    return JSON.parse(JSON.stringify([await stored.search(query), await imported.search(query)]));"""
    for name in ["f32", "q8", "q4"]:
        shutil.copytree(FIXTURES / name, node.folder / f"my {name}")
        commits = {file.parent.name: list(file.read_bytes()) for file in (FIXTURES / name).glob("*/*/vectors")}
        tab(store, name=name, commits=commits)
        values = {"name": name, "query": want["query"], "snapshot": list((FIXTURES / f"{name}.snapshot").read_bytes())}
        assert node(script, **values) == tab(script, **values) == [near(want[name], 1e-12)] * 2


def bad_snapshots():
    good = PAIRS.put("a", [1, 2])
    whole = PAIRS.file([good, PAIRS.put("b", [2, 1])])
    return {
        "empty": (b"", "EMPTY_FILE"),
        "foreign": (b"GGUF" + bytes(60), "UNKNOWN_FORMAT"),
        "truncated": (whole[:-8], "TRUNCATED_FILE: the snapshot is truncated"),
        "overlong": (whole + whole, f"INVALID_INDEX: the snapshot has 176 bytes, but ends after {len(whole)}"),
        "newer": (PAIRS.file([good], version=2), "INVALID_INDEX: the snapshot has version 2 .* use a newer one"),
        "reordered": (whole[:24] + whole[52:80] + whole[24:52] + whole[80:], "INVALID_INDEX: .* checksum"),
        "change": (PAIRS.file([good], CHANGE), "INVALID_INDEX: .* not a snapshot"),
        "removal": (PAIRS.file([good, removal("kept")]), "INVALID_INDEX: .* a record is invalid"),
        "notFinite": (PAIRS.file([good, PAIRS.put("b", [1, np.inf])]), "INVALID_INDEX: .* a record is invalid"),
        "notJson": (PAIRS.file([PAIRS.put("b", [1, 1], "{")]), "INVALID_INDEX: .* a record is invalid"),
        "other": (Settings(2, "q8", "dot").file([]), "INVALID_ARGUMENT: the snapshot has .* storage q8 and metric dot"),
    }


INVALID = {
    "short": "entry 1: the vector has 1 numbers, and the index 2",
    "nan": "entry 1: number 1 of the vector is NaN",
    "huge": "entry 1: number 0 of the vector is inf",
    "nulls": "entry 1: a vector must be an array of numbers",
    "halves": "entry 1: a vector must be an array of numbers",
    "zeros": "entry 1: the vector is all zeros",
    "number": "entry 1: an id must be a string",
    "surrogate": "entry 1: an id must be a string of whole characters",
    "misspelt": "entry 1: unknown field metdata",
    "infinite": "entry 1: metadata: year is Infinity",
    "set": r"entry 1: metadata: tags is \[object Set\]",
    "circle": "entry 1: metadata: .*circular",
    "single": "the entries must be an array",
    "string": "the ids must be an array",
    "longQuery": "the vector has 3 numbers",
    "nanQuery": "number 0 of the vector is NaN",
    "k": "k must be a whole number, not 1.5",
    "bareK": "expected an object with k, filter",
    "undefined": "filter: user is undefined",
    "operator": r"filter: year: \$above is not",
    "async": "filter: the function must not be async",
    "object": "a snapshot must be a Blob",
    "unnamed": "the name of an index must not be empty",
    "dimensions": "the index notes has dimensions 2, .* not dimensions 3",
    "storage": "storage: .*q5",
    "option": ".*dimension",
}


def test_bad_input_is_named_and_changes_nothing(anywhere):
    want = {name: f"INVALID_ARGUMENT: {cause}" for name, cause in INVALID.items()}
    want |= {name: cause for name, (_, cause) in bad_snapshots().items()}
    want |= {"absent": "NOT_FOUND: .* give its dimensions", "deleted": "NOT_FOUND: .* deleted", "closed": "DISPOSED"}
    snapshots = {name: list(data) for name, (data, _) in bad_snapshots().items()}
    found, is_same = anywhere("return refusals({ name: 'notes', snapshots });", snapshots=snapshots)
    assert found.keys() == want.keys()
    assert {name: said for name, said in found.items() if not re.match(want[name], said)} == {}
    assert is_same


def left_by(writers, rounds):
    return {f"{writer} {round_} {side}" for writer in writers for round_ in range(1, rounds, 2) for side in "ab"}


def check_survivors(ids, reports, writer):
    """Only the one call that was running may have happened without a report, and then for both of its ids."""
    done = [report.split() for report in reports]
    calls = [(kind, round_ - (kind == "removed")) for round_ in range(len(done) + 2) for kind in ["added", "removed"]]
    calls = [(kind, round_) for kind, round_ in calls if kind == "added" or round_ % 2 == 0]
    assert done == [[kind, writer, str(round_)] for kind, round_ in calls[: len(done)]]

    def after(count):
        kept = [round_ for kind, round_ in calls[:count] if ("removed", round_) not in calls[:count]]
        return {f"{writer} {round_} {side}" for round_ in kept for side in "ab"}

    assert {name for name in ids if name.startswith(f"{writer} ")} in [after(len(done)), after(len(done) + 1)]


def test_processes_that_write_at_once_or_are_killed_lose_nothing(node):
    steady = [node.start("await write('notes', writer, 60);", writer=writer) for writer in "ab"]
    reports = {}
    for count in range(1, 7):
        with node.start("await write('notes', writer, 1e6, console.log);", writer=(writer := f"killed{count}")) as own:
            reports[writer] = [own.stdout.readline() for _ in range(3 * count)]
            time.sleep(count / 700)
            own.kill()
            reports[writer] += own.stdout.readlines()
    assert [own.communicate(timeout=TIMEOUT)[0] for own in steady] == ["null\n"] * 2
    ids = set(node("return idsOf('notes');"))
    assert ids == set(read_index(node.folder / "notes"))
    assert {name for name in ids if not name.startswith("killed")} == left_by("ab", 60)
    for writer, said in reports.items():
        check_survivors(ids, said, writer)


# Tells `before` of each call that changes the disk, and of each half of a write.
WATCH_DISK = """
const { syncBuiltinESMExports } = await import('node:module');
const handle = await fs.promises.open('.');
const FileHandle = Object.getPrototypeOf(handle);
await handle.close();
const [{ writeFile }, paths] = [FileHandle, new WeakMap()];
let before = () => {};
FileHandle.writeFile = async function (bytes) {
  for (const half of [bytes.subarray(0, bytes.length >> 1), bytes.subarray(bytes.length >> 1)]) {
    before('write', paths.get(this));
    await writeFile.call(this, half);
  }
};
for (const name of ['sync', 'open', 'mkdir', 'rename', 'rm']) {
  const owner = name === 'sync' ? FileHandle : fs.promises;
  const call = owner[name];
  owner[name] = async function (...args) {
    before(name, paths.get(this) ?? args[0]);
    const result = await call.apply(this, args);
    if (name === 'open') paths.set(result, args[0]);
    return result;
  };
}
syncBuiltinESMExports();
"""


def test_the_disk_is_whole_at_every_step_and_synced_before_a_call_resolves(node):
    """A copy of the folder is what a kill at that step would leave. One of these changes brings a compaction."""
    script = f"""{WATCH_DISK}
    const [steps, reports] = [[], []];
    before = (name, path) => {{
      const isCopied = name !== 'open' && name !== 'sync' && (reports.length < 2 || reports.length > 28);
      if (isCopied && fs.existsSync('notes')) fs.cpSync('notes', `killed ${{steps.length}}`, {{ recursive: true }});
      steps.push([name, path, reports.length]);
    }};
    await write('notes', 'a', 22, (report) => reports.push(report));
    before = () => {{}};
    const left = [];
    for (const [at, [, , resolved]] of steps.entries()) {{
      if (!fs.existsSync(`killed ${{at}}`)) continue;
      await write(`killed ${{at}}`, 'later', 1);
      left.push([resolved, await idsOf(`killed ${{at}}`)]);
    }}
    return [steps, reports, left];"""
    steps, reports, left = node(script)
    assert len(left) > 50
    assert len(list(node.folder.glob("notes/vector-commits/*"))) < 5
    for resolved, ids in left:
        assert "later 0 a" in ids
        check_survivors(ids, reports[:resolved], "a")
    second = [(name, re.sub("draft-.{36}", "draft", Path(path).name)) for name, path, at in steps if at == 1]
    want = [("write", "vectors")] * 2 + [("sync", "vectors"), ("sync", "draft"), ("rename", "draft")]
    assert [step for step in second if step[0] in ("write", "sync", "rename")] == [*want, ("sync", "vector-commits")]


def with_files_up_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


FILL = """const index = await VectorIndex.open('notes', { dimensions: 2 });
await index.add([{ id: 'kept', vector: [1, 2] }]);
const large = { id: 'large', vector: [1, 2], metadata: 'a'.repeat(900_000) };
const refused = await failure(index.add([{ id: 'kept', vector: [-1, 0] }, large, large, large]));
await index.add([{ id: 'small', vector: [2, 1] }]);
const hits = await (await VectorIndex.open('notes')).search([1, 2]);
return [refused, index.size, hits.map(({ id, score }) => [id, score.toFixed(3)])];"""


def test_a_full_disk_leaves_the_old_index_and_the_old_snapshot(node):
    def when_full(script):
        limit = with_files_up_to(500_000)
        return json.loads(subprocess.check_output(node.command(script), cwd=node.folder, preexec_fn=limit))

    refused, *rest = when_full(FILL)
    assert refused.startswith("IO: notes: EFBIG")
    assert rest == [2, [["kept", "1.000"], ["small", "0.800"]]]
    node("""const index = await VectorIndex.open('notes');
    await index.export('snapshot');
    await index.add([{ id: 'large', vector: [1, 2], metadata: 'a'.repeat(900_000) }]);""")
    assert when_full("return failure((await VectorIndex.open('notes')).export('snapshot'));").startswith("IO: ")
    read((node.folder / "snapshot").read_bytes(), entries := {})
    assert list(entries) == ["kept", "small"]
    assert list(node.folder.rglob("draft-*")) == []


def test_a_full_quota_leaves_the_old_index(tab, server):
    session = tab.page.context.new_cdp_session(tab.page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 2_000_000})
    refused, *rest = tab(FILL)
    assert refused.startswith("IO: notes: ")
    assert rest == [2, [["kept", "1.000"], ["small", "0.800"]]]
    assert tab("return (await navigator.storage.estimate()).usage;") < 100_000


def test_files_keep_their_permissions(node):
    node("await write('notes', 'a', 1);")
    (node.folder / "snapshot").write_text("old")
    (node.folder / "link").symlink_to("snapshot")

    def modes():
        paths = [*(node.folder / "notes").rglob("*"), node.folder / "snapshot"]
        return {path: 0o770 if path.is_dir() else 0o660 for path in paths}

    for path, mode in modes().items():
        path.chmod(mode)
    script = """await write('notes', 'b', 30);
    const index = await VectorIndex.open('notes');
    await index.export('link');
    await index.add([{ id: 'extra', vector: [1, 1] }]);
    await index.import('snapshot', { replace: true });
    return [index.size, await failure(index.import('absent')), await failure(index.export('notes'))];"""
    size, absent, folder = node(script)
    assert (size, absent[:10], folder[:3]) == (32, "NOT_FOUND:", "IO:")
    assert {path: path.stat().st_mode & 0o777 for path in modes()} == modes()
    assert (node.folder / "link").is_symlink()


def test_tabs_that_write_at_once_or_are_killed_lose_nothing(new_tab):
    steady = [new_tab(), new_tab()]
    for writer, own in zip("ab", steady, strict=True):
        own("globalThis.done = write('notes', writer, 40);", writer=writer)
    reports = {}
    for count in range(1, 5):
        own = new_tab()
        script = """const said = [];
        const { postMessage } = Worker.prototype;
        let worker;
        Worker.prototype.postMessage = function (message) { postMessage.call((worker = this), message); };
        await new Promise((go) => write('notes', writer, 1e6, (report) => said.push(report) === 3 * count && go()));
        await new Promise((go) => setTimeout(go, 3 * count));
        worker.terminate();
        return said;"""
        reports[f"killed{count}"] = own(script, writer=f"killed{count}", count=count)
        own.page.close()
    for own in steady:
        own("await done;")
    ids = set(new_tab()("return idsOf('notes');"))
    assert {name for name in ids if not name.startswith("killed")} == left_by("ab", 40)
    for writer, said in reports.items():
        check_survivors(ids, said, writer)


def test_a_tab_that_is_closed_in_a_long_write_leaves_no_lock_and_no_draft(new_tab):
    listing = """const folder = await (await (await navigator.storage.getDirectory())
      .getDirectoryHandle('lanecast-vectors')).getDirectoryHandle('notes.index');
    const drafts = async () => (await Array.fromAsync(folder.keys())).filter((name) => name.startsWith('draft'));"""
    staying, closing = new_tab(), new_tab()
    staying("await write('notes', 'a', 2); globalThis.index = await VectorIndex.open('notes');")
    closing(f"""{listing}
    const metadata = Array(20_000).fill(0.5);
    (await VectorIndex.open('notes')).add(Array(1000).fill({{ id: 'whole', vector: [1, 1], metadata }}));
    while ((await drafts()).length === 0);""")
    closing.page.close()
    script = f"""{listing}
    await index.add([{{ id: 'later', vector: [1, 1] }}]);
    do await idsOf('notes'); while ((await drafts()).length > 0);
    return index.ids();"""
    assert set(staying(script)) - {"whole"} == left_by("a", 2) | {"later"}


def test_the_cache_and_an_index_leave_each_other_alone(anywhere, server, tiny_gguf):
    """In Node the index is even in the cache's folder."""
    script = """const { cache, load } = await import(globalThis.document ? '/lanecast/index.js' : 'lanecast');
    const name = globalThis.document ? url : `${process.env.LANECAST_CACHE}/notes`;
    await write(name, 'a', 2);
    await (await load(url, { backend: 'cpu' })).dispose();
    const listed = (await cache.list()).map(({ model }) => model);
    const freed = await cache.remove(url);
    return [listed, freed > 0, await cache.remove(name).catch(({ code }) => code), await idsOf(name)];"""
    listed, has_freed, again, ids = anywhere(script, url=(url := f"{server.url}/{tiny_gguf.name}"))
    assert (listed, has_freed, again, set(ids)) == ([url], True, "NOT_FOUND", left_by("a", 2))


EXAMPLE = str(Path(BINARY).parent / "examples/vectors")


def test_the_example_finds_what_sentence_transformers_does(tmp_path):
    files = ["model.safetensors", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]
    model = download(encoders.MINILM, *files) / files[0]
    query, *texts = encoders.SENTENCES
    lines = Lanecast(tmp_path, EXAMPLE).output("notes", query, model, stdin="\n".join(texts)).splitlines()
    own, *others = np.load(encoders.FIXTURE)["minilm"]
    scored = zip(np.array(others) @ own, texts, strict=True)
    want = sorted([(score, text) for score, text in scored if text], reverse=True)
    got = [line.split(" ", 1) for line in lines]
    assert [text for _, text in got] == [text for _, text in want]
    assert np.allclose([float(score) for score, _ in got], [score for score, _ in want], rtol=0, atol=2e-3)


def test_rust_shares_an_index_with_node_and_survives_a_kill_at_any_byte(node, site):
    model = encoders.write_encoder(site / "encoder")

    def add(lines, **options):
        line = [EXAMPLE, "notes", "query", model]
        options |= {"cwd": node.folder, "env": ENVIRONMENT | {"LANECAST_CACHE": str(site)}, "timeout": TIMEOUT}
        return subprocess.run(line, input="\n".join(lines), capture_output=True, text=True, **options)

    assert add(["first"]).returncode == 0
    script = """const index = await VectorIndex.open('notes');
    const vector = Array(index.dimensions).fill(1);
    let count = 0;
    while (!fs.existsSync('stop')) await index.add([{ id: `node ${count++}`, vector }]);
    return count;"""
    with node.start(script) as writer, ThreadPoolExecutor() as pool:
        while len(list(node.folder.glob("notes/vector-commits/*"))) < 3 and writer.poll() is None:
            time.sleep(0.01)
        batches = [[f"{name} {number}" for number in range(50)] for name in "ab"]
        codes = [done.returncode for done in pool.map(add, batches)]
        (node.folder / "stop").touch()
        count = int(writer.communicate(timeout=TIMEOUT)[0])
    want = {"first", *batches[0], *batches[1], *(f"node {number}" for number in range(count))}
    assert (codes, set(read_index(node.folder / "notes"))) == ([0, 0], want)

    # The system ends a process whose file passes the limit, once it has written up to there.
    for size in [0, 10, 24, 40, 70]:
        assert add(["lost"], preexec_fn=with_files_up_to(size)).returncode == -signal.SIGXFSZ
    assert add(["last"]).returncode == 0
    assert set(node("return idsOf('notes');")) == want | {"last"}
