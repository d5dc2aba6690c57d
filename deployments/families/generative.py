"""The Serve class that the families which generate text share: Serve's side of a Worker."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import TYPE_CHECKING

from deployments.families.base import Family
from deployments.protocol import Event, Media, PreparedMedia, Request, Span
from deployments.protocol.errors import ModelyardError, Unavailable

if TYPE_CHECKING:
    from deployments.config import ModelSettings, Settings
    from deployments.worker.worker import Worker

logger = logging.getLogger(__name__)


class GenerativeModel(Family):
    """Its methods return a ModelyardError rather than raise it: serving/remote.py says why."""

    @classmethod
    def check_settings(cls, model: "ModelSettings") -> None:
        if model.processor and not cls.reads_media:
            raise ValueError(f"'processor' is for the vision family, and this model is {cls.name}")

    @classmethod
    def concurrency(cls, model: "ModelSettings") -> int:
        return model.max_batch

    @classmethod
    def autoscaling_target(cls, model: "ModelSettings") -> float:
        return max(1, 0.75 * model.max_batch)  # growing before the batch is full leaves the new replica time to load

    async def __init__(self, name: str, settings: "Settings", gpus: float) -> None:  # type: ignore[misc]
        from deployments.serving.replica import Reporter, choose_device, choose_threads, start_replica

        model = settings.models[name]

        def load() -> "Worker":
            from deployments.worker.worker import Worker

            device = choose_device(name, settings, gpus)
            threads = choose_threads(model, device)
            return Worker(name, model, settings.limits, device, gpu_share=gpus or 1.0, threads=threads)

        self._name = name
        self._worker = await start_replica(name, load)
        self._reporter = Reporter(name, self._worker.info, self._worker.load)

    async def stream(
        self, request: Request, prepared: PreparedMedia | None
    ) -> AsyncGenerator[list[Event] | ModelyardError, None]:
        try:
            async with aclosing(self._generate(request, prepared)) as batches:
                async for events in batches:
                    yield events
        except ModelyardError as error:
            yield error

    async def complete(self, request: Request, prepared: PreparedMedia | None) -> list[Event] | ModelyardError:
        try:
            async with aclosing(self._generate(request, prepared)) as batches:
                return [event async for events in batches for event in events]
        except ModelyardError as error:
            return error

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[Span] | ModelyardError:
        try:
            return await self._worker.tokenize(text, add_special_tokens)
        except ModelyardError as error:
            return error

    async def check_health(self) -> None:
        try:
            self._worker.check_health()
        except Exception as error:
            # Serve would drain an unhealthy replica, which goes on holding its requests and its GPU, and a stuck
            # thread cannot be stopped. Once the process is gone the ingress retries elsewhere and Serve replaces it.
            logger.critical("%s: this replica failed its health check and exits: %s", self._name, error)
            os._exit(1)

    async def _generate(self, request: Request, prepared: PreparedMedia | None) -> AsyncGenerator[list[Event], None]:
        media = await _take_media(prepared) if prepared else []
        try:
            async with aclosing(self._worker.generate(request, media)) as batches:
                async for events in batches:
                    yield events
        except Unavailable:
            await self.check_health()
            raise
        finally:
            media.clear()  # for the reason given in PreparedMedia.close

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):  # Serve also calls this after a failed start
            self._reporter.close()
            await asyncio.to_thread(self._worker.close)


async def _take_media(prepared: PreparedMedia) -> list[Media]:
    if prepared.media is None:
        raise Unavailable("the request was cancelled on its way to the model")
    with closing(prepared):
        return await prepared.media
