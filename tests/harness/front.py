"""A relay in front of a real server, where a test can watch, delay or spoil single calls."""

import threading
from dataclasses import dataclass, field

import httpx

from tests.harness.origin import Answer, Origin

_FRAMING = {"connection", "content-length", "transfer-encoding"}


@dataclass
class Hold:
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    dropped: bool = False

    def wait(self):
        assert self.reached.wait(60), "the call never came"

    def release(self, *, drop=False):
        """With `drop`, a call that has not yet reached the server never does."""
        self.dropped = drop
        self.released.set()


class Front(Origin):
    def __init__(self, port, tls=None):
        super().__init__(self._handle, tls)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.faults = []  # (part of a path, task or None, handler); the first that matches is used
        self._behind = f"http://127.0.0.1:{port}"
        self._http = httpx.HTTPTransport(verify=False, limits=httpx.Limits(max_keepalive_connections=0))

    def forward(self, request):
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _FRAMING]
        sent = httpx.Request(
            request.method, self._behind + request.target, headers=headers, content=request.body
        )
        response = self._http.handle_request(sent)
        kept = {name: value for name, value in response.headers.items() if name not in _FRAMING}
        return Answer(b"".join(response.iter_raw()), response.status_code, kept)

    def calls(self, path, task=None):
        return [request for request in self.requests if _matches(request, path, task)]

    def hold(self, path, task=None, *, after=False):
        """Stop the next such call before the server sees it, or else its answer."""
        hold = Hold()

        def handler(request):
            self.faults.remove(fault)
            answer = self.forward(request) if after else None
            hold.reached.set()
            hold.released.wait(120)
            return Answer(b"", 502) if hold.dropped else answer or self.forward(request)

        self.faults.append(fault := (path, task, handler))
        return hold

    def answer(self, path, *answers):
        """Give these answers in place of the server's, and then step aside."""
        left = list(answers)

        def handler(_):
            if len(left) == 1:
                self.faults.remove(fault)
            return left.pop(0)

        self.faults.append(fault := (path, None, handler))

    def _handle(self, request):
        matching = (handler for path, task, handler in list(self.faults) if _matches(request, path, task))
        return next(matching, self.forward)(request)


def _matches(request, path, task):
    return path in request.path and task in (None, request.headers["X-Correlation-Id"])
