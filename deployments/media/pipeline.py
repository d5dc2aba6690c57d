"""The pipeline for all media: read the reference, download, look in the cache, decode, process."""

import asyncio
import hashlib
import logging
import math
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from cachetools import LRUCache

from deployments.config import MEGABYTE, ModelSettings, Settings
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
_KEPT_VERSIONS = 3  # of each model's processor: one that serves, one that failed and one that is loading


@dataclass(frozen=True)
class ModelVersion:
    """The version of a model that media are prepared for."""

    name: str
    settings: ModelSettings
    version: str = ""


class MediaPipeline:
    """Must be used from a single event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings.images, settings.limits)
        self._cache = MediaCache(settings.images.cache_mb * MEGABYTE)
        self._processors: defaultdict[str, LRUCache[str, asyncio.Task[Any]]] = defaultdict(
            lambda: LRUCache(_KEPT_VERSIONS)
        )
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

    def configure(self, settings: Settings) -> None:
        """Items that are under way finish with the old settings."""
        if (settings.images, settings.limits) != (self._settings.images, self._settings.limits):
            self._fetcher = Fetcher(settings.images, settings.limits)
            self._cache.reset(settings.images.cache_mb * MEGABYTE)  # what it holds may be beyond the new limits
        for name in self._processors.keys() - settings.models.keys():
            del self._processors[name]
        self._settings = settings

    async def warm(self, targets: list[ModelVersion]) -> None:
        for target in targets:
            try:
                await self._processor(target)
            except Unavailable as error:
                logger.error("%s", error)

    async def prepare(self, model: str | ModelVersion, sources: list[MediaSource]) -> list[Media]:
        """`model` may be a name in the settings."""
        if not sources:
            return []
        target = ModelVersion(model, self._settings.models[model]) if isinstance(model, str) else model
        self._check(target, sources)
        processor = MediaProcessor(await self._processor(target), self._settings.limits)
        for source in sources:
            if not processor.reads(source.kind):
                raise InvalidRequest(f"the model '{target.name}' does not read {source.kind}s")
        size, limit = 0, self._settings.limits.media_bytes

        async def prepare_one(index: int) -> Media:
            nonlocal size
            kind = sources[index].kind
            try:
                media = await self._prepare(target, processor, sources[index])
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
        for versions in self._processors.values():
            for loading in list(versions.values()):
                loading.cancel()
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def _check(self, target: ModelVersion, sources: list[MediaSource]) -> None:
        """The checks that need no download or decoding."""
        limits = self._settings.limits
        if not target.settings.traits.reads_media:
            raise InvalidRequest(f"the model '{target.name}' reads only text, and the request has an image or a video")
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

    async def _prepare(self, target: ModelVersion, processor: MediaProcessor, source: MediaSource) -> Media:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads["references"])
        references = source.reference if isinstance(source.reference, tuple) else (source.reference,)
        parts = await in_thread(lambda: [read_reference(reference) for reference in references])
        async with self._fetcher.contents(parts) as contents:
            item = await in_thread(self._identify, target, source, contents)
            work = partial(processor.process, item)
            return await self._cache.get(item.digest, partial(run_in_thread, self._threads[item.kind], work))

    def _identify(self, target: ModelVersion, source: MediaSource, contents: list[bytes]) -> Item:
        is_list = isinstance(source.reference, tuple)
        recipe = (
            target.settings.model_dump_json(include={"source", "revision", "tokenizer", "processor"}),
            target.version,  # a folder's files may change under the same settings
            (source.kind, source.fps, is_list, self._settings.limits.video_frames),
            [len(content) for content in contents],
        )
        digest = hashlib.sha256(repr(recipe).encode())
        for content in contents:
            digest.update(content)
        return Item(source.kind, digest.digest(), contents if is_list else contents[0], source.fps)

    async def _processor(self, target: ModelVersion) -> Any:
        """Loads a model's processor once, even if the first caller is cancelled.

        After a failure, the next call retries.
        """
        versions = self._processors[target.name]
        loading = versions.get(target.version)
        if loading is None or (loading.done() and loading.exception()):
            loading = versions[target.version] = asyncio.create_task(self._load(target))
        return await asyncio.shield(loading)

    async def _load(self, target: ModelVersion) -> Any:
        try:
            return await asyncio.to_thread(load_processor, target.settings)
        except LoadFailed as error:
            raise Unavailable(f"the processor of the model '{target.name}' failed to load: {error}") from error
