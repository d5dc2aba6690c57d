"""The batched engine of a tensor-parallel replica. It has the scheduler, and the ranks have the runners."""

from dataclasses import replace
from typing import Any

import torch

from deployments.engine.lora.adapter import Adapter
from deployments.engine.parallel.group import RankGroup
from deployments.engine.parallel.remote_runner import RemoteRunner
from deployments.engine.scheduler import Scheduler
from deployments.engine.stepping import SteppingEngine
from deployments.loading.lora.layers import LayerRef, LoraUpdate, adaptable_layers
from deployments.loading.sharding.cuts import Cut, Shard
from deployments.loading.sharding.plan import plan_shard
from deployments.protocol import EngineLoad
from deployments.protocol.errors import LoadFailed


class ShardedEngine(SteppingEngine[RemoteRunner]):
    def __init__(self, scheduler: Scheduler, group: RankGroup, model: Any) -> None:
        """`model` is whole, and has no weights. An adapter names its layers."""
        super().__init__(scheduler, RemoteRunner(group, "model"))
        self._group = group
        self._cuts = [plan_shard(model, Shard(rank, group.size)).cuts for rank in range(group.size)]
        self._names = {place: name for name, place in adaptable_layers(model).items()}

    def prepare_for_adapters(self) -> bool:
        """As in BatchedEngine."""
        has_more = any(self._group.call_all("prepare_for_adapters"))
        if "overlap" in self.fast_paths:
            self.check_same_paths()
        return has_more

    def check_same_paths(self) -> None:
        """For GPUs. A graph pads a step, so a rank that lacks it would exchange tensors of another size."""
        self._group.refresh()
        if len({(pulse.fast_paths, pulse.graph_sizes) for pulse in self._group.pulses}) > 1:
            raise self._group.fail("the ranks do not have the same fast paths")

    def takes_adapters(self) -> bool:
        return all(self._group.call_all("takes_adapters"))

    def send_adapter(self, adapter: Adapter) -> None:
        """Gives each rank its part, for `add_adapter` to find. Any thread may call it."""
        calls = []
        for rank, cuts in enumerate(self._cuts):
            named = {self._names[place]: update for place, update in adapter.updates.items()}
            parts = {name: _cut(each, cuts.get(name) or cuts.get(f"{name}.weight")) for name, each in named.items()}
            calls.append(self._group.call(rank, "receive_adapter", adapter.id, parts))
        if cause := next(filter(None, self._group.results(calls)), None):
            self._group.call_all("discard_adapter", adapter.id)
            raise LoadFailed(f"a rank cannot hold the adapter: {cause}")

    def add_adapter(self, adapter: Adapter) -> None:
        self._group.call_all("add_adapter", adapter.id)

    def remove_adapter(self, adapter: Adapter) -> None:
        self._group.call_all("remove_adapter", adapter.id)

    def whole_weight(self, place: LayerRef, kind: str) -> torch.Tensor:
        """One of a layer's tensors, such as "weight", put together from the ranks' parts."""
        name, group = self._names[place], self._group
        cuts = [cut for each in self._cuts if (cut := each.get(f"{name}.{kind}"))]
        parts = group.results([group.call(rank, "weight", name, kind) for rank in range(len(cuts) or 1)])
        if not cuts:
            return parts[0]
        whole = parts[0].new_empty(getattr(place.layer, kind).shape)
        for cut, part in zip(cuts, parts, strict=True):
            cut.put(whole, part)
        return whole

    def load(self) -> EngineLoad:
        first = self._group.pulses[0]
        return replace(super().load(), media_hits=first.media_hits, media_misses=first.media_misses)


def _cut(update: LoraUpdate, cut: Cut | None) -> LoraUpdate:
    """An update is linear, so cutting it as its layer is cut gives the rank's part of it."""
    if cut is None:
        return update
    take = replace(cut, axis=-1).take
    return replace(update, down=take(update.down)) if cut.of_inputs else replace(update, up=take(update.up))
