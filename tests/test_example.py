"""The app in www/examples/, on real models."""

import shutil

from playwright.sync_api import expect

from support.browser import navigate
from support.classifiers import MS_MARCO
from support.cli import ROOT, TIMEOUT
from support.encoders import MINILM
from support.hub import download

WAIT = {"timeout": TIMEOUT * 1000}
FILLER = " ".join(f"On day {day} the harbour was calm, and the boats came home early." for day in range(1, 25))
DOCUMENTS = {
    "harbour.txt": f"{FILLER}\n\nThe lighthouse keeper is called Marta. <b>She</b> lights it at dusk.\n\n{FILLER}",
    "garden.md": "# Garden\n\nThe gardener is called Tom. He grows beans and keeps bees.",
}


def test_it_has_under_100_lines():
    assert sum(len((ROOT / "www/examples" / name).read_text().splitlines()) for name in ["ask.html", "ask.ts"]) < 100


def test_it_answers_from_what_an_earlier_visit_stored(browser_without_gpu, server, site, smollm2):
    """The page's models are beside it, and a smaller one writes."""
    models = {
        MINILM: download(MINILM, "model.safetensors", "modules.json", "1_Pooling/config.json"),
        MS_MARCO: download(MS_MARCO, "model.safetensors"),
        "HuggingFaceTB/SmolLM2-360M-Instruct": smollm2,
    }
    (site / "lanecast").symlink_to(ROOT / "www/dist/lanecast")
    script = shutil.copytree(ROOT / "www/dist/examples", site / "examples") / "ask.js"
    for index, (name, folder) in enumerate(models.items()):
        (site / f"model{index}").symlink_to(folder)
        assert name in script.read_text()
        script.write_text(script.read_text().replace(name, f"/model{index}/"))

    def stored():
        expect(page.get_by_role("button", name="Ask")).to_be_enabled(**WAIT)
        expect(page.locator("[role=status]")).to_contain_text("passages are stored")
        return int(page.locator("[role=status]").inner_text().split()[0])

    def add(documents):
        files = [{"name": name, "mimeType": "text/plain", "buffer": it.encode()} for name, it in documents.items()]
        page.get_by_label("Documents").set_input_files(files)
        return stored()

    with browser_without_gpu.new_page() as page:
        navigate(page, f"{server.url}/examples/ask.html")
        assert stored() == 0
        passages = add(DOCUMENTS)
        assert passages > 8
        page.reload()
        assert stored() == passages
        page.get_by_label("Question").fill("What is the name of the lighthouse keeper?")
        page.get_by_role("button", name="Ask").click()
        stored()
        expect(page.get_by_role("listitem").first).to_contain_text("is called Marta. <b>She</b>")
        expect(page.locator("output")).to_contain_text("Marta")
        # A new version of a file replaces all its passages.
        assert add({"harbour.txt": "The harbour is closed."}) == 2
