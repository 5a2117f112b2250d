"""Firefox and WebKit, with no driver: a page runs a script and posts the outcome to the test's server."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue
from typing import Any

from support.browser import PRELUDE
from support.cli import ROOT
from support.server import Handler, Server

# A command that opens the address after it, from a folder for the browser's own files.
Command = Callable[[Path], list[str]]

PAGE = """<!doctype html>
<link rel="icon" href="data:,">
<script type="importmap">{{ "imports": {{ "lanecast": "/lanecast/index.js" }} }}</script>
<script type="module">
const run = async ({{ {names} }}) => {{ {prelude} {script} }};
const outcome = await run({values}).then(
  (value) => ({{ value }}),
  (error) => ({{ error: `${{error}} ${{error.stack}}` }}),
);
await fetch('/outcome', {{ method: 'POST', body: JSON.stringify(outcome) }});
</script>
"""

FIREFOX_PREFERENCES = {
    "dom.webgpu.enabled": True,
    "gfx.webgpu.ignore-blocklist": True,
    # It is to talk to nobody but the test.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    # Fewer processes to start.
    "dom.ipc.processPrelaunch.enabled": False,
}


def firefox(executable: str, profile: Path) -> list[str]:
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in FIREFOX_PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    return [executable, "--headless", "--no-remote", "--profile", str(profile)]


def old_firefox(profile: Path) -> list[str]:
    """Version 150, which lacks some of the limits that wgpu names."""
    return firefox(os.environ["OLD_FIREFOX"], profile)


def current_firefox(profile: Path) -> list[str]:
    return firefox(os.environ["FIREFOX"], profile)


def webkit(_profile: Path) -> list[str]:
    """With the storage of Safari 26. WebKitGTK cannot open sync access handles, so Chromium tests those."""
    features = "+StorageAPI,+StorageAPIEstimate,+FileSystem,+AccessHandle,+FileSystemWritableStream"
    return ["xvfb-run", "-a", os.environ["WEBKIT"], f"--features={features}"]


class Listener(Server):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.RequestHandlerClass = PostHandler
        self.outcomes: Queue[dict[str, Any]] = Queue()


class PostHandler(Handler):
    server: Listener

    def do_POST(self) -> None:
        self.server.outcomes.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.reply(204)


def run_in(command: Command, server: Listener, script: str, timeout: float = 300, **values: Any) -> Any:
    """As `browser.run`, in a fresh profile. The package is at /lanecast/."""
    home, log = server.root.parent / "home", server.root.parent / "browser.log"
    home.mkdir()
    (server.root / "lanecast").symlink_to(ROOT / "pkg")
    page = PAGE.format(names=", ".join(values), prelude=PRELUDE, script=script, values=json.dumps(values))
    (server.root / "page.html").write_text(page)
    folders = {name: str(home) for name in ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"]}
    environment = os.environ | folders | {"WEBKIT_DISABLE_COMPOSITING_MODE": "1"}
    arguments = [*command(home), f"{server.url}/page.html"]
    with (
        log.open("w") as output,
        subprocess.Popen(arguments, env=environment, stdout=output, stderr=output, start_new_session=True) as browser,
    ):
        try:
            outcome = wait_for_outcome(server, browser, timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGTERM)
    assert "error" not in outcome, f"{outcome['error']}\n{log.read_text()}"
    return outcome["value"]


def wait_for_outcome(server: Listener, browser: subprocess.Popen[bytes], timeout: float) -> dict[str, Any]:
    deadline = time.monotonic() + timeout
    while browser.poll() is None and time.monotonic() < deadline:
        with suppress(Empty):
            return server.outcomes.get(timeout=1)
    return {"error": "the page did not answer"}
