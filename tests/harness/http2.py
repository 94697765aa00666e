"""An HTTP/2 client that is driven frame by frame, and an HTTP/2 twin of `Origin`."""

import asyncio
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from hyperframe.frame import GoAwayFrame

from tests.harness.origin import Answer, Received
from tests.harness.wire import Response, as_dict


class H2Client:
    """It checks nothing that it sends."""

    def __init__(self, wire, host):
        lax = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(**lax))
        self.wire, self.host = wire, host
        self.responses = defaultdict(Response)
        self.over = set()
        self.closed = False
        self.ignored = set()  # streams whose window is never handed back
        # h2 would otherwise refuse the rest of a response that follows a GOAWAY.
        self.h2._frame_dispatch_table[GoAwayFrame] = lambda frame: ([], [])
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wire.sock.close()

    def begin(self, method="GET", path="/", fields=(), *, end=True, flush=True):
        stream = self.h2.get_next_available_stream_id()
        pseudo = {":method": method, ":scheme": "https", ":authority": self.host, ":path": path}
        fields = list(fields.items() if isinstance(fields, dict) else fields)
        pseudo |= {name: value for name, value in fields if name[0] == ":"}
        self.h2.send_headers(stream, [*pseudo.items(), *(each for each in fields if each[0][0] != ":")], end)
        if flush:
            self.flush()
        return stream

    def send(self, stream, data, *, end=False):
        while data and stream not in self.over:
            if room := min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size):
                self.h2.send_data(stream, data[:room])
                data = data[room:]
                self.flush()
            else:
                self.step()
        if end and stream not in self.over:
            self.h2.end_stream(stream)
            self.flush()

    def trail(self, stream, fields):
        self.h2.send_headers(stream, list(fields.items()), end_stream=True)
        self.flush()

    def response(self, stream):
        self.until(lambda: stream in self.over)
        return self.responses[stream]

    def request(self, method="GET", path="/", fields=(), body=None):
        stream = self.begin(method, path, fields, end=body is None)
        if body is not None:
            self.send(stream, body, end=True)
        return self.response(stream)

    def until(self, condition):
        while not condition() and not self.closed:
            self.step()

    def flush(self):
        with suppress(OSError):
            self.wire.send(self.h2.data_to_send())

    def step(self):
        data = self.wire.some()
        self.closed |= not data
        for event in self.h2.receive_data(data):
            if stream := getattr(event, "stream_id", 0):
                self._note(event, stream, self.responses[stream])
        self.flush()

    def _note(self, event, stream, response):
        response.frames.append(type(event).__name__)
        match event:
            case h2.events.InformationalResponseReceived():
                response.interim.append(int(as_dict(event.headers)[":status"]))
            case h2.events.ResponseReceived():
                response.headers = as_dict(event.headers)
                response.status = int(response.headers.pop(":status"))
            case h2.events.DataReceived():
                response.body += event.data
                if stream not in self.ignored and not self.closed:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
            case h2.events.TrailersReceived():
                response.trailers = as_dict(event.headers)
            case h2.events.StreamEnded() | h2.events.StreamReset():
                response.complete |= isinstance(event, h2.events.StreamEnded)
                self.over.add(stream)


@dataclass
class H2Received(Received):
    trailers: dict = field(default_factory=dict)
    reset: bool = False


@dataclass
class H2Answer(Answer):
    trailers: dict = field(default_factory=dict)
    interim: tuple = ()


class H2Origin:
    """`handler` takes a `Received` and gives an `Answer`. Set `tls` before the first connection."""

    def __init__(self, handler=lambda request: Answer(), tls=None):
        self.handler, self.tls = handler, tls
        self.requests = []
        self.connections = 0
        self.reads = True  # whether it hands window back
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            self._loop.create_server(lambda: _Accepted(self), "127.0.0.1", 0)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._peers = []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def take(self, received, data):
        received.body += data

    def inject(self, frame):
        """Send raw bytes on the newest connection."""
        self._loop.call_soon_threadsafe(self._peers[-1].transport.write, frame)

    async def _close(self):
        self._server.close()
        for peer in self._peers:
            peer.transport.abort()
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, asyncio.sleep(0), return_exceptions=True)


class _Accepted(asyncio.Protocol):
    def __init__(self, origin):
        self.origin = origin
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.streams, self.tasks = {}, set()
        self.window = asyncio.Event()
        self.early = b""

    def connection_made(self, transport):
        self.origin.connections += 1
        self.origin._peers.append(self)
        self.transport = transport
        transport.pause_reading()
        self._start(self._secure())

    def connection_lost(self, exc):
        for received in self.streams.values():
            received.reset = True
        for task in self.tasks:
            task.cancel()

    async def _secure(self):
        self.origin.tls.set_alpn_protocols(["h2"])
        loop = asyncio.get_running_loop()
        self.transport = await loop.start_tls(self.transport, self, self.origin.tls, server_side=True)
        self.h2.initiate_connection()
        early, self.early = self.early, None
        self.data_received(early)

    def data_received(self, data):
        if self.early is not None:
            self.early += data
            return
        for event in self.h2.receive_data(data):
            self._note(event, getattr(event, "stream_id", 0))
        self.window.set()
        self._flush()

    def _note(self, event, stream):
        match event:
            case h2.events.RequestReceived():
                self.streams[stream] = _received(event.headers)
                self.origin.requests.append(self.streams[stream])
            case h2.events.DataReceived():
                self.origin.take(self.streams[stream], event.data)
                if self.origin.reads:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
            case h2.events.TrailersReceived():
                self.streams[stream].trailers = as_dict(event.headers)
            case h2.events.StreamEnded():
                self.streams[stream].complete = True
                self._start(self._answer(stream, self.streams[stream]))
            case h2.events.StreamReset() if stream in self.streams:
                self.streams.pop(stream).reset = True

    def _start(self, work):
        self.tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self.tasks.discard)

    async def _answer(self, stream, received):
        with suppress(h2.exceptions.ProtocolError):
            answer = await asyncio.to_thread(self.origin.handler, received)
            try:
                await self._send(stream, answer, bodiless=received.method == "HEAD")
            except ConnectionError:  # raised by a body, to break off
                self.h2.reset_stream(stream, 2)
            self.streams.pop(stream, None)
            self._flush()

    async def _send(self, stream, answer, bodiless):
        whole, trailers = isinstance(answer.body, bytes), getattr(answer, "trailers", {})
        length = {"content-length": len(answer.body)} if whole and not trailers else {}
        fields = length | {name.lower(): value for name, value in answer.headers.items()}
        for status in getattr(answer, "interim", ()):
            self.h2.send_headers(stream, [(":status", str(status))])
        end = bodiless or (answer.body == b"" and not trailers)
        self.h2.send_headers(
            stream, [(k, str(v)) for k, v in {":status": answer.status, **fields}.items()], end
        )
        if end:
            return
        self._flush()
        chunks = iter([answer.body] if whole else answer.body)
        while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
            await self._send_data(stream, chunk)
        self.h2.send_headers(stream, list(trailers.items()), True) if trailers else self.h2.end_stream(stream)

    async def _send_data(self, stream, data):
        data = memoryview(data)
        while data:
            if room := min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size):
                self.h2.send_data(stream, bytes(data[:room]))
                data = data[room:]
                self._flush()
            else:
                self.window.clear()
                await self.window.wait()

    def _flush(self):
        self.transport.write(self.h2.data_to_send())


def _received(fields):
    pseudo, headers = as_dict(fields), Message()
    headers["host"] = pseudo[":authority"]
    for name, value in fields:
        if not name.startswith(b":"):
            headers[name.decode()] = value.decode()
    return H2Received(pseudo[":method"], pseudo[":path"], headers)
