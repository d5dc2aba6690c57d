"""One HTTP request as a route sees it: its body, the model that it names, and methods that call that model."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import fastapi

from deployments.api import body, limits, names, weight
from deployments.api.interfaces import check_interface, models_with
from deployments.config import Settings
from deployments.families.base import Interface
from deployments.protocol import (
    AdapterSource,
    Backend,
    Event,
    MediaSource,
    PoolingRequest,
    PoolingResult,
    Request,
    Span,
)
from deployments.protocol.errors import InvalidRequest, ModelyardError, Unavailable
from deployments.protocol.packed import unpack

Batches = AsyncGenerator[list[Event], None]


class Call:
    def __init__(self, http: fastapi.Request) -> None:
        self.http = http
        self.id: str = http.state.id
        self.settings: Settings = http.app.state.settings
        self.backend: Backend = http.app.state.backend
        self.reply_caches: dict[str, Any] = http.app.state.reply_caches  # those that go with these settings
        # Taken now, so that every prompt of a list gets the same adapter, whatever is released meanwhile.
        self._adapters: Mapping[str, AdapterSource] = http.app.state.adapters

    @cached_property
    def body(self) -> Any:
        """Parsed JSON, or a `Binary`."""
        if self.http.headers.get("content-encoding", "identity").lower() != "identity":
            raise InvalidRequest("Compressed bodies are not read. Send the body with no Content-Encoding.")
        self._offload_if(weight.is_heavy_body(self.http.state.body))
        return body.decode(self.http.state.body, self.http.headers.get("content-type", ""), self.settings.limits)

    @cached_property
    def name(self) -> str:
        """The configured name of the model or the adapter that was asked for."""
        return names.resolve(self.settings, self._stated_name())

    @cached_property
    def model(self) -> str:
        """The model that answers: for an adapter, the one that it belongs to."""
        return self.settings.model_of(self.name) or self.name

    @property
    def adapter(self) -> AdapterSource | None:
        return self._adapters.get(self.name)

    def choose_adapter(self, adapter_id: str) -> None:
        """TGI's way to ask for an adapter, which is to name it beside its model."""
        chosen = names.resolve_adapter(self.settings, self.model, adapter_id)
        if self.name not in (self.model, chosen) and not names.is_unnamed(self.settings, self._stated_name()):
            raise InvalidRequest(f"This request asks for two adapters, '{self.name}' and '{chosen}'.", "adapter_id")
        self.name = chosen

    def require(self, interface: Interface) -> None:
        """Refuses a model of another kind than the route is for."""
        check_interface(self.settings, self.model, interface)

    def choose_pooling_model(self, interface: Interface) -> None:
        """TEI's clients name no model. They get the only one of this kind, whichever the default model is."""
        fitting = models_with(self.settings, interface)
        if len(fitting) == 1 and names.is_unnamed(self.settings, self._stated_name()):
            self.name = self.model = fitting[0]
        self.require(interface)

    async def pool(self, request: PoolingRequest) -> PoolingResult:
        self._offload_if(weight.is_heavy_pooling(request))
        return await self.backend.pool(self.model, request)

    def generate(self, request: Request, media: list[MediaSource]) -> Batches:
        self._check(request, media)
        self._weigh([request])
        return self._run(replace(request, id=self.id, adapter=self.adapter), media, 0)

    def generate_list(self, requests: list[Request], media: list[list[MediaSource]], param: str) -> Batches:
        """Runs requests that differ only in their prompt and its media. `param` is the field that listed the prompts.

        Choices are numbered across all prompts: prompt index × n + choice index.
        """
        if len(requests) == 1:
            return self.generate(requests[0], media[0])
        self._check(requests[0], [source for sources in media for source in sources])
        self._weigh(requests)
        return self._run_list(requests, media, param)

    async def count_tokens(self, request: Request, media: list[MediaSource]) -> int:
        self._check(request, media)
        return await self.backend.count_tokens(self.model, replace(request, id=self.id, adapter=self.adapter), media)

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[Span]:
        self._offload_if(weight.is_heavy_text(text))
        return unpack(await self.backend.tokenize(self.model, text, add_special_tokens))

    def _stated_name(self) -> Any:
        """Taken from the path, or else from the body, or else from the query string."""
        name = self.http.path_params.get("name")
        if name is None and self.http.method == "POST" and isinstance(self.body, dict):
            name = self.body.get("model")
        return self.http.query_params.get("model") if name is None else name

    def _weigh(self, requests: list[Request]) -> None:
        model = self.settings.models[self.model]
        self._offload_if(weight.is_heavy_reply(requests, self.http.state.body, model, self.settings.limits))

    def _offload_if(self, is_heavy: bool) -> None:
        """Only the ingress can offload. In the offload process itself, the route goes on."""
        if is_heavy and getattr(self.http.state, "can_offload", False):
            raise weight.Heavy

    def _check(self, request: Request, media: list[MediaSource]) -> None:
        self.require("generate")
        if media and not self.settings.models[self.model].traits.reads_media:
            raise InvalidRequest(f"'{self.name}' is a text model and cannot read the {media[0].kind}.", "messages")
        limits.check_request(self.settings.limits, request, media)

    async def _run_list(self, requests: list[Request], media: list[list[MediaSource]], param: str) -> Batches:
        list_id = uuid.uuid4().hex  # not the request's id, which a caller may choose and use twice
        listed = (replace(request, id=self.id, adapter=self.adapter, list_id=list_id) for request in requests)
        runs = (_as_row(self._run(request, media[row], row), f"{param}.{row}") for row, request in enumerate(listed))
        # One batch of prompts at a time keeps the model busy; more would only wait in its queue.
        concurrency = min(len(requests), max(1, self.settings.models[self.model].max_batch // requests[0].n))
        async with self.backend.admit_list(self.model, self.name), aclosing(_merge(runs, concurrency)) as batches:
            async for batch in batches:
                yield batch

    async def _run(self, request: Request, media: list[MediaSource], index: int) -> Batches:
        finished = 0
        async with aclosing(self.backend.generate(self.model, request, media)) as batches:
            async for received in batches:
                batch = unpack(received)
                finished += sum(event.finish is not None for event in batch)
                if batch:
                    yield [replace(e, choice=index * request.n + e.choice) for e in batch] if index else batch
        if finished < request.n:
            raise Unavailable(f"'{self.name}' stopped before its reply was complete.")


async def _as_row(run: Batches, row: str) -> Batches:
    """Names the prompt's place in its list in any error that it causes."""
    try:
        async with aclosing(run):
            async for batch in run:
                yield batch
    except ModelyardError as error:
        param = row if error.param in (None, "prompt", "messages") else error.param
        raise type(error)(f"`{row}`: {error.message}", param) from None


async def _merge(runs: Iterator[Batches], concurrency: int) -> Batches:
    """Consumes up to `concurrency` runs at once and merges their events. The first failure cancels all of them."""
    queue: asyncio.Queue[list[Event] | Exception | None] = asyncio.Queue(concurrency)

    async def consume() -> None:
        try:
            for run in runs:
                async with aclosing(run):
                    async for batch in run:
                        await queue.put(batch)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(consume()) for _ in range(concurrency)]
    running = len(tasks)
    try:
        while running:
            events: list[Event] = []
            for item in [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]:
                if isinstance(item, Exception):
                    raise item
                if item is None:
                    running -= 1
                else:
                    events += item
            if events:
                yield events
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _current(http: fastapi.Request) -> Call:
    return Call(http)  # the dependency is async because FastAPI would run a plain callable in a thread


CurrentCall = Annotated[Call, fastapi.Depends(_current)]
