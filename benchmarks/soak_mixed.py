"""Mixed and careless traffic to four small models.

It runs two equal halves and measures the server at rest after each, so that only what is kept counts as growth.
"""

import asyncio
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak_common import Conditions, connect, print_failures, print_health, print_table
from benchmarks.soak_traffic import HEALTH_SECONDS, Traffic
from deployments.config import MEGABYTE
from tests.support.checkpoints import qwen3_5
from tests.support.server import Server, running_server

MAX_BATCH = MAX_QUEUE = 4
MODELS = ("chat", "t5", "vision", "tiny")
MOST_GROWTH = 0.1
ENGINE_GAUGES = ("ray_modelyard_pool_used_ratio", "ray_modelyard_batch_size", "ray_modelyard_queue_size")
STORE_GAUGE = "ray_object_store_used_memory"
# Ray's own period for metrics is 10 seconds. A value passes through a replica's report, Ray's, and its agent.
ENVIRONMENT = {"RAY_metrics_report_interval_ms": "1000"}
SETTLE_SECONDS = 8
OUTCOMES = {"right": "Right answer", "refused": "Stated error", "overloaded": "429", "left": "Left", "failed": "Failed"}
KINDS = {"text": "Text", "image": "Images", "bad": "Bad requests", "disconnect": "Disconnects", "burst": "Bursts"}


@dataclass(frozen=True)
class Rest:
    """The server once the traffic has stopped."""

    rss: dict[str, int]  # by deployment
    store: float
    gauges: dict[str, list[float]]

    @property
    def total_rss(self) -> int:
        return sum(self.rss.values())


def settings(tiny: Path) -> dict[str, Any]:
    """The caches are small, so that they fill in the first half and are evicting throughout the second."""
    small = {"max_batch": MAX_BATCH, "max_queue": MAX_QUEUE, "cache_mb": 64, "media_cache_mb": 1, "threads": 1}
    vision = {"source": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "processor": {"size": {"longest_edge": 512}}}
    models = {
        "chat": {"family": "causal", "source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "t5": {"family": "seq2seq", "source": "google/flan-t5-small"},
        "vision": {"family": "vision", **vision},
        "tiny": {"family": "vision", "source": str(tiny), "cache_mb": 4},
    }
    # On the CPU, since only float32 promises the same text alone and in a batch.
    return {"device": "cpu", "images": {"cache_mb": 16}, "models": {name: small | models[name] for name in MODELS}}


def read_gauges(server: Server) -> dict[str, list[float]]:
    lines = server.metrics().splitlines()
    wanted = "\n".join(line for line in lines if line.startswith((*ENGINE_GAUGES, STORE_GAUGE)))
    gauges = defaultdict(list)
    for family in text_string_to_metric_families(wanted):
        gauges[family.name] += [sample.value for sample in family.samples]
    return gauges


def measure_rest(server: Server) -> Rest:
    time.sleep(SETTLE_SECONDS)
    names = {process: name for name in ("ingress", "images", *MODELS) for process in server.replicas(name)}
    rss = dict.fromkeys([*names.values(), "Ray itself"], 0)
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            rss[names.get(process, "Ray itself")] += process.memory_info().rss
    gauges = read_gauges(server)
    return Rest(rss, sum(gauges[STORE_GAUGE]), gauges)


async def soak(server: Server, minutes: float) -> Conditions:
    def replicas() -> set[psutil.Process]:
        return {process for name in ("ingress", "images", *MODELS) for process in server.replicas(name)}

    async with connect(server) as session:
        traffic = Traffic(session, MAX_BATCH + MAX_QUEUE)
        await traffic.learn_answers()
        first_replicas, rests, peaks = replicas(), [], []
        for half in ("first", "second"):
            print(f"The {half} half has begun.", file=sys.stderr)
            running, peak = asyncio.create_task(traffic.run(minutes * 30)), 0.0
            while not (await asyncio.wait([running], timeout=3))[0]:
                peak = max(peak, sum((await asyncio.to_thread(read_gauges, server))[STORE_GAUGE]))
            running.result()
            peaks.append(peak)
            rests.append(await asyncio.to_thread(measure_rest, server))

    middle, end = rests
    counts = traffic.outcomes
    expected = [("text", "right"), ("image", "right"), ("bad", "refused"), ("disconnect", "left")]
    conditions = {
        "Every request got a right answer or a stated error": not any(counts[kind, "failed"] for kind in KINDS),
        "Every kind of traffic ran": all(counts[key] for key in expected),
        "Bursts got both answers and 429s": bool(counts["burst", "right"] and counts["burst", "overloaded"]),
        f"`/health` always answered, within {HEALTH_SECONDS} s": not counts["health", "failed"],
        "No replica was replaced": replicas() == first_replicas,
        "Every page is free or evictable, and nothing runs or waits": all(
            end.gauges[name] == [0] * len(MODELS) for name in ENGINE_GAUGES
        ),
        f"RSS grew by under {MOST_GROWTH:.0%} over the second half": _level(middle.total_rss, end.total_rss),
        f"The object store grew by under {MOST_GROWTH:.0%} over the second half": bool(end.gauges[STORE_GAUGE])
        and _level(middle.store, end.store),
    }
    _report(traffic, middle, end, peaks)
    return conditions


def _level(before: float, after: float) -> bool:
    return after <= before or after < before * (1 + MOST_GROWTH)


def _report(traffic: Traffic, middle: Rest, end: Rest, peaks: list[float]) -> None:
    counts = [[label, *(f"{traffic.outcomes[kind, key]:,}" for key in OUTCOMES)] for kind, label in KINDS.items()]
    print_table(["Requests", *OUTCOMES.values()], counts)
    sizes = {f"RSS of {name}": (size, end.rss.get(name, 0)) for name, size in middle.rss.items()}
    sizes["RSS in all"] = (middle.total_rss, end.total_rss)
    sizes["Object store"] = (middle.store, end.store)
    sizes["Object store, the most seen under load"] = (peaks[0], peaks[1])
    rows = [
        [name, f"{before / MEGABYTE:,.1f}", f"{after / MEGABYTE:,.1f}", f"{after / before - 1:+.1%}" if before else ""]
        for name, (before, after) in sizes.items()
    ]
    print_table(["Memory (MB)", "After the first half", "After the second", "Growth"], rows)
    print_health(traffic.health_seconds)
    print_failures(traffic.failures)


def run(folder: Path, minutes: float) -> Conditions:
    torch.manual_seed(0)
    qwen3_5(folder)
    with running_server(settings(folder / "qwen3_5"), ENVIRONMENT) as server:
        return asyncio.run(soak(server, minutes))
