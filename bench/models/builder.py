"""Builds an ONNX model whose weights go straight to files beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
# onnxruntime-web reads each file into one ArrayBuffer, and those end near 2 GiB.
SHARD_BYTES = 1 << 30
INLINE_BYTES = 1024


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.onnx.data*"))


class Builder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.graph = onnx.GraphProto(name=path.stem)
        self.shard = 0

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> str:
        self.graph.input.append(port(name, dtype, shape))
        return name

    def output(self, name: str, dtype: DTypeLike, *shape: int | str) -> str:
        self.graph.output.append(port(name, dtype, shape))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        tensor = numpy_helper.from_array(np.asarray(value, dtype), f"constant{len(self.graph.initializer)}")
        data = tensor.raw_data
        if len(data) > INLINE_BYTES:
            with self.path.with_name(f"{self.path.name}.data{self.shard}").open("ab") as file:
                onnx.external_data_helper.set_external_data(tensor, Path(file.name).name, file.tell(), len(data))
                file.write(data)
                self.shard += file.tell() > SHARD_BYTES
            tensor.ClearField("raw_data")
        self.graph.initializer.append(tensor)
        return tensor.name

    def node(self, op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        self.graph.node.append(helper.make_node(op, inputs, outputs, f"node{len(self.graph.node)}", **attributes))

    def op(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"value{len(self.graph.node)}"
        self.node(op, list(inputs), [output], **attributes)
        return output

    def save(self, opset: int) -> Path:
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
        self.path.write_bytes(helper.make_model(self.graph, opset_imports=opsets, ir_version=10).SerializeToString())
        return self.path


def write_allocator(folder: Path) -> None:
    """The model by which page/session.js gets buffers for graph capture."""
    builder = Builder(folder / "allocator.onnx")
    builder.op("Abs", builder.input("zeros", np.float32, "size"), output=builder.output("copy", np.float32, "size"))
    builder.save(opset=17)


def element_type(dtype: DTypeLike) -> TensorProto.DataType:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def port(name: str, dtype: DTypeLike, shape: tuple[int | str, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)
