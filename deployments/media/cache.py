"""A cache of processed media, keyed by digest. Concurrent requests for the same item share one computation."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from deployments.protocol import Media

_ENTRY_BYTES = 1024  # what an entry costs besides its arrays and its text


def size_of(media: Media) -> int:
    return _ENTRY_BYTES + len(media.replacement) + sum(tensor.nbytes for tensor in media.tensors.values())


@dataclass
class _Pending:
    task: asyncio.Task[Media]
    waiters: int = 0


class MediaCache:
    def __init__(self, capacity: float) -> None:
        self._ready: LRUCache[bytes, Media] = LRUCache(capacity, size_of)
        self._pending: dict[bytes, _Pending] = {}
        self.hits = 0
        self.misses = 0

    def reset(self, capacity: float) -> None:
        self._ready = LRUCache(capacity, size_of)

    async def get(self, digest: bytes, make: Callable[[], Coroutine[Any, Any, Media]]) -> Media:
        """All callers that wait for a digest share one task, which is cancelled when the last of them is cancelled."""
        if digest in self._ready:
            self.hits += 1
            return self._ready[digest]
        if digest in self._pending:
            self.hits += 1
        else:
            self.misses += 1
            self._pending[digest] = _Pending(asyncio.create_task(make()))
        pending = self._pending[digest]
        pending.waiters += 1
        try:
            media = await asyncio.shield(pending.task)
        finally:
            pending.waiters -= 1
            if not pending.waiters:
                pending.task.cancel()
                del self._pending[digest]
        with suppress(ValueError):  # larger than the whole cache
            self._ready[digest] = media
        return media
