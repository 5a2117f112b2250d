"""The npm package in Firefox and WebKit. A browser is slow to start, so a test does much in one visit."""

import onnx
import pytest

from support import llama
from support.browser import COMPILE, saved_shaders
from support.demo import install
from support.graphs import parse
from support.llama import TINY, random_weights
from support.other_browsers import Listener, current_firefox, old_firefox, run_in, webkit
from support.scripted import write_scripted
from support.vocabulary import chat_text, tiny_tokenizer

ANSWER = """
const answer = async (options) => {
  const model = await load('/tiny.gguf', { kvCache: 'f32', ...options });
  const reply = await model.chat.completions.create(ask('hi', { max_tokens: 6 }));
  await model.dispose();
  return [model.device.backend, reply.choices[0].message.content];
};
"""

# Runs a graph, and reads a tensor back by each of two ways. A readback is held until the page has nudged the queue.
NUDGED_READBACKS = """
const [{ submit }, { mapAsync }] = [GPUQueue.prototype, GPUBuffer.prototype];
let [onNudge, nudges] = [() => {}, 0];
GPUQueue.prototype.submit = function (buffers) {
  if (buffers.length === 0) onNudge(nudges++);
  return submit.call(this, buffers);
};
GPUBuffer.prototype.mapAsync = function (...args) {
  const nudged = new Promise((resolve, reject) => {
    onNudge = resolve;
    setTimeout(reject, 20_000, new Error('no empty submission came'));
  });
  return Promise.all([mapAsync.apply(this, args), nudged]);
};
const ort = await import('/lanecast/onnx/index.js');
const readbacks = [];
for (const preferredOutputLocation of ['cpu', 'gpu-buffer']) {
  const session = await ort.InferenceSession.create('/neg.onnx', { preferredOutputLocation });
  const { y } = await session.run({ x: new ort.Tensor('float32', [1, 2]) });
  readbacks.push([y.location, ...(await y.getData())]);
}
const before = nudges;
await new Promise((resolve) => setTimeout(resolve, 50));
const idleNudges = nudges - before;
"""


@pytest.fixture
def listener(site):
    server = Listener(site)
    yield server
    server.stop()


def expected():
    prompt = tiny_tokenizer().encode(chat_text(("user", "hi"))).ids
    return tiny_tokenizer().decode(llama.greedy(TINY, random_weights(TINY), prompt, 6))


@pytest.mark.usefixtures("tiny_gguf")
@pytest.mark.parametrize(("firefox", "lists_every_limit"), [(old_firefox, False), (current_firefox, True)])
def test_firefox_answers_on_webgpu_and_on_the_cpu(listener, site, firefox, lists_every_limit):
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Neg (x) }"), site / "neg.onnx")
    script = f"""{ANSWER}
    const [found, {{ limits }}] = [await probe(), await navigator.gpu.requestAdapter()];
    const answers = [await answer({{ backend: 'webgpu' }}), await answer({{ backend: 'cpu' }})];
    const chosen = await load('/tiny.gguf', {{ context: 2 }});
    await chosen.dispose();
    {NUDGED_READBACKS}
    return [found, chosen.device, 'maxStorageBuffersInVertexStage' in limits, answers, readbacks, idleNudges];
    """
    found, chosen, is_listed, answers, readbacks, idle_nudges = run_in(firefox, listener, script)
    assert is_listed == lists_every_limit
    assert answers == [["webgpu", expected()], ["cpu", expected()]]
    assert found["backend"] == chosen["backend"] == ("cpu" if found["gpu"]["software"] else "webgpu")
    assert len(listener.downloads(".gguf")) == 1
    assert (readbacks, idle_nudges) == ([["cpu", -1, -2], ["gpu-buffer", -1, -2]], 0)


def test_firefox_compiles_the_shaders_that_need_f16(listener):
    shaders = {name: source for name, source in saved_shaders().items() if source.startswith("enable f16;")}
    assert shaders
    assert run_in(current_firefox, listener, COMPILE, shaders=shaders, feature="shader-f16") == []


def test_webkit_answers_on_the_cpu_and_caches(listener, tiny_gguf):
    script = f"""{ANSWER}
    return [await probe(), [await answer(), await answer()], await cache.list()];
    """
    found, answers, cached = run_in(webkit, listener, script)
    assert (found["backend"], [it["code"] for it in found["problems"]]) == ("cpu", ["NO_WEBGPU"])
    assert answers == [["cpu", expected()]] * 2
    assert [model["bytes"] for model in cached] == [tiny_gguf.stat().st_size]
    assert len(listener.downloads(".gguf")) == 1


@pytest.mark.full
@pytest.mark.parametrize(("firefox", "form"), [(old_firefox, "safetensors"), (current_firefox, "q4_k_m.gguf")])
def test_smollm2_names_paris_on_webgpu_in_firefox(request, listener, site, firefox, form):
    if form == "safetensors":
        model = request.getfixturevalue("smollm2") / "model.safetensors"
    else:
        model = request.getfixturevalue("forms") / form
    (site / "model").symlink_to(model.parent)
    script = """
    const model = await loadOnGpu(url, { isWarm: true });
    const reply = await model.chat.completions.create(ask('What is the capital of France?', { max_tokens: 8 }));
    return reply.choices[0].message.content;
    """
    assert "Paris" in run_in(firefox, listener, script, timeout=900, url=f"/model/{model.name}")


@pytest.mark.parametrize("command", [current_firefox, webkit])
def test_the_demo_loads_a_model_and_answers(listener, site, command):
    write_scripted(site / "scripted")
    script = """
    const frame = Object.assign(document.createElement('iframe'), { src: address, width: 360, height: 640 });
    await new Promise((go) => document.body.appendChild(frame).addEventListener('load', go));
    const find = (selector) => frame.contentDocument.querySelector(selector);
    const submit = async (selector, value, isDone) => {
      Object.assign(find(selector), { value }).form.requestSubmit();
      while (!isDone() && !find('[data-state=failed]')) await new Promise((go) => setTimeout(go, 20));
    };
    await submit('#source', '/scripted/', () => !find('#chat').hidden);
    await submit('#prompt', 'hi', () => !find('#send').ariaDisabled);
    const { right, bottom } = find('#send').getBoundingClientRect();
    return [find('[data-state=failed]')?.textContent, find('.assistant')?.textContent, right < 360 && bottom < 640];
    """
    assert run_in(command, listener, script, address=install(listener, listener)) == [None, "Good morning.", True]
