"""ONNX decoders as transformers.js has them, against onnxruntime: most take their embeddings from a second graph."""

from dataclasses import replace

import onnx
import pytest
from onnx import TensorProto, helper

from support.exports import merged, torch_export
from support.llama import TINY, error, some_tokens
from support.onnx_model import MICROSOFT, Style, build_embedding, build_onnx, onnxruntime_logits, write_onnx
from support.vocabulary import write_text_files

EXACT, WITH_F16 = 1e-4, 2e-2
CPU = ["--backend", "cpu"]
RUN = ["--tokens", "5,6", "--max-tokens", 1, *CPU]

SEPARATE = Style(embedded=("inputs_embeds",), positions=True, packed_qkv=False)
# With the inputs of these models' exports.
STYLES = {
    "smolvlm": SEPARATE,
    "gemma4": replace(SEPARATE, embedded=("inputs_embeds", "per_layer_inputs"), keeps_logits=True),
    "qwen35": replace(SEPARATE, hybrid=MICROSOFT, short_state_names=True, three_axes=True, keeps_logits=True),
}


@pytest.fixture
def export(site):
    (site / "owner/export/onnx").mkdir(parents=True)
    write_text_files(site / "owner/export")
    return site / "owner/export"


def save(export, name, model):
    path = export / f"onnx/{name}.onnx"
    onnx.save(model, path, save_as_external_data=True, location=f"{name}.onnx_data")
    return path


def write_pair(export, style, suffix=""):
    decoder = save(export, f"decoder_model_merged{suffix}", build_onnx(style))
    return decoder, save(export, f"embed_tokens{suffix}", build_embedding(style))


def measure(lanecast, named, decoder, embedding, *options, prompt=21):
    tokens = some_tokens(prompt)
    generated, got = lanecast.logits(named, tokens, 6, "--kv-cache", "f32", *options)
    return error(got, onnxruntime_logits(decoder, tokens, generated, TINY["head_dim"], embedding))


@pytest.mark.parametrize("target", [CPU, []], ids=["cpu", "gpu"])
@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_a_separate_embedding_graph(lanecast, export, style, target):
    assert measure(lanecast, export, *write_pair(export, style), *target, prompt=70) < EXACT


def test_one_graph_that_is_told_how_many_logits_to_keep(lanecast, export):
    style = Style(hybrid=MICROSOFT, short_state_names=True, keeps_logits=True)
    assert measure(lanecast, export, write_onnx(export / "onnx/model.onnx", style), None, *CPU) < EXACT


def test_two_graphs_take_the_same_kernels_as_one(lanecast, export, tmp_path):
    def kernels(model):
        return lanecast.json("inspect", model, "--baseline")["needs"]["dispatches"]

    write_pair(export, SEPARATE)
    one, two = kernels(write_onnx(tmp_path / "model.onnx", replace(SEPARATE, embedded=()))), kernels(export)
    # The separate embedding is also scaled.
    assert [name for name in two if name != "map"] == [name for name in one if name != "map"]
    assert len(two) <= len(one) + 1


def test_a_merged_decoder_of_primitives_with_a_separate_embedding(lanecast, export):
    decoder = torch_export("llama-dynamo")
    graph = decoder.graph
    [lookup] = [node for node in graph.node if node.op_type == "Gather" and node.input[1] == "input_ids"]
    lookup.CopyFrom(helper.make_node("Identity", ["inputs_embeds"], lookup.output))
    for node in graph.node:
        # What is left are nodes that read its first two sizes.
        node.input[:] = [name.replace("input_ids", "inputs_embeds") for name in node.input]
    [tokens] = [port for port in graph.input if port.name == "input_ids"]
    tokens.CopyFrom(helper.make_tensor_value_info("inputs_embeds", TensorProto.FLOAT, ["batch", "new", 64]))
    paths = (
        save(export, "decoder_model_merged", merged(decoder)),
        save(export, "embed_tokens", build_embedding(SEPARATE)),
    )
    assert measure(lanecast, export, *paths, *CPU) < EXACT


@pytest.fixture
def pairs(export):
    """Three forms, with different weights, and the graph of a vision tower."""
    styles = {"": replace(SEPARATE, block=None), "_q4": SEPARATE, "_q4f16": replace(SEPARATE, half=True, block=16)}
    for suffix in styles:
        (export / f"onnx/vision_encoder{suffix}.onnx").write_bytes(b"never read")
    return {suffix: write_pair(export, style, suffix) for suffix, style in styles.items()}


@pytest.mark.parametrize(("suffix", "bound"), [("", EXACT), ("_q4", EXACT), ("_q4f16", WITH_F16)])
def test_a_decoder_takes_the_embedding_of_its_own_form(lanecast, pairs, suffix, bound):
    assert measure(lanecast, pairs[suffix][0], *pairs[suffix], *CPU) < bound


def test_a_form_with_no_embedding_of_its_own_takes_the_plain_one(lanecast, pairs):
    pairs["_q4"][1].unlink()
    assert measure(lanecast, pairs["_q4"][0], pairs["_q4"][0], pairs[""][1], *CPU) < EXACT


def test_a_folder_a_url_and_a_repository(lanecast, server, export, pairs):
    lanecast.env["HF_ENDPOINT"] = server.url
    for named in [export, f"{server.url}/owner/export/onnx/decoder_model_merged_q4.onnx", "owner/export"]:
        assert measure(lanecast, named, *pairs["_q4"], *CPU) < EXACT
    assert measure(lanecast, "owner/export:q4f16", *pairs["_q4f16"], *CPU) < WITH_F16


def test_a_missing_embedding_graph_is_named(lanecast, export):
    write_pair(export, SEPARATE)[1].unlink()
    lanecast.fails("NOT_FOUND", "embed_tokens", "complete", export, *RUN)


def test_an_input_that_the_embedding_graph_does_not_give(lanecast, export):
    save(export, "decoder_model_merged", build_onnx(STYLES["gemma4"]))
    save(export, "embed_tokens", build_embedding(SEPARATE))
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "per_layer_inputs", "complete", export, *RUN)


def test_a_token_past_the_separate_table(lanecast, export):
    write_pair(export, SEPARATE)
    lanecast.fails("TOKEN_OUT_OF_RANGE", "301", "complete", export, "--tokens", "5,301", *RUN[2:])
