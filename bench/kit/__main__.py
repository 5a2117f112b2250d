"""The stages of a kit that scripts/pack made, the most telling first."""

import os
import shutil
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from contextlib import suppress
from dataclasses import dataclass, field

from bench.options import ROOT, at_least
from bench.results import LANECAST, LANECAST_CUDA, LANECAST_WEB, LLAMA_CPP, ORT, ORT_CAPTURE, WLLAMA

LLAMA = ROOT.parent / "llama"
BROWSER = ROOT.parent / "browser"
HAS_CUDA = bool(shutil.which("nvidia-smi"))
NATIVE = [LANECAST, *[LANECAST_CUDA] * HAS_CUDA, *[LLAMA_CPP] * LLAMA.exists()]
WEB = [LANECAST_WEB, ORT, ORT_CAPTURE, WLLAMA]
# For a stage that is past its limit to report what it has.
GRACE_SECONDS = 15


@dataclass
class Stage:
    about: str
    seconds: int
    command: list[str]
    possible: bool = True
    variables: dict[str, str] = field(default_factory=dict)


def bench(engines: list[str], options: str = "", module: str = "bench") -> list[str]:
    usual = f"--shapes 1b --graphs --depths 0 --visits 0 {options} --engines"
    return [sys.executable, "-m", module, *usual.split(), *engines]


KERNELS = ["./kernel-tests", "kernel_tests::", "--include-ignored", "--skip", "three_thousand_cases", "--quiet"]
STAGES = {
    "check": Stage("every kernel and weight format against known answers", 300, ["./lanecast", "devices", "--check"]),
    "native": Stage("the 1B shape beside llama.cpp", 120, bench(NATIVE)),
    "browser": Stage("the 1B shape beside the browser's peers", 300, bench([LANECAST, *WEB]), BROWSER.exists()),
    "profile": Stage("the time of each kernel on the 1B shape", 90, bench(NATIVE, module="bench.profile")),
    "kernels": Stage("the kernel tests", 300, KERNELS),
    "cuda-kernels": Stage("the same on CUDA", 300, KERNELS, HAS_CUDA, {"LANECAST_TEST_CUDA": str(ROOT / "cuda")}),
    "graphs": Stage(
        "MiniLM, ResNet-50 and ViT in the browser",
        300,
        bench(WEB, "--shapes --graphs minilm resnet50 vit"),
        BROWSER.exists(),
    ),
    "start": Stage(
        "the first token of the 135M shape in the browser",
        300,
        bench(WEB, "--shapes 135m --depths --visits 2"),
        BROWSER.exists(),
    ),
    "training": Stage(
        "a step of LoRA training on the 1B shape beside a prefill",
        300,
        [sys.executable, "-m", "bench.training", "--shapes", "1b", "--backends", "vulkan", *["cuda"] * HAS_CUDA],
    ),
    "shapes": Stage("the 135M and 8B shapes beside llama.cpp", 300, bench(NATIVE, "--shapes 135m 8b")),
    "depths": Stage("the 1B shape after long prompts beside llama.cpp", 300, bench(NATIVE, "--depths 4096 32768")),
}


def environment() -> dict[str, str]:
    libraries = [str(ROOT / "loaders"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    own = {
        "LANECAST": str(ROOT / "lanecast"),
        "LANECAST_PACKAGE": str(ROOT / "pkg"),
        "LANECAST_CACHE": str(ROOT / "cache"),
        "LLAMA_BENCH": str(LLAMA / "start"),
        "CHROMIUM": str(BROWSER / "start"),
        "BENCH_NODE_MODULES": str(BROWSER / "node_modules"),
        "PYTHONUNBUFFERED": "1",
    }
    return own | os.environ | {"LD_LIBRARY_PATH": ":".join(libraries)}


def run(stage: Stage, options: list[str], seconds: int) -> str:
    """Gives how it ended."""
    if not stage.possible:
        return "cannot run: it needs the browser's archive, or CUDA"
    process = subprocess.Popen([*stage.command, *options], env=environment() | stage.variables, process_group=0)
    try:
        return f"failed with status {status}" if (status := process.wait(seconds)) else "done"
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds} s"
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main(arguments: list[str]) -> int:
    listing = [f"  {name:13} {stage.seconds:3} s  {stage.about}" for name, stage in STAGES.items()]
    parser = ArgumentParser(
        "run",
        usage="run [--limit SECONDS] [STAGE...] [-- OPTIONS]",
        description="Checks and times this machine's GPU. OPTIONS are added to each stage's command.",
        epilog="\n".join(["stages, and their limits:", *listing]),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all that can run here")
    parser.add_argument("--limit", type=at_least(1), metavar="SECONDS", help="for each stage")
    end = [*arguments, "--"].index("--")
    asked = parser.parse_args(arguments[:end])
    options = arguments[end + 1 :]
    if unknown := [name for name in asked.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; there are {', '.join(STAGES)}")

    endings = {}
    for name in asked.stages or [name for name, stage in STAGES.items() if stage.possible]:
        stage = STAGES[name]
        start = time.monotonic()
        print(f"\n== {name}: {stage.about}", flush=True)
        endings[name] = run(stage, options, asked.limit or stage.seconds), time.monotonic() - start
    print("\n== Stages", *(f"{name:13} {took:4.0f} s  {ending}" for name, (ending, took) in endings.items()), sep="\n")
    return any(ending != "done" for ending, _ in endings.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
