"""Lets long work take turns with the steps, on the engine's own thread.

An encoder, or transformers' `generate`, is one long call. Run as a Task it pauses between two layers once its turn
is over, so streams keep flowing. A second thread would fight the first for the cores, and would see the model
while a step has changed it.
"""

import time
from collections.abc import Callable

import torch
from greenlet import getcurrent, greenlet


class Task(greenlet):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(work)
        self.deadline = 0.0

    def advance(self, deadline: float) -> None:
        """Returns when the work has ended (`dead`), or at its first pause after the deadline. Raises what it raises."""
        self.parent, self.deadline = getcurrent(), deadline
        self.switch()

    def cancel(self) -> None:
        self.parent = getcurrent()
        self.throw()


def pause() -> None:
    task = getcurrent()
    if isinstance(task, Task) and task.parent is not None and time.monotonic() >= task.deadline:
        task.parent.switch()


def before_each_layer(model: torch.nn.Module, call: Callable[[], None]) -> None:
    for stack in model.modules():
        if isinstance(stack, torch.nn.ModuleList):
            for layer in stack:
                if layer is not None:
                    layer.register_forward_pre_hook(lambda *_: call())
