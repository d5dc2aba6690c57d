"""Many quick requests that end in every way, with the memory of each process read at rest after each round."""

import asyncio
import io
import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import linear_regression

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
from benchmarks.soak_requests import CHAT, COMPLETIONS
from deployments.api import weight
from deployments.serving import affinity, memory
from tests.support.server import Server, running_server

DEPLOYMENTS = ("ingress", "tiny", "handler")
CLIENTS = 16
ROUNDS = 10
MOST_BYTES = 200  # of growth for each request
SETTLE_SECONDS = memory.DELAY_SECONDS + 2
LEAVES = 0  # in place of a status: the client hangs up


def run(folder: Path, requests: int) -> Conditions:
    models = {"tiny": tiny_llama(folder), "handler": counting_handler(folder)}
    with running_server({"device": "cpu", "models": models}) as server:
        return asyncio.run(_measure(server, requests // ROUNDS))


def _request(number: int) -> tuple[str, dict | None, int]:
    """A path, a body or None to GET, and the status that is due. No two prompts are alike."""
    chat = {"messages": [{"role": "user", "content": f"Question {number}"}], "max_tokens": 2}
    kinds = (
        (CHAT, chat, 200),
        (CHAT, chat | {"stream": True}, 200),
        (CHAT, chat | {"logprobs": True, "top_logprobs": 20, "max_tokens": None, "max_length": 10**6}, 400),
        (CHAT, chat | {"metadata": [0] * weight.BODY_ITEMS, "stream": True}, 200),
        (CHAT, chat | {"max_tokens": 8000}, LEAVES),
        (CHAT, chat | {"max_tokens": 8000, "stream": True}, LEAVES),
        (CHAT, chat | {"max_tokens": 9000}, 400),
        (CHAT, chat | {"top_p": 2}, 400),
        (COMPLETIONS, {"prompt": [f"{number} a", f"{number} b"], "max_tokens": 1}, 200),
        ("/generate", {"inputs": f"{number}", "max_new_tokens": 2, "details": True}, 200),
        ("/tokenize", {"inputs": f"{number}"}, 200),
        ("/models/handler", {"inputs": f"{number}"}, 200),
        (f"/models/absent{number}", {"inputs": "Hi"}, 404),
        ("/health", None, 200),
        ("/info", None, 200),
    )
    return kinds[number % len(kinds)]


async def _client(session: aiohttp.ClientSession, numbers: Iterator[int], failures: list[str]) -> None:
    for number in numbers:
        path, body, status = _request(number)
        patience = random.uniform(0.01, 0.3) if status == LEAVES else None
        try:
            async with asyncio.timeout(patience), session.request("POST" if body else "GET", path, json=body) as reply:
                text = await reply.text()
        except TimeoutError:
            if status != LEAVES:
                raise
            continue
        if reply.status != (status or 200):
            failures.append(f"{path}: expected {status}, got {reply.status}: {text[:200]}")


async def _fill_the_routers_memory(session: aiohttp.ClientSession) -> None:
    """It remembers a bounded number of prefixes, and would look like a leak until it has that many."""
    for number in range(2 * affinity.REMEMBERED_HASHES // affinity.MAX_BLOCKS):
        text = f"{number} ".ljust(affinity.MAX_BLOCKS * affinity.BLOCK_CHARACTERS, "1")
        async with session.post("/generate", json={"inputs": text}) as refusal:
            await refusal.read()


async def _have_garbage_collected(session: aiohttp.ClientSession) -> None:
    """Python's own full collections are thousands of requests apart. A heavy request brings one on in each process."""
    async with session.post("/generate", data=io.BytesIO(b'{"inputs": "%s"}' % (b"many words " * 10**6))) as refusal:
        await refusal.read()
    await asyncio.sleep(SETTLE_SECONDS)


async def _measure(server: Server, each_round: int) -> Conditions:
    failures: list[str] = []
    sizes, seen = [], Counter[object]()
    async with connect(server) as session:
        await _fill_the_routers_memory(session)
        for done in range(0, ROUNDS * each_round, each_round):
            numbers = iter(range(done, done + each_round))
            await asyncio.gather(*(_client(session, numbers, failures) for _ in range(CLIENTS)))
            await _have_garbage_collected(session)
            processes = processes_of(server, DEPLOYMENTS)
            seen.update(processes.values())
            sizes.append(private_megabytes(processes))
            print(done + each_round, {name: round(size, 1) for name, size in sizes[-1].items()}, file=sys.stderr)
    # The slope of a fitted line, since one reading can be a few MB off. The first round only warms up.
    counts = [after * each_round for after in range(2, ROUNDS + 1)]
    growth = {name: linear_regression(counts, [size[name] * 2**20 for size in sizes[1:]]).slope for name in sizes[-1]}
    shown = (1, *range(2, ROUNDS + 1, 2))
    rows = [[name, *(f"{sizes[after - 1][name]:.1f}" for after in shown), f"{growth[name]:+,.0f}"] for name in growth]
    head = ["MB after", *(f"{after * each_round:,}" for after in shown), "Growth, bytes a request"]
    print_table(head, rows)
    print_failures(failures)
    return {
        "Every request got the status that was due": not failures,
        "No process was replaced": set(seen.values()) == {ROUNDS},
        f"The ingress and its offload process grew by under {MOST_BYTES} bytes a request": all(
            growth[name] < MOST_BYTES for name in ("ingress", "offload")
        ),
    }
