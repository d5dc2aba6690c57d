"""One step: chunks of several sequences, packed into one row of tokens."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from deployments.engine.sequence import Chunk


@dataclass
class Step:
    """A compiled or captured step sees `tensors` alone, so all that the model needs must be in there."""

    tensors: dict[str, torch.Tensor]
    chunks: list[Chunk] = field(default_factory=list)
    states: list[Any] = field(default_factory=list)  # each chunk's new recurrent state, kept only if the step succeeds


def pack(chunks: list[Chunk]) -> dict[str, np.ndarray]:
    ends = list(accumulate(chunk.size for chunk in chunks))
    rows = [row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.logit_rows, end)]
    arrays = {
        "tokens": np.array([[token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.stop]]]),
        "positions": np.array([[position for chunk in chunks for position in range(chunk.start, chunk.stop)]]),
        "logit_rows": np.array(rows or [0]),  # kernels dislike empty tensors
        "query_starts": np.array([0, *ends], np.int32),
        "lengths": np.array([chunk.stop for chunk in chunks], np.int32),
        "tables": _table([chunk.sequence.pages for chunk in chunks]),
    }
    if chunks[0].sequence.source:
        arrays["source_lengths"] = np.array([len(chunk.sequence.source) for chunk in chunks], np.int32)
        arrays["source_tables"] = _table([chunk.sequence.source_pages for chunk in chunks])
    return arrays


def _table(pages: list[list[int]]) -> np.ndarray:
    table = np.zeros((len(pages), max(map(len, pages))), np.int32)
    for row, numbers in zip(table, pages, strict=True):
        row[: len(numbers)] = numbers
    return table
