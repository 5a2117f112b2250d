"""Times a step of LoRA training beside a prefill and beside PEFT, and prints the table of docs/adapters.md.

`scripts/bench training [OPTIONS]` builds what it needs first. The weights are random, in Q4_0, and PEFT's are in f32.
A step is one text, with a loss on each of its tokens, at rank 8 on all projections.
"""

import json
import os
import sys
import tempfile
from argparse import ArgumentParser
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from bench import machine, native, options
from bench.growth import PEAK
from bench.models.llama import SHAPES
from bench.models.llama_gguf import write_gguf
from bench.results import LANECAST, Problem

MOST_PREFILLS, MOST_MEGABYTES, LEAST_SPEED = 3.5, 600, 1.0


@dataclass
class Workload:
    lanecast: str
    shape: str
    tokens: int
    runs: int
    timeout: float

    def train(self, model: Path, backend: str) -> tuple[float, int]:
        """The seconds of a step, and the peak bytes: on the CPU the process's, and else the GPU's."""
        with tempfile.TemporaryDirectory() as folder:
            # It gets a start, a space and an end, of which the last is only a label.
            (data := Path(folder, "data.jsonl")).write_text(json.dumps({"text": "a" * (self.tokens - 2)}))
            command = [self.lanecast, "finetune", model, "--backend", backend, "--data", data, "--out", folder]
            command += ["--steps", self.runs + 1, "--json"]
            *lines, peak = native.execute([sys.executable, "-c", PEAK, *command], self.timeout).stdout.splitlines()
        _, _, *steps, end = map(json.loads, lines)
        if any(step["tokens"] != self.tokens for step in steps):
            raise Problem(f"a step had {steps[0]['tokens']} tokens")
        held = end["memory"]["peak_bytes"] if end["memory"] else 1024 * int(peak.split()[0])
        return median(step["seconds"] for step in steps), held

    def prefill(self, model: Path, backend: str) -> float:
        command = [self.lanecast, "bench", model, "--backend", backend, "-p", self.tokens, "-n", 1, "--json"]
        result = native.parse(native.execute([*command, "--runs", self.runs], self.timeout))
        return self.tokens / float(result["prefill_tokens_per_second"])

    def peft(self, python: str, backend: str) -> float:
        work = asdict(SHAPES[self.shape]) | {"tokens": self.tokens, "runs": self.runs, "device": backend}
        script = Path(__file__).with_name("peft_step.py")
        return float(median(native.parse(native.execute([python, "-P", script, json.dumps(work)], self.timeout))))


def row(work: Workload, model: Path, backend: str, python: str | None) -> str:
    step, peak = work.train(model, backend)
    prefills, spare = step / work.prefill(model, backend), (peak - model.stat().st_size) / 1e6
    peer = f"{work.peft(python, backend) / step:.2f}" if python and backend in ("cpu", "cuda") else ""
    return f"{work.tokens / step:,.1f} | {prefills:.2f} | {spare:.0f} MB | {peer}"


def main() -> int:
    parser = ArgumentParser("scripts/bench training", description=__doc__)
    found = options.parse([])
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["135m", "1b"])
    add("--backends", nargs="+", default=["cpu", *[native.BACKENDS[LANECAST]] * native.has_gpu(found)])
    add("--tokens", type=options.at_least(4), default=512)
    add("--runs", type=options.at_least(1), default=3, help="steps after the first")
    add("--peft", default=os.environ.get("REFERENCE_PYTHON"), metavar="PYTHON", help="one that has PEFT")
    own = parser.parse_args()
    print(f"{machine.hardware()}. {own.tokens} tokens.\n")
    print("| Shape | Backend | Tokens a second | A step, in prefills | Beside the weights | Speed beside PEFT |")
    print(f"|---|---|---|---|---|---|\n| Target | | | {MOST_PREFILLS} | {MOST_MEGABYTES} MB | {LEAST_SPEED} |")
    status = 0
    for shape in own.shapes:
        work = Workload(found.lanecast, shape, own.tokens, own.runs, found.timeout)
        with tempfile.TemporaryDirectory() as folder:
            model = write_gguf(SHAPES[shape], Path(folder, "model.gguf"))
            for backend in own.backends:
                try:
                    figures = row(work, model, backend, own.peft)
                except Problem as problem:
                    figures, status = f"{problem} | | |", 1
                print(f"| {shape} | {backend} | {figures} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
