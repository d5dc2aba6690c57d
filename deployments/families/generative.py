"""The Serve class that the families which generate text share: Serve's side of a Worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from deployments.families.base import Family
from deployments.protocol import AdapterSource, Batch, Event, Media, PreparedMedia, Request, Span
from deployments.protocol.errors import ModelyardError, OtherVersion, ReplicaLost, Unavailable
from deployments.protocol.events import to_batch
from deployments.protocol.packed import Packed, pack, unpack

if TYPE_CHECKING:
    from deployments.config import ModelSettings
    from deployments.planning.release import ModelRelease
    from deployments.worker.worker import Worker

Prepared = dict[str, PreparedMedia]  # by the version of the model that they were prepared for
Reply = tuple[str, Batch]  # with the version that gave them


class GenerativeModel(Family):
    """Its methods return a ModelyardError rather than raise it: serving/remote.py says why."""

    interface = "generate"

    @classmethod
    def check_settings(cls, model: "ModelSettings") -> None:
        if model.processor and not cls.reads_media:
            raise ValueError(f"'processor' is for the vision family, and this model is {cls.name}")
        if model.tensor_parallel > 1 and cls.encoder_decoder:
            raise ValueError(f"'tensor_parallel' is for causal and vision models, and this one is {cls.name}")
        if model.at_most_once:
            raise ValueError("'at_most_once' is for the handler family; generating text has no side effects")
        if model.auto_truncate:
            raise ValueError("'auto_truncate' is for embedding models and classifiers; see `compat.truncate`")

    async def __init__(self, release: "ModelRelease") -> None:  # type: ignore[misc]
        from deployments.loading.imports import import_transformers
        from deployments.serving.memory import ModelMemoryReturn, lasting_imports
        from deployments.serving.posts import RankPost
        from deployments.serving.ranks import start_ranks
        from deployments.serving.replica import Reporter, choose_device, choose_threads, start_replica

        adapters = {name: adapter.source for name, adapter in release.adapters.items()}
        settings = release.settings.model_copy(update={"adapters": adapters})

        def load() -> tuple["Worker", Callable[[], list[RankPost]]]:
            with lasting_imports():
                import_transformers(settings, on_gpu=bool(release.placement.gpus))
                from deployments.worker.worker import Worker

            device = choose_device(release)
            share, threads = release.placement.gpus or 1.0, choose_threads(settings, device)
            return Worker(release.name, settings, None, device, gpu_share=share, threads=threads), list

        def load_on_ranks() -> tuple["Worker", Callable[[], list[RankPost]]]:
            ranks = start_ranks(release, settings)
            with lasting_imports():
                from deployments.worker.sharded import ShardedWorker

            worker = ShardedWorker(release.name, settings, None, ranks)
            locations = [rank.locate() for rank in ranks]
            return worker, lambda: list(map(RankPost, locations, worker.ranks()))

        self._name = release.name
        self._version = release.version
        self._memory = ModelMemoryReturn()
        self._worker, ranks = await start_replica(release.name, load_on_ranks if settings.tensor_parallel > 1 else load)
        self._reporter = Reporter(release, self._worker.info, self._worker.load, self._worker.adapters, ranks)

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Requests bring their adapter's source, so all that a release changes here is which ones are worth keeping."""
        self._worker.keep_adapters({AdapterSource(**fields) for fields in user_config["adapters"].values()})

    async def record_routing_stats(self) -> dict[str, Any]:
        """Serve calls it every few seconds, and passes the result on to serving/router.py."""
        return {"adapters": [source for source, info in self._worker.adapters().items() if info.state != "failed"]}

    async def stream(self, request: Request, prepared: Prepared) -> AsyncGenerator[Reply | ModelyardError, None]:
        try:
            with self._memory.after_heavy_request(request.prompt):
                async with aclosing(self._generate(request, prepared)) as batches:
                    async for events in batches:
                        yield self._version, to_batch(events)
        except ModelyardError as error:
            yield error

    async def complete(self, request: Request, prepared: Prepared) -> Reply | ModelyardError:
        try:
            with self._memory.after_heavy_request(request.prompt):
                async with aclosing(self._generate(request, prepared)) as batches:
                    return self._version, to_batch([event async for events in batches for event in events])
        except ModelyardError as error:
            return error

    async def tokenize(self, text: str, add_special_tokens: bool) -> Packed[list[Span]] | ModelyardError:
        try:
            with self._memory.after_request():
                return pack(await self._worker.tokenize(text, add_special_tokens))
        except ModelyardError as error:
            return error

    async def count_tokens(self, request: Request, prepared: Prepared) -> int | ModelyardError:
        media: list[Media] = []
        try:
            with self._memory.after_heavy_request(request.prompt):
                media = await self._take_media(request, prepared)
                return await self._worker.count_tokens(_unpacked(request), media)
        except ModelyardError as error:
            return error
        finally:
            media.clear()  # for the reason given in PreparedMedia.close

    async def check_health(self) -> None:
        from deployments.serving.replica import exit_unhealthy

        try:
            self._worker.check_health()
        except Exception as error:
            exit_unhealthy(self._name, error)

    async def _generate(self, request: Request, prepared: Prepared) -> AsyncGenerator[list[Event], None]:
        media = await self._take_media(request, prepared)
        try:
            async with aclosing(self._worker.generate(_unpacked(request), media)) as batches:
                async for events in batches:
                    yield events
        except Unavailable:
            await self.check_health()
            raise
        finally:
            media.clear()  # for the reason given in PreparedMedia.close

    async def _take_media(self, request: Request, prepared: Prepared) -> list[Media]:
        """Refuses a request that was begun by, or prepared for, another version."""
        try:
            if request.progress and request.progress.version != self._version:
                raise ReplicaLost.of(self._name)
            if not prepared:
                return []
            if self._version not in prepared:
                raise OtherVersion("the media were prepared for another version of the model")
            if prepared[self._version].media is None:
                raise Unavailable("the request was cancelled on its way to the model")
            return await prepared[self._version].media
        finally:
            for each in prepared.values():
                each.close()

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):  # Serve also calls this after a failed start
            self._reporter.close()
            await asyncio.to_thread(self._worker.close)


def _unpacked(request: Request) -> Request:
    return replace(request, prompt=unpack(request.prompt))
