"""LinearAttention and CausalConvWithState: ONNX's against its reference, and Microsoft's against onnxruntime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.graphs import MICROSOFT, assert_same, reference, single_node

RULES = ["gated_delta", "gated", "delta", "linear"]
in_both_domains = pytest.mark.parametrize("domain", ["", f"{MICROSOFT}."], ids=["standard", "microsoft"])


def check(lanecast, op, inputs, **attributes):
    is_standard = "." not in op
    model, feeds = single_node(op, inputs, 2, 27 if is_standard else 23, **attributes)
    expected = ReferenceEvaluator(model).run(None, feeds) if is_standard else reference(model, feeds)
    for options in [[], ["--baseline"], ["--backend", "cpu"]]:
        assert_same(lanecast.graph(model, feeds, *options), expected, 1e-5)


def draw(seed, rule, tokens):
    rng = np.random.default_rng(seed)
    batch, heads, group = rng.integers(1, 4, 3).tolist()
    k_width, v_width = rng.choice([8, 20, 64, 128], 2).tolist()

    def floats(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    keys = floats(batch, tokens, heads, k_width)
    keys = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(batch, tokens, -1)
    inputs = [floats(batch, tokens, heads * group * k_width), keys, floats(batch, tokens, heads * v_width)]
    inputs.append(floats(batch, heads, k_width, v_width))
    # Some decays are so strong that their inverse, over a chunk, would overflow.
    decay = -(floats(batch, tokens, heads * [1, k_width][seed % 2]) ** 4)
    beta = 1 / (1 + np.exp(floats(batch, tokens, [heads, heads, 1][seed % 3])))
    inputs += [decay if "gated" in rule else None, beta if "delta" in rule else None]
    return inputs, {"q_num_heads": heads * group, "kv_num_heads": heads, "update_rule": rule}


@in_both_domains
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("seed", "tokens"), list(enumerate([1, 5, 33, 70, 16])))
def test_linear_attention(lanecast, domain, rule, seed, tokens):
    inputs, attributes = draw(seed + 5 * RULES.index(rule), rule, tokens)
    if seed == 2:
        inputs[3], attributes["scale"] = None, 0.4
    check(lanecast, f"{domain}LinearAttention", inputs, **attributes)


@pytest.mark.parametrize("seed", [0, 1])
def test_chunks_equal_one_token_after_another(lanecast, seed):
    inputs, attributes = draw(seed, "gated_delta", 37)

    def run(start, end, state):
        parts = [state if index == 3 else x[:, start:end] for index, x in enumerate(inputs)]
        return lanecast.graph(*single_node(f"{MICROSOFT}.LinearAttention", parts, 2, **attributes))

    def in_steps_of(size):
        outputs, state = [], inputs[3]
        for start in range(0, 37, size):
            output, state = run(start, start + size, state)
            outputs.append(output)
        return [np.concatenate(outputs, 1), state]

    by_token = in_steps_of(1)
    assert_same(in_steps_of(37), by_token, 1e-4)
    assert_same(in_steps_of(20), by_token, 1e-4)


@in_both_domains
@pytest.mark.parametrize(("length", "taps", "activation"), [(1, 4, "silu"), (2, 5, "none"), (50, 2, "swish")])
@pytest.mark.parametrize("bare", [False, True])
def test_causal_conv(lanecast, domain, length, taps, activation, bare):
    rng = np.random.default_rng(length)
    shapes = [(2, 70, length), (70, 1, taps), (70,), (2, 70, taps - 1)][: 2 if bare else 4]
    inputs = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    check(lanecast, f"{domain}CausalConvWithState", inputs, activation=activation)
