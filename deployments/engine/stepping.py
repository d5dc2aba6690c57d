"""The loop of a batched engine: schedule, run, update."""

from collections.abc import Collection, Mapping
from typing import Any, Generic, Protocol, TypeVar

from deployments.engine.batch import Batch, BatchResult
from deployments.engine.sampling.params import Restriction
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Output, Sequence
from deployments.protocol import EngineLoad
from deployments.protocol.status import FastPath


class StartedStep(Protocol):
    batch: Batch

    @property
    def is_routine(self) -> bool: ...

    def wait(self) -> BatchResult: ...


class Runner(Protocol):
    """A ModelRunner, which explains the methods, or one that stands for those of several ranks."""

    def start(self, batch: Batch) -> StartedStep: ...

    def advance(self, step: Any, verification: Batch) -> StartedStep: ...

    def sample(self, step: Any, restrictions: Mapping[int, Restriction]) -> None: ...


AnyRunner = TypeVar("AnyRunner", bound=Runner)


class SteppingEngine(Generic[AnyRunner]):
    """With the fast path "overlap", the host prepares a step while the device still computes the one before."""

    def __init__(self, scheduler: Scheduler, runner: AnyRunner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.fast_paths: list[FastPath] = []  # those in use
        self._in_flight: StartedStep | None = None

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)

    def step(self) -> list[Output]:
        step = self.runner.start(self.scheduler.schedule())
        outputs = self._finish()  # of the step before, whose tokens decide what a grammar allows in this one
        self.runner.sample(step, self.scheduler.restrictions(step.batch))
        self._in_flight = step
        return outputs if "overlap" in self.fast_paths and step.is_routine else outputs + self._finish()

    def load(self) -> EngineLoad:
        scheduler = self.scheduler
        return EngineLoad(
            len(scheduler.waiting),
            len(scheduler.running),
            len(scheduler.pages.holders),
            scheduler.pages.total,
            drafted_tokens=scheduler.num_drafted,
            accepted_tokens=scheduler.num_accepted,
        )

    def _finish(self) -> list[Output]:
        step, self._in_flight = self._in_flight, None
        if not step:
            return []
        outputs = self.scheduler.update(step.batch, step.wait())
        while verification := self.scheduler.verification():
            step = self.runner.advance(step, verification)
            self.runner.sample(step, self.scheduler.restrictions(verification))
            outputs += self.scheduler.update(verification, step.wait())
        return outputs
