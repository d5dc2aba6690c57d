"""The backend of a route that runs in the offload process. It asks the ingress, and packs what may be large."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from deployments.offload.link import Ask, Cancel, End, Item, Link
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
from deployments.protocol.packed import Packed, pack
from deployments.serving.affinity import prefix_blocks


class LinkedBackend:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._numbers = count()
        self._answers: dict[int, asyncio.Queue[Item | End]] = {}

    def generate(self, model: str, request: Request, media: list[MediaSource]) -> AsyncGenerator[Batch, None]:
        return self._ask("generate", model, *_packed(request, media))

    @asynccontextmanager
    async def admit_list(self, model: str, name: str) -> AsyncIterator[None]:
        async with aclosing(self._ask("admit_list", model, name)) as admission:
            yield await anext(admission)

    async def tokenize(self, model: str, text: str, add_special_tokens: bool) -> list[Span] | Packed[list[Span]]:
        return await self._one_result("tokenize", model, text, add_special_tokens)

    async def count_tokens(self, model: str, request: Request, media: list[MediaSource]) -> int:
        return await self._one_result("count_tokens", model, *_packed(request, media))

    async def pool(self, model: str, request: PoolingRequest) -> PoolingResult:
        inputs: Any = pack(request.inputs)
        return await self._one_result("pool", model, replace(request, inputs=inputs))

    async def call_handler(self, model: str, call: HandlerCall) -> bytes:
        return await self._one_result("call_handler", model, replace(call, body=pack(call.body)))

    async def status(self, model: str) -> ModelStatus:
        return await self._one_result("status", model)

    async def listen(self) -> None:
        """Gives each answer to the call that waits for it. Raises EOFError when the ingress closes the link."""
        while True:
            answer = await self._link.receive()
            if answer.number in self._answers:
                self._answers[answer.number].put_nowait(answer)

    async def _one_result(self, method: str, *arguments: Any) -> Any:
        [result] = [item async for item in self._ask(method, *arguments)]
        return result

    async def _ask(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        number = next(self._numbers)
        answers = self._answers[number] = asyncio.Queue()
        self._link.post(Ask(number, method, arguments))
        del arguments  # a stream may go on for long
        try:
            while isinstance(answer := await answers.get(), Item):
                yield answer.value
            if answer.error:
                raise answer.error
        finally:
            del self._answers[number]
            self._link.post(Cancel(number))


def _packed(request: Request, media: list[MediaSource]) -> tuple[Request, list[MediaSource]]:
    """The limits keep all else in a request small. The replica and the image pool unpack these before reading them."""
    prompt: Any = pack(request.prompt, outline=prefix_blocks(request.prompt))
    references: list[Any] = [pack(source.reference) for source in media]
    sources = [replace(source, reference=packed) for source, packed in zip(media, references, strict=True)]
    return replace(request, prompt=prompt), sources
