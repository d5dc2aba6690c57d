"""One replica of one model, without Ray: requests in, events out."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace

import torch
import transformers

from deployments.config import MEGABYTE, Limits, ModelSettings
from deployments.engine.core import EngineCore
from deployments.engine.tasks import layers_of
from deployments.loading.failures import explaining
from deployments.protocol import AdapterInfo, AdapterSource, EngineLoad, Event, Media, ModelInfo, Request, Span
from deployments.protocol.errors import Overloaded
from deployments.worker.adapter_cache import AdapterCache
from deployments.worker.adapter_loader import AdapterLoader
from deployments.worker.delivery import Delivery, Pacer
from deployments.worker.inputs import prepare
from deployments.worker.loader import LoadedModel, load
from deployments.worker.outputs import ChoiceDecoder
from deployments.worker.tuning import Tuning

logger = logging.getLogger(__name__)


class Worker:
    """The constructor blocks while the model downloads and loads. Under Serve, each request brings the `limits`."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        limits: Limits | None,
        device: str,
        *,
        gpu_share: float = 1.0,
        threads: int | None = None,
    ) -> None:
        self._name = name
        self._settings = settings
        self._open: Counter[object] = Counter()  # the prompts under way for each request; only a list has several
        if threads := threads or settings.threads:
            torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        started = time.monotonic()
        # A thread that has run torch keeps its OpenMP threads for life, and with two such sets the engine's go to
        # sleep between operators. So the model loads on a thread that then ends.
        with ThreadPoolExecutor(1) as loader, explaining("the model"):
            self.loaded = loaded = loader.submit(self._load, limits or Limits(), device, gpu_share).result()
        self._dtype = str(loaded.model.dtype).removeprefix("torch.")
        self._pacer = Pacer(loaded.device)
        self.core = EngineCore(loaded.engine)
        self._follow_progress()
        adapter_loader, room = self._adapter_loader()
        stated = int(settings.adapter_cache_mb * MEGABYTE)
        self._adapters = AdapterCache(adapter_loader, stated if room is None else min(stated, room))
        self._tuning = Tuning()
        if settings.compile and loaded.batched and not loaded.on_gpu:
            self._tuning.start(name, self.core, loaded.batched, loaded.unsaved, loaded.draft)
        info = self.info()
        seconds = time.monotonic() - started
        logger.info("Loaded %s in %.0f s: %s engine, %s on %s", name, seconds, info.engine, info.dtype, info.device)

    async def generate(self, request: Request, media: Sequence[Media] = ()) -> AsyncGenerator[list[Event], None]:
        # Refusing one prompt of a list that the ingress has admitted, or a resumed stream, would lose work under way.
        if not (request.list_id or request.progress) and len(self._open) >= self._settings.capacity:
            raise Overloaded(f"'{self._name}' has {self._settings.max_queue} requests waiting already (max_queue)")
        group = request.list_id or object()
        delivery = Delivery(request.stream, self._pacer, self.core.abort)
        self._open[group] += 1
        try:
            async with self._model_for(request) as model, AsyncExitStack() as stack:
                sequences, decoders = await asyncio.to_thread(prepare, self._name, model, request, media, group)
                stack.callback(self._abort_unfinished, decoders)  # before the adapter may be unloaded
                self.core.add(sequences, delivery.put)
                del sequences  # a traceback keeps this frame, and should not keep the pixels
                async for events in await stack.enter_async_context(aclosing(delivery.messages(decoders))):
                    yield events
        finally:
            self._open[group] -= 1
            if not self._open[group]:
                del self._open[group]

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[Span]:
        return await asyncio.to_thread(self.loaded.codec.tokenize, text, add_special_tokens)

    async def count_tokens(self, request: Request, media: Sequence[Media] = ()) -> int:
        async with self._model_for(request) as model:
            prompt = await asyncio.to_thread(model.codec.encode, request, media)
        return len(prompt.token_ids)

    def adapters(self) -> dict[AdapterSource, AdapterInfo]:
        """Those that are loading, are loaded, or failed when last tried. This and the next are for the event loop."""
        return self._adapters.describe()

    def keep_adapters(self, sources: Collection[AdapterSource]) -> None:
        """Unloads all others, each a few seconds after its last request."""
        self._adapters.keep(sources)

    def info(self) -> ModelInfo:
        batched = self.loaded.batched
        return ModelInfo(
            engine="batched" if batched else "generate",
            compiled=self._tuning.state(batched),
            fast_paths=tuple(batched.fast_paths if batched else ()),
            graph_sizes=tuple(batched.graph_sizes if batched else ()),
            device=self.loaded.device,
            dtype=self._dtype,
            max_context=self.loaded.decoding.context,
            defaults=self.loaded.decoding.effective_defaults,
            has_chat_template=self.loaded.codec.has_chat_template,
            calls_tools=self.loaded.codec.calls_tools,
            thinks=self.loaded.codec.thinks,
        )

    def load(self) -> EngineLoad:
        load = self.loaded.engine.load()
        return replace(load, waiting=load.waiting + self._adapters.waiting, adapter_loads=self._adapters.loads)

    def check_health(self) -> None:
        self.core.check_health()

    def close(self) -> None:
        self._tuning.close()
        self.core.close()

    @asynccontextmanager
    async def _model_for(self, request: Request) -> AsyncIterator[LoadedModel]:
        if request.adapter is None:
            yield self.loaded
        else:
            async with self._adapters.use(request.adapter) as adapter:
                yield adapter.model

    def _abort_unfinished(self, decoders: dict[int, ChoiceDecoder]) -> None:
        if unfinished := [sequence_id for sequence_id, decoder in decoders.items() if not decoder.finished]:
            self.core.abort(unfinished)

    # What follows differs in a ShardedWorker.

    def _load(self, limits: Limits, device: str, gpu_share: float) -> LoadedModel:
        return load(self._name, self._settings, limits, device, gpu_share)

    def _follow_progress(self) -> None:
        core = self.core
        for layer in layers_of(self.loaded.model):
            layer.register_forward_pre_hook(lambda *_: core.note_progress())

    def _adapter_loader(self) -> tuple[AdapterLoader, int | None]:
        """With the bytes that adapters may take on a GPU."""
        batched = self.loaded.batched
        return AdapterLoader(self.loaded, self.core), batched.adapter_bytes if batched else None
