"""Sends one request within the window, and again while its failure is one that passes."""

import asyncio
import re
from itertools import count

from deployments.cli.batch.rows import Request, RowError
from deployments.cli.batch.server import Reply, Server, Unreachable
from deployments.cli.batch.window import Window

ATTEMPTS = 5  # for a lost connection, a 502 or a 503. A 429 is retried without limit.
PAUSE_SECONDS = 1.0  # doubled after each such attempt
# The words of `OutOfAttempts`. The server has retried such a request itself, and lost a replica each time.
ENDS_REPLICAS = "may be what ends its process"


class Sender:
    def __init__(self, server: Server, window: Window) -> None:
        self.server = server
        self.window = window
        self.waiting_for = ""  # shown beside the progress bar
        self._polling = asyncio.Lock()

    async def send(self, request: Request) -> Reply:
        """Raises a RowError if only this request gets no reply, and a BatchError if the server has gone."""
        for attempt in count(1):
            pause = PAUSE_SECONDS * 2 ** (attempt - 1)
            try:
                reply = await self._post(request)
                if reply.status not in (502, 503) or ENDS_REPLICAS in reply.message:
                    break
                if await self._settled_state(_model_of(request)) == "failed":
                    break
            except Unreachable as error:
                self.waiting_for = "the server to come back"
                if attempt == ATTEMPTS:
                    await self.server.check()
                    raise RowError("connection_error", error.message) from None
            else:
                if attempt == ATTEMPTS:
                    await self.server.check()
                    break
                pause = max(pause, reply.retry_after or 0)
            await asyncio.sleep(pause)
        return reply

    async def _post(self, request: Request) -> Reply:
        while True:
            async with self.window.slot():
                try:
                    reply = await self.server.post(request)
                except Unreachable:
                    self.window.shrink(PAUSE_SECONDS)
                    raise
                if reply.status != 429:
                    self._adapt(reply)
                    return reply
                pause = reply.retry_after or PAUSE_SECONDS
                self.window.shrink(pause)
                if self.window.in_flight == 1:
                    self.waiting_for = "room in the server's queue"
            await asyncio.sleep(pause)

    def _adapt(self, reply: Reply) -> None:
        self.waiting_for = ""
        if reply.status == 504:
            self.window.shrink(PAUSE_SECONDS)
        # Once requests spend most of their time in the queue, the model is kept busy. A longer queue would only delay
        # the server's other callers, and bring our own requests nearer to `limits.request_seconds`.
        elif reply.status < 500 and reply.queue_seconds < max(1, reply.seconds / 2):
            self.window.grow()

    async def _settled_state(self, model: str) -> str | None:
        """Waits while the model is loading. One request polls, and the others wait for it."""
        async with self._polling:
            while True:
                card = (await self.server.describe(model)).body
                state = card.get("state") if isinstance(card, dict) else None
                if state != "loading":
                    return state
                self.waiting_for = f"'{card.get('id', model)}' to load"
                await asyncio.sleep(PAUSE_SECONDS)


def _model_of(request: Request) -> str:
    """As the server chooses it: the path wins over the body, and `tgi` is a name for the default model."""
    in_path = re.match(r"/models/([^/?]+)", request.path)
    return in_path[1] if in_path else str(request.body.get("model") or "tgi")
