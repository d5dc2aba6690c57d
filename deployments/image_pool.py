"""The image pool: a CPU deployment that fetches, decodes and preprocesses images and video."""

import asyncio
import time

import ray

from deployments.config import Settings
from deployments.planning.machine import limit_spinning
from deployments.protocol import MediaSource, PreparedMedia
from deployments.protocol.errors import ModelyardError
from deployments.serving.logs import log_through_serve
from deployments.serving.metrics import PoolMetrics


class ImagePool:
    def __init__(self, settings: Settings) -> None:
        limit_spinning()
        from deployments.media.pipeline import MediaPipeline  # brings torch, which importers of this module do without

        log_through_serve()
        self._pipeline = MediaPipeline(settings)
        self._metrics = PoolMetrics()
        self._warming = asyncio.create_task(self._pipeline.warm())

    async def prepare(self, model: str, sources: list[MediaSource]) -> PreparedMedia | ModelyardError:
        start = time.monotonic()
        try:
            media = await self._pipeline.prepare(model, sources)
        except ModelyardError as error:
            return error
        self._metrics.record(model, time.monotonic() - start, self._pipeline.hits, self._pipeline.misses)
        return PreparedMedia(tuple(item.digest for item in media), await asyncio.to_thread(ray.put, media))

    async def __del__(self) -> None:
        if hasattr(self, "_warming"):  # Serve also calls this after a failed start
            self._warming.cancel()
            await self._pipeline.close()
