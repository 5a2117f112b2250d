"""The packed package in fresh projects, against the binary."""

import json
import math
import re
import shutil

import onnx
import pytest

from support.browser import launch_extension, navigate, run
from support.cli import ROOT
from support.graphs import parse
from support.llama import TINY, random_weights
from support.projects import MODULES, TSC, Project, command, finished, of_another_build
from support.server import Server

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
PAGE = '<!doctype html><link rel="icon" href="data:,"><script type="module" src="./main.js"></script>'
MAIN = "import { answer } from './answer.js'; globalThis.answer = answer;"
BESIDE = """import { load } from 'lanecast';
const { completions } = await load(process.argv[2], { kvCache: 'f32' });
console.log('%j', (await completions.create({ prompt: 'the', max_tokens: 5, temperature: 0 })).choices[0].text);"""
ON_GPU = {"options": {"backend": "webgpu"}}
POLICY = "script-src 'self' 'wasm-unsafe-eval'"


@pytest.fixture
def job(server, site, tiny_gguf, tiny_onnx):
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Relu (x) }"), site / "relu.onnx")
    paths = {"model": tiny_gguf.name, "exported": tiny_onnx.relative_to(site), "graph": "relu.onnx"}
    return {name: f"{server.url}/{path}" for name, path in paths.items()} | {"schema": SCHEMA}


@pytest.fixture
def want(lanecast, tiny_gguf, tiny_onnx, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    chat = ["chat", tiny_gguf, "--prompt", "hi", "--kv-cache", "f32", "--temperature", 0, "--max-tokens", 12]
    text, held = (lanecast.json(*chat, *more)["text"] for more in [[], ["--json-schema", "schema.json"]])
    complete = ["complete", tiny_onnx, "--prompt", "the", "--kv-cache", "f32", "--temperature", 0, "--max-tokens", 5]
    completed = lanecast.json(*complete, "--backend", "cpu")["text"]
    return {"text": text, "json": held, "completed": completed, "y": [0, 2], "backend": "cpu"}


def visit(browser, url, job, has_threads=False):
    """The answer of the page at `url`, and the workers that it has started."""
    errors, workers = [], []
    with browser.new_page() as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("worker", lambda worker: workers.append(worker.url))
        navigate(page, url)
        # Not `wait_for_function`, which a strict policy forbids.
        ready = "for (let at = 0; !globalThis.answer && at < 600; at++) await new Promise((go) => setTimeout(go, 100))"
        result = page.evaluate(f"async (job) => {{ {ready}; return answer(job); }}", job)
    assert errors == []
    # One for each of the two models, and then those of the threads.
    assert len(workers) > 2 if has_threads else workers
    return result


@pytest.fixture
def host(project):
    """Serves the project's folder."""
    host = Server(project.folder)
    yield host
    host.stop()


def test_vite_dev(browser_without_gpu, project, job, want):
    project.write({"index.html": PAGE, "main.js": MAIN})
    with project.serving(MODULES / ".bin/vite", "--host", "127.0.0.1") as url:
        assert visit(browser_without_gpu, url, job) == want


@pytest.mark.parametrize("isolates", [False, True])
def test_vite_build(browser_without_gpu, project, host, job, want, isolates):
    host.behaviour.isolates = isolates
    project.write({"index.html": PAGE, "main.js": MAIN})
    project.run(MODULES / ".bin/vite", "build", "--base", "./")
    host.behaviour.policy = POLICY
    assert visit(browser_without_gpu, f"{host.url}/dist/index.html", job, isolates) == want


@pytest.mark.parametrize("isolates", [False, True])
def test_webpack(browser_without_gpu, project, host, job, want, isolates):
    host.behaviour.isolates = isolates
    project.write({"main.js": MAIN, "dist/index.html": PAGE.replace('type="module" ', "")})
    project.run(MODULES / ".bin/webpack", "./main.js", "--mode", "production")
    assert visit(browser_without_gpu, f"{host.url}/dist/index.html", job, isolates) == want


@pytest.mark.full
@pytest.mark.parametrize("bundler", ["--turbopack", "--webpack"])
def test_next(browser_without_gpu, tmp_path, tarball, job, want, bundler):
    project = Project(tmp_path / "app", tarball, "next@16", "react@19", "react-dom@19")
    layout = """export default function Layout({ children }) {
      return <html><head><link rel="icon" href="data:," /></head><body>{children}</body></html>;
    }"""
    page = f"'use client'; {MAIN.replace('./', '../')} export default function Page() {{ return <p>rendered</p>; }}"
    project.write({"app/layout.jsx": layout, "app/page.jsx": page})
    binary = project.folder / "node_modules/.bin/next"
    project.run(binary, "build", bundler)
    with project.serving(binary, "start", "--hostname", "127.0.0.1") as url:
        assert visit(browser_without_gpu, url, job) == want


def test_a_cdn_on_another_origin(browser, project, host, server, site, job, want):
    project.import_from(f"{host.url}/node_modules/lanecast")
    shutil.copy(project.folder / "answer.js", site)
    (site / "index.html").write_text(PAGE)
    (site / "main.js").write_text(MAIN)
    assert visit(browser, f"{server.url}/index.html", job | ON_GPU) == want | {"backend": "webgpu"}


@pytest.mark.parametrize("options", [{}, {"worker": False}], ids=str)
def test_a_worker_of_the_page_under_a_strict_policy(browser_without_gpu, project, host, job, want, options):
    project.import_from("./node_modules/lanecast")
    main = """globalThis.answer = (job) => new Promise((resolve) => {
      const worker = new Worker('./own.js', { type: 'module' });
      worker.onmessage = ({ data }) => resolve(data);
      worker.postMessage(job);
    });"""
    own = f"{MAIN} onmessage = async ({{ data }}) => postMessage(await answer(data).catch(String));"
    project.write({"index.html": PAGE, "main.js": main, "own.js": own})
    host.behaviour.policy = POLICY
    assert visit(browser_without_gpu, f"{host.url}/index.html", job | {"options": options}) == want


def test_the_service_worker_of_an_extension(playwright, project, tmp_path, job, want):
    project.import_from("./node_modules/lanecast")
    manifest = {"manifest_version": 3, "name": "Test", "version": "1"}
    manifest |= {"background": {"service_worker": "main.js", "type": "module"}}
    manifest |= {"content_security_policy": {"extension_pages": POLICY}}
    project.write({"manifest.json": json.dumps(manifest), "main.js": MAIN})
    with launch_extension(playwright, project.folder, tmp_path / "profile") as context:
        worker = context.service_workers[0] if context.service_workers else context.wait_for_event("serviceworker")
        ready = "while (!globalThis.answer) await new Promise((go) => setTimeout(go, 100))"
        result = worker.evaluate(f"async (job) => {{ {ready}; return answer(job); }}", job | ON_GPU)
    assert result == want | {"backend": "webgpu"}


def in_node(project, job, runtime=("node",), before=""):
    """lanecast itself must print nothing."""
    script = "const { answer } = await import('./answer.js'); const job = JSON.parse(process.argv[2]);"
    project.write({"node.js": f"{before} {script} console.log(JSON.stringify(await answer(job)));"})
    done = finished(project.folder, *runtime, "node.js", json.dumps(job))
    assert done.stderr == "" or "backend" in job.get("options", {})
    return json.loads(done.stdout)


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("model", [None, "../site/tiny.gguf", "../site/owner/tiny", "owner/tiny"])
def test_node(project, server, job, want, model):
    local = {"model": model, "graph": "../site/relu.onnx", "options": {"hfEndpoint": server.url}} if model else {}
    assert in_node(project, job | local) == want


# Dawn refuses the older lavapipe.
WEBGPU = """process.env.VK_ICD_FILENAMES = process.env.MATRIX_DRIVER;
const { create, globals } = await import('webgpu');
Object.assign(globalThis, globals);
globalThis.navigator ??= {};
navigator.gpu = create([]);"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("package", "runtime", "backend"),
    [
        ("bun@1", ["node_modules/.bin/bun"], "cpu"),
        ("deno@2", ["node_modules/.bin/deno", "run", "-A"], "cpu"),
        ("deno@2", ["node_modules/.bin/deno", "run", "-A", "--unstable-webgpu"], "webgpu"),
        ("webgpu@0", ["node"], "webgpu"),
    ],
)
def test_other_runtimes(tmp_path, tarball, job, want, package, runtime, backend):
    """A software adapter is taken only if it is asked for."""
    project = Project(tmp_path / "app", tarball, package)
    job |= ON_GPU if backend == "webgpu" else {}
    assert in_node(project, job, runtime, WEBGPU if runtime == ["node"] else "") == want | {"backend": backend}


def test_node_finds_the_files_beside_a_model_and_opens_no_others(lanecast, project, site, tiny, tiny_onnx):
    with (tiny / "unrelated.gguf").open("wb") as hole:
        hole.truncate(5 << 30)
    project.write({"beside.js": BESIDE})
    for model in [tiny / "model.safetensors", tiny_onnx, site / "export"]:
        options = ["--max-tokens", 5, "--temperature", 0, "--kv-cache", "f32", "--backend", "cpu"]
        want = lanecast.json("complete", model, "--prompt", "the", *options)["text"]
        assert json.loads(project.run("node", "beside.js", model).splitlines()[-1]) == want


@pytest.mark.parametrize(("wide", "cause"), [(5 << 19, "weights take 4026"), (8 << 19, "weights take 6442")])
def test_a_model_too_large_for_wasm_memory(project, tiny, wide, cause):
    """Its file is a hole of 3.75 or 6 GiB."""
    header, size = {}, 0
    for name, weight in random_weights(TINY).items():
        shape = [wide if side == TINY["intermediate_size"] else side for side in weight.shape]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [size, size := size + 4 * math.prod(shape)]}
    with (tiny / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    (tiny / "config.json").write_text(json.dumps(TINY | {"intermediate_size": wide}))
    script = f"""import {{ load }} from 'lanecast';
    await load({json.dumps(str(tiny))}).catch(({{ code, message }}) => console.log(code, message));"""
    project.write({"large.js": script})
    assert re.match(rf"OUT_OF_MEMORY .*{cause}\d{{6}} bytes.*wasm memory", project.run("node", "large.js"))


@pytest.mark.full
def test_an_install_from_git(tmp_path, job, want):
    assert in_node(Project(tmp_path / "app", f"git+{ROOT.as_uri()}"), job) == want


def test_an_import_does_nothing(project):
    script = """
    globalThis.fetch = globalThis.WebAssembly.compile = () => process.exit(1);
    const before = Object.getOwnPropertyNames(globalThis).join();
    const all = await Promise.all(['', '/onnx', '/check', '/ai'].map((entry) => import(`lanecast${entry}`)));
    console.log(before === Object.getOwnPropertyNames(globalThis).join(), all.map(Object.keys).join(' '));
    """
    project.write({"render.js": script})
    exports = "LanecastError,cache,load,probe InferenceSession,LanecastError,Tensor,default,env checkDevice"
    exports += " createLanecast,lanecast"
    assert project.run("node", "render.js") == f"true {exports}\n"


@pytest.mark.parametrize("worker", [True, False])
def test_a_module_of_another_build_or_a_missing_one(page, project, host, job, worker):
    module = project.folder / "node_modules/lanecast/wasm/lanecast_bg.wasm"
    original = module.read_bytes()
    script = """
    const { load } = await import(entry);
    return load(model, { worker, backend: 'cpu' }).then(() => 'loaded', ({ code, message }) => `${code}: ${message}`);
    """
    values = {"entry": f"{host.url}/node_modules/lanecast/index.js", "model": job["model"], "worker": worker}
    module.write_bytes(of_another_build(original))
    assert re.match(r"VERSION_MISMATCH: .*lanecast_bg.wasm of \S+else;", run(page, f"{{ {script} }}", **values))
    module.unlink()
    assert re.match("ENGINE_UNAVAILABLE: .*404", run(page, f"{{ {script} }}", **values))
    module.write_bytes(original)
    assert run(page, f"{{ {script} }}", **values) == "loaded"


def test_the_manifest_and_the_types(project, tarball):
    project.run(MODULES / ".bin/publint", "run", "--strict", tarball)
    project.run(MODULES / ".bin/attw", "--profile", "esm-only", tarball)
    project.write({"use.ts": "export * as main from 'lanecast'; export * as onnx from 'lanecast/onnx';"})
    files = project.run(TSC, "--strict", "--noEmit", "--module", "nodenext", "--listFiles", "use.ts").split()
    own = [file for file in files if "/lanecast/" in file and file.startswith(str(project.folder))]
    assert len(own) > 5
    for file in own + list(map(str, project.folder.glob("node_modules/lanecast/ai/*.d.ts"))):
        code = re.sub(r"/\*.*?\*/", "", (project.folder / file).read_text(), flags=re.DOTALL)
        assert not re.search(r"\bany\b", code), file


def test_the_versions_of_the_crate_and_the_package_agree(lanecast):
    version = json.loads(command(ROOT / "pkg", "npm", "pkg", "get", "version"))
    assert lanecast.output("--version").split() == ["lanecast", version]
