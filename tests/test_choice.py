"""Which file a name stands for."""

import shutil

import pytest

from support.encoders import write_encoder_gguf, write_json
from support.llama import TINY, random_weights
from support.safetensors_model import write_safetensors

RUN = ["--tokens", "5,6", "--max-tokens", 3, "--temperature", 0, "--backend", "cpu"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234567\n"
DECODER = {"architectures": ["Qwen3ForCausalLM"]}
EXPORTS = "onnx/model_q4.onnx onnx/model_q4f16.onnx onnx/model_bnb4.onnx onnx/model_int8.onnx"


def taken(lanecast, folder, paths):
    """Each file is empty, so the error names the one that was chosen."""
    for path in paths.split():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return (
        lanecast.run("inspect", folder, "--backend", "cpu").stderr.split(f"{folder}/")[-1].removesuffix(" is empty\n")
    )


@pytest.mark.parametrize(
    ("want", "others"),
    [
        ("a-Q8_0.gguf", "MTP/mtp-a-Q4_0.gguf MTP/a-Q4_K_M.gguf mtp-a-Q4_0.gguf a-Q4_0-MTP.gguf mmproj-Q4_K_M.gguf"),
        ("a-MTP-UD-Q3_K_XL.gguf", "MTP/mtp-a-Q4_0.gguf imatrix_unsloth.gguf"),
        ("a-F16.gguf", "a-draft-Q4_0.gguf eagle3-a-Q4_K_M.gguf a-LoRA-Q8_0.gguf"),
        ("Eagle-7B-Q4_0.gguf", "Eagle-7B-Q2_K.gguf"),
        ("a-UD-Q4_K_XL.gguf", "a-UD-Q2_K_XL.gguf a-UD-IQ1_S.gguf a-UD-Q8_K_XL.gguf a-BF16.gguf a-Q4_0.gguf"),
        ("UD-Q5_K_XL/a.gguf", "a-UD-Q3_K_XL.gguf a-Q8_0.gguf"),
        ("a-Q3_K_M.gguf", "a-IQ1_S.gguf a-IQ2_M.gguf a-Q2_K.gguf"),
        ("a-MXFP4.gguf", "a-F16.gguf a-IQ2_M.gguf"),
        ("model.safetensors", "imatrix.gguf adapter_model.safetensors original/model.safetensors.index.json"),
        ("model.safetensors.index.json", "consolidated.safetensors consolidated.safetensors.index.json"),
    ],
)
def test_the_model_itself_is_taken_at_the_nearest_precision(lanecast, site, want, others):
    assert taken(lanecast, site, f"{want} {others}") == want


@pytest.mark.parametrize(
    ("name", "config", "others", "want"),
    [
        ("a", {"architectures": ["BertModel"]}, "onnx/model.onnx onnx/model_fp16.onnx", "model"),
        ("a", {"architectures": ["BertModel"]}, "onnx/model_fp16.onnx", "model_fp16"),
        ("a", {}, "", "model_int8"),
        ("a", DECODER, "onnx/model.onnx modules.json", "model"),
        ("Qwen3-Embedding-ONNX", DECODER, "onnx/model.onnx generation_config.json", "model"),
        ("a", DECODER, "onnx/model.onnx", "model_q4"),
    ],
)
def test_only_an_export_that_generates_text_is_taken_at_4_bits(lanecast, site, name, config, others, want):
    write_json(site / name / "config.json", config)
    assert taken(lanecast, site / name, f"{EXPORTS} {others}") == f"onnx/{want}.onnx"


def test_an_embedder_in_gguf_is_taken_at_full_precision(lanecast, server, site):
    lanecast.env["HF_ENDPOINT"] = server.url
    (site / "owner/bert").mkdir(parents=True)
    for tag in ["Q4_K_M", "Q8_0", "f16"]:
        write_encoder_gguf(site / f"owner/bert/bert.{tag}.gguf")
    for model, want in [("owner/bert", "f16"), ("owner/bert:Q8_0", "Q8_0")]:
        result = lanecast.run("embed", model, "--text", "hi", "--backend", "cpu")
        assert (result.returncode, result.stderr) == (0, f"note: taking bert.{want}.gguf from owner/bert\n")
    lanecast.output("embed", "owner/bert:Q4_K_M", "--text", "hi", "--backend", "cpu")
    server.stop()
    for model in ["owner/bert", "owner/bert:Q4_K_M"]:
        lanecast.output("embed", model, "--text", "hi", "--backend", "cpu")


def test_a_tag_never_names_a_companion(lanecast, server, tiny, tiny_gguf):
    lanecast.env["HF_ENDPOINT"] = server.url
    for name in ["a-Q8_0.gguf", "mtp-a-Q4_0.gguf"]:
        shutil.copy(tiny_gguf, tiny / name)
    lanecast.fails("NOT_FOUND", "no file or quantization called Q4_0", "complete", "owner/tiny:Q4_0", *RUN)


@pytest.mark.parametrize(
    ("address", "revision", "path"),
    [
        ("https://huggingface.co/owner/tiny", "main", "a-Q4_0.gguf"),
        ("https://huggingface.co/owner/tiny/?library=transformers#use", "main", "a-Q4_0.gguf"),
        ("huggingface.co/owner/tiny/tree/v2", "v2", "a-Q4_0.gguf"),
        ("https://huggingface.co/owner/tiny/tree/refs%2Fpr%2F1/more", "refs/pr/1", "more/b c.gguf"),
        ("https://hf.co/owner/tiny/blob/refs/pr/1/more/b%20c.gguf", "refs/pr/1", "more/b c.gguf"),
        ("https://huggingface.co/owner/tiny/blob/main/model.safetensors", "main", "model.safetensors"),
        ("hf.co/owner/tiny:Q8_0", "main", "a-Q8_0.gguf"),
    ],
)
def test_the_address_of_a_page_names_its_repository(lanecast, server, tiny, tiny_gguf, address, revision, path):
    (tiny / "more").mkdir()
    for name in ["a-Q4_0.gguf", "a-Q8_0.gguf", "more/b c.gguf"]:
        shutil.copy(tiny_gguf, tiny / name)
    lanecast.env["HF_ENDPOINT"] = server.url
    assert lanecast.json("complete", address, *RUN) == lanecast.json("complete", tiny / path, *RUN)
    assert server.seen[0].path == f"/api/models/owner/tiny/revision/{revision}"
    assert server.downloads(f"/owner/tiny/{path}")


@pytest.mark.parametrize("count", [1, 2])
def test_shards_that_are_numbered_after_their_ending(lanecast, tiny, site, count):
    folder = write_safetensors(site / "shards", TINY, random_weights(TINY), count)
    index = folder / "model.safetensors.index.json"
    for number, shard in enumerate(sorted(folder.glob("*.safetensors")), 1):
        renamed = shard.rename(folder / f"model.safetensors-{number:05}-of-{count:05}.safetensors")
        if count > 1:
            index.write_text(index.read_text().replace(shard.name, renamed.name))
    want = lanecast.json("complete", tiny, *RUN)
    assert lanecast.json("complete", folder, *RUN) == lanecast.json("complete", renamed, *RUN) == want


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "model-00002-of-00002.safetensors"])
def test_a_git_lfs_pointer_is_named(lanecast, server, site, name):
    folder = write_safetensors(site / "shards", TINY, random_weights(TINY), 2)
    (folder / name).write_text(POINTER)
    for model in [folder, f"{server.url}/shards/"]:
        lanecast.fails("UNKNOWN_FORMAT", f"{name} is a Git LFS pointer", "chat", model, "--prompt", "hi", *RUN[2:])


def test_a_git_lfs_pointer_as_external_data_is_named(lanecast, tiny_onnx):
    tiny_onnx.with_suffix(".onnx.data").write_text(POINTER)
    lanecast.fails("UNKNOWN_FORMAT", "model.onnx.data is a Git LFS pointer", "complete", tiny_onnx, *RUN)
