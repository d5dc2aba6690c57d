"""Attention in plain PyTorch: right on every device, and what the other back ends are checked against."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

import torch

from deployments.engine.attention.backend import AttentionBackend, AttentionOptions
from deployments.engine.attention.gather import Group, attend, groups_by_length, padded_group
from deployments.engine.kv_cache.storage import KVCache
from deployments.engine.step_inputs import StepInputs


class ReferenceAttention(AttentionBackend):
    description = "plain attention"

    def __init__(self, cache: KVCache, inputs: StepInputs) -> None:
        super().__init__(cache, inputs)
        self._groups: dict[bool, list[Group]] = {}

    def self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        self.cache.write(layer, self.slot_mapping, keys, values)
        return self.attend_to_cache(layer, queries, options, source=False)

    def cross_attention(self, layer: int, queries: torch.Tensor, options: AttentionOptions) -> torch.Tensor:
        return self.attend_to_cache(layer, queries, options, source=True)

    def latent_attention(
        self, layer: int, queries: torch.Tensor, latents: torch.Tensor, value_width: int, options: AttentionOptions
    ) -> torch.Tensor:
        self.cache.write(layer, self.slot_mapping, latents, None)
        results = []
        for group in self._cached_groups(source=False):
            # torch's fused kernels need values as wide as the keys, so the surplus is dropped only afterwards.
            history = group.gather(self.cache.keys[layer])
            results.append(attend(group.select(queries), history, history, group, options)[..., :value_width])
        return torch.cat(results)

    def causal_conv(self, layer: int, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        states, results = self.cache.conv_states[layer], []
        for slots, (batch,) in self._equal_chunks(inputs):
            joined = torch.cat([states[slots], batch], dim=1)
            states[slots] = joined[:, batch.shape[1] :]
            convolved = torch.nn.functional.conv1d(joined.transpose(1, 2), weight, groups=len(weight))
            results.append(convolved.transpose(1, 2).flatten(0, 1))
        return torch.cat(results)

    def gated_delta_rule(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decay: torch.Tensor,
        beta: torch.Tensor,
    ) -> torch.Tensor:
        # These two call flash-linear-attention's kernels where that is installed and the model is on a GPU.
        from transformers.models.qwen3_5.modeling_qwen3_5 import (
            torch_chunk_gated_delta_rule,
            torch_recurrent_gated_delta_rule,
        )

        states, results = self.cache.delta_states[layer], []
        for slots, (*qkv, g, b) in self._equal_chunks(queries, keys, values, log_decay, beta):
            rule = torch_recurrent_gated_delta_rule if g.shape[1] == 1 else torch_chunk_gated_delta_rule
            result, states[slots] = rule(
                *qkv, g=g, beta=b, initial_state=states[slots], output_final_state=True, use_qk_l2norm_in_kernel=True
            )
            results.append(result.flatten(0, 1))
        return torch.cat(results)

    @cached_property
    def slot_mapping(self) -> torch.Tensor:
        """[2, tokens]: the page that each new token is stored in, and its row there."""
        starts, page_size = self.inputs.query_starts, self.cache.page_size
        rows = torch.arange(self.inputs.num_tokens, dtype=starts.dtype, device=starts.device)
        chunks = torch.searchsorted(starts, rows, right=True) - 1
        positions = (self.inputs.seq_lens[chunks] - starts[chunks + 1] + rows).long()
        return torch.stack([self.inputs.block_tables[chunks, positions // page_size].long(), positions % page_size])

    def attend_to_cache(
        self, layer: int, queries: torch.Tensor, options: AttentionOptions, source: bool
    ) -> torch.Tensor:
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        groups = self._cached_groups(source)
        return torch.cat([attend(g.select(queries), g.gather(keys), g.gather(values), g, options) for g in groups])

    def groups(self, source: bool) -> list[Group]:
        return groups_by_length(self.inputs, self.cache.page_size, source)

    def _cached_groups(self, source: bool) -> list[Group]:
        if source not in self._groups:
            self._groups[source] = self.groups(source)
        return self._groups[source]

    def _equal_chunks(self, *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
        """For each run of chunks of one size: their slots, and their part of each tensor as [chunks, size, ...]."""
        chunk = row = 0
        for size, members in groupby(self.inputs.sizes.query_lens):
            count = len(list(members))
            slots = self.inputs.slots[chunk : chunk + count].to(tensors[0].device)
            yield slots, [each[row : row + count * size].unflatten(0, (count, size)) for each in tensors]
            chunk, row = chunk + count, row + count * size


class PaddedAttention(ReferenceAttention):
    """For CUDA graphs: in a step that only decodes, no shape depends on the sequences' lengths."""

    def groups(self, source: bool) -> list[Group]:
        if self.inputs.num_tokens > len(self.inputs.slots):
            return super().groups(source)
        return [padded_group(self.inputs, self.cache.page_size, source)]
