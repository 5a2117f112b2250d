"""Times the vector index beside sqlite-vec, Orama and faiss on real vectors, and prints two tables in Markdown."""

import os
import shutil
import tempfile
from argparse import ArgumentParser
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from playwright.sync_api import sync_playwright

from bench import machine, options
from bench.browser import PAGE, new_profile
from bench.server import serve
from bench.vectors import corpus
from bench.vectors.engines import Answer, Engine, Vectors, in_faiss, in_page, in_rust

VECTORS = 100_000
QUERIES = 1000
TURN = 10
# Of a vector of 384 numbers, with its scale.
STORED_BYTES = {"f32": 1540, "q8": 412, "q4": 220}

Starters = dict[str, AbstractContextManager[Engine]]


def in_turns(starters: Starters, queries: int) -> dict[str, tuple[Engine, list[Answer]]]:
    """So that whatever else the machine does slows them all alike."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(starter) for name, starter in starters.items()}
        answers: dict[str, list[Answer]] = {name: [] for name in engines}
        for first in range(0, queries, TURN):
            for name, engine in engines.items():
                answers[name] += engine.ask(list(range(first, first + TURN)))
        return {name: (engines[name], answers[name]) for name in engines}


def milliseconds(answers: list[Answer]) -> float:
    return 1000 * median(seconds for seconds, _ in answers)


def memory(engine: Engine, storage: str, count: int) -> str:
    return f"{engine.bytes / (count * STORED_BYTES[storage]):.2f}" if engine.bytes else ""


def best_rows(vectors: Vectors, queries: Vectors) -> list[set[int]]:
    exact = vectors.astype(np.float64)
    return [set(np.argpartition(exact @ -query, 10)[:10]) for query in queries]


def compare(starters: Starters, want: list[set[int]]) -> None:
    print("| Engine | Query | Recall@10 | Memory | Adding | Opening |\n|---|---|---|---|---|---|")
    for name, (engine, answers) in in_turns(starters, QUERIES).items():
        recall = np.mean([len(best & set(rows)) / 10 for best, (_, rows) in zip(want, answers, strict=True)])
        times = [f"{seconds:.2f} s" if seconds else "" for seconds in [engine.adding, engine.opening]]
        cells = [f"{milliseconds(answers):.1f} ms", f"{recall:.3f}", memory(engine, name.split()[-1], VECTORS), *times]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def grow(name: str, starters: Starters) -> None:
    (small, few), (large, many) = in_turns(starters, QUERIES // 5).values()
    cells = [f"{milliseconds(many):.0f} ms, {milliseconds(many) / milliseconds(few):.1f} times"]
    cells.append(memory(large, name.split()[-1], 10 * VECTORS))
    for before, after in [(small.adding, large.adding), (small.opening, large.opening)]:
        cells.append(f"{after:.1f} s, {after / before:.1f} times" if before and after else "")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = ArgumentParser("scripts/bench vectors", description=__doc__)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="WordNet's data files")
    parser.add_argument("--tables", nargs="+", choices=["peers", "million"], default=["peers", "million"])
    arguments = parser.parse_args()
    found = options.parse([])
    program = os.environ["BENCH_VECTORS"]
    embedded = corpus.load(arguments.wordnet, VECTORS + QUERIES, Path(os.environ["BENCH_CACHE"]))
    vectors, queries = np.split(embedded, [VECTORS])
    print(f"{machine.hardware()}; {machine.output(found.chromium, '--version')}\n")
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        vectors.tofile(data / "vectors")
        queries.tofile(data / "queries")
        origin = stack.enter_context(
            serve(page=PAGE, lanecast=found.package, peers=found.node_modules, data=data)
        ).origin
        launch = stack.enter_context(sync_playwright()).chromium.launch_persistent_context
        profile = stack.enter_context(new_profile())
        browser = stack.enter_context(launch(profile, executable_path=shutil.which(found.chromium)))

        def own(copies: int) -> Starters:
            pages = {f"In a page, {it}": in_page(browser, origin, "lanecast", it, copies) for it in STORED_BYTES}
            return pages | {f"In Rust, {it}": in_rust(program, data, it, copies) for it in STORED_BYTES}

        if "peers" in arguments.tables:
            peers = {f"{name} in a page": in_page(browser, origin, name) for name in ["sqlite-vec", "Orama"]}
            peers["faiss, flat"] = in_faiss(vectors, queries)
            compare(own(1) | peers, best_rows(vectors, queries))
        if "million" in arguments.tables:
            print("\n| A million vectors | Query | Memory | Adding | Opening |\n|---|---|---|---|---|")
            for name, small in own(1).items():
                grow(name, {"small": small, "large": own(10)[name]})


if __name__ == "__main__":
    main()
