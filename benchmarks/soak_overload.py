"""A compiled model under ten times as many clients as its batch and its queue have places."""

import asyncio

from benchmarks.soak_common import Conditions, connect, print_failures, print_health, print_table
from benchmarks.soak_mixed import OUTCOMES
from benchmarks.soak_traffic import HEALTH_SECONDS, TEXTS, Traffic
from tests.support.server import Server, running_server

MAX_BATCH = MAX_QUEUE = 8
CLIENTS = 10 * (MAX_BATCH + MAX_QUEUE)
SECONDS = 60
QUESTIONS = tuple(question for question in TEXTS if question.model == "chat")


def run() -> Conditions:
    chat = {"family": "causal", "source": "HuggingFaceTB/SmolLM2-135M-Instruct", "cache_mb": 256}
    settings = {"device": "cpu", "models": {"chat": chat | {"max_batch": MAX_BATCH, "max_queue": MAX_QUEUE}}}
    with running_server(settings, compile=True) as server:
        server.wait_for(lambda: server.info("chat")["compiled"] != "pending")
        return asyncio.run(_measure(server))


async def _measure(server: Server) -> Conditions:
    replicas = [server.replicas(name) for name in ("ingress", "chat")]
    async with connect(server) as session:
        traffic = Traffic(session, MAX_BATCH + MAX_QUEUE)
        await traffic.learn_answers(QUESTIONS)
        await traffic.crowd(QUESTIONS, CLIENTS, SECONDS)
        afterwards = await traffic.ask_any(QUESTIONS)
    counts = traffic.outcomes
    shown = ("right", "overloaded", "failed")
    row = [f"{CLIENTS}", f"{MAX_BATCH} + {MAX_QUEUE}", *(f"{counts['crowd', key]:,}" for key in shown)]
    print_table(["Clients", "`max_batch` + `max_queue`", *(OUTCOMES[key] for key in shown)], [row])
    print_health(traffic.health_seconds)
    print_failures(traffic.failures)
    return {
        "The model ran compiled": server.info("chat")["compiled"] == "ready",
        "Every request got the right answer or a 429": not counts["crowd", "failed"],
        "There were both answers and 429s": bool(counts["crowd", "right"] and counts["crowd", "overloaded"]),
        f"`/health` always answered, within {HEALTH_SECONDS} s": not counts["health", "failed"],
        "The next request was answered": afterwards == "right",
        "No replica was replaced": [server.replicas(name) for name in ("ingress", "chat")] == replicas,
    }
