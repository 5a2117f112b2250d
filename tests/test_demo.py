"""The demo page, driven as a visitor would, with WebGPU and without."""

import json
import re
from threading import Event

import jsonschema
import numpy as np
import pytest
from playwright.sync_api import expect

from support import audio, encoders, llama
from support.browser import MICROPHONE
from support.gguf_model import write_gguf
from support.llama import TINY, random_weights
from support.server import CHUNK
from support.sound import decoded
from support.vision import case, images
from support.vocabulary import chat_text, tiny_tokenizer
from support.whisper import write_whisper

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
PATIENCE = 180_000
expect.set_options(timeout=PATIENCE)


def open_demo(browser, app):
    errors = []
    with browser.new_page() as page:
        # The browser itself logs each 404, and lanecast looks for files that a model need not have.
        page.on("console", lambda it: it.type == "error" and "status of 404" not in it.text and errors.append(it.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(PATIENCE)
        page.goto(app)
        expect(page.locator("#problems")).to_contain_text("run on the CPU")
        yield page
    assert errors == []


@pytest.fixture
def demo(browser_without_gpu, app):
    yield from open_demo(browser_without_gpu, app)


@pytest.fixture(params=["GPU", "CPU"])
def device(request):
    return request.param


@pytest.fixture
def either_demo(request, device, app):
    for page in open_demo(request.getfixturevalue("browser" if device == "GPU" else "browser_without_gpu"), app):
        page.get_by_label("Run on").select_option(label=device)
        yield page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def load(page, model):
    page.get_by_label("Repository or URL").fill(model)
    page.get_by_label("Float weights").select_option("none")
    press(page, "Load")


def ask(page, text):
    """The reply, once it is whole."""
    count = page.locator(".assistant").count()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_have_count(count + 1)
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".assistant").last.text_content()


def rendered(page, text):
    script = """async (text) => {
      const box = document.createElement('div');
      box.append(...(await import('./markdown.js')).markdown(text));
      return [box.textContent, box.innerHTML];
    }"""
    return page.evaluate(script, text)


def test_chat_graph_benchmark_and_storage(either_demo, device, site):
    page, config = either_demo, TINY | {"num_hidden_layers": 4}
    write_gguf(site / "tiny.gguf", config, random_weights(config))
    load(page, "/tiny.gguf")
    expect(page.locator("#loading")).to_contain_text(f"Ready: /tiny.gguf, on the {device}")
    page.get_by_text("Settings").click()
    for label, value in {"System prompt": "be brief", "Temperature": "0", "Most tokens": "8"}.items():
        page.get_by_label(label).fill(value)
    prompt = tiny_tokenizer().encode(chat_text(("system", "be brief"), ("user", "<img src=x>"))).ids
    want, _ = rendered(page, tiny_tokenizer().decode(llama.greedy(config, random_weights(config), prompt, 8)))
    assert ask(page, "<img src=x>") == want
    expect(page.locator(".user")).to_have_text("<img src=x>")
    expect(page.locator("#rate")).to_have_text(re.compile(r"^\d+\.\d$"))
    expect(page.locator("#gpu-memory")).to_have_text("0 MB" if device == "CPU" else re.compile(r"[1-9].* MB"))
    expect(page.locator("#wasm-memory")).to_have_text(re.compile(r"[1-9].* MB"))

    # The longest reply that the grammar allows has 7 characters and four gaps of 33.
    page.get_by_label("Most tokens").fill("140")
    page.get_by_label("JSON schema").fill(json.dumps(SCHEMA))
    press(page, "Regenerate")
    expect(page.locator(".assistant pre")).to_contain_text("}")
    jsonschema.validate(json.loads(page.locator(".assistant").text_content()), SCHEMA)
    press(page, "New chat")
    expect(page.locator("#log")).to_be_empty()

    page.get_by_role("tab", name="Chat").focus()
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    page.get_by_label("Prompt tokens").fill("16")
    page.get_by_label("Reply tokens").fill("4")
    press(page, "Benchmark")
    expect(page.locator("#figures dd")).to_have_text([re.compile(r"\d\.\d tokens a second")] * 2)
    expect(page.locator("#figures")).to_contain_text(re.compile(r"matvec.* ms" if device == "GPU" else "only on a GPU"))

    page.get_by_role("tab", name="Graph").click()
    expect(page.locator(".passes li").first).to_have_text(re.compile(r" × [1-9]"))
    # The last layer differs: it computes only the last position.
    expect(page.locator(".layer")).to_contain_text(re.compile("3 times.*Attention, causal"))

    page.keyboard.press("End")
    expect(page.locator("#cached li")).to_contain_text(["tiny.gguf"])
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#stored")).to_contain_text("No model")


def test_the_device_check_gives_a_report_and_notices_wrong_answers(browser, app):
    for page in open_demo(browser, app):
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_role("tab", name="Speed").click()
        page.get_by_label("Only names with").fill("rmsnorm")
        press(page, "Check")
        expect(page.locator("#verdict")).to_contain_text("right answers")
        press(page, "Copy the report")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert re.search(r"Chrome/.*\nlanecast .*\nok .*RMSNorm.*\n1 of 1 checks passed", copied, re.DOTALL)

        idle = "GPUComputePassEncoder.prototype.dispatchWorkgroups = () => {}; 0"
        page.evaluate(idle)
        press(page, "Check")
        expect(page.locator("#verdict")).to_contain_text("Some answers are wrong")
        expect(page.locator("#report")).to_contain_text(re.compile("FAILED.*RMSNorm"))


def test_a_device_check_without_a_gpu_says_so(demo):
    demo.get_by_role("tab", name="Speed").click()
    press(demo, "Check")
    expect(demo.locator("#check-error")).to_contain_text("NO_ADAPTER")


def test_search(either_demo, site):
    page, want = either_demo, np.load(encoders.FIXTURE)["bert"]
    encoders.write_encoder(site / "bert")
    known = {text: vector / np.linalg.norm(vector) for text, vector in zip(encoders.TEXTS, want, strict=True)}
    query, *texts = [text for text in known if text and text == text.strip()]
    page.get_by_role("tab", name="Search").click()
    page.get_by_label("Text to search").fill("\n".join(texts))
    page.get_by_label("Look for").fill(query)
    page.get_by_label("Embedding model").fill("/bert/")
    press(page, "Find")
    scores = {text: known[text] @ known[query] for text in texts}
    best = sorted(texts, key=scores.get, reverse=True)
    expect(page.locator("#matches li")).to_have_text([f"{text}{scores[text]:.2f}" for text in best])


def test_a_download_shows_its_pace_and_can_be_cancelled_and_resumed(demo, server, site):
    config = TINY | {"intermediate_size": 32768}
    write_gguf(site / "large.gguf", config, random_weights(config))
    resumed = Event()
    server.behaviour.before = lambda start: start < 4 * CHUNK or resumed.wait(PATIENCE / 1000)
    load(demo, "/large.gguf")
    expect(demo.locator("#loading")).to_contain_text(
        re.compile(r"(2[5-9]|3\d) MB of 5\d MB · [\d.]+ .B/s · \d+ \w+ left")
    )
    press(demo, "Cancel")
    expect(demo.locator("#loading")).to_contain_text("Cancelled")
    server.seen.clear()
    resumed.set()
    press(demo, "Resume")
    expect(demo.locator("#loading")).to_contain_text("Ready")
    assert min(server.starts(".gguf")) >= 3 * CHUNK


def test_a_dropped_file_a_stop_and_errors_that_lose_nothing(demo, tiny_gguf):
    demo.get_by_role("button", name="360M").click()
    expect(demo.get_by_role("button", name="360M")).to_contain_text("724 MB")
    expect(demo.get_by_label("Repository or URL")).to_have_value("HuggingFaceTB/SmolLM2-360M-Instruct")
    load(demo, "/absent.gguf")
    expect(demo.locator("#loading .error")).to_contain_text(re.compile("NOT_FOUND.*Check the name"))
    demo.get_by_label("pick files").set_input_files({"name": "a.gguf", "mimeType": "", "buffer": b"nonsense here"})
    expect(demo.locator("#loading .error")).to_contain_text("UNKNOWN_FORMAT")

    drop = """async () => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([await (await fetch('/tiny.gguf')).blob()], '<img src=x>.gguf'));
      document.body.dispatchEvent(new DragEvent('drop', { dataTransfer, bubbles: true }));
    }"""
    demo.evaluate(drop)
    expect(demo.locator("#loading")).to_contain_text("Ready: <img src=x>.gguf")
    assert demo.locator("img").count() == 0

    demo.get_by_text("Settings").click()
    demo.get_by_label("JSON schema").fill("{")
    demo.get_by_label("Message").fill("hi")
    press(demo, "Send")
    expect(demo.locator("#chat-error")).to_contain_text(re.compile("not JSON.*Correct the schema"))
    expect(demo.get_by_label("Message")).to_have_value("hi")

    endless = {"type": "array", "items": {"const": 1}, "minItems": 400}
    demo.get_by_label("JSON schema").fill(json.dumps(endless))
    demo.evaluate("""new MutationObserver(() => document.querySelector('.assistant').textContent.includes('1')
      && document.querySelector('#stop').click()).observe(log, { childList: true, subtree: true })""")
    assert 0 < ask(demo, "hi").count("1") < 20
    expect(demo.locator("#chat-error")).to_be_empty()


def test_markdown_makes_only_its_own_elements(demo):
    cases = {
        "**a** `<b>`": "<p><strong>a</strong> <code>&lt;b&gt;</code></p>",
        "2. *a*\n3. b & c": '<ol start="2"><li><em>a</em></li><li>b &amp; c</li></ol>',
        "```js\n1 < 2": "<pre>1 &lt; 2</pre>",
        "|a|\n|-|\n|b|": "<table><tr><th>a</th></tr><tr><td>b</td></tr></table>",
        "<script>alert(1)</script>": "&lt;script&gt;alert(1)&lt;/script&gt;",
        "a <img src=x onerror=f()>": "<p>a &lt;img src=x onerror=f()&gt;</p>",
        "[a](javascript:f()) ![b](/c.png)": "<p>[a](javascript:f()) ![b](/c.png)</p>",
    }
    assert {text: rendered(demo, text)[1] for text in cases} == cases
    assert rendered(demo, "[a](https://a.example/)")[1].startswith('<p><a href="https://a.example/"')


@pytest.mark.parametrize("width", [320, 1280])
def test_no_view_is_wider_than_the_screen(demo, width):
    demo.set_viewport_size({"width": width, "height": 700})
    for tab in demo.get_by_role("tab").all():
        tab.click()
        assert demo.evaluate("document.documentElement.scrollWidth") == width


def test_picked_pasted_dropped_and_camera_images(lanecast, demo, site):
    model, options = case("qwen2vl").write(site / "seeing"), images(site, [[60, 90], [90, 60], [70, 70], [30, 30]])
    expect(demo.get_by_role("button", name="Image", exact=True)).to_be_hidden()
    load(demo, "/seeing/model.safetensors")
    with demo.expect_file_chooser() as chooser:
        press(demo, "Image")
    chooser.value.set_files(site / "60x90.png")
    give = """async ([name, kind]) => {
      const data = new DataTransfer();
      data.items.add(new File([await (await fetch(`/${name}`)).blob()], name, { type: 'image/png' }));
      const event = kind === 'paste' ? new ClipboardEvent(kind, { clipboardData: data })
        : new DragEvent(kind, { dataTransfer: data, bubbles: true });
      document.getElementById('prompt').dispatchEvent(event);
    }"""
    for given in [["90x60.png", "paste"], ["30x30.png", "drop"], ["70x70.png", "drop"]]:
        demo.evaluate(give, given)
    press(demo, "Remove 30x30.png")
    demo.get_by_text("Settings").click()
    demo.get_by_label("Temperature").fill("0")
    demo.get_by_label("Most tokens").fill("6")
    want = lanecast.json("chat", model, "--prompt", "what", *options[:6], "--temperature", 0, "--max-tokens", 6)
    assert ask(demo, "what") == rendered(demo, want["text"])[0]
    expect(demo.locator(".user img")).to_have_count(3)
    expect(demo.locator("#attached img")).to_have_count(0)

    demo.evaluate("""() => {
      const canvas = document.createElement('canvas');
      setInterval(() => canvas.getContext('2d').fillRect(0, 0, 9, 9), 50);
      navigator.mediaDevices.getUserMedia = async () => (globalThis.filmed = canvas.captureStream());
    }""")
    press(demo, "Camera")
    demo.wait_for_function("() => document.getElementById('viewfinder').videoWidth > 0")
    press(demo, "Take photo")
    expect(demo.get_by_role("button", name="Remove photo")).to_be_visible()
    assert demo.evaluate("filmed.getTracks()[0].readyState") == "ended"


def test_dropped_and_recorded_sound_is_transcribed(lanecast, demo, site):
    model, (_, file) = write_whisper(site / "small", audio.case("whisper")), audio.recordings(site, [200_000])
    want = json.loads(lanecast.output("transcribe", model, file, "--format", "json", "--backend", "cpu"))["segments"]
    demo.locator("#listener").evaluate("(input) => (input.value = '/small/')")
    demo.evaluate("""async () => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([await (await fetch('/200000.wav')).blob()], 'a.wav', { type: 'audio/wav' }));
      document.dispatchEvent(new DragEvent('drop', { dataTransfer }));
    }""")
    expect(demo.locator("#transcript span")).to_have_count(len(want))
    assert demo.locator("#transcript span").all_text_contents() == [it["text"].strip() for it in want]
    expect(demo.get_by_role("img", name="Waveform")).to_be_visible()
    expect(demo.locator("#loading")).to_be_hidden()
    demo.locator("#transcript button").last.click()
    assert demo.evaluate("playback.currentTime") >= want[-1]["start"] > 0

    grant = "navigator.mediaDevices.getUserMedia = async () => (globalThis.recorded = await microphone('/200000.wav'));"
    demo.evaluate(f"() => {{ {MICROPHONE} {grant} }}")
    press(demo, "Record")
    expect(demo.locator("#draft")).not_to_be_empty()
    expect(demo.get_by_role("img", name="Waveform")).to_be_visible()
    press(demo, "Stop listening")
    expect(demo.get_by_role("button", name="Record", exact=True)).to_be_enabled()
    expect(demo.locator("#transcript li")).not_to_have_count(0)
    expect(demo.locator("#playback")).to_be_visible()
    assert not demo.evaluate("recorded.active")


def test_text_is_spoken(demo, site):
    audio.case("pockettts").write_gguf(site / "m")
    demo.get_by_role("tab", name="Speech").click()
    demo.get_by_label("Speech model").fill("/m/model.gguf")
    demo.get_by_label("Its mmproj").fill("/m/mmproj.gguf")
    demo.get_by_label("A recording of the voice").set_input_files(audio.recordings(site, [9000])[1])
    press(demo, "Speak")
    with demo.expect_download() as download:
        demo.get_by_role("link", name="Save the sound").click()
    samples = decoded(download.value.path().read_bytes(), audio.SPEECH_RATE)
    assert len(samples) % 1920 == 0
    assert samples.std() > 0.02
    demo.get_by_label("Text to speak").fill(" ")
    press(demo, "Speak")
    expect(demo.locator("#speak-error")).to_contain_text("no text to speak")
