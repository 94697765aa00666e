"""One client's connections to origins. Clients share none, so no state at an origin passes between tasks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

from keyhatch.addons.wire import RequestHead, Route
from keyhatch.proxy.engine import failures
from keyhatch.proxy.engine.channel import Channel
from keyhatch.proxy.engine.dialler import Dialler, Peer
from keyhatch.proxy.engine.stream import OriginConnection, Stream
from keyhatch.proxy.engine.tls import H1, H2, TlsFailed

_MOST_IDLE = 16
# Under the minute after which most servers and load balancers drop an idle connection.
_KEEP_SECONDS = 50


@dataclass(slots=True)
class _Kept:
    connection: OriginConnection
    origin: tuple[str, str, int]
    peer: Peer
    used_at: float = 0.0


class Origins:
    def __init__(self, dialler: Dialler, timeout: timedelta) -> None:
        self._dialler = dialler
        self._timeout = timeout
        self._kept: list[_Kept] = []
        self._first_dial = asyncio.Lock()

    async def stream(
        self, scheme: str, route: Route, *, h2: bool, upgrade: bool, fresh: bool
    ) -> tuple[Stream[RequestHead], Peer]:
        """The origin is offered what the client speaks. An upgrade can only be HTTP/1."""
        origin = scheme, route.host, route.port
        kept = None if fresh else self._find(origin, route, upgrade)
        if kept is None:
            async with self._in_time(route):
                kept = (
                    await self._dial_shared(origin, route) if h2 else await self._dial(origin, route, upgrade)
                )
        kept.used_at = 0.0
        return kept.connection.open_stream(), kept.peer

    async def raw(self, route: Route) -> tuple[Channel, Peer]:
        async with self._in_time(route):
            return await self._dialler.open_raw(route)

    def forget(self, connection: OriginConnection) -> None:
        self._kept = [kept for kept in self._kept if kept.connection is not connection]

    def sweep(self, now: float) -> None:
        for kept in self._kept:
            kept.used_at = (kept.used_at or now) if kept.connection.idle else 0.0
            if kept.used_at and now - kept.used_at > _KEEP_SECONDS:
                kept.connection.channel.close(linger=False)
        self._prune()

    def close(self) -> None:
        for kept in self._kept:
            channel = kept.connection.channel
            channel.close(linger=False) if kept.connection.idle else channel.abort()
        self._kept.clear()

    def _find(self, origin: tuple[str, str, int], route: Route, upgrade: bool) -> _Kept | None:
        for kept in self._kept:
            # Its address must be vetted for this request, whose rule may grant less than the last.
            vetted = kept.peer in route.addresses or not route.addresses
            usable = kept.connection.has_room and not (upgrade and kept.connection.multiplexed)
            if kept.origin == origin and vetted and usable:
                return kept
        return None

    async def _dial_shared(self, origin: tuple[str, str, int], route: Route) -> _Kept:
        """Requests that come together wait for one connection, unless the origin cannot multiplex."""
        async with self._first_dial:
            kept = self._find(origin, route, upgrade=False)
            if kept or all(each.connection.multiplexed for each in self._kept):
                return kept or await self._open(origin, route, (H2, H1))
        return await self._open(origin, route, (H2, H1))

    async def _dial(self, origin: tuple[str, str, int], route: Route, upgrade: bool) -> _Kept:
        try:
            return await self._open(origin, route, (H1,))
        except TlsFailed as failure:
            if upgrade or not failure.no_common_protocol:
                raise
        return await self._open(origin, route, (H2,))

    async def _open(self, origin: tuple[str, str, int], route: Route, protocols: tuple[bytes, ...]) -> _Kept:
        if origin[0] == "https":
            connection, peer = await self._dialler.open_https(route, protocols)
        else:
            connection, peer = await self._dialler.open_http(route)
        self._prune()
        self._kept.append(kept := _Kept(connection, origin, peer))
        return kept

    def _prune(self) -> None:
        idle = [kept.connection for kept in self._kept if kept.connection.idle]
        for connection in idle[:-_MOST_IDLE]:
            connection.channel.close(linger=False)
        self._kept = [kept for kept in self._kept if kept.connection.channel.open]

    @asynccontextmanager
    async def _in_time(self, route: Route) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout.total_seconds()):
                yield
        except TimeoutError:
            raise failures.connect_timeout(route.host, self._timeout) from None
        except TlsFailed as failure:
            raise failures.unreachable(route.host, failure.for_people) from None
