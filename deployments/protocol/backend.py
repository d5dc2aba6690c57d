"""The boundary between the HTTP API and the models."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from deployments.protocol.events import Batch, Span
from deployments.protocol.packed import Packed
from deployments.protocol.pooling import PoolingRequest, PoolingResult
from deployments.protocol.requests import HandlerCall, MediaSource, Request
from deployments.protocol.status import ModelStatus


class Backend(Protocol):
    """All that the API needs of the models. Failures are those of errors.py.

    `model` is never an adapter's name. A request for an adapter goes to its model, and has `Request.adapter` set.
    """

    def generate(self, model: str, request: Request, media: list[MediaSource]) -> AsyncGenerator[Batch, None]:
        """`media` is in the order of its parts in the messages. Closing the generator cancels the request."""

    def admit_list(self, model: str, name: str) -> AbstractAsyncContextManager[None]:
        """Holds one place in the model's queue for a whole list of prompts. `generate` then refuses none of them.

        A refusal is counted under `name`, which is the model's or an adapter's.
        """

    async def tokenize(self, model: str, text: str, add_special_tokens: bool) -> list[Span] | Packed[list[Span]]: ...

    async def count_tokens(self, model: str, request: Request, media: list[MediaSource]) -> int:
        """The length of the prompt that `generate` would make, even if it is beyond the context."""

    async def pool(self, model: str, request: PoolingRequest) -> PoolingResult:
        """Asks an embedding model or a classifier."""

    async def call_handler(self, model: str, call: HandlerCall) -> bytes:
        """Returns JSON."""

    async def status(self, model: str) -> ModelStatus:
        """Quick, and never wakes the model."""
