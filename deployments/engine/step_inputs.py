"""A batch's chunks as the tensors of one forward pass: all their tokens, packed into one row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from deployments.engine.batch import PENDING_TOKEN, Admission, Chunk
from deployments.engine.transfer import upload, upload_together

# For the tensors that have a row for each token.
TOKEN_AXES = {"input_ids": 1, "embeddings": 1, "positions": -1, "adapters": 0}
# Among the `slots` of a CUDA graph, this marks a row that continues the sequence of the row before it.
SAME_SEQUENCE = -1


@dataclass(frozen=True)
class ChunkSizes:
    """For each chunk, on the host, so that reading them does not wait for the device."""

    query_lens: list[int] = field(default_factory=list)
    seq_lens: list[int] = field(default_factory=list)
    source_lens: list[int] = field(default_factory=list)
    adapters: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """A compiled or captured step sees the tensors alone, so it must not depend on `sizes` or `extras`."""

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
    adapters: torch.Tensor | None = None  # [tokens], int32: each one's index in the AdapterStore; None if all are 0
    sizes: ChunkSizes = field(default_factory=ChunkSizes)
    extras: Mapping[str, torch.Tensor] = field(default_factory=dict)  # what else came in the step's upload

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


_FIELDS = [each.name for each in fields(StepInputs)]


@dataclass(frozen=True)
class PendingTokens:
    """The tokens of the step before, which the host may not have seen yet."""

    tokens: torch.Tensor  # on the device; -1 where none could be chosen
    rows: dict[int, int]  # of `tokens`, by slot


class InputBuilder:
    """Keeps each slot's block table on the device, so that a step uploads only the pages that are new."""

    def __init__(self, num_slots: int, max_pages: int, page_size: int, device: torch.device) -> None:
        self._page_size = page_size
        self._device = device
        self._tables, self._source_tables = torch.zeros(2, num_slots, max_pages, dtype=torch.int32, device=device)
        self._source_lens = [0] * num_slots
        self._adapters = [0] * num_slots

    def admit(self, admission: Admission, adapter_index: int = 0) -> None:
        self._adapters[admission.slot] = adapter_index
        self._source_lens[admission.slot] = len(admission.source)
        for tables, pages in (self._tables, admission.cached_pages), (self._source_tables, admission.source_pages):
            if pages:
                tables[admission.slot, : len(pages)] = upload(_int32(pages), self._device)

    def build(
        self,
        chunks: list[Chunk],
        arrays: Mapping[str, np.ndarray] | None = None,
        pending: PendingTokens | None = None,
    ) -> StepInputs:
        """Makes one upload. Each of `arrays` goes with it, as the field of its name or else among the `extras`."""
        sizes = ChunkSizes(
            [len(chunk.tokens) for chunk in chunks],
            [chunk.stop for chunk in chunks],
            [self._source_lens[chunk.slot] for chunk in chunks],
            [self._adapters[chunk.slot] for chunk in chunks],
        )
        tensors = upload_together({**self._arrays(chunks, sizes, pending), **(arrays or {})}, self._device)
        if "new_pages" in tensors:
            slots, columns, pages = tensors.pop("new_pages")
            self._tables[slots, columns] = pages
        if pending and "pending_rows" in tensors:
            rows, previous_rows = tensors.pop("pending_rows")
            tensors["input_ids"][0, rows] = pending.tokens[previous_rows].clamp(min=0)
        tensors["block_tables"] = self._gather(self._tables, tensors["slots"], sizes.seq_lens)
        if "source_lens" in tensors:
            tensors["source_tables"] = self._gather(self._source_tables, tensors["slots"], sizes.source_lens)
        own: dict[str, Any] = {name: tensors.pop(name) for name in _FIELDS if name in tensors}
        return StepInputs(**own, sizes=sizes, extras=tensors)

    def _arrays(self, chunks: list[Chunk], sizes: ChunkSizes, pending: PendingTokens | None) -> dict[str, np.ndarray]:
        ends = list(accumulate(sizes.query_lens))
        placed = list(zip(chunks, ends, strict=True))
        logit_rows = [row for chunk, end in placed for row in range(end - chunk.num_logits, end)]
        arrays = {
            "input_ids": np.array([[token for chunk in chunks for token in chunk.tokens]]),
            "positions": np.array([[at for chunk in chunks for at in range(chunk.start, chunk.stop)]]),
            "logit_rows": np.array(logit_rows or [0]),  # some kernels refuse an empty tensor
            "slots": np.array([chunk.slot for chunk in chunks]),
            "query_starts": _int32([0, *ends]),
            "seq_lens": _int32(sizes.seq_lens),
        }
        if any(sizes.source_lens):
            arrays["source_lens"] = _int32(sizes.source_lens)
        if any(sizes.adapters):
            arrays["adapters"] = _int32(sizes.adapters).repeat(sizes.query_lens)
        new_pages = [
            (chunk.slot, column, page)
            for chunk in chunks
            for column, page in enumerate(chunk.new_pages, self._pages(chunk.start))
        ]
        if new_pages:
            arrays["new_pages"] = _int32(new_pages).T
        if waiting := [(each.slot, end - len(each.tokens)) for each, end in placed if each.tokens[0] == PENDING_TOKEN]:
            assert pending
            arrays["pending_rows"] = np.array([(row, pending.rows[slot]) for slot, row in waiting]).T
        return arrays

    def _gather(self, tables: torch.Tensor, slots: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        return tables[:, : self._pages(max(lengths))].index_select(0, slots)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


def _int32(values: object) -> np.ndarray:
    return np.array(values, np.int32)
