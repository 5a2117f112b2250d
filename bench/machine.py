"""What a report says of the machine and of the programs."""

import json
import os
import platform
import re
from pathlib import Path

from bench.native import execute
from bench.options import ROOT, Options
from bench.results import Problem


def hardware() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} threads, {platform.system()}"


def versions(options: Options) -> dict[str, str]:
    """Of those that are there."""
    found = {
        "checkout": output("git", "-C", ROOT, "describe", "--always", "--dirty"),
        "lanecast": output(options.lanecast, "--version").removeprefix("lanecast "),
        "lanecast-web": package_version(options.package),
        "browser": output(options.chromium, "--version"),
        "onnxruntime-web": package_version(options.node_modules / "onnxruntime-web"),
        "wllama": package_version(options.node_modules / "@wllama/wllama"),
    }
    return {name: version for name, version in found.items() if version}


def output(*command: object) -> str:
    try:
        return execute(list(command), timeout=60).stdout.strip()
    except Problem:
        return ""


def package_version(folder: Path) -> str:
    manifest = folder / "package.json"
    return str(json.loads(manifest.read_text())["version"]) if manifest.exists() else ""
