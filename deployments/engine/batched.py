"""The engine that batches continuously."""

import logging
from collections.abc import Collection, Iterator

from deployments.engine.device_errors import check_devices
from deployments.engine.executor import Executor
from deployments.engine.lora.adapter import Adapter
from deployments.engine.runner import ModelRunner
from deployments.engine.scheduler import Scheduler
from deployments.engine.self_check import SelfCheck
from deployments.engine.sequence import Output, Sequence
from deployments.engine.step import Step
from deployments.protocol import EngineLoad
from deployments.protocol.status import FastPath

logger = logging.getLogger(__name__)


class BatchedEngine:
    """With the fast path "overlap", the host prepares a step while the device still computes the one before."""

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, check: SelfCheck, context: int, max_length: int
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.check = check
        self.adapter_check: SelfCheck | None = None  # set once packed steps have passed it
        self.context = context  # the longest sequence that the model allows and the cache holds
        self.max_length = max_length  # the longest that can share a step with others
        self.fast_paths: list[FastPath] = []  # those in use
        self.graph_sizes: list[int] = []  # the numbers of rows that have a CUDA graph
        # What must be done before the first adapter is added. Each item is a piece of it, to run between two steps.
        self.adapter_setup: Iterator[None] = self._check_adapters()
        self.adapter_bytes: int | None = None  # on a GPU, the most that adapters may take
        self._in_flight: Step | None = None

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)

    def prepare_for_adapters(self) -> bool:
        """Does the next piece of `adapter_setup`, and tells whether there was one."""
        return any(True for _ in self.adapter_setup)

    def add_adapter(self, adapter: Adapter) -> None:
        self.runner.architecture.adapters.add(adapter)

    def remove_adapter(self, adapter: Adapter) -> None:
        self.runner.architecture.adapters.remove(adapter.id)

    def verify(self, executor: Executor) -> None:
        """Raises unless the executor is right for all that the engine now batches."""
        for check in filter(None, (self.check, self.adapter_check)):
            check.verify(self.runner, executor)

    def step(self) -> list[Output]:
        step = self.runner.start(self.scheduler.schedule())
        outputs = self._finish()  # of the step before, whose tokens decide what a grammar allows in this one
        self.runner.sample(step, self.scheduler.restrictions(step.batch))
        self._in_flight = step
        return outputs if "overlap" in self.fast_paths and step.is_routine else outputs + self._finish()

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
            drafted_tokens=scheduler.num_drafted,
            accepted_tokens=scheduler.num_accepted,
        )

    def _check_adapters(self) -> Iterator[None]:
        try:
            check = self.check.with_adapter()
            check.verify(self.runner, self.runner.executor)
            self.adapter_check = check
        except Exception as error:
            logger.warning("Adapters run one request at a time, through transformers' generate: %r", error)
            check_devices(self.runner.architecture.devices)
        yield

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
