"""Adds the collectives to a rank's model: a sum after each block, and a gathering of the logits.

They are hooks on whole blocks, and not on the layers within, which tuning replaces and adapters add to.
"""

import random
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.failures import Unbatchable
from deployments.engine.parallel.collectives import all_gather, all_reduce
from deployments.loading.lora.layers import LayerRef

_CHECKED_TOKENS = 16
_TOLERANCES = {4: 1e-3, 2: 0.3}  # of the logits' relative error, by the bytes of a number


def add_collectives(architecture: Architecture) -> ExitStack:
    """For good, unless the result is closed. It takes an architecture, since that may have wrapped the blocks."""
    return _hook(architecture.model, architecture.model.sharding.blocks)


def check_sums(architecture: Architecture) -> None:
    """Raises Unbatchable unless summing after each block gives what summing after each cut layer does.

    It would not if a block did more to a partial sum than scale it or add another. All ranks must call this together,
    before `add_collectives`.
    """
    model, tokens = architecture.model, random.Random(0).choices(range(5, 100), k=_CHECKED_TOKENS)
    with _hook(model, model.sharding.partial):
        expected = architecture.reference_logits(tokens, []).float()
    with add_collectives(architecture):
        found = architecture.reference_logits(tokens, []).float()
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not errors.median() < _TOLERANCES[architecture.dtype.itemsize]:
        raise Unbatchable("its blocks' outputs are not the sums of the ranks' parts")


def _hook(model: Any, summed: Iterable[LayerRef]) -> ExitStack:
    hooks, plan = ExitStack(), model.sharding.plan
    for place in summed:
        hooks.enter_context(place.layer.register_forward_hook(_sum))
    if plan.head:
        hooks.enter_context(model.register_forward_hook(partial(_gather, plan.shard.size)))
    return hooks


def _sum(_: torch.nn.Module, __: Any, outputs: Any) -> Any:
    return (all_reduce(outputs[0]), *outputs[1:]) if isinstance(outputs, tuple) else all_reduce(outputs)


def _gather(ranks: int, _: torch.nn.Module, __: Any, outputs: Any) -> None:
    outputs.logits = all_gather(outputs.logits, ranks)
