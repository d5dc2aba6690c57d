"""Downloads, within the limits and only from addresses that the guard has checked."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.helpers import is_ip_address
from yarl import URL

from deployments.config import ImageSettings, Limits
from deployments.media.addresses import AddressGuard
from deployments.media.references import parse_url
from deployments.media.tasks import gather
from deployments.protocol.errors import InvalidRequest, Overloaded

_REDIRECTS = 10
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "modelyard", "Accept-Encoding": "identity"}
_CONNECTIONS = 8  # for the frames of one video
_HELD_DOWNLOADS = 16  # all requests together hold at most this many times `limits.download_bytes`


class _CheckedAddresses(AbstractResolver):
    """Returns the addresses that were already checked, so that a second DNS look-up cannot change them (rebinding)."""

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


@dataclass
class _Tally:
    """The bytes downloaded for one image or one video."""

    size: int = 0


class Fetcher:
    def __init__(self, settings: ImageSettings, limits: Limits) -> None:
        self._enabled = settings.fetch_urls
        self._guard = AddressGuard(settings.allowed_hosts)
        self._limits = limits
        self._held = 0

    @asynccontextmanager
    async def contents(self, parts: Sequence[URL | bytes]) -> AsyncIterator[list[bytes]]:
        """Downloads the URLs among one item's parts, under one deadline and one size limit.

        Their bytes count towards the limit on all requests' downloads until the `with` block ends.
        """
        tally = _Tally()

        async def content(part: URL | bytes) -> bytes:
            return part if isinstance(part, bytes) else await self._download(part, tally)

        try:
            try:
                async with asyncio.timeout(self._limits.download_seconds):
                    contents = await gather(content, parts, _CONNECTIONS)
            except TimeoutError:
                seconds = self._limits.download_seconds
                raise InvalidRequest(f"the download took over {seconds:g} seconds (limits.download_seconds)") from None
            yield contents
        finally:
            self._held -= tally.size

    async def _download(self, url: URL, tally: _Tally) -> bytes:
        if not self._enabled:
            raise InvalidRequest("this server fetches no URLs (images.fetch_urls); send a data URI or base64")
        for _ in range(_REDIRECTS + 1):
            try:
                async with self._get(url) as response:
                    if response.status == 200:
                        return await self._read(response, tally)
                    if response.status not in _REDIRECT_STATUSES or "Location" not in response.headers:
                        raise InvalidRequest(f"'{url.raw_host}' answered with status {response.status}")
                    location = response.headers["Location"]
                    url = url.join(parse_url(location))
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise InvalidRequest(f"the download from '{url.raw_host}' failed: {_cause(error)}") from None
        raise InvalidRequest(f"the URL redirects more than {_REDIRECTS} times")

    @asynccontextmanager
    async def _get(self, url: URL) -> AsyncIterator[aiohttp.ClientResponse]:
        """Each request has a session of its own: no connection, cookie or DNS answer passes between callers."""
        addresses = await self._guard.addresses(url)
        if is_ip_address(url.raw_host):  # aiohttp skips the resolver for an IP address
            url = url.with_host(addresses[0])
        connector = aiohttp.TCPConnector(resolver=_CheckedAddresses(addresses))
        async with (
            aiohttp.ClientSession(connector=connector, trust_env=False, timeout=aiohttp.ClientTimeout()) as session,
            session.get(url, headers=_HEADERS, allow_redirects=False) as response,
        ):
            yield response

    async def _read(self, response: aiohttp.ClientResponse, tally: _Tally) -> bytes:
        self._check_size(tally.size + (response.content_length or 0))
        content = bytearray()
        async for chunk in response.content.iter_any():  # decompressed, a bounded piece at a time
            tally.size += len(chunk)
            self._held += len(chunk)
            self._check_size(tally.size)
            if self._held > _HELD_DOWNLOADS * self._limits.download_bytes:
                raise Overloaded("too many large downloads are under way; try again shortly")
            content += chunk
        return bytes(content)

    def _check_size(self, size: int) -> None:
        if size > self._limits.download_bytes:
            raise InvalidRequest(f"the download is over {self._limits.download_bytes} bytes (limits.download_bytes)")

    def close(self) -> None:
        self._guard.close()


def _cause(error: Exception) -> str:
    """Describes a failure. aiohttp's messages hold resolved addresses and reply data that callers must not see."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "its TLS certificate or handshake was not accepted"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "it accepted no connection"
    return "its reply was malformed or cut short"
