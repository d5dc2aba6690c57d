"""A repository's own handler.py, which takes one call at a time."""

import logging
import os
from typing import TYPE_CHECKING

from deployments.families.base import Family
from deployments.protocol import HandlerCall, ModelInfo
from deployments.protocol.errors import LoadFailed, ModelyardError

if TYPE_CHECKING:
    from deployments.config import ModelSettings, Settings
    from deployments.worker.handler_runner import Handler

logger = logging.getLogger(__name__)

# The other settings of a model configure our engine, which a handler does not use.
SETTINGS = frozenset(
    {"family", "source", "revision", "trust_remote_code", "compile", "max_queue"}
    | {"gpus", "cpus", "threads", "accelerator_type", "autoscaling"}
)


class HandlerModel(Family):
    name = "handler"
    runs_own_code = True

    @classmethod
    def check_settings(cls, model: "ModelSettings") -> None:
        for key, field in type(model).model_fields.items():
            if key not in SETTINGS and getattr(model, key) != field.default:
                raise ValueError(f"'{key}' would have no effect on a handler, which runs its own code")

    @classmethod
    def concurrency(cls, model: "ModelSettings") -> int:
        return 1

    @classmethod
    def autoscaling_target(cls, model: "ModelSettings") -> float:
        return 2  # one call running and one waiting

    async def __init__(self, name: str, settings: "Settings", gpus: float, problem: str | None) -> None:  # type: ignore[misc]
        """`problem` is why the builder could not read the repository's requirements, if it could not."""
        from deployments.serving.monitor import post_info
        from deployments.serving.replica import choose_device, choose_threads, start_replica

        model = settings.models[name]

        def load() -> tuple["Handler", str]:
            # torch reads this when it is first imported, by us or by the handler.
            os.environ["OMP_NUM_THREADS"] = str(choose_threads(model, "cuda" if gpus else "cpu"))
            from deployments.loading.files import fetch
            from deployments.worker.handler_runner import Handler

            device = choose_device(name, settings, gpus)
            folder = fetch(model)  # first, since it explains a missing or gated repository better
            if problem:
                raise LoadFailed(problem)
            return Handler(folder, settings.limits), device

        self._handler, device = await start_replica(name, load)
        post_info(ModelInfo("handler", device=device))
        logger.info("%s: ready", name)

    async def call(self, call: HandlerCall) -> bytes | ModelyardError:
        try:
            return await self._handler.call(call)
        except ModelyardError as error:
            return error

    def __del__(self) -> None:
        from deployments.serving.monitor import withdraw_info

        if hasattr(self, "_handler"):
            withdraw_info()
