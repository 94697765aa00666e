"""Bytes that have arrived and that no task has taken yet."""

import asyncio
from collections.abc import Callable

from keyhatch.addons.wire import Headers, ResponseHead
from keyhatch.proxy.engine.failures import Malformed

_MOST_HEADS = 16
PIECE = 2**18
"""The most that is read at once, and the backlog at which an HTTP/1 or raw sender is stopped."""


class Inbox:
    """Filled by a connection, and read by one task. What came before a failure can still be read."""

    __slots__ = ("_data", "_on_taken", "_peeked", "_waiter", "due", "ended", "failure", "heads", "trailers")

    def __init__(self, on_taken: Callable[[int], None]) -> None:
        self._on_taken = on_taken
        self._data = bytearray()
        self._peeked = b""
        self._waiter: asyncio.Future[None] | None = None
        self.heads: list[ResponseHead] = []
        self.trailers: Headers = ()
        self.due: int | None = None
        """How much more a Content-Length promises, where the parser does not hold the sender to it."""
        self.ended = False
        self.failure: Exception | None = None

    @property
    def backlog(self) -> int:
        return len(self._data)

    @property
    def size(self) -> int:
        return len(self._data) + len(self._peeked)

    @property
    def exhausted(self) -> bool:
        """Whether the message is whole, and all of it has been read."""
        return self.ended and not self._data and not self._peeked

    @property
    def ready(self) -> bool:
        """Whether `read` would return or raise at once."""
        return self.ended or bool(self._data or self._peeked or self.failure)

    def put_head(self, head: ResponseHead) -> None:
        if len(self.heads) >= _MOST_HEADS:
            raise Malformed("it begins with too many 1xx responses")
        self.heads.append(head)
        self._wake()

    def put(self, data: bytes | bytearray) -> None:
        if self.failure:
            self._on_taken(len(data))
        else:
            self._data += data
            if self.due is not None:
                self.due -= len(data)
            self._wake()

    def end(self) -> None:
        self.ended = not self.failure
        self._wake()

    def fail(self, failure: Exception) -> None:
        """A message that is already whole stays so."""
        if not self.ended and not self.failure:
            self.failure = failure
            self._wake()

    def discard(self) -> None:
        """Drop what is here and whatever more comes."""
        self.fail(EOFError("the message was discarded"))
        self.take_all()

    def take_all(self) -> bytes:
        data, self._peeked = self._peeked, b""
        return data + self._take(len(self._data)) if self._data else data

    async def head(self) -> ResponseHead:
        while not self.heads:
            await self._wait()
        return self.heads.pop(0)

    async def read(self) -> bytes:
        """The next piece, which is empty only at the end."""
        if self._peeked:
            data, self._peeked = self._peeked[:PIECE], self._peeked[PIECE:]
            return data
        while not self._data:
            if self.ended:
                return b""
            await self._wait()
        return self._take(PIECE)

    async def peek(self, size: int) -> bytes:
        """Wait for `size` bytes or the end, and give all that has come. It will be read again."""
        gathered = bytearray(self.take_all())
        try:
            while len(gathered) < size and not self.ended:
                await self._wait()
                gathered += self.take_all()
        finally:
            self._peeked = bytes(gathered)
        return self._peeked

    def _take(self, size: int) -> bytes:
        with memoryview(self._data) as view:
            data = bytes(view[:size])
        del self._data[:size]
        self._on_taken(len(data))
        return data

    async def _wait(self) -> None:
        if self.failure:
            raise self.failure
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
