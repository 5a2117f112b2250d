"""Prints the time of each of lanecast's kernels, natively, on the benchmark's Llamas and on DeepSeek V4's layers.

After scripts/build: python -m bench.profile [OPTIONS of scripts/bench]
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

from bench import native
from bench.models.llama import SHAPES
from bench.models.llama_gguf import write_gguf
from bench.models.others import write_deepseek4
from bench.options import parse
from bench.results import Problem

DEEPSEEK = "deepseek4"


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    status = 0
    engines = [engine for engine in options.engines if engine in native.BACKENDS]
    for shape in [*options.shapes, DEEPSEEK]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            model = write_deepseek4(path) if shape == DEEPSEEK else write_gguf(SHAPES[shape], path)
            for engine, depth in product(engines, options.depths):
                print(f"{engine}, {shape}, depth {depth}")
                command = [*native.bench(engine, options, model, depth), "-p", options.prefill_at(depth), "--profile"]
                try:
                    print(native.execute(command, options.timeout).stdout)
                except Problem as problem:
                    print(problem)
                    status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
