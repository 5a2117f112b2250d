"""Each engine, filled with the vectors and ready for queries.

With several `copies`, copy c has each vector's numbers rotated by c places, which makes them new vectors.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import faiss
import numpy as np
from numpy.typing import NDArray
from playwright.sync_api import BrowserContext

Vectors = NDArray[np.float32]
# The seconds that a query took, and the rows that it found.
Answer = tuple[float, list[int]]

# The module has started, so this gives its exports.
WASM_BYTES = "async () => (await (await import('/lanecast/wasm/vectors.js')).default()).memory.buffer.byteLength"


@dataclass
class Engine:
    """`ask` takes the numbers of some queries. The times are in seconds."""

    ask: Callable[[list[int]], list[Answer]]
    adding: float | None = None
    opening: float | None = None
    bytes: int | None = None


@contextmanager
def in_page(browser: BrowserContext, origin: str, name: str, storage: str = "f32", copies: int = 1) -> Iterator[Engine]:
    with browser.new_page() as page:
        page.goto(f"{origin}/page/vectors.html")
        script = page.evaluate_handle("import('./vectors.js')")
        job = {"name": name, "storage": storage, "copies": copies}
        adding = script.evaluate("(it, job) => it.fill(job)", job)
        engine = Engine(lambda chosen: script.evaluate("(it, chosen) => it.ask(chosen)", chosen), adding)
        if name == "lanecast":
            after_adding = page.workers[-1].evaluate(WASM_BYTES)
            engine.opening = script.evaluate("(it) => it.reopen()")
            engine.ask([0])
            engine.bytes = max(after_adding, page.workers[-1].evaluate(WASM_BYTES))
        yield engine


@contextmanager
def in_rust(program: str, data: Path, storage: str, copies: int = 1) -> Iterator[Engine]:
    """`native.rs` prints the other fields of an `Engine`, and then a line of answers for each line of queries."""
    with tempfile.TemporaryDirectory() as folder:
        job = {"folder": folder, "storage": storage, "copies": copies}
        job |= {name: str(data / name) for name in ["vectors", "queries"]}
        with subprocess.Popen(
            [program, json.dumps(job)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as it:

            def ask(chosen: list[int]) -> list[Answer]:
                assert it.stdout
                print(chosen, file=it.stdin, flush=True)
                return list(json.loads(it.stdout.readline()))

            assert it.stdout
            yield Engine(ask, **json.loads(it.stdout.readline()))


def timed(search: Callable[[Vectors], list[int]], queries: Vectors) -> Engine:
    def answer(query: Vectors) -> Answer:
        start = time.perf_counter()
        rows = search(query)
        return time.perf_counter() - start, rows

    return Engine(lambda chosen: [answer(queries[at]) for at in chosen])


@contextmanager
def in_faiss(vectors: Vectors, queries: Vectors) -> Iterator[Engine]:
    """On one thread, as the others are."""
    faiss.omp_set_num_threads(1)
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    yield timed(lambda query: list(index.search(query[None], 10)[1][0]), queries)
