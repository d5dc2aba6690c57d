"""Attention through the kernel in attention.h, which copies no history."""

import torch

from deployments.engine.attention.reference import Attention, AttentionOptions


class NativeAttention(Attention):
    def self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: AttentionOptions
    ) -> torch.Tensor:
        return self._call(layer, (queries, keys, values), scoring, source=False)

    def cross_attention(self, layer: int, queries: torch.Tensor, scoring: AttentionOptions) -> torch.Tensor:
        return self._call(layer, (queries, None, None), scoring, source=True)

    def _call(
        self, layer: int, new: tuple[torch.Tensor | None, ...], scoring: AttentionOptions, source: bool
    ) -> torch.Tensor:
        return torch.ops.modelyard.attend.default(
            *new,
            self.pool.keys[layer].transpose(1, 2),
            self.pool.values[layer].transpose(1, 2),
            self.step.tensors["query_starts"],
            *self._histories(source),
            scoring.scale,
            scoring.window or 0,
            scoring.softcap or 0.0,
            scoring.sinks,
            scoring.bias,
        )
