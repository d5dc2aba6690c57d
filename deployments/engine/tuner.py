"""Moves a running engine onto faster ways of computing a step. Each must first agree with the way it replaces."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Literal, TypeVar

from deployments.engine import self_check
from deployments.engine.core import Engine
from deployments.engine.runner import Runner

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Tuner:
    """Runs `tune` on a thread of its own. That returns whether the step is now compiled."""

    def __init__(self, name: str, engine: Engine, runner: Runner, tune: Callable[["Tuner"], bool]) -> None:
        self.state: Literal["pending", "ready", "off"] = "pending"
        self.runner = runner
        self.stopped = threading.Event()
        self._name = name
        self._engine = engine
        self._thread = threading.Thread(target=self._run, args=(tune,), name="tuner", daemon=True)
        self._thread.start()

    def between_steps(self, function: Callable[[], Result]) -> Result:
        future = self._engine.call(function)
        while not wait([future], timeout=1).done:
            self._engine.check_alive()
        return future.result()

    def adopt(self, what: str, **parts: Any) -> bool:
        """Gives the runner these attributes if the rehearsal comes out the same with them, and warns if not."""
        runner = self.runner
        before = {name: getattr(runner, name) for name in parts}
        expected = self.between_steps(lambda: self_check.packed_logits(runner))

        def attempt() -> None:
            vars(runner).update(parts)
            try:
                if not self_check.agree(self_check.packed_logits(runner), expected, runner.dtype):
                    raise ArithmeticError("its logits differ from those of the plain path")
            except Exception:
                vars(runner).update(before)
                raise

        try:
            self.between_steps(attempt)
        except Exception as error:
            self._warn(f"serving without {what}", error)
            return False
        return True

    def close(self) -> None:
        self.stopped.set()
        self._thread.join(timeout=10)

    def _run(self, tune: Callable[["Tuner"], bool]) -> None:
        started, ready = time.monotonic(), False
        try:
            ready = tune(self)
        except Exception as error:
            self._warn("serving without a compiled step", error)
        if ready:
            logger.info("%s: the compiled step is in use, after %.0f s", self._name, time.monotonic() - started)
        self.state = "ready" if ready else "off"

    def _warn(self, outcome: str, error: Exception) -> None:
        if not self.stopped.is_set():
            logger.warning("%s: %s: %s: %s", self._name, outcome, type(error).__name__, error)
