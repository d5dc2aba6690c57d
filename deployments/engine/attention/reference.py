"""Attention over the pool in plain PyTorch: right on every device, and what the tuned kinds are checked against."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.kv_cache.storage import KVCache
from deployments.engine.sequence import Chunk
from deployments.engine.step import Step


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None  # a token sees this many tokens, itself among them
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]: a score that takes weight and gives no value
    bias: torch.Tensor | None = None  # [heads, distances]: added by distance; the last stands for all beyond it


@dataclass(frozen=True)
class Group:
    """Neighbouring chunks of one size, which attend in one call."""

    rows: slice  # of the packed row
    slots: torch.Tensor  # [2, chunks, keys]; a shorter history is padded with its own last slot
    distances: torch.Tensor  # [chunks, 1, queries, keys]: how far back a key lies; negative if it must not be seen

    def gather(self, pages: torch.Tensor) -> torch.Tensor:
        """[chunks, heads, keys, width]"""
        page, row = self.slots.to(pages.device)
        return pages[page, row].transpose(1, 2)

    def select(self, queries: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, width] to [chunks, heads, queries, width]"""
        return queries[self.rows].unflatten(0, (self.slots.shape[1], -1)).transpose(1, 2)


class Attention:
    """Serves every layer of one step. Queries, keys, values and results are [tokens, heads, width]."""

    def __init__(self, pool: KVCache, step: Step) -> None:
        self.pool = pool
        self.step = step

    def self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: AttentionOptions
    ) -> torch.Tensor:
        """Stores the new keys and values; each token then attends to its own sequence up to itself."""
        return self._attend(self.store(layer, keys, values), layer, queries, scoring)

    def cross_attention(self, layer: int, queries: torch.Tensor, scoring: AttentionOptions) -> torch.Tensor:
        """Each token attends to all of its sequence's source."""
        return self._attend(self._source_groups, layer, queries, scoring)

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> list[Group]:
        """The first half of `own`, for a family that attends in a way of its own."""
        self.pool.write(layer, self._slots, keys, values)
        return self._groups

    @cached_property
    def _slots(self) -> torch.Tensor:
        chunks = self.step.chunks
        slots = [self.pool.slots(chunk.sequence.pages, np.arange(chunk.start, chunk.stop)) for chunk in chunks]
        return self._tensor(np.concatenate(slots, axis=1))

    @cached_property
    def _groups(self) -> list[Group]:
        return self._group(source=False)

    @cached_property
    def _source_groups(self) -> list[Group]:
        return self._group(source=True)

    def _attend(
        self, groups: list[Group], layer: int, queries: torch.Tensor, scoring: AttentionOptions
    ) -> torch.Tensor:
        keys, values = self.pool.keys[layer], self.pool.values[layer]
        return torch.cat(
            [attend(each.select(queries), each.gather(keys), each.gather(values), each, scoring) for each in groups]
        )

    def _group(self, source: bool) -> list[Group]:
        def length(chunk: Chunk) -> int:
            return len(chunk.sequence.source) if source else chunk.stop

        groups, first = [], 0
        # Histories within a factor of four go together, so that one long sequence does not pad all the others.
        for (size, _), members in groupby(self.step.chunks, lambda c: (c.size, max(length(c), 255).bit_length() // 2)):
            chunks = list(members)
            keys = np.arange(max(map(length, chunks)))
            slots, distances = [], []
            for chunk in chunks:
                pages = chunk.sequence.source_pages if source else chunk.sequence.pages
                slots.append(self.pool.slots(pages, np.minimum(keys, length(chunk) - 1)))
                queries = np.full(size, length(chunk) - 1) if source else np.arange(chunk.start, chunk.stop)
                distances.append(queries[None, :, None].astype(np.int32) - keys.astype(np.int32))
            rows = slice(first, first := first + size * len(chunks))
            groups.append(Group(rows, self._tensor(np.stack(slots, axis=1)), self._tensor(np.stack(distances))))
        return groups

    def _histories(self, source: bool) -> tuple[torch.Tensor, torch.Tensor]:
        side = "source_" if source else ""
        return self.step.tensors[f"{side}lengths"], self.step.tensors[f"{side}tables"]

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.step.tensors["lengths"].device)


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, group: Group, scoring: AttentionOptions
) -> torch.Tensor:
    """[chunks, heads, tokens, width] in; [the group's tokens, heads, width] out."""
    chunks, heads, size, width = queries.shape
    distances = group.distances.to(queries.device)
    mask = distances >= 0
    if scoring.window:
        mask = mask & (distances < scoring.window)
    if scoring.bias is not None:
        bias = scoring.bias.to(queries.device)[:, distances[:, 0].clamp(0, scoring.bias.shape[1] - 1)]
        mask = bias.transpose(0, 1).masked_fill(~mask, -torch.inf)
    if scoring.softcap or scoring.sinks is not None:
        result = _attend_by_hand(queries, keys, values, mask, scoring)
    elif size == 1 and scoring.bias is None:  # heads that share keys become rows, so the keys are read once
        rows = queries.reshape(chunks, keys.shape[1], -1, width)
        result = scaled_dot_product_attention(rows, keys, values, mask, scale=scoring.scale)
    else:
        keys, values = (_repeat(tensor, heads) for tensor in (keys, values))
        result = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
    return result.reshape(chunks, heads, size, -1).transpose(1, 2).flatten(0, 1)


def _attend_by_hand(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, scoring: AttentionOptions
) -> torch.Tensor:
    heads = queries.shape[1]
    scores = (queries @ _repeat(keys, heads).transpose(2, 3)).float() * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float()[:, None, None])
    return (scores - total).exp().to(values.dtype) @ _repeat(values, heads)


def _repeat(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
