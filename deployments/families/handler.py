"""A repository's own handler.py, which takes one call at a time."""

import logging
import os
import time
from typing import TYPE_CHECKING

from deployments.families.base import COMMON_SETTINGS, Family
from deployments.protocol import HandlerCall, ModelInfo
from deployments.protocol.errors import LoadFailed, ModelyardError

if TYPE_CHECKING:
    from deployments.config import Limits, ModelSettings
    from deployments.planning.release import ModelRelease
    from deployments.serving.runs import Runs
    from deployments.worker.handler_runner import Handler

logger = logging.getLogger(__name__)

# The other settings of a model configure our engine, which a handler does not use.
SETTINGS = COMMON_SETTINGS | {"at_most_once"}


class HandlerModel(Family):
    name = "handler"
    interface = "handler"
    runs_own_code = True

    @classmethod
    def check_settings(cls, model: "ModelSettings") -> None:
        if key := model.first_set_beyond(SETTINGS):
            raise ValueError(f"'{key}' would have no effect on a handler, which runs its own code")

    @classmethod
    def concurrency(cls, model: "ModelSettings") -> int:
        return 1

    @classmethod
    def autoscaling_target(cls, model: "ModelSettings") -> float:
        return 2  # one call running and one waiting

    async def __init__(self, release: "ModelRelease") -> None:  # type: ignore[misc]
        from deployments.serving.memory import ModelMemoryReturn
        from deployments.serving.replica import Reporter, choose_device, choose_threads, start_replica

        model = release.settings

        def load() -> tuple["Handler", str]:
            # torch reads this when it is first imported, by us or by the handler.
            os.environ["OMP_NUM_THREADS"] = str(choose_threads(model, "cuda" if release.placement.gpus else "cpu"))
            from deployments.loading.files import fetch
            from deployments.worker.handler_runner import Handler

            device = choose_device(release)
            folder = fetch(model)  # first, since it explains a missing or gated repository better
            if release.problem:
                raise LoadFailed(release.problem)
            return Handler(folder), device

        self._name = release.name
        self._memory = ModelMemoryReturn()
        self._handler, device = await start_replica(release.name, load)
        self._reporter = Reporter(release, lambda: ModelInfo("handler", device=device), self._handler.load)
        logger.info("%s: ready", release.name)

    async def call(self, call: HandlerCall, limits: "Limits", runs: "Runs") -> tuple[bytes, float] | ModelyardError:
        """Returns JSON, and the seconds that the handler took."""
        began = 0.0

        def begin() -> None:
            nonlocal began
            runs.claim()
            began = time.monotonic()

        try:
            with self._memory.after_heavy_request(call.body):
                return await self._handler.call(call, limits, begin), time.monotonic() - began
        except ModelyardError as error:
            return error

    async def check_health(self) -> None:
        from deployments.serving.replica import exit_unhealthy

        if self._handler.is_overdue():
            exit_unhealthy(self._name, "a call has run for longer than limits.request_seconds")

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):  # Serve also calls this after a failed start
            self._reporter.close()
