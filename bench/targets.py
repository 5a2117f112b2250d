"""What lanecast aims for, and whether a run shows that it gets there."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bench.results import (
    LANECAST,
    LANECAST_CUDA,
    LANECAST_WEB,
    LLAMA_CPP,
    ORT,
    ORT_CAPTURE,
    WLLAMA,
    Case,
    Figure,
    Results,
)

RELATIONS: dict[str, Callable[[float, float], bool]] = {"≥": operator.ge, ">": operator.gt, "≤": operator.le}


class Reading(NamedTuple):
    case: Case
    value: float | None = None
    software: bool = False
    # A peer gave no figure, and may be faster than those that did.
    partial: bool = False


Reader = Callable[[Results], Iterator[Reading]]


@dataclass
class Target:
    name: str
    relation: str
    bound: float
    read: Reader

    def judge(self, reading: Reading) -> str:
        if reading.value is None or reading.software or reading.case.model == "tiny":
            return "unmeasured"
        if not RELATIONS[self.relation](reading.value, self.bound):
            return "missed"
        return "unmeasured" if reading.partial else "met"

    def verdict(self, results: Results) -> str:
        """A target is met only if it is in every case of the run."""
        judged = {self.judge(reading) for reading in self.read(results)}
        return "missed" if "missed" in judged else "met" if judged == {"met"} else "unmeasured"

    def worst(self, results: Results) -> Reading | None:
        readings = [reading for reading in self.read(results) if reading.value is not None]
        return (max if self.relation == "≤" else min)(readings, key=lambda it: it.value or 0, default=None)


def lowest(case: Case, figures: list[Figure | str | None]) -> Reading:
    known = [figure for figure in figures if isinstance(figure, Figure)]
    value = min((figure.spread.median for figure in known), default=None)
    return Reading(case, value, any(figure.software for figure in known), len(known) < len(figures))


def against(engine: str, peers: list[str], *workloads: str) -> Reader:
    """The ratio to the fastest of `peers`."""
    return lambda results: (
        lowest(case, [results.speedup(engine, case, peer) for peer in peers]) for case in results.cases(*workloads)
    )


def sampling(results: Results) -> Iterator[Reading]:
    for case in results.cases("sampled"):
        for engine in (LANECAST_WEB, LANECAST):
            yield lowest(case, [results.sampled_over_greedy(engine, case)])


def delayed(results: Results) -> Iterator[Reading]:
    return (lowest(case, [results.figure(LANECAST_WEB, case)]) for case in results.cases("delayed"))


def memory(results: Results) -> Iterator[Reading]:
    for result in results.all:
        if result.engine in (LANECAST_WEB, LANECAST) and "decode" in result.samples | result.problems:
            case = Case(result.model, "decode", result.depth)
            if used := result.memory:
                ratio = (used["peak_bytes"] - used["scratch_bytes"]) / (used["weight_bytes"] + used["cache_bytes"])
                yield Reading(case, ratio, result.software)
            else:
                yield Reading(case)


TARGETS = [
    Target("Chromium: decode / the faster default peer", "≥", 5, against(LANECAST_WEB, [ORT, WLLAMA], "decode")),
    Target("Chromium: prefill / the faster default peer", "≥", 1.5, against(LANECAST_WEB, [ORT, WLLAMA], "prefill")),
    Target("Chromium: Llamas / graph capture", ">", 1, against(LANECAST_WEB, [ORT_CAPTURE], "prefill", "decode")),
    Target("Decode in Chromium / native", "≥", 0.8, against(LANECAST_WEB, [LANECAST], "decode")),
    Target("Native: decode / llama.cpp", "≥", 1.2, against(LANECAST, [LLAMA_CPP], "decode")),
    Target("Native: prefill / llama.cpp", "≥", 0.8, against(LANECAST, [LLAMA_CPP], "prefill")),
    Target("CUDA: decode / llama.cpp", "≥", 1.3, against(LANECAST_CUDA, [LLAMA_CPP], "decode")),
    Target("CUDA: decode / native", "≥", 1, against(LANECAST_CUDA, [LANECAST], "decode")),
    Target("CUDA: prefill / llama.cpp", "≥", 1, against(LANECAST_CUDA, [LLAMA_CPP], "prefill")),
    Target("Sampled decode / greedy", "≥", 0.9, sampling),
    Target("MiniLM, ResNet-50 and ViT / onnxruntime-web", "≥", 1.3, against(LANECAST_WEB, [ORT], "inference")),
    Target("Tokens a second with slow readbacks", ">", 30, delayed),
    Target("Peak GPU memory less scratch / weights and cache", "≤", 1.1, memory),
]
