"""Small ONNX files that ask for any amount of work are refused, under a cap on memory and time."""

import re
import resource
import subprocess

import numpy as np
import onnx
import pytest

from support.cli import Lanecast
from support.graphs import Feeds, assert_same, parse, reference

MEMORY = 3 << 30
# Of the processor, so that a busy machine does not count.
SECONDS = 90


def capped(lanecast: Lanecast, model: onnx.ModelProto, feeds: Feeds) -> subprocess.CompletedProcess[str]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))

    command = lanecast.command(*lanecast.graph_arguments(model, feeds), "--backend", "cpu")
    return subprocess.run(command, capture_output=True, text=True, cwd=lanecast.folder, preexec_fn=cap)


def grown(name: str, *shape: int) -> str:
    return f"{name}_shape = Constant <value_ints = {list(shape)}> ()  {name} = Expand (x, {name}_shape)  "


def recurrence(op: str, gates: int, steps: int) -> str:
    return grown("s", steps, 1, 1) + grown("w", 1, gates, 1) + f"y = {op} <hidden_size = 1> (s, w, w)"


def loop(body: str, kind: str = "float[]", start: str = "x") -> str:
    return f'Loop ("", "", {start}) <body = b (int64 i, bool c, {kind} v) => (bool d, {kind} w) {{ {body} }}>'


DOUBLING = "".join(
    f'<domain: "local", opset_import: ["": 23, "local": 1]> F{depth} (a) => (c) {{ {body} }}'
    for depth, body in enumerate(["c = Identity (a)", *(f"b = local.F{n} (a)  c = local.F{n} (b)" for n in range(28))])
)

SHUFFLING = """(float[2, 3] x, int64 most) => (float[] y, bool[] z) {
    shape = Shape (x)
    flags = Cast <to = 9> (x)
    y, z = Loop (most, "", x, flags) <body = b (int64 i, bool c, float[2, 3] v, bool[2, 3] f)
            => (bool d, float[2, 3] w, bool[2, 3] g) {
        d = Identity (c)  at = NonZero (v)
        vt = Transpose (v)  w = Reshape (vt, shape)
        ft = Transpose (f)  g = Reshape (ft, shape)
    }>
}"""

BOMBS = {
    "lstm": ("more steps than the limit of 16777216", recurrence("LSTM", 4, 10**8)),
    "rnn": ("a loop of 10000000 trips runs more nodes than", recurrence("RNN", 1, 10**7)),
    "lstms that are unrolled and add up": (
        "grows past the size of 1048576 plain ops",
        grown("f", 30000, 1, 1)
        + grown("v", 1, 4, 1)
        + "s0 = Cast <to = 11> (f)  w = Cast <to = 11> (v)  "
        + " ".join(f"r{n} = LSTM <hidden_size = 1> (s{n}, w, w)  s{n + 1} = Reshape (r{n}, f_shape)" for n in range(9))
        + " y = Cast <to = 1> (s9)",
    ),
    "scan": (
        "a loop of 2000000000 trips runs more nodes than",
        grown("s", 2 * 10**9) + "y = Scan <num_scan_inputs = 1, body = b (float v) => (float w) { w = Neg (v) }> (s)",
    ),
    "functions": ("more work than 4194304 nodes", "y = local.F28 (x)"),
    "a growing sequence": (
        "more work than",
        "e = SequenceEmpty ()  all = "
        + loop("d = Identity (c)  w = SequenceInsert (v, x)", "seq(float[1])", "e")
        + " y = ConcatFromSequence <axis = 0> (all)",
    ),
    "a condition that stays true": ("more work than", "y = " + loop("w = Neg (v)  d = Equal (w, w)")),
    "a shape that stays unknown": (
        "more than 16384 times",
        "y = " + loop("d = Identity (c)  at = NonZero (v)  w = Neg (v)"),
    ),
    "a tensor that doubles": (
        "over 2147483647 elements",
        "y = " + loop("d = Identity (c)  w = Concat <axis = 0> (v, v)"),
    ),
    "a constant": ("too large for the cpu backend", grown("y", 2 * 10**9)),
    "a constant past the memory": ("no memory for a tensor", grown("y", 5 * 10**8)),
    "constants that add up": (
        "bytes of tensors at once",
        "".join(grown(f"t{n}", 5 * 10**8 + n) for n in range(9))
        + f"y = Concat <axis = 0> ({', '.join(f't{n}' for n in range(4))})"
        + f" z = Concat <axis = 0> ({', '.join(f't{n}' for n in range(4, 8))})",
    ),
    "a transform": ("length of 100000000 is more than", grown("s", 1, 10**8, 1) + "y = DFT (s)"),
    "a pool": ("more terms than", grown("s", 1, 1, 10**7) + "y = MaxPool <kernel_shape = [1000000]> (s)"),
    "an attention": ("more attention scores than", grown("s", 1, 1, 10**7, 1) + "y = Attention (s, s, s)"),
    "a kernel": ("more taps in a kernel than", grown("s", 1, 1, 10**8) + "y = Conv (s, s)"),
    "a convolution": (
        "more multiplications than",
        grown("s", 1, 1, 10**8) + grown("w", 1, 1, 10**6) + "y = Conv (s, w)",
    ),
    "a long shape": ("for a list of sizes", grown("f", 10**8) + "s = Cast <to = 7> (f)  y = Reshape (x, s)"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_expands(lanecast, name):
    cause, nodes = BOMBS[name]
    outputs = "float[] y, float[] z" if " z = " in nodes else "float[] y"
    model = parse(f"(float[1] x) => ({outputs}) {{ {nodes} }}", 23, DOUBLING if name == "functions" else "")
    result = capped(lanecast, model, {"x": np.ones(1, np.float32)})
    assert result.returncode == 1, result.stderr
    assert re.fullmatch(rf"error\[OUT_OF_MEMORY\]: .*{cause}.*\n", result.stderr), result.stderr


def test_a_long_recurrence_below_the_limit_runs(lanecast):
    model = parse(f"(float[1] x) => (float[] y) {{ {recurrence('LSTM', 4, 100_000)} }}", 22)
    feeds = {"x": np.full(1, 0.3, np.float32)}
    result = capped(lanecast, model, feeds)
    assert result.returncode == 0, result.stderr
    assert_same([np.load(lanecast.folder / "outputs/0.npy")], reference(model, feeds))


def test_views_that_pile_up_in_an_unrolled_loop(lanecast):
    model = parse(SHUFFLING)
    feeds = {"x": np.float32([[0, 1, 2], [3, 0, 5]]), "most": np.array(5001)}
    result = capped(lanecast, model, feeds)
    assert result.returncode == 0, result.stderr
    assert_same([np.load(lanecast.folder / f"outputs/{n}.npy") for n in range(2)], reference(model, feeds))
    feeds["most"] = np.array(43)
    assert_same(lanecast.graph(model, feeds, "--backend", "gpu"), reference(model, feeds))


def test_a_long_stride_takes_no_more_than_its_output(lanecast):
    nodes = grown("s", 1, 1, 2) + "y = ConvTranspose <strides = [300000]> (s, s)"
    model, feeds = parse(f"(float[1] x) => (float[] y) {{ {nodes} }}", 22), {"x": np.full(1, 3, np.float32)}
    result = capped(lanecast, model, feeds)
    assert result.returncode == 0, result.stderr
    assert_same([np.load(lanecast.folder / "outputs/0.npy")], reference(model, feeds))
