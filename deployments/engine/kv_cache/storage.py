"""The memory that holds keys and values."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class KVSpec:
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """For each attention layer, on that layer's device: [pages, page size, heads, width].

    Nothing is initialised, so on the CPU a page costs memory only once it is used, and a slot that no token was
    written to may hold NaN: never read one, not even under a mask.
    """

    keys: dict[int, torch.Tensor]
    values: dict[int, torch.Tensor]

    @classmethod
    def allocate(cls, shapes: dict[int, KVSpec], pages: int, page_size: int) -> "KVCache":
        def empty(shape: KVSpec, width: int) -> torch.Tensor:
            if shape.device.type == "cpu":  # a head's rows lie together, which is how the CPU kernel reads them
                return torch.empty(pages, shape.heads, page_size, width, dtype=shape.dtype).transpose(1, 2)
            return torch.empty(pages, page_size, shape.heads, width, dtype=shape.dtype, device=shape.device)

        return cls(
            {layer: empty(shape, shape.key_width) for layer, shape in shapes.items()},
            {layer: empty(shape, shape.value_width) for layer, shape in shapes.items()},
        )

    @property
    def page_size(self) -> int:
        return next(iter(self.keys.values())).shape[1]

    def slots(self, pages: list[int], positions: np.ndarray) -> np.ndarray:
        """[2, positions]: the page of each position, and its row in that page."""
        index, row = np.divmod(positions, self.page_size)
        return np.stack([np.asarray(pages)[index], row])

    def write(self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """keys and values: [tokens, heads, width]."""
        page, row = slots.to(keys.device)
        self.keys[layer][page, row] = keys
        self.values[layer][page, row] = values
