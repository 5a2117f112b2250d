"""Times a vision encoder on one tile of 512 by 512, natively, beside llama.cpp's on Vulkan.

After scripts/build: python -m bench.vision MODEL.gguf MMPROJ.gguf
The mmproj must make one tile of such an image, as that of tests/full/make_forms.sh does.
llama-mtmd-cli is taken from beside LLAMA_BENCH. lanecast's time is that of a whole request that generates nothing,
so it also has the image's decoding and resizing.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from base64 import b64encode
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

from PIL import Image

from bench import native, options
from bench.options import Options
from bench.results import LANECAST, Problem

RUNS = 3


def lanecast(found: Options, model: str, mmproj: str, images: list[Path]) -> list[float]:
    command = [str(found.lanecast), "serve", model, "--mmproj", mmproj, "--port", "0"]
    command += ["--backend", native.BACKENDS[LANECAST]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next((line.split()[-1] for line in server.stderr or [] if line.startswith("listening")), None)
            if not address:
                raise Problem("failed: the server did not start")
            return [timed_request(address, image) for image in images]
        finally:
            server.terminate()


def timed_request(address: str, image: Path) -> float:
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{b64encode(image.read_bytes()).decode()}"},
    }
    body = json.dumps({"messages": [{"role": "user", "content": [part]}], "max_tokens": 0}).encode()
    start = time.perf_counter()
    build_opener(ProxyHandler({})).open(Request(f"{address}/v1/chat/completions", body)).read()
    return time.perf_counter() - start


def llama_cpp(found: Options, model: str, mmproj: str, images: list[Path]) -> list[float]:
    command: list[object] = [Path(found.llama_bench).with_name("llama-mtmd-cli"), "-m", model, "--mmproj", mmproj, "-v"]
    # It encodes each image twice, as a tile and as an overview, and logs the time of each.
    command += ["--image", ",".join(map(str, images[::2])), "-p", "a", "-n", 1, "--no-warmup"]
    # It takes a software adapter only if told to.
    done = native.execute(command, found.timeout, **({} if native.has_gpu(found) else {"GGML_VK_VISIBLE_DEVICES": "0"}))
    log = done.stdout + done.stderr
    slices = [int(it) / 1000 for it in re.findall(r"image slice encoded in (\d+) ms", log)]
    if "CLIP using Vulkan" not in log or not slices:
        raise Problem("its log shows no encoding on Vulkan")
    return slices


def main(model: str, mmproj: str) -> None:
    found = options.parse([])
    with tempfile.TemporaryDirectory() as folder:
        # All differ, since lanecast remembers an image. The first warms up.
        images = [Path(folder, f"{index}.png") for index in range(RUNS + 1)]
        for index, image in enumerate(images):
            Image.new("RGB", (512, 512), (index, 90, 200)).save(image)
        for engine in [lanecast, llama_cpp]:
            try:
                seconds = engine(found, model, mmproj, images)[1:]
                print(f"{engine.__name__}: {median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
            except Problem as problem:
                print(f"{engine.__name__}: {problem}")


if __name__ == "__main__":
    main(*sys.argv[1:])
