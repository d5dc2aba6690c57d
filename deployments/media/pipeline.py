"""The pipeline for all media: read the reference, download, look in the cache, decode, process."""

import asyncio
import hashlib
import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from deployments.config import MEGABYTE, Settings
from deployments.loading.tokenizers import load_processor
from deployments.media.cache import MediaCache, size_of
from deployments.media.fetch import Fetcher
from deployments.media.processor import Item, MediaProcessor
from deployments.media.references import read_reference
from deployments.media.tasks import gather, run_in_thread
from deployments.protocol import Media, MediaSource
from deployments.protocol.errors import InvalidRequest, LoadFailed, Unavailable

logger = logging.getLogger(__name__)

_ITEMS_AT_ONCE = 4  # per request, so that a request with many images does not hold up the others


class MediaPipeline:
    """Must be used from a single event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings.images, settings.limits)
        self._cache = MediaCache(settings.images.cache_mb * MEGABYTE)
        self._processors: dict[str, asyncio.Task[MediaProcessor]] = {}
        # A thread decodes one item at a time, so these counts also bound the memory for pixels. Each kind of work has
        # its own threads: no image waits behind a long video, and no cached one behind a large one.
        width = max(2, math.ceil(settings.images.cpus or min(4, os.cpu_count() or 1)))
        self._threads = {work: ThreadPoolExecutor(width, f"media-{work}") for work in ("references", "image", "video")}

    @property
    def hits(self) -> int:
        return self._cache.hits

    @property
    def misses(self) -> int:
        return self._cache.misses

    async def warm(self) -> None:
        for name, model in self._settings.models.items():
            if model.traits.reads_media:
                try:
                    await self._processor(name)
                except Unavailable as error:
                    logger.error("%s", error)

    async def prepare(self, model: str, sources: list[MediaSource]) -> list[Media]:
        if not sources:
            return []
        self._check(model, sources)
        processor = await self._processor(model)
        for source in sources:
            if not processor.reads(source.kind):
                raise InvalidRequest(f"the model '{model}' does not read {source.kind}s")
        size, limit = 0, self._settings.limits.media_bytes

        async def prepare_one(index: int) -> Media:
            nonlocal size
            kind = sources[index].kind
            try:
                media = await self._prepare(model, processor, sources[index])
            except InvalidRequest as error:
                number = 1 + sum(earlier.kind == kind for earlier in sources[:index])
                raise InvalidRequest(f"{kind} {number}: {error}") from error
            size += size_of(media)
            if size > limit:
                raise InvalidRequest(
                    f"once processed, the images and videos are over {limit} bytes (limits.media_bytes)"
                )
            return media

        return await gather(prepare_one, range(len(sources)), _ITEMS_AT_ONCE)

    async def close(self) -> None:
        self._fetcher.close()
        for loading in self._processors.values():
            loading.cancel()
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def _check(self, model: str, sources: list[MediaSource]) -> None:
        """The checks that need no download or decoding."""
        limits = self._settings.limits
        if not self._settings.models[model].traits.reads_media:
            raise InvalidRequest(f"the model '{model}' reads only text, and the request has an image or a video")
        if len(sources) > limits.images:
            raise InvalidRequest(f"{len(sources)} images and videos are more than {limits.images} (limits.images)")
        for source in sources:
            if source.fps is not None and not 0 < source.fps < math.inf:
                raise InvalidRequest("a video's fps must be a positive number", "fps")
            if isinstance(source.reference, tuple):
                frames = len(source.reference)
                if source.kind != "video" or not frames:
                    raise InvalidRequest("only a video can be a list of frames, and it needs at least one")
                if frames > limits.video_frames:
                    raise InvalidRequest(f"{frames} frames are more than {limits.video_frames} (limits.video_frames)")

    async def _prepare(self, model: str, processor: MediaProcessor, source: MediaSource) -> Media:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads["references"])
        references = source.reference if isinstance(source.reference, tuple) else (source.reference,)
        parts = await in_thread(lambda: [read_reference(reference) for reference in references])
        async with self._fetcher.contents(parts) as contents:
            item = await in_thread(self._identify, model, source, contents)
            work = partial(processor.process, item)
            return await self._cache.get(item.digest, partial(run_in_thread, self._threads[item.kind], work))

    def _identify(self, model: str, source: MediaSource, contents: list[bytes]) -> Item:
        settings = self._settings.models[model]
        is_list = isinstance(source.reference, tuple)
        recipe = (
            settings.model_dump_json(include={"source", "revision", "tokenizer", "processor"}),
            (source.kind, source.fps, is_list, self._settings.limits.video_frames),
            [len(content) for content in contents],
        )
        digest = hashlib.sha256(repr(recipe).encode())
        for content in contents:
            digest.update(content)
        return Item(source.kind, digest.digest(), contents if is_list else contents[0], source.fps)

    async def _processor(self, model: str) -> MediaProcessor:
        """Loads a model's processor once, even if the first caller is cancelled.

        After a failure, the next call retries.
        """
        loading = self._processors.get(model)
        if loading is None or (loading.done() and loading.exception()):
            loading = self._processors[model] = asyncio.create_task(self._load(model))
        return await asyncio.shield(loading)

    async def _load(self, model: str) -> MediaProcessor:
        try:
            processor = await asyncio.to_thread(load_processor, self._settings.models[model])
        except LoadFailed as error:
            raise Unavailable(f"the processor of the model '{model}' failed to load: {error}") from error
        return MediaProcessor(processor, self._settings.limits)
