"""Files that are past a limit or saved oddly, and files too large for wasm's memory."""

import json
import struct

import numpy as np
import onnx
import pytest

from support import llama
from support.browser import WATCH, run, run_onnx
from support.gguf_model import write_gguf
from support.graphs import parse
from support.llama import TINY, random_weights
from support.vocabulary import TEMPLATE, chat_text, tiny_tokenizer


def field(number, payload):
    """Of protobuf, with its length."""
    length, digits = len(payload), []
    while not digits or length:
        length, low = divmod(length, 128)
        digits.append(low + 128 * (length > 0))
    return bytes([number << 3 | 2, *digits]) + payload


def gguf_header(tensors, entries, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, entries) + rest


def safetensors_file(header):
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + bytes(16)


def nested(depth):
    return field(1, field(5, field(6, nested(depth - 1)))) if depth else b""


def entry(start):
    return {"dtype": "F32", "shape": [2], "data_offsets": [start, start + 8]}


LIST = struct.pack("<QcIIQ", 1, b"k", 9, 0, 3 << 20) + bytes(3 << 20)
PAST_A_LIMIT = {
    "1099511627776 tensors": lambda: gguf_header(1 << 40, 0),
    "100000 metadata entries": lambda: gguf_header(0, 100_000),
    "bytes in a string": lambda: gguf_header(0, 1, struct.pack("<Q", 1 << 32)),
    "header of over": lambda: gguf_header(0, 1, struct.pack("<Q", 64 << 20)),
    "more items in its lists": lambda: gguf_header(0, 2, LIST * 2),
    "5000 parts": lambda: gguf_header(0, 1, struct.pack("<Q11sII", 11, b"split.count", 4, 5000)),
    "header of 4000000000 bytes": lambda: struct.pack("<Q", 4_000_000_000) + b"{}",
    "a and b overlap": lambda: safetensors_file({"a": entry(0), "b": entry(4)}),
    "2000 shards": lambda: json.dumps({"weight_map": {str(n): str(n) for n in range(2000)}}).encode(),
    "524288 nodes": lambda: b"\x08\x09" + field(7, field(1, b"") * 600_000),
    "4194304 fields": lambda: b"\x08\x09" * 4_200_000,
    "32 axes": lambda: b"\x08\x09" + field(7, field(5, field(1, b"\x01" * 33))),
    "nested more than 32": lambda: b"\x08\x09" + field(7, nested(40)),
}


def test_files_that_are_past_a_limit(lanecast, page, site):
    for cause, make in PAST_A_LIMIT.items():
        (site / "model.bin").write_bytes(make())
        lanecast.fails("INVALID_MODEL", cause, "inspect", site / "model.bin")
        outcome = run(page, "return failure(loadOnGpu('/model.bin', { worker: false }))")
        assert outcome.startswith("INVALID_MODEL")
        assert cause in outcome


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_text_files_as_people_save_them(lanecast, tiny, encoding):
    def save(path, text):
        path.write_text("\ufeff" * encoding.endswith("be") + text, encoding, newline="\r\n")

    (tiny / "chat_template.jinja").write_text(f"{{% set unused = 1 %}}\n{TEMPLATE}\n")
    for file in [*tiny.glob("*.json"), tiny / "chat_template.jinja"]:
        save(file, file.read_text())
    prompt = tiny_tokenizer().encode(chat_text(("user", "hi"))).ids
    options = ["--max-tokens", 6, "--temperature", 0, "--kv-cache", "f32", "--backend", "cpu"]
    reply = lanecast.json("chat", tiny, "--prompt", "hi", *options)
    assert reply["tokens"] == llama.greedy(TINY, random_weights(TINY), prompt, 6)
    save(tiny / "prompt.txt", "é\n😀\n")
    assert lanecast.json("tokenize", tiny, "--file", tiny / "prompt.txt") == tiny_tokenizer().encode("é\r\n😀\r\n").ids


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32", "cp1252"])
def test_text_files_that_cannot_be_read_for_certain(lanecast, tiny, encoding):
    (tiny / "chat_template.jinja").write_text("é" * (encoding == "cp1252") + TEMPLATE, encoding)
    lanecast.fails("INVALID_MODEL", "chat_template.jinja is not UTF-8", "chat", tiny, "--prompt", "hi")


PEAK = "Math.max(...memories.map(({ buffer }) => buffer.byteLength))"


@pytest.mark.full
def test_a_gguf_of_five_gigabytes_streams_through_a_page(page, site, monkeypatch):
    """Its experts are padded with zeros, so a narrow model is the reference. A token reads only a few of them."""
    # A prompt of one token, since longer ones visit every expert.
    monkeypatch.setattr("support.gguf_model.TEMPLATE", "{{ messages[0].content }}")
    narrow, width = TINY | llama.EXPERTS | {"num_hidden_layers": 8, "num_local_experts": 200}, 4200
    weights, wide = random_weights(narrow), {}
    for name, weight in weights.items():
        if ".experts." in name:
            wide[name] = np.zeros((64, width) if ".w2." in name else (width, 64), np.float32)
            wide[name][: weight.shape[0], : weight.shape[1]] = weight
    model = write_gguf(site / "huge.gguf", narrow | {"intermediate_size": width}, weights | wide, stacked=False)
    assert model.stat().st_size > 5e9
    page.evaluate(f"() => {{ {WATCH} }}")
    script = f"""
    const model = await loadOnGpu('/huge.gguf', {{ worker: false, kvCache: 'f32', context: 7 }});
    const reply = await model.chat.completions.create(ask('h', {{ max_tokens: 6 }}));
    return [reply.choices[0].message.content, {PEAK}];
    """
    text, peak = run(page, script)
    model.unlink()
    print(f"wasm memory: {peak >> 20} MiB")
    prompt, without_last = tiny_tokenizer().encode("h").ids, narrow | {"num_hidden_layers": 7}
    right, wrong = (
        tiny_tokenizer().decode(llama.greedy(config, weights, prompt, 6)) for config in (narrow, without_last)
    )
    assert text == right != wrong
    assert peak < 256 << 20


@pytest.mark.full
def test_an_onnx_file_with_one_and_a_half_gigabytes_inline_streams_through_a_page(page, site):
    shifts = {f"w{layer}": np.roll(np.eye(4096, dtype=np.float32), 1, 1) for layer in range(23)}
    body = " ".join(f"x{layer + 1} = MatMul (x{layer}, w{layer})" for layer in range(23))
    onnx.save(parse(f"(float[1, 4096] x0) => (float[1, 4096] x23) {{ {body} }}", **shifts), site / "huge.onnx")
    assert (site / "huge.onnx").stat().st_size > 1.5e9
    page.evaluate(f"() => {{ {WATCH} }}")
    script = f"""
    const session = await ort.InferenceSession.create('/huge.onnx');
    const x0 = new ort.Tensor('float32', Float32Array.from({{ length: 4096 }}, (_, index) => index), [1, 4096]);
    return [[...(await session.run({{ x0 }})).x23.data], {PEAK}];
    """
    result, peak = run_onnx(page, script)
    (site / "huge.onnx").unlink()
    print(f"wasm memory: {peak >> 20} MiB")
    assert result == np.roll(np.arange(4096), 23).tolist()
    assert peak < 256 << 20
