"""A body on its way through the scanner: as it is, or as a series of messages."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from keyhatch.addons.redaction.timeslice import TimeSlice
from keyhatch.addons.scanner.decoders import PIECE
from keyhatch.addons.scanner.spans import Span
from keyhatch.addons.scanner.stream import Scanner, Stream

_MESSAGE_HEAD = 5
_MESSAGE_FLAGS = (0, 1, 2, 3, 0x80, 0x81)  # the lowest bit means compressed; others mark a stream's trailers


class Body(Protocol):
    async def feed(self, data: bytes, *, last: bool) -> bytes:
        """What may be sent now. Raises `Undecodable`, or whatever its ruling raises."""


class Ruling(Protocol):
    def __call__(self, span: Span, *, maskable: bool) -> bool:
        """Whether to mask a secret. Raises to stop the message."""


@dataclass(frozen=True, slots=True)
class Scan:
    """What to look for in a body, and what may be done about it."""

    scanner: Scanner
    ruling: Ruling
    maskable: bool = True
    resizable: bool = False  # a compressed body changes its length when it is masked
    lenient: bool = False  # what cannot be decoded is scanned as it is

    def unmaskable(self) -> "Scan":
        return replace(self, maskable=False)


class Plain:
    def __init__(self, scan: Scan) -> None:
        self._stream = Stream(scan.scanner, partial(scan.ruling, maskable=scan.maskable))
        self._slice = TimeSlice()

    async def feed(self, data: bytes, *, last: bool) -> bytes:
        cleared, start = [], 0
        while len(data) - start > PIECE:
            cleared.append(self._stream.feed(data[start : start + PIECE]))
            start += PIECE
            await self._slice.give_way()
        return b"".join((*cleared, self._stream.feed(data[start:], last=last)))


class Messages:
    """gRPC's framing. A message's end is final, or its last letter could stall a conversation for ever."""

    def __init__(self, open_message: Callable[[bool], Body]) -> None:
        """`open_message` is told whether the message is compressed."""
        self._open_message = open_message
        self._head = b""
        self._message: Body | None = None
        self._left = 0
        self._slice = TimeSlice()

    async def feed(self, data: bytes, *, last: bool) -> bytes:
        cleared, position = [], 0
        while position < len(data):
            piece = data[position : position + (self._left or _MESSAGE_HEAD - len(self._head))]
            position += len(piece)
            cleared.append(await self._read_payload(piece) if self._left else await self._read_head(piece))
            await self._slice.give_way()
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
