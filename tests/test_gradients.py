"""Training against PEFT on torch, for each family of text models."""

import numpy as np
import pytest

from support.adapters import CASES, LEARNING_RATE, STEPS, TRAINED_THROUGH, adapter, base
from support.marks import only_full
from support.training import assert_gradients, finetune, start, trained, unwrapped

EVERY_FORM = [(case, "safetensors") for case in CASES] + [(it, "gguf") for it in CASES if base(it).gguf_metadata]
EXACT = ["--kv-cache", "f32"]


@pytest.mark.parametrize(("case", "form"), EVERY_FORM)
def test_gradients_on_the_cpu(lanecast, case, form):
    assert_gradients(lanecast, case, form, 1e-3, "--backend", "cpu", *EXACT)


@pytest.mark.parametrize("case", [case if case in TRAINED_THROUGH else only_full(case) for case in CASES])
def test_gradients_on_the_gpu(lanecast, case):
    assert_gradients(lanecast, case, "safetensors", 1e-3, *EXACT)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("case", TRAINED_THROUGH)
def test_20_steps_follow_pefts_losses(lanecast, case, backend):
    want = adapter(case)
    options = ["--lora", want.write(lanecast.folder / "lora"), "--steps", STEPS, "--learning-rate", LEARNING_RATE]
    steps = finetune(*start(lanecast, case, "gguf"), *options, "--backend", backend, *EXACT)
    np.testing.assert_allclose([step["loss"] for step in steps[1:]], want.losses, 1e-3)
    assert want.losses[-1] < 0.7 * want.losses[0]


@pytest.mark.parametrize(("case", "form"), EVERY_FORM)
def test_a_new_adapter_has_the_projections_of_each_layer_by_pefts_names(lanecast, case, form):
    finetune(*start(lanecast, case, form), "--steps", 1, "--rank", 3, "--backend", "cpu")
    got, want = trained(lanecast.folder / "out"), adapter(case).weights()
    # GGUF does not tell whether the model was multimodal, and Qwen3.5 is named as AutoModelForCausalLM loads it.
    if form == "gguf" or case == "qwen35-multimodal":
        got, want = unwrapped(got), unwrapped(want)
    assert {name: it.shape for name, it in got.items()} == {name: it.shape for name, it in want.items()}
