"""The connection between the ingress and the offload process, and the messages on it. Each request has its own."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Message

from deployments.api.call import Call
from deployments.config import Settings

LENGTH_BYTES = 8


@dataclass(frozen=True)
class Job:
    """The ingress's first message. The body follows it in pieces of bytes, the last of them empty."""

    route: Callable[[Call], Awaitable[Response]]
    scope: dict[str, Any]  # the plain parts of ASGI's scope
    request_id: str
    settings: Settings
    settings_id: str  # new with each release


@dataclass(frozen=True)
class Write:
    """A part of the HTTP reply, for the ingress to send."""

    message: Message


@dataclass(frozen=True)
class Ask:
    """Asks the ingress to call a method of its backend. It answers with any number of `Item`s, and then an `End`."""

    number: int
    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Item:
    number: int
    value: Any


@dataclass(frozen=True)
class End:
    number: int
    error: Exception | None = None


@dataclass(frozen=True)
class Done:
    """The offload process's last message."""

    error: Exception | None = None


class Link:
    """Either side cancels the request by closing its end."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=connection))

    def post(self, message: Any) -> None:
        """Sends without waiting. A closed link drops the message, and `receive` is what reports it."""
        if not self._writer.is_closing():
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(LENGTH_BYTES))
            self._writer.write(data)

    async def send(self, message: Any) -> None:
        """Waits while the other side is behind."""
        self.post(message)
        with suppress(ConnectionError):
            await self._writer.drain()

    async def receive(self) -> Any:
        """Raises EOFError once the other side has gone."""
        await asyncio.sleep(0)  # reading from a full buffer would not let any other task run
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.transport.abort()
