"""Writes small, valid files of each format into FOLDER/gguf, /onnx, /safetensors, /npy and /vectors."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import onnx
from safetensors.numpy import save_file

from support.formats import LAYOUTS
from support.gguf_model import finish
from support.graphs import parse
from support.vectors import METRICS, STORAGES, Settings

GRAPH = """(float[n, 2] x, bool c) => (float[n, 2] y) {
    half = Constant <value = float16[2] {1, 2}> ()
    z = local.Twice <by = 2.0> (x)
    y = If (c) <then_branch = a () => (float[n, 2] t) { t = Add (z, w) },
                else_branch = b () => (float[n, 2] e) { e = Transpose <perm = [0, 1]> (z) }>
}"""
FUNCTION = (
    """<domain: "local", opset_import: ["": 23]> Twice <by> (x) => (y) { y = LeakyRelu <alpha: float = @by> (x) }"""
)


def write_ggufs(folder: Path) -> None:
    for name, (number, block, size) in LAYOUTS.items():
        writer = gguf.GGUFWriter(folder / name, "llama")
        writer.add_token_list(["a", "b"])
        writer.add_token_scores([0.0, 1.0])
        writer.add_uint16("split.count", 2 if name == "Q4_0" else 1)
        for tensor in "ab":
            writer.add_tensor(tensor, np.ones((2, size), np.int8), [2, block], number)  # type: ignore[arg-type]
        finish(writer)


def write_onnx(folder: Path) -> None:
    for index, dtype in enumerate([np.float32, np.float64, np.int8]):
        model = parse(GRAPH, functions=FUNCTION, w=np.ones((20 * index + 1, 2), dtype))
        if index == 2:
            onnx.external_data_helper.set_external_data(model.graph.initializer[0], "data", 3, 82)
        (folder / str(index)).write_bytes(model.SerializeToString())


def write_safetensors(folder: Path) -> None:
    save_file({"a": np.ones((2, 3), np.float32), "b": np.ones(5, np.float16)}, folder / "plain", {"format": "pt"})
    (folder / "index").write_text(json.dumps({"weight_map": {"a": "plain"}}))


def write_npy(folder: Path) -> None:
    for index, array in enumerate([np.ones((2, 3, 2), ">f4", order="F"), np.array(True), np.ones((0, 4), np.int64)]):
        np.save(folder / f"{index}.npy", array)


def write_vectors(folder: Path) -> None:
    for storage, metric in zip(STORAGES, METRICS, strict=True):
        settings = Settings(3, storage, metric)
        first, second = settings.put("a", [1, 2, 3]), settings.put("é", [0, -1, 0], '{"a":[1.5,"b",null]}', 2)
        (folder / storage).write_bytes(settings.file([first + second, first]))


def write_all(root: Path) -> None:
    for name, write in {
        "gguf": write_ggufs,
        "onnx": write_onnx,
        "safetensors": write_safetensors,
        "npy": write_npy,
        "vectors": write_vectors,
    }.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        write(root / name)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
