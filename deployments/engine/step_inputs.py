"""A batch's chunks as the tensors of one forward pass: all their tokens, packed into one row."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch

from deployments.engine.batch import Admission, Chunk
from deployments.engine.transfer import upload

TOKEN_AXES = {"input_ids": 1, "embeddings": 1, "positions": -1}  # for the tensors that have a row for each token


@dataclass(frozen=True)
class ChunkSizes:
    """For each chunk, on the host, so that reading them does not wait for the device."""

    query_lens: list[int] = field(default_factory=list)
    seq_lens: list[int] = field(default_factory=list)
    source_lens: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """A compiled or captured step sees the tensors alone, so it must not depend on `sizes`."""

    input_ids: torch.Tensor | None = None  # [1, tokens]
    embeddings: torch.Tensor | None = None  # [1, tokens, hidden], in place of the ids
    positions: torch.Tensor  # [1, tokens], or [3, 1, tokens] where a position has three axes
    logit_rows: torch.Tensor  # the tokens whose logits are wanted
    slots: torch.Tensor  # [chunks]
    query_starts: torch.Tensor  # [chunks + 1], int32: where each chunk begins in the packed row
    seq_lens: torch.Tensor  # [chunks], int32: each sequence's length up to the end of its chunk
    block_tables: torch.Tensor  # [chunks, pages], int32; what lies beyond a sequence's length is never read
    source_lens: torch.Tensor | None = None  # this and the next: the same for the sources of an encoder-decoder
    source_tables: torch.Tensor | None = None
    sizes: ChunkSizes = field(default_factory=ChunkSizes)

    @property
    def num_tokens(self) -> int:
        return self.positions.shape[-1]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def history(self, source: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The lengths and block tables of what the chunks attend to: their sources, or their own sequences."""
        if not source:
            return self.seq_lens, self.block_tables
        assert self.source_lens is not None and self.source_tables is not None
        return self.source_lens, self.source_tables


class InputBuilder:
    """Keeps each slot's block table on the device, so that a step uploads only the pages that are new."""

    def __init__(self, num_slots: int, max_pages: int, page_size: int, device: torch.device) -> None:
        self._page_size = page_size
        self._device = device
        self._tables, self._source_tables = torch.zeros(2, num_slots, max_pages, dtype=torch.int32, device=device)
        self._source_lens = [0] * num_slots

    def admit(self, admission: Admission) -> None:
        self._source_lens[admission.slot] = len(admission.source)
        for tables, pages in (self._tables, admission.cached_pages), (self._source_tables, admission.source_pages):
            if pages:
                tables[admission.slot, : len(pages)] = self._int32(pages)

    def build(self, chunks: list[Chunk]) -> StepInputs:
        new_pages = [
            (chunk.slot, index, page)
            for chunk in chunks
            for index, page in enumerate(chunk.new_pages, self._pages(chunk.start))
        ]
        if new_pages:
            rows, columns, pages = self._int32(new_pages).unbind(1)
            self._tables[rows, columns] = pages
        sizes = ChunkSizes(
            [len(chunk.tokens) for chunk in chunks],
            [chunk.stop for chunk in chunks],
            [self._source_lens[chunk.slot] for chunk in chunks],
        )
        ends = list(accumulate(sizes.query_lens))
        logit_rows = [
            row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.num_logits, end)
        ]
        slots = upload([chunk.slot for chunk in chunks], self._device)
        has_source = any(sizes.source_lens)
        return StepInputs(
            input_ids=upload([[token for chunk in chunks for token in chunk.tokens]], self._device),
            positions=upload([[at for chunk in chunks for at in range(chunk.start, chunk.stop)]], self._device),
            logit_rows=upload(logit_rows or [0], self._device),  # some kernels refuse an empty tensor
            slots=slots,
            query_starts=self._int32([0, *ends]),
            seq_lens=self._int32(sizes.seq_lens),
            block_tables=self._gather(self._tables, slots, sizes.seq_lens),
            source_lens=self._int32(sizes.source_lens) if has_source else None,
            source_tables=self._gather(self._source_tables, slots, sizes.source_lens) if has_source else None,
            sizes=sizes,
        )

    def _gather(self, tables: torch.Tensor, slots: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        return tables[:, : self._pages(max(lengths))].index_select(0, slots)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _int32(self, values: object) -> torch.Tensor:
        return upload(np.array(values, np.int32), self._device)
