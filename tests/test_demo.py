"""The views of the demo page on tiny models, with WebGPU and without."""

import json
import re

import jsonschema
import numpy as np
import pytest
from playwright.sync_api import expect

from support import audio, encoders, llama
from support.browser import MICROPHONE
from support.demo import visit
from support.gguf_model import write_gguf
from support.llama import TINY, random_weights
from support.scripted import write_scripted
from support.sound import decoded
from support.vision import case, images
from support.vocabulary import chat_text, tiny_tokenizer
from support.whisper import write_whisper

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(params=["GPU", "CPU"])
def device(request):
    return request.param


@pytest.fixture
def either_demo(request, device, demo_address):
    browser = request.getfixturevalue("browser" if device == "GPU" else "browser_without_gpu")
    with visit(browser, demo_address, "laptop", service_workers="block") as demo:
        demo.page.get_by_label("Run on").select_option(label=device)
        expect(demo["#on-cpu"]).to_be_visible(visible=device == "CPU")
        yield demo


def test_training_pauses_draws_its_loss_and_changes_the_reply(demo, site):
    config = TINY | {"hidden_size": 256, "num_hidden_layers": 4}
    write_gguf(site / "tiny.gguf", config, random_weights(config))
    demo.load("/tiny.gguf")
    demo.configure({"Temperature": "0", "Most tokens": "8"})
    plain = demo.ask("what is")
    demo.show("Train")
    demo.fill({"its answer": "what is | the capital\n\nno answer", "Steps": "900"})
    demo.press("Start training")
    demo.sees("#train-job", "Line 3 is no example")
    demo.fill({"its answer": "what is | the capital\n"})
    demo.press("Start training")
    demo.sees("#train-job", r"Step [1-9]\d* of 900, \d+ tokens a second")
    demo.press("Pause")
    demo.sees("#train-job", "Paused at step [1-9]")
    demo.press("Resume")
    demo.sees("#adapter", "Save adapter_model.safetensors")
    points = [it.split(",") for it in demo["#loss-line"].get_attribute("points").split()]
    assert [round(9 * float(x)) for x, _ in points] == list(range(1, 901))
    assert float(points[0][1]) < 10 < 70 < float(points[-1][1])

    for is_on, want in [(True, "the capital"), (False, plain)]:
        demo.show("Train")
        demo.page.get_by_label("Chat with the adapter").set_checked(is_on)
        demo.show("Chat")
        demo.press("New chat")
        assert demo.ask("what is").strip() == want.strip()


def test_chat_graph_benchmark_and_storage(either_demo, device, site):
    demo, config = either_demo, TINY | {"num_hidden_layers": 4}
    write_gguf(site / "tiny.gguf", config, random_weights(config))
    demo.load("/tiny.gguf")
    demo.sees("#current", f"/tiny.gguf on the {device}")
    demo.configure({"System prompt": "be brief", "Temperature": "0", "Most tokens": "8"})
    prompt = tiny_tokenizer().encode(chat_text(("system", "be brief"), ("user", "<img src=x>"))).ids
    want, _ = demo.rendered(tiny_tokenizer().decode(llama.greedy(config, random_weights(config), prompt, 8)))
    assert demo.ask("<img src=x>") == want
    expect(demo[".user"]).to_have_text("<img src=x>")
    demo.sees(".speed", r"^\d+\.\d tokens a second")
    demo.sees("#memory", "^" + r"[\d.]+ .B GPU \+ " * (device == "GPU") + r"[1-9][\d.]* MB wasm")

    # The longest reply that the grammar allows has 7 characters and four gaps of 33.
    demo.configure({"Most tokens": "140", "JSON schema": json.dumps(SCHEMA)})
    demo.press("Regenerate")
    expect(demo[".assistant pre"]).to_contain_text("}")
    jsonschema.validate(json.loads(demo[".assistant"].text_content()), SCHEMA)
    demo.press("New chat")
    expect(demo["#log"]).to_be_empty()

    demo.show("Speed")
    demo.fill({"Prompt tokens": "16", "Reply tokens": "4"})
    demo.press("Benchmark")
    expect(demo["#figures dd"]).to_have_text([re.compile(r"\d\.\d tokens a second")] * 2)
    demo.sees("#figures dl")
    expect(demo["#figures"]).to_contain_text(re.compile(r"matvec.* ms" if device == "GPU" else "only on a GPU"))

    demo.show("Graph")
    demo.sees(demo[".passes li"].first, " × [1-9]")
    # The last layer differs: it computes only the last position.
    expect(demo[".layer"]).to_contain_text(re.compile("3 times.*Attention, causal"))

    demo.show("Storage")
    demo.sees("#cached li", r"tiny.gguf\d+ kB")
    demo.page.get_by_role("button", name="Delete").click()
    demo.sees("#stored", "No model")


def test_the_device_check_gives_a_report_and_notices_wrong_answers(browser, demo_address):
    options = {"permissions": ["clipboard-read", "clipboard-write"], "service_workers": "block"}
    with visit(browser, demo_address, "phone", **options) as demo:
        demo.show("Speed")
        demo.fill({"Only names with": "rmsnorm"})
        demo.press("Check")
        demo.sees("#verdict", "right answers")
        demo.press("Copy the report")
        copied = demo.page.evaluate("navigator.clipboard.readText()")
        assert re.search(r"Chrome/.*\nlanecast .*\nok .*RMSNorm.*\n1 of 1 checks passed", copied, re.DOTALL)

        demo.page.evaluate("GPUComputePassEncoder.prototype.dispatchWorkgroups = () => {}; 0")
        demo.press("Check")
        demo.sees("#verdict", "Some answers are wrong")
        expect(demo["#report"]).to_contain_text(re.compile("FAILED.*RMSNorm"))


def test_a_device_check_without_a_gpu_says_so(demo):
    demo.show("Speed")
    demo.press("Check")
    demo.sees("#check-job", "NO_ADAPTER")


def test_search(either_demo, site):
    demo, want = either_demo, np.load(encoders.FIXTURE)["bert"]
    encoders.write_encoder(site / "bert")
    known = {text: vector / np.linalg.norm(vector) for text, vector in zip(encoders.TEXTS, want, strict=True)}
    query, *texts = [text for text in known if text and text == text.strip()]
    demo.show("Search")
    demo.fill({"Text to search": "\n\n".join(texts), "Look for": query, "Embedding model": "/bert/"})
    demo.press("Find")
    scores = {text: known[text] @ known[query] for text in texts}
    best = sorted(texts, key=scores.get, reverse=True)
    expect(demo["#matches li"]).to_have_text([f"{text}{scores[text]:.2f}" for text in best])


def test_a_score_is_never_minus_zero(demo):
    scores = demo.page.evaluate("import('./ui/units.js').then(({ score }) => [-0.004, -0, -0.006, 1].map(score))")
    assert scores == ["0.00", "0.00", "-0.01", "1.00"]


def test_a_dropped_model_and_errors_that_lose_nothing(demo, tiny_gguf):
    with demo.page.expect_file_chooser() as chooser:
        demo.press("Open files")
    chooser.value.set_files({"name": "a.bin", "mimeType": "", "buffer": b"nonsense here"})
    demo.sees("#model-job", "UNKNOWN_FORMAT")
    demo.drop(("<img src=x>.gguf", "", tiny_gguf.read_bytes()))
    demo.sees("#current", "<img src=x>.gguf on the CPU")
    assert demo["img"].count() == 0

    demo.configure({"Most tokens": "3"})
    reply = demo.ask("first")
    demo.configure({"JSON schema": "{"})
    demo.fill({"Message": "hi"})
    for button in ["Send", "Regenerate"]:
        demo.press(button)
        demo.sees("#chat-job", "not JSON.*Correct the schema")
        expect(demo["#prompt"]).to_have_value("hi")
        assert demo[".user, .assistant"].all_text_contents() == ["first", reply]


def test_a_model_that_has_no_room_beside_the_old_one_takes_its_place(demo, site, tiny_gguf):
    write_scripted(site / "scripted")
    demo.load("/tiny.gguf")
    # The page has room for one engine.
    demo.page.evaluate("""() => {
      const { postMessage } = Worker.prototype;
      let isFull = true;
      Worker.prototype.postMessage = function (message, ...others) {
        isFull &&= message.kind !== 'dispose';
        if (!isFull || message.kind !== 'load') return postMessage.call(this, message, ...others);
        const data = { id: message.id, kind: 'failed', failure: { code: 'OUT_OF_MEMORY', message: 'full' } };
        setTimeout(() => this.onmessage({ data }));
      };
    }""")
    demo.load("/scripted/")
    assert demo.ask("hi") == "Good morning."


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
    assert {text: demo.rendered(text)[1] for text in cases} == cases
    assert demo.rendered("[a](https://a.example/)")[1].startswith('<p><a href="https://a.example/"')


def test_no_view_is_wider_than_the_narrowest_screen(demo):
    demo.page.set_viewport_size({"width": 320, "height": 700})
    for tab in demo.page.get_by_role("tab").all():
        tab.click()
        assert (
            demo["html, section:visible .scroll"].evaluate_all("(all) => all.map((it) => it.scrollWidth)") == [320] * 2
        )


def test_the_keyboard_alone_loads_chats_stops_and_deletes(demo, site):
    write_scripted(site / "scripted")
    keyboard = demo.page.keyboard

    def tab_to(target):
        for _ in range(20):
            keyboard.press("Tab")
            if target.evaluate("(it) => it === document.activeElement"):
                return
        pytest.fail(f"the Tab key does not reach {target}")

    tab_to(demo["#source"])
    keyboard.type("/absent/\n")
    demo.sees("#model-job", "NOT_FOUND")
    keyboard.press("Escape")
    expect(demo["#source"]).to_be_focused()
    keyboard.press("Control+A")
    with demo.engines_held():
        keyboard.type("/scripted/\n")
        keyboard.press("Tab")
        expect(demo.button("Cancel")).to_be_focused()
    expect(demo["#prompt"]).to_be_focused()

    with demo.engines_held():
        keyboard.type("hi\n")
        demo.sees("#chat-job", "Reading")
        keyboard.press("Escape")
        expect(demo["#prompt"]).to_have_value("hi")
    keyboard.press("Enter")
    demo.sees(".assistant", "Good morning.")

    tab_to(demo["#chat-tab"])
    for view in ["documents", "search", "listen", "speak", "train", "speed", "graph", "storage"]:
        keyboard.press("ArrowRight")
        for control in demo[f"#{view} :is(button, input, textarea, summary):visible"].all():
            tab_to(control)
        tab_to(demo[f"#{view}-tab"])
    tab_to(demo.page.get_by_role("button", name="Delete"))
    keyboard.press("Space")
    demo.sees("#stored", "No model")
    expect(demo["#stored"]).to_be_focused()


@pytest.mark.parametrize("screen", ["phone"])
def test_picked_pasted_dropped_and_camera_images(lanecast, demo, site):
    model, options = case("qwen2vl").write(site / "seeing"), images(site, [[60, 90], [90, 60], [70, 70], [30, 30]])
    expect(demo["#attach"]).to_have_attribute("hidden", "")
    demo.load("/seeing/model.safetensors")
    with demo.page.expect_file_chooser() as chooser:
        demo.press("Image")
    chooser.value.set_files(site / "60x90.png")
    demo["#prompt"].evaluate("""async (prompt) => {
      const clipboardData = new DataTransfer();
      clipboardData.items.add(new File([await (await fetch('/90x60.png')).blob()], 'a', { type: 'image/png' }));
      prompt.dispatchEvent(new ClipboardEvent('paste', { clipboardData }));
    }""")
    demo.drop(*[(name, "image/png", (site / name).read_bytes()) for name in ["30x30.png", "70x70.png"]])
    demo.press("Remove 30x30.png")
    demo.configure({"Temperature": "0", "Most tokens": "6"})
    demo.sees("#send")
    want = lanecast.json("chat", model, "--prompt", "what", *options[:6], "--temperature", 0, "--max-tokens", 6)
    assert demo.ask("what") == demo.rendered(want["text"])[0]
    expect(demo[".user img"]).to_have_count(3)
    expect(demo["#attached img"]).to_have_count(0)

    demo.page.evaluate("""() => {
      const canvas = document.createElement('canvas');
      setInterval(() => canvas.getContext('2d').fillRect(0, 0, 9, 9), 50);
      navigator.mediaDevices.getUserMedia = async () => (globalThis.filmed = canvas.captureStream());
    }""")
    demo.press("Camera")
    demo.page.wait_for_function("() => document.getElementById('viewfinder').videoWidth > 0")
    demo.sees(demo.button("Take photo"))
    demo.press("Take photo")
    demo.sees(demo.button("Remove photo"))
    for leave in [lambda: None, lambda: demo.press("Close camera"), lambda: demo.show("Model")]:
        leave()
        assert demo.page.evaluate("filmed.getTracks()[0].readyState") == "ended"
        demo.show("Chat")
        demo.press("Camera")
        demo.sees(demo.button("Take photo"))


def test_dropped_and_recorded_sound_is_transcribed(lanecast, demo, site):
    model, (_, file) = write_whisper(site / "small", audio.case("whisper")), audio.recordings(site, [200_000])
    want = json.loads(lanecast.output("transcribe", model, file, "--format", "json", "--backend", "cpu"))["segments"]
    demo["#listener"].evaluate("(input) => (input.value = '/small/')")
    demo.drop(("a.wav", "audio/wav", file.read_bytes()))
    expect(demo["#transcript span"]).to_have_count(len(want))
    assert demo["#transcript span"].all_text_contents() == [it["text"].strip() for it in want]
    expect(demo["#waveform"]).to_be_visible()
    expect(demo["#model-job"]).to_be_hidden()
    demo["#transcript button"].last.click()
    assert demo.page.evaluate("playback.currentTime") >= want[-1]["start"] > 0

    grant = "navigator.mediaDevices.getUserMedia = async () => (globalThis.recorded = await microphone('/200000.wav'));"
    demo.page.evaluate(f"() => {{ {MICROPHONE} {grant} }}")
    demo.press("Record")
    expect(demo["#draft"]).not_to_be_empty()
    expect(demo["#waveform"]).to_be_visible()
    demo.press("Stop listening")
    expect(demo.button("Record")).to_be_enabled()
    expect(demo["#transcript li"]).not_to_have_count(0)
    expect(demo["#playback"]).to_be_visible()
    assert not demo.page.evaluate("recorded.active")


def test_text_is_spoken_in_a_given_voice(demo, site):
    audio.case("pockettts").write_gguf(site / "m")
    demo.show("Speak")
    demo.page.get_by_text("For Qwen3-TTS").click()
    demo.fill({"Speech model": "/m/model.gguf", "Its mmproj": "/m/mmproj.gguf"})
    demo.page.get_by_label("A recording of the voice").set_input_files(audio.recordings(site, [9000])[1])
    demo.press("Speak")
    with demo.page.expect_download() as download:
        demo.page.get_by_role("link", name="Save the sound").click()
    samples = decoded(download.value.path().read_bytes(), audio.SPEECH_RATE)
    assert len(samples) % 1920 == 0
    assert samples.std() > 0.02
    demo.fill({"Text to speak": " "})
    demo.press("Speak")
    demo.sees("#speak-job", "no text to speak")
