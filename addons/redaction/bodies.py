"""A body on its way through the scanner: as it is, compressed, or as a series of messages."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from keyhatch.addons.scanner.decoders import PIECE, Decoder, Seam, Undecodable
from keyhatch.addons.scanner.encoders import Encoder
from keyhatch.addons.scanner.spans import Span
from keyhatch.addons.scanner.stream import Scanner, Stream

MOST_KEPT = 2**20  # of a compressed body, and of its text, in case it has to be written anew
_MOST_HELD = 2 * MOST_KEPT
_FREE_EXPANSION = 32 * 2**20
_EXPANSION_RATIO = 200
_TURN = PIECE  # decoded bytes, after which other streams get a turn
_PIECES_IN_A_TURN = 1000
_MESSAGE_HEAD = 5
_MESSAGE_FLAGS = (0, 1, 2, 3, 0x80, 0x81)  # the lowest bit means compressed; others mark a stream's trailers


class Body(Protocol):
    async def feed(self, data: bytes, *, last: bool) -> bytes:
        """What may be sent now. Raises `Undecodable`, or whatever the judge raises."""


class Judge(Protocol):
    def __call__(self, span: Span, *, maskable: bool) -> bool:
        """Whether to mask a secret. Raises to stop the message."""


class Plain:
    def __init__(self, scanner: Scanner, judge: Judge, *, maskable: bool) -> None:
        self._stream = Stream(scanner, lambda span: judge(span, maskable=maskable))

    async def feed(self, data: bytes, *, last: bool) -> bytes:
        cleared, start = [], 0
        while len(data) - start > _TURN:
            cleared.append(self._stream.feed(data[start : start + _TURN]))
            start += _TURN
            await asyncio.sleep(0)
        return b"".join((*cleared, self._stream.feed(data[start:], last=last)))


@dataclass(frozen=True, slots=True)
class _Mark:
    """The source up to one offset decodes to the text up to another."""

    source: int
    text: int
    seam: Seam | None


class Encoded:
    """Passes the sender's own bytes, each only once all the text that it holds has been cleared.

    To mask a secret it must write the rest of the body itself, and it can begin only at a seam. So while it
    may mask, it releases bytes only where the sender flushed; at any other point nobody is waiting for them.
    """

    def __init__(
        self, scanner: Scanner, judge: Judge, decoder: Decoder, *, maskable: bool, live: bool, lenient: bool
    ) -> None:
        """A `live` body is one of unknown length. A `lenient` one passes even if it cannot be decoded."""
        self._stream = Stream(scanner, self._judge_span)
        self._judge = judge
        self._decoder = decoder
        self._live = live
        self._fallback = Plain(scanner, judge, maskable=False) if lenient else None
        self._gave_up = False
        self._held = bytearray()
        self._marks: deque[_Mark] = deque()
        self._released = _Mark(0, 0, decoder.seam)
        self._decoded = self._cleared = 0
        self._kept = bytearray() if maskable else None  # the cleared text of what is held
        self._encoder: Encoder | None = None
        self._received = 0

    async def feed(self, data: bytes, *, last: bool) -> bytes:
        if self._fallback and self._gave_up:
            return await self._fallback.feed(data, last=last)
        self._received += len(data)
        if not self._encoder:
            self._held += data
        try:
            return await self._decode(data, last=last)
        except Undecodable:
            if not self._fallback or self._encoder:
                raise
            self._gave_up = True
            return await self._fallback.feed(bytes(self._held), last=last)

    async def _decode(self, data: bytes, *, last: bool) -> bytes:
        rewritten, text = bytearray(), bytearray()
        for count, piece in enumerate(self._decoder.decode(data), 1):
            text += piece
            if len(text) >= _TURN or count % _PIECES_IN_A_TURN == 0:
                rewritten += self._scan(bytes(text), last=False)
                text.clear()
                await asyncio.sleep(0)
        if last and not self._decoder.complete:
            raise Undecodable("it ends in the middle of its compressed stream")
        rewritten += self._scan(bytes(text), last=last)
        if self._encoder:
            return bytes(rewritten) + self._encoder.flush(last=last)
        if last:
            return bytes(self._held)
        self._mark(ends_an_event=text.endswith(b"\n\n"))
        return self._release()

    def _scan(self, text: bytes, *, last: bool) -> bytes:
        self._decoded += len(text)
        if self._decoded > _FREE_EXPANSION + _EXPANSION_RATIO * self._received:
            raise Undecodable(f"it expands more than {_EXPANSION_RATIO} times")
        cleared = self._stream.feed(text, last=last)
        self._cleared += len(cleared)
        if self._encoder:
            kept, self._kept = self._kept or b"", None
            return self._encoder.encode(bytes(kept) + cleared)
        if self._kept is not None:
            self._kept += cleared
            if max(len(self._kept), len(self._held)) > MOST_KEPT:
                self._kept = None
        return b""

    def _judge_span(self, span: Span) -> bool:
        seam = self._released.seam if self._kept is not None else None
        if not self._judge(span, maskable=bool(self._encoder or seam)):
            return False
        if seam and not self._encoder:
            self._encoder = seam()
            self._held.clear()
        return True

    def _mark(self, *, ends_an_event: bool) -> None:
        if self._kept is None or (self._live and (self._decoder.flushed or ends_an_event)):
            if self._marks and self._marks[-1].text == self._decoded:
                self._marks.pop()
            if self._decoded > self._released.text or self._kept is None:
                source = self._received - self._decoder.unread
                self._marks.append(_Mark(source, self._decoded, self._decoder.seam))

    def _release(self) -> bytes:
        before = self._released
        while self._marks and self._marks[0].text <= self._cleared:
            self._released = self._marks.popleft()
        released = bytes(self._held[: self._released.source - before.source])
        del self._held[: len(released)]
        if self._kept is not None:
            del self._kept[: self._released.text - before.text]
        if len(self._held) > _MOST_HELD:
            raise Undecodable("too much of it decodes to nothing")
        return released


class Messages:
    """gRPC's framing. A message's end is final, or its last letter could stall a conversation for ever."""

    def __init__(self, open_message: Callable[[bool], Body]) -> None:
        """`open_message` is told whether the message is compressed."""
        self._open_message = open_message
        self._head = b""
        self._message: Body | None = None
        self._left = 0

    async def feed(self, data: bytes, *, last: bool) -> bytes:
        cleared, position = [], 0
        while position < len(data):
            piece = data[position : position + (self._left or _MESSAGE_HEAD - len(self._head))]
            position += len(piece)
            cleared.append(await self._read_payload(piece) if self._left else await self._read_head(piece))
        if last and self._left and self._message:
            cleared.append(await self._message.feed(b"", last=True))
        return b"".join(cleared) + (self._head if last else b"")

    async def _read_head(self, piece: bytes) -> bytes:
        self._head += piece
        if len(self._head) < _MESSAGE_HEAD:
            return b""
        head, self._head = self._head, b""
        if head[0] not in _MESSAGE_FLAGS:  # not gRPC after all, so the rest is one plain body
            self._message, self._left = self._open_message(False), sys.maxsize
            return await self._read_payload(head)
        self._left = int.from_bytes(head[1:])
        self._message = self._open_message(bool(head[0] & 1)) if self._left else None
        return head

    async def _read_payload(self, piece: bytes) -> bytes:
        assert self._message
        self._left -= len(piece)
        return await self._message.feed(piece, last=not self._left)
