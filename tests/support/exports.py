"""The graphs that torch has exported into `fixtures/`, with random weights."""

import copy
import lzma
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

FIXTURES = Path(__file__).parents[1] / "fixtures"


def torch_export(name: str) -> onnx.ModelProto:
    model = onnx.load_from_string(lzma.decompress((FIXTURES / f"{name}.onnx.xz").read_bytes()))
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.HasField("raw_data"):
            is_gain = len(tensor.dims) == 1 and tensor.name.endswith("weight")
            values = rng.normal(float(is_gain), 0.15, math.prod(tensor.dims))
            tensor.raw_data = values.astype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
    return model


def merged(model: onnx.ModelProto) -> onnx.ModelProto:
    """A decoder in both branches of an `If`, as Optimum merges them. The branch for a first step ignores the past."""
    graph, branches = model.graph, {}
    pasts = [port.name for port in graph.input if port.name.startswith("past")]
    for name, end in [("then_branch", "everything"), ("else_branch", "nothing")]:
        own = {*pasts, *(output for node in graph.node for output in node.output)}
        nodes = [helper.make_node("Slice", [past, "nothing", end, "tokens"], [f"{name}/{past}"]) for past in pasts]
        for node in map(copy.deepcopy, graph.node):
            for ports in (node.input, node.output):
                ports[:] = [f"{name}/{port}" if port in own else port for port in ports]
            nodes.append(node)
        outputs = [helper.make_empty_tensor_value_info(f"{name}/{port.name}") for port in graph.output]
        branches[name] = helper.make_graph(nodes, name, [], outputs)
    for name, value in [("nothing", 0), ("everything", 2**63 - 1), ("tokens", 2)]:
        graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], [value]))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], [port.name for port in graph.output], **branches))
    return model
