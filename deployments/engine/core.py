"""The engine's thread: schedule, run, sample, over every live request."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, cast

import numpy as np
import torch

from deployments.engine.batching import Batching
from deployments.engine.generate import Generation
from deployments.engine.job import Job
from deployments.engine.sampling.sampler import sample
from deployments.engine.sequence import Chunk
from deployments.engine.tasks import Task, before_each_layer, pause
from deployments.protocol.errors import Unavailable

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.2  # how long encoders, or `generate`, may keep the batch waiting
_STUCK_SECONDS = 120  # without reaching the next layer


class Engine:
    """Only its own thread touches the model, the scheduler and the jobs; others go through `submit` and `call`."""

    def __init__(self, model: torch.nn.Module, generation: Generation, batching: Batching | None) -> None:
        self.batching = batching
        self.jobs: set[Job] = set()
        self._generation = generation
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unbatched: deque[tuple[list[Job], Task]] = deque()
        self._preparing: tuple[Job, list[int], Task] | None = None  # with the pages that it was admitted with
        self._closed = False
        self._last_progress: float | None = None  # None while idle
        before_each_layer(model, self._reach_layer)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: list[Job]) -> None:
        """The choices of one request. To cancel them, set their `ended`."""
        self.check_alive()
        self._inbox.put(partial(self._accept, jobs))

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

    def check_alive(self) -> None:
        if self._closed or not self._thread.is_alive():
            raise Unavailable("the model's engine has stopped")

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
                    self._receive()
                    self._drop_ended()
                    if self.batching:
                        self._step(self.batching)
                    self._generate()
                    self._drop_ended()
        except Exception:
            logger.exception("The engine has stopped")
        finally:
            self._closed = True
            while not self._inbox.empty():
                self._inbox.get()()
            for job in self.jobs:
                job.fail(Unavailable("the model's engine has stopped"))

    def _receive(self) -> None:
        if not self.jobs:
            self._last_progress = None
        while not (self._closed or (self.jobs and self._inbox.empty())):
            self._inbox.get()()
        self._last_progress = time.monotonic()

    def _accept(self, jobs: list[Job]) -> None:
        self.jobs.update(jobs)
        if jobs[0].sampler.decoding.beams > 1:
            self._delegate(jobs)
            return
        for job in jobs:
            if self.batching and len(job.tokens) <= self.batching.max_length:
                self.batching.scheduler.add(job)
            else:
                self._delegate([job])

    def _drop_ended(self) -> None:
        for job in [job for job in self.jobs if job.ended]:
            self.jobs.remove(job)
            job.media = []  # a job lies in a cycle with its sampler, and its pixels should not wait for the collector
            if self.batching:
                self.batching.scheduler.remove(job)
        for jobs, task in [each for each in self._unbatched if self.jobs.isdisjoint(each[0])]:
            self._unbatched.remove((jobs, task))
            task.cancel()
        # A sequence that ends or is thrown out loses its list of pages, and its encoder must not write to them.
        if self._preparing and self._preparing[0].pages is not self._preparing[1]:
            self._preparing[2].cancel()
            self._preparing = None

    def _step(self, batching: Batching) -> None:
        batching.scheduler.admit()
        self._drop_ended()
        self._prepare(batching)
        if chunks := batching.scheduler.schedule():
            self._run_chunks(batching, chunks)

    def _prepare(self, batching: Batching) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            if not self._preparing:
                running = cast(list[Job], batching.scheduler.running)
                if not (job := next((job for job in running if not (job.prepared or job.ended)), None)):
                    return
                self._preparing = job, job.pages, Task(partial(batching.runner.prepare, job))
            job, _, task = self._preparing
            self._advance(task, [job], deadline)
            if task.dead:
                job.prepared, self._preparing = not job.ended, None

    def _run_chunks(self, batching: Batching, chunks: list[Chunk]) -> None:
        try:
            logits = batching.runner.run(chunks)
        except Exception as error:
            if len(chunks) == 1:
                cast(Job, chunks[0].sequence).fail(error)
                _check_device(batching.runner.device)
                return
            logits = None
        if logits is None:  # alone, each shows whether it was the cause; the failed step's memory is free by now
            for chunk in chunks:
                self._run_chunks(batching, [chunk])
            return
        rows, jobs, end = [], [], 0
        for chunk in chunks:
            job = cast(Job, chunk.sequence)
            start, end = end, end + chunk.logit_rows
            batching.scheduler.complete(chunk)
            if job.scoring:
                job.score_prompt(logits[start:end], chunk.start)
            if chunk.is_last and not job.sampler.decoding.max_new_tokens:
                job.advance(None)
            elif chunk.is_last:
                rows.append(end - 1)
                jobs.append(job)
        if jobs and len(rows) < len(logits):
            logits = logits[batching.runner.tensor(np.array(rows))]
        samples = sample(logits, [job.sampler for job in jobs]) if jobs else []
        for job, chosen in zip(jobs, samples, strict=True):
            job.advance(chosen)
            if len(job.tokens) > batching.max_length and not job.ended:
                batching.scheduler.remove(job)
                self._delegate([job])

    def _delegate(self, jobs: list[Job]) -> None:
        self._unbatched.append((jobs, Task(partial(self._generation.run, jobs))))

    def _generate(self) -> None:
        """One at a time, because `generate` keeps some of its state on the model."""
        if self._unbatched:
            jobs, task = self._unbatched[0]
            busy = self.batching and self.batching.scheduler.running
            self._advance(task, jobs, time.monotonic() + _TURN_SECONDS / (4 if busy else 1))
            for job in jobs if task.dead else ():
                if not job.ended:
                    job.fail(RuntimeError("generate returned before the sequence had ended"))

    def _advance(self, task: Task, jobs: list[Job], deadline: float) -> None:
        try:
            task.advance(deadline)
        except Exception as error:
            for job in jobs:
                job.fail(error)

    def _reach_layer(self) -> None:
        if self._last_progress is not None:
            self._last_progress = time.monotonic()
        pause()


def _check_device(device: torch.device) -> None:
    """Some CUDA errors spoil the whole process. Raising here ends the engine, and Serve replaces the replica."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
