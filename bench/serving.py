"""Measures what spares a model readings of its weights: speculation, stored prefixes and batching.

After scripts/build: python -m bench.serving [MODEL ...] [--only PART ...] [--backend NAME] [--quantize FORMAT]
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import Request, urlopen

from bench import browser, native, options
from bench.models.llama import SHAPES
from bench.models.llama_gguf import write_gguf
from bench.options import Options
from bench.prompts import EDITS, OPEN_ENDED, document

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
PARTS = ["speculation", "prefix", "batch", "readbacks"]
REPLY_TOKENS = 128
PREFIX_TOKENS = 4000
DELAY_MS = 100


@dataclass
class Reply:
    text: str
    tokens: int
    accepted: int
    first_token_seconds: float
    decode_seconds: float


@dataclass
class Client:
    url: str

    def open(self, path: str, body: dict[str, Any]) -> Any:
        return urlopen(
            Request(f"{self.url}/v1/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"})
        )

    def ask(self, messages: list[dict[str, str]], **fields: Any) -> Reply:
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **fields}
        start = time.perf_counter()
        with self.open("chat/completions", body) as events:
            chunks = [(time.perf_counter(), json.loads(line[6:])) for line in events if line.startswith(b"data: {")]
        text = "".join(choice["delta"].get("content") or "" for _, it in chunks for choice in it["choices"])
        (first, _), (last, end) = chunks[0], chunks[-1]
        accepted = end.get("draft", {}).get("accepted", 0)
        return Reply(text, end["usage"]["completion_tokens"], accepted, first - start, last - first)


@contextmanager
def serving(found: Options, model: str, flags: list[str]) -> Iterator[Client]:
    command = [str(found.lanecast), "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://[\d.:]+", line) for line in server.stderr or [])
            yield Client(next(address[0] for address in addresses if address))
        finally:
            server.terminate()


def speculation(found: Options, model: str, flags: list[str]) -> None:
    """Each prompt goes to the two servers in turn, so that a machine's moods touch both alike."""
    with ExitStack() as stack:
        clients = [stack.enter_context(serving(found, model, [*flags, "--draft", it])) for it in ("off", "auto")]
        for kind, prompts, sampling in [("edits", EDITS, {"temperature": 0}), ("open-ended", OPEN_ENDED, {"seed": 1})]:
            runs = [
                [
                    [it.ask([{"role": "user", "content": text}], max_tokens=REPLY_TOKENS, **sampling) for it in clients]
                    for text in prompts.values()
                ]
                for _ in range(found.runs)
            ]
            for name, pairs in zip(prompts, zip(*runs, strict=True), strict=True):
                print(f"  {name}: {summary([[pair] for pair in pairs])}")
            print(f"{model}, {kind}: {summary(runs)}")


def summary(runs: list[list[list[Reply]]]) -> str:
    """Of runs of pairs, each a plain reply and a drafted one. The prompt's last step gives the first token."""

    def rate(pairs: list[list[Reply]], side: int) -> float:
        return sum(it[side].tokens - 1 for it in pairs) / sum(it[side].decode_seconds for it in pairs)

    pairs = [pair for run in runs for pair in run]
    tokens = sum(drafted.tokens for _, drafted in pairs)
    per_reading = tokens / (tokens - sum(drafted.accepted for _, drafted in pairs))
    ratios = [rate(run, 1) / rate(run, 0) for run in runs]
    return (
        f"{per_reading:.2f} tokens a reading; {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times the "
        f"plain {median(rate(run, 0) for run in runs):.1f} tokens a second; "
        f"{sum(plain.text == drafted.text for plain, drafted in pairs)} of {len(pairs)} replies equal"
    )


def prefix(found: Options, model: str, flags: list[str]) -> None:
    """One server computes and stores the prefix, and each later one reads it."""
    system = [{"role": "system", "content": document(PREFIX_TOKENS)}]
    messages = [*system, {"role": "user", "content": "What is in crate 12?"}]
    # A client of its own, so that no earlier run's prefix is found.
    client = {"user": os.urandom(8).hex()}
    with serving(found, model, flags) as first:
        computed = first.ask(messages, max_tokens=8, temperature=0, **client)
        stored = json.load(first.open("prefill", {"messages": system, "store": True, **client}))
    restored = []
    for _ in range(found.runs):
        with serving(found, model, flags) as later:
            restored.append(later.ask(messages, max_tokens=8, temperature=0, **client))
    seconds = median(it.first_token_seconds for it in restored)
    print(
        f"{model}, first token after {stored['prompt_tokens']} tokens: {computed.first_token_seconds:.1f} s computed, "
        f"{seconds:.2f} s stored, {computed.first_token_seconds / seconds:.0f} times sooner; "
        f"{sum(it.text == computed.text for it in restored)} of {len(restored)} replies equal"
    )


def batch(found: Options, model: str, flags: list[str]) -> None:
    command = [found.lanecast, "bench", model, *flags, "-p", 0, "-n", 32, "--sequences", 8, "--runs", found.runs]
    result = native.parse(native.execute([*command, "--json"], found.timeout))
    own = result["batch"]
    ratio = own["decode_tokens_per_second"] / result["decode_tokens_per_second"]
    counts = f"; {own['dispatches_per_step']} dispatches a step against {own['dispatches_per_step_of_one']}"
    print(
        f"{model} on {result['adapter']}, 8 sequences against one: {ratio:.2f} times the tokens a second"
        + (counts if result["backend"] != "cpu" else "")
    )


def readbacks(found: Options, model: Path | None) -> None:
    """In Chromium, on a GGUF, or else on random weights so small that the delay is all that counts."""
    has_gpu = native.has_gpu(found)
    with tempfile.TemporaryDirectory() as folder, browser.chromium(found, Path(folder), has_gpu) as chromium:
        own = Path(folder, "model.gguf")
        own.symlink_to(model.resolve()) if model else write_gguf(SHAPES["tiny"], own)
        job = {"module": "lanecast", "task": "constrained", "url": f"{chromium.origin}/models/{own.name}"}
        workload = {"context": 1024, "decode": REPLY_TOKENS, "delay": DELAY_MS, "runs": found.runs}
        rates = {name: median(it) for name, it in chromium.run(job | workload)["samples"].items()}
    ratios = ", ".join(f"{name} {rate / rates['neither']:.2f}" for name, rate in rates.items() if name != "neither")
    print(f"Readbacks {DELAY_MS} ms late, against {rates['neither']:.1f} tokens a second with neither: {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--runs", default="3")
    parser.add_argument("--page-model", type=Path, help="the GGUF for the late readbacks")
    arguments, others = parser.parse_known_args()
    found = options.parse([*others, "--runs", arguments.runs])
    flags = ["--backend", arguments.backend, "--quantize", arguments.quantize]
    with tempfile.TemporaryDirectory() as cache:
        # The stored prefixes must not stay in the user's cache.
        os.environ["LANECAST_CACHE"] = cache
        for model in arguments.models:
            for part in (it for it in (speculation, prefix, batch) if it.__name__ in arguments.only):
                part(found, model, flags)
    if "readbacks" in arguments.only:
        readbacks(found, arguments.page_model)


if __name__ == "__main__":
    main()
