"""Training against PEFT on torch, for each family of text models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import vision
from support.adapters import CASES, LEARNING_RATE, STEPS, TRAINED_THROUGH, adapter, base, write_peft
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


SEEING = "cogvlm deepseekocr gemma4uv glm4v hunyuanvl minimax_m3 mobilenetv5 muse_glimmer paddleocr qwen3vl step3vl"


@pytest.mark.parametrize("case", SEEING.split())
def test_the_other_families_follow_the_slope_of_their_own_logits(lanecast, case):
    """These exist only inside vision models. A central difference of `complete`'s logits stands in for PEFT."""
    tiny, folder, options = vision.case(case), lanecast.folder, ["--backend", "cpu", *EXACT]
    model = tiny.write_gguf(folder / "model")
    (data := folder / "data.jsonl").write_text(json.dumps({"text": "the user asks 12"}))
    tokens = [*lanecast.json("tokenize", model, "--text", "the user asks 12"), tiny.config.get("end", 2)]
    finetune(lanecast, model, data, folder / "first", "--steps", 1, "--learning-rate", 0.003, *options)
    _, step = finetune(lanecast, model, data, folder / "out", "--steps", 1, "--lora", folder / "first", *options)
    weights, state = trained(folder / "first"), load_file(folder / "out/checkpoint-1.safetensors")
    config = json.loads((folder / "first/adapter_config.json").read_text())
    length = np.sqrt(sum(np.square(state[f"{name}.exp_avg"]).sum() for name in weights))

    def loss(distance):
        moved = {name: it + np.float32(distance / length) * state[f"{name}.exp_avg"] for name, it in weights.items()}
        lora = write_peft(folder / "moved", config, moved)
        rows = [
            lanecast.logits(model, tokens[:end], 1, "--lora", lora, *options)[1][0] for end in range(1, len(tokens))
        ]
        rows = np.float64(rows)
        return np.mean(np.log(np.exp(rows).sum(1)) - rows[range(len(rows)), tokens[1:]])

    above, below = loss(1e-4), loss(-1e-4)
    assert step["loss"] == pytest.approx((above + below) / 2, 1e-5)
    assert step["gradient_norm"] == pytest.approx((above - below) / 2e-4, 2e-3)
