"""Lets go of the pixels that cancelled and failed requests leave behind."""

import asyncio
import gc

PERIOD_SECONDS = 5


async def collect_regularly() -> None:
    """An exception's traceback keeps a request in a cycle, and with it the request's media in Ray's object store.

    Python's collector counts objects rather than bytes, so it could leave them there for long.
    """
    gc.freeze()  # what is loaded by now stays, and a collection that skips it takes milliseconds
    while True:
        await asyncio.sleep(PERIOD_SECONDS)
        gc.collect()
