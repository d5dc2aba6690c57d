"""Linear layers laid out for the kernel in linear.h."""

from typing import Any

import torch

from deployments.loading.quantization import StoredLinear, matrix_of


class PackedLinear(StoredLinear):
    """`stored` is [panels, in_features, panel width]."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.modelyard.linear.default(inputs, self.stored, self.scales, self.bias, self.out_features)

    def matrix(self) -> torch.Tensor:
        panels = self.stored
        if panels.dtype == torch.bfloat16:
            panels = panels.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        return panels.transpose(1, 2).flatten(0, 1)[: self.out_features]


def pack(layer: Any) -> PackedLinear:
    """Raises ArithmeticError if the kernel does not give the layer's own results."""
    matrix, width = _narrowest(matrix_of(layer)), torch.ops.modelyard.panel_width()
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, gap)) if (gap := -len(matrix) % (2 * width)) else matrix
    if matrix.dtype == torch.bfloat16:  # a feature from each half of the panel shares 32 bits with its partner
        panels = padded.unflatten(0, (-1, 2, width // 2)).permute(0, 3, 2, 1).flatten(2)
    else:
        panels = padded.unflatten(0, (-1, width)).transpose(1, 2)
    like = torch.empty(()).expand(matrix.shape)
    packed = PackedLinear(panels.contiguous(), getattr(layer, "scales", None), layer.bias, like)
    inputs = torch.randn(3, packed.in_features, generator=torch.Generator().manual_seed(0))
    expected = layer(inputs)
    if not (packed(inputs) - expected).norm() <= 1e-4 * expected.norm():
        raise ArithmeticError("the linear kernel does not agree with torch")
    return packed


def _narrowest(matrix: torch.Tensor) -> torch.Tensor:
    """In 16 bits if that loses nothing, as when the checkpoint has no more. Decoding is bound by the bytes it reads."""
    for dtype in (torch.bfloat16, torch.float16) if matrix.is_floating_point() else ():
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in matrix.split(256)):
            return matrix.to(dtype)
    return matrix
