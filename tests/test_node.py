"""What the package does in Node that a browser does for it in a page. test_install.py has its plain use."""

import json
import struct

import numpy as np
import onnx
import pytest

from support import audio, vision
from support.graphs import parse
from support.projects import finished
from support.sound import babble, ffmpeg, wav
from support.whisper import write_whisper

COMPLETE = """
const model = await load(process.argv[2], { kvCache: 'f32' });
return (await model.completions.create({ prompt: 'the', max_tokens: 5, temperature: 0 })).choices[0].text;
"""


def run(project, script, *arguments):
    """The result of an async function's body. Nothing else may be printed, and the process must end by itself."""
    imports = "import { cache, load } from 'lanecast'; import * as ort from 'lanecast/onnx'; import fs from 'node:fs';"
    project.write({"run.js": f"{imports} console.log(JSON.stringify(await (async () => {{ {script} }})()));"})
    done = finished(project.folder, "node", "run.js", *arguments)
    assert done.stderr == ""
    return json.loads(done.stdout)


def complete(lanecast, model):
    options = ["--prompt", "the", "--max-tokens", 5, "--temperature", 0, "--kv-cache", "f32", "--backend", "cpu"]
    return lanecast.json("complete", model, *options)["text"]


@pytest.mark.parametrize("node_is_first", [True, False])
def test_it_shares_the_cache_with_the_binary(lanecast, project, server, tiny_gguf, node_is_first):
    url = f"{server.url}/{tiny_gguf.name}"
    first, second = [lambda: run(project, COMPLETE, url), lambda: complete(lanecast, url)][
        :: 1 if node_is_first else -1
    ]
    text = first()
    assert server.downloads(".gguf")
    server.seen.clear()
    assert second() == text
    assert server.downloads(".gguf") == []
    [entry] = run(project, "return cache.list();")
    assert entry["bytes"] >= tiny_gguf.stat().st_size
    run(project, "await cache.remove(process.argv[2]); return null;", url)
    assert all(file.stat().st_size < 1000 for file in lanecast.cached_files())


def test_weights_past_4_gib_of_a_file(lanecast, project, tiny):
    """A hole before them is a tensor that Llama's exports carry and that is not read."""
    want, file, hole = complete(lanecast, tiny), tiny / "model.safetensors", 5 << 30
    data = file.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = {name: it for name, it in json.loads(data[8 : 8 + length]).items() if "data_offsets" in it}
    for tensor in header.values():
        tensor["data_offsets"] = [hole + it for it in tensor["data_offsets"]]
    unread = {"dtype": "F32", "shape": [hole // 4], "data_offsets": [0, hole]}
    text = json.dumps({"model.layers.0.self_attn.rotary_emb.inv_freq": unread} | header).encode()
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        stream.seek(hole, 1)
        stream.write(data[8 + length :])
    assert run(project, COMPLETE, tiny) == want


def test_the_work_goes_on_while_the_event_loop_is_blocked(project, site, tiny_gguf):
    """It can only if it is on another thread, which also stores the prefix."""
    script = """
    const model = await load(process.argv[2]);
    const stored = model.prefill({ messages: [{ role: 'user', content: 'hi' }] }, { store: true });
    await new Promise(setImmediate);
    while (!fs.existsSync(`${process.env.LANECAST_CACHE}/prefixes`));
    await stored;
    return 'ended';
    """
    assert run(project, script, tiny_gguf) == "ended"


def test_a_graph_runs_on_another_thread_with_the_data_beside_it(project, site):
    model = parse("(float[2] x) => (float[2] y) { y = Max (x, w) }", w=np.zeros(2, np.float32))
    onnx.save(model, site / "relu.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    script = """
    WebAssembly.compile = WebAssembly.instantiate = () => process.exit(1);
    const session = await ort.InferenceSession.create(process.argv[2]);
    return [...(await session.run({ x: new ort.Tensor('float32', [-1, 2]) })).y.data];
    """
    assert run(project, script, site / "relu.onnx") == [0, 2]


def test_images_are_decoded_as_by_the_binary(lanecast, project, server, site):
    model = vision.case("qwen2vl").write(site / "qwen")
    script = """
    const [, , name, address, ...files] = process.argv;
    const model = await load(name, { kvCache: 'f32' });
    const answer = (url) => {
      const content = [{ type: 'image_url', image_url: { url } }, { type: 'text', text: 'hi' }];
      return model.chat.completions.create({ messages: [{ role: 'user', content }], temperature: 0, max_tokens: 8 })
        .then(({ choices }) => choices[0].message.content, ({ code }) => code);
    };
    const encoded = files.map((file) => `data:image/png;base64,${fs.readFileSync(file).toString('base64')}`);
    return Promise.all([...encoded, new URL(address), address].map(answer));
    """
    files = [site / f"picture.{kind}" for kind in ["png", "jpg", "webp", "gif"]]
    for index, file in enumerate(files):
        vision.picture(60 + 30 * index, 90).save(file)
    (site / "cut.png").write_bytes(files[0].read_bytes()[:99])
    options = ["--prompt", "hi", "--max-tokens", 8, "--temperature", 0, "--kv-cache", "f32", "--backend", "cpu"]
    want = [lanecast.json("chat", model, "--image", file, *options)["text"] for file in files]
    assert len(set(want)) > 1
    got = run(project, script, model, f"{server.url}/{files[0].name}", *files, site / "cut.png")
    assert got == [*want, "INVALID_IMAGE", want[0], "INVALID_IMAGE"]
    assert len(server.downloads(".png")) == 1


def test_compressed_sound_is_decoded_as_by_the_binary(lanecast, project, site):
    model = write_whisper(site / "whisper", audio.case("whisper"))
    script = """
    const [, , name, ...files] = process.argv;
    const model = await load(name, { kvCache: 'f32' });
    const hear = (file) => model.audio.transcriptions.create({
      file: new Blob([fs.readFileSync(file)]), language: 'en', response_format: 'verbose_json',
    }).then(({ text, duration }) => [text, duration], ({ code }) => code);
    return Promise.all(files.map(hear));
    """
    kinds = {"mp3": "-ar 44100 -f mp3", "flac": "-f flac", "ogg": "-c:a libopus -f ogg", "aac": "-f adts"}
    for index, (kind, options) in enumerate(kinds.items()):
        (site / kind).write_bytes(ffmpeg(wav(babble(6000 + 2000 * index)), options))
    (site / "text").write_text("no sound" * 99)
    *got, refused = run(project, script, model, *(site / kind for kind in [*kinds, "text"]))
    for kind, (text, seconds) in zip(kinds, got, strict=True):
        options = ["--language", "en", "--kv-cache", "f32", "--backend", "cpu", "--format", "json"]
        want = json.loads(lanecast.output("transcribe", model, site / kind, *options))
        assert (text, np.float32(seconds)) == (want["text"], np.float32(want["duration"]))
    assert refused == "INVALID_AUDIO"
