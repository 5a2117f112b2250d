"""Long loops, recurrences and transforms, which are not unrolled, against onnxruntime and numpy on both backends."""

import numpy as np
import pytest

from support.graphs import assert_same, parse, reference, single_node

rng = np.random.default_rng(23)
BACKENDS = ["gpu", "cpu"]


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def check(lanecast, model, feeds, expected=None, bound=2e-5):
    expected = expected or reference(model, feeds)
    for backend in BACKENDS:
        assert_same(lanecast.graph(model, feeds, "--backend", backend), expected, bound)


# It swaps two carried values, passes one on as it is, collects a view of one, and reads a row by the trip's number.
COUNTED = """
    (float[n, 5] x, float[t, 5] rows, int64 most) => (float[] a, float[] b, float[] c, float[] all, int64[] trips) {
        start = Constant <value = bool {1}> ()
        other = Neg (x)
        a, b, c, all, trips = Loop (most, start, x, other, x) <body = body (int64 i, bool on, float[n, 5] u,
                float[n, 5] v, float[n, 5] same)
                => (bool on, float[] v, float[] next, float[] same, float[] t, int64 j) {
            row = Gather (rows, i)
            mixed = MatMul (u, w)
            sum = Add (mixed, row)
            next = Tanh (sum)
            t = Transpose (u)
            j = Mul (i, i)
        }>
    }"""

# The same in a loop that ends when a sum passes a bound. A trip past that would read a row that does not exist.
WHILE = """
    (float[3] x, float[t] steps, float bound, int64 most) => (float[] y, float[] sums, int64[] trips) {
        start = Constant <value = bool {1}> ()
        y, sums, trips = Loop (most, start, x) <body = body (int64 i, bool on, float[3] v)
                => (bool again, float[3] next, float sum, int64 j) {
            step = Gather (steps, i)
            next = Add (v, step)
            sum = ReduceMax <keepdims = 0> (next)
            again = Less (sum, bound)
            j = Identity (i)
        }>
    }"""

NESTED = """
    (float[4] x, int64 most) => (float[] y, float[] all) {
        y, all = Loop (most, "", x) <body = outer (int64 i, bool on, float[4] v)
                => (bool again, float[4] u, float[] ws) {
            again = Identity (on)
            u, ws = Loop (most, "", v) <body = inner (int64 j, bool c, float[4] s) => (bool d, float[4] t, float[4] w) {
                d = Identity (c)
                shifted = Add (s, x)
                t = Sin (shifted)
                w = Mul (t, v)
            }>
        }>
    }"""

SCAN = """
    (float[n, m] x) => (float[n] total, float[n, m] y) {
        zero = ReduceMin <keepdims = 0, axes = [1]> (x)
        total, y = Scan (zero, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                                   scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[n] s, float[n] column) => (float[n] next, float[n] out) {
                sum = Add (s, column)
                next = Tanh (sum)
                out = Neg (next)
            }>
    }"""

# As torch exports `while count < most`: the condition follows from a feed alone.
UNTIL = """
    (float[2] x, int64 most) => (int64 count, float[] y, float[] all) {
        start = Constant <value = bool {1}> ()
        zero = Constant <value = int64 {0}> ()
        one = Constant <value = int64 {1}> ()
        count, y, all = Loop ("", start, zero, x) <body = body (int64 i, bool on, int64 k, float[2] v)
                => (bool again, int64 l, float[2] w, float[2] u) {
            l = Add (k, one)
            again = Less (l, most)
            w = Cos (v)
            u = Sub (w, v)
        }>
    }"""


@pytest.mark.parametrize("trips", [8, 9, 1500])
def test_a_counted_loop(lanecast, trips):
    feeds = {"x": floats(3, 5), "rows": floats(trips, 5), "most": np.array(trips)}
    check(lanecast, parse(COUNTED, w=floats(5, 5) / 4), feeds)


# Unrolled, the longest would take too many readbacks.
@pytest.mark.parametrize(("trips", "most"), [(32, 99), (33, 99), (40, 99), (41, 99), (17_000, 2**62), (700, 555)])
def test_a_loop_whose_condition_depends_on_data(lanecast, trips, most):
    feeds = {"x": np.float32([0, -1, -2]), "steps": np.ones(trips, np.float32), "bound": np.array(trips, np.float32)}
    feeds["most"] = np.array(most)
    expected = reference(model := parse(WHILE), feeds)
    assert len(expected[1]) == min(trips, most)
    check(lanecast, model, feeds, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_out_of_range_in_a_late_trip(lanecast, backend):
    counted = parse(COUNTED, w=floats(5, 5)), {"x": floats(3, 5), "rows": floats(99, 5), "most": np.array(100)}
    feeds = {"x": floats(3), "steps": np.zeros(99, np.float32), "bound": np.array(9, np.float32), "most": np.array(100)}
    for model in [counted, (parse(WHILE), feeds)]:
        lanecast.fails("INVALID_ARGUMENT", "the index 99", *lanecast.graph_arguments(*model), "--backend", backend)


def test_a_loop_with_a_shape_that_depends_on_data(lanecast):
    graph = """(float[9] x, int64 most) => (float[] y, int64[] counts) {
        y, counts = Loop (most, "", x) <body = b (int64 i, bool on, float[9] v) => (bool on, float[9] u, int64[1] n) {
            u = Add (v, step)  low = Floor (u)  kept = Relu (low)  at = NonZero (kept)  n = Shape <start = 1> (at)
        }>
    }"""
    feeds = {"x": -np.arange(9, dtype=np.float32), "most": np.array(150)}
    check(lanecast, parse(graph, step=np.array(1 / 16, np.float32)), feeds)


def test_a_loop_that_counts_for_itself(lanecast):
    check(lanecast, parse(UNTIL), {"x": floats(2), "most": np.array(1100)}, bound=1e-4)


def test_a_loop_in_a_loop(lanecast):
    check(lanecast, parse(NESTED), {"x": floats(4) / 4, "most": np.array(12)}, bound=1e-4)


def test_a_long_scan(lanecast):
    check(lanecast, parse(SCAN, 17), {"x": floats(3, 2000)})


@pytest.mark.parametrize(
    ("op", "hidden", "steps", "attributes"),
    [
        ("LSTM", 20, 700, {"direction": "bidirectional"}),
        ("LSTM", 300, 12, {"direction": "reverse"}),
        ("LSTM", 1, 40, {}),
        ("GRU", 37, 700, {"direction": "bidirectional", "linear_before_reset": 1}),
        # These are loops.
        ("GRU", 9, 300, {"direction": "bidirectional"}),
        ("LSTM", 9, 300, {"clip": 0.7}),
        ("RNN", 9, 300, {"direction": "reverse"}),
    ],
)
def test_a_recurrent_layer_on_sequences_of_several_lengths(lanecast, op, hidden, steps, attributes):
    gates, states = {"LSTM": (4, 2), "GRU": (3, 1), "RNN": (1, 1)}[op]
    directions = 1 + (attributes.get("direction") == "bidirectional")
    inputs = [floats(steps, 3, 7), *(floats(directions, gates * hidden, size) / size**0.5 / 2 for size in (7, hidden))]
    inputs += [floats(directions, 2 * gates * hidden) / 2, np.int32([steps, 1, steps // 2])]
    inputs += [floats(directions, 3, hidden) for _ in range(states)]
    for stored in [False, True]:
        check(lanecast, *single_node(op, inputs, 1 + states, stored=stored, hidden_size=hidden, **attributes))


def as_parts(numbers):
    return np.stack([numbers.real, numbers.imag], -1).astype(np.float32)


# The first that is no single matmul, a prime, twice a prime, a power of two and a product of three butterflies.
@pytest.mark.parametrize("length", [129, 131, 2 * 1009, 4096, 3 * 5 * 7 * 11 * 13 * 9])
def test_a_long_transform_equals_numpy(lanecast, length):
    x = floats(2, length, 2)
    numbers = x.astype(np.float64).view(np.complex128)[..., 0]
    real = x[..., :1]
    check(lanecast, *single_node("DFT", [x]), [as_parts(np.fft.fft(numbers))], 5e-6)
    check(lanecast, *single_node("DFT", [x], inverse=1), [as_parts(np.fft.ifft(numbers))], 5e-6)
    check(lanecast, *single_node("DFT", [real], onesided=1), [as_parts(np.fft.rfft(numbers.real))], 5e-6)


def test_a_short_time_transform_with_a_long_window(lanecast):
    signal, window = floats(1, 20_000, 1), np.hanning(4096).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(signal[0, :, 0], 4096)[::1024].astype(np.float64)
    expected = as_parts(np.fft.rfft(frames * window))[None]
    check(lanecast, *single_node("STFT", [signal, np.array(1024), window], stored=True), [expected], 5e-6)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("AveragePool", {"kernel_shape": [1280, 1280], "pads": [640] * 4}),
        ("AveragePool", {"kernel_shape": [1280, 20], "pads": [1279, 3, 5, 19], "count_include_pad": 1}),
        ("MaxPool", {"kernel_shape": [9, 30], "pads": [8, 20, 8, 29], "dilations": [2, 1], "strides": [1, 3]}),
        ("LpPool", {"kernel_shape": [40, 3], "pads": [30, 1, 30, 1]}),
    ],
)
def test_a_window_that_is_larger_than_the_input(lanecast, op, attributes):
    check(lanecast, *single_node(op, [floats(1, 3, 7, 7)], **attributes))
