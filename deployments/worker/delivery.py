"""Carries one request's outputs from the engine's thread to the event loop, and decides when its events are sent."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection

from deployments.engine.failures import public_error
from deployments.engine.sequence import Output
from deployments.protocol import Event
from deployments.protocol.errors import ModelyardError
from deployments.worker.outputs import ChoiceDecoder

_BACKLOG = 64  # outputs; decoding many more at once would hold up the event loop
_GRACE_SECONDS = 0.05  # how long a due message waits for one more token, which a step with long prompts delays
# All of a replica's streams together send about this many messages a second. On the CPU each one takes time from
# the model; beside a GPU the cores are free.
_MESSAGES_A_SECOND = {"cpu": 100, "cuda": 400}
_LONGEST_INTERVAL = 0.5


class Pacer:
    """Gives all of a replica's streams the same times to send at, since messages that leave together cost less."""

    def __init__(self, device: str) -> None:
        self.streams: set[object] = set()  # those that have begun; one that waits for the batch sends nothing
        self._rate = _MESSAGES_A_SECOND[device]
        self._due = 0.0

    def next_due(self, stream: object) -> float:
        """When a stream that is sending now may send again. A lone one never has to wait."""
        self.streams.add(stream)
        now = time.monotonic()
        due = now + min((len(self.streams) - 1) / self._rate, _LONGEST_INTERVAL)
        self._due = min(self._due, due) if self._due > now else due
        return self._due


class Delivery:
    """A plain request's events go in one message. A stream's first token goes at once, and the pacer times the rest.

    On a CPU, a message costs more than a small model's token, and even waking the event loop takes time from the
    model. So the loop is woken only when it has something to do, and by a token rather than by a timer: the messages
    of all streams then leave together after a step, in place of interrupting the next one again and again.
    """

    def __init__(self, stream: bool, pacer: Pacer, abort: Callable[[Collection[int]], None]) -> None:
        self._arrived = time.monotonic()
        self._pacer = pacer
        self._abort = abort
        self._due = 0.0 if stream else math.inf  # when the next message may go
        self._outputs: deque[tuple[Output, float]] = deque()
        self._may_stop = False  # a stop string has to be looked for at every token
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def put(self, output: Output) -> None:
        """Called on the engine's thread."""
        now = time.monotonic()
        self._outputs.append((output, now - self._arrived))
        urgent = self._may_stop or now >= self._due or output.is_last or len(self._outputs) >= _BACKLOG
        if urgent and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._woken.set)

    async def messages(self, decoders: dict[int, ChoiceDecoder]) -> AsyncGenerator[list[Event], None]:
        self._may_stop = any(decoder.may_stop for decoder in decoders.values())
        events: list[Event] = []
        try:
            while True:
                await self._wait(has_events=bool(events))
                error = self._decode(decoders, events)
                over = error is not None or all(decoder.finished for decoder in decoders.values())
                if events and (over or time.monotonic() >= self._due):
                    self._due = math.inf if over else self._pacer.next_due(self)
                    yield events
                    events = []
                if error:
                    raise type(error)(error.message, error.param)  # a copy, so that no local refers to its traceback
                if over:
                    return
        finally:
            self._pacer.streams.discard(self)

    async def _wait(self, has_events: bool) -> None:
        """Returns when `put` finds an output urgent, or when a message is overdue."""
        delay = self._due - time.monotonic()
        self._woken.clear()
        if self._outputs or (has_events and delay <= 0):
            await asyncio.sleep(0)
            return
        timer = self._loop.call_later(delay + _GRACE_SECONDS, self._woken.set) if 0 < delay < math.inf else None
        try:
            await self._woken.wait()
        finally:
            if timer:
                timer.cancel()

    def _decode(self, decoders: dict[int, ChoiceDecoder], events: list[Event]) -> ModelyardError | None:
        for _ in range(len(self._outputs)):
            output, seconds = self._outputs.popleft()
            decoder = decoders[output.sequence_id]
            if decoder.finished:
                continue
            try:
                events += decoder.decode(output, seconds)
            except Exception as error:
                return public_error(error)
            if output.error and not decoder.finished:
                return output.error
            if decoder.finished and not output.is_last:
                self._abort([output.sequence_id])
        return None
