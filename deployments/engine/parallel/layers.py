"""Adds the collectives to a rank's model: a sum after each block, and a gathering of the logits.

They are hooks on whole blocks, and not on the layers within, which tuning replaces and adapters add to.
"""

import random
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.failures import Unbatchable
from deployments.engine.parallel.collectives import all_gather, all_reduce

_CHECKED_TOKENS = 16
_TOLERANCES = {4: 1e-3, 2: 0.03}  # of a block's relative error, by the bytes of a number


def add_collectives(architecture: Architecture) -> None:
    """It takes an architecture, since that may have wrapped the blocks."""
    model = architecture.model
    for place in model.sharding.blocks:
        place.layer.register_forward_hook(_sum)
    if model.sharding.plan.head:
        model.register_forward_hook(partial(_gather, model.sharding.plan.shard.size))


def check_sums(architecture: Architecture) -> None:
    """Raises Unbatchable unless summing after each block gives what summing after each cut layer within it does.

    It would not if a block did more to a partial sum than scale it or add another. Each block is judged on its own,
    so that rounding does not build up. All ranks must call this together, before `add_collectives`.
    """
    sharding, calls = architecture.model.sharding, {}

    def record(block: torch.nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        calls[block] = args, kwargs, _hidden(outputs).to(torch.float32, copy=True)

    with ExitStack() as hooks:
        for place in sharding.partial:
            hooks.enter_context(place.layer.register_forward_hook(_sum))
        for place in sharding.blocks:
            hooks.enter_context(place.layer.register_forward_hook(record, with_kwargs=True))
        architecture.reference_logits(random.Random(0).choices(range(5, 100), k=_CHECKED_TOKENS), [])
    tolerance = _TOLERANCES[architecture.dtype.itemsize]
    right = [
        bool((all_reduce(_hidden(block(*args, **kwargs))) - expected).norm() <= tolerance * expected.norm())
        for block, (args, kwargs, expected) in calls.items()
    ]
    if sum(right) < len(sharding.blocks):
        raise Unbatchable("its blocks' outputs are not the sums of the ranks' parts")


def _hidden(outputs: Any) -> torch.Tensor:
    return outputs[0] if isinstance(outputs, tuple) else outputs


def _sum(_: torch.nn.Module, __: Any, outputs: Any) -> Any:
    return (all_reduce(outputs[0]), *outputs[1:]) if isinstance(outputs, tuple) else all_reduce(outputs)


def _gather(ranks: int, _: torch.nn.Module, __: Any, outputs: Any) -> None:
    outputs.logits = all_gather(outputs.logits, ranks)
