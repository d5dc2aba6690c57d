"""The API's Backend, made of Serve handles."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, nullcontext
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from deployments.config import Settings
from deployments.protocol import Event, HandlerCall, MediaSource, ModelStatus, PreparedMedia, Request, Span
from deployments.protocol.errors import Unavailable
from deployments.serving.metrics import RequestMetrics
from deployments.serving.monitor import Monitor
from deployments.serving.remote import LOSSES, Remote

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
ATTEMPTS = 3  # bounded, since it may be the request itself that kills replicas


class ServeBackend:
    def __init__(
        self, settings: Settings, models: dict[str, DeploymentHandle], images: DeploymentHandle | None, monitor: Monitor
    ) -> None:
        wait = settings.limits.wait_seconds
        self._models = {name: Remote(handle, monitor, wait) for name, handle in models.items()}
        self._images = None if images is None else Remote(images, monitor, wait)
        self._capacities = {name: model.capacity for name, model in settings.models.items()}
        self._monitor = monitor
        self._metrics = RequestMetrics()

    async def generate(
        self, model: str, request: Request, media: list[MediaSource]
    ) -> AsyncGenerator[list[Event], None]:
        remote = self._models[model]

        async def attempt() -> AsyncGenerator[list[Event], None]:
            prepared = await self._prepare(model, media) if media else None
            with closing(prepared) if prepared else nullcontext():
                if request.stream:
                    async with aclosing(remote.stream("stream", request, prepared)) as batches:
                        async for events in batches:
                            yield events
                else:
                    yield await remote.call("complete", request, prepared)

        place = nullcontext() if request.list_id else remote.admit(self._capacities[model])
        with self._metrics.observe(model) as finishes:
            async with place, aclosing(self._retry(model, attempt)) as batches:
                async for events in batches:
                    finishes.extend(event.finish for event in events if event.finish)
                    yield events

    @asynccontextmanager
    async def admit_list(self, model: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            with self._metrics.observe_failure(model):  # once it is admitted, each prompt is counted on its own
                await stack.enter_async_context(self._models[model].admit(self._capacities[model]))
            yield

    async def tokenize(self, model: str, text: str, add_special_tokens: bool) -> list[Span]:
        return await self._call(model, "tokenize", text, add_special_tokens)

    async def call_handler(self, model: str, call: HandlerCall) -> bytes:
        with self._metrics.observe(model):
            return await self._call(model, "call", call)

    async def status(self, model: str) -> ModelStatus:
        return await self._monitor.status(model)

    async def _prepare(self, model: str, media: list[MediaSource]) -> PreparedMedia:
        assert self._images, "the API sends media to vision models only"
        return await self._images.call("prepare", model, media)

    async def _call(self, model: str, method: str, *arguments: Any) -> Any:
        remote = self._models[model]

        async def attempt() -> AsyncGenerator[Any, None]:
            yield await remote.call(method, *arguments)

        async with remote.admit(self._capacities[model]):
            [result] = [item async for item in self._retry(model, attempt)]
        return result

    async def _retry(self, model: str, attempt: Callable[[], AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
        """Starts again when a replica is lost, as long as the caller has been given nothing."""
        for _ in range(ATTEMPTS):
            begun = False
            try:
                async with aclosing(attempt()) as items:
                    async for item in items:
                        begun = True
                        yield item
                return
            except LOSSES as loss:
                logger.warning("%s: a replica was lost during this request (%s)", model, type(loss).__name__)
                if begun:
                    raise Unavailable(f"a replica of model '{model}' was lost during the reply") from None
                self._metrics.count_retry(model)
        raise Unavailable(f"a replica of model '{model}' was lost in each of {ATTEMPTS} attempts at this request")
