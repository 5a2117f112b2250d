"""The manual's samples run as written, on tiny models under the samples' names. Its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from support import audio, classifiers, vision
from support.adapters import write_data
from support.browser import run
from support.cli import ROOT
from support.encoders import write_encoder
from support.graphs import parse
from support.llama import TINY, random_weights
from support.pipelines import write_tiny
from support.piper import LJSPEECH, VOICES, write_toy_voice
from support.projects import MODULES, TSC, Project
from support.safetensors_model import write_safetensors
from support.scripted import write_scripted
from support.serve import Served
from support.server import Server
from support.sound import babble, wav
from support.whisper import write_whisper

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "bench/README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
SERVED_AT = "http://127.0.0.1:8080"
LIBRARY, SENTIMENT = "@huggingface/transformers", "Xenova/distilbert-base-uncased-finetuned-sst-2-english"
CLASSIFIER = """(float[1, 3, 224, 224] pixels) => (float[1, 3] logits) {
    pooled = GlobalAveragePool(pixels)
    logits = Flatten(pooled)
}"""


class Sample(NamedTuple):
    page: str
    language: str
    code: str

    @property
    def runner(self) -> str | None:
        """What runs it in these tests."""
        if self.language == "sh":
            return "shell"
        if SERVED_AT in self.code:
            return "server"
        # A microphone never ends, and a check of the device takes minutes. test_whisper and test_devices run both.
        if self.language != "js" or "getUserMedia" in self.code or "checkDevice" in self.code:
            return None
        # test_transformers_js builds with a bundler's configuration.
        if ".config.js" in self.code:
            return None
        # The sample names its image by a relative address.
        return "browser" if "image_url" in self.code else "node"


def samples_of(page):
    return [Sample(str(page.relative_to(ROOT)), *found) for found in FENCED.findall(page.read_text())]


SAMPLES = [sample for page in PAGES for sample in samples_of(page)]


def run_by(runner):
    found = [sample for sample in SAMPLES if sample.runner == runner]
    assert found
    return found


def for_each(runner):
    return pytest.mark.parametrize("sample", run_by(runner), ids=lambda sample: sample.page)


def end_replies_soon(model):
    """Random weights would talk until the context is full."""
    (model / "generation_config.json").write_text(json.dumps({"max_new_tokens": 64, "do_sample": False}))


@pytest.fixture(scope="module")
def manual(tmp_path_factory, tarball):
    """A project with the package, and with every model and file that a sample names."""
    project = Project(tmp_path_factory.mktemp("manual"), tarball, "--offline")
    for name in ["ai", "@ai-sdk", "openai", "phonemizer"]:
        project.borrow(name, MODULES / name)
    project.copy_in(LIBRARY, MODULES / LIBRARY)
    folder = project.folder
    write_tiny(folder / "node_modules" / LIBRARY / "models" / SENTIMENT, "text-classification")
    end_replies_soon(write_safetensors(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", TINY, random_weights(TINY)))
    end_replies_soon(vision.case("idefics3").write(folder / "HuggingFaceTB/SmolVLM-256M-Instruct"))
    end_replies_soon(audio.case("voxtral").write(folder / "voxtral"))
    write_scripted(folder / "ibm-granite/granite-4.0-350m")
    write_encoder(folder / "sentence-transformers/all-MiniLM-L6-v2")
    classifiers.write_reranker(folder / classifiers.MS_MARCO)
    classifiers.write_classifier(folder / classifiers.SST2)
    write_toy_voice(folder / VOICES / LJSPEECH)
    write_whisper(folder / "openai/whisper-tiny", audio.case("whisper"))
    audio.case("qwen3tts").write_gguf(folder / "qwen3-tts")
    onnx.save(parse(CLASSIFIER), folder / "resnet.onnx")
    write_data(folder / "facts.jsonl")
    vision.picture(8, 40).save(folder / "photo.jpg")
    for name in ["talk.wav", "my-voice.wav"]:
        (folder / name).write_bytes(wav(babble(9000)))
    return project


@pytest.fixture(scope="module")
def host(manual):
    """It stands in for example.com, and for the Hub."""
    server = Server(manual.folder)
    yield server
    server.stop()


@pytest.fixture
def binary(lanecast, manual, host):
    for name in ["qwen3-tts", "resnet.onnx", "facts.jsonl", "photo.jpg", "talk.wav", "my-voice.wav"]:
        (lanecast.folder / name).symlink_to(manual.folder / name)
    lanecast.env["HF_ENDPOINT"] = host.url
    lanecast.backend = "auto"
    return lanecast


def check_output(code, printed):
    """A comment in a sample may say what it prints."""
    assert printed
    assert not re.search(r"\b(undefined|NaN)\b", printed)
    assert set(re.findall(r"// Prints: (.*)", code)) <= set(printed.splitlines())


def run_in_node(project, code):
    """A path that exists wins over a repository, so Node finds the tiny models and asks no Hub."""
    code = code.replace(f"{VOICES}:{Path(LJSPEECH).stem}", f"{VOICES}/{LJSPEECH}")
    for model in re.findall(r"(?:load|lanecast|embeddingModel)\('(.*?)'", code):
        assert (project.folder / model).exists(), f"{model} has no tiny model to stand in for it"
    project.write({"sample.js": code})
    check_output(code, project.run("node", "sample.js"))


def commands(sample):
    return [words for line in sample.code.splitlines() if (words := shlex.split(line, comments=True))]


def test_no_sample_is_in_an_unchecked_language():
    """The Rust samples are doctests of the `lanecast` crate."""
    assert {sample.language for sample in SAMPLES} <= {"js", "sh", "python", "rust", "json", "text", "mermaid"}


@pytest.mark.parametrize("file", [page for page in MANUAL if page.stem != "architecture"], ids=lambda file: file.name)
def test_a_page_starts_with_a_sample_that_is_run(file):
    first, *_ = samples_of(file)
    assert first.runner or first.language == "rust"
    assert "```" in file.read_text().split("\n|")[0], "a table comes before the first sample"


def test_the_javascript_has_the_right_types(manual):
    files = {f"typed{index}.js": sample.code for index, sample in enumerate(SAMPLES) if sample.language == "js"}
    manual.write(files)
    flags = ["--strict", "--checkJs", "--noEmit", "--skipLibCheck", "--module", "nodenext", "--target", "esnext"]
    manual.run(TSC, *flags, *files)


@for_each("node")
def test_javascript_in_node(manual, host, sample):
    run_in_node(manual, sample.code.replace("https://example.com", host.url))


@for_each("browser")
def test_javascript_in_a_browser(manual, page, site, sample):
    """The page has the model beside it, and imports the sample as a module."""
    (name,) = re.findall(r"load\('(.*?)'", sample.code)
    shutil.copytree(manual.folder / name, site / "model")
    shutil.copy(manual.folder / "photo.jpg", site)
    (site / "sample.js").write_text(sample.code.replace(name, "/model/").replace("./photo.jpg", "/photo.jpg"))
    script = """
    let printed = '';
    console.log = (line) => { printed += `${line}\\n`; };
    await import('/sample.js');
    return printed;
    """
    check_output(sample.code, run(page, script))


@for_each("shell")
def test_commands(binary, sample):
    """Other tests run what builds or installs, and the next one runs `serve`."""
    for program, *arguments in commands(sample):
        if program != "lanecast":
            assert program in ("cargo", "npm") or os.access(ROOT / program, os.X_OK)
        elif arguments[0] != "serve":
            binary.output(*arguments)


def test_the_server_and_its_clients(binary, manual):
    (serve,) = [words for sample in run_by("shell") for words in commands(sample) if words[:2] == ["lanecast", "serve"]]
    with Served(binary, *serve[2:]) as served:
        for sample in run_by("server"):
            code = sample.code.replace(SERVED_AT, served.url)
            if sample.language == "js":
                run_in_node(manual, code)
            else:
                exec(code, {})


def test_json():
    found = [sample.code for sample in SAMPLES if sample.language == "json"]
    assert found
    assert all(json.loads(code) for code in found)


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in {*PAGES, *ROOT.glob("*.md")}:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_source_paths_that_pages_name_exist():
    """The changelog may name what is gone."""
    source_path = r"`((?:src|wgsl|tests|scripts|bench|native-host|pkg-template)/[\w./-]*)`"
    pages = {*PAGES, *ROOT.glob("CONTRIBUTING.md")}
    named = [(page.name, path) for page in pages for path in re.findall(source_path, prose(page))]
    assert named
    missing = [f"{page}: {path}" for page, path in named if not (ROOT / path).exists()]
    assert not missing, "\n".join(missing)
