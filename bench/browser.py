"""Headless Chromium, started anew for each job of the page."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty
from typing import Any
from urllib.parse import quote

from bench.options import Options
from bench.results import Problem
from bench.server import Server, serve

PAGE = Path(__file__).parent / "page"
# It reaches nothing but the page's server, and never slows the page as one in the background.
HEADLESS = [
    "--headless",
    "--no-sandbox",
    "--no-first-run",
    "--no-proxy-server",
    "--password-store=basic",
    "--use-mock-keychain",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-background-timer-throttling",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-renderer-backgrounding",
]
# The developer features give the adapter's full name.
FLAGS = ["--enable-unsafe-webgpu", "--enable-webgpu-developer-features"]
# Without these, headless Chromium on Linux takes SwiftShader. With them and no GPU, it can hang.
VULKAN_FLAGS = [
    "--enable-features=Vulkan",
    "--use-angle=vulkan",
    "--disable-vulkan-surface",
    "--ignore-gpu-blocklist",
    "--enable-dawn-features=vulkan_enable_f16_on_nvidia",
]


def flags(has_gpu: bool) -> list[str]:
    return FLAGS + VULKAN_FLAGS * (has_gpu and sys.platform == "linux")


@contextmanager
def new_profile() -> Iterator[Path]:
    """On disk, as a visitor's is: a private window keeps its files in memory, and has room for few."""
    with tempfile.TemporaryDirectory(prefix="lanecast-profile-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@dataclass
class Chromium:
    path: str
    flags: list[str]
    server: Server
    timeout: float

    @property
    def origin(self) -> str:
        return self.server.origin

    def run(self, job: dict[str, Any], profile: Path | None = None) -> dict[str, Any]:
        """What the page answers to a `Job` of page/job.js."""
        if not profile:
            with new_profile() as profile:
                return self.run(job, profile)
        mailbox, answers = self.server.new_mailbox()
        url = f"{self.origin}/page/index.html#{quote(json.dumps(job | {'mailbox': mailbox}))}"
        with running([self.path, *HEADLESS, *self.flags, f"--user-data-dir={profile}", url]) as process:
            threading.Thread(target=lambda: answers.put({"error": f"Chromium ended, status {process.wait()}"})).start()
            try:
                outcome = answers.get(timeout=self.timeout)
            except Empty:
                raise Problem(f"timed out after {self.timeout:g} s") from None
        if "error" in outcome:
            raise Problem(f"failed: {outcome['error']}")
        return outcome


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        raise Problem(f"failed: {Path(command[0]).name}: {error.strerror}") from None
    try:
        yield process
    finally:
        # Asked first, so that it saves the profile for the next visit.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def chromium(options: Options, models: Path, has_gpu: bool = False) -> Iterator[Chromium]:
    """With a server for the page, the libraries and the folder of models."""
    with serve(page=PAGE, lanecast=options.package, peers=options.node_modules, models=models) as server:
        yield Chromium(options.chromium, flags(has_gpu), server, options.timeout)
