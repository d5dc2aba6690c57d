import asyncio
import socket
from dataclasses import dataclass, field
from ipaddress import ip_address

import aiohappyeyeballs
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

PUBLIC = "93.184.216.34"


@dataclass
class Network:
    """A made-up network. No name is looked up, and every connection ends at the test's own server on loopback."""

    names: dict = field(default_factory=lambda: {"public.test": [PUBLIC]})
    routes: dict = field(default_factory=dict)  # a path's bytes, or its handler
    lookups: list = field(default_factory=list)
    connections: list = field(default_factory=list)  # the addresses and ports that were asked for


@pytest.fixture
async def network(monkeypatch):
    network = Network()

    async def answer(request):
        route = network.routes.get(request.path)
        if route is None:
            return web.Response(status=404)
        return web.Response(body=route) if isinstance(route, bytes) else await route(request)

    read_number = socket.getaddrinfo

    def look_up(host, port, *_):
        network.lookups.append(host)
        found = network.names.get(host, [host])
        addresses = found() if callable(found) else found
        return [read_number(address, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)[0] for address in addresses]

    async def connect(addr_infos, **_):
        network.connections += [(str(ip_address(address[0])), address[1]) for *_, address in addr_infos]
        connection = socket.socket()
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", server.port))
        return connection

    async with RawTestServer(answer, host="127.0.0.1") as server:
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setattr(aiohappyeyeballs, "start_connection", connect)
        yield network
