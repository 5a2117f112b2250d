"""The npm package, in Chromium."""

import json
import re
from base64 import b64decode

import jsonschema
import numpy as np
import pytest

from support import llama
from support.browser import COMPILE, DEVICES, SLOW_ANSWERS, navigate, run, saved_shaders
from support.cli import ROOT
from support.gguf_model import read_weights, write_gguf
from support.llama import TINY, WIDE, random_weights
from support.marks import only_full
from support.onnx_model import onnxruntime_logits
from support.safetensors_model import write_safetensors
from support.server import Server
from support.vocabulary import TEMPLATE, chat_text, tiny_tokenizer

ANSWER = """
const model = await loadOnGpu(source, { kvCache: 'f32', isWarm: true, ...options });
const reply = await model.chat.completions.create(ask('hi', { max_tokens: 12 }));
await model.dispose();
return { text: reply.choices[0].message.content, device: model.device };
"""
PROMPT = tiny_tokenizer().encode(chat_text(("user", "hi"))).ids


def expected(config=TINY, weights=None):
    return tiny_tokenizer().decode(llama.greedy(config, weights or random_weights(config), PROMPT, 12))


def bare(shader):
    return re.sub(r"//.*|\s+", "", shader)


def test_every_shader_of_the_kernel_tests_compiles(page):
    shaders = saved_shaders()
    used = [bare(source) for source in shaders.values()]
    for file in (ROOT / "wgsl").rglob("*.wgsl"):
        code = bare(file.read_text())
        assert any(code in source for source in used), f"no kernel test uses {file}"
    # SwiftShader has no f16, so Firefox compiles those.
    for_browsers = {name: source for name, source in shaders.items() if "enable f16" not in source}
    assert run(page, COMPILE, shaders=for_browsers, feature="subgroups") == []


@pytest.mark.parametrize(
    "options", [{}, {"backend": "cpu"}, only_full({"baseline": True}), only_full({"worker": False})], ids=str
)
def test_a_gguf_of_several_weight_formats(page, site, options):
    weights = random_weights(WIDE)
    model = write_gguf(site / "m.gguf", WIDE, weights, "Q6_K,Q4_K,IQ3_S,Q8_0,Q4_0,F16,BF16,F32")
    result = run(page, ANSWER, source="../m.gguf", options=options)
    assert result["text"] == expected(WIDE, read_weights(model, WIDE, list(weights)))
    on_gpu = "backend" not in options
    assert result["device"]["backend"] == ("webgpu" if on_gpu else "cpu")
    assert result["device"]["subgroups"] == (on_gpu and "baseline" not in options)


def test_onnx(page, tiny_onnx):
    tokens = []
    for _ in range(12):
        tokens.append(int(onnxruntime_logits(tiny_onnx, PROMPT, [*tokens, 0], 16)[-1].argmax()))
    result = run(page, ANSWER, source="/export/onnx/model.onnx", options={})
    assert (result["text"], result["device"]["backend"]) == (tiny_tokenizer().decode(tokens), "webgpu")


def test_a_seed_draws_the_same_tokens_as_natively(page, lanecast, tiny_gguf):
    native = ["chat", tiny_gguf, "--prompt", "hi", "--kv-cache", "f32", "--max-tokens", 20, "--backend", "cpu"]
    script = """
    const model = await loadOnGpu('/tiny.gguf', { kvCache: 'f32' });
    const request = ask('hi', { max_tokens: 20, temperature: 0.9, top_k: 50, top_p: 0.8, min_p: 0.01, seed: 3 });
    return (await model.chat.completions.create(request)).choices[0].message.content;
    """
    sampling = ["--temperature", 0.9, "--top-k", 50, "--top-p", 0.8, "--min-p", 0.01, "--seed", 3]
    assert run(page, script) == lanecast.json(*native, *sampling)["text"]


@pytest.mark.usefixtures("tiny")
def test_a_hub_on_another_origin_is_cached_in_opfs(page, site):
    hub = Server(site)
    hub.behaviour.hides_headers = True
    arguments = {"source": "owner/tiny", "options": {"hfEndpoint": hub.url, "backend": "cpu"}}
    assert run(page, ANSWER, **arguments)["text"] == expected()
    assert all(seen.range for seen in hub.downloads(".safetensors"))
    hub.seen.clear()
    page.reload()
    assert run(page, ANSWER, **arguments)["text"] == expected()
    assert [seen.path for seen in hub.seen] == ["/api/models/owner/tiny/revision/main"]
    hub.stop()
    assert run(page, ANSWER, **arguments)["text"] == expected()
    layout = """
    const root = await (await navigator.storage.getDirectory()).getDirectoryHandle('lanecast');
    return Array.fromAsync(root.keys());
    """
    assert run(page, layout) == ["v1"]


def test_a_browser_without_writable_streams_caches_from_its_worker(page, server, tiny_gguf):
    """As Safari before version 26."""
    without = "delete FileSystemFileHandle.prototype.createWritable;"
    worker = (ROOT / "pkg/worker.js").read_text() + without
    page.context.route("**/worker.js", lambda route: route.fulfill(body=worker, content_type="text/javascript"))
    page.evaluate(without)
    assert run(page, "return (await probe()).cacheBytes") > 0
    run(page, "globalThis.kept = await load(source, { backend: 'cpu' })", source="/tiny.gguf")
    assert not page.workers[0].evaluate("'createWritable' in FileSystemFileHandle.prototype")
    assert run(page, ANSWER, source="/tiny.gguf", options={"backend": "cpu"})["text"] == expected()
    assert [model["bytes"] for model in run(page, "return cache.list()")] == [tiny_gguf.stat().st_size]
    assert len(server.downloads(".gguf")) == 1


@pytest.mark.usefixtures("tiny", "tiny_gguf")
@pytest.mark.parametrize(
    "source",
    [
        "await (await fetch('/tiny.gguf')).blob()",
        """await Promise.all(['config.json', 'model.safetensors', 'tokenizer.json', 'tokenizer_config.json'].map(
            async (name) => new File([await (await fetch(`/owner/tiny/${name}`)).blob()], name)))""",
    ],
    ids=["blob", "files"],
)
def test_a_model_in_local_files(page, source):
    assert run(page, f"const source = {source}; {ANSWER}", options={"backend": "cpu"})["text"] == expected()


@pytest.mark.usefixtures("tiny_gguf")
def test_replies_have_the_shapes_of_openai(page):
    script = """
    const progress = [];
    const model = await loadOnGpu('/tiny.gguf', { kvCache: 'f32', onProgress: (update) => progress.push(update) });
    const { create } = model.chat.completions;
    const request = ask([{ type: 'text', text: 'hi' }], { max_completion_tokens: 12, n: 1, stop: null });
    const whole = await create(request);
    const stream = await create({ ...request, stream: true, stream_options: { include_usage: true } });
    return { progress, whole, chunks: await Array.fromAsync(stream) };
    """
    progress, whole, chunks = run(page, script).values()
    loaded = [update["loaded"] for update in progress]
    assert loaded == sorted(loaded)
    assert (
        {update["total"] for update in progress}
        == {loaded[-1]}
        == {sum(w.nbytes for w in random_weights(TINY).values())}
    )

    usage = {"prompt_tokens": len(PROMPT), "completion_tokens": 12, "total_tokens": len(PROMPT) + 12}
    assert whole["usage"].pop("prompt_tokens_details") == {"cached_tokens": 0}
    assert chunks[-1]["usage"].pop("prompt_tokens_details") == {"cached_tokens": len(PROMPT) - 1}
    message = {"role": "assistant", "content": expected()}
    assert (whole["object"], whole["usage"]) == ("chat.completion", usage)
    assert whole["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}]
    first, *middle, last, totals = chunks
    assert {(chunk["object"], chunk["id"]) for chunk in chunks} == {("chat.completion.chunk", first["id"])}
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert len(middle) > 3
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in middle) == expected()
    assert (last["choices"][0]["finish_reason"], totals["choices"], totals["usage"]) == ("length", [], usage)


def test_completions_schemas_tools_and_embeddings(page, site, tiny):
    (tiny / "chat_template.jinja").write_text('{# <tool_call>{"name" #}{{ tools | length if tools }}' + TEMPLATE)
    embedder = write_safetensors(site / "embedder", TINY, random_weights(TINY))
    (embedder / "1_Pooling").mkdir()
    (embedder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    (embedder / "modules.json").write_text(json.dumps(modules))
    schema = {"properties": {"a": {"const": None}, "b": {"enum": [1, 2]}}, "required": ["a", "b"]}
    schema |= {"type": "object", "additionalProperties": False}
    script = """
    const options = { backend: 'cpu', kvCache: 'f32' };
    const [model, embedder] = await Promise.all(['/owner/tiny/', '/embedder/'].map((url) => load(url, options)));
    const chat = async (more) => (await model.chat.completions.create(ask('hi', more))).choices[0];
    const stream = await model.completions.create({ prompt, max_tokens: 12, temperature: 0, stream: true });
    const text = (await Array.fromAsync(stream)).map(({ choices }) => choices[0].text).join('');
    const json = await chat({ response_format: { type: 'json_schema', json_schema: { schema } } });
    const tools = [{ type: 'function', function: { name: 'f', parameters: schema } }];
    const call = await chat({ tools, tool_choice: 'required', parallel_tool_calls: false });
    const embed = async (more) => (await embedder.embeddings.create({ input: ['a', 'the'], ...more })).data;
    const refusals = [embedder.chat.completions.create(ask('hi')), model.embeddings.create({ input: 'a' })];
    const refused = await Promise.all(refusals.map(failure));
    return [text, json, call, await embed(), await embed({ encoding_format: 'base64', dimensions: 4 }), refused];
    """
    text, held, calling, floats, packed, refused = run(page, script, prompt=PROMPT, schema=schema)
    assert text == expected()
    jsonschema.validate(json.loads(held["message"]["content"]), schema)
    (call,) = calling["message"]["tool_calls"]
    assert (calling["finish_reason"], call["function"]["name"]) == ("tool_calls", "f")
    jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    # The output weights are the embedding, so the reference's logits give its hidden state.
    weights = random_weights(TINY)
    for word, whole, short in zip(["a", "the"], floats, packed, strict=True):
        logits = llama.logits(TINY, weights, tiny_tokenizer().encode(word).ids)[-1]
        state = np.linalg.lstsq(weights["model.embed_tokens.weight"], logits)[0]
        np.testing.assert_allclose(whole["embedding"], state / np.linalg.norm(state), atol=1e-4)
        first = np.frombuffer(b64decode(short["embedding"]), "<f4")
        np.testing.assert_allclose(first, state[:4] / np.linalg.norm(state[:4]), atol=1e-4)
    assert re.match("INVALID_ARGUMENT: .*cannot generate text; use embeddings", refused[0])
    assert re.match("INVALID_ARGUMENT: .*makes no embeddings; use chat.completions", refused[1])


@pytest.mark.usefixtures("tiny_gguf")
@pytest.mark.parametrize("options", [{}, {"backend": "cpu"}, only_full({"worker": False})], ids=str)
def test_aborting_leaving_and_disposing(page, options):
    script = """
    const outcomes = [await failure(load('/tiny.gguf', { ...options, signal: AbortSignal.abort() }))];
    const model = await loadOnGpu('/tiny.gguf', { kvCache: 'f32', ...options });
    const { create } = model.chat.completions;
    const endless = ask('go on', { stream: true, ignore_eos: true });
    for await (const _ of await create(endless)) break;
    const controller = new AbortController();
    const stream = await create(endless, { signal: controller.signal });
    controller.abort();
    outcomes.push(await failure(Array.fromAsync(stream)));
    outcomes.push((await create(ask('hi', { max_tokens: 12 }))).choices[0].message.content);
    const running = failure(Array.fromAsync(await create(endless)));
    await Promise.all([model.dispose(), model.dispose()]);
    return [...outcomes, await running, await failure(create(ask('hi')))];
    """
    aborted, disposed = "ABORTED: the call was aborted", "DISPOSED: the model has been disposed"
    assert run(page, script, options=options) == [aborted, aborted, expected(), disposed, disposed]
    for worker in page.workers:
        with worker.expect_event("close"):
            pass


@pytest.mark.parametrize("worker", [True, only_full(False)])
def test_failures_are_lanecast_errors_and_leave_the_model_usable(page, server, site, tiny_gguf, worker):
    (site / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-100])
    server.behaviour.answers_missing_with_html = True
    cases = {
        "load('/absent.gguf', { worker })": "NOT_FOUND: .*absent.gguf is an HTML page",
        "load('/cut.gguf', { worker })": "TRUNCATED_FILE: .*cut.gguf",
        "load(new Blob([]), { worker })": "EMPTY_FILE",
        "load(7, { worker })": "INVALID_ARGUMENT",
        "load('/tiny.gguf', { worker, quantise: 'q8_0' })": "INVALID_ARGUMENT: .*quantise",
        "load('/tiny.gguf', { worker, quantize: 'q3' })": "INVALID_ARGUMENT: quantize: .*q4_0",
        "load('/tiny.gguf', { worker, backend: 'vulkan' })": "NO_ADAPTER",
        "create()": "INVALID_ARGUMENT: messages",
        "create({ messages: [] })": "INVALID_ARGUMENT: .*no messages",
        "create(ask([{ type: 'image_url' }]))": r"INVALID_ARGUMENT: messages\[0\].content",
        "create(ask('hi', { temperature: NaN }))": "INVALID_ARGUMENT: temperature",
        "create(ask('hi', { max_tokens: -2 }))": "INVALID_ARGUMENT: max_tokens",
        "create(ask('hi', { n: 0 }))": "INVALID_ARGUMENT: n: ",
        "create(ask('z'.repeat(99), { stream: true }))": "CONTEXT_OVERFLOW: .*holds 64",
        "create(ask('half an emoji: \\ud83d', { max_tokens: 1 }))": "it succeeded",
    }
    script = f"""
    const {{ create }} = (await loadOnGpu('/tiny.gguf', {{ worker, context: 64 }})).chat.completions;
    return [{", ".join(f"await failure({call})" for call in cases)}];
    """
    for outcome, pattern in zip(run(page, script, worker=worker), cases.values(), strict=True):
        assert re.match(pattern, outcome)


@pytest.mark.usefixtures("tiny_gguf")
def test_a_browser_without_an_adapter_or_without_webgpu(browser_without_gpu, app):
    warnings = []
    with browser_without_gpu.new_page() as page:
        page.on("console", lambda message: warnings.append(message.text))
        navigate(page, app)
        for options, problem in [({}, "NO_ADAPTER"), ({"worker": False}, "NO_WEBGPU")]:
            found = run(page, "return probe()")
            assert (found["backend"], found["gpu"], [it["code"] for it in found["problems"]]) == (
                "cpu",
                None,
                [problem],
            )
            by_default = ANSWER.replace("loadOnGpu", "load").replace("isWarm: true, ", "")
            result = run(page, by_default, source="/tiny.gguf", options=options)
            assert (result["text"], result["device"]["backend"]) == (expected(), "cpu")
            script = "return failure(load('/tiny.gguf', { ...options, backend: 'webgpu' }))"
            assert run(page, script, options=options).startswith("NO_ADAPTER")
            page.evaluate("delete Navigator.prototype.gpu")
    assert sum("runs on the CPU" in warning for warning in warnings) == 2


@pytest.mark.usefixtures("tiny_gguf")
@pytest.mark.parametrize(
    ("adapter", "backend", "problems"),
    [
        pytest.param("isFallback(true)", "cpu", ["SOFTWARE_ADAPTER"], id="emulated"),
        pytest.param("isFallback(false)", "webgpu", [], id="real"),
        pytest.param(
            "isFallback(false); GPUAdapter.prototype.requestDevice = () => Promise.reject(new Error('no'))",
            "cpu",
            ["NO_ADAPTER"],
            id="refusing",
        ),
    ],
)
def test_probe_and_load_agree(page, adapter, backend, problems):
    script = f"""{DEVICES} {SLOW_ANSWERS}
    const isFallback = (value) => Object.defineProperty(GPUAdapterInfo.prototype, 'isFallbackAdapter', {{ value }});
    {adapter};
    return [await probe(), (await load('/tiny.gguf', {{ worker: false, context: 2 }})).device];
    """
    found, device = run(page, script)
    assert (found["backend"], device["backend"]) == (backend, backend)
    assert [it["code"] for it in found["problems"]] == problems


def test_probe_tells_of_the_gpu_and_of_a_policy_that_forbids_wasm(page, server):
    found = run(page, "return probe()")
    assert found["gpu"]["subgroups"]
    assert found["cacheBytes"] > 0
    assert [it["code"] for it in found["problems"]] == ["SOFTWARE_ADAPTER"] * found["gpu"]["software"]
    server.behaviour.policy = "script-src 'self' 'unsafe-inline'"
    page.reload()
    found = run(page, "return probe()")
    assert (found["backend"], found["problems"][0]["code"]) == (None, "NO_WASM")


def test_the_error_codes_of_rust_typescript_and_the_docs_agree():
    enum = (ROOT / "src/base/error.rs").read_text().split("pub enum Code {")[1].split("}")[0]
    variants = re.findall(r"^ +(\w+),$", enum, re.MULTILINE)
    in_rust = {re.sub("(?<=.)([A-Z])", r"_\1", variant).upper() for variant in variants}
    in_typescript = set(re.findall(r"\| '(\w+)'", (ROOT / "pkg-template/src/error.ts").read_text()))
    in_docs = set(re.findall(r"^\| `([A-Z_]+)`", (ROOT / "docs/errors.md").read_text(), re.MULTILINE))
    assert in_rust | {"DISPOSED"} == in_typescript == in_docs
