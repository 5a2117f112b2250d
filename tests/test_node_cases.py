"""ONNX's own node cases, on both backends, against one list of known gaps."""

import onnx
import pytest
from onnx import numpy_helper

from support.marks import only_full
from support.node_cases import known_gaps, node_cases, surprises, verdict

SHARDS = 4


@pytest.mark.parametrize(
    ("backend", "shard"),
    [*(("cpu", it) for it in range(SHARDS)), ("gpu", 0), *(only_full("gpu", it) for it in range(1, SHARDS))],
)
def test_all_but_the_known_gaps_pass(lanecast, backend, shard):
    cases = list(node_cases().items())[shard::SHARDS]
    assert surprises({name: verdict(lanecast, case, case.model, case.feeds, backend) for name, case in cases}) == {}


def test_at_least_nine_in_ten_are_no_gap():
    assert len(node_cases()) > 1800
    assert len(known_gaps()) <= len(node_cases()) // 10


def with_free_sizes(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for port in model.graph.input:
        for axis in port.type.tensor_type.shape.dim:
            axis.dim_param = "free"
    return model, case.feeds


def with_initializers(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    stored = list(case.feeds.items())[1:]
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in stored)
    return model, dict(list(case.feeds.items())[:1])


@pytest.mark.parametrize("variant", [with_free_sizes, with_initializers])
def test_symbols_and_folding_change_no_result(lanecast, variant):
    cases = {name: case for name, case in node_cases().items() if name not in known_gaps()}
    assert surprises({name: verdict(lanecast, case, *variant(case), "cpu") for name, case in cases.items()}) == {}
