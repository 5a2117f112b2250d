"""What a visitor of the demo page sees, without scrolling, while it works and when something goes wrong."""

import json
import re
import time
from threading import Event

import pytest
from playwright.sync_api import expect

from support import audio, encoders
from support.browser import MICROPHONE, launch
from support.demo import PATIENCE, visit
from support.gguf_model import write_gguf
from support.llama import TINY, random_weights
from support.marks import only_full
from support.safetensors_model import write_safetensors
from support.scripted import write_scripted
from support.server import CHUNK
from support.whisper import write_whisper

pytestmark = pytest.mark.parametrize("screen", ["phone", "laptop", only_full("tablet")])

# A reply of 800 tokens at least, whatever the weights.
ENDLESS = json.dumps({"type": "array", "items": {"const": 1}, "minItems": 400})


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    config = TINY | {"intermediate_size": 59_800}
    return write_gguf(tmp_path_factory.mktemp("large") / "large.gguf", config, random_weights(config))


@pytest.fixture
def large(site, demo_hub, large_file):
    """The address of a model of 92 MB."""
    (site / "large.gguf").symlink_to(large_file)
    return f"{demo_hub.url}/large.gguf"


@pytest.fixture
def gate(demo_hub):
    """The Hub sends four chunks of a file, and the others once this is set."""
    gate = Event()
    demo_hub.behaviour.before = lambda start: start < 4 * CHUNK or gate.wait(PATIENCE / 1000)
    yield gate
    gate.set()


@pytest.fixture
def scripted(site):
    """Its first reply is "Good morning.", and its second "Hello again." if it is given the first."""
    write_scripted(site / "scripted")
    return "/scripted/"


def test_a_first_visit_has_models_to_choose_and_every_view_fits(demo):
    demo.sees("#suggestions")
    demo.sees(demo.button("Load"))
    for tab in demo.page.get_by_role("tab").all():
        tab.click()
        demo.sees(tab)
    demo.show("Chat")
    demo.fill({"Message": "hi"})
    demo.press("Send")
    demo.sees("#chat-job", "No chat model is loaded.*under Model")
    expect(demo["#prompt"]).to_have_value("hi")
    demo.press("Choose a model")
    demo.sees("#suggestions")


def test_a_load_shows_progress_cancel_and_its_error(demo, demo_hub, large, gate):
    demo.start_loading(large)
    demo.sees("#model-job", r"Loading .*large.gguf.*34 MB of 92 MB")
    demo.sees(demo.button("Cancel"))
    demo.sees("#model-job", "waiting")
    demo.press("Cancel")
    demo.sees("#model-job", "Cancelled")
    demo_hub.seen.clear()
    gate.set()
    demo.press("Resume")
    demo.sees("#current", "large.gguf on the CPU")
    assert min(demo_hub.starts(".gguf")) == 4 * CHUNK
    demo.start_loading("/absent.gguf")
    demo.sees("#model-job", "NOT_FOUND.*Check the name")


def test_a_steady_download_shows_its_speed_and_a_true_countdown(demo, demo_hub, large, gate):
    """It goes on from stored chunks, which must not count for the speed."""
    demo.start_loading(large)
    demo.sees("#model-job", "34 MB of 92 MB")
    demo.show("Storage")
    demo.sees("#cached li", "34 MB")
    demo.press("Cancel")
    demo_hub.behaviour.rate = 1.5e6
    gate.set()
    demo.press("Resume")
    demo.sees("#model-job", "MB of 92 MB.* left")
    sizes = set()
    # A busy machine may disturb some readings. The end of the download fails the test.
    while True:
        text = demo["#model-job"].text_content()
        assert "MB of 92 MB" in text
        if figures := re.search(r"(\d+) MB of 92 MB · ([\d.]+) MB/s · (\d+) s left", text):
            loaded, rate, seconds = map(float, figures.groups())
            sizes.add(loaded)
            assert rate < 6
            # Whole chunks would give only 8 sizes.
            if len(sizes) > 8 and (rate, seconds) == pytest.approx((1.5, (92 - loaded) / 1.5), rel=0.1):
                break
        time.sleep(0.2)


@pytest.mark.usefixtures("tiny_gguf")
def test_the_page_follows_a_long_reply_with_stop_in_reach(demo):
    demo.load("/tiny.gguf")
    demo.configure({"JSON schema": json.dumps({"const": ["Once upon a time."] * 100}), "Most tokens": "1900"})
    demo.sees("#send")
    # Each token gets a line, and the stream waits for Stop once the reply is longer than the screen.
    demo.page.evaluate("""() => {
      const { parse } = JSON;
      const stopped = new Promise((go) => document.querySelector('#chat-job button').addEventListener('click', go));
      JSON.parse = (text) => {
        const parsed = parse(text);
        if (!parsed.choices?.[0]?.delta.content) return parsed;
        parsed.choices[0].delta.content += '\\n';
        return log.offsetHeight < 2 * innerHeight ? parsed : stopped.then(() => parsed);
      };
    }""")
    demo.fill({"Message": "Tell me a story"})
    demo.press("Send")
    demo.page.wait_for_function("log.offsetHeight >= 2 * innerHeight")
    demo.sees("#log .speed", "tokens a second")
    demo.sees(demo.button("Stop"))
    heights = demo.page.evaluate("[document.querySelector('header').offsetHeight, log.parentNode.offsetHeight]")
    assert heights[0] < 100
    assert heights[1] > 350

    # One who scrolls up is left there.
    demo["#chat .scroll"].evaluate("(it) => new Promise((go) => { it.onscroll = go; it.scrollTop = 0; })")
    demo.press("Stop")
    expect(demo["#log .ending"]).to_have_text("Stopped.")
    expect(demo["#chat-job"]).to_be_hidden()
    demo.sees(".user", "Tell me a story")


@pytest.mark.usefixtures("tiny_gguf")
def test_stop_ends_a_reply_at_once_and_keeps_its_start(demo):
    demo.load("/tiny.gguf")
    demo.configure({"JSON schema": ENDLESS})
    demo.page.evaluate("""new MutationObserver(() => document.querySelector('.assistant').textContent.includes('1')
      && document.querySelector('#chat-job button').click()).observe(log, { childList: true, subtree: true })""")
    assert 0 < demo.ask("hi").count("1") < 20
    expect(demo["#chat-job"]).to_be_hidden()


def test_sending_and_loading_another_model_show_work_at_once(demo, scripted, tiny_gguf):
    demo.load(scripted)
    demo.fill({"Message": "hi"})
    with demo.engines_held():
        demo.press("Send")
        demo.sees(".user", "hi")
        demo.sees("#chat-job", "Reading the prompt")
        expect(demo["#prompt"]).to_have_value("")
    demo.sees("#log .assistant", "Good morning.")
    with demo.engines_held():
        demo.start_loading("/tiny.gguf")
        demo.sees("#model-job", "Loading /tiny.gguf")
    demo.sees("#current", "tiny.gguf on the CPU")


def test_transcribing_and_stopping_show_work_at_once(demo, site):
    write_whisper(site / "small", audio.case("whisper"))
    sound = ("talk.wav", "audio/wav", audio.recordings(site, [100_000])[1].read_bytes())
    demo.show("Listen")
    demo.fill({"Whisper model": "/small/"})
    demo.drop(sound)
    demo.sees(demo["#transcript li"].last)
    expect(demo.button("Record")).to_be_enabled()
    with demo.engines_held():
        demo.drop(sound)
        demo.sees("#listen-job", "Transcribing talk.wav")
        expect(demo["#transcript li"]).to_have_count(0)
    expect(demo.button("Record")).to_be_enabled()

    grant = "navigator.mediaDevices.getUserMedia = () => microphone('/100000.wav');"
    demo.page.evaluate(f"() => {{ {MICROPHONE} {grant} }}")
    demo.press("Record")
    demo.sees("#listen-job", "Listening")
    demo.sees("#draft", ".")
    with demo.engines_held():
        demo.press("Stop listening")
        demo.sees("#listen-job", "Finishing the transcript")
    expect(demo["#listen-job"]).to_be_hidden()


def test_a_double_click_gives_one_reply_and_spaces_give_none(demo, scripted):
    demo.load(scripted)
    demo.fill({"Message": "hi"})
    with demo.engines_held():
        demo.button("Send").dblclick(delay=50)
    demo.sees("#log .assistant", "^Good morning.$")
    expect(demo.button("Send")).to_be_enabled()
    demo.fill({"Message": " \n "})
    demo.press("Send")
    assert demo.ask("more") == "Hello again."
    assert demo[".user"].all_text_contents() == ["hi", "more"]
    expect(demo[".ending:visible"]).to_have_count(0)


@pytest.mark.usefixtures("tiny_gguf")
def test_a_reply_that_is_cut_off_says_so(demo):
    demo.load("/tiny.gguf")
    demo.configure({"JSON schema": ENDLESS, "Most tokens": "20"})
    assert demo.ask("hi").startswith("[")
    demo.sees("#log .ending", "Cut off at the limit of 20 tokens. Raise “Most tokens”")


@pytest.mark.usefixtures("tiny_gguf")
def test_try_again_takes_the_corrected_address(demo):
    demo.start_loading("/tinny.gguf")
    demo.sees("#model-job", "tinny.gguf was not found")
    demo.sees("#source")
    demo.fill({"repository or URL": "/tiny.gguf"})
    demo.sees(demo.button("Try again"))
    demo.press("Try again")
    demo.sees("#current", "/tiny.gguf on the CPU")
    expect(demo["#model-job"]).to_be_hidden()


def test_a_wrong_file_or_address_is_refused_and_the_model_stays(demo, scripted):
    demo.load(scripted)
    demo.drop(("notes.txt", "text/plain", b"Some notes."))
    demo.sees("#drop-job", "notes.txt is no model.*under Documents")
    demo.drop(("a.png", "image/png", b"..."))
    demo.sees("#image-job", "No model that takes images")
    demo.press("Dismiss")
    demo.drop(("a.gguf", "", b"nonsense here"))
    demo.sees("#model-job", "UNKNOWN_FORMAT")
    demo.start_loading("/absent.gguf")
    demo.sees("#model-job", "NOT_FOUND")
    demo.show("Chat")
    expect(demo["#model-job"]).to_be_hidden()
    assert demo.ask("hi") == "Good morning."
    demo.sees("#current", "/scripted/ on the CPU")


def test_storage_shows_a_partial_download_and_a_delete_ends_one(demo, demo_hub, large, gate):
    demo.start_loading(large)
    demo.show("Storage")
    demo.sees("#cached li", "large.ggufPartial, 34 MB")
    demo.press("Cancel")
    demo.sees("#model-job", "Cancelled")
    demo.sees("#cached li", "large.ggufPartial, 34 MB")

    # The download goes on, but never ends.
    demo_hub.behaviour.rate, demo_hub.behaviour.budget = 15e6, 55e6
    gate.set()
    demo.press("Resume")
    demo.sees("#cached li", "Partial, [4-8]")
    demo.press(f"Delete {large}")
    demo.sees("#stored", "No model is stored")
    expect(demo["#model-job"]).to_be_hidden()
    assert demo.page.evaluate("import('lanecast').then(({ cache }) => cache.list())") == []
    expect(demo["#current"]).to_have_text("No chat model")


def test_after_a_reload_a_stored_model_loads_with_one_click(demo, demo_hub, site):
    write_scripted(site / "owner/scripted")
    demo.load("owner/scripted@v2")
    demo.start_loading("owner/absent")
    demo.sees("#model-job", "NOT_FOUND")
    demo.page.reload()
    demo_hub.seen.clear()
    demo.sees("#stored-cards button", "owner/scripted@v2Load")
    demo["#stored-cards button"].click()
    demo.sees("#current", "owner/scripted@v2 on the CPU")
    assert demo.ask("hi") == "Good morning."
    assert demo_hub.downloads(".safetensors") == []


def test_a_denied_microphone_gets_its_remedy_before_any_download(playwright, demo_address, demo_hub, screen):
    with (
        launch(playwright, False, "--use-fake-device-for-media-stream", "--deny-permission-prompts") as browser,
        visit(browser, demo_address, screen, service_workers="block") as demo,
    ):
        demo.show("Listen")
        demo.press("Record")
        demo.sees("#listen-job", "The microphone is blocked.Allow it in this site’s settings")
    assert demo_hub.seen == []


def test_a_model_that_cannot_chat_is_refused_at_the_load(demo, site):
    encoders.write_encoder(site / "bert")
    demo.start_loading("/bert/")
    demo.sees("#model-job", r"makes embeddings, and this needs a model that generates text\.Take a chat model")
    write_safetensors(site / "base", TINY, random_weights(TINY))
    encoders.write_json(site / "base/tokenizer_config.json", {})
    demo.start_loading("/base/")
    demo.sees("#model-job", "no chat template.*Take a chat model")
    expect(demo["#current"]).to_have_text("No chat model")
    demo.show("Search")
    demo.fill({"Embedding model": "/base/"})
    demo.press("Find")
    demo.sees("#search-job", "needs a model that makes embeddings.Clear its name")
