"""One process of a tensor-parallel replica: a part of the model, and a runner that follows the scheduler's calls."""

import copy
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import psutil
import torch
import transformers

from deployments.config import MEGABYTE, Limits, ModelSettings
from deployments.engine.batched import BatchedEngine
from deployments.engine.core import EngineCore
from deployments.engine.cpu.packing import stored_bytes
from deployments.engine.cuda.device import gpu_for
from deployments.engine.failures import Unbatchable
from deployments.engine.lora.adapter import Adapter
from deployments.engine.parallel import collectives
from deployments.engine.parallel.gpu import RankGpu
from deployments.engine.parallel.group import Pulse
from deployments.engine.parallel.layers import add_collectives, check_sums
from deployments.engine.parallel.rank_runner import RankRunner
from deployments.engine.parallel.remote_runner import Role
from deployments.engine.scheduler import Scheduler
from deployments.engine.speculation.draft_model import DraftSpec
from deployments.engine.speculation.setup import describe_draft
from deployments.engine.startup import start_batched_engine, step_tokens
from deployments.engine.tasks import charge_for_layers, layers_of
from deployments.loading.failures import describe, explaining
from deployments.loading.lora.layers import LoraUpdate, adaptable_layers
from deployments.loading.sharding.cuts import Shard
from deployments.protocol.errors import LoadFailed
from deployments.protocol.status import RankInfo
from deployments.worker.adapter_loader import on_devices
from deployments.worker.loader import architecture_of, load_draft, load_weights
from deployments.worker.tuning import Tuning

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankModel:
    """What a rank has loaded."""

    config: Any
    generation_config: Any
    dtype: torch.dtype
    device: str
    rendezvous: collectives.Address  # from the first rank


@dataclass(frozen=True)
class RankEngine:
    """What a rank has room for."""

    scheduler: Scheduler  # one that suits its cache, and has never run
    max_length: int
    adapter_bytes: int | None
    on_gpu: bool
    draft: DraftSpec | None  # from the first rank, which runs the draft model alone


class Rank:
    """Call `load`, then `start`, and then any of the others. `pulse` is for any thread, at any time."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        shard: Shard,
        host: str,
        device: str,
        threads: int,
        folder: str | None = None,
    ) -> None:
        """`host` is the address at which the other ranks reach this one. It may leave a file in `folder`."""
        self._folder = folder
        self._name = f"{name}, rank {shard.rank}"
        self._settings = settings
        self._shard = shard
        self._host = host
        self._device = device
        self._tuning = Tuning()
        self._core: EngineCore | None = None
        self._runners: dict[Role, RankRunner] = {}
        self._adapters: dict[int, Adapter] = {}  # by id
        self._layers_run = 0
        self._compiled: Literal["pending", "ready", "off"] = "pending"
        self._weight_bytes = 0
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()

    def load(self) -> RankModel:
        """Needs no other rank, so a slow download on one node makes no collective time out."""
        _on_passing_thread(self._load)
        self._rendezvous = None if self._shard.rank else collectives.Rendezvous(self._host, self._folder)
        model, address = self._model, self._rendezvous.address if self._rendezvous else ""
        return RankModel(model.config, model.generation_config, model.dtype, self._device, address)

    def start(
        self, rendezvous: collectives.Address, context: int, vocab_size: int, layer_costs: list[float]
    ) -> RankEngine:
        """All ranks must call it at once."""
        collectives.join(self._shard, rendezvous, self._host, self._device)
        _on_passing_thread(partial(self._start_engine, context, vocab_size, layer_costs))
        engine, draft, on_gpu = self._engine, self._draft.batched if self._draft else None, bool(self._gpu)
        overlaps = "overlap" in engine.fast_paths
        runner = partial(RankRunner, samples=not self._shard.rank, overlaps=overlaps)
        self._runners["model"] = runner(engine.runner, is_shared=True)
        if draft:
            self._runners["draft"] = runner(draft.runner, is_shared=False)
        for layer in layers_of(self._model):
            layer.register_forward_pre_hook(self._note_layer)
        scheduler = copy.deepcopy(engine.scheduler)  # before another thread may use it
        self._core = EngineCore(engine)  # for its thread alone: this engine's own scheduler gets no sequence
        if self._settings.compile and not on_gpu:
            self._tuning.start(self._name, self._core, engine, self._unsaved, self._draft)
        self._on_engine_thread(self._note_tuning)
        described = describe_draft(draft, self._model, on_gpu) if draft else None
        return RankEngine(scheduler, engine.max_length, engine.adapter_bytes, on_gpu, described)

    def step(self, role: Role, method: str, *arguments: Any) -> Any:
        """Calls a method of RankRunner."""
        return self._on_engine_thread(getattr(self._runners[role], method), *arguments)

    def prepare_for_adapters(self) -> bool:
        return self._on_engine_thread(self._engine.prepare_for_adapters)

    def takes_adapters(self) -> bool:
        return bool(self._engine.adapter_check)

    def receive_adapter(self, adapter_id: int, parts: dict[str, LoraUpdate]) -> str | None:
        """`parts` go by the names of their layers. Returns why it failed, since raising would end the replica."""

        def receive() -> None:
            updates = {self._layers[name]: update for name, update in parts.items()}
            updates |= self._engine.runner.architecture.derive_updates(updates)
            self._adapters[adapter_id] = Adapter(on_devices(updates), adapter_id)

        try:
            self._on_engine_thread(receive)
        except Exception as error:
            return describe(error)
        return None

    def discard_adapter(self, adapter_id: int) -> None:
        """One that was never added."""
        self._adapters.pop(adapter_id, None)

    def add_adapter(self, adapter_id: int) -> None:
        self._on_engine_thread(self._engine.add_adapter, self._adapters[adapter_id])

    def remove_adapter(self, adapter_id: int) -> None:
        self._on_engine_thread(self._engine.remove_adapter, self._adapters.pop(adapter_id))

    def weight(self, layer: str, kind: str) -> torch.Tensor:
        return self._on_engine_thread(lambda: getattr(self._layers[layer].layer, kind).detach().to("cpu", copy=True))

    def pulse(self) -> Pulse:
        """Memory is rounded, since the replica posts its state whenever that changes."""
        process = psutil.Process()
        memory = os.getpid(), process.memory_info().rss // MEGABYTE * MEGABYTE, torch.cuda.memory_reserved()
        if not self._core:
            return Pulse(RankInfo(*memory))
        self._core.check_alive()
        engine = self._engine
        runner, pages = engine.runner, engine.scheduler.pages
        if self._compiled != self._tuning.state(engine):
            self._core.call(self._note_tuning)
        return Pulse(
            RankInfo(*memory, self._weight_bytes, pages.total * pages.size * runner.spec.token_bytes.total()),
            self._layers_run + collectives.traffic.collectives,
            self._compiled,
            tuple(engine.fast_paths),
            tuple(engine.graph_sizes),
            runner.architecture.encoder_cache.hits,
            runner.architecture.encoder_cache.misses,
        )

    def close(self) -> None:
        """For a process that goes on. Ending the process is enough otherwise."""
        self._tuning.close()
        if self._core:
            self._core.close()
        collectives.leave()

    def _load(self) -> None:
        logger.info("Loading %s on %s", self._name, self._device)
        settings, device = self._settings, self._device
        self._gpu = gpu_for(device, 1.0)
        drafts = settings.draft and not self._shard.rank
        self._draft = load_draft(self._name, settings, Limits(), device, 1.0) if drafts else None
        self._model, self._unsaved = load_weights(settings, device, 1.0, self._shard)
        self._layers = adaptable_layers(self._model)  # while they still have the checkpoint's names

    def _start_engine(self, context: int, vocab_size: int, layer_costs: list[float]) -> None:
        settings, gpu = self._settings, self._gpu and RankGpu(self._gpu)
        # An encoder must pause at the same layer on every rank, so neither its budget nor its costs may be their own.
        charge_for_layers(self._model, layer_costs)
        if not gpu:
            settings = settings.model_copy(update={"step_tokens": collectives.least(step_tokens(settings, None))})
        try:
            architecture = architecture_of(self._model, settings)
            with collectives.together():
                check_sums(architecture)
            add_collectives(architecture)
            self._engine: BatchedEngine = start_batched_engine(architecture, settings, context, vocab_size, gpu)
        except Unbatchable as reason:
            raise LoadFailed(f"tensor_parallel does not work with this model: {reason}") from None

    def _on_engine_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        assert self._core
        return self._core.call(partial(function, *arguments)).result()

    def _note_tuning(self) -> None:
        """On the engine's thread, where the layers are packed."""
        self._weight_bytes = stored_bytes(self._model)
        self._compiled = self._tuning.state(self._engine)

    def _note_layer(self, *_: Any) -> None:
        self._layers_run += 1


def _on_passing_thread(work: Callable[[], None]) -> None:
    """For the reason given in Worker's constructor."""
    with ThreadPoolExecutor(1) as thread, explaining("the model"):
        thread.submit(torch.no_grad()(work)).result()
