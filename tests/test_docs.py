"""Every code sample in the manual is run or type-checked."""

import json
import os
import re
import shlex
import shutil

from support import audio
from support.cli import ROOT
from support.encoders import write_encoder
from support.projects import MODULES, TSC
from support.serve import Served
from support.sound import babble, wav
from support.vision import case, picture
from support.whisper import write_whisper

PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [match for page in PAGES for match in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)]

# What the samples take from the page around them.
SURROUNDINGS = """
declare const load: typeof import('lanecast').load;
declare const model: import('lanecast').Model;
declare const output: HTMLElement, bar: HTMLProgressElement, data: Float32Array, canvas: HTMLCanvasElement;
declare function forecast(city: string): Promise<string>;
"""


def samples(language):
    found = [code for kind, code in SAMPLES if kind == language]
    assert found
    return found


def test_no_sample_is_in_an_unchecked_language():
    assert {kind for kind, _ in SAMPLES} <= {"js", "sh", "python", "json", "text"}


def test_javascript(project):
    project.borrow("ai", MODULES / "ai")
    project.borrow("@ai-sdk", MODULES / "@ai-sdk")
    files = {f"sample{index}.js": f"{code}export {{}};" for index, code in enumerate(samples("js"))}
    project.write(files | {"surroundings.d.ts": SURROUNDINGS})
    flags = ["--strict", "--checkJs", "--noEmit", "--skipLibCheck", "--module", "nodenext", "--target", "esnext"]
    project.run(TSC, *flags, "surroundings.d.ts", *files)


def test_json():
    for code in samples("json"):
        assert json.loads(code)


def test_commands_and_python(lanecast, server, site, tiny):
    """The Hub here has tiny models under the samples' names. What builds or installs is run by other tests."""
    shutil.copytree(tiny, site / "HuggingFaceTB/SmolLM2-135M-Instruct")
    (site / "HuggingFaceTB/SmolLM2-135M-Instruct/generation_config.json").write_text(
        json.dumps({"eos_token_id": list(range(100))})
    )
    write_encoder(site / "sentence-transformers/all-MiniLM-L6-v2")
    case("idefics3").write(seeing := site / "HuggingFaceTB/SmolVLM-256M-Instruct")
    shutil.copy(site / "HuggingFaceTB/SmolLM2-135M-Instruct/generation_config.json", seeing)
    picture(8, 40).save(lanecast.folder / "photo.jpg")
    write_whisper(site / "openai/whisper-tiny", audio.case("whisper"))
    audio.case("qwen3tts").write_gguf(lanecast.folder / "qwen3-tts")
    for name in ["talk.wav", "my-voice.wav"]:
        (lanecast.folder / name).write_bytes(wav(babble(9000)))
    lanecast.env["HF_ENDPOINT"], lanecast.backend = server.url, "auto"
    lines = [line.replace("cargo run --release --", "lanecast") for code in samples("sh") for line in code.splitlines()]
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        if program != "lanecast":
            assert program in ("cargo", "npm") or os.access(ROOT / program, os.X_OK)
        elif arguments[0] != "serve":
            lanecast.output(*arguments)
        else:
            with Served(lanecast, *arguments[1:]) as served:
                for code in samples("python"):
                    exec(code.replace("http://127.0.0.1:8080", served.url), {})
