"""HTTP/2 towards clients and origins, on mitmproxy's layers.

Left to themselves, the layers grant the peer all the window there is and buffer what follows. Here window is
handed back only when a pump has taken the bytes, so each stream slows its own sender and no other.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import h2.config
import h2.connection
import h2.events
from h2.errors import ErrorCodes
from hyperframe.frame import Frame, GoAwayFrame
from mitmproxy import http
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import _events as parts
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp
from mitmproxy.proxy.layers.http._http2 import (
    Http2Client,
    Http2Connection,
    Http2Server,
    StreamState,
    parse_h2_response_headers,
)
from mitmproxy.proxy.layers.http._http_h2 import BufferedH2Connection

from keyhatch.addons.wire import Headers, RequestHead, ResponseHead, header
from keyhatch.config.refusal import Refused
from keyhatch.proxy.engine import failures, heads
from keyhatch.proxy.engine.channel import Channel
from keyhatch.proxy.engine.failures import Malformed
from keyhatch.proxy.engine.inbox import Inbox
from keyhatch.proxy.engine.layers import new_context
from keyhatch.proxy.engine.stream import ClientConnection, Connection, Host, OriginConnection, Stream

MOST_STREAMS = 100
_STREAM_WINDOW = 2**20
_CONNECTION_WINDOW = 2**24
_FRAME_SIZE = 2**16
_LAST_STREAM_ID = 2**31 - 1


class _StateMachine(BufferedH2Connection):
    MAX_CLOSED_STREAMS = 1024

    def __init__(self, config: h2.config.H2Configuration, limit: int) -> None:
        super().__init__(config)
        self.local_settings.initial_window_size = _STREAM_WINDOW
        self.local_settings.max_frame_size = self.max_inbound_frame_size = _FRAME_SIZE
        self.local_settings.max_concurrent_streams = MOST_STREAMS
        # HPACK fails the whole connection, so it allows more, and a head just too large gets its own refusal.
        self.local_settings.max_header_list_size = self.decoder.max_header_list_size = 2 * limit
        self.local_settings.enable_push = 0
        self.local_settings.acknowledge()

    def initiate_connection(self) -> None:
        h2.connection.H2Connection.initiate_connection(self)
        self.increment_flow_control_window(_CONNECTION_WINDOW - self.inbound_flow_control_window)

    def local_flow_control_window(self, stream_id: int) -> int:
        """A peer's new settings can make it negative, which the send buffer does not expect."""
        return max(0, super().local_flow_control_window(stream_id))

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[h2.events.Event]]:
        """h2 would close at once, but streams that are under way may finish (RFC 9113 section 6.8)."""
        return [], [_Retiring(frame.last_stream_id)]


@dataclass
class _Retiring(h2.events.Event):
    last_stream_id: int


@dataclass(eq=False)
class _Passed(commands.Command):
    event: h2.events.Event


class _Layer(Http2Connection):
    """Passes on the events that mitmproxy would acknowledge at once, swallow, or blur."""

    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        if isinstance(event, _PASSED):
            yield _Passed(event)
            return False
        return (yield from super().handle_h2_event(event))


_PASSED = h2.events.DataReceived, h2.events.InformationalResponseReceived, h2.events.StreamReset, _Retiring


class _ServerLayer(_Layer, Http2Server):
    pass


class _ClientLayer(_Layer, Http2Client):
    pass


class _Http2[Head](Connection[Head]):
    multiplexed = True

    def __init__(
        self,
        channel: Channel,
        layer: _Layer,
        handle: Callable[[events.Event], CommandGenerator[None]],
        limit: int,
    ) -> None:
        self.channel = channel
        self._layer = layer
        self._handle = handle
        self._limit = limit
        self._streams: dict[int, Stream[Head]] = {}
        self._while_blocked = 0
        self._h2 = layer.h2_conn = _StateMachine(layer.h2_conf, limit)
        layer.context.layers.clear()
        self._h2.initiate_connection()
        self._flush()

    def received(self, data: bytes) -> None:
        for command in self._handle(events.DataReceived(self._layer.conn, data)):
            if isinstance(command, _Passed):
                self._take_passed(command.event)
            elif isinstance(command, ReceiveHttp):
                self._take(command.event)
            elif isinstance(command, commands.SendData):
                self.channel.write(command.data)
            elif isinstance(command, commands.CloseConnection):
                self._broken(Malformed("it is not valid HTTP/2"))
                return
        # A peer that reads nothing can send no more than its window, unless it floods us with pings.
        self._while_blocked = self._while_blocked + len(data) if self.channel.blocked else 0
        self.channel.pause(self._while_blocked > _CONNECTION_WINDOW + _STREAM_WINDOW)
        self.channel.pulse()

    def send(self, stream: Stream[Head], head: Head | None, data: bytes, trailers: Headers | None) -> None:
        ends = trailers == ()
        if head is not None and not self._send_head(stream, head, end=ends and not data):
            return
        if self._layer.is_open_for_us(stream.id):
            if data or ends:
                self._send_data(stream.id, data, end=ends)
            if trailers:
                self._h2.send_trailers(stream.id, _lower(trailers))
        self._flush()

    def blocks(self, stream: Stream[Head]) -> bool:
        return self.channel.blocked or bool(self._h2.stream_buffers.get(stream.id))

    def _send_data(self, stream_id: int, data: bytes, *, end: bool) -> None:
        size = self._h2.max_outbound_frame_size
        for start in range(0, len(data) or 1, size):
            self._h2.send_data(stream_id, data[start : start + size], end and start + size >= len(data))

    def _take(self, event: HttpEvent) -> None:
        stream = self._streams.get(event.stream_id)
        try:
            if isinstance(event, parts.RequestHeaders | parts.ResponseHeaders):
                self._take_head(event, stream)
            elif stream and isinstance(event, parts.RequestTrailers | parts.ResponseTrailers):
                stream.inbox.trailers = heads.read_trailers(event.trailers.fields, self._limit)
            elif stream and isinstance(event, parts.RequestEndOfMessage | parts.ResponseEndOfMessage):
                if stream.inbox.due:
                    raise Malformed("its body is not as long as its Content-Length")
                stream.inbox.end()
        except Malformed as fault:
            assert stream
            stream.inbox.fail(self._refusal(fault))

    def _take_passed(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.DataReceived):
            stream = self._streams.get(event.stream_id)
            kept = event.data if stream else b""
            if unkept := event.flow_controlled_length - len(kept):
                self._h2.acknowledge_received_data(unkept, event.stream_id)
            if stream and kept:
                stream.inbox.put(kept)
        elif isinstance(event, h2.events.StreamReset):
            self._h2.stream_trailers.pop(event.stream_id, None)
            if stream := self._streams.get(event.stream_id):
                self._was_reset(stream, event.error_code)

    def _taken(self, stream_id: int, size: int) -> None:
        if size and self.channel.open:
            self._h2.acknowledge_received_data(size, stream_id)
            self._flush()

    def _forget(self, stream: Stream[Head], reset: ErrorCodes | None) -> None:
        self._streams.pop(stream.id, None)
        self._layer.streams.pop(stream.id, None)
        if reset is not None and self.channel.open and not self._layer.is_closed(stream.id):
            self._h2.stream_trailers.pop(stream.id, None)
            self._h2.reset_stream(stream.id, reset)
            self._flush()
        stream.inbox.discard()

    def _flush(self) -> None:
        self.channel.write(self._h2.data_to_send())

    @abstractmethod
    def _send_head(self, stream: Stream[Head], head: Head, *, end: bool) -> bool:
        """False if the peer no longer takes it."""

    @abstractmethod
    def _take_head(self, event: HttpEvent, stream: Stream[Head] | None) -> None: ...

    @abstractmethod
    def _was_reset(self, stream: Stream[Head], code: int) -> None: ...

    @abstractmethod
    def _broken(self, fault: Malformed) -> None: ...

    @abstractmethod
    def _refusal(self, fault: Malformed) -> Refused: ...


class ClientHttp2(_Http2[ResponseHead], ClientConnection):
    def __init__(self, channel: Channel, host: Host, place: heads.Place, limit: int) -> None:
        layer = _ServerLayer(new_context())
        super().__init__(channel, layer, layer._handle_event, limit)
        self._host = host
        self._place = place
        self._arrivals: dict[int, heads.Arrival | Refused] = {}

    @property
    def mid_message(self) -> bool:
        unparsed = self._h2.incoming_buffer
        return bool(unparsed._data or unparsed._headers_buffer)

    @property
    def flushed(self) -> bool:
        return not self._h2.stream_buffers

    def received(self, data: bytes) -> None:
        super().received(data)
        # Only now, so that a small request is whole, and one that was reset at once is never begun.
        arrivals, self._arrivals = self._arrivals, {}
        for stream_id, arrival in arrivals.items():
            if isinstance(arrival, Refused):
                self._host.rejected(self._streams[stream_id], arrival)
            else:
                self._host.arrived(self._streams[stream_id], arrival)

    def ended(self, *, clean: bool) -> None:
        self._arrivals.clear()
        self._host.left()

    def inform(self, stream: Stream[ResponseHead], head: ResponseHead) -> None:
        self._send_head(stream, head, end=False)
        self._flush()

    def release(self, stream: Stream[ResponseHead], *, whole: bool) -> None:
        # Some clients drop a whole response if a reset follows it, so the rest of their body is read instead.
        self._forget(stream, None if whole else ErrorCodes.INTERNAL_ERROR)

    def wind_down(self) -> None:
        self.channel.write(GoAwayFrame(last_stream_id=self._h2.highest_inbound_stream_id).serialize())

    def turn_away(self, refused: Refused) -> None:
        self._host.rejected(None, refused)
        self.channel.close()

    def _send_head(self, stream: Stream[ResponseHead], head: ResponseHead, *, end: bool) -> bool:
        if not self._layer.is_open_for_us(stream.id):
            return False
        self._h2.send_headers(stream.id, [(b":status", b"%d" % head.status), *_lower(head.headers)], end)
        return True

    def _take_head(self, event: HttpEvent, stream: Stream[ResponseHead] | None) -> None:
        assert isinstance(event, parts.RequestHeaders)
        number = event.stream_id
        self._streams[number] = stream = Stream(self, Inbox(partial(self._taken, number)), number)
        try:
            has_body = not event.end_stream
            arrival = heads.read_request(event.request, self._place, has_body=has_body, limit=self._limit)
        except Malformed as fault:
            self._arrivals[number] = failures.bad_request(fault)
        else:
            self._arrivals[number] = arrival
            stream.inbox.due = arrival.head.length

    def _was_reset(self, stream: Stream[ResponseHead], code: int) -> None:
        if self._arrivals.pop(stream.id, None):
            self._forget(stream, None)
        else:
            self._host.abandoned(stream)

    def _broken(self, fault: Malformed) -> None:
        self.turn_away(failures.bad_request(fault))

    def _refusal(self, fault: Malformed) -> Refused:
        return failures.bad_request(fault)


class OriginHttp2(_Http2[RequestHead], OriginConnection):
    def __init__(self, channel: Channel, limit: int) -> None:
        layer = _ClientLayer(new_context())
        # Its `_handle_event` keeps a table of stream ids that only grows.
        super().__init__(channel, layer, layer._handle_event2, limit)
        self._client_layer = layer
        self._lent = 0
        self._retiring = False

    @property
    def has_room(self) -> bool:
        most = self._h2.remote_settings.max_concurrent_streams
        return self.channel.open and not self._retiring and self._lent < most

    @property
    def idle(self) -> bool:
        return not self._lent

    async def greeted(self) -> None:
        """Wait for the origin's settings, which say how many streams it takes."""
        while self.channel.open and self._client_layer.provisional_max_concurrency:
            await self.channel.moved.wait()

    def open_stream(self) -> Stream[RequestHead]:
        self.requests += 1
        self._lent += 1
        self._retiring |= self.requests > _LAST_STREAM_ID // 4
        # Ids must rise in the order in which heads leave, so the stream gets its own only then.
        stream = Stream(self, Inbox(lambda size: self._taken(stream.id, size)))
        return stream

    def release(self, stream: Stream[RequestHead], *, whole: bool) -> None:
        self._lent -= 1
        self._forget(stream, ErrorCodes.CANCEL)
        if self._retiring and self.idle:
            self.channel.close(linger=False)

    def ended(self, *, clean: bool) -> None:
        for stream in self._streams.values():
            heard = self._layer.streams.get(stream.id) is StreamState.HEADERS_RECEIVED
            stream.inbox.fail(failures.broke_off() if heard else failures.Unanswered(unread=False))
        self.channel.close(linger=False)

    def _send_head(self, stream: Stream[RequestHead], head: RequestHead, *, end: bool) -> bool:
        if self._retiring or not self.channel.open:
            stream.inbox.fail(failures.Unanswered(unread=True))
            return False
        stream.id = self._h2.get_next_available_stream_id()
        stream.inbox.due = 0 if head.method == b"HEAD" else None
        self._streams[stream.id] = stream
        self._layer.streams[stream.id] = StreamState.EXPECTING_HEADERS
        fields = [
            (b":method", head.method),
            (b":scheme", head.scheme.encode()),
            (b":authority", header(head.headers, b"host") or heads.host_of(head)),
            (b":path", head.target),
            *(field for field in _lower(head.headers) if field[0] != b"host"),
        ]
        self._h2.send_headers(stream.id, fields, end)
        return True

    def _take_head(self, event: HttpEvent, stream: Stream[RequestHead] | None) -> None:
        assert isinstance(event, parts.ResponseHeaders)
        if stream:
            stream.inbox.put_head(head := heads.read_response(event.response, self._limit))
            if stream.inbox.due is None and head.status >= 200 and head.status not in (204, 304):
                stream.inbox.due = heads.content_length(head.headers)

    def _take_passed(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.InformationalResponseReceived):
            status, fields = parse_h2_response_headers(event.headers)
            response = http.Response(b"HTTP/2.0", status, b"", fields, None, None, 0, None)
            self._take(parts.ResponseHeaders(event.stream_id, response))
        elif isinstance(event, _Retiring):
            self._retiring = True
            for stream in self._streams.values():
                if stream.id > event.last_stream_id:
                    stream.inbox.fail(failures.Unanswered(unread=True))
        else:
            super()._take_passed(event)

    def _was_reset(self, stream: Stream[RequestHead], code: int) -> None:
        if code == ErrorCodes.REFUSED_STREAM:
            stream.inbox.fail(failures.Unanswered(unread=True))
        else:
            stream.inbox.fail(failures.origin_failed("reset the stream"))

    def _broken(self, fault: Malformed) -> None:
        for stream in self._streams.values():
            stream.inbox.fail(failures.bad_response(fault))
        self.channel.abort()

    def _refusal(self, fault: Malformed) -> Refused:
        return failures.bad_response(fault)


def _lower(fields: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in fields]
