"""The binary with the `cuda` feature, on the driver of src/cuda/emulator/, which runs its kernels on the host."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openai
import pytest

from support import llama
from support.cli import ROOT, TIMEOUT, Lanecast
from support.graphs import parse
from support.llama import TINY, random_weights
from support.node_cases import node_cases, surprises, verdict
from support.serve import Served
from support.training import assert_gradients

CUDA = ["--backend", "cuda"]
PROMPT = list(range(5, 45))


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def on(tmp_path, kernels):
    """A binary that finds these libraries, and an emulator with these settings."""

    def make(libraries=("driver", "nvrtc"), **settings):
        lanecast = Lanecast(tmp_path, os.environ["LANECAST_WITH_CUDA"])
        folders = [str(Path(os.environ["EMULATED_CUDA"], it)) for it in libraries]
        lanecast.backend = "auto"
        lanecast.env |= {
            "LD_LIBRARY_PATH": ":".join(folders),
            "LANECAST_CACHE": str(kernels),
            "CUDA_VISIBLE_DEVICES": "",
        }
        lanecast.env |= {f"EMULATED_{name.upper()}": str(value) for name, value in settings.items()}
        return lanecast

    return make


@pytest.mark.parametrize(("cache", "bound"), [("f32", 1e-4), ("f16", 2e-2)])
def test_logits_and_a_graph_for_each_decode_step(on, tiny, tmp_path, cache, bound):
    lanecast = on(log=tmp_path / "log")
    tokens, logits = lanecast.logits(tiny, PROMPT, 12, "--kv-cache", cache, *CUDA)
    want = llama.logits(TINY, random_weights(TINY), PROMPT + tokens[:-1])[-12:]
    assert llama.error(logits, want) < bound
    calls = (tmp_path / "log").read_text().split()
    assert calls.count("graph") >= 10
    assert "kernel" not in calls[calls.index("graph") :]


@pytest.mark.parametrize(("cache", "bound"), [("f32", 1e-3), ("f16", 2e-2)])
def test_gradients(on, cache, bound):
    assert_gradients(on(), "llama", "gguf", bound, "--kv-cache", cache, *CUDA)


def test_devices_and_auto_prefer_cuda(on, tiny):
    lanecast = on(gpus=2)
    assert lanecast.output("devices").splitlines()[:2] == [f"cuda: Emulated GPU {it}, subgroups" for it in range(2)]
    result = lanecast.json("bench", tiny, "--quantize", "q8_0", "-p", 32, "-n", 2, "--depth", 128, "--profile")
    assert result["backend"] == "cuda"
    for kind in ["matmul", "attention"]:
        assert any(kind in name and "matri" in name for name in result["prefill_kernels"])
    assert {it["kernel"] for it in result["profile"]["decode"]} == set(result["decode_kernels"])
    assert all(it["gpu_seconds"] > 0 for it in result["profile"]["decode"])
    older = on(architecture=75).json("inspect", tiny, "--quantize", "q8_0", *CUDA)
    assert not any("matri" in name for name in older["needs"]["prompt_kernels"])


def test_an_upload_larger_than_the_pinned_memory(on):
    table = np.random.RandomState(0).normal(0, 1, (7000, 1000)).astype(np.float32)
    model = parse("(int64[n] rows) => (float[n, 1000] y) { y = Gather (table, rows) }", table=table)
    rows = np.arange(0, 7000, 333)
    assert np.array_equal(on().graph(model, {"rows": rows}, *CUDA)[0], table[rows])


def test_the_server(on, tiny):
    lanecast, usual = on(), ["--kv-cache", "f32"]
    want = lanecast.json(
        "complete", tiny, "--prompt", "the", "--max-tokens", 5, "--temperature", 0, *usual, "--backend", "cpu"
    )
    with Served(lanecast, tiny, *usual, *CUDA) as served:
        create = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none").completions.create
        assert create(model="", prompt="the", max_tokens=5, temperature=0).choices[0].text == want["text"]


def test_kernels_are_cached_for_each_architecture_and_heal(on, tmp_path, kernels):
    model, feeds = parse("(float[3] x) => (float[3] y) { y = Neg (x) }"), {"x": np.float32([1, 2, 3])}
    on().graph(model, feeds, *CUDA)
    files = {file: file.read_bytes() for file in (kernels / "cuda/sm_90").iterdir()}
    without_compiler = on()
    without_compiler.env["PATH"] = ""
    assert without_compiler.graph(model, feeds, *CUDA)[0].tolist() == [-1, -2, -3]
    newest = max(files, key=lambda file: file.stat().st_mtime_ns)
    newest.write_bytes(files[newest][:-1])
    without_compiler.fails("GPU", "the kernel .*NVRTC_ERROR_COMPILATION", *on().graph_arguments(model, feeds), *CUDA)
    assert on().graph(model, feeds, *CUDA)[0].tolist() == [-1, -2, -3]
    assert len(newest.read_bytes()) == len(files[newest])


@pytest.mark.parametrize("name", ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll", "libnvrtc.so.12"])
def test_nvrtc_is_found_under_each_name_that_nvidia_gives_it(on, tmp_path, name):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / name).symlink_to(next(Path(os.environ["EMULATED_CUDA"], "nvrtc").glob("libnvrtc.so*")))
    assert on(["driver", tmp_path / "lib"]).output("devices").startswith("cuda: Emulated GPU")


def test_a_kernel_that_is_used_is_not_pruned(on, tmp_path):
    model, feeds = parse("(float[3] x) => (float[3] y) { y = Neg (x) }"), {"x": np.float32([1, 2, 3])}
    lanecast = on()
    lanecast.env["LANECAST_CACHE"] = str(tmp_path / "own")
    lanecast.graph(model, feeds, *CUDA)
    files, weeks_ago = list((tmp_path / "own/cuda/sm_90").iterdir()), time.time() - 20 * 86400
    for file in files:
        os.utime(file, (weeks_ago, weeks_ago))
    # So that the kernels of the test at start-up are used again too.
    shutil.rmtree(tmp_path / "own/tested")
    lanecast.graph(model, feeds, *CUDA)
    assert min(file.stat().st_mtime for file in files) > weeks_ago + 86400


def test_what_is_missing_is_named(lanecast, on, tiny):
    command, real = ["complete", tiny, "--prompt", "the", "--max-tokens", 1], os.environ["REAL_NVRTC"]
    lanecast.fails("NO_ADAPTER", "--features cuda", *command, *CUDA)
    for binary in [on([]), on(gpus=0)]:
        binary.fails("NO_ADAPTER", "no NVIDIA driver or GPU", *command, *CUDA)
        assert "CUDA" not in binary.run("devices").stderr
    for cause, binary in [
        ("NVRTC, .* not found.*pip install", on(["driver"])),
        ("CUDA 11, which is too old", on(driver=11080)),
        ("too old for NVRTC 13", on(["driver", real])),
        ("sm_61; install an older one", on(["driver", real], driver=13000, architecture=61)),
    ]:
        binary.fails("NO_ADAPTER", cause, *command, *CUDA)
    result = on(["driver"]).run(*command)
    assert result.returncode == 0
    assert "warning: going on without CUDA: NVRTC" in result.stderr


def test_a_full_gpu_and_a_fault(on, tiny):
    command = ["complete", tiny, "--tokens", "1,2,3", "--max-tokens", 50, "--ignore-eos", "--json", *CUDA]
    on(memory=1 << 20).fails("OUT_OF_MEMORY", "smaller", *command)
    on(launches=300).fails("DEVICE_LOST", "ILLEGAL_ADDRESS", *command)


@pytest.mark.full
@pytest.mark.parametrize("half", [0, 1])
def test_the_node_cases_of_onnx(on, half):
    lanecast, cases = on(), list(node_cases().items())[half::2]
    assert surprises({name: verdict(lanecast, case, case.model, case.feeds, "cuda") for name, case in cases}) == {}


@pytest.mark.full
def test_the_benchmark_runs_it_beside_vulkan(on):
    lanecast = on()
    command = [sys.executable, "-m", "bench", "--lanecast", lanecast.binary, "--engines", "lanecast", "lanecast-cuda"]
    command += ["--shapes", "tiny", "--graphs", "--depths", "0", "-p", "4", "-n", "1", "--runs", "1"]
    report = subprocess.check_output(command, cwd=ROOT, env=lanecast.env, text=True, timeout=TIMEOUT)
    for expected in ["| lanecast-cuda / lanecast |", "a token on cuda", "a token on vulkan"]:
        assert expected in report
