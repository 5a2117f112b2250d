"""Seeded random nodes of the attention family, against onnxruntime or the ONNX reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.graphs import MICROSOFT, assert_same, reference, single_node

SEEDS = range(36)

# The references compute in f32 on the rounded inputs, so a narrow type adds only its own rounding.
TYPES = [(np.float32, 1e-5), (np.float16, 1e-3), (ml_dtypes.bfloat16, 8e-3)]


class Draw:
    """The choices that all forms make. Seeds go through the types, and through short and long prompts."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype, self.bound = TYPES[max(seed % 6 - 3, 0)]
        self.batch, self.kv_heads = self.one_of(1, 2, 3), self.one_of(1, 2)
        self.heads = self.kv_heads * self.one_of(1, 2, 3, 6, 8)
        self.queries, self.width = [1, 5, 33, 2, 70][seed % 5], self.one_of(16, 32, 80)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self):
        return self.one_of(False, True)

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype).astype(np.float32)

    def tables(self, *shape):
        angles = self.floats(*shape) * 3
        return [wave(angles).astype(self.dtype).astype(np.float32) for wave in (np.cos, np.sin)]

    def attributes(self, **choices):
        """Each of them with one of its values, or not at all."""
        return {name: self.one_of(*values) for name, values in choices.items() if self.maybe()}

    def check(self, lanecast, op, inputs, outputs, oracle=reference, **attributes):
        expected = oracle(*single_node(op, inputs, outputs, **attributes))
        narrowed = [x.astype(self.dtype) if x is not None and x.dtype == np.float32 else x for x in inputs]
        for backend in ["gpu", "cpu"]:
            got = lanecast.graph(*single_node(op, narrowed, outputs, **attributes), "--backend", backend)
            assert {array.dtype for array in got} == {np.dtype(self.dtype)}
            assert_same([array.astype(np.float32) for array in got], expected, self.bound)


def onnx_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def by_tokens(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


@pytest.mark.parametrize("seed", SEEDS)
def test_standard_attention(lanecast, seed):
    draw = Draw(seed)
    batch, heads, kv_heads, queries = draw.batch, draw.heads, draw.kv_heads, draw.queries
    new, v_width = draw.one_of(queries, 3, 75), draw.one_of(draw.width, 24)
    q, k, v = (
        draw.floats(batch, heads, queries, draw.width),
        *(draw.floats(batch, kv_heads, new, w) for w in (draw.width, v_width)),
    )
    attributes = draw.attributes(is_causal=[1], scale=[0.05, 0.4], softcap=[1.5], left_window_size=[0, 2, 40])
    if "is_causal" not in attributes:
        attributes |= draw.attributes(right_window_size=[0, 4])
    if draw.maybe():
        q, k, v = map(by_tokens, (q, k, v))
        attributes |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
    cache = draw.one_of("none", "past", "lengths")
    past = draw.one_of(0, 7, 66) if cache == "past" else 0
    pasts = [draw.floats(batch, kv_heads, past, width) if cache == "past" else None for width in (draw.width, v_width)]
    lengths = draw.rng.integers(0, new + 1, batch) if cache == "lengths" else None
    keys = past + new - draw.one_of(0, 0, 1)
    bias = draw.floats(*draw.one_of((), (heads,), (batch, 1), (batch, heads)), queries, max(keys, 1))
    mask = draw.one_of(None, bias, bias > -0.5, np.where(bias > 0, bias, -np.inf))
    # With a softcap, the reference and the specification disagree on what mode 0 is.
    attributes["qk_matmul_output_mode"] = draw.one_of(1 if "softcap" in attributes else 0, 1, 2, 3)
    draw.check(lanecast, "Attention", [q, k, v, mask, *pasts, lengths], 4, onnx_reference, opset=25, **attributes)


@pytest.mark.parametrize("seed", range(60))
def test_group_query_attention(lanecast, seed):
    draw = Draw(seed)
    cache = ["prompt", "exact", "spare", "spare"][seed // 5 % 4]
    # onnxruntime takes more tokens after a prompt for one row only.
    batch = 1 if cache != "prompt" and draw.queries > 1 else draw.batch
    heads, kv_heads, queries, width = draw.heads, draw.kv_heads, draw.queries, draw.width
    q, k, v = (draw.floats(batch, queries, count * width) for count in (heads, kv_heads, kv_heads))
    total = queries + (0 if cache == "prompt" else draw.one_of(3, 64, 130))
    lengths = np.array([total, *draw.rng.integers(1, total + 1, batch - 1)], np.int32)
    capacity = {"prompt": draw.one_of(0, queries + 9), "exact": total - queries, "spare": total + 11}[cache]
    pasts = [draw.floats(batch, kv_heads, capacity, width) if capacity else None for _ in "kv"]
    attributes = draw.attributes(scale=[0.3], softcap=[2.0], local_window_size=[1, 4, 50], smooth_softmax=[1])
    tables, positions = [None, None], None
    if draw.maybe():
        tables = draw.tables(total + 20, draw.one_of(8, width // 2))
        attributes |= {"do_rotary": 1, "rotary_interleaved": draw.one_of(0, 1)}
        positions = draw.one_of(None, draw.rng.integers(0, 20, (batch, queries)))
    bias = draw.one_of(None, draw.floats(draw.one_of(1, batch), draw.one_of(1, heads), queries, total))
    sinks = draw.one_of(None, draw.floats(heads))
    qkv = draw.one_of([q, k, v], [np.concatenate([q, k, v], axis=2), None, None])
    inputs = [*qkv, *pasts, lengths - 1, np.array(total, np.int32), *tables, positions, bias, sinks]
    attributes |= {"num_heads": heads, "kv_num_heads": kv_heads} | draw.attributes(qk_output=[1, 2])
    op, outputs, oracle = f"{MICROSOFT}.GroupQueryAttention", 4 if "qk_output" in attributes else 3, reference
    if qkv[1] is not None and draw.maybe():
        gains = [draw.floats(width) for _ in "qk"]
        normed = [rms_norm(x, gain) for x, gain in zip((q, k), gains, strict=True)]
        plain = single_node(op, [*normed, *inputs[2:]], outputs, **attributes)
        # Its CPU kernel has no norm, so it gets queries and keys that have been through one.
        inputs, oracle = [*inputs, None, None, *gains], lambda *_: reference(*plain)
    draw.check(lanecast, op, inputs, outputs, oracle, **attributes)


def rms_norm(x, gain):
    heads = x.reshape(-1, len(gain))
    return (heads / np.sqrt((heads**2).mean(axis=1, keepdims=True) + 1e-6) * gain).reshape(x.shape)


def padding_masks(draw, total):
    """Every row keeps its first key."""
    batch, lengths = draw.batch, draw.rng.integers(1, total + 1, draw.batch)
    raw = (draw.floats(batch, draw.queries, total) > -0.5) | (np.arange(total) == 0)
    return [None, *(mask.astype(np.int32) for mask in (lengths, raw[:, 0], raw))]


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(lanecast, seed):
    draw = Draw(seed)
    batch, heads, queries, width = draw.batch, draw.heads, draw.queries, draw.width
    form = draw.one_of("self", "past", "cross", "cached cross")
    new, past = queries if form in ("self", "past") else 41, draw.one_of(2, 67) if form == "past" else 0
    v_width = width if form != "cross" else draw.one_of(width, 24)
    q, k, v = draw.floats(batch, queries, heads * width), *(draw.floats(batch, heads, new, w) for w in (width, v_width))
    if form != "cached cross":
        k, v = by_tokens(k), by_tokens(v)
    projection_bias = draw.one_of(None, draw.floats(heads * (2 * width + v_width)))
    mask = draw.one_of(*padding_masks(draw, past + new))
    bias = draw.one_of(None, draw.floats(draw.one_of(1, batch), draw.one_of(1, heads), queries, past + new))
    pasts = [draw.floats(batch, heads, past, width) if past else None for _ in "kv"]
    attributes = {"num_heads": heads} | draw.attributes(scale=[0.2], unidirectional=[1], mask_filter_value=[-3.0])
    outputs = 3 if form in ("self", "past") else 1
    draw.check(
        lanecast,
        f"{MICROSOFT}.MultiHeadAttention",
        [q, k, v, projection_bias, mask, bias, *pasts],
        outputs,
        **attributes,
    )


@pytest.mark.parametrize("seed", range(4))
def test_multi_head_attention_of_packed_heads(lanecast, seed):
    """onnxruntime's CPU kernel takes them only apart."""
    draw = Draw(seed)
    packed = draw.floats(draw.batch, draw.queries, draw.heads, 3, draw.width)
    q, k, v = (packed[:, :, :, index].reshape(draw.batch, draw.queries, -1) for index in range(3))
    op, inputs = f"{MICROSOFT}.MultiHeadAttention", [q, packed[:, :, :, 1:]] if seed % 2 else [packed]
    expected = reference(*single_node(op, [q, k, v], num_heads=draw.heads))
    draw.check(lanecast, op, inputs, 1, lambda *_: expected, num_heads=draw.heads)


@pytest.mark.parametrize("seed", range(4))
def test_multi_head_attention_with_spare_capacity(lanecast, seed):
    """It must equal the same attention on the exact past, and leave the rest of the cache alone."""
    draw = Draw(seed)
    op, attributes, past = f"{MICROSOFT}.MultiHeadAttention", {"num_heads": draw.heads, "unidirectional": 1}, 9
    qkv = [draw.floats(draw.batch, draw.queries, draw.heads * draw.width) for _ in "qkv"]
    caches = [draw.floats(draw.batch, draw.heads, 60, draw.width) for _ in "kv"]
    y, *presents = reference(
        *single_node(op, [*qkv, None, None, None, *(c[:, :, :past] for c in caches)], 3, **attributes)
    )
    presents = [
        np.concatenate([new, old[:, :, new.shape[2] :]], axis=2) for new, old in zip(presents, caches, strict=True)
    ]
    inputs = [*qkv, None, None, None, *caches, np.array([past], np.int32)]
    draw.check(lanecast, op, inputs, 3, lambda *_: [y, *presents], **attributes)


@pytest.mark.parametrize("seed", range(24))
def test_attention_with_its_projection(lanecast, seed):
    draw = Draw(seed)
    batch, heads, queries, width, past = draw.batch, draw.heads, draw.queries, draw.width, draw.one_of(0, 0, 6)
    attributes = {"num_heads": heads} | draw.attributes(scale=[0.2], unidirectional=[1])
    widths = [heads * width] * 3
    if not past and draw.maybe():
        attributes["qkv_hidden_sizes"] = widths = [*widths[:2], heads * 8]
    total = past + queries
    left_padding = np.array([total] * batch + [0, 1, 0][:batch], np.int32)
    mask = draw.one_of(
        *padding_masks(draw, total), *([] if "unidirectional" in attributes or total < 2 else [left_padding])
    )
    cache = draw.floats(2, batch, heads, past, width) if past else None
    bias = None if past else draw.one_of(None, draw.floats(batch, heads, queries, total))
    inputs = [
        draw.floats(batch, queries, 20),
        draw.floats(20, sum(widths)) / 4,
        draw.floats(sum(widths)),
        mask,
        cache,
        bias,
    ]
    draw.check(lanecast, f"{MICROSOFT}.Attention", inputs, 2 if past else 1, **attributes)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("domain", ["", MICROSOFT])
def test_rotary_embedding(lanecast, domain, seed):
    draw = Draw(seed)
    x, rotated = draw.floats(draw.batch, draw.heads, draw.queries, draw.width), draw.one_of(0, 6, draw.width)
    attributes = {"interleaved": draw.one_of(0, 1), "rotary_embedding_dim": rotated, "num_heads": draw.heads}
    x, pairs = draw.one_of(x, by_tokens(x)), (rotated or draw.width) // 2
    positions, tables = draw.rng.integers(0, 100, (draw.batch, draw.queries)), draw.tables(100, pairs)
    if domain:
        attributes["num_heads"] = draw.heads if rotated else 0
        inputs = [x, draw.one_of(positions, np.array([13])), *tables]
    else:
        inputs = draw.one_of([x, *tables, positions], [x, *draw.tables(draw.batch, draw.queries, pairs)])
    draw.check(lanecast, f"{domain}.RotaryEmbedding", inputs, 1, stored=draw.maybe(), **attributes)
