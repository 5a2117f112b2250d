"""The cargo examples of the Rust API, against independent references. `cargo test` runs its doctests."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from support import audio, encoders, llama
from support.cli import BINARY, Lanecast
from support.graphs import reference
from support.hub import download
from support.vision import case, picture

SYSTEM = "Answer in one sentence."
AS_THE_EXAMPLE = ["--system", SYSTEM, "--prompt", "what is it", "--temperature", 0, "--max-tokens", 256]
AS_THE_EXAMPLE += ["--backend", "auto"]


def example(name, folder):
    return Lanecast(folder, str(Path(BINARY).parent / "examples" / name))


def test_each_token_of_a_chat_is_the_references_likeliest(tmp_path, smollm2, smollm2_config):
    questions = ["What is the capital of France?", "And of Italy?"]
    replies = example("chat", tmp_path).output(smollm2 / "model.safetensors", stdin="\n".join(questions)).splitlines()
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    tokens, generated = tokenizer.encode(f"<|im_start|>system\n{SYSTEM}<|im_end|>").ids, []
    for question, reply in zip(questions, replies, strict=True):
        tokens += tokenizer.encode(f"\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
        start = len(tokens)
        tokens += tokenizer.encode(f"{reply}<|im_end|>").ids
        generated += range(start, len(tokens))
    weights = {name: weight.astype(np.float32) for name, weight in load_file(smollm2 / "model.safetensors").items()}
    likeliest = llama.logits(smollm2_config, weights, tokens).argmax(-1)
    assert [tokens[at] for at in generated] == [likeliest[at - 1] for at in generated]


def test_a_chat_sees_an_image_as_the_binary_does(lanecast, site):
    model, replies = case("idefics3").write(site / "seeing"), []
    for size in [(8, 40), (30, 12)]:
        picture(*size).save(lanecast.folder / "photo.png")
        replies.append(example("chat", lanecast.folder).output(model, "photo.png", stdin="what is it"))
        assert replies[-1] == lanecast.output("chat", model, "--image", "photo.png", *AS_THE_EXAMPLE)
    assert replies[0] != replies[1]


def test_a_chat_hears_a_recording_as_the_binary_does(lanecast, site):
    model, replies = audio.case("qwen3a").write(site / "hearing"), []
    for length in [9000, 30000]:
        option, path = audio.recordings(lanecast.folder, [length])
        replies.append(example("chat", lanecast.folder).output(model, path, stdin="what is it"))
        assert replies[-1] == lanecast.output("chat", model, option, path, *AS_THE_EXAMPLE)
    assert replies[0] != replies[1]


def test_embeddings_rank_as_sentence_transformers_does(tmp_path):
    files = ["model.safetensors", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]
    model = download(encoders.MINILM, *files) / files[0]
    lines = example("embeddings", tmp_path).output(model, stdin="\n".join(encoders.SENTENCES)).splitlines()
    query, *others = np.load(encoders.FIXTURE)["minilm"]
    want = sorted(zip(np.array(others) @ query, encoders.SENTENCES[1:], strict=True), reverse=True)
    got = [line.split(" ", 1) for line in lines]
    assert [text for _, text in got] == [text for _, text in want]
    assert np.allclose([float(score) for score, _ in got], [score for score, _ in want], rtol=0, atol=2e-4)


def test_an_onnx_graph_from_a_url_runs_as_in_onnxruntime(tmp_path, server, site):
    model = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "onnx/model.onnx"
    (site / "bert.onnx").symlink_to(model)
    ids = np.array([[101, 7592, 2088, 102]])
    [want] = reference(model, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    lines = example("onnx", tmp_path).output(f"{server.url}/bert.onnx").splitlines()
    assert llama.error(np.array(list(map(json.loads, lines))), want[0, :, :4]) < 1e-4


def test_a_model_of_another_kind_is_named(tmp_path, tiny):
    result = example("embeddings", tmp_path).run(tiny)
    assert result.returncode == 1
    assert "generates text, and this needs a model that makes embeddings" in result.stderr
