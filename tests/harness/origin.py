"""An HTTP/1.1 origin on loopback that remembers what it received."""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Received:
    method: str
    target: str
    headers: Message
    body: bytes = b""
    complete: bool = False  # whether the body arrived to its end

    @property
    def path(self):
        return urlsplit(self.target).path

    def __contains__(self, text):
        return text in f"{self.target}\n{self.headers}" or text.encode() in self.body


@dataclass
class Answer:
    """A body of bytes is sent with its length. Any other iterable is sent chunk by chunk as it yields."""

    body: bytes | Iterable[bytes] = b"ok"
    status: int = 200
    headers: dict = field(default_factory=dict)

    @classmethod
    def json(cls, value, status=200):
        return cls(json.dumps(value).encode(), status, {"Content-Type": "application/json"})


class Origin(ThreadingHTTPServer):
    """`handler` takes a `Received` and gives an `Answer`. It speaks plain HTTP until `tls` is set."""

    request_queue_size = 256

    def __init__(self, handler=lambda request: Answer(), tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.handler = handler
        self.tls = tls
        self.port = self.server_address[1]
        self.requests = []
        self.connections = 0
        self.reading = None  # an Event; no body is read until it is set
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.close()

    def finish_request(self, request, client_address):
        self.connections += 1
        with suppress(OSError):
            stream = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            with stream:
                super().finish_request(stream, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def _serve(self):
        received = Received(self.command, self.requestline.split()[1], self.headers)
        self.server.requests.append(received)
        if reading := self.server.reading:
            reading.wait()
        self._read_body(received)
        if received.complete:
            self._send(self.server.handler(received))
        else:
            self.close_connection = True

    def _read_body(self, received):
        body = bytearray()
        try:
            if "chunked" not in self.headers.get("Transfer-Encoding", ""):
                received.complete = self._read_into(body, int(self.headers.get("Content-Length", 0)))
                return
            while size := int(self.rfile.readline().split(b";")[0], 16):
                self._read_into(body, size)
                self.rfile.readline()
            while (line := self.rfile.readline()).strip():
                pass
            received.complete = bool(line)
        except (OSError, ValueError):
            pass
        finally:
            received.body = bytes(body)

    def _read_into(self, body, size):
        while size and (piece := self.rfile.read1(size)):
            body += piece
            size -= len(piece)
        return size == 0

    def _send(self, answer):
        whole = isinstance(answer.body, bytes)
        framing = {"Content-Length": len(answer.body)} if whole else {"Transfer-Encoding": "chunked"}
        self.send_response_only(answer.status)
        for name, value in (framing | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD" or answer.status in (204, 304):
            return
        if whole:
            self.wfile.write(answer.body)
            return
        for chunk in filter(None, answer.body):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
