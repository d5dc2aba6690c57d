"""The image pool: a CPU deployment that fetches, decodes and preprocesses images and video."""

import asyncio
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from deployments.planning.machine import limit_spinning
from deployments.planning.release import ModelRelease, Release
from deployments.protocol import MediaSource, PreparedMedia
from deployments.protocol.errors import ModelyardError
from deployments.protocol.packed import unpack
from deployments.serving.logs import log_through_serve
from deployments.serving.memory import MemoryReturn, lasting_imports
from deployments.serving.metrics import PoolMetrics
from deployments.serving.ports import listen_where_ray_does

if TYPE_CHECKING:
    from deployments.media.pipeline import ModelVersion


class ImagePool:
    def __init__(self, release: Release) -> None:
        limit_spinning()
        with lasting_imports():  # of torch, which importers of this module do without
            from deployments.media.pipeline import MediaPipeline

        log_through_serve()
        listen_where_ray_does()
        self._pipeline = MediaPipeline(release.settings)
        self._metrics = PoolMetrics()
        self._memory = MemoryReturn()
        self._warming: asyncio.Task[None] | None = None

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls it after the constructor, and for each later release."""
        release = Release.model_validate(user_config)
        self._pipeline.configure(release.settings)
        versions = [_version(model) for model in release.models.values() if model.settings.traits.reads_media]
        self._warming = asyncio.create_task(self._pipeline.warm(versions))

    async def prepare(self, model: ModelRelease, sources: list[MediaSource]) -> PreparedMedia | ModelyardError:
        start = time.monotonic()
        try:
            with self._memory.after_request():
                sources = [replace(source, reference=unpack(source.reference)) for source in sources]
                media = await self._pipeline.prepare(_version(model), sources)
        except ModelyardError as error:
            return error
        self._metrics.record(model.name, time.monotonic() - start, self._pipeline.hits, self._pipeline.misses)
        return PreparedMedia(tuple(item.digest for item in media), await asyncio.to_thread(ray.put, media))

    async def __del__(self) -> None:
        if warming := getattr(self, "_warming", None):  # Serve also calls this after a failed start
            warming.cancel()
            await self._pipeline.close()


def _version(model: ModelRelease) -> "ModelVersion":
    from deployments.media.pipeline import ModelVersion

    return ModelVersion(model.name, model.settings, model.version)
