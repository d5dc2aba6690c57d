"""The engine's thread: it steps while any sequence is unfinished, and hands each output to its request."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from deployments.engine.interface import Engine
from deployments.engine.sequence import Output, Sequence
from deployments.protocol.errors import Unavailable

logger = logging.getLogger(__name__)

_STUCK_SECONDS = 120  # without reaching the next layer
_STOPPED = "the model's engine has stopped"


class EngineCore:
    """Only its own thread touches the model, the engine and the sequences. Any thread may call the public methods."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._receivers: dict[int, Callable[[Output], None]] = {}  # for each unfinished sequence
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._closed = False
        self._last_progress: float | None = None  # None while idle
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def num_unfinished(self) -> int:
        return len(self._receivers)

    def add(self, sequences: list[Sequence], receive: Callable[[Output], None]) -> None:
        """`receive` is called on the engine's thread, so it must only pass the output on."""
        self.check_alive()
        self._inbox.put(partial(self._add, sequences, receive))

    def abort(self, ids: Collection[int]) -> None:
        self._inbox.put(partial(self._abort, set(ids)))

    def call(self, function: Callable[[], Any]) -> Future[Any]:
        """Runs the function on the engine's thread, between two steps."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._inbox.put(run)
        return future

    def note_progress(self) -> None:
        """Tells the health check that a long step is not stuck."""
        if self._last_progress is not None:
            self._last_progress = time.monotonic()

    def check_alive(self) -> None:
        if self._closed or not self._thread.is_alive():
            raise Unavailable(_STOPPED)

    def check_health(self) -> None:
        self.check_alive()
        last = self._last_progress
        if last is not None and time.monotonic() - last > _STUCK_SECONDS:
            raise Unavailable(f"the model's engine has made no progress for {_STUCK_SECONDS} seconds")

    def close(self) -> None:
        self._closed = True
        self._inbox.put(lambda: None)
        self._thread.join(timeout=10)

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while not self._closed:
                    self._read_inbox()
                    self._step()
        except Exception:
            logger.exception("The engine has stopped")
        finally:
            self._closed = True
            while not self._inbox.empty():
                self._inbox.get()()
            for sequence_id, receive in self._receivers.items():
                receive(Output(sequence_id, error=Unavailable(_STOPPED)))

    def _read_inbox(self) -> None:
        """Waits for a message if there is nothing else to do."""
        if not self._receivers:
            self._step()  # the runner hears of the last released slots, and frees what it kept for them
            self._last_progress = None
            self._inbox.get()()
        while not self._inbox.empty():
            self._inbox.get()()
        self._last_progress = time.monotonic()

    def _step(self) -> None:
        for output in self._engine.step():
            self._receivers[output.sequence_id](output)
            if output.is_last:
                del self._receivers[output.sequence_id]

    def _add(self, sequences: list[Sequence], receive: Callable[[Output], None]) -> None:
        self._receivers |= {sequence.id: receive for sequence in sequences}
        self._engine.add(sequences)

    def _abort(self, ids: set[int]) -> None:
        self._engine.abort(ids)
        for sequence_id in ids:
            self._receivers.pop(sequence_id, None)
