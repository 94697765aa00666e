"""The requests and tunnels that are open now, so that they can be cut."""

import asyncio
from collections.abc import Callable, Iterator
from types import TracebackType

from keyhatch.config.policy import Policy
from keyhatch.config.refusal import Refusal, Refused


class Stream:
    """The span of one request. Cutting it raises `Refused` there, wherever it is waiting.

    This is how `asyncio.timeout` works, with a refusal in place of the clock.
    """

    def __init__(self) -> None:
        self.recheck: Callable[[Policy], Refusal | None] = lambda policy: None
        self._cut_by: Refusal | None = None
        self._open = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self.task = task
        self._open = True

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._open = False
        if self._cut_by and self.task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise Refused(self._cut_by) from None

    def cut(self, refusal: Refusal) -> None:
        if self._open and not self._cut_by:
            self._cut_by = refusal
            self.task.cancel()


class Streams:
    def __init__(self) -> None:
        self._by_task: dict[str, set[Stream]] = {}

    def __iter__(self) -> Iterator[Stream]:
        return iter([stream for streams in self._by_task.values() for stream in streams])

    def of(self, task: str) -> list[Stream]:
        return list(self._by_task.get(task, ()))

    def add(self, task: str, stream: Stream) -> None:
        self._by_task.setdefault(task, set()).add(stream)

    def discard(self, task: str, stream: Stream) -> None:
        streams = self._by_task.get(task, set())
        streams.discard(stream)
        if not streams:
            self._by_task.pop(task, None)
