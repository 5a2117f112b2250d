"""Every weight format: its decoders against the references', and a Llama that is wholly in it."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from support import llama
from support.browser import run
from support.formats import BLOCKS, FORMATS, decode, random_blocks, unpacked
from support.gguf_model import as_stored, write_gguf
from support.graphs import MICROSOFT, assert_same, parse, reference, single_node
from support.llama import WIDE, error, random_weights, some_tokens
from support.vocabulary import chat_text, tiny_tokenizer

SMALL = WIDE | {"intermediate_size": 256}
rng = np.random.default_rng(5)


@pytest.mark.parametrize("name", BLOCKS)
def test_decoding_equals_the_reference(lanecast, name):
    """Random bytes have every scale, from subnormal to the largest."""
    blocks = random_blocks(name, 1024, rng, lambda largest: largest < 1e37)
    want = decode(name, blocks.reshape(512, -1))
    graph = f"""(int64[512] rows) => (float[512, {want.shape[1]}] y) {{
        table = DequantizePacked <format = "gguf:{name.lower()}", shape = {list(want.shape)}> (bytes)
        y = Gather (table, rows)
    }}"""
    model, feeds = parse(graph, 29, bytes=blocks.ravel()), {"rows": np.arange(512)}
    np.testing.assert_array_equal(lanecast.graph(model, feeds, "--backend", "cpu")[0], want)
    # A shader applies the zero point after the scale, and may flush subnormals.
    peaks = np.abs(want).reshape(len(blocks), -1).max(1, keepdims=True)
    for options in [[], ["--baseline"]]:
        off = np.abs(lanecast.graph(model, feeds, *options)[0] - want).reshape(len(blocks), -1)
        assert (off <= 1e-6 * peaks + 2e-37).all()


def write(path, formats):
    weights = random_weights(SMALL)
    write_gguf(path, SMALL, weights, formats)
    return as_stored(SMALL, weights, formats)


@pytest.mark.parametrize("formats", [*FORMATS, "IQ3_S,Q2_K,IQ2_XS,Q4_1,TQ1_0,MXFP4,F16"])
def test_a_llama_in_one_format(lanecast, tmp_path, formats):
    weights, tokens = write(model := tmp_path / "model.gguf", formats), some_tokens(21)
    for options in [[], ["--baseline", "--force-pass", "all"]]:
        generated, got = lanecast.logits(model, tokens, 4, "--kv-cache", "f32", *options)
        assert error(got, llama.logits(SMALL, weights, tokens + generated)[20:-1]) < 1e-4
    report = lanecast.json("inspect", model, "--context", 1, "--force-pass", "all")
    assert report["needs"]["weight_bytes"] <= 1.05 * sum(kind["bytes"] for kind in report["weights"].values())
    assert len(report["needs"]["dispatches"]) <= 2 * 7 + 6


@pytest.mark.full
@pytest.mark.parametrize("name", FORMATS)
def test_a_llama_in_one_format_in_chromium(page, site, name):
    """A page sees no logits, so its greedy reply is held to the reference's."""
    weights = write(site / "model.gguf", name)
    script = """
    const model = await loadOnGpu('/model.gguf', { kvCache: 'f32', worker: false });
    const reply = await model.chat.completions.create(ask('Hello', { max_tokens: 6, ignore_eos: true }));
    return reply.choices[0].message.content;
    """
    prompt = tiny_tokenizer().encode(chat_text(("user", "Hello"))).ids
    assert run(page, script) == tiny_tokenizer().decode(llama.greedy(SMALL, weights, prompt, 6))


def codes(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def scales(*shape):
    return rng.uniform(-0.03, 0.03, shape).astype(np.float32)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("block", "cols", "zeros", "regrouped", "dtype"),
    [
        (16, 75, "packed", False, np.float32),
        (32, 96, None, False, np.float16),
        (64, 200, "float", False, np.float32),
        (256, 300, "packed", False, np.float32),
        (16, 72, "packed", True, np.float32),
        (32, 100, None, True, np.float32),
        (128, 256, "float", True, np.float16),
    ],
)
def test_matmul_nbits(lanecast, bits, block, cols, zeros, regrouped, dtype):
    """onnxruntime lacks some of these forms, so all are held to the definition, and that to onnxruntime."""
    blocks = -(-cols // block)
    x, bias = (rng.standard_normal(shape).astype(dtype) for shape in [(11, cols), 37])
    packed, scale = codes(37, blocks, block * bits // 8), scales(37, blocks).astype(dtype)
    points = {"packed": codes(37, -(-blocks * bits // 8)), "float": rng.uniform(0, 2**bits, (37, blocks)).astype(dtype)}
    groups = (rng.permutation(cols) if regrouped else np.arange(cols)).astype(np.int32) // block
    zero = {"packed": unpacked(points["packed"], bits), "float": points["float"]}.get(zeros)
    centred = unpacked(packed.reshape(37, -1), bits)[:, :cols] - (
        2.0 ** (bits - 1) if zero is None else zero[:, groups].astype(float)
    )
    want = [(x @ (centred * scale[:, groups]).T + bias).astype(dtype)]

    inputs = [x, packed, scale, points.get(zeros), groups if regrouped else None, bias]
    model, feeds = single_node(
        f"{MICROSOFT}.MatMulNBits", inputs, stored=True, K=cols, N=37, bits=bits, block_size=block
    )
    bound = 1e-5 if dtype == np.float32 else 2e-3
    # With zero points, even a g_idx that changes nothing changes onnxruntime's result.
    if bits == 4 and not (regrouped and zeros):
        assert_same(reference(model, feeds), want, bound)
    for options in [[], ["--backend", "cpu"]]:
        assert_same(lanecast.graph(model, feeds, *options), want, bound)


def test_a_g_idx_that_cannot_be_right(lanecast):
    for code, cause, group in [("INVALID_MODEL", "names block 2", 2), ("UNSUPPORTED_WEIGHT_FORMAT", "over 16", 0)]:
        inputs = [np.ones((1, 32), np.float32), codes(3, 2, 8), scales(3, 2), None, np.full(32, group, np.int32)]
        graph = single_node(f"{MICROSOFT}.MatMulNBits", inputs, stored=True, K=32, N=3, block_size=16)
        lanecast.fails(code, f"g_idx.*{cause}", *lanecast.graph_arguments(*graph))


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits", "shape", "axis"),
    [
        (TensorProto.UINT8, 2, (30, 96), 0),
        (TensorProto.UINT8, 4, (30, 96), 0),
        (TensorProto.UINT8, 8, (30, 70), 0),
        (TensorProto.UINT8, 4, (30, 3, 64), 0),
        (TensorProto.INT4, 4, (31, 75), 0),
        (TensorProto.UINT4, 4, (5, 30, 96), 1),
    ],
)
def test_gather_block_quantized(lanecast, kind, bits, shape, axis, with_zeros):
    def packed(name, shape):
        if kind == TensorProto.UINT8:
            return numpy_helper.from_array(codes(*shape[:-1], -(-shape[-1] * bits // 8)), name)
        return TensorProto(name=name, data_type=kind, dims=shape, raw_data=rng.bytes(-(-np.prod(shape) // 2)))

    blocks = (*shape[:-1], -(-shape[-1] // 32))
    model = parse(
        f"(int64[2, 2] rows) => (float[] y) {{ y = {MICROSOFT}.GatherBlockQuantized (codes, rows, scales) }}",
        scales=scales(*blocks),
    )
    node, settings = model.graph.node[0], {"bits": bits, "block_size": 32, "gather_axis": axis, "quantize_axis": -1}
    node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())
    node.input.extend(["zeros"] * with_zeros)
    model.graph.initializer.extend([packed("codes", shape), *[packed("zeros", blocks)] * with_zeros])
    feeds = {"rows": np.array([[0, 29], [-2, 7]])}
    for options in [[], ["--backend", "cpu"]]:
        assert_same(lanecast.graph(model, feeds, *options), reference(model, feeds))
