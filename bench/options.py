"""The command line."""

import os
import shutil
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.models.graphs import GRAPHS
from bench.models.llama import CONTEXT, SHAPES
from bench.results import ENGINES, LANECAST_CUDA

ROOT = Path(__file__).parents[1]
# Engines put a few tokens of their own before a prompt, or keep room after a reply.
SPARE_TOKENS = 8


@dataclass
class Options:
    shapes: list[str]
    graphs: list[str]
    engines: list[str]
    depths: list[int]
    prefill: int
    decode: int
    runs: int
    visits: int
    timeout: float
    json: Path | None
    lanecast: str
    package: Path
    llama_bench: str
    chromium: str
    node_modules: Path

    def prefill_at(self, depth: int) -> int:
        return 0 if depth else self.prefill

    def context_at(self, depth: int) -> int:
        return depth + max(self.prefill_at(depth), self.decode) + SPARE_TOKENS


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def parse(arguments: list[str]) -> Options:
    about = "Runs lanecast beside its peers, and prints a report in Markdown."
    parser = ArgumentParser("scripts/bench", description=about, formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="*", choices=SHAPES, default=["135m", "1b", "8b"], help="the Llamas")
    add("--graphs", nargs="*", choices=GRAPHS, default=list(GRAPHS), help="the other ONNX models")
    engines = [it for it in ENGINES if it != LANECAST_CUDA or shutil.which("nvidia-smi")]
    add("--engines", nargs="+", choices=ENGINES, default=engines, help="the last three are native")
    add("--depths", nargs="*", type=at_least(0), default=[0, 4096, 32_768], help="tokens cached before decoding")
    add("-p", "--prefill", type=at_least(4), default=512, help="tokens in the timed prompt")
    add("-n", "--decode", type=at_least(1), default=128, help="tokens to decode")
    add("--runs", type=at_least(1), default=5, help="samples for each figure")
    add("--visits", type=at_least(0), default=3, help="samples for the time to the first token")
    add("--timeout", type=at_least(1), default=600, help="seconds for one engine on one model at one depth")
    add("--json", type=Path, help="a file for the samples")

    browser = next(filter(shutil.which, ["chromium", "chromium-browser", "google-chrome"]), "chromium")
    for flag, variable, kind, default in [
        ("--lanecast", "LANECAST", str, ROOT / "target/release/lanecast"),
        ("--package", "LANECAST_PACKAGE", Path, ROOT / "pkg"),
        ("--llama-bench", "LLAMA_BENCH", str, "llama-bench"),
        ("--chromium", "CHROMIUM", str, browser),
        ("--node-modules", "BENCH_NODE_MODULES", Path, ROOT / "bench/node_modules"),
    ]:
        add(flag, type=kind, default=os.environ.get(variable) or str(default), help=f"or ${variable}", metavar="PATH")

    options = Options(**vars(parser.parse_args(arguments)))
    if any(options.context_at(depth) > CONTEXT for depth in options.depths):
        parser.error(f"the models have a context of {CONTEXT} tokens")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    return options
