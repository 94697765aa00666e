"""The connections to origins that are open and idle, over all clients."""

import time

from keyhatch.proxy.engine.stream import OriginConnection

# Under the minute after which most servers and load balancers drop an idle connection.
_KEEP_SECONDS = 50


class Spares:
    """Closes those that have been idle longest, since each holds a descriptor and some 45 KB."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._since: dict[OriginConnection, float] = {}

    def add(self, connection: OriginConnection) -> None:
        self._since[connection] = time.monotonic()
        if len(self._since) > self._limit:
            self._close_oldest()

    def remove(self, connection: OriginConnection) -> None:
        self._since.pop(connection, None)

    def sweep(self, now: float) -> None:
        while self._since and now - next(iter(self._since.values())) > _KEEP_SECONDS:
            self._close_oldest()

    def _close_oldest(self) -> None:
        oldest = next(iter(self._since))
        del self._since[oldest]
        oldest.channel.close(linger=False)
