"""MoE and QMoE, against their definition. That is held to onnxruntime, in the forms that its CPU build has."""

import numpy as np
import pytest

from support.formats import unpacked
from support.graphs import MICROSOFT, assert_same, reference, single_node
from support.llama import silu

rng = np.random.default_rng(6)
EXPERTS, HIDDEN, INNER = 6, 64, 96
LIMITED = {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8}


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def define(x, scores, weights, biases, form, shares=None):
    """`weights` and `biases` are fc1's, fc2's and perhaps fc3's."""

    def project(index, x):
        return np.einsum("eoc,tec->teo", weights[index], x) + (0 if biases[index] is None else biases[index])

    tokens, kind = x.reshape(-1, 1, HIDDEN).astype(float), form["activation_type"]
    gate, up = project(0, tokens), project(2, tokens) if len(weights) == 3 else 1
    if fusion := form.get("swiglu_fusion"):
        gate, up = np.split(gate, 2, -1) if fusion == 2 else (gate[..., ::2], gate[..., 1::2])
    if kind == "swiglu":
        alpha, limit = form.get("activation_alpha", 1), form.get("swiglu_limit", np.inf)
        inner = (
            silu(alpha * np.minimum(gate, limit))
            / alpha
            * (np.clip(up, -limit, limit) + form.get("activation_beta", 0))
        )
    else:
        gelu = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
        inner = {"relu": np.maximum(gate, 0), "gelu": gelu, "silu": silu(gate), "identity": gate}[kind] * up
    shares = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) if shares is None else shares
    shares = shares * (scores >= np.sort(scores)[:, -form["k"], None])
    if form.get("normalize_routing_weights"):
        shares /= shares.sum(-1, keepdims=True)
    return [np.einsum("te,teo->to", shares, project(1, inner)).reshape(x.shape).astype(np.float32)]


def shapes(form, with_fc3):
    return [(INNER * (2 if form.get("swiglu_fusion") else 1), HIDDEN), (HIDDEN, INNER), *[(INNER, HIDDEN)] * with_fc3]


def check(lanecast, op, inputs, want, in_onnxruntime, **form):
    model, feeds = single_node(f"{MICROSOFT}.{op}", inputs, stored=True, **form)
    if in_onnxruntime:
        assert_same(reference(model, feeds), want)
    for options in [[], ["--backend", "cpu"]]:
        assert_same(lanecast.graph(model, feeds, *options), want)


@pytest.mark.parametrize("tokens", [(3,), (2, 20)], ids=str)
@pytest.mark.parametrize(
    ("form", "with_fc3", "biased", "in_onnxruntime"),
    [
        ({"activation_type": "relu", "k": 1}, False, True, True),
        ({"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1}, False, False, True),
        ({"activation_type": "identity", "k": 6}, False, False, True),
        ({"activation_type": "silu", "k": 3}, False, True, True),
        ({"activation_type": "swiglu", "k": 2, "swiglu_fusion": 1}, False, True, True),
        ({"activation_type": "swiglu", "k": 2, "swiglu_fusion": 1} | LIMITED, False, True, True),
        ({"activation_type": "swiglu", "k": 2, "swiglu_fusion": 2} | LIMITED, False, False, False),
        ({"activation_type": "silu", "k": 2, "normalize_routing_weights": 1}, True, False, False),
        ({"activation_type": "swiglu", "k": 2}, True, True, False),
    ],
    ids=str,
)
def test_moe(lanecast, tokens, form, with_fc3, biased, in_onnxruntime):
    x, scores = floats(*tokens, HIDDEN), floats(np.prod(tokens), EXPERTS)
    weights = [floats(EXPERTS, *shape) / 8 for shape in shapes(form, with_fc3)]
    biases = [floats(*weight.shape[:2]) if biased else None for weight in weights]
    inputs = [x, scores, *(part for pair in zip(weights, biases, strict=True) for part in pair)]
    check(lanecast, "MoE", inputs, define(x, scores, weights, biases, form), in_onnxruntime, **form)


@pytest.mark.parametrize("normalized", [0, 1])
@pytest.mark.parametrize(
    ("bits", "block", "with_zeros", "with_shares", "in_onnxruntime"),
    [
        (4, None, False, False, True),
        (4, 32, False, True, True),
        (4, 16, True, False, True),
        (4, None, True, False, True),
        (8, None, False, False, True),
        (2, 32, True, False, True),
        # There it rounds the activations to bytes.
        (8, 32, True, False, False),
    ],
)
def test_qmoe(lanecast, bits, block, with_zeros, with_shares, in_onnxruntime, normalized):
    form = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": normalized} | LIMITED
    tokens = 3 + 17 * normalized
    x, scores, shares = (
        floats(tokens, HIDDEN),
        floats(tokens, EXPERTS),
        floats(tokens, EXPERTS) ** 2 if with_shares else None,
    )
    inputs, weights, biases, points = [x, scores], [], [], []
    for rows, cols in shapes(form, False):
        blocks = (EXPERTS, rows, cols // block) if block else (EXPERTS, rows)
        codes, scales = (
            rng.integers(0, 256, (EXPERTS, rows, cols * bits // 8), np.uint8),
            floats(*blocks) / 2 ** (bits + 2),
        )
        zeros = rng.integers(0, 256, (*blocks[:-1], -(-blocks[-1] * bits // 8)), np.uint8)
        zero = unpacked(zeros, bits)[..., : blocks[-1]] if with_zeros else np.full(blocks, 2 ** (bits - 1))
        zero, scale = (np.repeat(it.reshape(EXPERTS, rows, -1), block or cols, -1) for it in (zero, scales))
        weights.append((unpacked(codes, bits) - zero) * scale)
        biases.append(floats(EXPERTS, rows))
        points.append(zeros if with_zeros else None)
        inputs += [codes, scales, biases[-1]]
    inputs += [None, None, None, *points, None, shares]
    want = define(
        x, scores, weights, biases, form | {"normalize_routing_weights": normalized or not with_shares}, shares
    )
    check(
        lanecast,
        "QMoE",
        inputs,
        want,
        in_onnxruntime,
        **form,
        expert_weight_bits=bits,
        **({"block_size": block} if block else {}),
    )


def test_what_cannot_be_right(lanecast):
    def refused(code, cause, scores=(3, EXPERTS), down=(EXPERTS, HIDDEN, INNER), **form):
        inputs = [floats(3, HIDDEN), floats(*scores), floats(EXPERTS, INNER, HIDDEN), None, floats(*down)]
        lanecast.fails(
            code, cause, *lanecast.graph_arguments(*single_node(f"{MICROSOFT}.MoE", inputs, stored=True, **form))
        )

    refused("INVALID_MODEL", "cannot choose 7 of 6", k=7)
    refused("INVALID_MODEL", "cannot choose among", scores=(4, EXPERTS))
    refused("INVALID_MODEL", "experts", scores=(3, 3))
    refused("INVALID_MODEL", "cannot multiply", down=(EXPERTS, HIDDEN, 32))
    refused("UNSUPPORTED_OP", "use_sparse_mixer", use_sparse_mixer=1)
