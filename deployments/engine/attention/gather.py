"""Attention that copies each sequence's history out of its pages, and then calls torch's own kernels."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.attention.backend import AttentionOptions
from deployments.engine.step_inputs import StepInputs


@dataclass(frozen=True)
class Group:
    """Neighbouring chunks of one size, which attend in one call."""

    rows: slice  # of the packed row
    slot_mapping: torch.Tensor  # [2, chunks, keys]; a shorter history is padded by repeating its last token
    distances: torch.Tensor  # [chunks, 1, queries, keys]: how far back a key lies; negative if it must not be seen

    def gather(self, pages: torch.Tensor) -> torch.Tensor:
        """[chunks, heads, keys, width]"""
        page, row = self.slot_mapping.to(pages.device)
        return pages[page, row].transpose(1, 2)

    def select(self, queries: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, width] to [chunks, heads, queries, width]"""
        return queries[self.rows].unflatten(0, (self.slot_mapping.shape[1], -1)).transpose(1, 2)


def groups_by_length(inputs: StepInputs, page_size: int, source: bool) -> list[Group]:
    """Histories within a factor of four go together, so that one long sequence does not pad all the others."""
    lengths = inputs.sizes.source_lens if source else inputs.sizes.seq_lens
    groups, chunk, row = [], 0, 0
    pairs = zip(inputs.sizes.query_lens, lengths, strict=True)
    for (size, _), members in groupby(pairs, lambda each: (each[0], max(each[1], 255).bit_length() // 2)):
        own = [length for _, length in members]
        chunks, rows = slice(chunk, chunk := chunk + len(own)), slice(row, row := row + size * len(own))
        groups.append(_group(inputs, page_size, source, chunks, rows, size, max(own)))
    return groups


def padded_group(inputs: StepInputs, page_size: int, source: bool) -> Group:
    """All chunks of a step that only decodes, padded to the block table's width, so that no length sets a shape."""
    return _group(
        inputs, page_size, source, slice(None), slice(None), 1, inputs.history(source)[1].shape[1] * page_size
    )


def _group(
    inputs: StepInputs, page_size: int, source: bool, chunks: slice, rows: slice, size: int, width: int
) -> Group:
    lengths, tables = (each[chunks] for each in inputs.history(source))
    last = lengths[:, None] - 1
    keys = torch.arange(width, dtype=torch.int32, device=tables.device)
    positions = keys.minimum(last).long()
    slot_mapping = torch.stack([tables.gather(1, positions // page_size).long(), positions % page_size])
    queries = (
        last.expand(-1, size) if source else last + torch.arange(1 - size, 1, dtype=keys.dtype, device=keys.device)
    )
    return Group(rows, slot_mapping, queries[:, None, :, None] - keys)


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, group: Group, options: AttentionOptions
) -> torch.Tensor:
    """[chunks, heads, tokens, width] in; [the group's tokens, heads, width] out."""
    chunks, heads, size, width = queries.shape
    distances = group.distances.to(queries.device)
    mask = distances >= 0
    if options.window:
        mask = mask & (distances < options.window)
    if options.bias is not None:
        bias = options.bias.to(queries.device)[:, distances[:, 0].clamp(0, options.bias.shape[1] - 1)]
        mask = bias.transpose(0, 1).masked_fill(~mask, -torch.inf)
    if options.softcap or options.sinks is not None:
        result = _attend_by_hand(queries, keys, values, mask, options)
    elif size == 1 and options.bias is None:  # heads that share keys become rows, so the keys are read once
        rows = queries.reshape(chunks, keys.shape[1], -1, width)
        result = scaled_dot_product_attention(rows, keys, values, mask, scale=options.scale)
    else:
        keys, values = (_repeat(tensor, heads) for tensor in (keys, values))
        result = scaled_dot_product_attention(queries, keys, values, mask, scale=options.scale)
    return result.reshape(chunks, heads, size, -1).transpose(1, 2).flatten(0, 1)


def _attend_by_hand(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    heads = queries.shape[1]
    scores = (queries @ _repeat(keys, heads).transpose(2, 3)).float() * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.float()[:, None, None])
    return (scores - total).exp().to(values.dtype) @ _repeat(values, heads)


def _repeat(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    if tensor.shape[1] == 1:
        return tensor.expand(-1, heads, -1, -1)
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
