"""Counts the instructions of lanecast's kernels and llama.cpp's, as compiled for AMD's GPUs. See ../README.md."""

import re
import sys
import tempfile
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench import options
from bench.counts import cases
from bench.counts.assembly import Cost, cost
from bench.counts.compiler import FAMILIES, Compiler, Kernel
from bench.results import LANECAST, LLAMA_CPP, Problem

HEADINGS = ["Tokens", "Engine", "Kernel", "Per multiply-add", "Per weight", "Registers", "Waves", "Spilled"]
HEADINGS += ["Vector", "Multiply-adds", "Tile", "Shared", "Loads", "Waits", "Around"]
HEAVY = "matvec|matbatch|matmul|transposed|attention_(?!merge)|conv|mul_mat|flash_attn|indexer|sinkhorn"
# Steps of up to this many tokens are bound by reading the weights.
FEW_TOKENS = 8


def parse(arguments: list[str]) -> Namespace:
    about = "Prints what each kernel costs in a GPU's machine code, beside llama.cpp's. It needs no GPU."
    parser = ArgumentParser("scripts/counts", description=about, formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    known = [*cases.DECODERS, *cases.OPS, *cases.OTHERS, *cases.FORMATS]
    add("--cases", nargs="+", choices=known, default=cases.USUAL, metavar="CASE", help="or any format of GGUF")
    add("--gpus", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="to compile for")
    add("--engines", nargs="+", choices=[LANECAST, LLAMA_CPP], default=[LANECAST, LLAMA_CPP], help="to count")
    add("--tokens", nargs="+", type=options.at_least(1), default=[4, 512], help="steps besides that of one token")
    add("--kernels", type=re.compile, default=HEAVY, metavar="REGEX", help="the names to show")
    add("--keep", type=Path, metavar="FOLDER", help="for the machine code of each row")
    return parser.parse_args(arguments)


def new_kernels(compiler: Compiler, gpu: str, runs: list[cases.Run]) -> Iterator[tuple[cases.Run, Kernel, Cost]]:
    """Each under the shortest step that has it."""
    seen = set()
    for run in runs:
        for kernel in compiler.kernels(gpu, run.command):
            if (key := (kernel.name, cost(kernel.code))) not in seen:
                seen.add(key)
                yield run, kernel, key[1]


def row(run: cases.Run, name: str, it: Cost) -> list[str]:
    each = it.vector / it.multiply_adds if it.multiply_adds else None
    has_weights = run.tokens and run.tokens <= FEW_TOKENS and re.match("matvec|matbatch|mul_mat_vec", name)
    ratios = [each, each * run.tokens if each and run.tokens and has_weights else None]
    cells = [run.tokens or "", run.engine, name, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)]
    cells += [it.registers, it.waves, it.spilled, it.vector, it.multiply_adds, "×".join(map(str, it.tile))]
    return [str(cell) for cell in [*cells, it.shared, it.loads, it.waits, it.around]]


def table(rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    lines = [HEADINGS, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main(arguments: list[str]) -> None:
    own = parse(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        compiler = Compiler(Path(scratch))
        for gpu, case in product(own.gpus, own.cases):
            with tempfile.TemporaryDirectory() as folder:
                runs = cases.runs(case, own.tokens, options.parse([]), Path(folder))
                found = list(new_kernels(compiler, gpu, [run for run in runs if run.engine in own.engines]))
            rows: list[list[str]] = []
            for run, kernel, counted in found:
                if own.kernels.search(kernel.name):
                    rows.append(row(run, kernel.name, counted))
                    if own.keep:
                        own.keep.mkdir(parents=True, exist_ok=True)
                        (own.keep / f"{gpu}.{case}.{len(rows)}.{kernel.name}.s").write_text(kernel.code)
            print(f"## {case} on {gpu}\n\n{table(rows)}\n", flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Problem as problem:
        sys.exit(f"error: {problem}")
