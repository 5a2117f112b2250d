"""Runs `lanecast serve` on a free port."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from support.cli import Lanecast


class Served:
    """A server that has begun to listen."""

    def __init__(self, lanecast: Lanecast, model: object, *flags: object) -> None:
        self.process = lanecast.start("serve", model, "--port", 0, *flags)
        assert self.process.stderr
        self.log = ""
        while not (listening := re.search(r"^listening on (\S+)\n", self.log, re.MULTILINE)):
            line = self.process.stderr.readline().decode()
            assert line, self.log
            self.log += line
        self.url = listening[1]
        # Read as it comes, so that a full pipe cannot block the server.
        self.rest_of_log = ThreadPoolExecutor(1).submit(self.process.stderr.read)

    def __enter__(self) -> "Served":
        return self

    def __exit__(self, *_: object) -> None:
        """Stops it as Ctrl-C does, which must end it cleanly."""
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.log += self.rest_of_log.result().decode()
        assert self.process.wait() == 0, self.log


@contextmanager
def serving(model: object, *flags: object) -> Iterator[str]:
    """Yields the base URL, such as `http://127.0.0.1:4321`. OpenAI's client wants `/v1` after it."""
    with tempfile.TemporaryDirectory() as folder, Served(Lanecast(Path(folder)), model, *flags) as served:
        yield served.url
