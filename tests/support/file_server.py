"""A loopback web server that serves byte ranges, and misbehaves on request."""

import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class FileServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # name to bytes
        self.requests = []  # (name, first byte asked for)
        self.cuts = []  # for each coming response, how many bytes to send before hanging up
        self.serves_ranges = True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.requests.append((name, start))
        if (data := self.server.files.get(name)) is None:
            self.send_error(404)
            return
        tag = f'"{zlib.crc32(data)}"'
        if not self.server.serves_ranges or self.headers.get("If-Range", tag) != tag:
            start = 0
        if start and start >= len(data):
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{len(data)}")
        elif start:
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        else:
            self.send_response(200)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(data[start:])))
        self.end_headers()
        self.wfile.write(data[start:][: self.server.cuts.pop(0) if self.server.cuts else None])

    def log_message(self, *_):
        pass


@contextmanager
def file_server():
    with FileServer() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
