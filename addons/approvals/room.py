"""Where one worker's held requests wait."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from keyhatch.config.refusal import Code, builtin

_OVERHEAD = 64_000  # charged beside the body: the head, the preview, and the stream's own state
_TASK_DIVISOR = 4


@dataclass(slots=True)
class Party:
    """The held requests of one task."""

    size: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # they call the broker one at a time
    news: asyncio.Event = field(default_factory=asyncio.Event)


class WaitingRoom:
    """Bounds the memory of held requests, and keeps one task from taking all of it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._parties: dict[str, Party] = {}

    @contextmanager
    def seat(self, task: str, body_size: int) -> Iterator[Party]:
        size = body_size + _OVERHEAD
        party = self._parties.get(task) or Party()
        if self._size + size > self._capacity or party.size + size > self._capacity // _TASK_DIVISOR:
            message = "Too many requests are being held for approval. Let one be answered, then retry."
            raise builtin(Code.RATE_LIMITED, "held-requests", message, retry_after=5)
        self._parties[task] = party
        self._size += size
        party.size += size
        try:
            yield party
        finally:
            self._size -= size
            party.size -= size
            if not party.size:
                del self._parties[task]

    def announce(self, task: str) -> None:
        if party := self._parties.get(task):
            party.news.set()
            party.news = asyncio.Event()
