"""Running LoRA adapters. test_gradients.py and test_finetune.py have their training."""

import json

import numpy as np
import pytest

from support import llama, vision
from support.adapters import (
    ALPHA,
    CASES,
    CONFIG,
    RANK,
    TRAINED_THROUGH,
    adapter,
    base,
    merged,
    projections,
    random_adapter,
    write_data,
    write_peft,
)
from support.browser import DEVICES, run
from support.families import COLUMNS
from support.families_gguf import architecture, write_family_gguf
from support.gguf_model import as_stored, write_gguf
from support.llama import TINY, error, random_weights, some_tokens
from support.safetensors_model import write_safetensors
from support.training import finetune
from support.vocabulary import tiny_tokenizer

WEIGHTS = random_weights(TINY)
LORA = random_adapter(projections(WEIGHTS))
CPU = ["--backend", "cpu"]
RUN = ["--tokens", "5,6", "--max-tokens", 1, *CPU]
A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def forms(case):
    """Of the model, and of the adapter."""
    yield case, "safetensors", "peft"
    if base(case).gguf_metadata:
        yield case, "gguf", "peft"
    if adapter(case).gguf_origins:
        yield from [(case, "gguf", "gguf"), (case, "safetensors", "gguf")]


def assert_equals_peft(lanecast, case, form, kind, *options):
    model, want, folder = base(case), adapter(case), lanecast.folder
    path = write_family_gguf(folder / "model.gguf", model) if form == "gguf" else model.write(folder / "model")
    lora = want.write_gguf(folder / "lora.gguf", architecture(model)) if kind == "gguf" else want.write(folder / "lora")
    _, rows = lanecast.logits(path, model.prompt, 1, "--lora", lora, "--kv-cache", "f32", *options)
    assert error(rows[:, COLUMNS], want.logits[None]) < 1e-4


@pytest.mark.parametrize(("case", "form", "kind"), [it for case in CASES for it in forms(case)])
def test_each_family_equals_peft(lanecast, case, form, kind):
    assert_equals_peft(lanecast, case, form, kind, *CPU)


@pytest.mark.parametrize("case", TRAINED_THROUGH)
def test_on_the_gpu(lanecast, case):
    assert_equals_peft(lanecast, case, "gguf", "peft")


def test_on_the_gpu_with_the_default_cache(lanecast, tiny):
    prompt = some_tokens(40)
    generated, rows = lanecast.logits(tiny, prompt, 4, "--lora", write_peft(lanecast.folder / "lora", CONFIG, LORA))
    assert error(rows, llama.logits(TINY, merged(WEIGHTS, LORA), prompt + generated[:-1])[-4:]) < 2e-2


def assert_equals(lanecast, model, config, weights, lora, *options):
    """Through a prompt and single tokens."""
    prompt = some_tokens(40)
    generated, rows = lanecast.logits(model, prompt, 4, "--lora", lora, "--kv-cache", "f32", *options)
    assert error(rows, llama.logits(config, weights, prompt + generated[:-1])[-4:]) < 1e-4


@pytest.mark.parametrize("options", [CPU, [], ["--force-pass", "all"]], ids=["cpu", "gpu", "every fusion"])
def test_a_quantized_base_stays_quantized(lanecast, options):
    config = TINY | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    weights = random_weights(config)
    lora = random_adapter(projections(weights))
    model = write_gguf(lanecast.folder / "model.gguf", config, weights, "Q4_0")
    want = merged(as_stored(config, weights, "Q4_0"), lora)
    folder = write_peft(lanecast.folder / "lora", CONFIG, lora)
    assert_equals(lanecast, model, config, want, folder, *options)
    bench = ["bench", model, "-p", 2, "-n", 1]
    plain, adapted = (lanecast.json(*bench, *more)["memory"]["weight_bytes"] for more in [[], ["--lora", folder]])
    assert plain < adapted < 1.5 * plain


def test_a_base_that_is_quantized_as_it_loads(lanecast, tiny):
    want = merged(WEIGHTS | as_stored(TINY, WEIGHTS, "Q8_0"), LORA)
    assert_equals(lanecast, tiny, TINY, want, write_peft(lanecast.folder / "lora", CONFIG, LORA), "--quantize", "q8_0")


@pytest.mark.parametrize(
    ("config", "scale"),
    [({"use_rslora": True}, ALPHA / RANK**0.5), ({"alpha_pattern": {"layers.0.self_attn.q_proj": 1}}, 1 / RANK)],
)
def test_other_scales(lanecast, tiny, config, scale):
    lora = {name: it for name, it in LORA.items() if "0.self_attn.q_proj" in name}
    folder = write_peft(lanecast.folder / "lora", CONFIG | config, lora)
    assert_equals(lanecast, tiny, TINY, merged(WEIGHTS, lora, scale), folder, *CPU)


def test_an_adapter_of_the_output_layer_in_f16(lanecast):
    config = TINY | {"tie_word_embeddings": False}
    weights = random_weights(config)
    lora = {name: it.astype(np.float16) for name, it in random_adapter({"lm_head": [301, 64]}).items()}
    want = merged(weights, {name: it.astype(np.float32) for name, it in lora.items()})
    model = write_safetensors(lanecast.folder / "model", config, weights)
    assert_equals(lanecast, model, config, want, write_peft(lanecast.folder / "lora", CONFIG, lora), *CPU)


@pytest.mark.parametrize("name", ["owner/lora", "{url}/owner/lora/adapter_model.safetensors", "{url}/owner/lora/"])
def test_it_comes_from_a_hub_or_a_url_and_then_from_the_cache(lanecast, server, site, tiny, name):
    write_peft(site / "owner/lora", CONFIG, LORA)
    lanecast.env["HF_ENDPOINT"] = server.url
    assert_equals(lanecast, tiny, TINY, merged(WEIGHTS, LORA), name.format(url=server.url), *CPU)
    server.behaviour.outage = True
    assert_equals(lanecast, tiny, TINY, merged(WEIGHTS, LORA), name.format(url=server.url), *CPU)


def test_a_config_as_notepad_saves_it(lanecast, tiny):
    folder = write_peft(lanecast.folder / "lora", CONFIG, LORA)
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG, indent=2), "utf-8-sig", newline="\r\n")
    assert_equals(lanecast, tiny, TINY, merged(WEIGHTS, LORA), folder, *CPU)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_a_variant_is_refused_by_name(lanecast, tiny, config, cause):
    folder = write_peft(lanecast.folder / "lora", CONFIG | config, LORA)
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", cause, "complete", tiny, "--lora", folder, *RUN)


@pytest.mark.parametrize(
    ("config", "code", "cause"),
    [
        (TINY | {"hidden_size": 32}, "INVALID_ARGUMENT", "for another model: model.layers.0.self_attn.q_proj has"),
        (TINY | {"num_hidden_layers": 3}, "INVALID_ARGUMENT", "it adapts model.layers.2"),
        (TINY | {"num_hidden_layers": 1}, "INVALID_ARGUMENT", "for another model: it has nothing for model.layers.1"),
    ],
)
def test_an_adapter_of_another_model_is_refused(lanecast, tiny, config, code, cause):
    lora = random_adapter(projections(random_weights(config)))
    folder = write_peft(lanecast.folder / "lora", CONFIG | {"target_modules": ["q_proj"]}, lora)
    lanecast.fails(code, cause, "complete", tiny, "--lora", folder, *RUN)


@pytest.mark.parametrize(
    ("weights", "code", "cause"),
    [
        (LORA | {A: LORA[A] * np.nan}, "INVALID_MODEL", "not finite"),
        ({name: it for name, it in LORA.items() if name != A}, "INVALID_MODEL", "only one of the two"),
        (LORA | {"base_model.model.model.embed_tokens.lora_embedding_A": LORA[A]}, "UNSUPP.*", "lora_embedding_A"),
        (LORA | {A: LORA[A][:0]}, "INVALID_.*", "q_proj"),
    ],
)
def test_a_faulty_adapter_is_refused(lanecast, tiny, weights, code, cause):
    lanecast.fails(code, cause, "complete", tiny, "--lora", write_peft(lanecast.folder / "lora", CONFIG, weights), *RUN)


def test_what_is_no_adapter_for_it(lanecast, tiny, tiny_gguf, tiny_onnx):
    def fails(code, cause, lora, model=tiny):
        lanecast.fails(code, cause, "complete", model, "--lora", lora, *RUN)

    fails("INVALID_ARGUMENT", "it is a model, and no adapter", tiny_gguf)
    fails("NOT_FOUND", "has no adapter", tiny)
    other = adapter("gemma3").write_gguf(lanecast.folder / "gemma.gguf", "gemma3")
    fails("INVALID_ARGUMENT", "for the architecture gemma3, and this model's is llama", other)
    folder = write_peft(lanecast.folder / "lora", CONFIG, LORA)
    fails("UNSUPPORTED_ARCHITECTURE", "is ONNX", folder, tiny_onnx)
    lanecast.fails("INVALID_ARGUMENT", "--lora is for", "embed", tiny, "--text", "a", "--lora", folder, status=2)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    fails("UNKNOWN_FORMAT", "pickle", folder)
    latent = base("more-deepseek2")
    absorbed = {name: shape for name, shape in projections(latent.weights()).items() if "kv_b_proj" in name}
    lora = write_peft(lanecast.folder / "absorbed", CONFIG, random_adapter(absorbed))
    fails("INVALID_ARGUMENT", "kv_b_proj", lora, latent.write(lanecast.folder / "deepseek"))


def test_an_adapter_goes_with_images_unless_it_would_be_passed_over(lanecast):
    """With images, CogVLM's two sets of weights are experts."""
    data = write_data(lanecast.folder / "data.jsonl")

    def arguments(name):
        tiny, folder = vision.case(name), lanecast.folder / name
        model = tiny.write_gguf(folder)
        finetune(lanecast, model, data, folder / "lora", "--steps", 1, "--learning-rate", 0.1, *CPU)
        images = vision.images(folder, tiny.sizes)
        return "complete", model, "--prompt", tiny.prompt, *images, "--temperature", 0, "--max-tokens", 4, *CPU

    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "among experts", *arguments("cogvlm"), "--lora", "cogvlm/lora")
    plain = arguments("qwen3vl")
    assert lanecast.json(*plain, "--lora", "qwen3vl/lora")["tokens"] != lanecast.json(*plain)["tokens"]


@pytest.mark.parametrize("backend", ["webgpu", "cpu"])
def test_a_page_swaps_adapters_and_keeps_the_model(page, server, site, tiny, backend):
    loras = [random_adapter(projections(WEIGHTS), seed=seed) for seed in range(2)]
    for name, lora in zip("ab", loras, strict=True):
        write_peft(site / name, CONFIG, lora)
    write_peft(site / "dora", CONFIG | {"use_dora": True}, LORA)
    script = """
    const options = { backend, kvCache: 'f32', worker: false, lora: '/a/adapter_model.safetensors' };
    const model = await loadOnGpu('/owner/tiny/model.safetensors', options);
    const request = { prompt: 'the user asks', max_tokens: 8, temperature: 0 };
    const text = async () => (await model.completions.create(request)).choices[0].text;
    const seen = [await text()];
    await cache.remove('/owner/tiny/model.safetensors');
    const picked = async (name) => new File([await (await fetch(`/b/${name}`)).blob()], name);
    await model.setLora(await Promise.all(['adapter_config.json', 'adapter_model.safetensors'].map(picked)));
    seen.push(await text(), await failure(model.setLora('/dora/adapter_model.safetensors')), await text());
    const held = gpu.live();
    for (const lora of ['a', 'b']) await model.setLora(`/${lora}/adapter_model.safetensors`);
    await text();
    const growth = gpu.live() - held;
    await model.setLora(null);
    return [...seen, await text(), growth];
    """
    first, second, refusal, kept, plain, growth = run(page, DEVICES + script, backend=backend)
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.encode("the user asks").ids
    want = [tokenizer.decode(llama.greedy(TINY, merged(WEIGHTS, lora), prompt, 8)) for lora in [*loras, {}]]
    assert len(set(want)) == 3
    assert [first, second, plain] == want
    assert "use_dora" in refusal
    assert (kept, growth) == (second, 0)


def test_a_stored_prefix_is_not_used_with_another_adapter(page, site, tiny):
    write_peft(site / "a", CONFIG, LORA)
    script = """
    const model = await loadOnGpu('/owner/tiny/model.safetensors', { backend: 'cpu' });
    const system = { role: 'system', content: 'the capital of France '.repeat(20) };
    await model.prefill({ messages: [system] }, { store: true });
    const reused = [];
    for (const lora of ['/a/adapter_model.safetensors', null]) {
      await model.setLora(lora);
      const messages = [system, { role: 'user', content: 'hi' }];
      const { usage } = await model.chat.completions.create({ messages, max_tokens: 1 });
      reused.push(usage.prompt_tokens_details.cached_tokens);
    }
    return reused;
    """
    adapted, plain = run(page, script)
    assert adapted == 0 < plain
