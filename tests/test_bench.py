"""What `bench` and `devices` report. Speed itself is not tested."""

import gguf
import numpy as np
import pytest

from support.cli import gpu
from support.gguf_model import write_gguf
from support.graphs import parse
from support.llama import WIDE, random_weights
from support.onnx_model import Style, write_onnx

SHORT = ["-p", 20, "-n", 3]


@pytest.mark.parametrize("baseline", [False, True])
def test_the_kernels_that_run(lanecast, tmp_path, baseline):
    model = write_gguf(tmp_path / "model.gguf", WIDE, random_weights(WIDE), "Q4_0")
    result = lanecast.json("bench", model, "-p", 40, "-n", 3, "--depth", 5, *["--baseline"] * baseline)
    adapters = [(device["adapter"], device["backend"]) for device in lanecast.json("devices")]
    assert result["backend"] == gpu()
    assert (result["adapter"], result["backend"]) in adapters[:-1]
    assert min(result["prefill_tokens_per_second"], result["decode_tokens_per_second"]) > 0

    reducing = {"norm": 1, "add_norm": 4, "attention_vector": 2, "sample_peaks": 1, "sample": 1}
    decode = {name + ".subgroups" * (not baseline): count for name, count in reducing.items()}
    decode |= {"matvec.q4_0.rotated": 2, "matvec.q4_0": 5, "matvec.gated.q4_0": 2}
    assert result["decode_kernels"] == decode | {"gather.q4_0": 1, "attention_merge": 2}
    assert result["dispatches_per_token"] == 2 * 8 + 5
    # After the last attention only the last token goes on, so the products there are vectors too.
    tiled = {name: count for name, count in result["prefill_kernels"].items() if "matmul" in name or "tile" in name}
    matmul = "matmul" if baseline else "matmul.int8"
    assert tiled == {f"{matmul}.q4_0": 4, f"{matmul}.gated.q4_0": 1, "attention_tile": 2}


def test_the_mix_of_q4_k_m_is_fused_all_the_same(lanecast, tmp_path):
    # The embedding, the values and the down projections are Q6_K.
    formats = "Q6_K,Q4_K,Q4_K,Q6_K,Q4_K,Q4_K,Q4_K,Q6_K,F32"
    model = write_gguf(tmp_path / "model.gguf", WIDE, random_weights(WIDE), formats)
    assert lanecast.json("bench", model, *SHORT)["dispatches_per_token"] == 2 * 8 + 5


@pytest.mark.parametrize("packed_qkv", [False, True])
def test_a_bare_onnx_file_runs_as_the_same_few_kernels(lanecast, tmp_path, packed_qkv):
    model = write_onnx(tmp_path / "model.onnx", Style(packed_qkv=packed_qkv))
    assert lanecast.json("bench", model, *SHORT)["dispatches_per_token"] == 2 * 8 + 5
    assert lanecast.json("bench", model, *SHORT, "--disable-pass", "all")["dispatches_per_token"] > 2 * 20
    assert "21 a token" in lanecast.output("bench", model, *SHORT)
    run = ["complete", model, "--tokens", "1,2", "--max-tokens", 3, "--seed", 1]
    assert lanecast.output(*run).strip() == str(lanecast.json(*run)["tokens"]).replace(" ", "")


def test_the_cpu_is_a_device_with_no_dispatches(lanecast, tiny):
    assert lanecast.output("devices").splitlines()[-1] == "cpu: CPU"
    result = lanecast.json("bench", tiny, *SHORT, "--backend", "cpu")
    assert (result["backend"], result["dispatches_per_token"]) == ("cpu", 0)


def test_a_token_reads_each_weight_and_the_cache_once(lanecast, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", WIDE, random_weights(WIDE), "Q4_0")
    result = lanecast.json("bench", model, "-p", 20, "-n", 1, "--depth", 130, "--runs", 3, "--sampled", "--profile")
    assert sorted(result["prefill_runs"])[1] == result["prefill_tokens_per_second"]
    assert len(result["decode_runs"]) == 3

    weights = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(model).tensors)
    cache = 131 * WIDE["num_hidden_layers"] * 2 * WIDE["num_key_value_heads"] * WIDE["head_dim"] * 2
    kernels, bandwidth = result["profile"]["decode"], result["profile"]["bandwidth_bytes_per_second"]
    # The rest is activations, which count for more in so narrow a model than in a real one.
    assert weights + cache < sum(kernel["bytes"] for kernel in kernels) < 1.1 * (weights + cache)
    assert {kernel["kernel"]: kernel["dispatches"] for kernel in kernels} == result["decode_kernels"]
    times = [kernel["gpu_seconds"] for kernel in kernels]
    assert times == sorted(times, reverse=True)
    assert kernels[0]["bandwidth_share"] == pytest.approx(kernels[0]["bytes"] / times[0] / bandwidth)
    prefill = {kernel["kernel"] for kernel in result["profile"]["prefill"]}
    assert "attention_tile" in prefill
    # One sequence needs no shaders for batches, so its prompt's last position takes those of a decode step.
    assert {"matvec.q4_0", "matvec.gated.q4_0"} <= prefill

    memory = result["memory"]
    # The penalties keep each token's id, and a buffer has whole multiples of 16 bytes.
    assert memory["cache_bytes"] == cache // 131 * 150 + 4 * 152
    assert memory["peak_bytes"] - memory["scratch_bytes"] <= 1.1 * (memory["weight_bytes"] + memory["cache_bytes"])
    assert result["tuning"]["measured"] != result["software"]


def test_the_profile_of_any_graph_and_what_has_none(lanecast, tiny):
    graph = parse("(float[300, 7] x) => (float[300, 7] y) { y = Softmax (x) }", 13)
    run = lanecast.graph_arguments(graph, {"x": np.ones((300, 7), np.float32)})
    *_, heading, row = lanecast.output(*run, "--profile").splitlines()
    assert heading.endswith("one run")
    assert row.split()[1:5] == ["100.0%", "1", "300", f"{2 * 300 * 7 * 4 / 1e6:.3f}"]
    for option in [["--baseline"], ["--backend", "cpu"]]:
        lanecast.fails("INVALID_ARGUMENT", "timestamp queries", "bench", tiny, *SHORT, "--profile", *option)
