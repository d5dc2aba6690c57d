"""The worker of a tensor-parallel replica. It has the text and the scheduler, and its ranks have the weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from deployments.config import Limits, ModelSettings
from deployments.engine.lora.adapter import Adapter
from deployments.engine.parallel.engine import ShardedEngine
from deployments.engine.parallel.group import RankGroup, RankProcess
from deployments.engine.parallel.remote_runner import RemoteRunner
from deployments.engine.scheduler import Scheduler
from deployments.engine.speculation.draft_model import DraftModel
from deployments.engine.tasks import layer_costs
from deployments.loading.chat_template import read_chat_template
from deployments.loading.configs import check_family
from deployments.loading.draft import check_same_vocabulary, draft_settings
from deployments.loading.files import base_folder, descriptions
from deployments.loading.lora.base import LoraBase
from deployments.loading.lora.layers import LayerRef, LoraUpdate
from deployments.loading.model import context_length
from deployments.loading.sharding.checks import check_shardable
from deployments.loading.tokenizers import load_tokenizer
from deployments.loading.weightless import weightless_model
from deployments.protocol import ModelInfo
from deployments.protocol.errors import LoadFailed
from deployments.protocol.status import RankInfo
from deployments.worker.adapter_loader import AdapterLoader, on_own_thread
from deployments.worker.loader import LoadedModel, with_context
from deployments.worker.model_text import load_text
from deployments.worker.rank import RankEngine, RankModel
from deployments.worker.worker import Worker


class ShardedWorker(Worker):
    """It ends the ranks' processes when it closes, or fails to start."""

    def __init__(self, name: str, settings: ModelSettings, limits: Limits | None, ranks: Sequence[RankProcess]) -> None:
        self.group = RankGroup(name, ranks)
        try:
            super().__init__(name, settings, limits, "cpu", threads=1)  # its own process computes next to nothing
        except BaseException:
            self.group.close()
            raise

    def info(self) -> ModelInfo:
        """A fast path counts once all ranks have it."""
        first, *others = pulses = self.group.pulses
        states = {pulse.compiled for pulse in pulses}
        return replace(
            super().info(),
            engine="batched",
            compiled="pending" if "pending" in states else "off" if "off" in states else "ready",
            fast_paths=tuple(path for path in first.fast_paths if all(path in each.fast_paths for each in others)),
            graph_sizes=first.graph_sizes,
        )

    def ranks(self) -> list[RankInfo]:
        return [pulse.info for pulse in self.group.pulses]

    def check_health(self) -> None:
        self.group.check_health()
        super().check_health()

    def close(self) -> None:
        super().close()
        self.group.close()

    def _load(self, limits: Limits, device: str, gpu_share: float) -> LoadedModel:
        name, settings, group = self._name, self._settings, self.group
        template = settings.chat_template and read_chat_template(settings.chat_template)
        described = descriptions(settings.source, settings.revision, settings.trust_remote_code)
        check_family(base_folder(described, settings.trust_remote_code), settings)
        check_shardable(described, settings)

        parts: list[RankModel] = group.call_all("load")
        first = parts[0]
        if len(kinds := {f"{part.dtype} on {part.device}" for part in parts}) > 1:
            raise LoadFailed(f"the ranks differ ({', '.join(sorted(kinds))}); set `accelerator_type` or `dtype`")
        model = weightless_model(first.config, settings).to(first.dtype)
        model.generation_config = first.generation_config
        text = load_text(model, settings, limits, template, context_length(model, settings.max_context))
        if settings.draft:
            check_same_vocabulary(text.tokenizer, load_tokenizer(draft_settings(settings)))

        vocab_size = text.decoding.vocab_size
        engines: list[RankEngine] = group.call_all(
            "start", first.rendezvous, text.decoding.context, vocab_size, layer_costs(model)
        )
        smallest = min(engines, key=lambda each: each.scheduler.pages.total)
        self._engine = ShardedEngine(self._with_draft(smallest.scheduler, engines[0], vocab_size), group, model)
        self._room_for_adapters = smallest.adapter_bytes
        group.begin_serving()
        if smallest.on_gpu:
            self._engine.check_same_paths()
            self._engine.fast_paths += group.pulses[0].fast_paths
        while settings.adapters and self._engine.prepare_for_adapters():
            pass
        return LoadedModel(
            **vars(with_context(name, text, smallest.max_length)),
            model=model,
            device=first.device,
            reads_media=settings.traits.reads_media,
            engine=self._engine,
            on_gpu=smallest.on_gpu,
            lora_base=LoraBase(model, settings, self._engine.whole_weight),
        )

    def _follow_progress(self) -> None:
        self.group.on_progress = self.core.note_progress

    def _adapter_loader(self) -> tuple[AdapterLoader, int | None]:
        return _ShardedAdapterLoader(self.loaded, self.core), self._room_for_adapters

    def _with_draft(self, scheduler: Scheduler, first: RankEngine, vocab_size: int) -> Scheduler:
        if first.draft and scheduler.speculator:
            drafter = DraftModel(RemoteRunner(self.group, "draft"), first.draft, vocab_size)
            scheduler.speculator = replace(scheduler.speculator, drafter=drafter)
        return scheduler


class _ShardedAdapterLoader(AdapterLoader):
    async def _prepare(self, updates: dict[LayerRef, LoraUpdate]) -> tuple[Adapter, bool]:
        engine: Any = self._base.engine
        while await self._between_steps(engine.prepare_for_adapters):
            pass
        if not await self._between_steps(engine.takes_adapters):
            raise LoadFailed("tensor_parallel needs adapters that can be batched, and this model's cannot")
        await on_own_thread(partial(engine.send_adapter, adapter := Adapter(updates)))
        return Adapter({}, adapter.id), True  # only the ranks keep its weights
