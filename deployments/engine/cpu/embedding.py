"""A table of token embeddings in 16 bits, where that changes no weight."""

import torch

from deployments.loading.quantized.layers import UnpackedWeight


class PackedEmbedding(torch.nn.Embedding):
    """Widens the rows that it looks up to float32."""

    stored: torch.Tensor
    scales = None  # as for a StoredLinear without a scale for each row

    def __init__(self, stored: torch.Tensor, padding_idx: int | None) -> None:
        rows, columns = stored.shape
        super().__init__(rows, columns, padding_idx, _weight=torch.empty(rows, columns, device="meta"))
        del self.weight
        self.weight = UnpackedWeight(self, torch.empty(()).expand(rows, columns))
        self.register_buffer("stored", stored)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(input, self.stored).float()

    def matrix(self) -> torch.Tensor:
        return self.stored
