"""A page fetches only the parts of the engine that its model needs. test_install.py has the bundlers."""

import re

import onnx
import pytest

from support import vision
from support.audio import case
from support.browser import run
from support.encoders import write_encoder
from support.graphs import parse
from support.projects import of_another_build
from support.whisper import write_whisper

CHAT = "await model.chat.completions.create({ messages: [{ role: 'user', content: 'hi' }], max_tokens: 2 });"
EMBED = "await model.embeddings.create({ input: 'hi' });"
PREFILL = "await model.prefill({ messages: [{ role: 'user', content: 'hi' }] });"
BENCH = "await model.bench({ prefill: 2, decode: 2, runs: 1 });"


def fetched(server):
    return sorted(seen.path.rsplit("/", 1)[1].removesuffix(".wasm") for seen in server.downloads(".wasm"))


@pytest.mark.usefixtures("tiny", "tiny_gguf", "tiny_onnx")
@pytest.mark.parametrize(
    ("url", "use", "parts"),
    [
        ("/tiny.gguf", CHAT, ["decoders", "gguf"]),
        ("/owner/tiny/model.safetensors", CHAT, ["decoders", "safetensors"]),
        ("/tiny.gguf", BENCH, ["decoders", "diagnostics", "gguf"]),
        ("/tiny.gguf", PREFILL, ["decoders", "gguf", "prefixes"]),
        ("/tiny.gguf", "await model.setLora(null);", ["adapters", "decoders", "gguf"]),
        ("/export/onnx/model.onnx", CHAT, ["onnx"]),
        ("/bert/model.safetensors", EMBED, ["embeddings", "safetensors"]),
        ("/qwen/model.safetensors", CHAT, ["decoders", "multimodal", "safetensors"]),
        ("/paddle/model.safetensors", CHAT, ["more_decoders", "more_multimodal", "safetensors"]),
        ("/whisper/model.safetensors", "", ["safetensors", "speech"]),
    ],
    ids=["gguf", "safetensors", "bench", "prefill", "lora", "onnx", "embeddings", "vision", "rare vision", "speech"],
)
def test_a_job_fetches_its_own_parts_once(page, server, site, url, use, parts):
    write_encoder(site / "bert")
    vision.case("qwen2vl").write(site / "qwen")
    vision.case("paddleocr").write(site / "paddle")
    write_whisper(site / "whisper", case("whisper"))
    server.seen.clear()
    script = f"""
    const model = await load(url, {{ backend: 'cpu' }});
    {use} {use}
    """
    run(page, script, url=url)
    assert fetched(server) == sorted(f"lanecast_{part}" for part in ["bg", "cpu", "relaxed", *parts])


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("absent.gguf", ["gguf"]),
        ("absent.onnx", ["onnx"]),
        ("absent.safetensors", ["safetensors"]),
        ("model.safetensors", ["decoders", "safetensors"]),
    ],
)
def test_a_part_is_fetched_beside_the_files_that_it_reads(page, server, tiny, name, parts):
    """Each load fails before it needs the part."""
    (tiny / "tokenizer_config.json").write_text("{")
    server.seen.clear()
    code = run(page, "return load(url).catch(({ code }) => code);", url=f"/owner/tiny/{name}")
    assert code == ("NOT_FOUND" if name.startswith("absent") else "INVALID_MODEL")
    assert fetched(server) == [f"lanecast_{part}" for part in ["bg", *parts]]


def test_the_content_and_not_the_name_decides_the_reader(page, site, tiny_gguf):
    tiny_gguf.rename(site / "misnamed.onnx")
    script = f"const model = await load('/misnamed.onnx', {{ backend: 'cpu' }}); return {CHAT}"
    assert run(page, script)["usage"]["completion_tokens"] == 2


def test_what_the_build_rewrites_gives_the_same_answers(page, tiny):
    """Floats are parsed without their shortcut, and Unicode's tables are restored as the module starts."""
    floats = ["0.1234567890123456789", "9007199254740993.0", "1.7976931348623157e308", "5e-324", "1e23"]
    letters = "aÀßǆωЖաⴀꭰｚ𐐨𞤢𞤡"
    source = "{% set all %}{{ floats | map('float') | list }} {{ letters | upper }} {{ letters | lower }}{% endset %}"
    (tiny / "chat_template.jinja").write_text(source + "{{ raise_exception(all) }}")
    script = """
    const model = await load('/owner/tiny/model.safetensors', { backend: 'cpu' });
    const request = { messages: [{ role: 'user', content: 'hi' }], chat_template_kwargs: { floats, letters } };
    return model.chat.completions.create(request).catch(({ message }) => message);
    """
    want = f"{[float(text) for text in floats]} {letters.upper()} {letters.lower()}"
    assert want in run(page, script, floats=floats, letters=letters)


@pytest.mark.parametrize(
    ("dtype", "node", "want", "parts"),
    [
        ("float", "Abs (x)", [1, 2], []),
        ("double", "Abs (x)", [1, 2], ["doubles"]),
        ("float", 'Einsum <equation = "i,i->i"> (x, x)', [1, 4], ["operators"]),
    ],
)
def test_a_graph_fetches_its_own_parts(page, server, site, dtype, node, want, parts):
    onnx.save(parse(f"({dtype}[2] x) => ({dtype}[2] y) {{ y = {node} }}"), site / "graph.onnx")
    server.seen.clear()
    script = """
    const { InferenceSession, Tensor } = await import('/app/lanecast/onnx/index.js');
    const session = await InferenceSession.create('/graph.onnx');
    const { y } = await session.run({ x: new Tensor(session.inputMetadata[0].type, [-1, 2]) });
    return [...y.data];
    """
    assert run(page, script) == want
    assert fetched(server) == [f"onnx_{part}" for part in ["bg", *parts]]


@pytest.mark.usefixtures("tiny_onnx", "tiny_gguf")
@pytest.mark.parametrize("worker", [True, False])
def test_a_part_of_another_build_or_a_missing_one(page, project, site, worker):
    (site / "lanecast").symlink_to(project.folder / "node_modules/lanecast")
    part = site / "lanecast/wasm/lanecast_onnx.wasm"
    original = part.read_bytes()
    script = f"""{{
    const {{ load }} = await import('/lanecast/index.js');
    const use = async (model) => {{ {CHAT} return 'answered'; }};
    return load(url, {{ worker, backend: 'cpu' }}).then(use, ({{ code, message }}) => `${{code}}: ${{message}}`);
    }}"""

    def outcome(url="/export/onnx/model.onnx"):
        return run(page, script, url=url, worker=worker)

    part.write_bytes(of_another_build(original))
    assert re.match(r"VERSION_MISMATCH: .*lanecast_onnx.wasm of \S+else;", outcome())
    part.unlink()
    assert re.match("ENGINE_UNAVAILABLE: .*404", outcome())
    assert outcome("/tiny.gguf") == "answered"
    part.write_bytes(original)
    assert outcome() == "answered"
