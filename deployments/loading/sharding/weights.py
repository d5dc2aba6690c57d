"""Has transformers read only one rank's part of a checkpoint, into plain tensors.

Its own sharding gives DTensors, which our kernels and adapters cannot take, and patches each layer's `forward`.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import modeling_utils
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)

from deployments.loading.lora.layers import LayerRef
from deployments.loading.sharding.cuts import Cut, Shard
from deployments.loading.sharding.plan import ShardPlan, plan_shard
from deployments.protocol.errors import LoadFailed


@dataclass(frozen=True)
class Sharding:
    """A rank's model has this as its `sharding`. The places stay valid when layers are wrapped or packed."""

    plan: ShardPlan
    blocks: list[LayerRef]
    partial: list[LayerRef]


def sharding_of(model: Any) -> Sharding | None:
    return getattr(model, "sharding", None)


def narrow(model: Any, shard: Shard) -> None:
    """Gives a whole model the shapes of a rank's. The weights that are cut are left to be filled in."""
    _narrow_untied(model, plan_shard(model, shard))
    _narrow_tied_head(model)


@contextmanager
def reading_only(shard: Shard) -> Iterator[None]:
    """For one call of `from_pretrained`, to be followed by `finish_shard`."""
    with patch.multiple(
        modeling_utils,
        convert_and_load_state_dict_in_model=partial(_load_shard, shard),
        caching_allocator_warmup=lambda *_: None,  # it would reserve the whole model's memory on the card
    ):
        yield


def finish_shard(model: Any) -> None:
    plan: ShardPlan = model.sharding.plan
    _narrow_tied_head(model)
    if plan.shard.rank:
        for name in plan.biases:
            bias = model.get_parameter(name)
            bias.data = torch.zeros_like(bias)  # not in place, since it may be a view of the file


def _narrow_untied(model: Any, plan: ShardPlan) -> None:
    def place(name: str) -> LayerRef:
        parent, _, attribute = name.rpartition(".")
        return LayerRef(model.get_submodule(parent), attribute)

    for name, cut in plan.cuts.items():
        if name not in model.all_tied_weights_keys:
            whole = model.get_parameter(name)
            setattr(*place(name), torch.nn.Parameter(whole.new_empty(cut.shape(whole.shape))))
    for name, size in plan.sizes.items():
        setattr(*place(name), size)
    model.sharding = Sharding(plan, list(map(place, plan.blocks)), list(map(place, plan.partial)))


def _narrow_tied_head(model: Any) -> None:
    """Every rank has the whole table of embeddings, and its output layer is a view of some of the rows."""
    plan: ShardPlan = model.sharding.plan
    cut, head = plan.cuts.get(f"{plan.head}.weight"), model.get_output_embeddings()
    if cut and len(head.weight) == cut.whole:
        [rows] = cut.spans
        head.weight = torch.nn.Parameter(head.weight.detach()[rows.start : rows.stop], requires_grad=False)


def _load_shard(shard: Shard, model: Any, state_dict: dict[str, Any], load_config: Any, **others: Any) -> Any:
    plan = plan_shard(model, shard)
    _narrow_untied(model, plan)
    transforms, parameters = copy.deepcopy(load_config.weight_mapping or []), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    operations = {pattern: each.operations for each in converters for pattern in each.source_patterns}
    parts = dict(state_dict)
    for key, stored in state_dict.items():
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if name not in parameters:
            name, pattern = key, None
        if name in plan.cuts and name not in model.all_tied_weights_keys:
            parts[key] = _Part(stored, _stored_cut(key, stored, plan.cuts[name], operations.get(pattern, [])))
    return convert_and_load_state_dict_in_model(model=model, state_dict=parts, load_config=load_config, **others)


def _stored_cut(key: str, stored: Any, cut: Cut, operations: list[Any]) -> Cut:
    """`operations` make the parameter of this tensor and others, as when each expert's matrices are stored apart."""
    if not all(type(each) in (MergeModulelist, Concatenate) for each in operations):
        raise LoadFailed(f"tensor_parallel cannot read a part of {key}, which transformers rearranges as it loads")
    if any(isinstance(each, Concatenate) for each in operations):  # it is the gate's half, or the other one
        cut = replace(cut, whole=cut.whole // len(cut.spans), spans=cut.spans[:1])
    shape = list(stored.shape if isinstance(stored, torch.Tensor) else stored.get_shape())
    if len(shape) < -cut.axis or shape[cut.axis] != cut.whole:
        raise LoadFailed(f"weights do not have the shapes that config.json implies: {key} is {shape}")
    return cut


@dataclass(frozen=True)
class _Part:
    """transformers reads a stored tensor by indexing it with `...`."""

    stored: Any
    cut: Cut

    def __getitem__(self, _: Any) -> torch.Tensor:
        return self.cut.take(self.stored)
