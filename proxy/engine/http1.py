"""HTTP/1 towards clients and origins, on mitmproxy's layers."""

from abc import abstractmethod
from contextlib import suppress

import h11
from h11._receivebuffer import ReceiveBuffer
from mitmproxy import http
from mitmproxy.net.http import status_codes
from mitmproxy.proxy import events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import _events as parts
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp
from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Connection, Http1Server

from keyhatch.addons.wire import Headers, RequestHead, ResponseHead, header, without
from keyhatch.config.names import authority
from keyhatch.config.refusal import Refused
from keyhatch.proxy.engine import failures, heads
from keyhatch.proxy.engine.channel import Channel
from keyhatch.proxy.engine.failures import HeadTooLarge, Malformed
from keyhatch.proxy.engine.inbox import PIECE, Inbox
from keyhatch.proxy.engine.layers import new_context
from keyhatch.proxy.engine.stream import ClientConnection, Connection, Host, OriginConnection, Stream

_CHUNKED = ((b"Transfer-Encoding", b"chunked"),)
_CLOSE = ((b"Connection", b"close"),)
_COOKIE = frozenset((b"cookie",))
_MORE = events.DataReceived(new_context().client, b"")

# Of a request, the layer needs only the method, to know whether the response can have a body.
_ASKED = {name.encode(): http.Request.make(name, "http://any/") for name in ("GET", "HEAD", "CONNECT")}


class _Buffer(ReceiveBuffer):
    def maybe_extract_at_most(self, count: int) -> bytearray | None:
        """Nearly all of a large body is taken as it came, and need not be copied."""
        if count < len(self._data):
            return super().maybe_extract_at_most(count)
        data, self._data = self._data, bytearray()
        self._extract(0)
        return data or None


class _Layer(Http1Connection):
    """mitmproxy's layer crashes on trailers, takes a 1xx for the response, and runs ahead of the gate."""

    inbox: Inbox | None = None
    """Where the body goes. A 1xx has none."""
    limit: int

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        yield from ()
        if self.inbox is None:
            self.state = self.read_headers
            return
        try:
            part = self.body_reader(self.buf) if event is _MORE else self.body_reader.read_eof()
            while isinstance(part, h11.Data):
                self.inbox.put(part.data)
                part = self.body_reader(self.buf)
        except h11.ProtocolError:
            raise Malformed("its body is cut short, or not framed as it says") from None
        if part is not None:
            if part.headers:
                self.inbox.trailers = heads.read_trailers(tuple(part.headers.raw_items()), self.limit)
            self.inbox.end()
            self.state = self.wait

    def restart(self) -> None:
        self.request = self.response = self.inbox = None
        self.state = self.read_headers


class _ServerLayer(_Layer, Http1Server):
    pass


class _ClientLayer(_Layer, Http1Client):
    pass


class _Http1[Head](Connection[Head]):
    multiplexed = False

    def __init__(self, channel: Channel, layer: _Layer, limit: int) -> None:
        self.channel = channel
        self._layer = layer
        self._stream: Stream[Head] | None = None
        self._chunked = self._closing = False
        layer.limit, layer.buf, layer.stream_id = limit, _Buffer(), 1
        layer.context.layers.clear()
        layer.restart()

    def received(self, data: bytes) -> None:
        self._layer.buf += data
        self._read()

    def regulate(self, _taken: int = 0) -> None:
        backlog = self._stream.inbox.backlog if self._stream and not self._stream.inbox.ended else 0
        self.channel.pause(backlog >= PIECE or len(self._layer.buf) > self._layer.limit)

    def send(self, stream: Stream[Head], head: Head | None, data: bytes, trailers: Headers | None) -> None:
        pieces = [] if head is None else [self._assemble(head, stream.length)]
        if not self._chunked:
            pieces.append(data)
        elif data:
            pieces += b"%x\r\n" % len(data), data, b"\r\n"
        if self._chunked and trailers is not None:
            pieces += b"0\r\n", _block(trailers)
        self.channel.write(b"".join(pieces))

    def hand_over(self) -> Channel:
        """Stop speaking HTTP, after a CONNECT or an upgrade."""
        self._stream = None
        self.channel.detach(bytes(self._layer.buf))
        return self.channel

    def _parse(self) -> None:
        """Read as far as the end of one message. Raises `Malformed`."""
        layer, left = self._layer, -1
        while layer.state != layer.wait and 0 < len(layer.buf) != left:
            left = len(layer.buf)
            for command in layer.state(_MORE):
                # Whatever else the layer asks for is its way of failing: an HTML page, a log line, a close.
                if not isinstance(command, ReceiveHttp):
                    raise Malformed("it is not valid HTTP/1.1")
                self._take_head(command.event)
        if layer.state != layer.wait and len(layer.buf) > layer.limit:
            raise HeadTooLarge(layer.limit)

    @abstractmethod
    def _read(self) -> None: ...

    @abstractmethod
    def _take_head(self, event: HttpEvent) -> None: ...

    @abstractmethod
    def _assemble(self, head: Head, length: int | None) -> bytes: ...


class ClientHttp1(_Http1[ResponseHead], ClientConnection):
    def __init__(self, channel: Channel, host: Host, place: heads.Place | None, limit: int) -> None:
        super().__init__(channel, _ServerLayer(new_context()), limit)
        self._host = host
        self._place = place
        self._arrival: heads.Arrival | None = None
        self._ancient = self._owes_continue = False

    @property
    def mid_message(self) -> bool:
        return bool(self._layer.buf) or self._layer.state == self._layer.read_body

    def inform(self, stream: Stream[ResponseHead], head: ResponseHead) -> None:
        self._owes_continue &= head.status != 100
        if not self._ancient:
            self.channel.write(self._head(head, head.headers))

    def switch(self, head: ResponseHead) -> Channel:
        """Accept a CONNECT or an upgrade."""
        self.channel.write(self._head(head, head.headers))
        return self.hand_over()

    def release(self, stream: Stream[ResponseHead], *, whole: bool) -> None:
        stream.inbox.discard()
        if stream is not self._stream:
            return
        self._stream = None
        if not whole:
            self.channel.abort()
        elif self._closing:
            self.channel.close()
        elif self._layer.buf:
            self.channel.redeliver()

    def wind_down(self) -> None:
        self._closing = True

    def turn_away(self, refused: Refused) -> None:
        self._closing = True
        self._layer.state = self._layer.wait
        if self._stream and not self._arrival:
            self._stream.inbox.fail(refused)
        elif self._stream or self._layer.inbox is None:
            self._arrival = None
            self._stream = Stream(self, Inbox(self.regulate))
            self._host.rejected(self._stream, refused)
        else:
            self.channel.close()  # it is the rest of a request that has had its answer

    def ended(self, *, clean: bool) -> None:
        self._host.left()

    def _read(self) -> None:
        between = self._stream is None and self._layer.state != self._layer.read_body
        if between:
            self._layer.restart()
        try:
            # A client that pipelines requests and reads no responses must wait.
            if not (between and self.channel.blocked):
                self._parse()
        except Malformed as fault:
            self.turn_away(failures.bad_request(fault))
        self.regulate()
        if self._stream and (arrival := self._arrival):
            self._arrival = None
            self._host.arrived(self._stream, arrival)
        elif self._stream is None and self._layer.buf and self._layer.state == self._layer.wait:
            self.channel.redeliver()

    def _take_head(self, event: HttpEvent) -> None:
        assert isinstance(event, parts.RequestHeaders)
        request = event.request
        self._ancient = request.data.http_version != b"HTTP/1.1"
        self._closing |= _closes(request)
        if request.data.http_version == b"HTTP/2.0":
            raise Malformed("HTTP/2 needs TLS")
        self._arrival = heads.read_request(
            request, self._place, has_body=not event.end_stream, limit=self._layer.limit
        )
        self._owes_continue = self._arrival.expects_continue
        self._layer.inbox = Inbox(self.regulate)
        self._stream = Stream(self, self._layer.inbox)

    def _assemble(self, head: ResponseHead, length: int | None) -> bytes:
        self._chunked = length is None and not self._ancient
        # With no 100 sent, there is no telling whether a body or the next request will follow.
        self._closing |= self._owes_continue and self._layer.state != self._layer.wait
        framing = (_CHUNKED if self._chunked else ()) + (_CLOSE if self._closing else ())
        return self._head(head, head.headers + framing)

    def _head(self, head: ResponseHead, fields: Headers) -> bytes:
        reason = head.reason or status_codes.RESPONSES.get(head.status, "").encode()
        return b"HTTP/1.1 %d %s\r\n%s" % (head.status, reason, _block(fields))


class OriginHttp1(_Http1[RequestHead], OriginConnection):
    def __init__(self, channel: Channel, limit: int, to_proxy: Headers | None = None) -> None:
        """`to_proxy` is given if the peer is a corporate proxy: the fields that are meant for it."""
        super().__init__(channel, _ClientLayer(new_context()), limit)
        self._to_proxy = to_proxy
        self._heard = False

    @property
    def has_room(self) -> bool:
        return self._stream is None and self.channel.open

    @property
    def idle(self) -> bool:
        return self._stream is None

    def open_stream(self) -> Stream[RequestHead]:
        self.requests += 1
        self._heard = False
        self._stream = Stream(self, Inbox(self.regulate))
        return self._stream

    def release(self, stream: Stream[RequestHead], *, whole: bool) -> None:
        if stream is not self._stream:
            return
        self._stream = None
        if not (whole and stream.inbox.ended) or self._layer.buf:
            self.channel.abort()
        elif self._closing:
            self.channel.close(linger=False)
        else:
            self._layer.restart()
            self.regulate()

    def ended(self, *, clean: bool) -> None:
        self._closing = True
        if stream := self._stream:
            if clean and self._layer.state == self._layer.read_body:
                with suppress(Malformed):
                    list(self._layer.state(events.ConnectionClosed(self._layer.conn)))
            unanswered = failures.Unanswered(unread=not stream.begun)
            stream.inbox.fail(failures.broke_off() if self._heard else unanswered)
        if self._stream is None or self._stream.done:
            self.channel.close(linger=False)

    def _read(self) -> None:
        self._heard |= bool(self._layer.buf)
        try:
            self._parse()
        except Malformed as fault:
            if self._stream:
                self._stream.inbox.fail(failures.bad_response(fault))
            self.channel.abort()
        self.regulate()

    def _take_head(self, event: HttpEvent) -> None:
        assert isinstance(event, parts.ResponseHeaders)
        assert self._stream
        head = heads.read_response(event.response, self._layer.limit)
        if event.response.data.http_version == b"HTTP/2.0":
            raise Malformed("it is not valid HTTP/1.1")
        if head.status == 407 and self._to_proxy is not None:
            raise Malformed("the corporate proxy asks for other credentials")
        self._stream.inbox.put_head(head)
        if head.status >= 200 or head.status == 101:
            self._closing |= _closes(event.response)
            self._layer.inbox = self._stream.inbox

    def _assemble(self, head: RequestHead, length: int | None) -> bytes:
        self._chunked = length is None
        fields = _one_cookie(head.headers) + (_CHUNKED if self._chunked else ()) + (self._to_proxy or ())
        if header(fields, b"host") is None:
            fields = ((b"Host", heads.host_of(head)), *fields)
        self._layer.request = _ASKED.get(head.method, _ASKED[b"GET"])
        return b"%s %s HTTP/1.1\r\n%s" % (head.method, self._target(head), _block(fields))

    def _target(self, head: RequestHead) -> bytes:
        if self._to_proxy is None:
            return head.target
        if head.method == b"CONNECT":
            return authority(head.host, head.port).encode()
        return b"http://%s%s" % (authority(head.host, head.port, 80).encode(), head.target)


def _block(fields: Headers) -> bytes:
    return b"".join([b"%s: %s\r\n" % field for field in fields]) + b"\r\n"


def _closes(message: http.Message) -> bool:
    options = header(message.data.headers.fields, b"connection") or b""
    return message.data.http_version != b"HTTP/1.1" or b"close" in options.lower()


def _one_cookie(fields: Headers) -> Headers:
    """HTTP/2 may split Cookie into many fields, and HTTP/1 may not (RFC 9113 section 8.2.3)."""
    crumbs = [value for name, value in fields if name == b"cookie"]
    return fields if len(crumbs) < 2 else (*without(fields, _COOKIE), (b"cookie", b"; ".join(crumbs)))
