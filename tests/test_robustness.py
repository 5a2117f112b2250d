"""Cancelling, running out of memory, losing the device, faulty drivers and leaks."""

import re
import select
import signal
import threading

import numpy as np
import onnx
import pytest

from support import llama
from support.browser import DEVICES, SLOW_ANSWERS, WATCH, run, run_onnx
from support.gguf_model import write_gguf
from support.graphs import parse
from support.llama import TINY, random_weights
from support.marks import only_full
from support.server import CHUNK
from support.vocabulary import chat_text, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("tiny_gguf")

OPEN = """
const open = (options) => loadOnGpu('/tiny.gguf', { worker: false, kvCache: 'f32', ...options });
const reply = async (model, text = 'hi', more = {}, call = {}) =>
  (await model.chat.completions.create(ask(text, { max_tokens: 6, ...more }), call)).choices[0].message.content;
"""

# The adapter passes for a real one, and shaders are miscompiled as `faults` says.
REAL_GPU = """
Object.defineProperty(GPUAdapterInfo.prototype, 'isFallbackAdapter', { get: () => false });
wrap(GPUDevice, 'createShaderModule', (call, _, shader) => {
  for (const [right, wrong] of faults) shader.code = shader.code.replace(right, wrong);
  return call();
});
"""
BAD_SUBGROUPS = ["publish(subgroupAdd(value)", "publish(value"]
BAD_NORMS = ["inverseSqrt(", "sqrt("]


def expected(text="hi"):
    prompt = tiny_tokenizer().encode(chat_text(("user", text))).ids
    return tiny_tokenizer().decode(llama.greedy(TINY, random_weights(TINY), prompt, 6))


def test_overlapping_calls_give_what_they_would_in_turn(page):
    texts = ["hi", "hi there", "what now", "hi"]
    script = (
        f"{OPEN} const model = await open({{ worker: true }}); return Promise.all(texts.map((it) => reply(model, it)));"
    )
    assert run(page, script, texts=texts) == [expected(text) for text in texts]


# Wrecks the module's memory in the middle of a call, so that it traps in a callback as it does at a panic.
WRECK = """
const wreck = () => new Uint8Array(memories.at(-1).buffer).fill(255);
"""


def test_a_crash_without_a_worker_fails_the_calls_that_wait_and_later_ones(page):
    script = f"""{WATCH} {OPEN} {WRECK} {DEVICES}
    const model = await open();
    wrap(GPUBuffer, 'mapAsync', (call) => call().then(wreck));
    const outcomes = await Promise.all([failure(reply(model)), failure(reply(model, 'what'))]);
    outcomes.push(await failure(reply(model)), await failure(open()));
    await model.dispose();
    return outcomes;
    """
    assert [outcome[:26] for outcome in run(page, script)] == ["INTERNAL: lanecast crashed"] * 4


def test_a_crash_fails_the_run_of_a_session(page, site):
    onnx.save(parse("(float[3] x) => (float[3] y) { y = Neg (x) }"), site / "neg.onnx")
    script = f"""{WATCH} {WRECK} {DEVICES}
    const session = await ort.InferenceSession.create('/neg.onnx', {{ executionProviders: ['webgpu'] }});
    wrap(GPUBuffer, 'mapAsync', (call) => call().then(wreck));
    const outcome = await failure(session.run({{ x: new ort.Tensor('float32', [1, 2, 3], [3]) }}));
    await session.release();
    return outcome;
    """
    assert run_onnx(page, script).startswith("INTERNAL: lanecast crashed")


def test_an_abort_leaves_the_rest_of_a_long_prompt_unsubmitted(page):
    script = f"""{OPEN} {DEVICES}
    const [model, controller] = [await open({{ isWarm: true }}), new AbortController()];
    let chunks = 0;
    wrap(GPUCommandEncoder, 'beginComputePass', (call) => (chunks++, controller.abort(), call()));
    const outcome = await failure(reply(model, 'z'.repeat(2000), {{}}, {{ signal: controller.signal }}));
    const after = await reply(model);
    return [outcome, chunks - 6, after];
    """
    outcome, chunks, after = run(page, script)
    assert (outcome, after) == ("ABORTED: the call was aborted", expected())
    assert chunks <= 2


@pytest.mark.parametrize("worker", [True, False])
def test_an_abort_stops_a_load_that_is_waiting_for_the_network(page, server, worker):
    asked, released = threading.Event(), threading.Event()
    server.behaviour.before = lambda _: server.seen[-1].path.endswith(".gguf") and (asked.set(), released.wait(60))
    script = (
        "globalThis.stop = new AbortController(); globalThis.outcome = failure(open({ worker, signal: stop.signal }));"
    )
    run(page, OPEN + script, worker=worker)
    while not asked.is_set():
        page.wait_for_timeout(20)
    assert page.evaluate("stop.abort(), outcome").startswith("ABORTED")
    released.set()
    assert run(page, f"{OPEN} return reply(await open({{ worker, backend: 'cpu' }}));", worker=worker) == expected()


def test_ctrl_c_stops_a_reply_and_then_the_chat(lanecast, tiny_gguf):
    with lanecast.start("chat", tiny_gguf, "--ignore-eos", "--seed", 1) as chat:
        for _ in range(2):
            chat.stdin.write(b"hi\n")
            chat.stdin.flush()
            assert chat.stdout.read1()
            chat.send_signal(signal.SIGINT)
            assert any(b"[stopped]" in line for line in chat.stderr)
            while select.select([chat.stdout], [], [], 0)[0]:
                chat.stdout.read1()
        chat.send_signal(signal.SIGINT)
        assert chat.wait(60) == -signal.SIGINT


def test_a_lost_device_rejects_every_call_and_a_new_load_works(page):
    script = f"""{OPEN} {DEVICES}
    const model = await open();
    const calls = [reply(model, 'hi', {{ max_tokens: 1000, ignore_eos: true }}), reply(model)].map(failure);
    setTimeout(() => gpu.device.destroy(), 50);
    const outcomes = [...(await Promise.all(calls)), await failure(reply(model))];
    await model.dispose();
    outcomes.push(await failure(open({{ onProgress: () => gpu.device.destroy() }})));
    return [outcomes, gpu.live(), await reply(await open())];
    """
    outcomes, live, after = run(page, script)
    assert ([outcome.split(":")[0] for outcome in outcomes], live, after) == (["DEVICE_LOST"] * 4, 0, expected())


def test_a_lost_device_under_an_onnx_session(page, site):
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Neg (x) }"), site / "neg.onnx")
    script = """
    const feeds = { x: new ort.Tensor('float32', [1, 2]) };
    const session = await ort.InferenceSession.create('/neg.onnx');
    const device = await ort.env.webgpu.device;
    device.destroy();
    const outcomes = await Promise.all([session.run(feeds), session.run(feeds)].map(failure));
    await device.lost;
    return [outcomes, [...(await (await ort.InferenceSession.create('/neg.onnx')).run(feeds)).y.data]];
    """
    outcomes, after = run_onnx(page, script)
    assert ([outcome.split(":")[0] for outcome in outcomes], after) == (["DEVICE_LOST"] * 2, [-1, -2])


def test_a_full_device_refuses_before_the_weights_and_a_cache_that_cannot_grow_loses_nothing(page):
    script = f"""{OPEN} {DEVICES}
    let progress = 0;
    gpu.room = 300_000;
    const outcomes = [await failure(open({{ onProgress: () => progress++ }})), progress, gpu.live()];
    gpu.room = Infinity;
    const model = await open({{ isWarm: true }});
    await reply(model);
    gpu.room = gpu.live();
    return [...outcomes, await failure(reply(model, 'z'.repeat(1500))), await reply(model)];
    """
    refusal, progress, live, growth, after = run(page, script)
    needed, given = map(
        int, re.match(r"OUT_OF_MEMORY: the model needs (\d+) bytes .* gave only (\d+)", refusal).groups()
    )
    assert given <= 300_000 < needed
    assert (progress, live, growth.split(":")[0], after) == (0, 0, "OUT_OF_MEMORY", expected())


def test_a_memory_limit_lowers_the_context_or_refuses_before_the_weights(lanecast, page, server, site):
    config = TINY | {"vocab_size": 70_001, "max_position_embeddings": 32_768}
    write_gguf(site / "big.gguf", config, weights := random_weights(config))
    bench = ["bench", f"{server.url}/big.gguf", "-p", 0, "-n", 1, "--draft", "off", "--memory-limit"]
    lanecast.fails("OUT_OF_MEMORY", r"needs 2\d{7} bytes.*limit is 10485760", *bench, "10MiB")
    outcome = run(page, "return failure(loadOnGpu('/big.gguf', { memoryLimit: 10e6 }))")
    assert re.match(r"OUT_OF_MEMORY: .*needs 2\d{7} bytes.*limit is 10000000", outcome)
    assert {seen.range for seen in server.downloads(".gguf")} == {f"bytes=0-{CHUNK - 1}"}

    limit = sum(weight.nbytes for weight in weights.values()) + (6 << 20)
    context = int(re.search(r"the context is (\d+) tokens, not 32768", lanecast.run(*bench, limit).stderr)[1])
    assert 0.9 * limit < lanecast.json(*bench, limit, "--depth", context - 2)["memory"]["peak_bytes"] <= limit


@pytest.mark.parametrize(
    ("faults", "subgroups"),
    [
        pytest.param([BAD_SUBGROUPS], False, id="wrong sums"),
        pytest.param([["subgroupMax(", "nonsense("]], False, id="no compilation", marks=pytest.mark.full),
        pytest.param([], True, id="sound", marks=pytest.mark.full),
    ],
)
def test_a_faulty_driver_gets_plainer_kernels(page, faults, subgroups):
    warnings = []
    page.on("console", lambda message: warnings.append(message.text))
    script = f"""{OPEN} {DEVICES} {REAL_GPU} {SLOW_ANSWERS}
    const model = await open();
    return [model.device, await reply(model)];
    """
    device, text = run(page, script, faults=faults)
    assert (device["software"], device["subgroups"], text) == (False, subgroups, expected())
    assert any("going on without subgroups" in warning for warning in warnings) != subgroups


def test_a_driver_that_is_wrong_in_any_case_is_refused(page):
    script = (
        f"{OPEN} {DEVICES} {REAL_GPU} return [await failure(open()), await failure(ort.env.webgpu.device), gpu.live()];"
    )
    *outcomes, live = run_onnx(page, script, faults=[BAD_NORMS])
    assert all(re.match("GPU: .*fails a test of its kernels: a result is off by", outcome) for outcome in outcomes)
    assert live == 0


@pytest.mark.parametrize(("runs", "loads"), [(40, 4), only_full(1000, 50)])
def test_memory_is_flat_over_many_runs_and_loads(page, site, runs, loads):
    """Wasm memory grows by whole pages, so only the full count finds a small leak."""
    onnx.save(
        parse("(float[n, 64] x) => (float[n, 64] y) { y = MatMul (x, w) }", w=np.eye(64, dtype="f")), site / "m.onnx"
    )
    page.evaluate(f"() => {{ {WATCH} }}")
    script = f"""{OPEN} {DEVICES}
    const measure = () => ((calls.length = 0), [gpu.live(), ...memories.map(({{ buffer }}) => buffer.byteLength)]);
    // A context of 2 needs the fewest shaders, which a software adapter is slow to compile.
    const both = async (context) => {{
      const [model, session] = [await open({{ context }}), await ort.InferenceSession.create('/m.onnx')];
      const x = new ort.Tensor('float32', new Float32Array(3 * 64), [3, 64]);
      const generate = (index) =>
        context > 2 ? reply(model, `hi ${{index % 7}}`, {{ max_tokens: 2 }}) : model.bench({{ prefill: 0, decode: 1 }});
      const use = (index) => Promise.all([generate(index), session.run({{ x }})]);
      return [use, () => Promise.all([model.dispose(), session.release()])];
    }};
    const repeated = async (count, work) => {{
      const seen = [];
      for (let index = 0; index < count; index++) seen.push((await work(index), measure()));
      return seen;
    }};
    const [use, close] = await both(64);
    const inUse = await repeated(runs, use);
    await close();
    return [inUse, await repeated(loads, async (index) => {{
      const [use, close] = await both(2);
      await use(index);
      await close();
    }})];
    """
    in_use, disposed = run_onnx(page, script, runs=runs, loads=loads)
    assert in_use[10] == in_use[-1]
    assert disposed[2] == disposed[-1]
    assert (in_use[-1][0] > 0, disposed[-1][0], len(disposed[-1])) == (True, 0, 3)
