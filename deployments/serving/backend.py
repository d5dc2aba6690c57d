"""The API's Backend, made of Serve handles."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, nullcontext
from typing import Any, TypeVar

from deployments.planning.release import Release
from deployments.protocol import (
    Batch,
    HandlerCall,
    MediaSource,
    ModelStatus,
    PoolingRequest,
    PoolingResult,
    Request,
    Span,
)
from deployments.protocol.errors import CallInterrupted, ModelNotFound, OutOfAttempts, ReplicaLost
from deployments.protocol.events import outline_of
from deployments.protocol.packed import Packed
from deployments.protocol.trace import Record
from deployments.serving.generation import Generation
from deployments.serving.metrics import RequestMetrics
from deployments.serving.monitor import Monitor
from deployments.serving.remote import LOSSES, Remote
from deployments.serving.runs import ATTEMPTS, Runs

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


class ServeBackend:
    """It serves whichever release its monitor has."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._remotes: dict[str, Remote] = {}
        self._metrics = RequestMetrics()

    @property
    def _release(self) -> Release:
        return self._monitor.release

    async def generate(self, model: str, request: Request, media: list[MediaSource]) -> AsyncGenerator[Batch, None]:
        remote, name = self._model(model), request.adapter.name if request.adapter else model
        with self._metrics.observe(name) as record:
            images = self._remote("images") if media else None
            with closing(Generation(remote, images, self._monitor, request, media, record.timing)) as generation:
                attempts = self._retry(name, generation.attempt, has_begun=lambda: generation.has_begun)
                async with nullcontext() if request.list_id else self._admit(model), aclosing(attempts):
                    async for batch in attempts:
                        record.finishes.extend(event.finish for event in outline_of(batch) if event.finish)
                        yield batch

    @asynccontextmanager
    async def admit_list(self, model: str, name: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            with self._metrics.observe_failure(name):  # once it is admitted, each prompt is counted on its own
                await stack.enter_async_context(self._admit(model))
            yield

    async def tokenize(self, model: str, text: str, add_special_tokens: bool) -> Packed[list[Span]]:
        async def attempt() -> AsyncGenerator[Packed[list[Span]], None]:
            yield await self._model(model).call("tokenize", text, add_special_tokens)

        return await self._one_result(model, attempt)

    async def count_tokens(self, model: str, request: Request, media: list[MediaSource]) -> int:
        remote, images = self._model(model), self._remote("images") if media else None
        with closing(Generation(remote, images, self._monitor, request, media, Record().timing)) as generation:
            return await self._one_result(model, generation.count_tokens)

    async def pool(self, model: str, request: PoolingRequest) -> PoolingResult:
        async def attempt() -> AsyncGenerator[PoolingResult, None]:
            yield await self._model(model).call("pool", request, timing=record.timing)

        with self._metrics.observe(model) as record:
            result = await self._one_result(model, attempt)
            record.timing["queue"] += result.queue_seconds
            record.timing["prefill"] = result.prefill_seconds
            record.pooled_tokens = result.prompt_tokens
        return result

    async def call_handler(self, model: str, call: HandlerCall) -> bytes:
        remote, settings = self._model(model), self._release.settings
        runs = Runs(model, settings.models[model].at_most_once)

        async def attempt() -> AsyncGenerator[bytes, None]:
            start = time.monotonic()
            try:
                result, seconds = await remote.call("call", call, settings.limits, runs, timing=record.timing)
            except LOSSES:
                if runs.at_most_once and await asyncio.to_thread(runs.has_begun):
                    raise CallInterrupted.of(model) from None
                raise
            record.timing["handler"] = seconds
            record.timing["queue"] = max(0, time.monotonic() - start - seconds - record.timing["waking"])
            yield result

        try:
            with self._metrics.observe(model) as record:
                return await self._one_result(model, attempt)
        finally:
            asyncio.get_running_loop().run_in_executor(None, runs.forget)

    async def status(self, model: str) -> ModelStatus:
        return await self._monitor.status_with_adapters(model)

    def _model(self, name: str) -> Remote:
        if name not in self._release.models:
            raise ModelNotFound(f"The model '{name}' has just been removed.", "model")
        return self._remote(name)

    def _remote(self, name: str) -> Remote:
        if name not in self._remotes:
            self._remotes[name] = Remote(name, self._monitor)
        return self._remotes[name]

    def _admit(self, model: str) -> Any:
        return self._model(model).admit(self._release.settings.models[model].capacity)

    async def _one_result(self, model: str, attempt: Callable[[], AsyncGenerator[Item, None]]) -> Item:
        async with self._admit(model):
            [result] = [item async for item in self._retry(model, attempt)]
        return result

    async def _retry(
        self,
        model: str,
        attempt: Callable[[], AsyncGenerator[Item, None]],
        has_begun: Callable[[], bool] = lambda: False,
    ) -> AsyncGenerator[Item, None]:
        """Makes another attempt when a replica is lost."""
        for _ in range(ATTEMPTS):
            try:
                async with aclosing(attempt()) as items:
                    async for item in items:
                        yield item
                return
            except LOSSES as loss:
                logger.warning("%s: a replica was lost during this request (%s)", model, type(loss).__name__)
                self._metrics.count_retry(model)
        if has_begun():
            raise ReplicaLost.of(model)
        raise OutOfAttempts.of(model, ATTEMPTS)
