"""Training against PEFT on torch, for each family of text models."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.adapters import CASES, LEARNING_RATE, STEPS, TRAINED_THROUGH, adapter, base, sketch, write_data
from support.families_gguf import write_family_gguf
from support.marks import only_full
from support.training import finetune, trained

EVERY_FORM = [(case, "safetensors") for case in CASES] + [(it, "gguf") for it in CASES if base(it).gguf_metadata]
EXACT = ["--kv-cache", "f32"]


def start(lanecast, case, form):
    """The first arguments of `finetune`."""
    model, folder = base(case), lanecast.folder
    path = write_family_gguf(folder / "model.gguf", model) if form == "gguf" else model.write(folder / "model")
    return lanecast, path, write_data(folder / "data.jsonl"), folder / "out"


def unwrapped(weights):
    return {name.replace("language_model.", ""): it for name, it in weights.items()}


def gradient_errors(lanecast, case, form, *options):
    """Of the loss, and of each matrix against its own length. After one step, AdamW's mean is a tenth of them."""
    want = adapter(case)
    lora = want.write(lanecast.folder / "lora")
    _, step = finetune(*start(lanecast, case, form), "--lora", lora, "--steps", 1, *options)
    state = unwrapped(load_file(lanecast.folder / "out/checkpoint-1.safetensors"))
    unclipped = 10 * max(1, step["gradient_norm"])
    got = np.array(
        [sketch(name, unclipped * state[name.replace("language_model.", "") + ".exp_avg"]) for name in want.weights()]
    )
    lengths = np.maximum(want.gradients[:, 0], 1e-4 * want.gradients[:, 0].max())
    errors = dict(zip(want.weights(), np.abs(got - want.gradients).max(1) / lengths, strict=True))
    return errors | {"loss": abs(step["loss"] / want.losses[0] - 1)}


def assert_below(errors, bound):
    assert {name: error for name, error in errors.items() if not error < bound} == {}


@pytest.mark.parametrize(("case", "form"), EVERY_FORM)
def test_gradients_on_the_cpu(lanecast, case, form):
    assert_below(gradient_errors(lanecast, case, form, "--backend", "cpu", *EXACT), 1e-3)


@pytest.mark.parametrize("case", [case if case in TRAINED_THROUGH else only_full(case) for case in CASES])
def test_gradients_on_the_gpu(lanecast, case):
    assert_below(gradient_errors(lanecast, case, "safetensors", *EXACT), 1e-3)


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
