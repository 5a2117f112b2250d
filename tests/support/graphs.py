"""Small ONNX graphs, and what onnxruntime makes of them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Feeds = dict[str, Array]

MICROSOFT = "com.microsoft"


def parse(graph: str, opset: int = 23, functions: str = "", **initializers: Array) -> onnx.ModelProto:
    """From ONNX's text syntax. Functions are in the domain `local`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "{MICROSOFT}": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} main {graph} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def single_node(
    op: str,
    inputs: list[Array | None],
    outputs: int = 1,
    opset: int = 23,
    stored: bool = False,
    free: bool = True,
    **attributes: Any,
) -> tuple[onnx.ModelProto, Feeds]:
    """One node. If `stored`, all inputs but the first are initializers."""
    domain, _, op = op.rpartition(".")
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    given = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    feeds = {name: array for name, array in given.items() if not stored or name == "x0"}
    results = [f"y{index}" for index in range(outputs)]
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None if free else array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, name="it", domain=domain, **attributes)],
        "main",
        ports,
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in given.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def reference_session(model: onnx.ModelProto | Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)


def reference(model: onnx.ModelProto | Path, feeds: Feeds) -> list[Array]:
    outputs: list[Array] = reference_session(model).run(None, feeds)
    return outputs


def relative_error(got: Array, want: Array) -> float:
    """Of the finite elements. The others must be the same."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.abs(want) < 1e30
    np.testing.assert_array_equal(got[~finite], want[~finite])
    return float(np.linalg.norm(got[finite] - want[finite]) / max(float(np.linalg.norm(want[finite])), 1e-30))


def assert_same(outputs: list[Array], expected: list[Array], bound: float = 1e-5) -> None:
    """Integers exactly, and floats within a relative error."""
    assert [(got.dtype, got.shape) for got in outputs] == [(want.dtype, want.shape) for want in expected]
    for index, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, err_msg=f"output {index}")
        else:
            assert (error := relative_error(got, want)) <= bound, f"output {index} is off by {error}"
