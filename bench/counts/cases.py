"""The models whose kernels are counted, and the commands that run them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import DTypeLike
from PIL import Image

from bench.models.builder import Builder
from bench.models.llama import SHAPES
from bench.models.llama_gguf import write_gguf
from bench.models.llama_onnx import write_onnx
from bench.models.others import write_deepseek4, write_siglip
from bench.options import Options
from bench.results import LANECAST, LLAMA_CPP

# Further layers would repeat the kernels. The first takes the whole prompt, and the last only its last token.
LLAMA = replace(SHAPES["1b"], layers=2, vocabulary=8192)
FORMATS = {kind.name.lower(): kind for kind in GGML_QUANT_SIZES}
# MatMulNBits, and whether its activations are f16.
DECODERS = {"nbits": False, "nbits-f16": True}
# The op, its type, the shapes of its input and its weight, and its attributes.
OPS: dict[str, tuple[str, DTypeLike, tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "matmul-f32": ("MatMul", np.float32, (512, 2048), (2048, 2048), {}),
    "matmul-f16": ("MatMul", np.float16, (512, 2048), (2048, 2048), {}),
    "conv": ("Conv", np.float32, (1, 128, 56, 56), (128, 128, 3, 3), {"pads": [1] * 4}),
    "conv-transpose": ("ConvTranspose", np.float32, (1, 256, 512), (256, 128, 16), {"strides": [8], "pads": [4, 4]}),
}
OTHERS = ["deepseek4", "training", "vision"]
USUAL = ["q4_0", "q4_k", "f16", *DECODERS, *OPS, *OTHERS]


class Run(NamedTuple):
    engine: str
    # In a step of a Llama.
    tokens: int | None
    command: list[object]


def runs(case: str, steps: list[int], options: Options, folder: Path) -> list[Run]:
    """Writes the case's model. The shortest steps come first."""
    if case in OPS:
        return [Run(LANECAST, None, [options.lanecast, "run", *write_op(case, folder), "--backend", "vulkan"])]
    if case == "vision":
        return vision_runs(options, folder)
    if case == "training":
        (data := folder / "data.jsonl").write_text(json.dumps({"text": "a" * 510}))
        command: list[object] = [options.lanecast, "finetune", write_gguf(LLAMA, folder / "model.gguf")]
        command += ["--backend", "vulkan", "--data", data, "--out", folder / "out", "--steps", 1]
        return [Run(LANECAST, 512, command)]
    if case == "deepseek4":
        model = write_deepseek4(folder / "model.gguf")
    elif case in DECODERS:
        model = write_onnx(LLAMA, folder / "model.onnx", half=DECODERS[case])
    else:
        model = write_gguf(LLAMA, folder / "model.gguf", FORMATS[case])
    found = []
    for tokens in sorted({1, *steps}):
        lengths: list[object] = ["-p", 0, "-n", 1] if tokens == 1 else ["-p", tokens, "-n", 1]
        ours = [options.lanecast, "bench", model, "--backend", "vulkan", "--context", 4096, "--runs", 1]
        theirs = [options.llama_bench, "-m", model, "-fa", 1, "-ngl", 999, "-r", 1, "--no-warmup"]
        found += [Run(LANECAST, tokens, [*ours, *lengths]), Run(LLAMA_CPP, tokens, [*theirs, *lengths])]
    return [run for run in found if run.engine == LANECAST or case in FORMATS]


def vision_runs(options: Options, folder: Path) -> list[Run]:
    """llama.cpp cannot run an encoder alone, so its decoder is of Q4_0, whose kernels have other names."""
    mmproj, image = write_siglip(folder / "mmproj.gguf", LLAMA.width), folder / "image.png"
    Image.new("RGB", (512, 512)).save(image)
    ours = [options.lanecast, "encode", mmproj, "--image", image, "--out", folder / "out.npy", "--backend", "vulkan"]
    theirs: list[object] = [Path(options.llama_bench).with_name("llama-mtmd-cli"), "--mmproj", mmproj, "--image", image]
    theirs += ["-m", write_gguf(LLAMA, folder / "model.gguf"), "-p", "a", "-n", 1]
    return [Run(LANECAST, None, ours), Run(LLAMA_CPP, None, [*theirs, "-fa", "on", "--no-warmup", "--jinja"])]


def write_op(case: str, folder: Path) -> list[object]:
    """Gives the arguments of `lanecast run`."""
    op, dtype, shape, weight, attributes = OPS[case]
    builder = Builder(folder / "model.onnx")
    inputs = builder.input("x", dtype, *shape), builder.constant(np.ones(weight, dtype))
    builder.op(op, *inputs, output=builder.output("y", dtype, *"abcd"[: len(shape)]), **attributes)
    np.save(folder / "x.npy", np.ones(shape, dtype))
    return [builder.save(opset=17), "--input", f"x={folder}/x.npy", "--output-dir", folder]
