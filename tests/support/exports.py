"""The graphs that torch has exported into `fixtures/`, with random weights."""

import lzma
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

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
