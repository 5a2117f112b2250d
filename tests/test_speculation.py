"""Drafts change no reply. src/lanecast/task/engine/tests/speculation.rs has the corner cases, with fixed costs.

Here the costs are measured, so how much is drafted varies. On the CPU a promising draft is always tried at first.
"""

import json

import pytest

from support import heads
from support.browser import run
from support.families import COLUMNS, FAMILIES, VARIED, family
from support.families_gguf import write_family_gguf
from support.llama import TINY, error, greedy, random_weights
from support.marks import only_full
from support.protocol import Client
from support.safetensors_model import write_safetensors
from support.serve import serving
from support.vocabulary import chat_text, tiny_tokenizer

CPU = ["--backend", "cpu"]
EXACT = ["--temperature", 0, "--kv-cache", "f32", "--ignore-eos"]


def complete(lanecast, model, prompt, count, *options):
    tokens = ",".join(map(str, prompt))
    arguments = ["complete", model, "--tokens", tokens, "--max-tokens", count, *EXACT, *options]
    return json.loads(lanecast.output(*arguments, "--json"))


def write(case, path, form):
    return write_family_gguf(path.with_suffix(".gguf"), case) if form == "gguf" else case.write(path)


@pytest.mark.parametrize(
    "name", [name if name in VARIED else only_full(name) for name in [*FAMILIES, "phi3-long", "more-deepseek4"]]
)
def test_a_draft_model_leaves_the_logits_of_transformers(lanecast, tmp_path, name):
    """The draft model is the model itself with one matrix a little off, so most of its drafts are right."""
    case = family(name)
    weights = case.weights()
    last = max(name for name, it in weights.items() if it.ndim == 2 and it.dtype.kind == "f" and ".1." in name)
    draft = write_safetensors(tmp_path / "draft", case.config, weights | {last: weights[last] * 0.8})
    model = case.write(tmp_path / "model")
    generated, rows = lanecast.logits(model, case.prompt, 60, *EXACT[:4], *CPU, "--draft", draft)
    assert generated == case.continuation[:60]
    assert error(rows[:, COLUMNS], case.logits()[:60]) < 1e-4
    assert complete(lanecast, model, case.prompt, 12, *CPU, "--draft", draft)["draft"]["proposed"] > 0


def assert_every_draft_is_right(lanecast, model, case, *options):
    # On a GPU, a busy machine can make drafts seem not to pay.
    replies = (complete(lanecast, model, case.prompt, heads.KNOWN, *options) for _ in range(20))
    reply = next(reply for reply in replies if reply["draft"]["proposed"] >= 3)
    assert reply["tokens"] == case.continuation[: heads.KNOWN]
    assert reply["draft"]["accepted"] == reply["draft"]["proposed"]


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_qwen_drafts_with_its_own_head(lanecast, tmp_path, form):
    """On a software adapter one draft a step never pays, so the GPU's part is tested in Rust, with fixed costs."""
    model = write(heads.qwen(), tmp_path / "model", form)
    assert_every_draft_is_right(lanecast, model, heads.qwen(), *CPU)
    plain = complete(lanecast, model, heads.qwen().prompt, heads.KNOWN, *CPU, "--draft", "off")
    assert plain["draft"] == {"proposed": 0, "accepted": 0}


@pytest.mark.parametrize(("form", "backend"), [("safetensors", "cpu"), ("gguf", "cpu"), ("safetensors", "gpu")])
def test_gemma_drafts_with_its_assistant(lanecast, tmp_path, form, backend):
    case = family("gemma4")
    model, assistant = write(case, tmp_path / "model", form), write(heads.assistant(), tmp_path / "assistant", form)
    assert_every_draft_is_right(lanecast, model, case, "--backend", backend, "--draft", assistant)


def test_an_assistant_beside_a_gguf_is_found_and_a_damaged_one_only_warns(lanecast, site):
    case = family("gemma4")
    write_family_gguf(site / "gemma-4-tiny-F32.gguf", case)
    assistant = write_family_gguf(site / "mtp-gemma-4-tiny.gguf", heads.assistant())
    assert_every_draft_is_right(lanecast, site, case, *CPU)
    write_family_gguf(assistant, family("qwen3"))
    result = lanecast.run(
        "complete", site, "--tokens", ",".join(map(str, case.prompt)), "--max-tokens", 4, *EXACT, *CPU, "--json"
    )
    assert json.loads(result.stdout)["tokens"] == case.continuation[:4]
    assert "warning: the model will draft without its head" in result.stderr


def test_a_draft_that_does_not_fit_is_refused(lanecast, tmp_path, tiny, smollm2):
    run_with = ["complete", tiny, "--tokens", 1, "--max-tokens", 1, "--draft"]
    lanecast.fails("INVALID_ARGUMENT", "has another vocabulary", *run_with, smollm2, *CPU)
    assistant = heads.assistant().write(tmp_path / "assistant")
    lanecast.fails("INVALID_ARGUMENT", "this is no Gemma 4", *run_with, assistant, *CPU)
    lanecast.fails("INVALID_ARGUMENT", "cannot go with a draft", *run_with, tiny, "--memory-limit", "1GiB")
    lanecast.fails("NOT_FOUND", "nothing does not exist", *run_with, "nothing", *CPU)


def test_a_real_model_copies_from_its_prompt_in_fewer_steps(smollm2):
    text = "The ferry to Vashon leaves at 7:45 on weekdays, and the last one back leaves Tahlequah at 22:10."
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    schema = {
        "type": "object",
        "properties": {"the_sentence_once_more": {"type": "string"}},
        "additionalProperties": False,
    }
    schema["required"] = list(schema["properties"])
    requests = [
        {"temperature": 0},
        {"seed": 3, "temperature": 0.5, "repetition_penalty": 1.05, "stop": "Tahlequah", "logprobs": True},
        {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ]
    replies = {}
    for draft in ["off", "auto"]:
        with serving(smollm2, *CPU, "--quantize", "q8_0", "--draft", draft) as url:
            replies[draft] = [Client(url).chat(messages, max_tokens=48, **fields) for fields in requests]
    assert [it["choices"] for it in replies["auto"]] == [it["choices"] for it in replies["off"]]
    assert not any("draft" in it for it in replies["off"])
    assert replies["auto"][0]["draft"]["accepted"] >= 7


@pytest.mark.usefixtures("tiny_gguf", "tiny")
@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
def test_a_page_names_a_draft_model(page, backend):
    script = """
    const model = await loadOnGpu('/tiny.gguf', { backend, draft: '/owner/tiny/model.safetensors', kvCache: 'f32' });
    const { choices, draft } = await model.chat.completions.create(ask('hi', { max_tokens: 20 }));
    return [choices[0].message.content, draft, await failure(load('/tiny.gguf', { draft: 7 }))];
    """
    text, draft, refusal = run(page, script, backend=backend)
    prompt = tiny_tokenizer().encode(chat_text(("user", "hi"))).ids
    assert text == tiny_tokenizer().decode(greedy(TINY, random_weights(TINY), prompt, 20))
    assert backend != "cpu" or draft["accepted"] > 0
    assert refusal.startswith("INVALID_ARGUMENT")
