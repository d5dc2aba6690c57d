"""The guard against server-side request forgery (SSRF): which addresses a media URL may resolve to."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

from deployments.protocol.errors import InvalidRequest

# Ranges that some versions of `ipaddress` call global although they lead to a local or a cloud's own service.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "3fff::/20")))
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_LOOKUPS = 64  # threads; a DNS look-up cannot be interrupted, so slow ones must not block the rest


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that embeds an IPv4 address is public only if that IPv4 address is."""
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if carried := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(carried)
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _NOT_PUBLIC)


class AddressGuard:
    def __init__(self, allowed_hosts: tuple[str, ...]) -> None:
        self._allowed = frozenset(host.lower().rstrip(".") for host in allowed_hosts)
        self._threads = ThreadPoolExecutor(_LOOKUPS, "media-dns")

    async def addresses(self, url: URL) -> list[str]:
        """Looks the host up once. The caller connects to these addresses and to no other."""
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise InvalidRequest("only http and https URLs with a host are fetched")
        # The resolver also accepts unusual notations of an IP address (2130706433, 0x7f.1), so we check the addresses
        # that it returns and not the host's text.
        try:
            answers = await asyncio.get_running_loop().run_in_executor(
                self._threads, socket.getaddrinfo, url.raw_host, url.port, socket.AF_UNSPEC, socket.SOCK_STREAM
            )
        except (OSError, ValueError):
            raise InvalidRequest(f"the host '{url.raw_host}' was not found") from None
        addresses = list(dict.fromkeys(str(address[0]) for *_, address in answers))
        if not self._is_allowed(url) and not all(is_public(ip_address(address)) for address in addresses):
            raise InvalidRequest(f"the host '{url.raw_host}' is not public, and is not in images.allowed_hosts")
        return addresses

    def _is_allowed(self, url: URL) -> bool:
        names = {str(name).lower().rstrip(".") for name in (url.host, url.raw_host, url.host_subcomponent)}
        return any(name in self._allowed or f"{name}:{url.port}" in self._allowed for name in names)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
