"""A loopback HTTP server that receives every download of a test."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from requests.adapters import HTTPAdapter

FAILURES = ["truncated", "corrupt", "missing", "down"]


class DownloadHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        content = server.files.get(self.path.rstrip("/").split("/")[-1], server.default_content)
        behavior = "missing" if content is None else server.get_behavior(self.path)
        if behavior == "missing":
            self.send_error(404)
        elif behavior != "down":
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if behavior in ("truncated", "stalled"):
                content = content[: len(content) // 2]
            self.wfile.write(content[::-1] if behavior == "corrupt" else content)
            if behavior == "stalled":
                server.is_closing.wait()

    def log_message(self, *_):
        pass


class DownloadServer(ThreadingHTTPServer):
    """Serve `files`, a dict of bytes by a URL's last path segment, and record the paths requested.

    `get_behavior(path)` returns "good", "stalled" or one of `FAILURES`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), DownloadHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.default_content, self.requests = {}, None, []
        self.get_behavior = lambda path: "good"
        self.is_closing = threading.Event()


@contextmanager
def serve_downloads(cache_directory):
    """Start a server, and make it the only address that this process can resolve or connect to.

    nilearn hard-codes its URLs, so the origin of each request is replaced before it is sent.
    """
    server = DownloadServer()
    send, connect, getaddrinfo = HTTPAdapter.send, socket.socket.connect, socket.getaddrinfo

    def send_to_server(adapter, request, **options):
        request.url = server.url + urlsplit(request.url).path
        return send(adapter, request, **options | {"proxies": {}})

    def check_address(address):
        if address != server.server_address:  # pytest.fail is not caught as an OSError would be
            pytest.fail(f"address must be the test's server, {server.url}; got {address}.")

    def connect_to_server(client, address):
        check_address(address)
        return connect(client, address)

    def resolve_server(host, port, *arguments, **options):
        check_address((host, port))
        return getaddrinfo(host, port, *arguments, **options)

    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(HTTPAdapter, "send", send_to_server)
        patch.setattr(socket.socket, "connect", connect_to_server)
        patch.setattr(socket, "getaddrinfo", resolve_server)
        patch.setenv("no_proxy", "*")  # macOS resolves the original host to match its proxy rules
        patch.setenv("HOME", str(cache_directory / "home"))
        patch.setenv("NILEARN_DATA", str(cache_directory))
        patch.delenv("NILEARN_SHARED_DATA", raising=False)
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
