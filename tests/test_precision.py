"""Doubles and 64-bit integers keep all their digits."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from support.graphs import Array, Feeds, assert_same, parse, reference, single_node
from support.node_cases import Case, known_gaps, node_cases

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "gpu"])
EXACT = 1e-13
# onnxruntime is no reference for these: it computes in f32, lacks the reduction or overflows.
UNLIKE = re.compile(r"gelu_tanh|group_normalization|shrink|scatter.*_mean|pow_types_int32")


def doubles(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape)


@BACKENDS
def test_doubles_in_and_out(lanecast, backend):
    model = parse("(double[n] x) => (double[n] y, double[n] x) { y = Add (x, x) }")
    x = np.array([1700000001, 1e300, 5e-324, -0.1])
    y, same = lanecast.graph(model, {"x": x}, "--backend", backend)
    assert (y.dtype, y.tolist(), same.tolist()) == (np.float64, [3400000002, 2e300, 1e-323, -0.2], x.tolist())


@BACKENDS
def test_doubles_within_a_graph_of_other_types(lanecast, backend):
    graph = """(int64[n] time, float[n, 20] x) => (int64[n] twice, float[n, 20] y, float16[n, 20] half) {
        wide = Cast <to = 11> (time)
        sum = Add (wide, wide)
        twice = Cast <to = 7> (sum)
        hidden = MatMul (x, w)
        exact = Cast <to = 11> (hidden)
        far = Add (exact, offsets)
        near = Sub (far, offsets)
        back = Cast <to = 1> (near)
        mixed = MatMul (back, w)
        y = Add (mixed, hidden)
        half = Cast <to = 10> (wave)
        wave = Sin (far)
    }"""
    w = np.round(doubles(20, 20) * 4).astype(np.float32)
    model = parse(graph, w=w, offsets=doubles(20) * 1e9)
    feeds = {"time": np.array([1700000001, 2**51 + 1, -3]), "x": np.round(doubles(3, 20) * 4).astype(np.float32)}
    assert_same(lanecast.graph(model, feeds, "--backend", backend), reference(model, feeds))


def test_only_the_doubles_leave_the_gpu(lanecast):
    graph = """(float[8, 64] x) => (float[8, 64] y) {
        a = MatMul (x, w)  b = Cast <to = 11> (a)  c = Sin (b)  d = Cast <to = 1> (c)  y = MatMul (d, w)
    }"""
    model = parse(graph, w=doubles(64, 64).astype(np.float32))
    arguments = lanecast.graph_arguments(model, {"x": doubles(8, 64).astype(np.float32)})
    assert "matbatch" in lanecast.output(*arguments, "--profile")


@pytest.mark.parametrize("trips", [3, 40], ids=["in stages", "too many stages"])
def test_a_loop_that_changes_precision_in_each_trip(lanecast, trips):
    graph = """(float[100] x) => (float[100] y) {
        y = Loop (trips, "", x) <body = b (int64 i, bool go, float[100] v) => (bool again, float[100] w) {
            again = Identity (go)
            wide = Cast <to = 11> (v)  far = Add (wide, big)  near = Sub (far, big)  back = Cast <to = 1> (near)
            w = Add (back, x)
        }>
    }"""
    model, feeds = parse(graph, trips=np.array(trips), big=np.array(1e9)), {"x": doubles(100).astype(np.float32)}
    assert_same(lanecast.graph(model, feeds), reference(model, feeds))


def retyped(case: Case, to: int) -> tuple[onnx.ModelProto, Feeds]:
    """Its floats become doubles that no f32 holds, or integers past 32 bits."""
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.feeds)
    for port in [*model.graph.input, *model.graph.output]:
        if port.type.tensor_type.elem_type == TensorProto.FLOAT:
            port.type.tensor_type.elem_type = to
    for name, x in feeds.items():
        if x.dtype == np.float32:
            large = np.nan_to_num(x * 8).clip(-100, 100).astype(np.int64) + 2**40 + 1
            feeds[name] = np.asarray(x.astype(np.float64) * (1 - 1e-9) if to == TensorProto.DOUBLE else large)
    return model, feeds


@pytest.mark.parametrize(
    ("to", "backend", "each", "least"),
    [(TensorProto.DOUBLE, "cpu", 3, 60), (TensorProto.INT64, "cpu", 3, 30), (TensorProto.INT64, "gpu", 1, 30)],
    ids=["double", "int64", "int64 on the gpu"],
)
def test_each_op_that_onnxruntime_has_for_the_type(lanecast, to, backend, each, least):
    compared, failures = dict[str, int](), {}
    for name, case in node_cases().items():
        op = case.model.graph.node[0].op_type
        has_floats = any(x.dtype == np.float32 for x in case.feeds.values())
        if len(case.model.graph.node) > 1 or not has_floats or compared.get(op, 0) == each:
            continue
        if name in known_gaps() or UNLIKE.match(name):
            continue
        model, feeds = retyped(case, to)
        model.ir_version = 10
        for opset in model.opset_import:
            opset.version = min(opset.version, 21)
        try:
            want = reference(model, feeds)
        except (
            errors.Fail,
            errors.InvalidArgument,
            errors.InvalidGraph,
            errors.NotImplemented,
            errors.RuntimeException,
        ):
            continue
        if any(y.dtype == np.int64 and np.isin(y, [-(2**63), 2**63 - 1]).any() for y in want):
            # ONNX does not say what an overflow gives.
            continue
        compared[op] = compared.get(op, 0) + 1
        try:
            assert_same(lanecast.graph(model, feeds, "--backend", backend), want, EXACT)
        except AssertionError as failure:
            failures[name] = str(failure)[:300]
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
    assert len(compared) >= least


@BACKENDS
@pytest.mark.parametrize(
    ("nodes", "x", "want"),
    [
        ("p = Constant <value_float = 4.0> ()  y = Pow (x, p)", [1001, -3], [1001**4, 81]),
        ("y = ReduceSum (x)", [2**60 + 1, 2], [2**60 + 3]),
        ("y = MatMul (x, x)", [2**30 + 1, 2], (2**30 + 1) ** 2 + 4),
        ("y = ReduceL2 (x)", [300000003, 400000004], [500000005]),
        (
            "a, b, c = Split <num_outputs = 3> (x)  y = Range (a, b, c)",
            [1, 3 * 10**12, 10**12],
            [1, 10**12 + 1, 2 * 10**12 + 1],
        ),
        ("d = Cast <to = 11> (x)  y = Cast <to = 7> (d)", [2**53 - 1, 1 - 2**53], [2**53 - 1, 1 - 2**53]),
    ],
)
def test_large_integers(lanecast, backend, nodes, x, want):
    model = parse(f"(int64[n] x) => (int64[m] y) {{ {nodes} }}")
    assert lanecast.graph(model, {"x": np.array(x)}, "--backend", backend)[0].tolist() == want


@pytest.mark.parametrize("stored", [False, True])
def test_what_onnxruntime_lacks_for_doubles(lanecast, stored):
    graph = """(double[3, 20, 1] x, double[20, 20] m) => (double[] spectrum, double[] det, double[] rows, double[] y) {
        spectrum = DFT <axis = 1> (x)  det = Det (m)  rows = Gather (m, at)  e = Exp (m)  y = Asinh (e)
    }"""
    x, m, at = doubles(3, 20, 1), doubles(20, 20), np.array([19, 0])
    model = parse(graph, 17, at=at, **({"m": m} if stored else {}))
    spectrum = np.fft.fft(x, axis=1)
    want = [np.concatenate([spectrum.real, spectrum.imag], -1), np.linalg.det(m), m[at], np.arcsinh(np.exp(m))]
    assert_same(lanecast.graph(model, {"x": x} if stored else {"x": x, "m": m}), want, EXACT)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        (
            "Conv",
            [(2, 4, 7, 6), (6, 2, 3, 2), (6,)],
            {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]},
        ),
        ("ConvTranspose", [(2, 3, 4, 5), (3, 2, 3, 2), (2,)], {"strides": [2, 3], "pads": [1, 0, 0, 1]}),
        ("Attention", [(2, 4, 3, 16), (2, 2, 5, 16), (2, 2, 5, 8), (3, 5)], {"is_causal": 1}),
        ("Gelu", [(50,)], {"approximate": "tanh"}),
    ],
)
def test_doubles_in_ops_that_have_kernels_for_floats(lanecast, op, shapes, attributes):
    model, feeds = single_node(op, [doubles(*shape) for shape in shapes], **attributes)
    if op == "Gelu":
        x = feeds["x0"]
        want = [x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))]
    else:
        want = list(ReferenceEvaluator(model).run(None, feeds))
    assert_same(lanecast.graph(model, feeds), want, EXACT)


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_resizing_keeps_a_large_level(lanecast, dtype):
    x = np.full((1, 1, 3, 4), 1700000001, dtype)
    model, feeds = single_node("Resize", [x, None, None, np.array([1, 1, 7, 9])], stored=True, mode="cubic")
    assert_same(lanecast.graph(model, feeds), [np.full((1, 1, 7, 9), 1700000001, dtype)], EXACT)
