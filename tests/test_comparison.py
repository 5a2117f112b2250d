"""The comparison with peers in bench/: its arithmetic, its proofs and its models. Speed itself is not tested."""

import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from bench import proof
from bench.models import builder
from bench.models.graphs import write_graph
from bench.models.llama import SHAPES
from bench.models.llama_gguf import write_gguf
from bench.models.llama_onnx import write_capturable, write_onnx
from bench.native import execute, vulkan_bytes
from bench.report import Setting, report
from bench.results import LANECAST, LANECAST_WEB, LLAMA_CPP, ORT, ORT_CAPTURE, WLLAMA, Case, Problem, Result, Results
from bench.targets import TARGETS
from bench.web import require_agreement
from support.cli import ROOT, TIMEOUT
from support.graphs import reference, relative_error
from support.onnx_model import onnxruntime_logits

# Lines from llama.cpp b9222, wllama 3.13 and onnxruntime-web 1.31.
VULKAN_LOG = """
load_tensors: offloaded 3/3 layers to GPU
load_tensors:   CPU_Mapped model buffer size =     0.04 MiB
load_tensors:      Vulkan0 model buffer size =     0.20 MiB
llama_kv_cache:    Vulkan0 KV buffer size =     0.12 MiB
sched_reserve:    Vulkan0 compute buffer size =     0.04 MiB
sched_reserve: Vulkan_Host compute buffer size =     0.02 MiB
llama_kv_cache:    Vulkan0 KV buffer size =     0.12 MiB
sched_reserve:    Vulkan0 compute buffer size =     0.01 MiB
"""
PARTLY_VULKAN_LOG = """
load_tensors: offloaded 1/3 layers to GPU
load_tensors:      Vulkan0 model buffer size =     0.04 MiB
"""
CPU_LOG = """
ggml_vulkan: No devices found.
load_tensors:   CPU_Mapped model buffer size =     0.20 MiB
"""
WLLAMA_LOG = """
load_tensors: offloaded 3/3 layers to GPU
load_tensors:       WebGPU model buffer size =     0.20 MiB
"""
ALL_PLACED = "VerifyEachNodeIsAssignedToAnEp]  All nodes placed on [WebGpuExecutionProvider]. Number of nodes: 17"
CAPTURED = "This session will use the graph capture feature as requested by the user with WebGpuExecutionProvider."
SHAPES_ON_CPU = """
VerifyEachNodeIsAssignedToAnEp]  Node(s) placed on [WebGpuExecutionProvider]. Number of nodes: 18
VerifyEachNodeIsAssignedToAnEp]   MatMulNBits (node6)
VerifyEachNodeIsAssignedToAnEp]  Node(s) placed on [CPUExecutionProvider]. Number of nodes: 4
VerifyEachNodeIsAssignedToAnEp]   Shape (node0)
"""


def measured(engine, model="1b", **samples):
    return Result(engine, model, samples=samples)


def failed(engine, why, model="1b"):
    return Result(engine, model, problems={"decode": why})


def verdict(name, *results):
    return next(target for target in TARGETS if target.name.startswith(name)).verdict(Results(list(results)))


def text_of(*results):
    return report(Setting("scripts/bench", "2000-01-01", "a machine", {}), Results(list(results)))


def test_a_ratio_is_of_medians_and_its_range_covers_all_pairs():
    ours, theirs = measured(LANECAST, decode=[90, 300, 100]), measured(LLAMA_CPP, decode=[50, 60, 20])
    assert "| 1b, greedy decode | 2.00 (1.50 to 15.0) |" in text_of(ours, theirs)
    assert "| 1b, greedy decode | tokens/s | 100 (90.0 to 300) | 50.0 (20.0 to 60.0) |" in text_of(ours, theirs)


def test_a_shorter_time_is_a_higher_ratio():
    results = Results([measured(LANECAST_WEB, "vit", inference=[10, 20]), measured(ORT, "vit", inference=[30, 60])])
    assert results.speedup(LANECAST_WEB, Case("vit", "inference"), ORT).spread == (3, 1.5, 6)


def test_a_problem_takes_the_place_of_a_ratio_and_stays_text():
    text = text_of(measured(LANECAST_WEB, decode=[9]), failed(WLLAMA, "failed: a|b\n<img> [c](d)\x1b"))
    assert "| 1b, greedy decode | wllama: failed |" in text
    assert r"| failed: a\|b \<img\> \[c\](d) |" in text


@pytest.mark.parametrize(
    ("ort", "wllama", "expected"),
    [(100, 10, "met"), (101, 10, "missed"), (10, 101, "missed"), (10, None, "unmeasured"), (101, None, "missed")],
)
def test_the_faster_peer_counts_and_a_missing_one_may_be_faster(ort, wllama, expected):
    other = measured(WLLAMA, decode=[wllama]) if wllama else failed(WLLAMA, "timed out")
    results = measured(LANECAST_WEB, decode=[500]), measured(ORT, decode=[ort]), other
    assert verdict("Chromium: decode", *results) == expected


def test_a_target_must_be_met_in_every_case():
    met = measured(LANECAST, decode=[120]), measured(LLAMA_CPP, decode=[100])
    ours = measured(LANECAST, "8b", decode=[119])
    assert verdict("Native: decode", *met) == "met"
    assert verdict("Native: prefill", *met) == "unmeasured"
    assert verdict("Native: decode", *met, ours, measured(LLAMA_CPP, "8b", decode=[100])) == "missed"
    assert verdict("Native: decode", *met, ours, failed(LLAMA_CPP, "failed", "8b")) == "unmeasured"


def test_a_tie_is_not_ahead():
    peer = measured(ORT_CAPTURE, decode=[100])
    assert verdict("Chromium: Llamas", measured(LANECAST_WEB, decode=[100]), peer) == "missed"
    assert verdict("Chromium: Llamas", measured(LANECAST_WEB, decode=[101]), peer) == "met"


@pytest.mark.parametrize(("sampled", "late", "peak", "expected"), [(90, 31, 160, "met"), (89, 30, 161, "missed")])
def test_the_targets_that_need_no_peer(sampled, late, peak, expected):
    results = [measured(engine, decode=[100], sampled=[sampled], delayed=[late]) for engine in (LANECAST_WEB, LANECAST)]
    for result in results:
        result.memory = {"peak_bytes": peak, "scratch_bytes": 50, "weight_bytes": 70, "cache_bytes": 30}
    assert [verdict(name, *results) for name in ("Sampled", "Tokens a second", "Peak")] == [expected] * 3


def test_neither_a_software_adapter_nor_the_tiny_shape_meets_a_target():
    results = measured(LANECAST, decode=[900]), measured(LLAMA_CPP, decode=[100])
    assert "not GPU speed" not in text_of(*results)
    results[1].software = True
    assert "not GPU speed" in text_of(*results)
    assert verdict("Native: decode", *results) == "unmeasured"
    tiny = measured(LANECAST, "tiny", decode=[900]), measured(LLAMA_CPP, "tiny", decode=[100])
    assert verdict("Native: decode", *tiny) == "unmeasured"


@pytest.mark.parametrize("wrong", [[1, 2.5], [1, None], [1]])
def test_a_time_counts_only_if_the_outputs_agree(wrong):
    def kept(*outputs):
        results = [measured(engine, "vit", inference=[1]) for engine in (LANECAST_WEB, ORT, ORT_CAPTURE)]
        for result, output in zip(results, outputs, strict=True):
            result.output = output
        require_agreement(results)
        return [bool(result.samples) for result in results]

    assert kept([1, 2], [1, 2.001], wrong) == [True, True, False]
    assert kept(wrong, [1, 2], [1, 2]) == [False] * 3


def test_logs_that_prove_gpu_use():
    assert proof.offloaded(VULKAN_LOG, "Vulkan") == proof.offloaded(WLLAMA_LOG, "WebGPU")
    assert proof.placed(ALL_PLACED) == "17 of 17 nodes on WebGPU"
    assert proof.placed(SHAPES_ON_CPU) == "18 of 22 nodes on WebGPU"
    assert vulkan_bytes(VULKAN_LOG) == round((0.20 + 0.12 + 0.04) * 2**20)


@pytest.mark.parametrize(
    ("check", "arguments", "cause"),
    [
        (proof.offloaded, (CPU_LOG, "Vulkan"), "no layers"),
        (proof.offloaded, (PARTLY_VULKAN_LOG, "Vulkan"), "1/3 layers"),
        (proof.offloaded, (WLLAMA_LOG, "Vulkan"), "no weights on Vulkan"),
        (proof.placed, (ALL_PLACED.replace("WebGpu", "CPU"),), "no nodes"),
        (proof.placed, (SHAPES_ON_CPU.replace("Shape", "MatMulNBits"),), "MatMulNBits on CPU"),
        (proof.dispatched, (7, 8), "7 compute dispatches"),
    ],
)
def test_what_proves_nothing(check, arguments, cause):
    with pytest.raises(Problem, match=f"no proof of GPU use: .*{cause}"):
        check(*arguments)


def test_graph_capture_must_show_in_the_log():
    assert proof.captured(CAPTURED) == "graph capture on"
    with pytest.raises(Problem, match="no proof of graph capture"):
        proof.captured(f"config_options: {{   enableGraphCapture: true }}\n{ALL_PLACED}")


def test_a_program_that_fails_hangs_or_is_missing_is_a_problem(tmp_path):
    with pytest.raises(Problem, match="failed: status 1, no memory"):
        execute([sys.executable, "-c", "exit('no memory')"], 60)
    with pytest.raises(Problem, match="timed out"):
        execute([sys.executable, "-c", "import time; time.sleep(600)"], 0.1)
    with pytest.raises(Problem, match="failed: absent: No such file"):
        execute([tmp_path / "absent"], 60)


def test_the_llama_is_the_same_in_both_formats(lanecast, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "SHARD_BYTES", 100_000)
    tiny, prompt = SHAPES["tiny"], [1, 300, 7, 511, 42]
    files = write_gguf(tiny, tmp_path / "model.gguf"), write_onnx(tiny, tmp_path / "model.onnx", half=False)
    assert len(builder.shards(tmp_path)) > 2
    for file in files:
        tokens, logits = lanecast.logits(file, prompt, 3, "--kv-cache", "f32", "--context", 64)
        assert relative_error(logits, onnxruntime_logits(files[1], prompt, tokens, tiny.head)) < 1e-4
    # The page counts on this to give wllama a prompt of a known length.
    assert len(lanecast.json("tokenize", files[0], "--text", "a" * 30)) == 31


@pytest.mark.parametrize("half", [False, True])
def test_the_decoder_for_graph_capture_computes_the_same(tmp_path, half):
    tiny, ids = SHAPES["tiny"], np.array([[5, 400, 9]])
    model = write_onnx(tiny, tmp_path / "model.onnx", half)
    empty = np.zeros((1, tiny.kv_heads, 0, tiny.head), np.float16 if half else np.float32)
    pasts = {port.name: empty for port in onnx.load(model).graph.input[2:]}
    want = reference(model, pasts | {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    feeds = {"input_ids": np.int32(ids), "last_position": np.int32([2]), "total_length": np.int32([3])}
    got = reference(write_capturable(model, tmp_path / "capturable.onnx"), pasts | feeds)[0]
    assert 0.1 < want.std() < 10
    np.testing.assert_array_equal(got, want)


@pytest.mark.full
@pytest.mark.parametrize(("name", "millions"), [("minilm", 22.4), ("resnet50", 25.5), ("vit", 86.6)])
def test_the_graphs_are_as_large_as_their_namesakes_and_give_finite_outputs(tmp_path, name, millions):
    model = write_graph(name, tmp_path / "model.onnx")
    graph = onnx.load(model, load_external_data=False).graph
    assert round(sum(np.prod(tensor.dims) for tensor in graph.initializer) / 1e6, 1) == millions
    ones = np.ones((1, 128), np.int64) if name == "minilm" else np.ones((1, 3, 224, 224), np.float32)
    assert 0.01 < reference(model, {port.name: ones for port in graph.input})[0].std() < 100


@pytest.mark.full
def test_the_whole_command(tmp_path):
    short = shlex.split("--shapes tiny --graphs --depths 0 16 -p 8 -n 2 --runs 2 --visits 1 --json")
    command = [sys.executable, "-m", "bench", *short, tmp_path / "samples.json"]
    text = subprocess.check_output(command, cwd=ROOT, text=True, timeout=TIMEOUT)
    saved = json.loads((tmp_path / "samples.json").read_text())
    results = [Result(**row) for row in saved.pop("results")]
    assert text.strip() == report(Setting(**saved), Results(results))
    assert len(results) == 6 * 2 + 1 + 3
    for result in results:
        if result.engine == WLLAMA and not saved["f16"]:
            # Without f16 it computes on the CPU, and says nothing.
            assert (result.samples, {it[:19] for it in result.problems.values()}) == ({}, {"no proof of GPU use"})
        else:
            assert set(result.problems.values()) <= {"has no sampler"}
            assert {len(samples) for samples in result.samples.values()} == {1 if "cold" in result.samples else 2}
    assert "| met |" not in text
