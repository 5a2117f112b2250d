"""A static server on localhost that records its requests, can misbehave, and can act as a Hub."""

import contextlib
import hashlib
import json
import math
import mimetypes
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

# What lanecast asks for at a time.
CHUNK = 8 << 20

Fault = str | tuple[int, dict[str, str]]


class Seen(NamedTuple):
    method: str
    path: str
    range: str | None
    authorization: str | None


@dataclass
class Behaviour:
    ignores_ranges: bool = False
    refuses_head: bool = False
    refuses_long_ranges: bool = False
    # Another origin then cannot read Content-Range or ETag.
    hides_headers: bool = False
    answers_missing_with_html: bool = False
    # HEAD tells a third of the length, as for a compressed reply.
    compresses: bool = False
    # Faults to commit once each, on the next GETs of weights: "drop", "shift", "stall", or a status and headers.
    faults: list[Fault] = field(default_factory=list)
    # Called before each GET of weights is answered, with its first byte.
    before: Callable[[int], object] = lambda _: None
    # After this many bytes of weights, it sets `Server.stalled` and sends no more.
    budget: float = math.inf
    # The bytes a second that all its replies share.
    rate: float = math.inf
    # It hangs up on all requests but those for the page.
    outage: bool = False
    # It refuses files to requests without a token.
    gated: bool = False
    # As a Hub, it refuses all with this X-Error-Code, or sends for files to this address.
    error_code: str | None = None
    redirects_to: str | None = None
    # The Content-Security-Policy of every file.
    policy: str | None = None
    # It sends the headers that isolate a page, which gives that shared memory.
    isolates: bool = False
    commit: str = "a" * 40
    # As a Hub, it lists these for the files of these names, in the place of their own SHA-256.
    hashes: dict[str, str] = field(default_factory=dict)
    # As a mirror of the Hub, it lists no SHA-256, and has that for the ETag of its reply to HEAD.
    mirrors: bool = False


class Server(ThreadingHTTPServer):
    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behaviour = Behaviour()
        self.seen: list[Seen] = []
        self.busy_until = 0.0
        self.lock, self.stalled = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def wait_for_line(self, length: int) -> None:
        """As on a slow line. It catches up on a short delay, so that a busy machine keeps the rate."""
        with self.lock:
            self.busy_until = max(self.busy_until, time.monotonic() - 0.5) + length / self.behaviour.rate
            delay = self.busy_until - time.monotonic()
        time.sleep(max(delay, 0))

    def downloads(self, ending: str = "") -> list[Seen]:
        return [seen for seen in self.seen if seen.method == "GET" and seen.path.endswith(ending)]

    def starts(self, ending: str) -> list[int]:
        """Where the downloads began, in rising order."""
        return sorted(int(re.findall(r"\d+", seen.range or "")[0]) for seen in self.downloads(ending))


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_OPTIONS(self) -> None:
        self.reply(204, headers={"Access-Control-Allow-Headers": "authorization, range"})

    def do_GET(self) -> None:
        path, behaviour = unquote(urlsplit(self.path).path), self.server.behaviour
        self.server.seen.append(Seen(self.command, path, self.headers["Range"], self.headers["Authorization"]))
        if behaviour.outage and not path.startswith("/app/"):
            self.close_connection = True
        elif self.command == "HEAD" and behaviour.refuses_head:
            self.reply(405)
        elif behaviour.error_code:
            self.reply(401, headers={"X-Error-Code": behaviour.error_code})
        elif match := re.fullmatch("/api/models/([^/]+/[^/]+)/revision/.+", path):
            self.listing(self.server.root / match[1])
        elif behaviour.gated and not self.headers["Authorization"]:
            self.reply(401)
        elif match := re.fullmatch(f"/([^/]+/[^/]+)/resolve/{behaviour.commit}/(.+)", path):
            self.reply(307, headers={"Location": f"{behaviour.redirects_to or ''}/{match[1]}/{match[2]}"})
        elif (file := self.server.root / path[1:]).is_file():
            self.file(file)
        elif behaviour.answers_missing_with_html:
            self.reply(200, b"<!DOCTYPE html><title>App</title>")
        else:
            self.reply(404)

    def listing(self, folder: Path) -> None:
        files = [self.sibling(file, str(file.relative_to(folder))) for file in folder.rglob("*") if file.is_file()]
        self.reply(200 if files else 404, json.dumps({"sha": self.server.behaviour.commit, "siblings": files}).encode())

    def sibling(self, file: Path, name: str) -> dict[str, Any]:
        if not self.path.endswith("?blobs=true") or file.stat().st_size < 1e5 or self.server.behaviour.mirrors:
            return {"rfilename": name}
        return {"rfilename": name, "lfs": {"sha256": self.sha256(file), "size": file.stat().st_size}}

    def sha256(self, file: Path) -> str:
        if file.name in self.server.behaviour.hashes:
            return self.server.behaviour.hashes[file.name]
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def file(self, file: Path) -> None:
        behaviour, match = self.server.behaviour, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        is_weights = self.command == "GET" and file.stat().st_size > 1e5
        if is_weights:
            behaviour.before(int(match[1]) if match else 0)
        size, fault = file.stat().st_size, behaviour.faults.pop(0) if behaviour.faults and is_weights else None
        headers = {"ETag": f'"{file.stat().st_mtime_ns}"', "Content-Type": mimetypes.guess_type(file)[0] or ""}
        if behaviour.mirrors and self.command == "HEAD":
            headers |= {"ETag": f'"{self.sha256(file)}"', "X-Repo-Commit": behaviour.commit}
        if behaviour.isolates:
            headers |= {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
        if behaviour.policy:
            headers["Content-Security-Policy"] = behaviour.policy
        if isinstance(fault, tuple):
            return self.reply(fault[0], headers=fault[1])
        status, start, end = 200, 0, size // 3 if behaviour.compresses and self.command == "HEAD" else size
        if match and not behaviour.ignores_ranges:
            status, start, end = 206, int(match[1]) + (fault == "shift"), min(int(match[2]) + 1, size)
            if start >= size or (behaviour.refuses_long_ranges and int(match[2]) >= size):
                return self.reply(416, headers=headers | {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with file.open("rb") as stream:
            stream.seek(start)
            body = stream.read((end - start) // 2 if fault in ("drop", "stall") else end - start)
        with self.server.lock:
            sent = int(min(len(body), behaviour.budget)) if is_weights else len(body)
            behaviour.budget -= sent * is_weights
        self.reply(status, body[:sent], headers, end - start)
        if fault == "stall" or sent < len(body):
            self.server.stalled.set()
            # Until the client hangs up.
            self.rfile.read(1)
        return None

    def reply(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None, length: int = 0) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.send_header("Access-Control-Allow-Origin", "*")
        if not self.server.behaviour.hides_headers:
            self.send_header("Access-Control-Expose-Headers", "*")
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        step = CHUNK if self.server.behaviour.rate == math.inf else 16 << 10
        for start in range(0, len(body) if self.command == "GET" else 0, step):
            self.server.wait_for_line(len(part := body[start : start + step]))
            self.wfile.write(part)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass
