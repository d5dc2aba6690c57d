"""Which part of a weight a rank holds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_ALIGNMENT = 8  # features; torch's kernel for experts needs rows of whole 16 bytes


class Shard(NamedTuple):
    rank: int
    size: int  # the number of ranks

    def part(self, total: int) -> range:
        """The rank's share of this many features. Shares differ a little where they cannot be equal."""
        unit = _ALIGNMENT if total % self.size and total % _ALIGNMENT == 0 and total >= _ALIGNMENT * self.size else 1
        start, stop = (total // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def shared_heads(self, heads: int, shared: int) -> list[int]:
        """Which of `shared` key/value heads the rank's part of `heads` query heads reads.

        Each must serve equally many of the rank's query heads, so one may be listed several times.
        """
        own, group = self.part(heads), heads // shared
        return [head // group for head in own[:: math.gcd(len(own), group)]]


@dataclass(frozen=True)
class Cut:
    """Some stretches along one axis of a tensor, joined in this order."""

    axis: int  # counted from the last, so that it also holds for one expert's matrix
    whole: int  # the length of that axis
    spans: tuple[range, ...]
    of_inputs: bool = False  # whether these are the layer's inputs, which makes its outputs a partial sum

    @property
    def length(self) -> int:
        return sum(map(len, self.spans))

    def shape(self, whole: torch.Size) -> list[int]:
        shape = list(whole)
        shape[self.axis] = self.length
        return shape

    def take(self, source: Any) -> torch.Tensor:
        """Copies its part of a tensor, or reads only that part of a safetensors slice."""
        after = (slice(None),) * (-1 - self.axis)
        return torch.cat([source[..., span.start : span.stop, *after] for span in self.spans], self.axis)

    def put(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        """Undoes `take`."""
        whole.index_copy_(self.axis, torch.tensor([index for span in self.spans for index in span]), part)
