"""One heavy request at a time, while `/health` and a small request to another model are timed beside it."""

import asyncio
import io
import re
import sys
import time
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.soak_common import (
    Conditions,
    connect,
    counting_handler,
    print_failures,
    print_table,
    private_megabytes,
    processes_of,
    tiny_llama,
)
from benchmarks.soak_requests import CHAT, HELLO, REQUESTS, HeavyRequest
from deployments.api import weight
from tests.media.samples import encode, noise
from tests.support.checkpoints import qwen3_5
from tests.support.server import MODELYARD, Server, running_server

DEPLOYMENTS = ("ingress", "images", "large", "vision", "handler")
MOST_SECONDS = 0.5
MOST_KEPT_MEGABYTES = 50
PAUSE_SECONDS = 0.05  # between one timed request and the next
SETTLE_SECONDS = 3  # the timing goes on meanwhile, since giving memory back is work too


def run(folder: Path, only: str) -> Conditions:
    qwen3_5(folder)
    llama = tiny_llama(folder)
    vision = {"family": "vision", "source": str(folder / "qwen3_5"), "cache_mb": 4, "threads": 1}
    models = {"large": llama, "small": llama, "vision": vision, "handler": counting_handler(folder)}
    with running_server({"device": "cpu", "models": models}, program=[*MODELYARD, "serve"]) as server:
        return asyncio.run(_measure(server, [request for request in REQUESTS if re.search(only, request.name)]))


async def _measure(server: Server, requests: list[HeavyRequest]) -> Conditions:
    rows, failures, waits, kept = [], [], [], []
    async with connect(server) as session:
        await _warm_up(session)
        processes = processes_of(server, DEPLOYMENTS)
        for request in requests:
            body, before = request.encoded(), private_megabytes(processes)
            sending = asyncio.create_task(_send(session, request, body))
            health, small = await asyncio.gather(
                _slowest(session, sending, "GET", "/health"),
                _slowest(session, sending, "POST", f"/models/small{CHAT}", json=HELLO),
            )
            status, pieces, seconds = sending.result()
            after, reply = private_megabytes(processes), b"".join(pieces)
            if status != request.status or reply.count(request.words.encode()) < request.times:
                failures.append(f"{request.name}: {status} {reply[:300]!r}")
            shown = ("proxy", "ingress", "offload", request.model, *["images"] * (request.model == "vision"))
            memory = [f"{before[name]:.0f} → {after[name]:.0f}" if name in before else "" for name in shown]
            sizes = f"{len(body) / 2**20:.1f} / {len(reply) / 2**20:.1f}"
            times = [f"{seconds:.1f}", f"{1000 * health:,.0f}", f"{1000 * small:,.0f}"]
            rows.append([request.name, sizes, *times, *memory[:3], "; pool ".join(memory[3:])])
            print(*rows[-1], sep=" | ", file=sys.stderr)
            waits += [health, small]
            kept += [after[name] - before[name] for name in processes]
        same_processes = processes_of(server, DEPLOYMENTS) == processes
    head = ["Request", "MB in / out", "Seconds", "Slowest `/health`, ms", "Slowest small request, ms"]
    print_table([*head, "Proxy, MB", "Ingress, MB", "Offload process, MB", "Replica, MB"], rows)
    print_failures(failures)
    return {
        "Every request got its reply or its stated error": bool(rows) and not failures,
        f"`/health` and the small request always answered within {MOST_SECONDS} s": all(
            seconds < MOST_SECONDS for seconds in waits
        ),
        f"No process kept {MOST_KEPT_MEGABYTES} MB of a request": all(size < MOST_KEPT_MEGABYTES for size in kept),
        "No process was replaced": same_processes,
    }


async def _warm_up(session: aiohttp.ClientSession) -> None:
    """What a process loads for its first request is not memory that a heavy request has left behind."""
    for path, body in (
        (f"/models/small{CHAT}", {"json": HELLO}),
        (f"/models/large{CHAT}", {"json": HELLO | {"metadata": [0] * weight.BODY_ITEMS}}),
        ("/models/vision?max_new_tokens=1", {"data": encode(noise())}),
        ("/models/handler", {"json": {"inputs": ""}}),
    ):
        async with session.post(path, raise_for_status=True, **body) as response:
            await response.read()
    await asyncio.sleep(SETTLE_SECONDS)


async def _send(session: aiohttp.ClientSession, request: HeavyRequest, body: bytes) -> tuple[int, list[bytes], float]:
    """Sends and reads in small pieces, so that this client does not delay its own timed requests."""
    start = time.monotonic()
    async with session.post(f"/models/{request.model}{request.path}", data=io.BytesIO(body)) as response:
        pieces = [piece async for piece in response.content.iter_any()]
    seconds = time.monotonic() - start
    await asyncio.sleep(SETTLE_SECONDS)
    return response.status, pieces, seconds


async def _slowest(session: aiohttp.ClientSession, until: asyncio.Task, method: str, path: str, **body: Any) -> float:
    slowest = 0.0
    while not until.done():
        start = time.monotonic()
        async with session.request(method, path, raise_for_status=True, **body) as response:
            await response.read()
        slowest = max(slowest, time.monotonic() - start)
        await asyncio.sleep(PAUSE_SECONDS)
    return slowest
