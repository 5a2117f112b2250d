"""Times the optimizer in wasm, on Llamas spelled in primitives, of about 5,000 and 50,000 nodes.

Run from tests/, after scripts/test: python -m bench.optimizer
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
from playwright.sync_api import Browser, sync_playwright

from support.browser import launch, run_onnx
from support.cli import ROOT
from support.graphs import parse
from support.server import Server

NORM = """
$_squares = Pow ($_in, two) $_mean = ReduceMean <axes = [-1]> ($_squares) $_shifted = Add ($_mean, epsilon)
$_root = Sqrt ($_shifted) $_unit = Div ($_in, $_root) $ = Mul ($_unit, $_gain)
"""
HEADS = "$_flat = MatMul (a#, $_w) $_split = Reshape ($_flat, split) $ = Transpose <perm = [0, 2, 1, 3]> ($_split)\n"
ROPE = """
$_low, $_high = Split <axis = 3> ($) $_minus = Neg ($_high) $_turned = Concat <axis = 3> ($_minus, $_low)
$_cos = Mul ($, cos) $_sin = Mul ($_turned, sin) $_rotated = Add ($_cos, $_sin)
"""
ATTENTION = """
keys# = Transpose <perm = [0, 1, 3, 2]> (k#_rotated) scores# = MatMul (q#_rotated, keys#)
scaled# = Mul (scores#, epsilon) masked# = Add (scaled#, mask) weights# = Softmax <axis = 3> (masked#)
mixed# = MatMul (weights#, v#) back# = Transpose <perm = [0, 2, 1, 3]> (mixed#) joined# = Reshape (back#, join)
o# = MatMul (joined#, o#_w) b#_in = Add (a#_in, o#)
"""
FEED_FORWARD = """
gate# = MatMul (b#, gate#_w) up# = MatMul (b#, up#_w) sigmoid# = Sigmoid (gate#) silu# = Mul (gate#, sigmoid#)
gated# = Mul (silu#, up#) down# = MatMul (gated#, down#_w) NEXT = Add (b#_in, down#)
"""
PARTS = [(NORM, "a"), *((HEADS, name) for name in "qkv"), (ROPE, "q"), (ROPE, "k"), (ATTENTION, ""), (NORM, "b")]
LAYER = "".join(text.replace("$", f"{name}#") for text, name in PARTS) + FEED_FORWARD


def llama(layers: int) -> onnx.ModelProto:
    body = "".join(LAYER.replace("#", str(layer)).replace("NEXT", f"a{layer + 1}_in") for layer in range(layers))
    shapes = {name: (32, 32) if name.endswith("w") else (32,) for name in re.findall(r"\w+_(?:w|gain)\b", body)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {"two": np.array(2, np.float32), "epsilon": np.array(1e-3, np.float32)}
    weights |= {"split": np.array([1, 4, 2, 16]), "join": np.array([1, 4, 32])}
    inputs = "float[1, 4, 32] a0_in, float[4, 16] cos, float[4, 16] sin, float[4, 4] mask"
    return parse(f"({inputs}) => (float[1, 4, 32] a{layers}_in) {{ {body} }}", 14, "", **weights)


def measure(browser: Browser, server: Server) -> str:
    """The first graph that a fresh page optimizes, so the compiler has not warmed up."""
    with browser.new_page() as page:
        page.goto(f"{server.url}/app/index.html")
        with page.expect_console_message(lambda message: "optimized" in message.text, timeout=0) as said:
            run_onnx(page, "ort.env.logLevel = 'verbose'; ort.InferenceSession.create('/model.onnx');")
        return said.value.text


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright, launch(playwright) as browser:
        Path(folder, "app").symlink_to(ROOT / "www/dist")
        server = Server(Path(folder))
        for layers in [96, 960]:
            onnx.save(model := llama(layers), Path(folder, "model.onnx"))
            for _ in range(3):
                print(f"{len(model.graph.node)} ONNX nodes: {measure(browser, server)}")


if __name__ == "__main__":
    main()
