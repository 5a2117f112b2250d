"""Headless Chromium with WebGPU, on a page that can import the built package."""

import os
import shutil
from typing import Any

from playwright.sync_api import Browser, Page, Playwright

# Records every wasm memory, and counts calls on the GPU, in the page's own context.
WATCH = """
globalThis.memories = [];
const instantiate = WebAssembly.instantiateStreaming;
WebAssembly.instantiateStreaming = async (...args) => {
  const result = await instantiate(...args);
  memories.push(result.instance.exports.memory);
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


def launch(playwright: Playwright, webgpu: bool = True) -> Browser:
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(path for name in names if (path := shutil.which(name)))
    flags = ["--enable-unsafe-webgpu"] if webgpu else ["--disable-gpu", "--disable-software-rasterizer"]
    return playwright.chromium.launch(executable_path=path, args=flags)


def run(page: Page, script: str, **values: Any) -> Any:
    """Runs the body of an async function that sees the package's exports, `values`, and two helpers."""
    return page.evaluate(
        f"""async ({{ {", ".join(values)} }}) => {{
          const {{ load, LanecastError }} = await import('lanecast');
          const ask = (content, more) => ({{ messages: [{{ role: 'user', content }}], temperature: 0, ...more }});
          const failure = (promise) => promise.then(
            () => 'it succeeded',
            (error) => (error instanceof LanecastError ? `${{error.code}}: ${{error.message}}` : `foreign ${{error}}`),
          );
          {script}
        }}""",
        values,
    )
