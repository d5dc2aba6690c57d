"""Layers that an architecture may add to a model, and that the CPU's tuning knows how to pack."""

import torch


class HeadwiseLinear(torch.nn.Module):
    """A matrix for each head: [tokens, heads, in_features] to [tokens, heads, out_features]."""

    weight: torch.Tensor  # [heads, out_features, in_features]

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach(), persistent=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.einsum("thi,hoi->tho", inputs, self.weight)
