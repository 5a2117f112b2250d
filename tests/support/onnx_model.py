"""Writes a Llama-shaped ONNX decoder in the ways that exporters do, and runs one in onnxruntime."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from support.llama import TINY, frequencies

MICROSOFT = "com.microsoft"
EMBEDDED = {"inputs_embeds": [64], "per_layer_inputs": [2, 64]}


@dataclass
class Style:
    # The block size of 4-bit weights; None for floats.
    block: int | None = 32
    zero_points: bool = False
    # The embedding is a table of its own in ONNX's INT4 or UINT4.
    table_type: int | None = None
    packed_qkv: bool = True
    interleaved: bool = False
    # RotaryEmbedding nodes rotate by an input `position_ids`. It needs separate projections.
    positions: bool = False
    # More attributes for GroupQueryAttention.
    attention: dict[str, Any] = field(default_factory=dict)
    # LongRoPE: past this many tokens an `If` chooses other, longer tables.
    threshold: int | None = None
    # The first layer is a gated delta-net, from ops of this domain.
    hybrid: str | None = None
    # Its states are `past_conv.0` and `past_recurrent.0`.
    short_state_names: bool = False
    # Inputs that the graph of `build_embedding` gives: `inputs_embeds`, and perhaps `per_layer_inputs`.
    embedded: tuple[str, ...] = ()
    # `position_ids` has a row each for time, height and width.
    three_axes: bool = False
    # An input `num_logits_to_keep` chooses the last rows.
    keeps_logits: bool = False
    half: bool = False
    last_only: bool = False
    external: bool = True


class Builder:
    def __init__(self, style: Style) -> None:
        self.style = style
        self.float = np.float16 if style.half else np.float32
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def constant(self, value: Any, dtype: Any = None) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def op(self, kind: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        outputs = outputs or [f"v{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name=f"n{len(self.nodes)}", **attributes))
        return outputs[0]

    def matrix(self, rows: int, cols: int) -> list[str]:
        if not self.style.block:
            return [self.constant(self.random.normal(0, cols**-0.5, (cols, rows)), self.float)]
        blocks = -(-cols // self.style.block)
        codes = self.random.integers(0, 256, (rows, blocks, self.style.block // 2), np.uint8)
        scales = self.random.uniform(-0.3, 0.3, (rows, blocks)) * cols**-0.5
        zeros = self.random.integers(0, 256, (rows, -(-blocks // 2)), np.uint8)
        parts = [self.constant(codes), self.constant(scales, self.float)]
        return parts + [self.constant(zeros)] if self.style.zero_points else parts

    def product(self, x: str, rows: int, cols: int, matrix: list[str] | None = None) -> str:
        matrix = matrix or self.matrix(rows, cols)
        if not self.style.block:
            return self.op("MatMul", x, *matrix)
        return self.op("MatMulNBits", x, *matrix, domain=MICROSOFT, K=cols, N=rows, bits=4, block_size=self.style.block)

    def nibbles(self, rows: int, cols: int) -> str:
        name, data = f"w{len(self.initializers)}", self.random.bytes(rows * cols // 2)
        self.initializers.append(
            TensorProto(name=name, data_type=self.style.table_type, dims=[rows, cols], raw_data=data)
        )
        return name

    def lookup(self, matrix: list[str]) -> str:
        if not self.style.block:
            return self.op("Gather", self.op("Transpose", *matrix), "input_ids")
        if self.style.table_type:
            codes, *zeros = (self.nibbles(301, cols) for cols in (64, 64 // self.style.block))
            matrix = [codes, matrix[1], *zeros][: len(matrix)]
        else:
            codes = self.op("Reshape", matrix[0], self.constant([0, -1]))
        return self.op(
            "GatherBlockQuantized", codes, "input_ids", *matrix[1:], domain=MICROSOFT, block_size=self.style.block
        )

    def gain(self) -> str:
        return self.constant(self.random.uniform(0.5, 1.5, TINY["hidden_size"]), self.float)

    def add_norm(self, x: str, skip: str) -> tuple[str, str]:
        outputs = [f"v{len(self.nodes)}", "", "", f"sum{len(self.nodes)}"]
        gain = self.gain()
        self.op("SkipSimplifiedLayerNormalization", x, skip, gain, outputs=outputs, domain=MICROSOFT, epsilon=1e-3)
        return outputs[0], outputs[3]

    def attention(self, x: str, layer: int, shared: list[str]) -> str:
        widths = [128] if self.style.packed_qkv else [64, 32, 32]
        qkv = [self.product(x, width, 64) for width in widths] + ["", ""]
        if self.style.positions:
            ids = (
                self.op("Gather", "position_ids", self.constant(1 + layer)) if self.style.three_axes else "position_ids"
            )
            qkv[:2] = [self.op("RotaryEmbedding", x, ids, *shared[2:], domain=MICROSOFT) for x in qkv[:2]]
        return self.op(
            "GroupQueryAttention",
            *qkv[:3],
            *cache_names("past_key_values", layer),
            *shared[: 2 if self.style.positions else 4],
            outputs=[f"attended{layer}", *cache_names("present", layer)],
            domain=MICROSOFT,
            num_heads=4,
            kv_num_heads=2,
            do_rotary=int(not self.style.positions),
            rotary_interleaved=int(self.style.interleaved),
            **self.style.attention,
        )

    def delta_net(self, x: str) -> str:
        domain, parts = self.style.hybrid, [f"part{index}" for index in range(3)]
        past, present = state_names(self.style)
        taps = self.constant(self.random.normal(0, 0.5, (96, 1, 4)), self.float)
        mixed = self.op("Transpose", self.product(x, 96, 64), perm=[0, 2, 1])
        outputs = ["mixed", present[0]]
        self.op("CausalConvWithState", mixed, taps, "", past[0], outputs=outputs, domain=domain, activation="silu")
        self.op("Split", self.op("Transpose", "mixed", perm=[0, 2, 1]), outputs=parts, axis=2, num_outputs=3)

        def unit(x: str) -> str:
            heads = self.op("Reshape", x, self.constant([0, 0, 2, 16]))
            length = self.op("Sqrt", self.op("ReduceSumSquare", heads, self.constant([-1])))
            return self.op("Reshape", self.op("Div", heads, length), self.constant([0, 0, 32]))

        rate, bias = (self.constant(self.random.normal(-1, 0.5, 2), self.float) for _ in range(2))
        step = self.op("Softplus", self.op("Add", self.product(x, 2, 64), bias))
        decay = self.op("Mul", self.op("Neg", self.op("Exp", rate)), step)
        inputs = [unit(parts[0]), unit(parts[1]), parts[2], past[1], decay, self.op("Sigmoid", self.product(x, 2, 64))]
        outputs = ["recalled", present[1]]
        self.op("LinearAttention", *inputs, outputs=outputs, domain=domain, q_num_heads=2, kv_num_heads=2, scale=4.0)
        return self.product("recalled", 64, 32)

    def tables(self, total: str) -> list[str]:
        def waves(length: int, slowing: float) -> list[NDArray[Any]]:
            angles = np.outer(np.arange(length), frequencies(TINY) / slowing)
            return [wave(angles).astype(self.float) for wave in (np.cos, np.sin)]

        def branch(name: str, tables: list[NDArray[Any]]) -> onnx.GraphProto:
            names = [f"{name}_cos", f"{name}_sin"]
            values = [numpy_helper.from_array(table) for table in tables]
            nodes = [helper.make_node("Constant", [], [names[index]], value=values[index]) for index in range(2)]
            return helper.make_graph(nodes, name, [], list(map(helper.make_empty_tensor_value_info, names)))

        if not self.style.threshold:
            return [self.constant(table) for table in waves(256, 1)]
        long, short = branch("long", waves(1024, 3)), branch("short", waves(self.style.threshold, 1))
        is_long = self.op("Greater", total, self.constant(self.style.threshold))
        self.op("If", is_long, outputs=["cos", "sin"], then_branch=long, else_branch=short)
        return ["cos", "sin"]

    def decoder(self) -> None:
        one = self.op("Constant", value=numpy_helper.from_array(np.array([1])))
        last = self.op("Sub", self.op("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = self.op("Gather", self.op("Shape", "attention_mask"), self.op("Constant", value_int=1))
        shared = [self.op("Cast", length, to=TensorProto.INT32) for length in (last, total)] + self.tables(total)

        table = self.matrix(301, 64)
        stream = "inputs_embeds" if self.style.embedded else self.lookup(table)
        x = self.op("SimplifiedLayerNormalization", stream, self.gain(), axis=-1, epsilon=1e-3)
        for layer in range(2):
            is_linear = layer == 0 and self.style.hybrid is not None
            mixed = self.delta_net(x) if is_linear else self.product(self.attention(x, layer, shared), 64, 64)
            if "per_layer_inputs" in self.style.embedded:
                mixed = self.op("Add", mixed, self.op("Gather", "per_layer_inputs", self.constant(layer), axis=2))
            x, stream = self.add_norm(stream, mixed)
            gate, up = self.product(x, 80, 64), self.product(x, 80, 64)
            gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
            x, stream = self.add_norm(stream, self.product(gated, 64, 80))
        if self.style.keeps_logits:
            start = self.op("Unsqueeze", self.op("Neg", "num_logits_to_keep"), self.constant([0]))
            x = self.op("Slice", x, start, self.constant([2**63 - 1]), one)
        elif self.style.last_only and self.style.packed_qkv:
            x = self.op("Unsqueeze", self.op("Gather", x, self.constant(-1), axis=1), one)
        elif self.style.last_only:
            x = self.op("Slice", x, self.constant([-1]), self.constant([2**63 - 1]), one)
        else:
            # Changes nothing, by way of the shape ops.
            front = self.op("Slice", self.op("Shape", x), self.constant([0]), self.constant([2]))
            x = self.op("Reshape", x, self.op("Concat", front, self.constant([1, -1]), axis=0))
            x = self.op("Identity", self.op("Squeeze", x, self.constant([2])))
        self.op("Cast", self.product(x, 301, 64, table), outputs=["logits"], to=TensorProto.FLOAT)

    def model(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 27 if self.style.hybrid == "" else 21), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]


def state_names(style: Style) -> list[list[str]]:
    """The past ones, and the present ones."""
    if style.short_state_names:
        return [[f"{prefix}_conv.0", f"{prefix}_recurrent.0"] for prefix in ("past", "present")]
    return [[f"{prefix}.0.conv_state", f"{prefix}.0.recurrent_state"] for prefix in ("past_key_values", "present")]


def embedded_ports(style: Style) -> list[onnx.ValueInfoProto]:
    real = TensorProto.FLOAT16 if style.half else TensorProto.FLOAT
    return [helper.make_tensor_value_info(name, real, ["batch", "new", *EMBEDDED[name]]) for name in style.embedded]


def build_onnx(style: Style) -> onnx.ModelProto:
    builder = Builder(style)
    builder.decoder()
    port, real = helper.make_tensor_value_info, TensorProto.FLOAT16 if style.half else TensorProto.FLOAT
    inputs = embedded_ports(style) or [port("input_ids", TensorProto.INT64, ["batch", "input_ids"])]
    inputs.append(port("attention_mask", TensorProto.INT64, ["batch", "attention_mask"]))
    if style.positions:
        inputs.append(port("position_ids", TensorProto.INT64, [*[3] * style.three_axes, "batch", "position_ids"]))
    if style.keeps_logits:
        inputs.append(port("num_logits_to_keep", TensorProto.INT64, []))
    outputs = [port("logits", TensorProto.FLOAT, ["batch", "rows", 301])]
    if style.hybrid is not None:
        shapes: list[list[str | int]] = [["batch", 96, 3], ["batch", 2, 16, 16]]
        inputs += map(port, state_names(style)[0], [real] * 2, shapes)
        outputs += map(port, state_names(style)[1], [real] * 2, shapes)
    for layer in range(style.hybrid is not None, 2):
        inputs += [port(name, real, ["batch", 2, "past", "width"]) for name in cache_names("past_key_values", layer)]
        outputs += [port(name, real, ["batch", 2, "total", "width"]) for name in cache_names("present", layer)]
    return builder.model(inputs, outputs)


def build_embedding(style: Style) -> onnx.ModelProto:
    """Its nodes and weights have the same names as others in the decoder."""
    builder = Builder(style)
    for name in style.embedded:
        rows = [builder.lookup(builder.matrix(301, 64)) for _ in range(np.prod(EMBEDDED[name]) // 64)]
        shaped = builder.op("Reshape", builder.op("Concat", *rows, axis=2), builder.constant([0, 0, *EMBEDDED[name]]))
        builder.op("Mul", shaped, builder.constant(3, builder.float), outputs=[name])
    tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "new"])
    return builder.model([tokens], embedded_ports(style))


def write_onnx(path: Path, style: Style) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(build_onnx(style), path, save_as_external_data=style.external, location=path.name + ".data")
    return path


def onnxruntime_logits(
    path: Path, prompt: list[int], generated: list[int], width: int, embedding: Path | None = None
) -> NDArray[Any]:
    """The row that chose each generated token. `width` is the size of a head."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                # Level 4 would let onnxruntime round activations to int8.
                attribute.i = 1
    session = onnxruntime.InferenceSession(model.SerializeToString())
    pasts = [port for port in session.get_inputs() if port.name.startswith("past")]
    shapes = [past.shape[1:] if re.search("conv|recurrent", past.name) else [past.shape[1], 0, width] for past in pasts]
    cache = [np.zeros([1, *shape], np.float16 if "16" in pasts[0].type else np.float32) for shape in shapes]
    wanted = ["logits"] + [re.sub("past(_key_values)?", "present", past.name) for past in pasts]
    embedder = onnxruntime.InferenceSession(embedding) if embedding else None
    three_axes = any(port.name == "position_ids" and len(port.shape) == 3 for port in session.get_inputs())
    rows = []
    for index, tokens in enumerate([prompt] + [[token] for token in generated[:-1]]):
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(prompt) + index), np.int64)}
        feeds["position_ids"] = np.arange(len(prompt) + index)[None, -len(tokens) :]
        if three_axes:
            feeds["position_ids"] = np.stack([feeds["position_ids"]] * 3)
        feeds |= {"use_cache_branch": np.array([index > 0]), "num_logits_to_keep": np.array(1)}
        if embedder:
            names = [port.name for port in embedder.get_outputs()]
            feeds.update(zip(names, embedder.run(names, {"input_ids": feeds["input_ids"]}), strict=True))
        feeds = {port.name: feeds[port.name] for port in session.get_inputs() if port.name in feeds}
        logits, *cache = session.run(wanted, feeds | {past.name: kv for past, kv in zip(pasts, cache, strict=True)})
        rows.append(logits[0, -1])
    return np.array(rows, np.float32)
