"""Headless Chromium, started anew for each job of the page."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from playwright.sync_api import Error, Playwright, TimeoutError

from bench.results import Problem

PAGE = Path(__file__).parent / "page"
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
    playwright: Playwright
    path: str
    flags: list[str]
    origin: str
    timeout: float

    def run(self, job: dict[str, Any], profile: Path | None = None) -> dict[str, Any]:
        """What the page answers to a `Job` of page/job.js."""
        if not profile:
            with new_profile() as profile:
                return self.run(job, profile)
        launch = self.playwright.chromium.launch_persistent_context
        try:
            with launch(profile, executable_path=shutil.which(self.path) or self.path, args=self.flags) as context:
                page = context.pages[0]
                page.set_default_timeout(self.timeout * 1000)
                with page.expect_console_message(lambda it: it.text.startswith("outcome ")) as message:
                    page.goto(f"{self.origin}/page/index.html#{quote(json.dumps(job))}", wait_until="commit")
                outcome: dict[str, Any] = json.loads(message.value.text.removeprefix("outcome "))
        except TimeoutError:
            raise Problem(f"timed out after {self.timeout:g} s") from None
        except Error as error:
            raise Problem(f"failed: {error.message}") from None
        if "error" in outcome:
            raise Problem(f"failed: {outcome['error']}")
        return outcome
