"""The system's resolver, with a short memory."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address

from keyhatch.addons.wire import Address

type Lookup = Callable[[str], Awaitable[tuple[Address, ...]]]
"""Gives a name's addresses, best first, or raises `OSError`."""

_REMEMBER_SECONDS = 30
_MOST_NAMES = 4096
# Threads of their own, so that a slow name server cannot hold up the loop's other blocking work.
_THREADS = ThreadPoolExecutor(16, thread_name_prefix="resolver")


async def system_lookup(name: str) -> tuple[Address, ...]:
    answers = await asyncio.get_running_loop().run_in_executor(
        _THREADS, socket.getaddrinfo, name.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM
    )
    return tuple(dict.fromkeys(ip_address(answer[4][0]) for answer in answers))


@dataclass(frozen=True, slots=True)
class _Answer:
    addresses: tuple[Address, ...]
    until: float


class Resolver:
    def __init__(self, lookup: Lookup, timeout: float) -> None:
        self._lookup = lookup
        self._timeout = timeout
        self._answers: dict[str, _Answer] = {}

    async def resolve(self, name: str) -> tuple[Address, ...]:
        """Raises `OSError`, which includes `TimeoutError`."""
        known = self._answers.get(name)
        if known and time.monotonic() < known.until:
            return known.addresses
        async with asyncio.timeout(self._timeout):
            addresses = await self._lookup(name)
        self._answers.pop(name, None)
        if len(self._answers) >= _MOST_NAMES:
            del self._answers[next(iter(self._answers))]
        self._answers[name] = _Answer(addresses, time.monotonic() + _REMEMBER_SECONDS)
        return addresses
