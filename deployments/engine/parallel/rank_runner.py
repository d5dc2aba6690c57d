"""A rank's side of a step. Every rank computes the forward pass, and the first one also samples."""

from collections.abc import Mapping
from dataclasses import dataclass

from deployments.engine.batch import PENDING_TOKEN, Batch, BatchResult
from deployments.engine.parallel.collectives import broadcast, together, traffic
from deployments.engine.runner import ModelRunner
from deployments.engine.sampling.params import Restriction
from deployments.engine.step import Step


@dataclass(frozen=True)
class Launch:
    """How a step began. Ranks that differ in this have not computed the same thing."""

    encoded: list[int]
    failed_slots: list[int]
    has_failed: bool
    collectives: int


class RankRunner:
    """The scheduler numbers the steps."""

    def __init__(self, runner: ModelRunner, *, samples: bool, is_shared: bool, overlaps: bool) -> None:
        """`is_shared` is false for a draft model, which the first rank runs alone."""
        self._runner = runner
        self._samples = samples
        self._is_shared = is_shared
        self._overlaps = overlaps
        self._steps: dict[int, Step] = {}  # those that have not been waited for
        self._latest: Step | None = None  # of the others, for a verification

    def start(self, number: int, batch: Batch) -> Launch:
        """Raises if the ranks can no longer work together."""
        before, runner = traffic.collectives, self._runner
        if self._is_shared and runner.pending and any(chunk.tokens[0] == PENDING_TOKEN for chunk in batch.chunks):
            broadcast(runner.pending.tokens)
        self._latest = None
        with together():
            step = runner.start(batch)
        if traffic.has_failed:
            raise ConnectionError("its exchange with the other ranks failed")
        if self._samples:
            self._steps[number] = step
        else:
            runner.skip_sampling(step)
        return Launch(step.encoded, sorted(step.errors), bool(step.step_error), traffic.collectives - before)

    def advance(self, number: int, verification: Batch) -> None:
        assert self._latest
        self._steps[number] = self._runner.advance(self._latest, verification)

    def sample(self, number: int, restrictions: Mapping[int, Restriction]) -> BatchResult | None:
        """Returns None if the next step may start first. Otherwise it waits, which saves the scheduler a call."""
        self._runner.sample(step := self._steps[number], restrictions)
        return None if self._overlaps and step.is_routine else self.wait(number)

    def wait(self, number: int) -> BatchResult:
        step = self._steps.pop(number)
        if step.drafted:
            self._latest = step
        return step.wait()
