"""Attention through torch's variable-length FlashAttention, which reads the pages in place on a GPU."""

from functools import cached_property

import torch
from torch.nn.attention.varlen import varlen_attn

from deployments.engine.attention.backend import AttentionOptions
from deployments.engine.attention.reference import PaddedAttention
from deployments.engine.kv_cache.storage import CacheSpec

_KERNEL_DTYPES = (torch.float16, torch.bfloat16)
_KERNEL_PAGE = 256
_WIDEST_HEAD = 256


class FlashAttention(PaddedAttention):
    """A layer that the kernel has no form for gathers its history instead."""

    description = "the paged attention kernel"

    @classmethod
    def unsupported(cls, spec: CacheSpec) -> str | None:
        return None if any(each.value_width for each in spec.attention.values()) else "it has no form for latents"

    def attend_to_cache(
        self, layer: int, queries: torch.Tensor, options: AttentionOptions, source: bool
    ) -> torch.Tensor:
        if not self._suits(layer, options):
            return super().attend_to_cache(layer, queries, options, source)
        device = queries.device  # over several cards, not that of the step's tensors
        lengths, tables = self.inputs.history(source)
        result = varlen_attn(
            queries.contiguous(),
            self.cache.keys[layer],
            self.cache.values[layer],
            self.inputs.query_starts.to(device),
            self._key_starts[source].to(device),
            self._longest_chunk,
            tables.shape[1] * self.cache.page_size,
            scale=options.scale,
            window_size=(-1, -1) if source else ((options.window or 0) - 1, 0),
            enable_gqa=queries.shape[1] != self.cache.keys[layer].shape[2],
            seqused_k=lengths.to(device),
            block_table=tables.to(device),
        )
        assert isinstance(result, torch.Tensor)
        return result

    def _suits(self, layer: int, options: AttentionOptions) -> bool:
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        width = keys.shape[3]
        return (
            keys.dtype in _KERNEL_DTYPES
            and self.cache.page_size % _KERNEL_PAGE == 0
            and width == values.shape[3] <= _WIDEST_HEAD
            and width % 8 == 0
            and not options.softcap
            and options.sinks is None
            and options.bias is None
        )

    @cached_property
    def _longest_chunk(self) -> int:
        return max(self.inputs.sizes.query_lens)

    @cached_property
    def _key_starts(self) -> dict[bool, torch.Tensor]:
        sides = (False,) if self.inputs.source_lens is None else (False, True)
        totals = {source: self.inputs.history(source)[0].cumsum(0, dtype=torch.int32) for source in sides}
        return {source: torch.nn.functional.pad(total, (1, 0)) for source, total in totals.items()}
