"""A body that has to be decoded to be scanned.

The sender's own bytes are passed on, each only once all the text that it holds has been cleared. To mask a
secret we must write the rest of the body ourselves, and can begin only at a seam. So while we may mask,
bytes are released only where the sender flushed. At any other point, nobody is waiting for them.
"""

import asyncio
from collections import deque
from dataclasses import dataclass

from keyhatch.addons.redaction.bodies import TURN, Plain, Scan
from keyhatch.addons.scanner.decoders import Decoder, Seam, Undecodable
from keyhatch.addons.scanner.encoders import Encoder
from keyhatch.addons.scanner.spans import Span
from keyhatch.addons.scanner.stream import Stream

MOST_KEPT = 2**20  # of a compressed body, and of its text, in case it has to be written anew
_MOST_HELD = 2 * MOST_KEPT
_FREE_EXPANSION = 32 * 2**20
_EXPANSION_RATIO = 200
_PIECES_IN_A_TURN = 1000  # however empty they are


@dataclass(frozen=True, slots=True)
class _Mark:
    """The source up to one offset decodes to the text up to another."""

    source: int
    text: int
    seam: Seam | None


class _Backlog:
    """The bytes that have not been released; and their cleared text, as long as it could be written anew."""

    def __init__(self, start: _Mark, *, keep_text: bool) -> None:
        self.source = bytearray()
        self.text = bytearray() if keep_text else None
        self.released = start
        self._marks: deque[_Mark] = deque()
        self._cleared = 0

    def clear(self, text: bytes) -> None:
        self._cleared += len(text)
        if self.text is not None:
            self.text += text
            if max(len(self.text), len(self.source)) > MOST_KEPT:
                self.text = None

    def mark(self, mark: _Mark) -> None:
        """Name a point up to which bytes may go, once their text is cleared."""
        if self._marks and self._marks[-1].text == mark.text:
            self._marks.pop()
        if mark.text > self.released.text or self.text is None:
            self._marks.append(mark)

    def release(self) -> bytes:
        before = self.released
        while self._marks and self._marks[0].text <= self._cleared:
            self.released = self._marks.popleft()
        released = bytes(self.source[: self.released.source - before.source])
        del self.source[: len(released)]
        if self.text is not None:
            del self.text[: self.released.text - before.text]
        if len(self.source) > _MOST_HELD:
            raise Undecodable("too much of it decodes to nothing")
        return released


class Encoded:
    def __init__(self, scan: Scan, decoder: Decoder, *, live: bool) -> None:
        """A `live` body is one of unknown length."""
        self._scan = scan
        self._decoder = decoder
        self._live = live
        self._stream = Stream(scan.scanner, self._should_mask)
        self._backlog = _Backlog(_Mark(0, 0, decoder.seam), keep_text=scan.maskable and scan.resizable)
        self._received = self._decoded = 0
        self._encoder: Encoder | None = None  # once we write the body ourselves
        self._undecoded: Plain | None = None  # once we have given up decoding it

    async def feed(self, data: bytes, *, last: bool) -> bytes:
        if self._undecoded:
            return await self._undecoded.feed(data, last=last)
        self._received += len(data)
        if not self._encoder:
            self._backlog.source += data
        try:
            rewritten = await self._decode(data, last=last)
            return rewritten + self._encoder.flush(last=last) if self._encoder else self._release(last=last)
        except Undecodable:
            if self._encoder or not self._scan.lenient:
                raise
        self._undecoded = Plain(self._scan.unmaskable())
        return await self._undecoded.feed(bytes(self._backlog.source), last=last)

    async def _decode(self, data: bytes, *, last: bool) -> bytes:
        rewritten, text = bytearray(), bytearray()
        for count, piece in enumerate(self._decoder.decode(data), 1):
            text += piece
            if len(text) >= TURN or count % _PIECES_IN_A_TURN == 0:
                rewritten += self._clear(bytes(text), last=False)
                text.clear()
                await asyncio.sleep(0)
        if last and not self._decoder.complete:
            raise Undecodable("it ends in the middle of its compressed stream")
        return bytes(rewritten) + self._clear(bytes(text), last=last)

    def _clear(self, text: bytes, *, last: bool) -> bytes:
        self._decoded += len(text)
        if self._decoded > _FREE_EXPANSION + _EXPANSION_RATIO * self._received:
            raise Undecodable(f"it expands more than {_EXPANSION_RATIO} times")
        cleared = self._stream.feed(text, last=last)
        if not self._encoder:
            self._backlog.clear(cleared)
            return b""
        earlier, self._backlog.text = self._backlog.text or b"", None
        return self._encoder.encode(bytes(earlier) + cleared)

    def _should_mask(self, span: Span) -> bool:
        seam = None if self._backlog.text is None else self._backlog.released.seam
        masks = self._scan.ruling(span, maskable=bool(self._encoder or seam))
        if masks and seam and not self._encoder:
            self._encoder = seam()
        return masks

    def _release(self, *, last: bool) -> bytes:
        if last:
            return bytes(self._backlog.source)
        if self._backlog.text is None or (self._live and self._decoder.flushed):
            source = self._received - self._decoder.unread
            self._backlog.mark(_Mark(source, self._decoded, self._decoder.seam))
        return self._backlog.release()
