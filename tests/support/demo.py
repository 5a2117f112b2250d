"""Drives the demo page as a visitor would, and tells what that visitor can see."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Locator, Page, expect

from support.browser import navigate
from support.cli import ROOT
from support.server import Server

PATIENCE = 180_000
SCREENS: dict[str, dict[str, Any]] = {
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
    "tablet": {"viewport": {"width": 768, "height": 1024}, "is_mobile": True, "has_touch": True},
    "laptop": {"viewport": {"width": 1366, "height": 657}},
}

# While `held` is a list, no call reaches an engine. So what the page shows then, it has shown at once.
HOLD = """
const post = Worker.prototype.postMessage;
Worker.prototype.postMessage = function (...args) {
  globalThis.held ? held.push(() => post.apply(this, args)) : post.apply(this, args);
};
"""

DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, type, base64] of files) {
    dataTransfer.items.add(new File([Uint8Array.fromBase64(base64)], name, { type }));
  }
  document.querySelector('section:not([hidden])').dispatchEvent(new DragEvent('drop', { dataTransfer, bubbles: true }));
}"""

expect.set_options(timeout=PATIENCE)


class Demo:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.looks = 0

    def __getitem__(self, selector: str) -> Locator:
        return self.page.locator(selector)

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name: str) -> None:
        self.button(name).click()

    def show(self, view: str) -> None:
        self.page.get_by_role("tab", name=view).click()

    def fill(self, fields: dict[str, str]) -> None:
        for label, value in fields.items():
            self.page.get_by_label(label).and_(self["input, textarea"]).fill(value)

    def sees(self, target: str | Locator, text: str = "") -> None:
        """All of it is on the screen, with no scrolling, and it has a text that matches."""
        locator = self[target] if isinstance(target, str) else target
        if text:
            expect(locator).to_contain_text(re.compile(text, re.DOTALL))
        expect(locator).to_be_in_viewport(ratio=0.99, timeout=PATIENCE if not text else 20_000)
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        self.save_screenshot()

    def save_screenshot(self) -> None:
        if folder := os.environ.get("SCREENSHOTS"):
            self.looks += 1
            test = re.sub(r"\W", "_", os.environ["PYTEST_CURRENT_TEST"].split("::test_")[1].removesuffix(" (call)"))
            self.page.screenshot(path=Path(folder) / f"{test}{self.looks:02}.png")

    def start_loading(self, model: str) -> None:
        self.show("Model")
        self.page.get_by_label("Float weights").select_option("none")
        self.fill({"repository or URL": model})
        self.press("Load")

    def load(self, model: str) -> None:
        self.start_loading(model)
        expect(self["#current"]).to_contain_text(f"{model} on the")
        expect(self["#chat"]).to_be_visible()

    def configure(self, settings: dict[str, str]) -> None:
        self.press("Settings")
        self.fill(settings)

    def ask(self, text: str) -> str:
        """The reply, once it is whole."""
        count = self["#log .turn"].count()
        self.fill({"Message": text})
        self.press("Send")
        expect(self["#log .turn"]).to_have_count(count + 1)
        expect(self.button("Send")).to_be_enabled()
        return self["#log .assistant"].last.text_content() or ""

    def drop(self, *files: tuple[str, str, bytes]) -> None:
        """Each is a name, a media type and the bytes."""
        self.page.evaluate(DROP, [[name, kind, b64encode(data).decode()] for name, kind, data in files])

    @contextmanager
    def engines_held(self) -> Iterator[None]:
        self.page.evaluate("globalThis.held = []")
        yield
        self.page.evaluate("for (const post of held.splice(0)) post(); globalThis.held = undefined")

    def rendered(self, markdown: str) -> list[str]:
        """Its text and its HTML."""
        script = """async (text) => {
          const box = document.createElement('div');
          box.append(...(await import('./ui/markdown.js')).markdown(text));
          return [box.textContent, box.innerHTML];
        }"""
        return list(self.page.evaluate(script, markdown))


def install(server: Server, hub: Server) -> str:
    """Serves the page from a folder, with another origin for its Hub. Returns its address."""
    folder, built = server.root / "demo", ROOT / "www/dist"
    folder.mkdir()
    for file in built.iterdir():
        if file.name != "index.html":
            (folder / file.name).symlink_to(file)
    (folder / "index.html").write_text((built / "index.html").read_text().replace("https://huggingface.co", hub.url))
    return f"{server.url}/demo/index.html"


@contextmanager
def visit(browser: Browser, address: str, screen: str, **options: Any) -> Iterator[Demo]:
    """An error in the console fails the test. The browser's own lines about failed requests do not count."""
    errors: list[object] = []
    with browser.new_page(**SCREENS[screen], **options) as page:
        page.on(
            "console", lambda it: errors.extend([it.text] * (it.type == "error" and "load resource" not in it.text))
        )
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(PATIENCE)
        page.add_init_script(HOLD)
        navigate(page, address)
        expect(page.locator("#on-cpu")).to_be_visible()
        yield Demo(page)
    assert errors == []
