"""The scheduler's side of a step: a runner that has the ranks compute it."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Literal

from deployments.engine.batch import Batch, BatchResult
from deployments.engine.parallel.group import RankGroup
from deployments.engine.parallel.rank_runner import Launch
from deployments.engine.sampling.params import Restriction

Role = Literal["model", "draft"]


class RemoteRunner:
    """`start` is the one call that a step makes to every rank. No method but those of a RemoteStep waits."""

    def __init__(self, group: RankGroup, role: Role) -> None:
        self.group = group
        self._role = role
        self._ranks = range(group.size if role == "model" else 1)
        self._numbers = count()

    def start(self, batch: Batch) -> "RemoteStep":
        step = RemoteStep(self, next(self._numbers), batch)
        if batch != Batch():
            step.launches = [self.call(rank, "start", step.number, batch) for rank in self._ranks]
        return step

    def advance(self, step: "RemoteStep", verification: Batch) -> "RemoteStep":
        step = RemoteStep(self, next(self._numbers), verification)
        step.launches = [self.call(0, "advance", step.number, verification)]
        return step

    def sample(self, step: "RemoteStep", restrictions: Mapping[int, Restriction]) -> None:
        if step.launches:
            step.sampled = self.call(0, "sample", step.number, restrictions)

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        """A method of the rank's RankRunner."""
        return self.group.call(rank, "step", self._role, method, *arguments)


@dataclass
class RemoteStep:
    runner: RemoteRunner
    number: int
    batch: Batch
    launches: list[Future[Launch]] = field(default_factory=list)  # none for an empty batch
    sampled: Future[BatchResult | None] | None = None

    @property
    def is_routine(self) -> bool:
        return self._result is None

    def wait(self) -> BatchResult:
        return self._result or self.runner.group.results([self.runner.call(0, "wait", self.number)])[0]

    @cached_property
    def _result(self) -> BatchResult | None:
        """None while the device still has work. No later step may start before the ranks are known to agree."""
        if not self.sampled:
            return BatchResult()
        group = self.runner.group
        *launches, result = group.results([*self.launches, self.sampled], is_failure=_has_failed)
        if any(launch != launches[0] for launch in launches):
            raise group.fail(f"a step did not go the same way on all ranks: {launches}")
        return result


def _has_failed(reply: object) -> bool:
    return isinstance(reply, Launch) and (reply.has_failed or bool(reply.failed_slots))
