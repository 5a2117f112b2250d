"""No part of a checkpoint is ignored, but what published ones carry unused."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import audio, encoders, llama, vision
from support.families import COLUMNS, family
from support.families_gguf import gguf_tensors, write_family_gguf
from support.hub import download
from support.llama import TINY, error, random_weights
from support.safetensors_model import write_safetensors
from support.whisper import write_whisper

CPU = ["--backend", "cpu"]
RUN = ["--tokens", "5,6", "--max-tokens", 1, *CPU]
SOME = np.ones(4, np.float32)


def add_tensors(folder, *names):
    file = folder / "model.safetensors"
    save_file(load_file(file) | dict.fromkeys(names, SOME), file)
    return folder


def change_json(file, change):
    file.write_text(json.dumps(json.loads(file.read_text()) | change))


def assert_starts_as_transformers(lanecast, path, model):
    _, rows = lanecast.logits(path, model.prompt, 1, "--kv-cache", "f32", *CPU)
    assert error(rows[:, COLUMNS], model.logits()[:1]) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.input_layernorm.bias",
        "model.layers.1.mlp.up_proj.lora_A.weight",
        "model.layers.2.mlp.up_proj.weight",
    ],
)
def test_an_unread_tensor_of_a_decoder_is_named(lanecast, tiny, name):
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", name, "complete", add_tensors(tiny, name), *RUN)


@pytest.mark.parametrize("name", ["blk.0.attn_sinks.weight", "blk.9.attn_norm.weight", "cls.output.bias"])
def test_an_unread_tensor_of_a_gguf_is_named(lanecast, site, name):
    model = family("qwen3")
    path = write_family_gguf(site / "model.gguf", model, gguf_tensors(model) | {name: SOME})
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", name, "complete", path, *RUN)


def test_what_published_decoders_carry_unused(lanecast, site):
    model = family("gemma4")
    last = model.config["num_hidden_layers"] - 1
    spare = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.audio_tower.conv1.weight"]
    spare += ["model.language_model.visual.blocks.0.norm1.weight", "v_head.summary.weight"]
    spare += [f"model.layers.{last}.self_attn.{part}.weight" for part in ["k_proj", "v_proj", "k_norm"]]
    add_tensors(model.write(site), *spare, f"model.layers.{last + 1}.eh_proj.weight")
    change_json(site / "config.json", {"num_nextn_predict_layers": 1})
    assert_starts_as_transformers(lanecast, site, model)

    model = family("qwen3")
    counts = {"qwen3.block_count": ["UINT32", 3], "qwen3.nextn_predict_layers": ["UINT32", 1]}
    spare = ["blk.2.nextn.eh_proj.weight", "blk.2.attn_q.weight", "v.blk.0.ln1.weight", "mm.0.weight"]
    more = replace(model, gguf_metadata=model.gguf_metadata | counts)
    path = write_family_gguf(site / "model.gguf", more, gguf_tensors(model) | dict.fromkeys(spare, SOME))
    assert_starts_as_transformers(lanecast, path, model)


def test_an_output_layer_is_used_with_its_bias_unless_it_is_a_copy(lanecast, site):
    untied = TINY | {"tie_word_embeddings": False}
    weights, bias = random_weights(untied), np.linspace(-1, 1, TINY["vocab_size"], dtype=np.float32)
    own = write_safetensors(site / "own", TINY, weights | {"lm_head.bias": bias})
    _, rows = lanecast.logits(own, [5, 6], 1, "--kv-cache", "f32", *CPU)
    assert error(rows, llama.logits(untied, weights, [5, 6])[-1:] + bias) < 1e-4

    def weight_bytes(model):
        return lanecast.json("inspect", model, *CPU)["needs"]["weight_bytes"]

    tied = random_weights(TINY)
    copied = write_safetensors(site / "copied", TINY, tied | {"lm_head.weight": tied["model.embed_tokens.weight"]})
    assert weight_bytes(copied) == weight_bytes(write_safetensors(site / "tied", TINY, tied)) < weight_bytes(own)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("classifier.weight", "is a head"),
        ("qa_outputs.weight", "is a head"),
        ("linear.weight", ""),
        ("encoder.layer.0.attention.self.distance_embedding.weight", ""),
    ],
)
def test_an_unread_tensor_of_an_embedder_is_named(lanecast, site, name, cause):
    model = add_tensors(encoders.write_encoder(site), name)
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", f"{name}.*{cause}", "embed", model, *CPU, "--text", "a")


def test_what_published_embedders_carry_unused(lanecast, site):
    spare = ["bert.pooler.dense.weight", "bert.embeddings.position_ids", "cls.predictions.bias"]
    spare += ["cls.seq_relationship.weight", "lm_head.dense.weight", "vocab_projector.bias"]
    model = add_tensors(encoders.write_encoder(site, "bert-old"), *spare)
    got = json.loads(lanecast.output("embed", model, *CPU, "--text", *encoders.TEXTS))
    assert error(np.array(got), np.load(encoders.FIXTURE)["bert-old"]) < 1e-4


def test_a_real_reranker_is_no_embedder(lanecast):
    model = download("cross-encoder/ms-marco-MiniLM-L6-v2", "model.safetensors")
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "use rerank", "embed", model, *CPU, "--text", "a")


@pytest.mark.full
def test_a_real_bert_with_its_pretraining_heads_loads(lanecast):
    model = download("google-bert/bert-base-uncased", "model.safetensors")
    assert len(json.loads(lanecast.output("embed", model, *CPU, "--pooling", "mean", "--text", "a"))[0]) == 768


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "layer_norm_eps", "1e-12"),
        ("config.json", "max_position_embeddings", 70.5),
        ("sentence_bert_config.json", "do_lower_case", "true"),
        ("config_sentence_transformers.json", "default_prompt_name", ["query"]),
        ("config_sentence_transformers.json", "truncate_dim", "8"),
    ],
)
def test_an_embedders_key_of_the_wrong_type_is_named(lanecast, site, file, key, value):
    change_json(encoders.write_prompted(site) / file, {key: value})
    lanecast.fails("INVALID_MODEL", key, "embed", site, *CPU, "--text", "a")


@pytest.mark.parametrize(
    ("key", "value"),
    [("rope_theta", "1e4"), ("tie_word_embeddings", 1), ("use_bidirectional_attention", "true"), ("eos_token_id", {})],
)
def test_a_decoders_key_of_the_wrong_type_is_named(lanecast, tiny, key, value):
    change_json(tiny / "config.json", {key: value})
    lanecast.fails("INVALID_MODEL", key, "complete", tiny, *RUN)


def test_a_key_of_the_wrong_type_in_an_inner_object_is_named(lanecast, tiny):
    change_json(tiny / "config.json", {"rope_parameters": {"full_attention": {"factor": "4"}}})
    lanecast.fails("INVALID_MODEL", "rope_parameters: full_attention: factor: ", "complete", tiny, *RUN)


@pytest.mark.parametrize(
    "key",
    [
        "qwen35.rope.freq_base",
        "qwen35.rope.dimension_sections",
        "qwen35.attention.recurrent_layers",
        "qwen35.attention.head_count_kv",
        "tokenizer.ggml.padding_token_id",
        "general.sampling.penalty_repeat",
    ],
)
def test_gguf_metadata_of_the_wrong_type_is_named(lanecast, site, key):
    model = family("qwen35")
    changed = replace(model, gguf_metadata=model.gguf_metadata | {key: ["STRING", "1"]})
    path = write_family_gguf(site / "model.gguf", changed, gguf_tensors(model))
    lanecast.fails("INVALID_MODEL", key, "complete", path, *RUN)


def test_a_vision_encoder_ignores_no_tensor_of_a_layer_and_no_setting(lanecast, site):
    model, image = vision.case("gemma3").write(site), vision.images(site, [[20, 20]])
    encode = ["encode", model, *image, "--out", "encoded.npy", *CPU]
    query = next(name for name in load_file(model / "model.safetensors") if "vision" in name and "q_proj.w" in name)
    add_tensors(model, query.replace("q_proj", "gate"))
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", r"self_attn\.gate", *encode)
    (model / "processor_config.json").write_text(json.dumps({"image_processor": {"do_resize": "false"}}))
    lanecast.fails("INVALID_MODEL", "do_resize", *encode)


def test_whisper_ignores_no_tensor(lanecast, site):
    model, name = write_whisper(site, audio.case("whisper")), "adapter.weight"
    add_tensors(model, f"model.encoder.{name}")
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", name, "transcribe", model, audio.FIXTURES / "english.flac", *CPU)
