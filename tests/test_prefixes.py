"""`prefill`, and the prefixes that it stores. src/lanecast/task/engine/tests/prefixes.rs has the corner cases."""

import json
import os
import stat
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

from support import llama
from support.browser import run
from support.encoders import write_encoder
from support.families import VARIED, family
from support.llama import TINY, random_weights
from support.protocol import Client, refusal
from support.safetensors_model import write_safetensors
from support.serve import Served
from support.vocabulary import chat_text, tiny_tokenizer

CPU = ["--backend", "cpu"]
TEXT = "You answer in one word, and you never say what the time is. " * 3
SYSTEM = [{"role": "system", "content": TEXT}]
CHAT = [*SYSTEM, {"role": "user", "content": "what is it"}]
PROMPT = tiny_tokenizer().encode(chat_text(("system", TEXT), ("user", "what is it"))).ids


@contextmanager
def serve(lanecast, model, *flags):
    """Every server of a test has the same cache folder."""
    with Served(lanecast, model, *flags) as served:
        yield Client(served.url)
    lanecast.log = served.log


def store(client, messages=SYSTEM, **fields):
    return client.post("prefill", messages=messages, store=True, **fields)


def answer(client, messages=CHAT, **fields):
    """How many tokens were cached, and the log probabilities of the reply."""
    reply = client.chat(messages, max_tokens=12, temperature=0, logprobs=True, ignore_eos=True, **fields)
    logprobs = [it["logprob"] for it in reply["choices"][0]["logprobs"]["content"]]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], logprobs


def reference(weights, repetition_penalty=1.0):
    tokens = [*PROMPT]
    for _ in range(12):
        row = llama.logits(TINY, weights, tokens)[-1].astype(np.float64)
        scores = row.copy()
        scores[tokens] = np.where(row[tokens] < 0, row[tokens] * repetition_penalty, row[tokens] / repetition_penalty)
        tokens.append(int(scores.argmax()))
        yield row[tokens[-1]] - np.logaddexp.reduce(row)


def stored_files(lanecast):
    return sorted(path for path in (lanecast.cache / "prefixes").rglob("*") if path.is_file())


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_restarted_server_reads_the_prefix_and_answers_as_the_reference(lanecast, tiny, backend):
    flags = ["--backend", backend, "--kv-cache", "f32"]
    with serve(lanecast, tiny, *flags) as client:
        answer(client)
        warm = client.post("prefill", messages=SYSTEM)
        assert (warm["stored"], stored_files(lanecast)) == (False, [])
        length = warm["prompt_tokens"]
        assert len(PROMPT) - 20 < length < len(PROMPT)
        assert store(client) == {"prompt_tokens": length, "cached_tokens": length - 1, "stored": True}
    with serve(lanecast, tiny, *flags) as client:
        # The penalty needs the prefix's tokens too.
        cached, logprobs = answer(client, repetition_penalty=1.5)
        assert cached == length
        assert logprobs == pytest.approx(list(reference(random_weights(TINY), 1.5)), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, CPU) for name in VARIED]
    + [("gemma4", ["--kv-cache", "q8_0"]), ("qwen35-multimodal", ["--kv-cache", "f32"])]
    + [("more-deepseek4", ["--kv-cache", "f32"])],
)
def test_each_kind_of_layer_is_restored(lanecast, tmp_path, name, flags):
    model = family(name).write(tmp_path / "model")
    with serve(lanecast, model, *flags) as client:
        length = store(client)["prompt_tokens"]
        _, computed = answer(client)
    with serve(lanecast, model, *flags) as client:
        cached, restored = answer(client)
        assert length - 8 <= cached <= length
        assert restored == pytest.approx(computed, abs=1e-3)
        assert store(client)["stored"]
    assert [it["tokens"] for it in lanecast.json("cache", "list")[0]["prefixes"]] == [cached]


def test_a_prefix_serves_only_its_own_client_settings_and_weights(lanecast, tiny):
    with serve(lanecast, tiny, *CPU) as client:
        length = store(client, user="a")["prompt_tokens"]
    with serve(lanecast, tiny, *CPU) as client:
        assert [answer(client, **fields)[0] for fields in [{}, {"user": "b"}, {"user": "a"}]] == [0, 0, length]
    for flags in [["--kv-cache", "bf16", *CPU], ["--quantize", "q8_0", *CPU], []]:
        with serve(lanecast, tiny, *flags) as client:
            assert answer(client, user="a")[0] == 0

    # Other weights of the same size, in a file with the same time.
    before = (tiny / "model.safetensors").stat()
    weights = {name: it * 0.9 for name, it in random_weights(TINY).items()}
    other = write_safetensors(lanecast.folder / "other", TINY, weights) / "model.safetensors"
    (tiny / "model.safetensors").write_bytes(other.read_bytes())
    os.utime(tiny / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    with serve(lanecast, tiny, *CPU) as client:
        cached, logprobs = answer(client, user="a")
        assert (cached, logprobs) == (0, pytest.approx(list(reference(weights)), abs=2e-2))


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "about"])
def test_a_damaged_prefix_is_computed_again(lanecast, tiny, damage):
    flags = [*CPU, "--kv-cache", "f32"]
    with serve(lanecast, tiny, *flags) as client:
        length = store(client)["prompt_tokens"]
    victim = next(path for path in stored_files(lanecast) if path.name == "2")
    victim = victim.with_name("about") if damage == "about" else victim
    content = victim.read_bytes()
    victim.write_bytes(content[:-9] if damage == "cut" else bytes([content[0] ^ 1]) + content[1:])
    if damage == "missing":
        victim.unlink()
    for cached in [0, length]:
        with serve(lanecast, tiny, *flags) as client:
            assert answer(client) == (cached, pytest.approx(list(reference(random_weights(TINY))), abs=1e-4))
            assert store(client)["stored"]


def test_a_disk_that_refuses_fails_only_the_storing(lanecast, tiny):
    with serve(lanecast, tiny, *CPU) as client:
        store(client)
    last = next(path for path in stored_files(lanecast) if path.name == "3")
    # No file can replace a folder, so the fourth write fails.
    last.unlink()
    last.with_name("about").unlink()
    (last / "in the way").mkdir(parents=True)
    with serve(lanecast, tiny, *CPU) as client:
        result = store(client)
        assert not result["stored"]
        assert answer(client)[0] == result["prompt_tokens"]
    assert "warning: the prefix is not stored" in lanecast.log
    assert not last.parent.exists()


def test_a_model_has_at_most_64_prefixes(lanecast, tiny):
    with serve(lanecast, tiny, *CPU) as client:
        stored = [store(client, [{"role": "user", "content": f"{it}"}])["stored"] for it in [*range(65), 0]]
        assert stored == [True] * 64 + [False, True]
        assert refusal(store(client, temperature=1)).startswith("INVALID_ARGUMENT: temperature")


def test_the_cache_lists_and_removes_prefixes(lanecast, server, tiny, tiny_gguf):
    url = f"{server.url}/tiny.gguf"
    for model in [url, tiny]:
        with serve(lanecast, model, *CPU) as client:
            length = store(client)["prompt_tokens"]
    local, remote = lanecast.json("cache", "list")
    assert (local["model"], remote["model"]) == (str(tiny), url)
    assert [it["tokens"] for it in local["prefixes"] + remote["prefixes"]] == [length] * 2
    assert remote["bytes"] == tiny_gguf.stat().st_size + remote["prefixes"][0]["bytes"]
    assert f"a prefix of {length} tokens" in lanecast.output("cache", "list")
    assert stat.S_IMODE((lanecast.cache / "prefixes/v1").stat().st_mode) == 0o700

    lanecast.output("cache", "remove", url, "--prefixes")
    lanecast.fails("NOT_FOUND", "has no stored prefixes", "cache", "remove", url, "--prefixes")
    lanecast.output("cache", "remove", f"{tiny}/")
    assert [(it["model"], it["prefixes"]) for it in lanecast.json("cache", "list")] == [(url, [])]
    assert stored_files(lanecast) == []


@pytest.mark.parametrize(("backend", "order"), [("cpu", (0, 1, 2)), ("gpu", (1, 0, 2))])
def test_version_1_has_the_documented_layout(lanecast, tiny, backend, order):
    """If this has to change, the prefixes that users have stored need a migration."""
    with serve(lanecast, tiny, "--backend", backend) as client:
        length = store(client)["prompt_tokens"]
    [folder] = (lanecast.cache / "prefixes/v1").glob("*/*/")

    def entry(name):
        content = (folder / name).read_bytes()
        assert zlib.crc32(content[:-4]).to_bytes(4, "little") == content[-4:]
        return content[:-4]

    about = json.loads(entry("about"))
    states = [entry(str(index)) for index in range(2 * TINY["num_hidden_layers"] + 1)]
    assert about == {"key": about["key"], "tokens": PROMPT[:length], "attachments": [], "sizes": list(map(len, states))}
    assert np.frombuffer(states[-1], "<u4").tolist() == PROMPT[:length]

    weights = random_weights(TINY)
    x = weights["model.embed_tokens.weight"][PROMPT[:length]]
    x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + TINY["rms_norm_eps"])
    values = x * weights["model.layers.0.input_layernorm.weight"] @ weights["model.layers.0.self_attn.v_proj.weight"].T
    by_head = values.reshape(length, TINY["num_key_value_heads"], -1).swapaxes(0, 1)
    assert llama.error(np.frombuffer(states[1], "<f2"), by_head.transpose(order).ravel()) < 2e-3


@pytest.mark.parametrize(("backend", "as_blob"), [("webgpu", False), ("cpu", True)])
def test_a_later_visit_reads_what_a_page_has_stored(page, tiny_gguf, backend, as_blob):
    opening = """
    const source = asBlob ? await (await fetch('/tiny.gguf')).blob() : '/tiny.gguf';
    const model = await loadOnGpu(source, { backend, kvCache: 'f32' });
    """
    values = {"backend": backend, "asBlob": as_blob}
    script = """
    const seen = [];
    const result = await model.prefill({ messages }, { store: true, onProgress: (it) => seen.push(it) });
    return [result, seen, await failure(model.prefill({ messages }, { signal: AbortSignal.abort() }))];
    """
    result, seen, aborted = run(page, opening + script, messages=SYSTEM, **values)
    length = result["prompt_tokens"]
    assert result == {"prompt_tokens": length, "cached_tokens": 0, "stored": True}
    assert [seen[0], seen[-1]] == [{"loaded": 0, "total": length}, {"loaded": length, "total": length}]
    assert aborted.startswith("ABORTED")

    page.reload()
    script = """
    const { choices, usage } = await model.chat.completions.create({ messages, temperature: 0, max_tokens: 8 });
    const [listed] = await cache.list();
    const freed = await cache.remove(listed.model, { prefixes: true });
    return [choices[0].message.content, usage.prompt_tokens_details, listed.prefixes, freed, await cache.list()];
    """
    text, details, prefixes, freed, left = run(page, opening + script, messages=CHAT, **values)
    assert text == tiny_tokenizer().decode(llama.greedy(TINY, random_weights(TINY), PROMPT, 8))
    assert (details, prefixes) == ({"cached_tokens": length}, [{"tokens": length, "bytes": freed}])
    assert [it["bytes"] for it in left] == ([] if as_blob else [tiny_gguf.stat().st_size])


def test_a_page_hears_how_far_a_long_prompt_and_a_batch_of_embeddings_are(page, site):
    write_safetensors(site / "long", TINY | {"max_position_embeddings": 2048}, random_weights(TINY))
    write_encoder(site / "bert")
    script = """
    const seen = [[], []];
    const watching = (all) => ({ onProgress: ({ loaded, total }) => all.push([loaded, total]) });
    const model = await load('/long/model.safetensors', { backend: 'cpu' });
    const chunks = [];
    const request = { prompt: Array(1200).fill(5), max_tokens: 2, stream: true };
    for await (const { object } of await model.completions.create(request, watching(seen[0]))) chunks.push(object);
    const embedder = await load('/bert/model.safetensors', { backend: 'cpu' });
    await embedder.embeddings.create({ input: Array(600).fill('what is the time') }, watching(seen[1]));
    return [...seen, chunks];
    """
    prompt, embeddings, chunks = run(page, script)
    assert prompt == [[0, 1200], [512, 1200], [1024, 1200], [1200, 1200]]
    assert set(chunks) == {"text_completion"}
    assert (embeddings[0], embeddings[-1], sorted(embeddings)) == ([0, 600], [600, 600], embeddings)
    assert len(embeddings) > 2
