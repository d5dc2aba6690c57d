"""Linear layers that keep their weights in a form of their own, and int8 as one such form."""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D


class StoredLinear(torch.nn.Module):
    """Some models read a layer's `weight`, most often only for its dtype; it is unpacked if its values are used."""

    stored: torch.Tensor
    scales: torch.Tensor | None  # [out_features]
    bias: torch.Tensor | None

    def __init__(
        self, stored: torch.Tensor, scales: torch.Tensor | None, bias: torch.Tensor | None, like: torch.Tensor
    ) -> None:
        """`like` has the shape [out_features, in_features], and the dtype of the arithmetic."""
        super().__init__()
        self.out_features, self.in_features = like.shape
        for name, tensor in {"stored": stored, "scales": scales, "bias": bias}.items():
            self.register_buffer(name, None if tensor is None else tensor.detach())
        self.weight = _Weight(self, like)

    def matrix(self) -> torch.Tensor:
        """[out_features, in_features], before the scales."""
        return self.stored


class _Weight(torch.Tensor):
    layer: Any  # a weak reference to its StoredLinear

    def __new__(cls, layer: StoredLinear, like: torch.Tensor) -> "_Weight":
        weight = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        weight.layer = weakref.proxy(layer)
        return weight

    def unpack(self) -> torch.Tensor:
        matrix, scales = self.layer.matrix().to(self.dtype), self.layer.scales
        return matrix if scales is None else matrix * scales[:, None]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return function(*args, **kwargs)


class Int8Linear(StoredLinear):
    """Each output feature has its own scale. Inputs are not quantized."""

    def __init__(self, layer: Any) -> None:
        matrix = matrix_of(layer)
        scales = (matrix.abs().amax(1).float() / 127).to(matrix.dtype).clamp(min=torch.finfo(matrix.dtype).tiny)
        stored = (matrix.float() / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
        super().__init__(stored, scales, layer.bias, matrix)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # Over several cards, accelerate moved the inputs of the layer that this one replaces.
        return torch.nn.functional.linear(inputs.to(self.stored.device), self.weight.unpack(), self.bias)


def matrix_of(layer: Any) -> torch.Tensor:
    if isinstance(layer, StoredLinear):
        return layer.matrix()
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


LINEAR_TYPES = (torch.nn.Linear, Conv1D, Int8Linear)
# Errors in experts' routers change the text most. DeepSeek's expansion of its latents is also read as a plain matrix.
_NEVER_QUANTIZED = ("gate", "router", "kv_b_proj")


def quantize(model: Any) -> None:
    """Leaves alone the output layer, and any subclass of a linear layer, which may compute something else."""
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, Conv1D)]:
        layer = model.get_submodule(name)
        if name.rpartition(".")[2] not in _NEVER_QUANTIZED and layer is not model.get_output_embeddings():
            model.set_submodule(name, Int8Linear(layer))
