"""Replies as bytes: JSON, and server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

Json = dict[str, Any]

PIECE_BYTES = 2**20
PIECE_SECONDS = 0.02  # Serve never makes a writer wait, and would pass on all the pieces that pile up as one message


def encode(value: Any, ascii_only: bool = False) -> bytes:
    text = json.dumps(value, separators=(",", ":"), allow_nan=False, ensure_ascii=ascii_only)
    # UTF-8 cannot encode a lone surrogate, so it is written as a JSON escape.
    return text.encode(errors="backslashreplace")


def event(value: Json, name: str | None = None) -> bytes:
    heading = f"event: {name}\n".encode() if name else b""
    # ASCII only, because clients split a stream with `splitlines`, which also breaks at U+2028 and U+0085.
    return heading + b"data: " + encode(value, ascii_only=True) + b"\n\n"


def pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


async def send_in_pieces(send: Send, message: Message) -> None:
    """Splits a large write. Each process on its way copies it several times, and does nothing else meanwhile."""
    if len(message.get("body", b"")) > PIECE_BYTES:
        for piece in pieces(message["body"]):
            await send({**message, "body": piece, "more_body": True})
            await asyncio.sleep(PIECE_SECONDS)
        message = {**message, "body": b""}
    await send(message)


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


class EventStream(Response):
    """Sends each item as one write, since a write costs Ray about 1.5 ms of CPU.

    The headers are sent only with the first item, so that a request that is refused at admission still gets an HTTP
    error status.
    """

    def __init__(self, writes: AsyncGenerator[bytes, None]) -> None:
        self.writes = writes
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.writes) as writes:
            first = await anext(writes)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for write in writes:
                if write:
                    await send({"type": "http.response.body", "body": write, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
