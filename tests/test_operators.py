"""What ONNX's node cases leave out, against onnxruntime: sizes that fill tiles, weights as
initializers, old opsets, `com.microsoft` ops and control flow."""

import gguf
import numpy as np
import pytest

from support.graphs import MICROSOFT, assert_same, parse, reference, single_node

rng = np.random.default_rng(3)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def codes(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def seven_bits(*shape):
    """On processors without VNNI, onnxruntime's products of unsigned and wider signed bytes saturate."""
    return codes(np.int8, *shape) // 2


def scales(*shape):
    return rng.uniform(0.01, 0.03, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def reals(*values):
    return np.array(values, np.float32)


def case(op, *inputs, **attributes):
    return pytest.param(op, list(inputs), attributes, id=op)


def ms(op, *inputs, **attributes):
    return case(f"{MICROSOFT}.{op}", *inputs, **attributes)


def recurrent(op, gates, states, **attributes):
    weights = [floats(2, gates * 12, size) / 3 for size in (7, 12)]
    inputs = [floats(6, 3, 7), *weights, floats(2, gates * 24), np.array([6, 2, 4], np.int32)]
    inputs += [floats(2, 3, 12) for _ in range(states)] + [floats(2, 36)] * (states - 1)
    return case(op, *inputs, outputs=1 + states, hidden_size=12, direction="bidirectional", **attributes)


def forward(op, gates, **attributes):
    weights = [floats(1, gates * 40, size) / 6 for size in (33, 40)]
    return case(op, floats(9, 2, 33), *weights, outputs=2, hidden_size=40, **attributes)


u8, i8 = np.uint8, np.int8

CASES = [
    case("Conv", floats(2, 6, 50), floats(70, 3, 5), floats(70), group=2, strides=[2], dilations=[3], pads=[4, 1]),
    case("Conv", floats(1, 20, 17, 19), floats(24, 20, 3, 3), auto_pad="SAME_LOWER", strides=[2, 3]),
    case("Conv", floats(2, 12, 9, 9), floats(24, 1, 5, 3), floats(24), group=12, auto_pad="SAME_UPPER"),
    case("Conv", floats(1, 4, 6, 7, 8), floats(18, 2, 2, 3, 2), group=2, dilations=[2, 1, 2], auto_pad="VALID"),
    case("Conv", floats(1, 3, 1, 9), floats(9, 3, 1, 2), strides=[3, 1], pads=[1, 0, 0, 0]),
    case("ConvTranspose", floats(2, 16, 21), floats(16, 10, 8), floats(20), group=2, strides=[4], pads=[2, 2]),
    case("ConvTranspose", floats(1, 4, 5, 6), floats(4, 9, 3, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", floats(1, 4, 5, 6), floats(4, 1, 3, 3), group=4, strides=[2, 2], output_shape=[10, 12]),
    case(
        "ConvTranspose",
        floats(1, 6, 3, 4, 5),
        floats(6, 8, 2, 3, 2),
        group=3,
        strides=[2, 1, 2],
        dilations=[1, 2, 3],
        output_padding=[1, 0, 1],
    ),
    case("MaxPool", floats(2, 3, 9, 8), outputs=2, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1),
    case("MaxPool", codes(i8, 2, 3, 5, 6, 7), outputs=2, kernel_shape=[2, 2, 3], storage_order=1),
    case(
        "AveragePool",
        floats(2, 3, 11, 8),
        kernel_shape=[4, 3],
        strides=[3, 2],
        pads=[2, 1, 1, 0],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case(
        "MaxRoiPool",
        floats(2, 3, 12, 9),
        reals([1, 2, 3, 15, 17], [0, 5, 5, 5, 30]),
        pooled_shape=[3, 2],
        spatial_scale=0.5,
        opset=21,
    ),
    case(
        "RoiAlign",
        floats(2, 3, 12, 9),
        reals([0, 1, 8, 11], [2, 2, 3, 20]),
        ints(1, 0),
        output_height=3,
        output_width=2,
        opset=16,
    ),
    case("RoiAlign", floats(2, 3, 12, 9), reals([0, 1, 8, 11], [2, 2, 2, 2]), ints(1, 0), sampling_ratio=2, opset=10),
    *(
        case(
            "GridSample",
            floats(2, 3, 6, 7),
            floats(2, 5, 4, 2) * spread,
            mode=mode,
            padding_mode=padding,
            align_corners=align,
            opset=20,
        )
        for mode, spread in [("nearest", 2), ("linear", 2), ("cubic", 2)]
        for padding, align in [("zeros", 1), ("border", 0), ("reflection", 0), ("reflection", 1)]
    ),
    case("Resize", floats(1, 2, 7, 9), reals(1, 1, 0.6, 2.5), opset=10),
    case("Resize", floats(1, 2, 7, 9), reals(1, 1, 1.5, 2), mode="linear", opset=10),
    case("Resize", floats(2, 2, 30, 41), None, None, ints(2, 2, 13, 90), mode="cubic", antialias=1, exclude_outside=1),
    case(
        "Resize",
        codes(u8, 1, 3, 14, 14),
        None,
        None,
        ints(1, 3, 33, 5),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    case("Upsample", floats(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 3.0], mode="linear", opset=7),
    case("Softmax", floats(3, 4, 5), opset=11),
    case("LogSoftmax", floats(2, 3000) * 20),
    case("Pad", floats(4, 5), pads=[1, -1, 2, 3], mode="reflect", opset=9),
    case("Clip", floats(9), min=-0.5, opset=9),
    case("Slice", floats(4, 5), starts=[-3], ends=[100], axes=[1], opset=9),
    case("Slice", floats(9, 5), ints(-2, 9), ints(-(2**63), 0), ints(0, -1), ints(-3, -1)),
    case("TopK", floats(3, 700), outputs=2, k=20, opset=9),
    case("TopK", codes(i8, 300, 2).astype(np.int32), ints(1), outputs=2, axis=0),
    case("CumSum", floats(700, 3), np.array(0), exclusive=1, reverse=1),
    case("NonZero", floats(9, 40, 3) > 0.5),
    case("NonZero", np.zeros((9, 40), np.float32)),
    case("Unique", codes(u8, 500).astype(np.int64), outputs=4, sorted=0),
    case("NonMaxSuppression", floats(2, 200, 4), floats(2, 3, 200), ints(40), reals(0.2), reals(-0.5)),
    case("ScatterND", floats(9, 8, 7), rng.integers(-8, 8, (60, 2)), floats(60, 7), reduction="add"),
    case("Gather", floats(50, 40), rng.integers(-50, 50, (3, 4))),
    case("Gather", rng.integers(0, 9, (4, 50, 2)), rng.integers(-50, 50, (3, 4)), axis=1),
    case("MatMul", floats(2, 1, 70, 33), floats(3, 33, 65)),
    case("MatMul", floats(3, 20, 50), floats(50, 45)),
    case("MatMul", floats(33), floats(2, 33, 9)),
    case("MatMul", rng.integers(-(2**30), 2**30, (12, 5)), rng.integers(-(2**20), 2**20, (5, 11))),
    case("Gemm", floats(50, 20), floats(45, 50), floats(45), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Det", floats(3, 9, 9)),
    case("Einsum", floats(2, 3, 20, 9), floats(2, 3, 17, 9), equation="bhqd,bhkd->bhqk"),
    case("Einsum", floats(2, 1, 4, 5), floats(2, 3, 5, 6), floats(6, 7), equation="...ij,...jk,kl->...li"),
    case("Einsum", floats(3, 4, 4), floats(5, 3), equation="aii,ba"),
    case("Einsum", floats(3, 4), floats(5), equation="ij,k->kj"),
    case("DFT", floats(2, 12, 3, 2), np.array(16), np.array(1), inverse=1),
    case("DFT", floats(1, 2100, 1), onesided=1, opset=17),
    case("STFT", floats(2, 1000, 1), np.array(160), floats(400)),
    case("BatchNormalization", floats(2, 20, 3), *floats(3, 20), scales(20), opset=9),
    case("InstanceNormalization", floats(2, 20, 30, 30) + 50, *floats(2, 20)),
    case("LayerNormalization", floats(3, 20, 30), *floats(2, 20, 30), axis=1, outputs=3),
    case("MeanVarianceNormalization", floats(2, 3, 4, 5), axes=[1, 3], opset=13),
    recurrent(
        "RNN", 1, 1, activations=["LeakyRelu", "ScaledTanh"], activation_alpha=[0.2, 0.7], activation_beta=[0.0, 0.0]
    ),
    recurrent("RNN", 1, 1, clip=0.8),
    recurrent("GRU", 3, 1, linear_before_reset=1),
    recurrent(
        "GRU",
        3,
        1,
        activations=["HardSigmoid", "Softsign", "Sigmoid", "Tanh"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    recurrent("LSTM", 4, 2),
    recurrent("LSTM", 4, 2, input_forget=1),
    forward("LSTM", 4, clip=0.9),
    forward("GRU", 3, direction="reverse"),
    case("MatMulInteger", codes(u8, 2, 20, 900), seven_bits(900, 70), codes(u8), codes(i8, 70)),
    case("ConvInteger", codes(u8, 1, 40, 9, 9), codes(u8, 12, 40, 3, 3), codes(u8), codes(u8), pads=[1] * 4),
    case(
        "QLinearConv",
        codes(u8, 1, 4, 9, 9),
        scales(),
        codes(u8),
        seven_bits(9, 4, 3, 3),
        scales(9),
        np.zeros(9, i8),
        scales() * 9,
        codes(u8),
        codes(i8, 9).astype(np.int32),
    ),
    case("DequantizeLinear", codes(i8, 7, 33), scales(7), codes(i8, 7), axis=0),
    ms("SkipLayerNormalization", floats(2, 5, 40), floats(2, 5, 40), *floats(3, 40), epsilon=1e-3),
    ms("SkipLayerNormalization", floats(2, 5, 40), floats(5, 40), floats(40)),
    ms(
        "EmbedLayerNormalization",
        *rng.integers(0, 2, (2, 3, 7), np.int32),
        floats(30, 24),
        floats(9, 24),
        floats(2, 24),
        *floats(2, 24),
        np.tril(np.ones((3, 7), np.int32), 2),
        outputs=3,
    ),
    ms(
        "EmbedLayerNormalization",
        rng.integers(0, 30, (3, 7), np.int32),
        None,
        floats(30, 24),
        floats(9, 24),
        None,
        *floats(2, 24),
        None,
        rng.integers(0, 9, (1, 7), np.int32),
        outputs=2,
    ),
    ms("Gelu", floats(50) * 3),
    ms("FastGelu", floats(3, 50) * 3, floats(50)),
    ms("BiasGelu", floats(3, 50) * 3, floats(50)),
    ms("QuickGelu", floats(50) * 3, alpha=1.3),
    ms("FusedMatMul", floats(2, 20, 9), floats(2, 30, 20), transA=1, transB=1, alpha=0.25),
    ms("FusedMatMul", floats(9, 2, 3, 20), floats(20, 2, 3, 11), transBatchA=1, transBatchB=1),
    ms("FusedGemm", floats(9, 20), floats(20, 11), floats(11), activation="LeakyRelu", activation_alpha=0.3),
    ms("FusedConv", floats(1, 3, 8, 8), floats(9, 3, 3, 3), floats(9), floats(1, 9, 6, 6), activation="Relu"),
    ms("FusedConv", floats(1, 3, 8, 8), floats(9, 3, 3, 3), activation="Clip", activation_params=[-1.0, 2.0]),
    ms("DynamicQuantizeMatMul", floats(2, 9, 40), seven_bits(40, 30), scales(30), codes(i8, 30), floats(30)),
    ms(
        "MatMulIntegerToFloat",
        codes(u8, 2, 9, 40),
        codes(u8, 40, 30),
        scales(1),
        scales(30),
        codes(u8, 1),
        codes(u8, 30),
        floats(30),
    ),
    ms(
        "QGemm",
        codes(u8, 9, 40),
        scales(),
        codes(u8),
        seven_bits(30, 40),
        scales(30),
        np.zeros(30, i8),
        codes(i8, 30).astype(np.int32),
        transB=1,
    ),
    ms("QLinearAdd", codes(u8, 9, 40), scales(), codes(u8), codes(u8, 40), scales(), codes(u8), scales(), codes(u8)),
    ms("QLinearMul", codes(i8, 9, 40), scales(), codes(i8), codes(i8, 40), scales(), codes(i8), scales(), codes(i8)),
    ms("QLinearGlobalAveragePool", codes(u8, 2, 5, 7, 7), scales(), codes(u8), scales(), codes(u8)),
]


def check(lanecast, model, feeds, expected=None, bound=2e-5):
    expected = expected or reference(model, feeds)
    for options in [["--baseline"], ["--backend", "cpu"]]:
        assert_same(lanecast.graph(model, feeds, *options), expected, bound)


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_a_node_equals_onnxruntime(lanecast, op, inputs, attributes):
    # onnxruntime's transforms of awkward lengths lose digits.
    bound = 2e-4 if op in ("DFT", "STFT") else 2e-5
    expected = reference(*single_node(op, inputs, free=False, **attributes))
    for stored in [False, True]:
        check(lanecast, *single_node(op, inputs, stored=stored, **attributes), expected, bound)


@pytest.mark.parametrize(("channels_last", "skips"), [(0, False), (1, False), (1, True)])
def test_group_norm_equals_the_standard_op(lanecast, channels_last, skips):
    """onnxruntime has no CPU kernel for it."""
    x, affine, skip, bias = floats(2, 12, 5, 6), list(floats(2, 12)), floats(2, 12), floats(12)
    total = x + (skip + bias)[:, :, None, None] * skips
    [y] = reference(*single_node("GroupNormalization", [total, *affine], num_groups=3))
    x, total, y = (
        array.transpose(0, 2, 3, 1) if channels_last else array for array in (x, total, y / (1 + np.exp(-y)))
    )
    op, inputs = ("SkipGroupNorm", [x, *affine, skip, bias]) if skips else ("GroupNorm", [x, *affine])
    node = single_node(f"{MICROSOFT}.{op}", inputs, 1 + skips, groups=3, activation=1, channels_last=channels_last)
    check(lanecast, *node, [y, total][: 1 + skips])


def test_the_fused_ops_of_diffusion_models(lanecast):
    """onnxruntime has no CPU kernel for these either."""
    x, bias = floats(2, 5, 16), floats(16)
    check(lanecast, *single_node(f"{MICROSOFT}.BiasAdd", [x, bias, -x]), [x + bias - x])
    up, gate = np.split(x + bias, 2, axis=2)
    check(
        lanecast,
        *single_node(f"{MICROSOFT}.BiasSplitGelu", [x, bias]),
        [up * reference(*single_node("Gelu", [gate]))[0]],
    )


def test_packed_weights_equal_gguf(lanecast):
    x, packed = floats(3, 64), gguf.quantize(floats(10, 64), gguf.GGMLQuantizationType.Q5_0)
    graph = """(float[3, 64] x) => (float[3, 10] y) {
        w = DequantizePacked <format = "gguf:q5_0", shape = [10, 64]> (bytes)
        y = Gemm <transB = 1> (x, w) }"""
    expected = x @ gguf.dequantize(packed, gguf.GGMLQuantizationType.Q5_0).T
    check(lanecast, parse(graph, 29, bytes=packed.ravel()), {"x": x}, [expected])


HALVE = """
    (float[n, m] x, int64 most) => (float[n, m] y, float[t] sizes, int64[t, 1] counts) {
        start = Constant <value = bool {1}> ()
        y, sizes, counts = Loop (most, start, x) <body = body (int64 trip, bool was, float[n, m] v)
                => (bool again, float[n, m] next, float size, int64[1] count) {
            squashed = Tanh (v)
            next = Div (squashed, two)
            size = ReduceMax <keepdims = 0> (next)
            again = Greater (size, small)
            large = Greater (next, small)
            where = NonZero (large)
            count = Shape <start = 1> (where)
        }>
    }"""

BRANCH = """
    (float[n, m] x) => (float[a, b] y) {
        sum = ReduceSum <keepdims = 0> (x)
        positive = Greater (sum, small)
        y = If (positive) <
            then_branch = yes () => (float[m, n] t) { t = Transpose (x) },
            else_branch = no () => (float[n, m] e) { e = Mul (x, two) }>
    }"""

SEQUENCES = """
    (float[n, m] x, int64 most) => (float[a, b] y, int64 length, float[m] row, float[t, n, m] powers) {
        rows = SplitToSequence <keepdims = 0> (x)
        last = Constant <value = int64 {-1}> ()
        row = SequenceAt (rows, last)
        fewer = SequenceErase (rows, most)
        more = SequenceInsert (fewer, row, last)
        scaled = SequenceMap (more, two) <body = f (float[m] r, float s) => (float[m] o) { o = Mul (r, s) }>
        length = SequenceLength (scaled)
        y = ConcatFromSequence <axis = 1, new_axis = 1> (scaled)
        none = SequenceEmpty ()
        first = SequenceInsert (none, x)
        start = Constant <value = bool {1}> ()
        all = Loop (most, start, first) <body = g (int64 i, bool c, seq(float[n, m]) s)
                => (bool d, seq(float[n, m]) u) {
            d = Identity (c)
            before = SequenceAt (s, i)
            after = Mul (before, x)
            u = SequenceInsert (s, after)
        }>
        powers = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }"""

SCAN = """
    (float[n, m] x) => (float[n] total, float[n, m] y) {
        zero = ReduceMin <keepdims = 0, axes = [1]> (x)
        total, y = Scan (zero, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                                   scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[n] s, float[n] column) => (float[n] next, float[n] out) {
                next = Add (s, column)
                out = Div (next, two)
            }>
    }"""

CALLS = """(float[n, m] x) => (float[n, m] y, float[n, m] z) {
    y = local.Twice <slope = 0.3> (x)
    z = local.Twice (x)
}"""

FUNCTIONS = """
    <domain: "local", opset_import: ["": 17, "local": 1]>
    Twice <slope: float = 0.5> (a) => (c) {
        b = local.Leak <by: float = @slope> (a)
        c = local.Leak <by: float = @slope> (b)
    }
    <domain: "local", opset_import: ["": 17]>
    Leak <by> (a) => (b) { b = LeakyRelu <alpha: float = @by> (a) }"""


# A few elements are worked out on the host; more are read back from the device.
@pytest.mark.parametrize("shape", [(4, 5), (30, 20)])
@pytest.mark.parametrize(
    ("graph", "most", "sign"),
    [
        (HALVE, 3, 1),
        (HALVE, 50, 1),
        (HALVE, 0, 1),
        (BRANCH, None, 1),
        (BRANCH, None, -1),
        (SEQUENCES, 2, 1),
        (SCAN, None, 1),
        (CALLS, None, 1),
    ],
    ids=["loop to its count", "loop to its condition", "no trip", "then", "else", "sequences", "scan", "functions"],
)
def test_control_flow_equals_onnxruntime(lanecast, graph, most, sign, shape):
    constants = {"two": np.array(2, np.float32), "small": np.array(0.01, np.float32)}
    model = parse(graph, 17, FUNCTIONS if graph is CALLS else "", **{k: v for k, v in constants.items() if k in graph})
    x = np.random.default_rng(5).standard_normal(shape).astype(np.float32) + sign
    check(lanecast, model, {"x": x} | ({} if most is None else {"most": np.array(most)}))


def test_nodes_may_come_in_any_order(lanecast):
    check(
        lanecast, parse("(float[3] x) => (float[3] y) { y = Add (a, b)  b = Neg (a)  a = Exp (x) }"), {"x": floats(3)}
    )


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_random_ops_have_their_distributions(lanecast, backend):
    graph = """(float[40000] p, float[1, 4] logits) => (float[40000] u, float[40000] v, float[40000] n, float[40000] b,
                                                        int32[1, 40000] m, float[40000] d, float[40000] s) {
        u = RandomUniform <shape = [40000], low = 2.0, high = 4.0> ()
        v = RandomUniformLike <low = 2.0, high = 4.0> (p)
        n = RandomNormalLike <mean = 1.0, scale = 3.0> (p)
        b = Bernoulli (p)
        m = Multinomial <sample_size = 40000> (logits)
        yes = Constant <value = bool {1}> ()
        ratio = Constant <value = float {0.75}> ()
        d = Dropout (p, ratio, yes)
        s = RandomNormal <shape = [40000], seed = 5.0> ()
    }"""
    feeds = {"p": np.full(40000, 0.25, np.float32), "logits": np.log(reals([0.1, 0.2, 0.3, 0.4]))}
    u, v, normal, coin, draws, dropped, seeded = lanecast.graph(parse(graph), feeds, "--backend", backend)
    # Each bound is about six standard errors.
    assert np.histogram(u, 4, (2, 4))[0] / 40000 == pytest.approx([0.25] * 4, abs=0.013)
    assert np.corrcoef([u[1:], u[:-1], v[1:]]) == pytest.approx(np.eye(3), abs=0.03)
    assert [normal.mean(), normal.std()] == pytest.approx([1, 3], abs=0.09)
    assert [(abs(normal - 1) < 3).mean(), coin.mean(), (dropped == 1).mean()] == pytest.approx(
        [0.683, 0.25, 0.25], abs=0.014
    )
    assert np.bincount(draws[0]) / 40000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
    again = lanecast.graph(parse(graph), feeds, "--backend", backend)
    assert (again[6] == seeded).all()
    assert (again[0] != u).mean() > 0.99
