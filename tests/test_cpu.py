"""The CPU backend in a page: its threads, its choice of instructions, and how its work is stopped.

The stopped jobs would outlast the deadline for hangs. src/backend/kernel_tests/cpu.rs checks the kernels.
"""

import numpy as np
import onnx
import pytest

from support.browser import navigate, run, run_onnx, run_session
from support.encoders import write_encoder
from support.graphs import assert_same, parse, reference
from support.llama import TINY, WIDE, random_weights
from support.safetensors_model import write_safetensors

rng = np.random.default_rng(5)

NETWORK = """(float[1, 16, 40, 40] x) => (float[] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, filters)  b = Relu (a)  flat = Flatten <axis = 2> (b)
    codes, scale, zero = DynamicQuantizeLinear (x)  rows = Flatten <axis = 2> (codes)
    sums = MatMulInteger (rows, bytes, zero)  floats = Cast <to = 1> (sums)  scaled = Mul (floats, scale)
    product = MatMul (flat, weight)  y = Concat <axis = 0> (product, scaled)
}"""

# With `n` at 4,000, that is 2^43 multiplications.
ENDLESS = """(float[1] x, int64[4] n) => (float[] y) {
    s = Expand (x, n)  a = Conv (s, w)  y = ReduceMax <keepdims = 0> (a)
}"""


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def wasm_files(server):
    return {seen.path.rsplit("/", 1)[1].removesuffix(".wasm") for seen in server.downloads(".wasm")}


@pytest.fixture
def network(site):
    # Of seven bits, since onnxruntime's products saturate on some processors.
    weights = {"filters": floats(64, 16, 3, 3), "weight": floats(1600, 70)}
    model = parse(NETWORK, **weights, bytes=rng.integers(-64, 64, (1600, 70), np.int8))
    onnx.save(model, site / "network.onnx")
    feeds = {"x": floats(1, 16, 40, 40)}
    return feeds, reference(model, feeds)


@pytest.mark.parametrize("provider", ["wasm", "cpu"])
def test_a_graph_stays_on_the_cpu_if_it_is_asked_to(page, network, provider):
    page.evaluate("() => { navigator.gpu.requestAdapter = () => { throw new Error('it asked for a GPU'); }; }")
    feeds, want = network
    assert_same(run_session(page, "/network.onnx", [feeds], executionProviders=[provider])[0], want)


def test_a_browser_without_relaxed_simd(page, server, network):
    page.evaluate("() => { WebAssembly.validate = () => false; }")
    feeds, want = network
    assert_same(run_session(page, "/network.onnx", [feeds], executionProviders=["wasm"])[0], want)
    assert {"onnx_simd", "onnx_relaxed"} & wasm_files(server) == {"onnx_simd"}


@pytest.mark.parametrize(("isolates", "asked", "helpers"), [(False, 0, 0), (True, 0, 2), (True, 2, 1), (True, 1, 0)])
def test_a_graph_takes_threads_on_an_isolated_page(page, server, app, network, isolates, asked, helpers):
    server.behaviour.isolates = isolates
    navigate(page, app)
    script = """
    Object.defineProperty(navigator, 'hardwareConcurrency', { value: 3 });
    globalThis.started = 0;
    globalThis.Worker = class extends Worker { constructor(...all) { super(...all); started++; } };
    ort.env.wasm.numThreads = asked;
    """
    run_onnx(page, script, asked=asked)
    feeds, want = network
    first, *others = run_session(page, "/network.onnx", [feeds] * 30, executionProviders=["wasm"])
    assert page.evaluate("started") == helpers
    assert_same(first, want)
    # The later runs are shared, since the helpers have started by then.
    assert all(np.array_equal(other[0], first[0]) for other in others)


def test_a_reply_is_the_same_with_threads(page, server, site, app):
    write_safetensors(site / "wide", WIDE, random_weights(WIDE))
    server.behaviour.isolates = True
    navigate(page, app)
    script = """
    const answer = async (threads) => {
      const model = await load('/wide/model.safetensors', { backend: 'cpu', quantize: 'q4_0', threads });
      const reply = await model.chat.completions.create(ask('hi '.repeat(99), { max_tokens: 30, logprobs: true }));
      await model.dispose();
      return reply.choices[0].logprobs.content;
    };
    return [crossOriginIsolated, await answer(1), await answer(undefined)];
    """
    is_isolated, alone, shared = run(page, script)
    assert is_isolated
    assert alone == shared != []


def test_a_signal_ends_a_graph(page, site):
    onnx.save(parse(ENDLESS, w=floats(1, 1, 750, 750)), site / "endless.onnx")
    script = """
    const session = await ort.InferenceSession.create('/endless.onnx', { executionProviders: ['wasm'] });
    const feeds = (n) => ({ x: new ort.Tensor('float32', [0]), n: new ort.Tensor('int64', [1n, 1n, n, n]) });
    const signal = AbortSignal.timeout(300);
    const ends = await Promise.all([0, 1].map(() => failure(session.run(feeds(4000n), { signal }))));
    ends.push(await failure(ort.InferenceSession.create('/endless.onnx', { signal })));
    return [ends.map((end) => end.split(':')[0]), (await session.run(feeds(750n))).y.data[0]];
    """
    assert run_onnx(page, script) == [["ABORTED"] * 3, 0]


@pytest.mark.parametrize("worker", [True, False])
def test_a_signal_or_dispose_ends_a_prompt_and_a_benchmark(page, site, worker):
    config = TINY | {"max_position_embeddings": 1 << 20}
    write_safetensors(site / "long", config, random_weights(config))
    script = """
    const model = await load('/long/model.safetensors', { backend: 'cpu', context: 1 << 20, parallel: 1, worker });
    const hi = async () => (await model.chat.completions.create(ask('hi', { max_tokens: 4 }))).choices[0].message;
    const long = (signal) => model.completions.create({ prompt: Array(900_000).fill(7), max_tokens: 1 }, { signal });
    const bench = (signal) => model.bench({ prefill: 900_000, decode: 1, runs: 1 }, { signal });
    const [replies, ends] = [[await hi()], []];
    for (const job of [long, bench]) {
      ends.push(await failure(job(AbortSignal.timeout(1000))));
      replies.push(await hi());
    }
    const last = failure(long());
    await new Promise((resolve) => setTimeout(resolve, 1000));
    await model.dispose();
    return [replies, [...ends, await last].map((end) => end.split(':')[0])];
    """
    replies, ends = run(page, script, worker=worker)
    assert replies == replies[:1] * 3
    assert ends == ["ABORTED", "ABORTED", "DISPOSED"]


def test_a_short_request_passes_a_long_batch_of_embeddings(page, site):
    write_encoder(site / "bert")
    script = """
    const model = await load('/bert/model.safetensors', { backend: 'cpu' });
    const embed = (input, signal) => model.embeddings.create({ input }, { signal });
    const before = await embed('the');
    const stop = new AbortController();
    const long = failure(embed(Array.from({ length: 2048 }, (_, at) => 'the '.repeat(50 + (at % 9))), stop.signal));
    const after = await embed('the');
    stop.abort();
    return [before.data, after.data, await long];
    """
    before, after, end = run(page, script)
    assert before == after
    assert end.startswith("ABORTED")
