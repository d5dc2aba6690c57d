"""The loop that steps while any text waits. It lives on the event loop, and the model on a thread of its own."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from deployments.engine.pooling.runner import PoolingRunner
from deployments.engine.pooling.scheduler import Job, PoolingScheduler
from deployments.protocol import EngineLoad, TokenizedText
from deployments.protocol.errors import ModelyardError, Unavailable

logger = logging.getLogger(__name__)

_STUCK_SECONDS = 600  # without reaching the next layer, which for one very long text can take minutes
_STOPPED = "the model's engine has stopped"


class TextFailed(Exception):
    def __init__(self, row: int, error: ModelyardError) -> None:
        self.row = row
        self.error = error


@dataclass
class _Progress:
    done: asyncio.Future[None]
    vectors: dict[int, np.ndarray] = field(default_factory=dict)
    began: float | None = None


class PoolingCore:
    def __init__(self, runner: PoolingRunner, scheduler: PoolingScheduler, thread: ThreadPoolExecutor) -> None:
        """`thread` is the only one that may touch the model."""
        self._runner = runner
        self._scheduler = scheduler
        self._thread = thread
        self._progress: dict[Job, _Progress] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._running = 0
        self._last_progress = 0.0
        self._stopped = False

    async def run(self, texts: list[TokenizedText]) -> tuple[np.ndarray, float]:
        """A vector for each text, and when the first step with any of them began. Cancelling drops those that wait."""
        self.check_health()
        job = Job(texts)
        progress = self._progress[job] = _Progress(asyncio.get_running_loop().create_future())
        self._scheduler.add(job)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_needed())
        try:
            await progress.done
        finally:
            self._scheduler.remove(job)
            del self._progress[job]
        return np.stack([progress.vectors[row] for row in range(len(texts))]), progress.began or 0.0

    def load(self) -> EngineLoad:
        return EngineLoad(waiting=self._scheduler.num_waiting, running=self._running)

    def note_progress(self) -> None:
        """Tells the health check that a long step is not stuck. Any thread may call it."""
        self._last_progress = time.monotonic()

    def check_health(self) -> None:
        if self._stopped:
            raise Unavailable(_STOPPED)
        if self._running and time.monotonic() - self._last_progress > _STUCK_SECONDS:
            raise Unavailable(f"the model's engine has made no progress for {_STUCK_SECONDS} seconds")

    async def _step_while_needed(self) -> None:
        try:
            while step := self._scheduler.schedule():
                await self._step(step)
        except Exception:  # the runner raises only when its device is beyond use
            logger.exception("The engine has stopped")
            self._stopped = True
            for progress in self._progress.values():
                if not progress.done.done():
                    progress.done.set_exception(Unavailable(_STOPPED))
        finally:
            self._running = 0

    async def _step(self, step: list[tuple[Job, int]]) -> None:
        self._running = len(step)
        self._last_progress = began = time.monotonic()
        results = await asyncio.wrap_future(
            self._thread.submit(self._runner.run, [job.texts[row] for job, row in step])
        )
        for (job, row), result in zip(step, results, strict=True):
            progress = self._progress.get(job)
            if progress is None or progress.done.done():  # it was cancelled, or another of its texts has failed
                continue
            progress.began = progress.began or began
            if isinstance(result, ModelyardError):
                self._scheduler.remove(job)
                progress.done.set_exception(TextFailed(row, result))
                continue
            progress.vectors[row] = result
            if len(progress.vectors) == len(job.texts):
                progress.done.set_result(None)
