"""Moves a running engine onto faster ways of computing a step. Each must first pass the self-check."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Literal, TypeVar

from deployments.engine.attention.backend import AttentionBackend
from deployments.engine.batched import BatchedEngine
from deployments.engine.core import EngineCore
from deployments.engine.executor import EagerExecutor, Executor
from deployments.engine.lora.backend import LoraBackend
from deployments.protocol.status import FastPath

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Tuner:
    """Runs `tune` on a thread of its own. That returns whether the step is now compiled."""

    def __init__(self, name: str, core: EngineCore, engine: BatchedEngine, tune: Callable[["Tuner"], bool]) -> None:
        self.state: Literal["pending", "ready", "off"] = "pending"
        self.runner = engine.runner
        self.check = engine.check
        self._verify = engine.verify
        self._fast_paths = engine.fast_paths
        self.stopped = threading.Event()
        self.may_serve = threading.Event()  # set once tuning is over, or has come to something slow
        self._name = name
        self._core = core
        self._thread = threading.Thread(target=self._run, args=(tune,), name="tuner", daemon=True)
        self._thread.start()

    def between_steps(self, function: Callable[[], Result]) -> Result:
        future = self._core.call(function)
        while not wait([future], timeout=1).done:
            self._core.check_alive()
        return future.result()

    def adopt_backend(self, path: FastPath, backend: type[AttentionBackend], lora: type[LoraBackend]) -> bool:
        runner = self.runner
        if reason := backend.unsupported(runner.spec):
            self.warn(f"serving without {backend.description}: {reason}")
            return False
        return self.adopt([path], backend.description, EagerExecutor(runner.architecture, runner.cache, backend, lora))

    def adopt(self, paths: list[FastPath], description: str, executor: Executor) -> bool:
        """Gives the runner this executor if it passes the self-check, and warns if not."""

        def attempt() -> None:
            self._verify(executor)
            self.runner.executor = executor
            self._fast_paths.extend(paths)

        try:
            self.between_steps(attempt)
        except Exception as error:
            self.warn(f"serving without {description}: {type(error).__name__}: {error}")
            return False
        return True

    def warn(self, message: str) -> None:
        if not self.stopped.is_set():
            logger.warning("%s: %s", self._name, message)

    def close(self) -> None:
        self.stopped.set()
        self._thread.join(timeout=10)

    def _run(self, tune: Callable[["Tuner"], bool]) -> None:
        started, ready = time.monotonic(), False
        try:
            ready = tune(self)
        except Exception as error:
            self.warn(f"serving without a compiled step: {type(error).__name__}: {error}")
        if ready:
            logger.info("%s: the compiled step is in use, after %.0f s", self._name, time.monotonic() - started)
        self.state = "ready" if ready else "off"
        self.may_serve.set()
