"""Lets long work take turns with the steps, on the engine's own thread.

An encoder, or transformers' `generate`, is one long call. Run as a Task it pauses between two layers once it has
spent its budget, so streams keep flowing. A second thread would compete with the first for the cores, and would see
the model while a step has switched its attention.

A budget counts arithmetic, not seconds, so every process that runs the same batch pauses at the same layer. Its unit
is one token's pass through all the layers of the model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from deployments.loading.quantized.layers import StoredLinear


class Task(greenlet):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(work)
        self.budget = 0.0

    def advance(self, budget: float) -> float:
        """Runs until the work has ended (`dead`) or pauses, and returns the unspent budget. Raises its errors."""
        self.parent, self.budget = getcurrent(), budget
        self.switch()
        return self.budget

    def cancel(self) -> None:
        self.parent = getcurrent()
        self.throw()


def pause() -> None:
    """Ends the turn of the Task that calls it."""
    task = getcurrent()
    assert isinstance(task, Task) and task.parent is not None
    task.parent.switch()


def layer_costs(model: torch.nn.Module) -> list[float]:
    """Each layer's share of a token's pass through them all."""
    sizes = list(map(num_weights, dict.fromkeys(layers_of(model))))
    return [size / max(sum(sizes), 1) for size in sizes]


def charge_for_layers(model: torch.nn.Module, costs: list[float] | None = None) -> None:
    """Makes each layer of the model draw on the budget of the Task that runs it. Ranks must have the same `costs`."""
    for layer, cost in zip(dict.fromkeys(layers_of(model)), costs or layer_costs(model), strict=True):
        layer.register_forward_pre_hook(partial(_charge, cost), with_kwargs=True)


def layers_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of modules: the blocks of the decoder and of any encoder."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList):
            yield child
        else:
            yield from layers_of(child)


def num_weights(layer: torch.nn.Module) -> int:
    stored = (each.weight for each in layer.modules() if isinstance(each, StoredLinear))
    return sum(weight.numel() for weight in (*layer.parameters(), *stored))


def _charge(cost_of_row: float, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    task = getcurrent()
    if isinstance(task, Task):
        if task.budget <= 0:
            pause()
        hidden = args[0] if args else kwargs.get("hidden_states")
        task.budget -= cost_of_row * (hidden.shape[:-1].numel() if isinstance(hidden, torch.Tensor) else 1)
