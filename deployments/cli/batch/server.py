"""Single HTTP calls to the server, and what their replies say."""

import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from deployments.cli.batch.rows import BatchError, Json, Request

ANSWER_SECONDS = 30  # to connect, and for a GET. The server's own limits bound a POST.


class Unreachable(BatchError):
    """No reply came."""


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: Any  # the text, if it is not JSON
    is_json: bool
    seconds: float

    @property
    def error(self) -> Json | None:
        """In OpenAI's batch format, from the error format of any of the server's dialects."""
        if 200 <= self.status < 300:
            return None if self.is_json else {"code": "invalid_reply", "message": "The reply is not JSON."}
        body = self.body if isinstance(self.body, dict) else {}
        stated = body["error"] if isinstance(body.get("error"), dict) else {"message": body.get("error")}
        return {
            "code": stated.get("code") or stated.get("type") or body.get("error_type") or f"http_{self.status}",
            "message": str(stated.get("message") or f"The server answered with status {self.status}."),
        }

    @property
    def message(self) -> str:
        return self.error["message"] if self.error else ""

    @property
    def retry_after(self) -> float | None:
        """Seconds, from a header that has either seconds or a date."""
        value = self.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
            return float(value)
        with suppress(ValueError):
            return max(0, parsedate_to_datetime(value).timestamp() - time.time())
        return None

    @property
    def queue_seconds(self) -> float:
        found = re.search(r"\bqueue;dur=([0-9]+)", self.headers.get("Server-Timing", ""))
        return int(found[1]) / 1000 if found else 0


def base_url(url: str) -> str:
    """Also takes the address without its scheme, and with the /v1 that OpenAI's clients need."""
    with suppress(ValueError):
        parsed = URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and not (parsed.user or parsed.query or parsed.fragment):
            return str(parsed).rstrip("/").removesuffix("/v1")
    raise BatchError("--url must be the server's address, such as http://127.0.0.1:8000, with no user or query.")


class Server:
    def __init__(self, url: str) -> None:
        self.url = url
        self._key = os.environ.get("MODELYARD_API_KEY", "").strip()
        if not self._key.isprintable():
            raise BatchError("MODELYARD_API_KEY holds a line break or another character that cannot be sent.")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            connector=aiohttp.TCPConnector(limit=0),  # the window is the limit
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def check(self) -> None:
        """Raises unless the server is up, takes our key, and lists its models."""
        reply = await self._call("GET", "/v1/models", None)
        if reply.status >= 500:
            raise Unreachable(f"The server at {self.url} is not serving: {reply.message}")
        if reply.status != 429 and (reply.error or not isinstance(reply.body, dict) or "data" not in reply.body):
            raise BatchError(f"{self.url} is not a modelyard server: GET /v1/models gave {reply.status} and no models.")

    async def describe(self, model: str) -> Reply:
        return await self._call("GET", f"/v1/models/{quote(model, errors='replace')}", None)

    async def post(self, request: Request) -> Reply:
        return await self._call("POST", request.path, request.body)

    async def _call(self, method: str, path: str, body: Json | None) -> Reply:
        start = time.monotonic()
        timeout = aiohttp.ClientTimeout(total=ANSWER_SECONDS if method == "GET" else None, sock_connect=ANSWER_SECONDS)
        try:
            # A redirect could lead the rows to another host.
            call = self._session.request(method, self.url + path, json=body, timeout=timeout, allow_redirects=False)
            async with call as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it timed out"
            raise Unreachable(f"No reply from {self.url}; is the server running at that --url? ({cause})") from None
        if response.status == 401:
            problem = "refused the key in MODELYARD_API_KEY" if self._key else "needs a key: set MODELYARD_API_KEY"
            raise BatchError(f"The server at {self.url} {problem}.")
        try:
            parsed, is_json = json.loads(content), True
        except ValueError:
            parsed, is_json = content.decode(errors="replace"), False
        return Reply(response.status, response.headers, parsed, is_json, time.monotonic() - start)
