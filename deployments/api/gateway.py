"""Middleware for every request: request id, API key, body size limit, deadline, timing header, and error replies."""

import asyncio
import hmac
import logging
import re
import uuid
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders, State
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api import wire
from deployments.api.error_replies import error_event, failure
from deployments.config import Limits
from deployments.protocol.errors import ModelyardError, TimedOut, TooLarge, Unauthorized, Unavailable
from deployments.protocol.trace import Trace, current_trace

logger = logging.getLogger(__name__)

OPEN_PATHS = re.compile(r"/health|/openapi\.json|/(ui|docs)(/.*)?")
USABLE_ID = re.compile(r"[!-~]{1,128}")  # other characters could be used to forge a log line
ERROR_SEND_SECONDS = 5  # how long we try to send an error to a client that has stopped reading


class Gateway:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects.

    It stores `id` and `body` in the request's state. After reading the body it is the only caller of `receive`, and it
    cancels the route when the client disconnects.
    """

    def __init__(self, app: ASGIApp, state: State, api_key: str | None, send_request_id: bool) -> None:
        self.app = app
        self.state = state
        self.api_key = api_key
        self.send_request_id = send_request_id

    @property
    def limits(self) -> Limits:
        return self.state.settings.limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        given = request.headers.get("x-request-id", "")
        request.state.id = given if USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        path = _normalize_path(scope)
        current_trace.set(trace := Trace())
        sender = Sender(send, request.state.id if self.send_request_id else None, trace)
        self.state.open_requests += 1
        try:
            if self.state.draining:
                raise Unavailable("The server is shutting down.")
            if self.api_key and not OPEN_PATHS.fullmatch(path):
                _check_key(request.headers, self.api_key)
            await self._run(request, sender, trace)
        except ClientDisconnect:
            logger.info("request %s: the client left", request.state.id)
        except ModelyardError as error:
            # The message stays out of the log: it may quote the prompt.
            logger.info("request %s: %s", request.state.id, type(error).__name__)
            await sender.fail(error, path)
        except Exception:
            logger.exception("request %s failed", request.state.id)
            await sender.fail(ModelyardError(f"Internal error; look for request {request.state.id} in the log."), path)
        finally:
            self.state.open_requests -= 1

    async def _run(self, request: Request, send: Send, trace: Trace) -> None:
        seconds = self.limits.request_seconds
        trace.deadline = asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(trace.deadline) as deadline:
                request.state.body = await self._read_body(request)
                await self._while_connected(request, send)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TimedOut(f"The request took more than {seconds:g} seconds (limits.request_seconds).") from None

    async def _while_connected(self, request: Request, send: Send) -> None:
        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            connection.reschedule(0)

        try:
            async with asyncio.timeout(None) as connection:
                watcher = asyncio.create_task(watch())
                try:
                    await self.app(request.scope, _never_receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not connection.expired():
                raise
            raise ClientDisconnect from None

    async def _read_body(self, request: Request) -> bytes:
        limit = self.limits.body_bytes
        refusal = TooLarge(f"The body is larger than {limit} bytes (limits.body_bytes).")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise refusal
        chunks, size = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise refusal
        # A large join does not hold the interpreter lock.
        return await asyncio.to_thread(b"".join, chunks) if size > wire.PIECE_BYTES else b"".join(chunks)


class Sender:
    """Wraps ASGI's `send` to track whether the reply has started or ended.

    An error is sent as a JSON reply before the start, and as an event of the stream after it.
    """

    def __init__(self, send: Send, request_id: str | None, trace: Trace) -> None:
        self.send = send
        self.request_id = request_id
        self.trace = trace
        self.started = False
        self.ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.started = True
            if self.request_id:
                MutableHeaders(scope=message)["x-request-id"] = self.request_id
            if phases := self.trace.longest():
                timing = ", ".join(f"{phase};dur={1000 * seconds:.1f}" for phase, seconds in phases.items())
                MutableHeaders(scope=message)["server-timing"] = timing
        else:
            self.ended = not message.get("more_body", False)
        await wire.send_in_pieces(self.send, message)

    async def fail(self, error: ModelyardError, path: str) -> None:
        reply = failure(error, path)
        with suppress(TimeoutError):
            async with asyncio.timeout(ERROR_SEND_SECONDS):
                if not self.started:
                    response = wire.JsonReply(reply.body, reply.status, reply.headers)
                    await response({"type": "http"}, _never_receive, self)
                elif not self.ended:
                    await self({"type": "http.response.body", "body": error_event(reply.body, path)})


def _normalize_path(scope: Scope) -> str:
    """Removes a trailing slash, as few clients follow the redirect of a POST. Returns the path within the app."""
    root = scope.get("root_path", "")
    path = scope["path"].removeprefix(root).rstrip("/") or "/"
    scope["path"] = root + path
    return path


def _check_key(headers: Headers, api_key: str) -> None:
    """Either header may hold the key: Anthropic's clients can send both, with a placeholder in one."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if not any(hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()) for given in offered):
        raise Unauthorized("The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")


async def _never_receive() -> Message:
    return await asyncio.Future()
