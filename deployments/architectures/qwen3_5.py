"""Qwen3.5: its linear-attention layers keep a state for each sequence instead of keys and values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from deployments.architectures.patching import replaced
from deployments.architectures.vision import QwenVisionRunner
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.runner import Runner
from deployments.engine.step import Step


@dataclass
class _States:
    """Stands in for transformers' cache in one call of one layer. Both states are [sequences, ...]."""

    convolution: torch.Tensor
    recurrent: torch.Tensor

    def get_conv_state(self, *_: Any, **__: Any) -> torch.Tensor:
        return self.convolution  # decoding changes it in place

    def update_conv_state(self, inputs: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        joined = torch.cat([self.convolution, inputs], dim=-1)
        self.convolution = joined[..., -self.convolution.shape[-1] :].clone()
        return joined

    def get_recurrent_state(self, *_: Any, **__: Any) -> torch.Tensor:
        return self.recurrent

    def update_recurrent_state(self, state: torch.Tensor, *_: Any) -> None:
        self.recurrent = state

    def is_recording_past(self, *_: Any) -> bool:
        return False

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def increase_count(self, *_: Any) -> None:
        """Positions are ours to count."""


class Qwen3_5TextRunner(Runner):
    """A sequence's state is {layer: (convolution, recurrent)}.

    transformers runs the layers on flash-linear-attention's kernels where that is installed and they are on a GPU.
    """

    stateful = True
    traceable = False

    def __init__(self, model: Any, encodings: EncoderCache) -> None:
        super().__init__(model, encodings)
        self._layers = [module.linear_attn for module in model.modules() if hasattr(module, "linear_attn")]

    @contextmanager
    def packed(self, step: Step) -> Iterator[None]:
        step.states = [{} for _ in step.chunks]
        with super().packed(step), replaced(self._layers, "forward", lambda one: partial(_run, step, one, one.forward)):
            yield


class Qwen3_5Runner(Qwen3_5TextRunner, QwenVisionRunner):
    pass


def _run(
    step: Step, layer: Any, forward: Callable[..., torch.Tensor], hidden_states: torch.Tensor, **_: Any
) -> torch.Tensor:
    """The layer would carry its state along the packed row, from one request into the next; so it sees them apart.

    Decoding sequences go in one call, as a batch. Each prompt chunk has a call of its own.
    """
    outputs, row = [], 0
    for _key, members in groupby(range(len(step.chunks)), lambda index: -1 if step.chunks[index].size == 1 else index):
        indices = list(members)
        chunks = [step.chunks[index] for index in indices]
        before = [chunk.sequence.state[layer.layer_idx] if chunk.start else _empty(layer) for chunk in chunks]
        states = _States(*(torch.stack(parts) for parts in zip(*before, strict=True)))  # copies
        tokens = len(chunks) * chunks[0].size
        batch = hidden_states[0, row : row + tokens].unflatten(0, (len(chunks), -1))
        outputs.append(forward(batch, cache=states).flatten(0, 1))
        for index, after in zip(indices, zip(states.convolution, states.recurrent, strict=True), strict=True):
            step.states[index][layer.layer_idx] = after
        row += tokens
    return torch.cat(outputs)[None]


def _empty(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    weight = layer.conv1d.weight
    recurrent = weight.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
    return weight.new_zeros(layer.conv_dim, layer.conv_kernel_size), recurrent
