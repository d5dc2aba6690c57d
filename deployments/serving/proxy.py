"""Middleware for Serve's proxy, which RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names.

The proxy reads a body as fast as it comes, and hands the ingress all that has piled up as one message. Both copy that
message several times, and answer nobody else meanwhile. Reading a large body more slowly keeps the messages small.
"""

import asyncio

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PIECE_BYTES = 2**20
PAUSE_SECONDS = 0.025  # after each piece


def middlewares() -> list[Middleware]:
    return [Middleware(PacedBodies)]


class PacedBodies:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        since_pause = 0

        async def paced() -> Message:
            nonlocal since_pause
            if since_pause >= PIECE_BYTES:
                since_pause = 0
                await asyncio.sleep(PAUSE_SECONDS)
            message = await receive()
            since_pause += len(message.get("body", b""))
            return message

        await self.app(scope, paced, send)
