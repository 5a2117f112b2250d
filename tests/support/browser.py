"""Headless Chromium with WebGPU, on a page that can import the built package."""

import os
import shutil
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, BrowserContext, Page, Playwright

from support.cli import ROOT, TIMEOUT
from support.graphs import Array, Feeds

EMPTY_PAGE = """<!doctype html>
<meta charset="utf-8">
<link rel="icon" href="data:,">
<script type="importmap">
  {
    "imports": {
      "lanecast": "./lanecast/index.js",
      "lanecast/check": "./lanecast/check.js",
      "lanecast/train": "./lanecast/train.js"
    }
  }
</script>
"""

# The package's exports, and three helpers. `load` alone would take the CPU over a software adapter. `isWarm` waits
# for the tiled kernels, which a short prompt would otherwise do without while they compile.
PRELUDE = """
const { cache, load, probe, LanecastError } = await import('lanecast');
const loadOnGpu = async (source, { backend = 'webgpu', isWarm = false, ...options } = {}) => {
  const model = await load(source, { backend, ...options });
  if (model.device.backend !== backend) throw new Error(`the model is on ${model.device.backend}, not ${backend}`);
  if (isWarm) await model.bench({ prefill: 0, decode: 0, runs: 1 });
  return model;
};
const ask = (content, more) => ({ messages: [{ role: 'user', content }], temperature: 0, ...more });
const failure = (promise) => promise.then(
  () => 'it succeeded',
  (error) => (error instanceof LanecastError ? `${error.code}: ${error.message}` : `foreign ${error}`),
);
"""

# Records every wasm memory, and counts calls on the GPU and out of wasm, in the page's own context.
WATCH = """
globalThis.memories = [];
const instantiate = WebAssembly.instantiate;
globalThis.imported = 0;
WebAssembly.instantiate = async (source, imports) => {
  // A part of a module shares its memory, and calls nothing else.
  if (imports.main) return instantiate(source, imports);
  for (const module of Object.values(imports)) {
    for (const [name, call] of Object.entries(module)) {
      if (typeof call === 'function') module[name] = (...args) => (imported++, call(...args));
    }
  }
  const result = await instantiate(source, imports);
  memories.push(result.exports.memory);
  return result;
};
globalThis.calls = [];
for (const kind of [GPUDevice, GPUQueue, GPUCommandEncoder, GPUComputePassEncoder, GPUBuffer]) {
  for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(kind.prototype))) {
    if (typeof value !== 'function' || name === 'constructor') continue;
    kind.prototype[name] = function (...args) {
      calls.push(name === 'destroy' ? `${kind.name}.destroy` : name);
      return value.apply(this, args);
    };
  }
}
"""

# Keeps the last device and the bytes of its buffers. Past `room`, allocation fails as it does on a full GPU.
DEVICES = """
const sizes = new Map();
const gpu = { room: Infinity, live: () => [...sizes.values()].reduce((a, b) => a + b, 0) };
const wrap = (kind, name, wrapper) => {
  const original = kind.prototype[name];
  kind.prototype[name] = function (...args) { return wrapper(() => original.apply(this, args), this, ...args); };
};
let isFull = false;
wrap(GPUAdapter, 'requestDevice', async (call) => (gpu.device = await call()));
wrap(GPUDevice, 'createBuffer', (call, _, { size }) => {
  const buffer = call();
  isFull ||= gpu.live() + size > gpu.room;
  sizes.set(buffer, size);
  return buffer;
});
wrap(GPUBuffer, 'destroy', (call, buffer) => { sizes.delete(buffer); call(); });
wrap(GPUDevice, 'popErrorScope', (call) => {
  const [popped, failed] = [call(), isFull];
  isFull = false;
  return failed ? Promise.resolve(new GPUOutOfMemoryError('full')) : popped;
});
"""

# After DEVICES. It spares a measurement to a software adapter that passes for a real one.
SLOW_ANSWERS = """
wrap(GPUQueue, 'onSubmittedWorkDone', (call) => call().then(() => new Promise((done) => setTimeout(done, 20))));
"""

# A stream that plays the sound file at `url` over and over.
MICROPHONE = """
const microphone = async (url) => {
  const context = new AudioContext();
  const buffer = await context.decodeAudioData(await (await fetch(url)).arrayBuffer());
  const voice = new AudioBufferSourceNode(context, { buffer, loop: true });
  const destination = context.createMediaStreamDestination();
  voice.connect(destination);
  voice.start();
  return destination.stream;
};
"""

# What the compiler has against any of the `shaders`, on a device with one `feature`.
COMPILE = """
const device = await (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures: [feature] });
const problems = [];
for (const [name, code] of Object.entries(shaders)) {
  const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
  problems.push(...messages.map(({ lineNum, message }) => `${name}:${lineNum} ${message}`));
}
return problems;
"""

# Playwright would wait for ever.
WITH_DEADLINE = f"""(work) => new Promise((resolve, reject) => {{
  const timer = setTimeout(reject, {TIMEOUT * 1000}, new Error('the script hung'));
  work.then(resolve, reject).finally(() => clearTimeout(timer));
}})"""


def saved_shaders() -> dict[str, str]:
    """Those that the kernel tests have run."""
    folder = Path(os.environ.get("LANECAST_SHADERS", ROOT / "target/shaders"))
    return {file.name: file.read_text() for file in folder.iterdir()}


def chromium() -> str:
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    return next(path for name in names if (path := shutil.which(name)))


def launch(playwright: Playwright, webgpu: bool = True, *more: str) -> Browser:
    flags = ["--enable-unsafe-webgpu"] if webgpu else ["--disable-gpu", "--disable-software-rasterizer"]
    return playwright.chromium.launch(executable_path=chromium(), args=[*flags, *more])


def launch_extension(playwright: Playwright, folder: Path, profile: Path) -> BrowserContext:
    flags = ["--enable-unsafe-webgpu", f"--disable-extensions-except={folder}", f"--load-extension={folder}"]
    return playwright.chromium.launch_persistent_context(profile, executable_path=chromium(), args=flags)


def navigate(page: Page, url: str) -> None:
    """A new page waits for the shaders that the last one left compiling, which can pass Playwright's 30 s."""
    page.goto(url, timeout=TIMEOUT * 1000)


def run(page: Page, script: str, **values: Any) -> Any:
    """Runs the body of an async function that sees `values` and what `PRELUDE` defines."""
    function = f"async ({{ {', '.join(values)} }}) => {{ {PRELUDE} {script}\n}}"
    return page.evaluate(f"(values) => ({WITH_DEADLINE})(({function})(values))", values)


SESSION = """
const session = await ort.InferenceSession.create(url, options);
const results = [];
for (const fed of runs) {
  const tensors = Object.entries(fed).map(([name, [type, dims, base64]]) => {
    const kind = new ort.Tensor(type, []).data.constructor;
    return [name, new ort.Tensor(type, new kind(Uint8Array.fromBase64(base64).buffer), dims)];
  });
  const outputs = Object.values(await session.run(Object.fromEntries(tensors)));
  const arrays = await Promise.all(outputs.map((tensor) => tensor.getData(true)));
  results.push(outputs.map(({ type, dims }, at) => [type, dims, new Uint8Array(arrays[at].buffer).toBase64()]));
}
await session.release();
return results;
"""


def run_onnx(page: Page, script: str, **values: Any) -> Any:
    """As `run`, and the script also sees `lanecast/onnx` as `ort`."""
    return run(page, f"const ort = await import('/app/lanecast/onnx/index.js'); {script}", **values)


def run_session(page: Page, url: str, runs: list[Feeds], **options: Any) -> list[list[Array]]:
    """The outputs of each of several runs of one session."""
    encoded = [
        {name: [str(x.dtype), x.shape, b64encode(x.tobytes()).decode()] for name, x in feeds.items()} for feeds in runs
    ]
    results = run_onnx(page, SESSION, url=url, runs=encoded, options=options)
    return [[np.frombuffer(b64decode(data), kind).reshape(dims) for kind, dims, data in outputs] for outputs in results]
