"""The engine that batches continuously."""

from collections.abc import Collection

from deployments.engine.runner import ModelRunner
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Output, Sequence
from deployments.protocol import EngineLoad


class BatchedEngine:
    def __init__(self, scheduler: Scheduler, runner: ModelRunner, context: int, max_length: int) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.context = context  # the longest sequence that the model allows and the cache holds
        self.max_length = max_length  # the longest that can share a step with others

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)

    def step(self) -> list[Output]:
        batch = self.scheduler.schedule()
        result = self.runner.execute(batch)
        return self.scheduler.update(batch, result)

    def load(self) -> EngineLoad:
        scheduler, encoded = self.scheduler, self.runner.architecture.encoder_cache
        pages = scheduler.pages
        return EngineLoad(
            len(scheduler.waiting),
            len(scheduler.running),
            len(pages.holders),
            pages.total,
            encoded.hits,
            encoded.misses,
        )
