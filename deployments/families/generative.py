"""A model's deployment: Serve's side of a Worker, or of a repository's own handler."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Literal, TypeVar

from deployments.config import ModelSettings, Settings
from deployments.planning.machine import limit_spinning, usable_cores
from deployments.protocol import Event, HandlerCall, ModelInfo, PreparedMedia, Request, Span
from deployments.protocol.errors import LoadFailed, ModelyardError, Unavailable
from deployments.serving.garbage import collect_regularly
from deployments.serving.logs import log_through_serve
from deployments.serving.metrics import EngineMetrics
from deployments.serving.monitor import post_info, withdraw_info

if TYPE_CHECKING:  # the builder and the ingress import this module, and must not import torch
    from deployments.worker.handler_runner import Handler
    from deployments.worker.worker import Worker

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
REPORT_SECONDS = 1
GPU_THREADS = 4  # enough to feed a card, where several replicas share a node


class Model:
    """Its methods return a ModelyardError rather than raise it: serving/remote.py says why."""

    async def __init__(self, name: str, settings: Settings, gpus: float) -> None:  # type: ignore[misc]
        model = settings.models[name]

        def load() -> "Worker":
            from deployments.worker.worker import Worker

            device = _choose_device(name, settings, gpus)
            threads = _choose_threads(model, device)
            return Worker(name, model, settings.limits, device, gpu_share=gpus or 1.0, threads=threads)

        self._name = name
        self._worker = await _start(name, load)
        self._info = self._worker.info()
        post_info(self._info)
        self._reporting = asyncio.create_task(self._report(EngineMetrics(name)))
        self._collecting = asyncio.create_task(collect_regularly())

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
        media = await prepared.media if prepared else ()
        try:
            async with aclosing(self._worker.generate(request, media)) as batches:
                async for events in batches:
                    yield events
        except Unavailable:
            await self.check_health()
            raise

    async def _report(self, metrics: EngineMetrics) -> None:
        while True:
            metrics.record(self._worker.load())
            if self._info.compiled == "pending" and (info := self._worker.info()) != self._info:
                await asyncio.to_thread(post_info, info)
                self._info = info
            await asyncio.sleep(REPORT_SECONDS)

    async def __del__(self) -> None:
        if hasattr(self, "_reporting"):  # Serve also calls this after a failed start
            self._reporting.cancel()
            self._collecting.cancel()
            withdraw_info()
            await asyncio.to_thread(self._worker.close)


class HandlerModel:
    async def __init__(self, name: str, settings: Settings, gpus: float, problem: str | None) -> None:  # type: ignore[misc]
        """`problem` is why the builder could not read the repository's requirements, if it could not."""
        model = settings.models[name]

        def load() -> tuple["Handler", str]:
            # torch reads this when it is first imported, by us or by the handler.
            os.environ["OMP_NUM_THREADS"] = str(_choose_threads(model, "cuda" if gpus else "cpu"))
            from deployments.loading.files import fetch
            from deployments.worker.handler_runner import Handler

            device = _choose_device(name, settings, gpus)
            folder = fetch(model)  # first, since it explains a missing or gated repository better
            if problem:
                raise LoadFailed(problem)
            return Handler(folder, settings.limits), device

        self._handler, device = await _start(name, load)
        post_info(ModelInfo("handler", device=device))
        logger.info("%s: ready", name)

    async def call(self, call: HandlerCall) -> bytes | ModelyardError:
        try:
            return await self._handler.call(call)
        except ModelyardError as error:
            return error

    def __del__(self) -> None:
        if hasattr(self, "_handler"):
            withdraw_info()


async def _start(name: str, load: Callable[[], Loaded]) -> Loaded:
    log_through_serve()
    limit_spinning()
    logger.info("%s: starting", name)
    try:
        return await asyncio.to_thread(load)
    except LoadFailed as error:
        logger.error("%s: cannot start: %s", name, error)
        raise LoadFailed(error.message) from None  # the ingress reads this last line in Serve's status


def _choose_device(name: str, settings: Settings, gpus: float) -> Literal["cpu", "cuda"]:
    if not gpus:
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    problem = "Ray gave this replica a GPU, but torch finds no usable CUDA device"
    if settings.device == "cuda":
        raise LoadFailed(f"{problem}, and the config says `device: cuda`; check the driver and the build of torch")
    logger.warning("%s: %s, so it runs on the CPU", name, problem)
    return "cpu"


def _choose_threads(model: ModelSettings, device: str) -> int:
    """Ray sets OMP_NUM_THREADS=1 for a replica that reserves less than a core."""
    if model.threads:
        return model.threads
    if model.cpus and model.cpus >= 1:
        return min(usable_cores(), math.floor(model.cpus))
    return min(usable_cores(), GPU_THREADS) if device == "cuda" else usable_cores()
