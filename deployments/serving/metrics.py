"""Our Prometheus metrics. Ray's exporter puts `ray_` before each name; docs/monitoring.md lists them."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ray.serve.metrics import Counter, Gauge, Histogram

from deployments.config import MEGABYTE
from deployments.protocol import AdapterInfo, EngineLoad
from deployments.protocol.errors import HandlerFailed, InvalidRequest, Overloaded, TimedOut, TooLarge, Unavailable
from deployments.protocol.trace import PHASES, Record, current_trace

logger = logging.getLogger(__name__)

SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600]
OUTCOMES = (
    ((InvalidRequest, TooLarge, HandlerFailed), "invalid"),
    ((Overloaded,), "overloaded"),
    ((Unavailable,), "unavailable"),
    ((TimedOut,), "timeout"),
    ((asyncio.CancelledError, GeneratorExit), "cancelled"),
)


def _counter(name: str, description: str, *tags: str) -> Counter:
    return Counter(f"modelyard_{name}", description, tag_keys=("model", *tags))  # type: ignore[arg-type]


def _gauge(name: str, description: str, *tags: str) -> Gauge:
    return Gauge(f"modelyard_{name}", description, tag_keys=("model", *tags))  # type: ignore[arg-type]


def _timer(name: str, description: str) -> Histogram:
    return Histogram(f"modelyard_{name}_seconds", description, boundaries=SECONDS, tag_keys=("model",))


class RequestMetrics:
    """Kept by the ingress, which sees how every request ends. Nothing is recorded for each token.

    `model` is the name that was asked for, so an adapter's requests are counted under its own name.
    """

    def __init__(self) -> None:
        self._requests = _counter("requests", "Requests by how they ended.", "outcome")
        self._retries = _counter("retries", "Attempts that were lost with their replica.")
        self._tokens = _counter("tokens", "Prompt tokens, those of them found in the cache, and new tokens.", "kind")
        self._request = _timer("request", "The whole of an answered request.")
        self._first_token = _timer("first_token", "From a request's arrival at a replica to its first token.")
        self._between_tokens = _timer("between_tokens", "A reply's mean time from one token to the next.")

    def count_retry(self, model: str) -> None:
        self._retries.inc(tags={"model": model})

    @contextmanager
    def observe(self, model: str) -> Iterator[Record]:
        """Records and logs one prompt. The caller fills in the record."""
        record, start = Record(), time.monotonic()
        current_trace.get().records.append(record)
        with self.observe_failure(model, record):
            yield record
        self._record(model, "ok", record, time.monotonic() - start)

    @contextmanager
    def observe_failure(self, model: str, record: Record | None = None) -> Iterator[None]:
        """Records and logs a prompt only if it ends here with an error."""
        start, deadline, loop = time.monotonic(), current_trace.get().deadline, asyncio.get_running_loop()
        try:
            yield
        except BaseException as error:
            outcome = next((name for kinds, name in OUTCOMES if isinstance(error, kinds)), "error")
            if outcome == "cancelled" and loop.time() >= deadline:  # the gateway ends a late request by cancelling it
                outcome = "timeout"
            self._record(model, outcome, record or Record(), time.monotonic() - start)
            raise

    def _record(self, model: str, outcome: str, record: Record, seconds: float) -> None:
        tags, finishes = {"model": model}, record.finishes
        self._requests.inc(tags=tags | {"outcome": outcome})
        if outcome == "ok":
            self._request.observe(seconds, tags)
        phases = ", ".join(f"{phase} {record.timing[phase]:.2f}" for phase in PHASES if phase in record.timing)
        summary, split = f"{model}: {outcome} in {seconds:.2f} s", f" ({phases})" if phases else ""
        if record.pooled_tokens:
            self._tokens.inc(record.pooled_tokens, tags | {"kind": "prompt"})
            summary += f", {record.pooled_tokens} prompt tokens"
        if not finishes:
            logger.info("%s%s", summary, split)
            return
        prompt, cached = finishes[0].prompt_tokens, finishes[0].cached_tokens
        generated = sum(finish.completion_tokens for finish in finishes)
        for kind, count in (("prompt", prompt), ("cached", cached), ("generated", generated)):
            if count:
                self._tokens.inc(count, tags | {"kind": kind})
        for finish in finishes:
            self._first_token.observe(finish.first_token_seconds, tags)
            if finish.completion_tokens > 1:
                decoding = finish.seconds - finish.first_token_seconds
                self._between_tokens.observe(decoding / (finish.completion_tokens - 1), tags)
        logger.info("%s, %d prompt and %d new tokens%s", summary, prompt, generated, split)


class CacheMetrics:
    """Turns a cache's running totals into counts."""

    def __init__(self, stage: str) -> None:
        self._lookups = _counter("media_cache", "Look-ups of images and videos in a cache.", "stage", "result")
        self._stage = stage
        self._seen = {"hit": 0, "miss": 0}

    def record(self, model: str, hits: int, misses: int) -> None:
        for result, total in (("hit", hits), ("miss", misses)):
            if total > self._seen[result]:
                self._lookups.inc(total - self._seen[result], {"model": model, "stage": self._stage, "result": result})
                self._seen[result] = total


class EngineMetrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._waiting = _gauge("queue_size", "Sequences waiting for a place in the batch.")
        self._running = _gauge("batch_size", "Sequences in the batch.")
        self._pool = _gauge("pool_used_ratio", "The share of the key/value cache that live sequences hold.")
        self._cache = CacheMetrics("encoder")
        self._drafts = _counter("draft_tokens", "Tokens that speculation drafted, and those of them accepted.", "kind")
        self._counted = {"drafted": 0, "accepted": 0}

    def record(self, load: EngineLoad) -> None:
        tags = {"model": self._model}
        self._waiting.set(load.waiting, tags)
        self._running.set(load.running, tags)
        self._pool.set(load.pages_used / max(1, load.pages), tags)
        self._cache.record(self._model, load.media_hits, load.media_misses)
        for kind, total in (("drafted", load.drafted_tokens), ("accepted", load.accepted_tokens)):
            if total > self._counted[kind]:
                self._drafts.inc(total - self._counted[kind], tags | {"kind": kind})
                self._counted[kind] = total


class AdapterMetrics:
    """A replica's adapters together, under the name of their model."""

    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        self._loaded = _gauge("adapters_loaded", "The adapters that a replica has loaded.")
        self._bytes = _gauge("adapter_bytes", "The memory that a replica's loaded adapters take.")
        self._loads = _counter("adapter_loads", "Loads of an adapter into a replica.")
        self._counted = 0

    def record(self, adapters: Iterable[AdapterInfo], loads: int) -> None:
        sizes = [adapter.megabytes * MEGABYTE for adapter in adapters if adapter.state == "ready"]
        self._loaded.set(len(sizes), self._tags)
        self._bytes.set(round(sum(sizes)), self._tags)
        if loads > self._counted:
            self._loads.inc(loads - self._counted, self._tags)
            self._counted = loads


class MemoryMetrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._memory = _gauge("memory_bytes", "The memory that a replica holds, on the host and on its GPUs.", "kind")

    def record(self, host: int, gpu: int) -> None:
        for kind, size in (("host", host), ("gpu", gpu)):
            self._memory.set(size, {"model": self._model, "kind": kind})


class PoolMetrics:
    def __init__(self) -> None:
        self._preprocessing = _timer("preprocessing", "Fetching, decoding and processing a request's media.")
        self._cache = CacheMetrics("processor")

    def record(self, model: str, seconds: float, hits: int, misses: int) -> None:
        self._preprocessing.observe(seconds, {"model": model})
        self._cache.record(model, hits, misses)
