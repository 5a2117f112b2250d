"""What `bench` and `devices` report. Speed itself is not tested."""

import pytest

from support.gguf_model import write_gguf
from support.llama import WIDE, random_weights
from support.onnx_model import Style, write_onnx

SHORT = ["-p", 20, "-n", 3]


@pytest.mark.parametrize("baseline", [False, True])
def test_the_kernels_that_run(lanecast, tmp_path, baseline):
    model = write_gguf(tmp_path / "model.gguf", WIDE, random_weights(WIDE), "Q4_0")
    result = lanecast.json("bench", model, *SHORT, "--depth", 5, *["--baseline"] * baseline)
    adapters = [(device["adapter"], device["backend"]) for device in lanecast.json("devices")]
    assert (result["adapter"], result["backend"]) in adapters[:-1]
    assert min(result["prefill_tokens_per_second"], result["decode_tokens_per_second"]) > 0

    reducing = {"norm": 1, "add_norm": 4, "matvec.q4_0": 7, "matvec.gated.q4_0": 2, "attention_vector": 2}
    reducing |= {"sample_peaks": 1, "sample": 1}
    decode = {name + ".subgroups" * (not baseline): count for name, count in reducing.items()}
    assert result["decode_kernels"] == decode | {"gather.q4_0": 1, "rope_append": 2, "attention_merge": 2}
    assert result["dispatches_per_token"] == 2 * 9 + 5
    # After the last attention only the last token goes on, so the products there are vectors too.
    tiled = {name: count for name, count in result["prefill_kernels"].items() if "matmul" in name or "tile" in name}
    assert tiled == {"matmul.q4_0": 4, "matmul.gated.q4_0": 1, "attention_tile": 2}


def test_the_mix_of_q4_k_m_is_fused_all_the_same(lanecast, tmp_path):
    # The embedding, the values and the down projections are Q6_K.
    formats = "Q6_K,Q4_K,Q4_K,Q6_K,Q4_K,Q4_K,Q4_K,Q6_K,F32"
    model = write_gguf(tmp_path / "model.gguf", WIDE, random_weights(WIDE), formats)
    assert lanecast.json("bench", model, *SHORT)["dispatches_per_token"] == 2 * 9 + 5


@pytest.mark.parametrize("packed_qkv", [False, True])
def test_a_bare_onnx_file_runs_as_the_same_few_kernels(lanecast, tmp_path, packed_qkv):
    model = write_onnx(tmp_path / "model.onnx", Style(packed_qkv=packed_qkv))
    assert lanecast.json("bench", model, *SHORT)["dispatches_per_token"] == 2 * 9 + 5
    assert lanecast.json("bench", model, *SHORT, "--disable-pass", "all")["dispatches_per_token"] > 2 * 20
    assert "23 a token" in lanecast.output("bench", model, *SHORT)
    run = ["complete", model, "--tokens", "1,2", "--max-tokens", 3, "--seed", 1]
    assert lanecast.output(*run).strip() == str(lanecast.json(*run)["tokens"]).replace(" ", "")


def test_the_interpreter_is_a_device_with_no_dispatches(lanecast, tiny):
    assert lanecast.output("devices").splitlines()[-1] == "cpu: CPU interpreter"
    result = lanecast.json("bench", tiny, *SHORT, "--backend", "cpu")
    assert (result["backend"], result["dispatches_per_token"]) == ("cpu", 0)
