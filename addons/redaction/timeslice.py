"""Scanning runs on the event loop, and a hostile body is slow to scan."""

import asyncio
import time

_SECONDS = 0.005


class TimeSlice:
    """One stream's use of the loop."""

    __slots__ = ("_ends",)

    def __init__(self) -> None:
        self._ends = time.monotonic() + _SECONDS

    async def give_way(self) -> None:
        """Let the others run, if they may have been kept waiting."""
        if time.monotonic() >= self._ends:
            await asyncio.sleep(0)
            self._ends = time.monotonic() + _SECONDS
