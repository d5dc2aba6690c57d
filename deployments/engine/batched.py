"""The engine that batches continuously, with its runner in the same process."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from deployments.engine.device_errors import check_devices
from deployments.engine.executor import Executor
from deployments.engine.lora.adapter import Adapter
from deployments.engine.runner import ModelRunner
from deployments.engine.scheduler import Scheduler
from deployments.engine.self_check import SelfCheck
from deployments.engine.stepping import SteppingEngine
from deployments.protocol import EngineLoad

logger = logging.getLogger(__name__)


class BatchedEngine(SteppingEngine[ModelRunner]):
    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, check: SelfCheck, context: int, max_length: int
    ) -> None:
        super().__init__(scheduler, runner)
        self.check = check
        self.adapter_check: SelfCheck | None = None  # set once packed steps have passed it
        self.context = context  # the longest sequence that the model allows and the cache holds
        self.max_length = max_length  # the longest that can share a step with others
        self.graph_sizes: list[int] = []  # the numbers of rows that have a CUDA graph
        # What must be done before the first adapter is added. Each item is a piece of it, to run between two steps.
        self.adapter_setup: Iterator[None] = self._check_adapters()
        self.adapter_bytes: int | None = None  # on a GPU, the most that adapters may take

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

    def load(self) -> EngineLoad:
        encoded = self.runner.architecture.encoder_cache
        return replace(super().load(), media_hits=encoded.hits, media_misses=encoded.misses)

    def _check_adapters(self) -> Iterator[None]:
        try:
            check = self.check.with_adapter()
            check.verify(self.runner, self.runner.executor)
            self.adapter_check = check
        except Exception as error:
            logger.warning("Adapters run one request at a time, through transformers' generate: %r", error)
            check_devices(self.runner.architecture.devices)
        yield
