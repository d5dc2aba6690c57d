"""Decides how many requests may be in flight, much as TCP's congestion window does."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

INITIAL_SIZE = 32  # the default `max_batch`
# What each reply adds. The window doubles with every round trip until the first refusal, and then grows by a quarter.
FAST_GROWTH, SLOW_GROWTH = 1.0, 0.25


class Window:
    def __init__(self, ceiling: int) -> None:
        self.in_flight = 0
        self._ceiling = ceiling
        self._size: float = min(INITIAL_SIZE, ceiling)
        self._growth = FAST_GROWTH
        self._waiting = 0
        self._frozen_until = 0.0
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            await self._until(lambda: self.in_flight < self._limit())
        finally:
            self._waiting -= 1
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._changed.set()

    async def wait_for_room(self) -> None:
        """Returns when a slot is free and no request is waiting for it."""
        await self._until(lambda: self.in_flight + self._waiting < self._limit())

    def grow(self) -> None:
        if time.monotonic() >= self._frozen_until:
            self._size = min(max(1, self._size) + self._growth, self._ceiling)

    def shrink(self, seconds: float) -> None:
        """Called within the slot of a request that was refused.

        The other requests in flight are what the server has taken, so for `seconds` a new one may only replace one of
        them. If there are none, nothing is sent for that long.
        """
        self._size = min(self._size, self.in_flight - 1)
        self._growth = SLOW_GROWTH
        self._frozen_until = max(self._frozen_until, time.monotonic() + seconds)

    def _limit(self) -> int:
        return int(self._size) if time.monotonic() < self._frozen_until else max(1, int(self._size))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            frozen = self._frozen_until - time.monotonic()
            # An empty window opens when its time is up, which no event announces.
            with suppress(TimeoutError):
                async with asyncio.timeout(max(frozen, 0) if self._size < 1 and not self.in_flight else None):
                    await self._changed.wait()
