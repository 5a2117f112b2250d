"""transformers.js, kokoro-js and vad-web on lanecast, against themselves on onnxruntime."""

import json
import os
import re
import shutil
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from support.browser import WITH_DEADLINE, navigate
from support.cli import ROOT
from support.hub import download
from support.marks import only_full
from support.pipelines import CALLS, within, write_compressed, write_tiny
from support.projects import MODULES, finished
from support.q8 import quantize
from support.recorded import whole_error
from support.server import Server
from support.sound import RATE, spoken
from support.vision import picture
from test_voices import log_mel

LIBRARY = "@huggingface/transformers"
VERSIONS = {4: MODULES / LIBRARY, 3: MODULES / "kokoro-js/node_modules" / LIBRARY}
WHISPER, EMBEDDER = "automatic-speech-recognition", "feature-extraction"
PAGE = '<!doctype html><link rel="icon" href="data:,">{head}<script type="module" src="./main.js"></script>'
ON_LANECAST = "import 'lanecast/transformers';"

# In `q8`, activations are rounded to 8 bits, and a float's last bit can decide which way.
ERRORS = {"fp32": 1e-4, "q8": 2e-2, "q4": 1e-4, "fp16": 2e-2, "q4f16": 2e-2}


def link_models(folder, models):
    (folder / "models").mkdir(parents=True)
    for name, model in models.items():
        (folder / "models" / name).symlink_to(model)
    picture(48, 64).save(folder / "wide.png")
    picture(70, 50).save(folder / "tall.png")
    return folder


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    models = {task: write_tiny(folder / task, task) for task in CALLS}
    for model in models.values():
        quantize(model)
    return link_models(folder / "root", models)


def graphs(*names):
    return [f"onnx/{name}{suffix}.onnx" for name in names for suffix in ["", "_quantized"]]


def published(task):
    """A repository that was made for the library, and calls for it."""
    if task == EMBEDDER:
        calls = [[["The cat sat.", "It rains in London today."], {"pooling": "mean", "normalize": True}]]
        return download("Xenova/all-MiniLM-L6-v2", *graphs("model")), calls
    settings = ["generation_config.json", "preprocessor_config.json"]
    calls = [[{"samples": spoken("Good morning. How are you today?").tolist()}, {"language": "en"}]]
    return download("Xenova/whisper-tiny", *graphs("encoder_model", "decoder_model_merged"), *settings), calls


def real(task):
    return (Path(os.environ["OPTIMUM_EXPORTS"], task), CALLS[task]) if task in CALLS else published(task)


def install(project, script, version=4):
    project.copy_in(LIBRARY, VERSIONS[version])
    shutil.copy(ROOT / "tests/projects" / script, project.folder / "job.js")


def main_of(prelude):
    """The first model is asked for as early as can be."""
    return f"""{prelude} import {{ answer }} from './job.js';
    globalThis.answers = (async () => {{
      const results = [];
      for (const job of jobs) results.push(await answer(job));
      return results;
    }})();"""


def in_node(project, jobs, prelude):
    main = main_of(f"{prelude} const jobs = {json.dumps(jobs)};")
    project.write({"main.js": f"{main} console.log(JSON.stringify(await answers));"})
    done = finished(project.folder, "node", "main.js")
    assert "lanecast" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def host(project):
    host = Server(project.folder)
    yield host
    host.stop()


def visit(browser, url, jobs):
    """The answers of the page, and the wasm files that it fetched. It may ask no other host for anything."""
    failures, fetched = [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: failures.append(error.message))
        page.on("request", lambda request: fetched.append(request.url))
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        voices = MODULES / "kokoro-js/voices"
        page.route("**/voices/*.bin", lambda route: route.fulfill(path=voices / Path(route.request.url).name))
        page.add_init_script(f"globalThis.jobs = {json.dumps(jobs)};")
        navigate(page, url)
        # A click lets the page play sound.
        page.mouse.click(1, 1)
        results = page.evaluate(f"({WITH_DEADLINE})(Promise.resolve(globalThis.answers))")
    assert not failures, failures
    return results, {Path(it).name for it in fetched if it.endswith(".wasm")}


def in_page(browser, project, host, jobs, prelude):
    """Through an import map, which gives the library the real onnxruntime-web."""
    own = f"/node_modules/{LIBRARY}/node_modules"
    runtime = f"{own}/onnxruntime-web/dist"
    imports = {
        LIBRARY: f"/node_modules/{LIBRARY}/dist/transformers.web.js",
        "onnxruntime-common": f"{own}/onnxruntime-common/dist/esm/index.js",
        "onnxruntime-web": f"{runtime}/ort.bundle.min.mjs",
        "onnxruntime-web/webgpu": f"{runtime}/ort.webgpu.bundle.min.mjs",
        **{f"lanecast/{entry}": f"/node_modules/lanecast/{entry}/index.js" for entry in ["onnx", "transformers"]},
    }
    local = f"import {{ env }} from '{LIBRARY}'; env.backends.onnx.wasm.wasmPaths = '{runtime}/';"
    head = f'<script type="importmap">{json.dumps({"imports": imports})}</script>'
    project.write({"index.html": PAGE.format(head=head), "main.js": main_of(prelude + local)})
    results, modules = visit(browser, f"{host.url}/index.html", jobs)
    assert {module.startswith("ort-") for module in modules} == {not prelude}
    return results


def jobs_of(root, calls, **options):
    return [{"root": f"{root}/", "task": task, "options": options, "calls": its} for task, its in calls.items()]


def errors(got, want):
    """Of each run's output, for as long as both were given the same tokens."""
    pairs = takewhile(lambda it: it[0]["tokens"] == it[1]["tokens"], zip(got["runs"], want["runs"], strict=False))
    return [whole_error(np.array(own["output"]), np.array(other["output"])) for own, other in pairs]


def check_sessions(got, want, dtype):
    assert (got["isOnLanecast"], want["isOnLanecast"]) == (True, False)
    assert got["dtype"] == want["dtype"] == dtype
    assert got["isReleased"]


def check(got, want, dtype):
    for own, reference in zip(got, want, strict=True):
        check_sessions(own, reference, dtype)
        assert any(reference["results"])
        assert own["results"] == within(reference["results"], ERRORS[dtype])
        assert max(errors(own, reference)) < ERRORS[dtype]


def check_real(answer, dtype):
    """`answer` runs one job, after a prelude and in a dtype.

    In a deep `q8` model, one activation that is rounded the other way changes how many later ones are. So two right
    results can be as far apart as each is from `fp32`, and it is that distance that lanecast is held to.
    """
    got, want = answer(ON_LANECAST, dtype), answer("", dtype)
    if dtype == "fp32":
        check(got, want, dtype)
        return
    check_sessions(*got, *want, dtype)
    exact = answer("", "fp32")
    own, reference = errors(*got, *exact), errors(*want, *exact)
    runs = min(len(own), len(reference))
    assert np.mean(own[:runs]) < 1.5 * np.mean(reference[:runs])


@pytest.mark.parametrize(("version", "options"), [(4, {}), (4, {"dtype": "q8"}), (3, {"device": "cpu"})], ids=str)
def test_tiny_pipelines_in_node(project, tiny_models, version, options):
    install(project, "pipelines.js", version)
    jobs = jobs_of(tiny_models, CALLS, **options)
    want = in_node(project, jobs, "")
    check(in_node(project, jobs, ON_LANECAST), want, options.get("dtype", "fp32"))


@pytest.mark.parametrize(
    ("options", "dtype", "only"),
    [
        ({}, "q8", None),
        # Its KV cache stays on the GPU. Most of the time goes to the software adapter's shader compiler.
        ({"device": "webgpu"}, "fp32", "text2text-generation"),
        only_full({"device": "webgpu"}, "fp32", None),
        only_full({"device": "webgpu", "dtype": "q8"}, "q8", None),
    ],
    ids=str,
)
def test_tiny_pipelines_in_a_page(browser, project, host, tiny_models, options, dtype, only):
    install(project, "pipelines.js")
    calls = {only: CALLS[only][:1]} if only else CALLS
    (project.folder / "root").symlink_to(tiny_models)
    want = in_page(browser, project, host, jobs_of("/root", calls, dtype=dtype), "")
    check(in_page(browser, project, host, jobs_of("/root", calls, **options), ON_LANECAST), want, dtype)


@pytest.mark.parametrize("where", ["node", "wasm", only_full("webgpu")])
def test_the_other_dtypes_of_a_decoder_with_external_data(request, project, host, where):
    install(project, "pipelines.js")
    task, dtypes = "text-generation", ["q4", "q4f16", "fp16"][: 2 if where == "webgpu" else 3]
    write_compressed(model := write_tiny(project.folder / task, task))
    root = link_models(project.folder / "root", {task: model})
    options = {"use_external_data_format": True}
    jobs = [job for dtype in dtypes for job in jobs_of(root, {task: CALLS[task]}, dtype=dtype, **options)]
    want = in_node(project, jobs, "")
    if where == "node":
        got = in_node(project, jobs, ON_LANECAST)
    else:
        jobs = [job | {"root": "/root/", "options": job["options"] | {"device": where}} for job in jobs]
        got = in_page(request.getfixturevalue("browser"), project, host, jobs, ON_LANECAST)
    for own, reference, dtype in zip(got, want, dtypes, strict=True):
        check([own], [reference], dtype)


def test_the_graphs_that_the_library_has_for_its_own_ops(project):
    install(project, "ops.js")
    [got], [want] = (in_node(project, [{}], prelude) for prelude in [ON_LANECAST, ""])
    assert (got.pop("isOnLanecast"), want.pop("isOnLanecast")) == (True, False)
    assert got == within(want, 1e-4)


def real_cases(*everyday):
    cases = [(task, dtype) for task in [EMBEDDER, WHISPER, *CALLS] for dtype in ["fp32", "q8"]]
    return pytest.mark.parametrize(("task", "dtype"), [it if it in everyday else only_full(*it) for it in cases])


@real_cases((WHISPER, "fp32"))
def test_real_models_in_node(project, task, dtype):
    install(project, "pipelines.js")
    model, calls = real(task)
    root = link_models(project.folder / "root", {task: model})
    check_real(lambda prelude, dtype: in_node(project, jobs_of(root, {task: calls}, dtype=dtype), prelude), dtype)


@real_cases((EMBEDDER, "q8"))
def test_real_models_in_a_page(browser, project, host, task, dtype):
    install(project, "pipelines.js")
    model, calls = real(task)
    link_models(project.folder / "root", {task: model})

    def answer(prelude, dtype):
        return in_page(browser, project, host, jobs_of("/root", {task: calls}, dtype=dtype), prelude)

    check_real(answer, dtype)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_device_and_the_order_of_imports(project, tiny_models, version):
    install(project, "pipelines.js", version)
    script = f"""const {{ includes }} = Array.prototype;
    await import('lanecast/transformers');
    const {{ AutoConfig, AutoModelForMaskedLM }} = await import('{LIBRARY}');
    const name = '{tiny_models}/models/fill-mask';
    const config = await AutoConfig.from_pretrained(name);
    for (const device of ['cpu', 'wasm', 'auto', 'webgpu', 'cuda']) {{
      const load = AutoModelForMaskedLM.from_pretrained(name, {{ config, device, dtype: 'fp32' }});
      console.log(await load.then(() => 'loaded', (error) => error.code ?? error.message));
    }}
    console.log(Array.prototype.includes === includes);"""
    project.write({"devices.js": script, "late.js": f"import '{LIBRARY}'; {ON_LANECAST}"})
    refusal = 'Unsupported device: "cuda". Should be one of: webgpu, wasm, cpu.'
    assert project.run("node", "devices.js").splitlines() == [*["loaded"] * 3, "NO_ADAPTER", refusal, "true"]
    with pytest.raises(AssertionError, match="import 'lanecast/transformers' before it"):
        project.run("node", "late.js")


def test_a_page_is_told_that_its_import_came_too_late(browser, project, host, tiny_models):
    install(project, "pipelines.js")
    (project.folder / "root").symlink_to(tiny_models)
    with pytest.raises(AssertionError, match="import 'lanecast/transformers' before it"):
        in_page(browser, project, host, jobs_of("/root", {"fill-mask": []}), f"import '{LIBRARY}'; {ON_LANECAST}")


@pytest.mark.parametrize("task", ["text-generation", "text2text-generation"])
def test_generating_makes_no_trace_for_each_token(project, tiny_models, task):
    install(project, "pipelines.js")
    count = """import { env } from 'lanecast/onnx';
    env.logLevel = 'verbose';
    console.debug = (line) => fs.appendFileSync('traces', `${line}\\n`);"""
    calls = [["Count.", {"min_new_tokens": 100, "max_new_tokens": 100}]]
    [got] = in_node(project, jobs_of(tiny_models, {task: calls}), f"{ON_LANECAST} import fs from 'node:fs'; {count}")
    assert len(got["runs"]) >= 100
    # One as it loads, the prompt, and one for each range of lengths. T5 has an encoder too.
    assert 3 <= (project.folder / "traces").read_text().count("optimized") <= 8


def configuration(bundler):
    """As the manual gives it."""
    pattern = rf"```js\n(// {bundler}\.config\.js\n.*?)```"
    return {f"{bundler}.config.js": re.findall(pattern, (ROOT / "docs/transformers.md").read_text(), re.S)[0]}


def bundle(project, bundler, prelude, is_aliased):
    """The names of the files in the bundle."""
    shutil.rmtree(project.folder / "dist", ignore_errors=True)
    project.write({"index.html": PAGE.format(head=""), "main.js": main_of(prelude)})
    project.write(configuration(bundler) if is_aliased else {f"{bundler}.config.js": "export default {};"})
    if bundler == "vite":
        project.run(MODULES / ".bin/vite", "build", "--base", "./")
    else:
        project.run(MODULES / ".bin/webpack", "./main.js", "--mode", "production", "--no-optimization-minimize")
        project.write({"dist/index.html": PAGE.format(head="").replace('type="module" ', "")})
    return [file for file in (project.folder / "dist").rglob("*") if file.is_file()]


def has_onnxruntime(files):
    """Its script, and its wasm module. A bundler may rename that."""
    has_script = any(b"_OrtInit" in file.read_bytes() for file in files if file.suffix == ".js")
    return has_script, any(b"onnxruntime::" in file.read_bytes() for file in files if file.suffix == ".wasm")


@pytest.fixture
def bundled_job(project, tiny_models):
    """A job for a page, and the answer of onnxruntime in Node."""
    install(project, "pipelines.js")
    (project.folder / "root").symlink_to(tiny_models)
    calls = {"fill-mask": CALLS["fill-mask"]}
    return jobs_of("/root", calls, dtype="fp32"), in_node(project, jobs_of(tiny_models, calls), "")


@pytest.mark.parametrize("bundler", ["vite", "webpack"])
@pytest.mark.parametrize("is_aliased", [False, True])
def test_an_alias_keeps_onnxruntime_out_of_a_bundle(browser, project, host, bundled_job, bundler, is_aliased):
    jobs, want = bundled_job
    # With the alias, it may come too late.
    prelude = f"import '{LIBRARY}'; {ON_LANECAST}" if is_aliased and bundler == "webpack" else ON_LANECAST
    assert has_onnxruntime(bundle(project, bundler, prelude, is_aliased)) == (not is_aliased,) * 2
    got, _ = visit(browser, f"{host.url}/dist/index.html", jobs)
    check(got, want, "fp32")


@pytest.mark.parametrize("is_aliased", [False, True])
def test_the_development_server_of_vite(browser, project, bundled_job, is_aliased):
    jobs, want = bundled_job
    project.write({"index.html": PAGE.format(head=""), "main.js": main_of(ON_LANECAST)})
    project.write(configuration("vite") if is_aliased else {})
    with project.serving(MODULES / ".bin/vite", "--host", "127.0.0.1") as url:
        check(visit(browser, url, jobs)[0], want, "fp32")


def kokoro_job(project, root, dtype):
    install(project, "speech.js", 3)
    project.copy_in("kokoro-js", MODULES / "kokoro-js")
    model = download("onnx-community/Kokoro-82M-v1.0-ONNX", graphs("model")[dtype == "q8"])
    link_models(project.folder / "root", {"kokoro": model})
    return [{"root": f"{root}/", "text": "Hello there.", "options": {"dtype": dtype}}]


def check_speech(got, want):
    """Kokoro's phase is chaotic, so the spectrograms are compared."""
    assert (got["isOnLanecast"], want["isOnLanecast"]) == (True, False)
    assert len(got["samples"]) == len(want["samples"])
    assert whole_error(log_mel(np.array(got["samples"])), log_mel(np.array(want["samples"]))) < 0.1


@pytest.mark.parametrize("dtype", ["fp32", only_full("q8")])
def test_kokoro_js_in_node(project, dtype):
    jobs = kokoro_job(project, project.folder / "root", dtype)
    check_speech(*in_node(project, jobs, ON_LANECAST), *in_node(project, jobs, ""))


@pytest.mark.full
@pytest.mark.parametrize(("device", "has_two_copies"), [(None, False), ("auto", True)])
def test_kokoro_js_in_a_page(browser, project, host, device, has_two_copies):
    """With `auto` it runs on the GPU."""
    [job] = kokoro_job(project, project.folder / "root", "fp32")
    [want] = in_node(project, [job], "")
    if has_two_copies:
        (nested := project.folder / "node_modules/kokoro-js/node_modules" / LIBRARY).parent.mkdir()
        (project.folder / "node_modules" / LIBRARY).rename(nested)
        (project.folder / "job.js").rename(project.folder / "node_modules/kokoro-js/job.js")
        project.write({"job.js": "export * from './node_modules/kokoro-js/job.js';"})
        project.copy_in(LIBRARY, VERSIONS[4])
    bundle(project, "vite", ON_LANECAST, is_aliased=False)
    [got], _ = visit(browser, f"{host.url}/dist/index.html", [job | {"root": "/root/", "options": {"device": device}}])
    check_speech(got, want)


@pytest.mark.parametrize(("bundler", "which"), [("vite", "browser_without_gpu"), only_full("webpack", "browser")])
def test_vad_web(request, project, host, bundler, which):
    """It looks for no runtime, so only the alias moves it to lanecast."""
    name = "@ricky0123/vad-web"
    project.copy_in(name, MODULES / name)
    shutil.copy(ROOT / "tests/projects/vad.js", project.folder / "job.js")
    (assets := project.folder / "assets").mkdir()
    for file in [*(MODULES / name / "dist").iterdir(), *MODULES.glob("onnxruntime-web/dist/ort-wasm*")]:
        (assets / file.name).symlink_to(file)
    pause = np.zeros(RATE // 2)
    job = {"samples": np.concatenate([pause, spoken("Good morning."), pause]).tolist(), "assets": "/assets/"}

    def answer(is_aliased):
        assert has_onnxruntime(bundle(project, bundler, "", is_aliased))[0] != is_aliased
        [result], _ = visit(request.getfixturevalue(which), f"{host.url}/dist/index.html", [job])
        return result

    got, want = answer(True), answer(False)
    assert all(min(chances) < 0.1 and max(chances) > 0.9 for chances in want["chances"].values())
    assert got["chances"] == within(want["chances"], 1e-4)
    assert got["segments"] == want["segments"] != []
    assert got["heard"] > 0.5
