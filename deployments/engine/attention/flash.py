"""Attention whose bookkeeping is done on the device, from the step's tensors, so that a graph can capture it."""

from functools import cached_property

import torch
from torch.nn.attention.varlen import varlen_attn

from deployments.engine.attention.reference import Attention, AttentionOptions, Group

_KERNEL_DTYPES = (torch.float16, torch.bfloat16)
_KERNEL_PAGE = 256
_WIDEST_HEAD = 256


class DeviceAttention(Attention):
    """Plain attention still. Decoding gathers each history to the width of the page table."""

    @cached_property
    def _slots(self) -> torch.Tensor:
        starts, lengths, tables = (self.step.tensors[name] for name in ("query_starts", "lengths", "tables"))
        rows = torch.arange(self._tokens, dtype=starts.dtype, device=starts.device)
        chunks = torch.searchsorted(starts, rows, right=True) - 1
        positions = (lengths[chunks] - starts[chunks + 1] + rows).long()
        return torch.stack([tables[chunks, positions // self.pool.page_size].long(), positions % self.pool.page_size])

    @property
    def _tokens(self) -> int:
        return self.step.tensors["positions"].shape[-1]

    def _group(self, source: bool) -> list[Group]:
        lengths, tables = self._histories(source)
        if self._tokens > len(lengths):
            return super()._group(source)
        size, last = self.pool.page_size, lengths[:, None].long() - 1
        keys = torch.arange(tables.shape[1] * size, device=tables.device)
        positions = keys.minimum(last)
        slots = torch.stack([tables.gather(1, positions // size).long(), positions % size])
        return [Group(slice(None), slots, (last - keys)[:, None, None])]


class FlashAttention(DeviceAttention):
    """Reads the pages in place, for every layer that the kernel has a form for."""

    def self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: AttentionOptions
    ) -> torch.Tensor:
        if not self._suits(layer, scoring):
            return super().self_attention(layer, queries, keys, values, scoring)
        self.pool.write(layer, self._slots, keys, values)
        return self._flash(layer, queries, scoring, source=False)

    def cross_attention(self, layer: int, queries: torch.Tensor, scoring: AttentionOptions) -> torch.Tensor:
        if not self._suits(layer, scoring):
            return super().cross_attention(layer, queries, scoring)
        return self._flash(layer, queries, scoring, source=True)

    def _suits(self, layer: int, scoring: AttentionOptions) -> bool:
        keys, values = self.pool.keys[layer], self.pool.values[layer]
        width = keys.shape[3]
        return (
            keys.dtype in _KERNEL_DTYPES
            and self.pool.page_size % _KERNEL_PAGE == 0
            and width == values.shape[3] <= _WIDEST_HEAD
            and width % 8 == 0
            and not scoring.softcap
            and scoring.sinks is None
            and scoring.bias is None
        )

    @cached_property
    def _key_starts(self) -> dict[bool, torch.Tensor]:
        sides = (False, True) if "source_lengths" in self.step.tensors else (False,)
        totals = {source: self._histories(source)[0].cumsum(0, dtype=torch.int32) for source in sides}
        return {source: torch.nn.functional.pad(total, (1, 0)) for source, total in totals.items()}

    def _flash(self, layer: int, queries: torch.Tensor, scoring: AttentionOptions, source: bool) -> torch.Tensor:
        device = queries.device  # over several cards, not that of the step's tensors
        lengths, tables = self._histories(source)
        result = varlen_attn(
            queries.contiguous(),
            self.pool.keys[layer],
            self.pool.values[layer],
            self.step.tensors["query_starts"].to(device),
            self._key_starts[source].to(device),
            max(chunk.size for chunk in self.step.chunks),
            tables.shape[1] * self.pool.page_size,
            scale=scoring.scale,
            window_size=(-1, -1) if source else ((scoring.window or 0) - 1, 0),
            enable_gqa=queries.shape[1] != self.pool.keys[layer].shape[2],
            seqused_k=lengths.to(device),
            block_table=tables.to(device),
        )
        assert isinstance(result, torch.Tensor)
        return result
