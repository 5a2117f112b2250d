"""The demo page's own models, by their names, from a local Hub. Those that are small have their real weights."""

import io
import json
import re
import wave
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from support.browser import launch
from support.demo import visit
from support.encoders import MINILM, write_json
from support.gguf_model import write_gguf
from support.hub import download
from support.llama import TINY, random_weights
from support.marks import only_full
from support.piper import LJSPEECH, VOICES, real_voice
from support.safetensors_model import write_safetensors
from support.sound import RATE, decoded, wav
from support.vision import case
from support.whisper import real_whisper, words_of

SCREENS = ["phone", only_full("tablet"), only_full("laptop")]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The other weights in the repositories. They are empty here, so a wrong choice fails.
EXPORTS = [f"onnx/model{form}.onnx" for form in ["", "_fp16", "_q4", "_q4f16", "_int8", "_quantized"]]
SEEING_EXPORTS = [f"onnx/{part}.onnx" for part in ["decoder_model_merged", "embed_tokens", "vision_encoder"]]
OTHER_VOICES = ["en/en_US/ljspeech/high/en_US-ljspeech-high.onnx", "en/en_US/john/medium/en_US-john-medium.onnx"]

GREETING = "Good morning, my friend."
FILLER = " ".join(f"On day {day} the harbour was calm, and the boats came home early." for day in range(1, 13))
HARBOUR = f"{FILLER}\n\nThe lighthouse keeper is called Marta. <b>She</b> lights it at dusk.\n\n{FILLER}"
GARDEN = "# Garden\r\n\r\nThe gardener is called Zoë. She grows beans and keeps bees."


def publish(folder, source=None, others=()):
    """Links the files under `source`, and adds empty ones."""
    files = {file.relative_to(source): file for file in source.rglob("*") if file.is_file()} if source else {}
    for name in [*files, *others]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(files[name]) if name in files else (folder / name).touch()


def weights_fetched(hub):
    paths = {it.path for it in hub.downloads() if "/resolve/" in it.path}
    return {re.sub("/resolve/a+/", ":", path[1:]) for path in paths if not path.endswith((".json", ".jinja"))}


@pytest.fixture
def minilm(site):
    folder = download(MINILM, "model.safetensors", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
    publish(site / MINILM, folder, ["onnx/model.onnx", "onnx/model_O4.onnx", "pytorch_model.bin"])


def write_language_model(folder):
    write_safetensors(folder, TINY, random_weights(TINY))


def write_1_7b(folder):
    folder.mkdir(parents=True)
    write_gguf(folder / "smollm2-1.7b-instruct-q4_k_m.gguf", TINY, random_weights(TINY))


SUGGESTED = {
    "SmolLM2 135M": (f"{SMOL}:model.safetensors", write_language_model, EXPORTS),
    "SmolVLM 256M": ("HuggingFaceTB/SmolVLM-256M-Instruct:model.safetensors", case("idefics3").write, SEEING_EXPORTS),
    "SmolLM2 360M": ("HuggingFaceTB/SmolLM2-360M-Instruct:model.safetensors", write_language_model, EXPORTS),
    "SmolLM2 1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:smollm2-1.7b-instruct-q4_k_m.gguf", write_1_7b, []),
}


def test_each_suggested_chat_model_takes_its_file(demo, demo_hub, site):
    """Tiny models stand in for them."""
    assert demo["#suggestions b"].all_text_contents() == list(SUGGESTED)
    expect(demo.page.get_by_role("button", name="360M")).to_contain_text("726 MB")
    for name, (file, write, others) in SUGGESTED.items():
        write(folder := site / file.split(":")[0])
        publish(folder, others=["README.md", *others])
        demo_hub.seen.clear()
        demo.show("Model")
        demo["#suggestions"].get_by_role("button", name=name).click()
        demo.sees("#current", f"{name} on the CPU")
        assert weights_fetched(demo_hub) == {file}
        expect(demo.button("Image")).to_be_visible(visible="VLM" in name)


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.usefixtures("minilm")
def test_search_finds_whole_sentences(demo, demo_hub):
    sentences = [
        "The cat slept on the windowsill.",
        "Mrs. Jones teaches maths.",
        "1. Boil the water.",
        "2. Add the rice.",
        "The last train leaves\nshortly after midnight.",
    ]
    demo.show("Search")
    demo.fill({"Text to search": "\n".join([*sentences, "and rain, " * 200]), "Look for": "teacher"})
    demo.press("Find")
    demo.sees(demo["#matches li"].first, r"^Mrs\. Jones teaches maths\.0\.\d\d$")
    found = demo["#matches li > :first-child"].all_text_contents()
    assert {it for it in found if "and rain" not in it} == set(sentences)
    assert len(found) > len(sentences)
    assert weights_fetched(demo_hub) == {f"{MINILM}:model.safetensors"}


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.usefixtures("minilm")
def test_documents_are_answered_from_with_sources_after_a_reload_with_no_network(
    browser_without_gpu, demo_address, server, demo_hub, site, smollm2, screen
):
    publish(site / SMOL, smollm2, EXPORTS)
    with visit(browser_without_gpu, demo_address, screen) as demo:
        demo["#suggestions button"].first.click()
        demo.sees("#current", "SmolLM2 135M on the CPU")
        demo.show("Documents")
        demo.drop(
            ("old.txt", "text/plain", "Café".encode("cp1252")),
            ("harbour.txt", "text/plain", HARBOUR.encode()),
            ("garden.md", "", GARDEN.encode("utf-16")),
            ("scan.pdf", "application/pdf", b"%PDF-1.7"),
        )
        demo.sees("#documents-job", "old.txt is not plain text in UTF-8. scan.pdf is not")
        demo.page.evaluate("navigator.serviceWorker.ready")
        server.stop()
        demo_hub.stop()

        demo.page.reload()
        demo["#stored-cards button"].click()
        demo.sees("#current", "SmolLM2 135M on the CPU")
        demo.show("Documents")
        demo.sees("#library", r"garden.md 1 passage.*harbour.txt [5-9] passages")
        demo.fill({"Question": "What is the name of the lighthouse keeper?"})
        demo.press("Ask")
        demo.sees(demo["#sources li"].first, "harbour.txt .*is called Marta. <b>She</b>")
        demo.sees("#answer .assistant", "Marta")
        # The answer copies from the passage, which is what drafts are good at.
        demo.sees("#answer .speed", r"tokens a second · [1-9]\d* drafted, [1-9]\d* accepted")

        demo.drop(("harbour.txt", "text/plain", b"The harbour is closed."))
        expect(demo["#library"]).to_contain_text("harbour.txt 1 passage")
        demo.press("Remove harbour.txt")
        expect(demo["#library li"]).to_have_count(1)
        demo.press("Ask")
        demo.sees("#sources", "^garden.md # Garden.*Zoë.*bees.$")


@pytest.mark.parametrize("screen", SCREENS)
def test_piper_speaks(lanecast, demo, demo_hub, site):
    # The page has no seed, so the voice gets no noise.
    config = json.loads(Path(f"{real_voice()}.json").read_text())
    config["inference"] |= {"noise_scale": 0, "noise_w": 0}
    write_json(site / VOICES / f"{LJSPEECH}.json", config)
    (site / VOICES / LJSPEECH).symlink_to(real_voice())
    publish(site / VOICES, others=OTHER_VOICES)
    demo.show("Speak")
    demo.fill({"Text to speak": GREETING})
    demo.press("Speak")
    demo.sees("#save-speech")
    with demo.page.expect_download() as download:
        demo["#save-speech"].click()
    file = download.value.path().read_bytes()
    with wave.open(io.BytesIO(file)) as sound:
        assert 2 * sound.getnframes() == len(file) - 44
    heard = lanecast.output("transcribe", real_whisper(), download.value.path(), "--backend", "cpu")
    assert words_of(heard) == words_of(GREETING)
    expect(demo.button("Speak")).to_be_enabled()
    assert weights_fetched(demo_hub) == {f"{VOICES}:{LJSPEECH}"}


@pytest.mark.parametrize("screen", SCREENS)
def test_whisper_hears_speech_through_the_microphone(lanecast, playwright, demo_address, demo_hub, site, screen):
    publish(site / "openai/whisper-tiny", real_whisper(), ["pytorch_model.bin", "flax_model.msgpack", "tf_model.h5"])
    options = ["--text", GREETING, "--seed", 1, "--backend", "cpu"]
    lanecast.output("speak", real_voice(), *options, "--out", site / "said.wav")
    # Chromium plays it over and over.
    (site / "said.wav").write_bytes(wav(np.pad(decoded((site / "said.wav").read_bytes()), RATE // 2)))
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={site / 'said.wav'}"]
    with (
        launch(playwright, False, *flags) as browser,
        visit(browser, demo_address, screen, permissions=["microphone"], service_workers="block") as demo,
    ):
        demo.show("Listen")
        demo.press("Record")
        demo.sees("#listen-job", "Listening")
        demo.page.wait_for_timeout(8000)
        demo.press("Stop listening")
        expect(demo.button("Record")).to_be_enabled()
        demo.sees(demo["#transcript li"].last)
        heard = words_of(" ".join(demo["#transcript span"].all_inner_texts()))
    assert " ".join(words_of(GREETING)) in " ".join(heard)
    assert weights_fetched(demo_hub) == {"openai/whisper-tiny:model.safetensors"}
