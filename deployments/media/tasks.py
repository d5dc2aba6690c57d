"""Helpers for concurrent work that stops when its caller is cancelled."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Executor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


async def gather(function: Callable[[Item], Awaitable[Result]], items: Iterable[Item], at_once: int) -> list[Result]:
    """Results in the order of `items`. The first failure cancels the rest and is raised as it is."""
    places = asyncio.Semaphore(at_once)

    async def run(item: Item) -> Result:
        async with places:
            return await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(item)) for item in items]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]


async def run_in_thread(threads: Executor, work: Callable[[Callable[[], None]], Result]) -> Result:
    """Runs `work(checkpoint)` in a thread.

    If the caller is cancelled, work that is still queued never starts, and running work stops at its next call of
    `checkpoint`.
    """
    abandoned = threading.Event()

    def checkpoint() -> None:
        if abandoned.is_set():
            raise asyncio.CancelledError

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work, checkpoint)
    finally:
        abandoned.set()
