"""Serves folders to the benchmark's page, on loopback, and takes its answers."""

import json
import mimetypes
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

Answers = SimpleQueue[dict[str, Any]]


class Server(ThreadingHTTPServer):
    def __init__(self, folders: dict[str, Path]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.folders = folders
        self.mailboxes: dict[str, Answers] = {}

    def new_mailbox(self) -> tuple[str, Answers]:
        """A path for one page to post to, and what arrives there."""
        path = f"/mailbox/{len(self.mailboxes)}"
        return path, self.mailboxes.setdefault(path, Answers())


@contextmanager
def serve(**folders: Path) -> Iterator[Server]:
    """Each folder is found under its name."""
    with Server(folders) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        """An empty post is left open, so that its end shows that the page is gone."""
        if not (answers := self.server.mailboxes.get(self.path)):
            return self.send_error(404)
        if body := self.rfile.read(int(self.headers["Content-Length"])):
            return answers.put(json.loads(body))
        with suppress(ConnectionError):
            self.rfile.read(1)
        return answers.put({"error": "the page crashed"})

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        name, *parts = urlsplit(self.path).path[1:].split("/")
        folder = self.server.folders.get(name)
        if not folder or ".." in parts or not (file := folder.joinpath(*parts)).is_file():
            return self.send_error(404)
        size = file.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        if asked and start >= end:
            return self.send_error(416)

        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.send_header("Content-Type", mimetypes.guess_type(file)[0] or "application/octet-stream")
        self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
        # Isolation gives the peers their threads, and the page a finer clock.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.end_headers()
        if self.command == "GET" and size:
            with file.open("rb") as stream, suppress(ConnectionError):
                self.connection.sendfile(stream, start, end - start)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        pass
