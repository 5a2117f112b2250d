"""Resize, pools, Conv and Pad with seeded random attributes. What onnxruntime runs, lanecast runs alike."""

import os
from random import Random
from typing import Any

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from support.graphs import Array, assert_same, reference, single_node

Case = tuple[str, list[Array | None], dict[str, Any]]

# More of them find more: `RANDOM_CASES=5000`.
CASES = int(os.environ.get("RANDOM_CASES", "150"))
AUTO_PADS = ["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def normal(draw: Random, shape: list[int]) -> Array:
    return np.random.default_rng(draw.getrandbits(32)).standard_normal(shape).astype(np.float32)


def sizes(draw: Random, count: int, least: int, most: int) -> list[int]:
    return [draw.randint(least, most) for _ in range(count)]


def window(draw: Random, rank: int) -> dict[str, Any]:
    attributes: dict[str, Any] = {"kernel_shape": sizes(draw, rank, 1, 4), "auto_pad": draw.choice(AUTO_PADS)}
    if draw.random() < 0.7:
        attributes["strides"] = sizes(draw, rank, 1, 4)
    if draw.random() < 0.4:
        attributes["dilations"] = sizes(draw, rank, 1, 3)
    if attributes["auto_pad"] == "NOTSET" and draw.random() < 0.7:
        attributes["pads"] = [draw.randrange(taps) for taps in attributes["kernel_shape"] * 2]
    return attributes


def pool(draw: Random) -> Case:
    op, rank = draw.choice(["MaxPool", "AveragePool", "LpPool"]), draw.randint(1, 3)
    attributes = window(draw, rank) | {"ceil_mode": draw.randint(0, 1)}
    if attributes["auto_pad"].startswith("SAME"):
        # onnxruntime pads as if there were none, against the definition.
        attributes.pop("dilations", None)
    if op == "MaxPool":
        attributes |= {"outputs": draw.randint(1, 2), "storage_order": draw.randint(0, 1)}
    elif op == "AveragePool":
        attributes["count_include_pad"] = draw.randint(0, 1)
    else:
        attributes["p"] = draw.randint(1, 3)
    return op, [normal(draw, sizes(draw, 2, 1, 2) + sizes(draw, rank, 1, 7))], attributes


def conv(draw: Random) -> Case:
    op, rank = draw.choice(["Conv", "ConvTranspose"]), draw.randint(1, 3)
    group, inputs, outputs = sizes(draw, 3, 1, 3)
    attributes = window(draw, rank) | {"group": group}
    x = normal(draw, [draw.randint(1, 2), group * inputs, *sizes(draw, rank, 1, 7)])
    channels = [group * outputs, inputs] if op == "Conv" else [group * inputs, outputs]
    strides = attributes.get("strides", [1] * rank)
    if op == "ConvTranspose" and draw.random() < 0.4:
        attributes["output_padding"] = [draw.randrange(stride) for stride in strides]
    if op == "ConvTranspose" and draw.random() < 0.3:
        attributes["output_shape"] = [n * s + draw.randint(-1, 1) for n, s in zip(x.shape[2:], strides, strict=True)]
    bias = normal(draw, [group * outputs]) if draw.random() < 0.5 else None
    return op, [x, normal(draw, channels + attributes["kernel_shape"]), bias], attributes


def pad(draw: Random) -> Case:
    rank = draw.randint(1, 4)
    x = (normal(draw, sizes(draw, rank, draw.choice([0, 1, 1, 2]), 5)) * 20).astype(draw.choice(["f4", "i4", "i8"]))
    axes = draw.sample(range(-rank, 0), draw.randint(1, rank)) if draw.random() < 0.4 else None
    pads = np.array(sizes(draw, 2 * len(axes or x.shape), draw.choice([0, -2]), draw.choice([1, 3, 7])))
    fill = np.array(7, x.dtype) if draw.random() < 0.5 else None
    mode = draw.choice(["constant", "reflect", "edge", "wrap"])
    return "Pad", [x, pads, fill, None if axes is None else np.array(axes)], {"mode": mode}


def resize(draw: Random) -> Case:
    mode = draw.choice(["nearest", "linear", "cubic"])
    coordinates = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes: dict[str, Any] = {
        "mode": mode,
        "coordinate_transformation_mode": draw.choice([*coordinates, "tf_crop_and_resize"]),
        "nearest_mode": draw.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "extrapolation_value": 9.0,
    }
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": draw.choice([-0.5, -0.75]), "exclude_outside": draw.randint(0, 1)}
    if mode != "nearest" and draw.random() < 0.3:
        attributes["antialias"] = 1
    x = normal(draw, sizes(draw, 2, 1, 2) + sizes(draw, 2, 1, 9))
    if mode != "cubic" and draw.random() < 0.2:
        x = (x * 30 + 128).astype(draw.choice(["u1", "i4"]))
    kept = list(x.shape[:2])
    if draw.random() < 0.3:
        attributes["axes"], kept = draw.choice([[2, 3], [3, 2], [-2, -1]]), []
    region = None
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        starts, ends = ([draw.uniform(least, least + 0.6) for _ in range(2)] for least in (-0.2, 0.6))
        region = np.array([0] * len(kept) + starts + [1] * len(kept) + ends, np.float32)
    if draw.random() < 0.5:
        scales = [draw.choice([0.3, 0.5, 0.6, 0.75, 1, 1.1, 1.5, 2, 2.5, 3]) for _ in range(2)]
        return "Resize", [x, region, np.array([1] * len(kept) + scales, np.float32)], attributes
    if not kept:
        attributes["keep_aspect_ratio_policy"] = draw.choice(["stretch", "not_larger", "not_smaller"])
    return "Resize", [x, region, None, np.array(kept + sizes(draw, 2, 1, 12))], attributes


def expected(op: str, inputs: list[Array | None], attributes: dict[str, Any]) -> list[Array] | None:
    """None for a node that has no one result."""
    # onnxruntime ignores negative axes when it keeps the aspect ratio.
    plain = {"axes": [axis % 4 for axis in attributes["axes"]]} if "axes" in attributes else {}
    model, feeds = single_node(op, inputs, opset=22, stored=True, **attributes | plain)
    try:
        outputs = reference(model, feeds)
    except (errors.Fail, errors.InvalidArgument, errors.RuntimeException, errors.NotImplemented):
        return None
    if op == "MaxPool" and (outputs[0] < -1e38).any():
        # A window of nothing but padding.
        return None
    if op == "Resize" and np.equal(feeds["x0"].shape, outputs[0].shape)[2:].any():
        # onnxruntime may copy an axis that keeps its length, against the definition, whatever its scale or region.
        region, scales = inputs[1:3]
        keeps_ratio = attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        if keeps_ratio or region is not None or (scales is not None and np.float32(1.1) in scales):
            return None
    return outputs


@pytest.mark.parametrize(("backend", "count"), [("cpu", CASES), ("gpu", CASES // 10)])
@pytest.mark.parametrize("make", [pool, conv, pad, resize])
def test_what_onnxruntime_runs_comes_out_the_same(lanecast, make, backend, count):
    compared, failures = 0, {}
    for seed in range(count):
        op, inputs, attributes = make(Random(f"{backend} {seed}"))
        if (want := expected(op, inputs, attributes)) is None:
            continue
        compared += 1
        try:
            got = lanecast.graph(*single_node(op, inputs, opset=22, stored=True, **attributes), "--backend", backend)
            if op == "Resize" and attributes["mode"] != "nearest" and want[0].dtype.kind != "f":
                # ONNX's reference rounds a blend of integers, and onnxruntime truncates it.
                np.testing.assert_allclose(got[0], want[0], rtol=0, atol=1, strict=True)
            else:
                assert_same(got, want, 1e-4)
        except AssertionError as failure:
            shapes = [x.tolist() if x is not None and x.ndim == 1 else np.shape(x) for x in inputs]
            failures[seed] = f"{op} {shapes} {attributes}: {str(failure)[:200]}"
    assert not failures, "\n".join(f"{seed}: {failure}" for seed, failure in failures.items())
    assert compared >= count // 2
