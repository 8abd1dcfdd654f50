"""A web server and a faulty proxy, both on loopback."""

import contextlib
import http.client
import http.server
import threading
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up on the faults."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def scripted(respond):
    """Yields a server's URL. `respond` answers each request, by `answer` or by `send_file`."""
    folder = Path.cwd()

    class Handler(_Handler):
        @property
        def file(self):
            return folder / unquote(urlsplit(self.path).path[1:])

        def send_file(self, encode=bytes, headers=()):
            if not self.file.is_file():
                return self.answer(404)
            data = encode(self.file.read_bytes())
            headers = dict(headers)
            if not self.headers["Range"]:
                return self.answer(200, data, headers | {"ETag": f'"{zlib.crc32(data)}"'})
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if first >= len(data):
                return self.answer(416)
            span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            return self.answer(206, data[first : last + 1], headers | {"Content-Range": span})

        def do_GET(self):
            respond(self)

        do_HEAD = do_GET

    with _serving(Handler) as port:
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def web_server(ranges=True, lists=False, allows=lambda request: True):
    """Serves the current folder, and yields its port."""

    def respond(request):
        if not allows(request):
            return request.answer(403)
        if lists and request.file.is_dir():
            names = [quote(path.name) + "/" * path.is_dir() for path in request.file.iterdir()]
            page = "".join(f'<a href="{name}">x</a>' for name in ["../", "?C=N;O=D", *names])
            return request.answer(200, page.encode(), {"Content-Type": "text/html"})
        if not ranges:
            del request.headers["Range"]
        return request.send_file()

    with scripted(respond) as url:
        yield urlsplit(url).port


@dataclass
class Proxy:
    """`fault` is given each request, and names what goes wrong with it, or returns None."""

    url: str = ""
    fault: object = lambda request: None
    delay: float = 0
    requests: list = field(default_factory=list)

    def fail(self, name, times):
        faults = iter([name] * times)
        self.fault = lambda request: next(faults, None)

    def fail_for(self, name, seconds):
        end = time.monotonic() + seconds
        self.fault = lambda request: name if time.monotonic() < end else None


@contextlib.contextmanager
def proxy(port):
    """Stands before the server on a port. Headers pass as they are, so signatures hold."""
    state = Proxy()
    closed = threading.Event()

    class Handler(_Handler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            state.requests.append(self.path)
            time.sleep(state.delay)
            fault = state.fault(self)
            if isinstance(fault, int):
                return self.answer(fault)
            self.close_connection = fault not in (None, "ignored condition")
            if fault == "stall":
                closed.wait(60)
            elif fault != "hang-up":
                self.relay(fault, *self.forward(body))

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

        def forward(self, body):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                framing = "transfer-encoding", "connection"
                headers = {k: v for k, v in reply.getheaders() if k.lower() not in framing}
                return reply.status, reply.read(), headers

        def relay(self, fault, status, body, headers):
            if fault == "ignored condition" and status == 412:
                self.answer(200)
            elif fault == "half a reply":
                self.answer(status, body[: len(body) // 2], headers)
            elif fault == "trickle":
                self.answer(status, b"", headers | {"Content-Length": 10**6})
                while not closed.wait(0.1):
                    self.wfile.write(b"0")
            elif fault != "lost reply":
                self.answer(status, body, headers)

    with _serving(Handler) as proxy_port:
        state.url = f"http://127.0.0.1:{proxy_port}"
        try:
            yield state
        finally:
            closed.set()
