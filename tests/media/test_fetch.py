"""Every test runs on the `network` fixture, so no address named here is ever contacted."""

import asyncio
import gzip
import threading
import tracemalloc

import pytest
from aiohttp import web

from deployments.config import ImageSettings, Limits
from deployments.media.fetch import Fetcher
from deployments.media.references import read_reference
from deployments.protocol.errors import InvalidRequest, Overloaded

PUBLIC = "93.184.216.34"
NOT_PUBLIC = [
    *("127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "0", "0.0.0.0", "１２７.０.０.１"),
    *("10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "192.0.0.170", "198.18.0.1"),
    *("224.0.0.1", "255.255.255.255", "public.test@10.1.2.3"),
    *("[::1]", "[::]", "[fd00::1]", "[fe80::1]", "[fec0::1]", "[ff0e::1]"),
    *("[::ffff:127.0.0.1]", "[::ffff:a01:203]", "[::10.1.2.3]", "[::ffff:0:10.1.2.3]"),
    *("[64:ff9b::10.1.2.3]", "[64:ff9b:1::1]", "[2002:a01:203::]", "[2001:0:a01:203::1]"),
]

pytestmark = pytest.mark.usefixtures("network")


def make_fetcher(fetch_urls=True, allowed_hosts=(), **limits):
    return Fetcher(ImageSettings(fetch_urls=fetch_urls, allowed_hosts=allowed_hosts), Limits(**limits))


async def fetch(*urls, fetcher=None, **settings):
    async with (fetcher or make_fetcher(**settings)).contents([read_reference(url) for url in urls]) as contents:
        return b"".join(contents)


def redirect(location, delay=0):
    async def answer(request):
        await asyncio.sleep(delay)
        return web.Response(status=302, headers={"Location": location})

    return answer


def endless(chunk, pause=0):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(chunk)
            await asyncio.sleep(pause)

    return answer


async def test_it_connects_to_the_address_that_it_checked(network, monkeypatch):
    async def echo(request):
        return web.Response(text=f"{request.host} {request.raw_path}")

    for variable in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(variable, "http://proxy.test:3128")
    answers = iter([[PUBLIC], ["10.1.2.3"]])
    network.names["rebinding.test"] = lambda: next(answers)
    network.routes["/a"] = echo
    assert await fetch("http://rebinding.test:8080/a?key=%2F%7E") == b"rebinding.test:8080 /a?key=%2F%7E"
    assert (network.lookups, network.connections) == (["rebinding.test"], [(PUBLIC, 8080)])


@pytest.mark.parametrize("host", [PUBLIC, "1572395042", "[2606:2800:220::1]", f"[64:ff9b::{PUBLIC}]"])
async def test_public_addresses(network, host):
    network.routes["/a"] = b"content"
    assert await fetch(f"http://{host}/a") == b"content"


@pytest.mark.parametrize("host", NOT_PUBLIC)
async def test_other_addresses_are_refused_in_a_url_and_in_a_redirect(network, host):
    network.routes["/away"] = redirect(f"http://{host}/a")
    for url in (f"http://{host}/a", "http://public.test/away"):
        with pytest.raises(InvalidRequest, match=r"not public.*images\.allowed_hosts"):
            await fetch(url)
    assert network.connections == [(PUBLIC, 80)]


@pytest.mark.parametrize("answer", [["10.1.2.3"], [PUBLIC, "10.1.2.3"], ["::ffff:10.1.2.3"]])
async def test_one_private_dns_answer_is_enough_to_refuse(network, answer):
    network.names["inside.test"] = answer
    with pytest.raises(InvalidRequest, match="not public") as refusal:
        await fetch("http://inside.test/a")
    assert "10.1.2.3" not in str(refusal.value)
    assert network.connections == []


async def test_allowed_hosts_allow_those_hosts_alone(network):
    network.names |= {name: ["10.1.2.3"] for name in ("store.test", "sub.store.test", "one-port.test")}
    network.routes |= {"/a": b"content", "/here": redirect("/a"), "/away": redirect("http://10.1.2.3/a")}
    allowed = ("Store.test", "one-port.test:9000", "10.9.9.9", "fd00::1")
    for url in ("STORE.test:81/here", "one-port.test:9000/a", "10.9.9.9/a", "[fd00::1]/a"):
        assert await fetch(f"http://{url}", allowed_hosts=allowed) == b"content"
    for url in ("sub.store.test/a", "one-port.test/a", "store.test/away", "store.test@10.1.2.3/a"):
        with pytest.raises(InvalidRequest, match="not public"):
            await fetch(f"http://{url}", allowed_hosts=allowed)


async def test_fetching_can_be_turned_off(network):
    with pytest.raises(InvalidRequest, match=r"images\.fetch_urls"):
        await fetch("http://public.test/a", fetch_urls=False, allowed_hosts=("public.test",))
    assert network.lookups == []
    assert await fetch("data:;base64,YQ==", fetch_urls=False) == b"a"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://public.test/missing", "status 404"),
        ("http://public.test/file", "only http and https"),
        ("http://public.test/loop", "redirects more than 10 times"),
        ("http://public.test/malformed", "malformed"),
        ("http://user:secret@unknown.test/a", "'unknown.test' was not found"),
        ("http://" + "a" * 70 + ".test/", "not found"),
        ("http:///a", "with a host"),
        ("http://public.test:99999/", "malformed"),
        ("https://public.test/a", "TLS"),
    ],
)
async def test_failures_name_their_cause(network, url, cause):
    network.routes |= {"/file": redirect("file:///a.png"), "/loop": redirect("/loop"), "/malformed": redirect("//[")}
    with pytest.raises(InvalidRequest, match=cause):
        await fetch(url)


async def test_a_reply_that_is_cut_short(network):
    async def cut(request):
        response = web.StreamResponse(headers={"Content-Length": "100"})
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    network.routes["/cut"] = cut
    with pytest.raises(InvalidRequest, match="cut short"):
        await fetch("http://public.test/cut")


async def test_the_limit_on_size(network):
    network.routes |= {"/a": bytes(1000), "/b": bytes(1001), "/endless": endless(bytes(100))}
    assert len(await fetch("http://public.test/a", download_bytes=1000)) == 1000
    for paths in (["b"], ["endless"], ["a", "a"]):
        with pytest.raises(InvalidRequest, match=r"limits\.download_bytes"):
            await fetch(*(f"http://public.test/{path}" for path in paths), download_bytes=1000)


async def test_a_compressed_body_counts_at_its_full_size(network):
    def compressed(content):
        body = gzip.compress(content, 1)

        async def answer(request):
            return web.Response(body=body, headers={"Content-Encoding": "gzip"})

        return answer

    network.routes |= {"/small": compressed(b"content"), "/huge": compressed(bytes(2**27))}
    assert await fetch("http://public.test/small") == b"content"
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=r"limits\.download_bytes"):
            await fetch("http://public.test/huge", download_bytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("url", ["public.test/drip", "public.test/slow-loop", "slow-dns.test/a"])
async def test_one_deadline_covers_the_whole_fetch(network, url):
    over = threading.Event()
    network.routes |= {"/drip": endless(b"x", 0.02), "/slow-loop": redirect("/slow-loop", 0.1)}
    network.names["slow-dns.test"] = lambda: over.wait() and [PUBLIC]
    try:
        with pytest.raises(InvalidRequest, match=r"limits\.download_seconds"):
            await fetch(f"http://{url}", download_seconds=0.25)
    finally:
        over.set()


async def test_all_downloads_together_hold_bounded_memory(network):
    network.routes |= {"/stalls": endless(bytes(1000), 3600), "/a": bytes(1000)}
    fetcher = make_fetcher(download_bytes=1000)
    stalled = [asyncio.create_task(fetch("http://public.test/stalls", fetcher=fetcher)) for _ in range(17)]
    (refused,), _ = await asyncio.wait(stalled, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(refused.exception(), Overloaded)
    for task in stalled:
        task.cancel()
    await asyncio.wait(stalled)
    for _ in range(20):
        assert len(await fetch("http://public.test/a", fetcher=fetcher)) == 1000
