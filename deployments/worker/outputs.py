"""Turns the engine's tokens into events, and carries them from its thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from deployments.engine.job import Job
from deployments.engine.sampling.sampler import Sample
from deployments.protocol import Event, Finish, FinishReason, Request, Token
from deployments.protocol.errors import ModelyardError
from deployments.text.codec import TextCodec
from deployments.text.reader import Reader


class Outbox:
    """One request's events. The loop is woken only when there is something to send.

    That is at the end and, for a stream, at the first token and then every `interval()` seconds: a message costs
    more than a small model's token does.
    """

    def __init__(self, request: Request, interval: Callable[[], float]) -> None:
        self.arrived = time.monotonic()
        self._interval = interval
        self._open_choices = request.n
        self._due = 0.0 if request.stream else float("inf")
        self._items: deque[Event | ModelyardError | None] = deque()  # None marks the end
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()

    def put(self, item: Event | ModelyardError) -> None:
        self._items.append(item)
        if isinstance(item, Event) and item.finish:
            self._open_choices -= 1
            if not self._open_choices:
                self._items.append(None)
        now = time.monotonic()
        if now >= self._due or not self._open_choices or isinstance(item, ModelyardError):
            self._due = max(self._due, now + self._interval())
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._ready.set)

    async def batches(self) -> AsyncGenerator[list[Event], None]:
        while True:
            await self._ready.wait()
            self._ready.clear()
            items = [self._items.popleft() for _ in range(len(self._items))]
            if events := [item for item in items if isinstance(item, Event)]:
                yield events
            for item in items:
                if isinstance(item, ModelyardError):
                    raise item
                if item is None:
                    return


class ChoiceDecoder:
    """Listens to one job, on the engine's thread, and says when it has ended."""

    def __init__(
        self, index: int, job: Job, request: Request, codec: TextCodec, reader: Reader, outbox: Outbox
    ) -> None:
        self._index = index
        self._job = job
        self._echo = request.echo
        self._codec = codec
        self._reader = reader
        self._outbox = outbox
        self._first_token_seconds = 0.0

    def receive(self, sample: Sample | None) -> bool:
        job, decoding = self._job, self._job.sampler.decoding
        first = job.generated <= 1
        if first:
            self._first_token_seconds = time.monotonic() - self._outbox.arrived
        reason: FinishReason | None = "length" if job.generated >= decoding.max_new_tokens else None
        pieces = []
        # A finished grammar allows nothing but the end, whatever `ignore_eos` says.
        ignore_eos = decoding.parameters.ignore_eos and not job.sampler.constraint
        if sample and sample.token in decoding.eos_ids and not ignore_eos:
            reason = "eos_token"
        elif sample:
            pieces.append(self._reader.push(sample.token))
        if reason or pieces[0].stopped:
            pieces.append(self._reader.finish(cut_off=reason == "length" and not any(each.stopped for each in pieces)))
        if any(piece.stopped for piece in pieces):
            reason = "stop_sequence"
        self._outbox.put(
            Event(
                self._index,
                self._token(sample) if sample else None,
                "".join(piece.text for piece in pieces),
                "".join(piece.reasoning for piece in pieces),
                tuple(call for piece in pieces for call in piece.calls),
                self._prompt() if first and self._echo else (),
                self._finish(reason) if reason else None,
            )
        )
        return reason is not None

    def fail(self, error: ModelyardError) -> None:
        self._outbox.put(error)

    def _token(self, sample: Sample) -> Token:
        token = self._codec.token(sample.token)
        if sample.logprob is None:
            return token
        alternatives = tuple(replace(self._codec.token(other), logprob=value) for other, value in sample.alternatives)
        return replace(token, logprob=sample.logprob, alternatives=alternatives)

    def _prompt(self) -> tuple[Token, ...]:
        job = self._job
        tokens = job.source or job.tokens[: job.prompt_length]
        unscored = [Sample(token) for token in tokens[: len(tokens) - len(job.prompt_scores)]]
        return tuple(map(self._token, unscored + job.prompt_scores))

    def _finish(self, reason: FinishReason) -> Finish:
        job = self._job
        return Finish(
            reason,
            prompt_tokens=len(job.source) or job.prompt_length,
            completion_tokens=job.generated,
            cached_tokens=job.cached_tokens,
            seed=job.sampler.seed if job.sampler.decoding.sampled else None,
            first_token_seconds=self._first_token_seconds,
            seconds=time.monotonic() - self._outbox.arrived,
        )
