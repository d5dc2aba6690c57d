"""Linear layers laid out for the kernel in linear.h."""

from typing import Any

import torch

from deployments.loading.quantized.codes import narrowest
from deployments.loading.quantized.layers import StoredLinear, matrix_of


class PackedLinear(StoredLinear):
    """`stored` is [panels, in_features, panel width]."""

    def forward(self, inputs: torch.Tensor, *lora: Any) -> torch.Tensor:
        """NativeLora passes the further arguments."""
        return torch.ops.modelyard.linear.default(inputs, self.stored, self.scales, self.bias, self.out_features, *lora)

    def matrix(self) -> torch.Tensor:
        panels = self.stored
        if panels.dtype == torch.bfloat16:
            panels = panels.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        return panels.transpose(1, 2).flatten(0, 1)[: self.out_features]


class PackedLinearGelu(torch.nn.Module):
    """A layer and the GELU after it in one pass, which saves reading and writing a model's widest activations."""

    def __init__(self, layer: PackedLinear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        return torch.ops.modelyard.linear_gelu.default(
            inputs, layer.stored, layer.scales, layer.bias, layer.out_features
        )


class PackedGroupedLinear(torch.nn.Module):
    """Several matrices of one shape, such as experts or heads, of which each row of the input names one."""

    stored: torch.Tensor  # [groups, panels, in_features, panel width]
    bias: torch.Tensor | None  # [groups, out_features]

    def __init__(self, stored: torch.Tensor, bias: torch.Tensor | None, out_features: int) -> None:
        super().__init__()
        self.num_groups, self.in_features, self.out_features = len(stored), stored.shape[2], out_features
        self.register_buffer("stored", stored)
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, inputs: torch.Tensor, groups: torch.Tensor | None = None, lora: Any = ()) -> torch.Tensor:
        """[tokens, k, out_features], from inputs [tokens, k, in_features] and their groups [tokens, k].

        Inputs of [tokens, in_features] go through each of their token's k groups. Without `groups`, a token's k-th
        input goes through the k-th matrix. NativeLora passes `lora`.
        """
        return torch.ops.modelyard.grouped_linear.default(
            inputs, self.stored, self.bias, groups, self.out_features, *lora
        )


def pack(layer: Any) -> PackedLinear:
    """Raises ArithmeticError if the kernel does not give the layer's own results."""
    matrix = matrix_of(layer)
    like = torch.empty(()).expand(matrix.shape)
    packed = PackedLinear(_panels(matrix.to(narrowest(matrix))), getattr(layer, "scales", None), layer.bias, like)
    if not matrix.is_meta:
        check_packed(packed, layer)
    return packed


def check_packed(packed: PackedLinear, layer: torch.nn.Module) -> None:
    inputs = _random(3, packed.in_features)
    expected = layer(inputs)
    _check(packed(inputs), expected)
    _check(packed(inputs[:1]), expected[:1])  # a single row has code of its own


def pack_groups(matrices: torch.Tensor, bias: torch.Tensor | None = None) -> PackedGroupedLinear:
    """matrices: [groups, out_features, in_features]. Raises ArithmeticError as `pack` does."""
    dtype = narrowest(matrices)
    packed = PackedGroupedLinear(torch.stack([_panels(each.to(dtype)) for each in matrices]), bias, matrices.shape[1])
    if not matrices.is_meta:
        inputs = _random(3, len(matrices), matrices.shape[2])
        _check(packed(inputs), torch.einsum("tgi,goi->tgo", inputs, matrices) + (0 if bias is None else bias))
    return packed


def _panels(matrix: torch.Tensor) -> torch.Tensor:
    width = torch.ops.modelyard.panel_width()
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, gap)) if (gap := -len(matrix) % (2 * width)) else matrix
    if matrix.dtype == torch.bfloat16:  # a feature from each half of the panel shares 32 bits with its partner
        return padded.unflatten(0, (-1, 2, width // 2)).permute(0, 3, 2, 1).flatten(2).contiguous()
    return padded.unflatten(0, (-1, width)).transpose(1, 2).contiguous()


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def _check(results: torch.Tensor, expected: torch.Tensor) -> None:
    if not (results - expected).norm() <= 1e-4 * expected.norm():
        raise ArithmeticError("the linear kernel does not agree with torch")
