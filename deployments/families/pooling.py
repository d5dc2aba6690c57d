"""The Serve class that embedding models and classifiers share: Serve's side of a PoolingWorker."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

from deployments.families.base import COMMON_SETTINGS, Family
from deployments.protocol import PoolingRequest, PoolingResult
from deployments.protocol.errors import ModelyardError, Unavailable
from deployments.protocol.packed import unpack

if TYPE_CHECKING:
    from deployments.config import ModelSettings
    from deployments.planning.release import ModelRelease
    from deployments.worker.pooling import PoolingWorker

SETTINGS = COMMON_SETTINGS | {
    "tokenizer",
    "dtype",
    "quantize",
    "max_batch",
    "max_context",
    "step_tokens",
    "auto_truncate",
}


class PoolingModel(Family):
    pools = True

    @classmethod
    def check_settings(cls, model: "ModelSettings") -> None:
        if key := model.first_set_beyond(SETTINGS):
            advice = "; to cut long texts, set `auto_truncate: true`" if model.compat.truncate else ""
            raise ValueError(f"'{key}' would have no effect on the {cls.name} family, which generates no text{advice}")

    async def __init__(self, release: "ModelRelease") -> None:  # type: ignore[misc]
        from deployments.loading.imports import import_transformers
        from deployments.serving.memory import ModelMemoryReturn, lasting_imports
        from deployments.serving.replica import Reporter, choose_device, choose_threads, start_replica

        def load() -> "PoolingWorker":
            with lasting_imports():
                import_transformers(release.settings, on_gpu=bool(release.placement.gpus))
                from deployments.worker.pooling import PoolingWorker

            device = choose_device(release)
            share, threads = release.placement.gpus or 1.0, choose_threads(release.settings, device)
            return PoolingWorker(release.name, release.settings, device, gpu_share=share, threads=threads)

        self._name = release.name
        self._memory = ModelMemoryReturn()
        self._worker = await start_replica(release.name, load)
        self._reporter = Reporter(release, self._worker.info, self._worker.load)

    async def pool(self, request: PoolingRequest) -> PoolingResult | ModelyardError:
        """Returns a ModelyardError rather than raise it: serving/remote.py says why."""
        try:
            with self._memory.after_heavy_request(request.inputs):
                return await self._worker.pool(replace(request, inputs=unpack(request.inputs)))
        except ModelyardError as error:
            if isinstance(error, Unavailable):
                await self.check_health()
            return error

    async def check_health(self) -> None:
        from deployments.serving.replica import exit_unhealthy

        try:
            self._worker.check_health()
        except Exception as error:
            exit_unhealthy(self._name, error)

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):  # Serve also calls this after a failed start
            self._reporter.close()
            await asyncio.to_thread(self._worker.close)
