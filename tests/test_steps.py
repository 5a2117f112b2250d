"""What a decode step costs a page, as far as that can be counted."""

import math
from collections import Counter

import pytest

from support import llama
from support.browser import DEVICES, WATCH, run
from support.llama import TINY, random_weights
from support.vocabulary import chat_text, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("tiny_gguf")

DISPATCHES = 21
# Attention over few keys has nothing to merge, in either layer.
LAUNCHES = DISPATCHES - 2
GENERATE = """
const model = await loadOnGpu('/tiny.gguf', { worker: false, draft: 'off' });
await model.bench({ prefill: 20, decode: 0, runs: 1 });
const generate = (max_tokens) =>
  model.chat.completions.create(ask('hi', { max_tokens, temperature: 1, ignore_eos: true }));
calls.length = imported = 0;
"""

# Holds back all readbacks until the page has nothing more to submit, and records how many were then waiting.
LATE_READBACKS = """
const [map, waiting, rounds] = [GPUBuffer.prototype.mapAsync, [], []];
let timer;
GPUBuffer.prototype.mapAsync = function (...args) {
  const mapped = map.apply(this, args);
  clearTimeout(timer);
  timer = setTimeout(async () => {
    await mapped;
    rounds.push(waiting.length);
    now += 100;
    for (const release of waiting.splice(0)) release();
  }, 30);
  return new Promise((release) => waiting.push(release)).then(() => mapped);
};
let now = 0;
performance.now = () => now;
"""


@pytest.fixture(autouse=True)
def watched(page):
    page.evaluate(f"() => {{ {WATCH} }}")


def test_a_step_creates_nothing_and_leaves_wasm_three_times_a_dispatch(page):
    script = f"{GENERATE} await generate(10); const count = imported; await model.dispose(); return [calls, count];"
    calls, imported = run(page, script)
    counts = Counter(calls)
    assert {name for name in counts if name.startswith("create")} == {"createCommandEncoder"}
    assert counts["beginComputePass"] == counts["submit"] == counts["mapAsync"] == 10
    # The prompt's step rotates apart in each layer, and copies the last positions of its sequences side by side.
    assert counts["dispatchWorkgroups"] == 10 * LAUNCHES + 2 + 1
    # The first step also writes the prompt and the settings.
    assert counts["writeBuffer"] == 10 + 2
    assert calls[: calls.index("getMappedRange")].count("submit") == 4
    assert calls[-1] == "GPUDevice.destroy"
    assert imported < 10 * (3 * LAUNCHES + 60)


def test_weights_load_while_shaders_compile_and_a_short_prompt_takes_the_steps_that_are_ready(page):
    """No shader is ready before the last weight. Then they are, one by one, but only until a program is whole."""
    script = """
    const [compile, held] = [GPUDevice.prototype.createComputePipelineAsync, []];
    GPUDevice.prototype.createComputePipelineAsync = function (descriptor) {
      const compiled = compile.call(this, descriptor);
      return new Promise((resolve) => held.push({ name: descriptor.label, end: () => (resolve(compiled), compiled) }));
    };
    const releaseUntil = async (isEnough) => {
      while (held.length > 0 && !isEnough()) await held.shift().end().then(() => new Promise((go) => setTimeout(go)));
    };
    const count = (name) => calls.filter((call) => call === name).length;
    let compiling;
    const onProgress = ({ loaded, total }) => {
      if (loaded < total || compiling) return;
      compiling = held.length;
      // Once the upload has been drained, nothing but the shaders holds up the load.
      const drained = new Promise((go) => setTimeout(go)).then(() => gpu.device.queue.onSubmittedWorkDone());
      drained.then(() => releaseUntil(() => count('createBindGroup') > 0));
    };
    const model = await loadOnGpu('/tiny.gguf', { worker: false, kvCache: 'f32', onProgress });
    setTimeout(releaseUntil, 120_000, () => false);
    const answer = async (text) => {
      const before = count('beginComputePass');
      const { choices, usage } = await model.chat.completions.create(ask(text, { max_tokens: 6 }));
      const taken = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens;
      return [choices[0].message.content, taken, count('beginComputePass') - before, held.length];
    };
    const answers = [await answer('hi')];
    await releaseUntil(() => held[0].name.startsWith('matmul'));
    answers.push(await answer('what is it'));
    return [answers, compiling, count('createComputePipelineAsync')];
    """
    answers, compiling, shaders = run(page, DEVICES + script)
    assert compiling == shaders
    for (text, taken, steps, held), question, longest in zip(answers, ["hi", "what is it"], [1, 8], strict=True):
        prompt = tiny_tokenizer().encode(chat_text(("user", question))).ids
        assert text == tiny_tokenizer().decode(llama.greedy(TINY, random_weights(TINY), prompt, 6))
        assert taken > 8
        assert steps == math.ceil(taken / longest) + 5
        assert held > 3


def test_readbacks_that_take_100_ms_are_waited_for_ever_less_often(page):
    """The page's clock is made up, so that the adapter's own speed plays no part."""
    rounds = run(page, f"{GENERATE} {LATE_READBACKS} await generate(128); return rounds;")
    assert (rounds[0], max(rounds), sum(rounds)) == (4, 32, 128)
    assert len(rounds) <= 10


def test_firefox_gets_empty_submissions_while_it_waits(page):
    page.evaluate("Object.defineProperty(navigator, 'userAgent', { value: 'Gecko/20100101 Firefox/150.0' }) && 0")
    counts = Counter(run(page, f"{GENERATE} {LATE_READBACKS} await generate(2); return calls;"))
    assert counts["submit"] > counts["beginComputePass"] == 2


@pytest.mark.parametrize("worker", [True, False])
def test_a_page_can_bench_and_profile(page, lanecast, tiny_gguf, worker):
    script = """
    const model = await loadOnGpu('/tiny.gguf', { worker });
    const refused = [await failure(model.bench({ tokens: 3 })), await failure(model.bench({ runs: 0 }))];
    return [refused, await model.bench({ prefill: 20, decode: 2, runs: 2, sampled: true, profile: worker })];
    """
    refused, result = run(page, script, worker=worker)
    assert [outcome.split(":")[0] for outcome in refused] == ["INVALID_ARGUMENT"] * 2
    assert result.keys() == lanecast.json("bench", tiny_gguf, "-p", 0, "-n", 0, "--backend", "cpu").keys()
    assert (len(result["decode_runs"]), result["dispatches_per_token"]) == (2, DISPATCHES)
    assert result["tuning"]["measured"] != result["software"]
    if worker:
        assert sum(kernel["dispatches"] for kernel in result["profile"]["decode"]) == LAUNCHES
        assert result["profile"]["prefill"][0]["gpu_seconds"] > 0
