"""Fresh npm projects that install the packed package."""

import json
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.cli import ROOT, TIMEOUT, with_deadline

MODULES = ROOT / "tests/node_modules"
TSC = ROOT / "pkg-template/node_modules/.bin/tsc"
ENVIRONMENT = os.environ | {"NO_COLOR": "1", "NEXT_TELEMETRY_DISABLED": "1"}


def finished(folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    """Its weight cache is beside the folder, where that of a test's binary is."""
    line, env = [str(it) for it in arguments], ENVIRONMENT | {"LANECAST_CACHE": str(folder.parent / "cache")}
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, env=env, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def command(folder: Path, *arguments: object) -> str:
    return finished(folder, *arguments).stdout


def pack(folder: Path) -> Path:
    return folder / command(folder, "npm", "pack", "--silent", ROOT / "pkg").strip()


def of_another_build(module: bytes) -> bytes:
    """Its stamp then ends in `else`. Only the section of 12 bytes that locates its memory's flags follows that."""
    return module[:-16] + b"else" + module[-12:]


class Project:
    def __init__(self, folder: Path, *packages: object) -> None:
        self.folder = folder
        self.write({"package.json": '{ "private": true, "type": "module" }'})
        shutil.copy(ROOT / "tests/projects/answer.js", folder)
        self.run("npm", "install", "--no-audit", "--no-fund", *packages)

    def write(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def run(self, *arguments: object) -> str:
        return command(self.folder, *arguments)

    def borrow(self, name: str, installed: Path) -> None:
        """Saves a download of what is installed for the tests."""
        (link := self.folder / "node_modules" / name).parent.mkdir(exist_ok=True)
        link.symlink_to(installed)

    def copy_in(self, name: str, installed: Path) -> None:
        """As `borrow`, for a package whose own imports must lead into the project. Its dependencies are borrowed."""
        own = shutil.copytree(installed, self.folder / "node_modules" / name, ignore=lambda *_: ["node_modules"])
        (own / "node_modules").mkdir()
        dependencies = json.loads((installed / "package.json").read_text())["dependencies"]
        for dependency in {*dependencies, "onnxruntime-common"}:
            if not (self.folder / "node_modules" / dependency).exists():
                places = [folder / "node_modules" / dependency for folder in [installed, *installed.parents]]
                self.borrow(f"{name}/node_modules/{dependency}", next(filter(Path.exists, places)))

    def import_from(self, package: str) -> None:
        """Without a bundler, the package is imported by its address."""
        script = (self.folder / "answer.js").read_text().replace("'lanecast/onnx'", f"'{package}/onnx/index.js'")
        self.write({"answer.js": script.replace("'lanecast'", f"'{package}/index.js'")})

    @contextmanager
    def serving(self, *arguments: object) -> Iterator[str]:
        """Starts a development server that takes `--port`, and gives its address."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        line = [str(it) for it in [*arguments, "--port", port]]
        with subprocess.Popen(line, cwd=self.folder, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as server:
            with_deadline(server)
            try:
                assert server.stdout
                assert any(re.search(f"Local: .*:{port}", said) for said in server.stdout), "it did not start"
                yield f"http://127.0.0.1:{port}/"
            finally:
                server.terminate()
