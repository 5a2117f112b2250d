import json
import os
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from support.browser import EMPTY_PAGE, launch, navigate
from support.cli import ROOT, Lanecast
from support.demo import install, visit
from support.gguf_model import write_gguf
from support.hub import download
from support.llama import TINY, random_weights
from support.onnx_model import Style, write_onnx
from support.projects import Project, pack
from support.safetensors_model import write_safetensors
from support.server import Server
from support.vocabulary import write_text_files


@pytest.fixture
def lanecast(tmp_path):
    return Lanecast(tmp_path)


@pytest.fixture
def site(tmp_path):
    """The folder that `server` serves."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def server(site):
    server = Server(site)
    yield server
    server.stop()


@pytest.fixture
def tiny(site):
    return write_safetensors(site / "owner/tiny", TINY, random_weights(TINY))


@pytest.fixture
def tiny_gguf(site):
    return write_gguf(site / "tiny.gguf", TINY, random_weights(TINY))


@pytest.fixture
def tiny_onnx(site):
    path = write_onnx(site / "export/onnx/model.onnx", Style())
    write_text_files(site / "export")
    return path


@pytest.fixture(scope="session")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="session")
def browser(playwright):
    with launch(playwright) as browser:
        yield browser


@pytest.fixture(scope="session")
def browser_without_gpu(playwright):
    with launch(playwright, webgpu=False) as browser:
        yield browser


@pytest.fixture(scope="session")
def tarball(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("packed"))


@pytest.fixture
def project(tmp_path, tarball):
    return Project(tmp_path / "project", tarball, "--offline")


@pytest.fixture
def app(server, site):
    """The address of an empty page that can import the package."""
    (site / "app").mkdir()
    (site / "app/lanecast").symlink_to(ROOT / "pkg")
    (site / "app/index.html").write_text(EMPTY_PAGE)
    return f"{server.url}/app/index.html"


@pytest.fixture
def page(browser, app):
    """That page, with storage of its own. An uncaught error in it fails the test."""
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        navigate(page, app)
        yield page
    assert errors == []


@pytest.fixture(scope="session")
def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors", "generation_config.json")


@pytest.fixture(scope="session")
def smollm2_config(smollm2):
    return json.loads((smollm2 / "config.json").read_text()) | {"head_dim": 64}


@pytest.fixture(scope="session")
def forms():
    """What full/make_forms.sh has made."""
    return Path(os.environ["SMOLLM2_FORMS"])


@pytest.fixture
def demo_hub(site):
    """A second server of the same folder, so that it can be slow while the page's own is not."""
    hub = Server(site)
    yield hub
    hub.stop()


@pytest.fixture
def demo_address(server, demo_hub):
    return install(server, demo_hub)


@pytest.fixture
def screen():
    return "laptop"


@pytest.fixture
def demo(browser_without_gpu, demo_address, screen):
    """The demo page, without the service worker that would fetch all its files."""
    with visit(browser_without_gpu, demo_address, screen, service_workers="block") as demo:
        yield demo
