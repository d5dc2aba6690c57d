"""Gives the memory of a large request back to the operating system once the request has ended.

Two things would keep it. Tracebacks and Ray's calls leave reference cycles, and Python's collector counts objects
rather than bytes, so it may not come to them for long. And glibc keeps freed memory for later use.
"""

import asyncio
import ctypes
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.config import MEGABYTE
from deployments.protocol.packed import Packed

GROWTH_BYTES = 4 * MEGABYTE
DELAY_SECONDS = 2  # Ray still holds the reply when a request ends; this also bounds how often memory is returned
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
LARGEST_HEAP_BLOCK = 32 * MEGABYTE  # as glibc sets it by itself, once a program has freed a block that large


def exempt_from_collection() -> None:
    """Call it once the imports are done. Walking torch's and transformers' objects stops every thread for 0.3 s."""
    gc.freeze()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Wraps the import of torch and transformers, a quarter of which would go to collections that free little."""
    gc.disable()
    try:
        yield
        exempt_from_collection()
    finally:
        gc.enable()


def map_large_blocks() -> None:
    """Makes glibc unmap each large block as it is freed. Too slow for a model, which frees many in every step.

    By default, a thread that has freed a large block keeps up to 64 MB from then on, out of `malloc_trim`'s reach.
    """
    _call_glibc("mallopt", M_MMAP_THRESHOLD, MEGABYTE // 2)


class MemoryReturn:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._timer: asyncio.TimerHandle | None = None
        self._again = False  # another request has ended since the timer was set

    @contextmanager
    def after_request(self) -> Iterator[None]:
        """Wraps a request. One during which the process did not grow costs only two readings of its size."""
        loop, before = asyncio.get_running_loop(), self._process.memory_info().rss
        try:
            yield
        finally:
            if self._process.memory_info().rss - before > GROWTH_BYTES and not loop.is_closed():
                self._again = self._timer is not None
                self._timer = self._timer or loop.call_later(DELAY_SECONDS, self._give_back)

    def _give_back(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(DELAY_SECONDS, self._give_back) if self._again else None
        self._again = False
        gc.collect()
        loop.run_in_executor(None, _trim)  # unlike the collector, it runs without the interpreter lock


class ModelMemoryReturn(MemoryReturn):
    def after_heavy_request(self, content: object) -> AbstractContextManager[None]:
        """A model's caches make it grow in ordinary requests too. A heavy request's content comes packed."""
        return self.after_request() if isinstance(content, Packed) else nullcontext()

    def _give_back(self) -> None:
        """Also shrinks the heap of the thread that unpacks requests and packs replies, which takes a `free` there."""
        super()._give_back()
        _call_glibc("mallopt", M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
        _call_glibc("mallopt", M_TRIM_THRESHOLD, 0)
        bytes(MEGABYTE)
        _call_glibc("mallopt", M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)


class ReturningMemory:
    """The same as ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._memory = MemoryReturn()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._memory.after_request():
            await self.app(scope, receive, send)


def _trim() -> None:
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):  # other C libraries have no such calls
        getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)
