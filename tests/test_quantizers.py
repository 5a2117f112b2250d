"""What onnxruntime's quantizers write, in each of their modes, against onnxruntime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.calibrate import CalibrationDataReader, CalibrationMethod
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    KQuantWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
    RTNWeightOnlyQuantConfig,
)

from support.cli import Lanecast
from support.graphs import Array, Feeds, assert_same, parse, reference

Model = tuple[onnx.ModelProto, Feeds]
I4, U4, I8, U8 = QuantType.QInt4, QuantType.QUInt4, QuantType.QInt8, QuantType.QUInt8
I16, U16, F8 = QuantType.QInt16, QuantType.QUInt16, QuantType.QFLOAT8E4M3FN


def floats(*shape: int, size: float = 1) -> Array:
    return (np.random.default_rng(shape).standard_normal(shape) * size).astype(np.float32)


def named(graph: str, **initializers: Array) -> onnx.ModelProto:
    """The quantizers tell nodes apart by their names, and refuse a domain that they do not know."""
    model = parse(graph, 21, **initializers)
    del model.opset_import[2 if "com.microsoft" in graph else 1 :]
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def convnet() -> Model:
    """With each op that has a quantized form."""
    graph = """(float[1, 3, 8, 8] x) => (float[1, 7] y, float[1, 5, 8, 8] picture, int64[1, 1] best) {
        a = Conv <pads = [1, 1, 1, 1]> (x, filters, shift)
        b = Relu (a)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
        d = Conv <group = 5, pads = [1, 1, 1, 1]> (c, depthwise)
        e = LeakyRelu <alpha = 0.2> (d)
        f = Sigmoid (d)
        g = Mul (e, f)
        h = Add (g, c)
        i = Pad (h, pads)
        j = AveragePool <kernel_shape = [3, 3]> (i)
        k = Where (mask, j, e)
        picture = Resize (k, "", scales)
        l = Concat <axis = 1> (k, f)
        m = GlobalAveragePool (l)
        n = Flatten (m)
        o = Gemm <transB = 1> (n, dense, bias)
        p = MatMul (o, head)
        best = ArgMax <axis = 1> (p)
        y = Softmax (p)
    }"""
    model = named(
        graph,
        filters=floats(5, 3, 3, 3, size=0.3),
        shift=floats(5),
        depthwise=floats(5, 1, 3, 3, size=0.3),
        pads=np.array([0, 0, 1, 1] * 2),
        mask=floats(1, 5, 4, 4) > 0,
        scales=np.array([1, 1, 2, 2], np.float32),
        dense=floats(9, 10, size=0.3),
        bias=floats(9),
        head=floats(9, 7, size=0.3),
    )
    return model, {"x": floats(1, 3, 8, 8)}


def lookup() -> Model:
    graph = """(int64[2, 3] ids) => (float[2, 3, 40] y) {
        a = Gather (table, ids)
        soft = Softsign (a)
        b = MatMul (soft, up)
        c = Tanh (b)
        y = MatMul (c, down)
    }"""
    model = named(graph, table=floats(21, 64), up=floats(64, 96, size=0.1), down=floats(96, 40))
    return model, {"ids": np.array([[0, 20, 7], [3, 3, 11]])}


def lstm() -> Model:
    """onnxruntime quantizes the state by as many rows as a thread has, so only one row has one result."""
    graph = """(float[6, 1, 12] x) => (float[6, 2, 1, 8] y, float[2, 1, 8] h, float[2, 1, 8] c) {
        y, h, c = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, b)
    }"""
    model = named(graph, w=floats(2, 32, 12, size=0.3), r=floats(2, 32, 8, size=0.3), b=floats(2, 64, size=0.3))
    return model, {"x": floats(6, 1, 12)}


def bert() -> Model:
    graph = """(int32[2, 5] ids, int32[2, 5] segments, int32[2, 5] mask) => (float[2, 5, 16] y) {
        x, lengths = com.microsoft.EmbedLayerNormalization (ids, segments, words, places, kinds, gain, shift, mask)
        y = com.microsoft.Attention <num_heads = 2> (x, qkv, bias, lengths)
    }"""
    tables = {"words": floats(30, 16), "places": floats(9, 16), "kinds": floats(2, 16)}
    model = named(graph, gain=floats(16) + 2, shift=floats(16), qkv=floats(16, 48, size=0.1), bias=floats(48), **tables)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [2, 5, 16]))
    ids = np.arange(10, dtype=np.int32).reshape(2, 5)
    return model, {"ids": ids * 3, "segments": ids % 2, "mask": (ids < 8).astype(np.int32)}


class Once(CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self.rest = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self.rest, None)


def check(lanecast: Lanecast, path: Path, feeds: Feeds, backends: str, ops: str, bound: float = 1e-5) -> None:
    """`ops` must be among what the quantizer has written."""
    assert set(ops.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    for backend in backends.split():
        assert_same(lanecast.graph(path, feeds, "--backend", backend), reference(path, feeds), bound)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [I8, U8])
@pytest.mark.parametrize(
    ("make", "ops"),
    [
        (convnet, "ConvInteger MatMulInteger"),
        (lookup, "DequantizeLinear MatMulInteger"),
        (lstm, "DynamicQuantizeLSTM"),
        (bert, "QEmbedLayerNormalization QAttention"),
    ],
)
def test_dynamic(lanecast, tmp_path, make, ops, weights, per_channel):
    (model, feeds), path = make(), tmp_path / "quantized.onnx"
    # With all 8 bits of a weight, onnxruntime's sums saturate on a processor without VNNI.
    quantize_dynamic(model, path, per_channel=per_channel, weight_type=weights, reduce_range=True)
    check(lanecast, path, feeds, "cpu gpu" if per_channel and weights == I8 else "cpu", ops)


def static(folder: Path, model: onnx.ModelProto, feeds: Feeds, **options: Any) -> Path:
    onnx.save(model, folder / "float.onnx")
    quantize_static(folder / "float.onnx", folder / "quantized.onnx", Once(feeds), **options)
    return folder / "quantized.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("activations", "weights"), [(U8, U8), (U8, I8), (I8, I8)])
def test_static_operators(lanecast, tmp_path, activations, weights, per_channel):
    model, feeds = convnet()
    types = {"activation_type": activations, "weight_type": weights, "reduce_range": True}
    extra = {"ForceQuantizeNoInputCheck": True}
    path = static(
        tmp_path,
        model,
        feeds,
        quant_format=QuantFormat.QOperator,
        per_channel=per_channel,
        extra_options=extra,
        **types,
    )
    ops = """QLinearConv QLinearLeakyRelu QLinearSigmoid QLinearMul QLinearAdd QLinearAveragePool QLinearWhere
        QLinearConcat QLinearGlobalAveragePool QGemm QLinearMatMul QLinearSoftmax"""
    check(lanecast, path, feeds, "cpu gpu" if per_channel and activations == I8 else "cpu", ops)


@pytest.mark.parametrize("make", [convnet, lookup])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("activations", "weights", "extra"),
    [
        (U8, I8, {}),
        (I8, I8, {"ActivationSymmetric": True, "AddQDQPairToWeight": True, "DedicatedQDQPair": True}),
        (U16, U8, {"UseQDQContribOps": True}),
        (I16, I16, {}),
        (U16, U16, {}),
        (U8, I4, {}),
        (U16, U4, {"UseQDQContribOps": True}),
        (I8, I4, {"AddQDQPairToWeight": True}),
        (U8, I8, {"QuantizeBias": False, "QDQKeepRemovableActivations": True}),
        (U4, U4, {}),
        (I4, I4, {}),
    ],
)
def test_static_qdq(lanecast, tmp_path, make, activations, weights, extra, per_channel):
    model, feeds = make()
    options = {"activation_type": activations, "weight_type": weights, "extra_options": extra}
    path = static(tmp_path, model, feeds, per_channel=per_channel, **options)
    backends = "cpu gpu" if per_channel and weights == I4 and make is convnet else "cpu"
    # In 16 bits, the last bit of a float sum decides some codes.
    bound = 2e-4 if activations in (I16, U16) else 1e-5
    check(lanecast, path, feeds, backends, "QuantizeLinear DequantizeLinear", bound)


@pytest.mark.parametrize("weights", [I4, U4, I8])
def test_static_qdq_in_blocks(lanecast, tmp_path, weights):
    model, feeds = lookup()
    path = static(tmp_path, model, feeds, weight_type=weights, extra_options={"BlockSize": 16})
    assert any(it.name == "block_size" for node in onnx.load(path).graph.node for it in node.attribute)
    check(lanecast, path, feeds, "cpu", "QuantizeLinear DequantizeLinear")


@pytest.mark.parametrize("make", [convnet, lookup])
def test_static_float8(lanecast, tmp_path, make):
    model, feeds = make()
    options = {"activation_type": F8, "weight_type": F8, "calibrate_method": CalibrationMethod.Distribution}
    path = static(tmp_path, model, feeds, op_types_to_quantize=["MatMul", "Gemm", "Conv"], **options)
    check(lanecast, path, feeds, "cpu gpu", "QuantizeLinear DequantizeLinear")


BOTH = ("MatMul", "Gather")


@pytest.mark.parametrize(
    ("config", "ops"),
    [
        (DefaultWeightOnlyQuantConfig(32, op_types_to_quantize=BOTH), "MatMulNBits GatherBlockQuantized"),
        (DefaultWeightOnlyQuantConfig(16, True, op_types_to_quantize=BOTH), "MatMulNBits GatherBlockQuantized"),
        (
            DefaultWeightOnlyQuantConfig(16, op_types_to_quantize=BOTH, quant_axes=(("MatMul", 0), ("Gather", 0))),
            "GatherBlockQuantized",
        ),
        (DefaultWeightOnlyQuantConfig(32, bits=2), "MatMulNBits"),
        (DefaultWeightOnlyQuantConfig(128, bits=8), "MatMulNBits"),
        (DefaultWeightOnlyQuantConfig(32, quant_format=QuantFormat.QDQ), "DequantizeLinear"),
        (DefaultWeightOnlyQuantConfig(16, True, quant_format=QuantFormat.QDQ), "DequantizeLinear"),
        (
            DefaultWeightOnlyQuantConfig(16, True, quant_format=QuantFormat.QDQ, channel_wised_quantize=True),
            "DequantizeLinear",
        ),
        (RTNWeightOnlyQuantConfig(), "MatMulNBits"),
        (KQuantWeightOnlyQuantConfig(), "MatMulNBits"),
    ],
)
def test_weights_only(lanecast, tmp_path, config, ops):
    model, feeds = lookup()
    quantizer = MatMulNBitsQuantizer(model, bits=getattr(config, "bits", 4), block_size=16, algo_config=config)
    quantizer.process()
    onnx.save(quantizer.model.model, path := tmp_path / "quantized.onnx")
    check(lanecast, path, feeds, "cpu gpu" if ops == "DequantizeLinear" else "cpu", ops)


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_bitsandbytes(lanecast, tmp_path, kind):
    model, feeds = lookup()
    quantizer = MatMulBnb4Quantizer(model, kind, 64)
    quantizer.process()
    onnx.save(quantizer.model.model, path := tmp_path / "quantized.onnx")
    check(lanecast, path, feeds, "cpu gpu", "MatMulBnb4")


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("rows", "cols", "kind"), [(96, 40, "int4"), (75, 18, "uint4"), (64, 7, "int4")])
def test_a_4_bit_matrix_in_a_product_and_as_a_tensor(lanecast, backend, rows, cols, kind):
    graph = """(float[n, k] x) => (float[] y, float[] w) {
        w = DequantizeLinear <axis = 0, block_size = 32> (codes, scales, zeros)  y = MatMul (x, w)
    }"""
    blocks = -(-rows // 32)
    codes, zeros = (np.random.default_rng(n).integers(16, size=(n, cols)).astype(kind) for n in (rows, blocks))
    model = parse(graph, 21, codes=codes, scales=floats(blocks, cols), zeros=zeros)
    feeds = {"x": floats(3, rows)}
    assert_same(lanecast.graph(model, feeds, "--backend", backend), reference(model, feeds))


def test_4_bit_qdq_runs_on_the_kernels_of_matmul_nbits(lanecast):
    def kernels(form: QuantFormat) -> set[str]:
        model, feeds = lookup()
        quantizer = MatMulNBitsQuantizer(model, algo_config=DefaultWeightOnlyQuantConfig(32, quant_format=form))
        quantizer.process()
        profile = lanecast.output(*lanecast.graph_arguments(quantizer.model.model, feeds), "--profile")
        return set(re.findall(r"matbatch\S+", profile))

    assert kernels(QuantFormat.QDQ) == kernels(QuantFormat.QOperator) != set()
