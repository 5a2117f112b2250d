"""Graphs as exporters spell them: that they reach the fused kernels, and still equal onnxruntime."""

from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support.browser import run
from support.exports import merged, torch_export
from support.gguf_model import write_gguf
from support.graphs import MICROSOFT, assert_same, parse, reference
from support.llama import TINY, error, random_weights, some_tokens
from support.onnx_model import Style, build_onnx, onnxruntime_logits, write_onnx
from support.vocabulary import write_text_files

FORCED = ["--force-pass", "all"]
LLAMAS = ["llama-traced", "llama-dynamo", "llama-opset23", "llama-f16", "qwen3"]
rng = np.random.default_rng(4)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def save(lanecast, model):
    onnx.save(model, path := lanecast.folder / "model.onnx")
    return path


def needs(lanecast, model, *options):
    return lanecast.json("inspect", save(lanecast, model), *options)["needs"]


def kernels(lanecast, model, *options):
    return [name.split(".")[0] for name in needs(lanecast, model, *options)["dispatches"]]


def fired(lanecast, model, *options):
    return {it["name"]: it["fired"] for it in needs(lanecast, model, *options)["passes"] if it["fired"]}


def measure(lanecast, model, *options, prompt=21, count=6):
    path, tokens = save(lanecast, model), some_tokens(prompt)
    generated, got = lanecast.logits(path, tokens, count, "--kv-cache", "f32", *options)
    return error(got, onnxruntime_logits(path, tokens, generated, 16))


@pytest.mark.parametrize("options", [[], FORCED, ["--disable-pass", "all"], ["--backend", "cpu"]], ids=str)
@pytest.mark.parametrize("name", [*LLAMAS, "gpt2", "cohere", "phi"])
def test_torch_decoders_equal_onnxruntime(lanecast, name, options):
    assert measure(lanecast, torch_export(name), *options) < (2e-2 if name == "llama-f16" else 1e-4)


@pytest.mark.parametrize("name", LLAMAS)
def test_a_torch_llama_takes_8_dispatches_a_layer_or_6_if_forced(lanecast, name):
    for options, per_layer in [([], 8), (FORCED, 6)]:
        found = kernels(lanecast, torch_export(name), *options)
        first, second = (index for index, kernel in enumerate(found) if kernel == "attention_vector")
        # A norm of the heads keeps RoPE out of the QKV product.
        assert second - first == per_layer + (name == "qwen3")
        assert len(found) <= 2 * per_layer + 10


@pytest.mark.parametrize("name", ["llama-dynamo", "fused"])
def test_any_pass_that_fires_can_be_disabled(lanecast, name):
    model = build_onnx(Style(packed_qkv=False)) if name == "fused" else torch_export(name)
    names = fired(lanecast, model)
    assert len(names) >= 8
    for name in names:
        assert name not in fired(lanecast, model, "--disable-pass", name)
        assert measure(lanecast, model, "--disable-pass", name, count=2) < 1e-4, name


@pytest.mark.parametrize("name", ["bert-traced", "bert-dynamo", "vit-traced", "vit-dynamo"])
def test_torch_encoders_run_flash_attention(lanecast, name):
    model, feeds = torch_export(name), {"pixels": floats(2, 3, 32, 32)}
    if name.startswith("bert"):
        mask = (np.arange(19) < np.array([[19], [4]])).astype(np.int64)
        feeds = {"input_ids": rng.integers(0, 301, (2, 19)), "attention_mask": mask}
    assert_same(lanecast.graph(model, feeds), reference(model, feeds))
    found = kernels(lanecast, model)
    assert (found.count("attention_vector") + found.count("attention_tile"), "softmax" in found) == (2, False)
    assert (found.count("norm") + found.count("add_norm"), fired(lanecast, model)["gelu"]) == (5, 2)


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize(
    ("threshold", "prompt", "count"), [(24, 23, 1), (24, 24, 1), (24, 25, 1), (24, 20, 9), (24, 24, 3), (520, 530, 2)]
)
def test_longrope_around_its_threshold(lanecast, positions, threshold, prompt, count):
    model = build_onnx(Style(threshold=threshold, positions=positions, packed_qkv=False))
    assert "constant-select" in fired(lanecast, model)
    path, tokens = save(lanecast, model), some_tokens(prompt)
    for options in [[], ["--backend", "cpu"], ["--disable-pass", "constant-select"]]:
        generated, got = lanecast.logits(path, tokens, count, "--kv-cache", "f32", *options)
        # Each row as a prompt of its own, so that no key is from before the threshold.
        want = [onnxruntime_logits(path, tokens + generated[:at], [], 16)[0] for at in range(count)]
        assert error(got, np.array(want)) < 1e-4


@pytest.mark.parametrize("style", [Style(threshold=90), Style(hybrid=MICROSOFT)], ids=["longrope", "recurrent"])
def test_a_reply_does_not_depend_on_what_was_asked_before(page, site, style):
    write_onnx(site / "export/model.onnx", style)
    write_text_files(site / "export")
    script = """
    const questions = ['Hello', 'Hello' + ' there'.repeat(40), 'Hello you', 'Hello'];
    const answer = async (model, question) => {
      const reply = await model.chat.completions.create(ask(question, { max_tokens: 6, ignore_eos: true }));
      return [reply.choices[0].message.content, reply.usage.prompt_tokens];
    };
    const start = () => load('/export/model.onnx', { kvCache: 'f32', backend: 'cpu', worker: false });
    const [used, replies] = [await start(), []];
    for (const text of questions) replies.push([await answer(used, text), await answer(await start(), text)]);
    return replies;
    """
    used, fresh = zip(*run(page, script), strict=True)
    assert used == fresh
    assert fresh[0][1] < 84 < 90 < fresh[1][1]


def test_both_branches_of_a_merged_decoder(lanecast):
    model = merged(torch_export("llama-dynamo"))
    assert measure(lanecast, model) < 1e-4
    assert kernels(lanecast, model) == kernels(lanecast, torch_export("llama-dynamo"))
    for past in [0, 5]:
        feeds = {port.name: floats(1, 2, 5, 16) for port in model.graph.input if port.name.startswith("past")}
        feeds |= {"input_ids": np.array([[5, 9, 2]]), "position_ids": past + np.arange(3)[None]}
        feeds |= {"attention_mask": np.ones((1, past + 3), np.int64), "use_cache_branch": np.array([past > 0])}
        assert_same(lanecast.graph(model, feeds), reference(model, feeds))


def test_a_decoder_with_no_causal_mask_takes_its_prompt_token_by_token(lanecast):
    graph = """(int64[1, new] input_ids, float[1, 1, old, 16] past_key, float[1, 1, old, 16] past_value)
        => (float[1, new, 301] logits, float[1, 1, all, 16] present_key, float[1, 1, all, 16] present_value) {
        embedded = Gather (table, input_ids)
        x = Unsqueeze (embedded, zero)
        v = MatMul (x, w)
        present_key = Concat <axis = 2> (past_key, x)
        present_value = Concat <axis = 2> (past_value, v)
        k = Transpose <perm = [0, 1, 3, 2]> (present_key)
        scores = MatMul (x, k)
        weights = Softmax (scores)
        attended = MatMul (weights, present_value)
        y = MatMul (attended, head)
        logits = Squeeze (y, zero)
    }"""
    weights = {"table": floats(301, 16) / 3, "w": floats(16, 16), "head": floats(16, 301), "zero": np.array([0])}
    path, prompt = save(lanecast, parse(graph, **weights)), some_tokens(12)
    generated, got = lanecast.logits(path, prompt, 3, "--kv-cache", "f32")
    assert error(got, onnxruntime_logits(path, prompt[:1], prompt[1:] + generated, 16)[11:]) < 1e-4
    assert lanecast.json("bench", path, "-p", 12, "-n", 1)["prefill_kernels"].keys().isdisjoint(["attention_tile"])


@pytest.mark.parametrize("options", [[], ["--backend", "cpu"]], ids=str)
def test_an_f16_layer_norm_survives_a_value_800_from_the_mean(lanecast, options):
    graph = """(float16[3, 64] x) => (float16[3, 64] y) {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub (x, mean)
        squares = Pow (centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        shifted = Add (variance, epsilon)
        deviation = Sqrt (shifted)
        y = Div (centred, deviation)
    }"""
    x = floats(3, 64).astype(np.float16)
    x[1, 7] = 820
    exact = (x - x.mean(-1, np.float64, keepdims=True)) / np.sqrt(x.var(-1, np.float64, keepdims=True) + 1e-3)
    model = parse(graph, 14, two=np.array(2, np.float16), epsilon=np.array(1e-3, np.float16))
    assert_same(lanecast.graph(model, {"x": x}, *options), [exact.astype(np.float16)], 1e-3)
    assert fired(lanecast, model)["layer-norm"] == 1


def test_a_quantized_convolution_with_batch_norm_is_one_dispatch(lanecast):
    graph = """(float[2, 6, 9, 9] x) => (float[2, 8, 7, 7] y) {
        once = DequantizeLinear (codes, step)
        again = QuantizeLinear <output_dtype = 3> (once, step)
        w = DequantizeLinear (again, step)
        convolved = Conv (x, w)
        normed = BatchNormalization (convolved, gain, bias, mean, variance)
        y = Relu (normed)
    }"""
    weights = {"codes": rng.integers(-128, 128, (8, 6, 3, 3), np.int8), "step": np.array(0.01, np.float32)}
    model = parse(graph, **weights, gain=floats(8), bias=floats(8), mean=floats(8), variance=floats(8) ** 2 + 0.1)
    feeds = {"x": floats(2, 6, 9, 9)}
    assert_same(lanecast.graph(model, feeds), reference(model, feeds))
    assert kernels(lanecast, model) == ["conv"]
    assert {"quantize-pairs", "fold-weights", "conv-batch-norm", "epilogue"} <= fired(lanecast, model).keys()


def test_a_delta_net_takes_in_its_gates(lanecast):
    model = build_onnx(Style(hybrid=MICROSOFT))
    assert {"l2-norm": 2, "linear-attention-gates": 1}.items() <= fired(lanecast, model).items()
    result = lanecast.json("bench", save(lanecast, model), "-p", 40, "-n", 1)
    steps = [{name.split(".")[0] for name in result[f"{step}_kernels"]} for step in ("prefill", "decode")]
    assert [sorted(name for name in names if name.startswith("linear")) for names in steps] == [
        ["linear_chunked", "linear_prepare"],
        ["linear_recurrent"],
    ]
    assert measure(lanecast, build_onnx(Style(hybrid=MICROSOFT, threshold=900)), prompt=600) < 1e-4


def test_inspect_tells_why_a_pass_did_not_fire(lanecast):
    model = parse("(float[9] x) => (float[9] y, float[9] s) { s = Sigmoid (x) y = Mul (x, s) }")
    silu = next(it for it in needs(lanecast, model)["passes"] if it["name"] == "silu")
    [(reason, count)] = silu.pop("near_misses").items()
    assert (silu, count) == ({"name": "silu", "effect": "bit-exact", "enabled": True, "fired": 0}, 1)
    assert "output" in reason
    assert f"silu: fired 0\n{'':12}   left 1: {reason}\n" in lanecast.output("inspect", "model.onnx")


def texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_repeated_layers_are_shown_once(lanecast, tmp_path):
    drawings = []
    for layers in [5, 12]:
        config = TINY | {"num_hidden_layers": layers}
        model = write_gguf(tmp_path / "model.gguf", config, random_weights(config))
        assert f"  {layers} times:\n" in lanecast.output("inspect", model, "--graph", "graph.svg")
        drawings.append(texts(tmp_path / "graph.svg"))
    assert [(few, many) for few, many in zip(*drawings, strict=True) if few != many] == [("4 times", "11 times")]


def test_names_stay_text_in_the_drawing(lanecast, tmp_path):
    name = "</text><script>a & b</script>"
    ports = [[helper.make_tensor_value_info(port, TensorProto.FLOAT, [3])] for port in (name, "y\x01")]
    model = helper.make_model(helper.make_graph([helper.make_node("Relu", [name], ["y\x01"])], "main", *ports))
    lanecast.output("inspect", save(lanecast, model), "--graph", "graph.svg")
    assert any(name in text for text in texts(tmp_path / "graph.svg") if text)
    assert "<script" not in (tmp_path / "graph.svg").read_text()
