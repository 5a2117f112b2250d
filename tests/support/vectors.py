"""The files of a vector index as docs/vectors.md specifies them, and search by brute force. gguf does the rounding."""

import json
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

STORAGES = {"f32": gguf.GGMLQuantizationType.F32, "q8": gguf.GGMLQuantizationType.Q8_0}
STORAGES |= {"q4": gguf.GGMLQuantizationType.Q4_0}
METRICS = ["cosine", "dot", "euclidean"]
SNAPSHOT, CHANGE = 0, 1


class Stored(NamedTuple):
    vector: NDArray[np.float64]
    metadata: str


class Settings(NamedTuple):
    dimensions: int
    storage: str
    metric: str

    def codes(self, vector: ArrayLike) -> bytes:
        padding = 0 if self.storage == "f32" else -self.dimensions % 32
        padded = np.pad(np.asarray(vector, np.float32), (0, padding))
        return gguf.quants.quantize(padded, STORAGES[self.storage]).tobytes()

    def decode(self, codes: bytes) -> NDArray[np.float64]:
        values = gguf.quants.dequantize(np.frombuffer(codes, np.uint8), STORAGES[self.storage])
        return values[: self.dimensions].astype(np.float64)

    def rounded(self, vector: ArrayLike) -> NDArray[np.float64]:
        """What `add` stores: the direction that the codes have, and the length that the vector had."""
        values = self.decode(self.codes(vector))
        return values * float(np.linalg.norm(as_given(vector)) / np.linalg.norm(values))

    def put(self, name: str, vector: ArrayLike, metadata: str = "", scale: float = 1) -> bytes:
        text = metadata.encode()
        return head(1, name) + struct.pack("<I", len(text)) + text + struct.pack("<f", scale) + self.codes(vector)

    def file(self, blocks: Iterable[bytes], kind: int = SNAPSHOT, version: int = 1) -> bytes:
        choices = [list(STORAGES).index(self.storage), METRICS.index(self.metric), kind, 0]
        parts = [b"LANEVECS" + struct.pack("<II4B", version, self.dimensions, *choices)]
        parts += [struct.pack("<I", len(block)) + block for block in [*blocks, b""]]
        checksum = 0
        return b"".join(part + struct.pack("<I", checksum := zlib.crc32(part, checksum)) for part in parts)

    def hits(self, entries: dict[str, Stored], query: ArrayLike, k: int = 10) -> list[dict[str, Any]]:
        own = as_given(query)
        scores: dict[str, Callable[[NDArray[np.float64]], Any]] = {
            "cosine": lambda vector: vector @ own / np.linalg.norm(vector) / np.linalg.norm(own),
            "dot": lambda vector: vector @ own,
            "euclidean": lambda vector: np.linalg.norm(vector - own),
        }
        score = scores[self.metric]
        hits: list[dict[str, Any]] = [
            {"id": name, "score": float(score(vector))} | ({"metadata": json.loads(metadata)} if metadata else {})
            for name, (vector, metadata) in entries.items()
        ]
        return sorted(hits, key=lambda hit: hit["score"], reverse=self.metric != "euclidean")[:k]


def as_given(vector: ArrayLike) -> NDArray[np.float64]:
    """An index takes f32."""
    return np.asarray(vector, np.float32).astype(np.float64)


def head(tag: int, name: str) -> bytes:
    return struct.pack("<BH", tag, len(name.encode())) + name.encode()


def removal(name: str) -> bytes:
    return head(2, name)


def read(data: bytes, entries: dict[str, Stored]) -> Settings:
    """Applies a file to `entries`."""
    _, _, dimensions, storage, metric, kind, _ = struct.unpack_from("<8sII4B", data)
    settings = Settings(dimensions, list(STORAGES)[storage], METRICS[metric])
    blocks, at = [], 24
    while length := struct.unpack_from("<I", data, at)[0]:
        blocks.append(data[at + 4 : at + 4 + length])
        at += length + 8
    assert data == settings.file(blocks, kind)
    if kind == SNAPSHOT:
        entries.clear()
    row_bytes = len(settings.codes(np.zeros(dimensions)))
    for block in blocks:
        while block:
            tag, length = struct.unpack_from("<BH", block)
            name, block = block[3 : 3 + length].decode(), block[3 + length :]
            if tag == 2:
                entries.pop(name, None)
                continue
            [length] = struct.unpack_from("<I", block)
            metadata, scale, codes = struct.unpack_from(f"<{length}sf{row_bytes}s", block, 4)
            entries[name] = Stored(scale * settings.decode(codes), metadata.decode())
            block = block[8 + length + row_bytes :]
    return settings


def read_index(path: Path) -> dict[str, Stored]:
    """A commit that was being removed may have lost its file."""
    entries: dict[str, Stored] = {}
    for file in sorted(path.glob("vector-commits/*/vectors"), key=lambda file: int(file.parent.name)):
        read(file.read_bytes(), entries)
    return entries


def write_index(path: Path, first: int, commits: list[bytes]) -> None:
    for number, commit in enumerate(commits, first):
        (folder := path / f"vector-commits/{number}").mkdir(parents=True, exist_ok=True)
        (folder / "vectors").write_bytes(commit)
