"""Which device runs a model, and `devices --check`."""

import json
import os
import re

import numpy as np
import pytest

from support.cli import Lanecast
from support.graphs import parse


def test_auto_takes_the_cpu_over_a_software_adapter_unless_asked_for_one(lanecast, tiny_gguf):
    adapters = [it for it in lanecast.json("devices") if it["backend"] != "cpu"]
    is_emulated = all(it["software"] for it in adapters)
    result = lanecast.run("bench", tiny_gguf, "-p", 0, "-n", 1, "--json", "--backend", "auto")
    assert (json.loads(result.stdout)["backend"] == "cpu") == is_emulated
    assert ("only emulates a GPU, so the model runs on the CPU" in result.stderr) == is_emulated

    command = lanecast.graph_arguments(parse("(float[1] x) => (float[1] y) { y = Neg (x) }"), {"x": np.float32([1])})
    for options in [["--backend", adapters[0]["backend"]], ["--backend", "auto", "--baseline"]]:
        asked = lanecast.run(*command, *options)
        assert (asked.returncode, "on the CPU" in asked.stderr) == (0, False)
        assert ("is a software adapter" in asked.stderr) == is_emulated


def test_a_report_names_the_device_and_gives_each_error(lanecast):
    report = lanecast.json("devices", "--check", "--only", "q6_k")
    assert [(it["name"], it["tolerance"]) for it in report["checks"]] == [
        ("exact matmul, Q6_K", 1e-4),
        ("rounded matmul, Q6_K", 2e-2),
        ("lookup, Q6_K", 1e-4),
    ]
    assert all(it["passed"] and it["error"] <= it["tolerance"] for it in report["checks"])
    assert report["passed"]
    assert report["adapter"] in [it["adapter"] for it in lanecast.json("devices")]
    assert "SUBGROUP" in report["features"]

    text = lanecast.output("devices", "--check", "--baseline", "--only", "function, sin")
    assert text.startswith(f"lanecast {report['version']}, build {report['build']}\n")
    assert report["adapter"] in text
    assert f"driver: {report['driver']}\n" in text
    assert "SUBGROUP" not in text
    assert re.search(r"\nok +\d\.\de-\d +1e-4  function, sin\n\n1 of 1 checks passed\n$", text)


def test_a_check_of_nothing_is_an_error(lanecast):
    lanecast.fails("INVALID_ARGUMENT", 'no check has "q9"', "devices", "--check", "--only", "q9")
    assert lanecast.run("devices", "--only", "q4").returncode == 2


def test_a_faulty_device_gets_its_report_and_a_failing_status(tmp_path):
    """The emulated CUDA driver faults at its first launch."""
    lanecast = Lanecast(tmp_path, os.environ["LANECAST_WITH_CUDA"])
    libraries = ":".join(f"{os.environ['EMULATED_CUDA']}/{it}" for it in ["driver", "nvrtc"])
    lanecast.env |= {"LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": "", "EMULATED_LAUNCHES": "0"}
    command = ["devices", "--check", "--backend", "cuda", "--only", "rmsnorm"]
    result = lanecast.run(*command)
    assert (result.returncode, result.stderr) == (1, "error[GPU]: Emulated GPU 0 fails 1 of the checks\n")
    assert re.search(r"\nFAILED .*RMSNorm: error\[DEVICE_LOST\].*\n\n0 of 1 checks passed\n$", result.stdout)
    report = json.loads(lanecast.run(*command, "--json").stdout)
    assert (report["passed"], report["checks"][0]["error"]) == (False, None)


@pytest.mark.full
@pytest.mark.parametrize("options", [[], ["--baseline"]])
def test_every_check_passes(lanecast, options):
    report = lanecast.json("devices", "--check", *options)
    assert len(report["checks"]) > 140
    assert [it for it in report["checks"] if not it["passed"]] == []
