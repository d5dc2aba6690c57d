"""Linear layers that keep their weights in a form of their own, such as int8 or codes with group scales."""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from deployments.loading.quantized.codes import PANEL, Codes, dequantize, pack_codes

# Weights that are dequantized at a time. On the CPU they stay in its cache; a GPU needs few and large calls.
_BLOCK_ON_CPU, _BLOCK_ELSEWHERE = 2**20, 2**25


class StoredLinear(torch.nn.Module):
    """Some models read a layer's `weight`, most often only for its dtype; it is unpacked if its values are used."""

    weight: "UnpackedWeight"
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
        self.weight = UnpackedWeight(self, like)

    def matrix(self) -> torch.Tensor:
        """[out_features, in_features], before the scales."""
        return self.stored


class UnpackedWeight(torch.Tensor):
    layer: Any  # a weak reference to its linear layer or embedding

    def __new__(cls, layer: torch.nn.Module, like: torch.Tensor) -> "UnpackedWeight":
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


class HoldsCodes(torch.nn.Module):
    """A layer whose buffers are the fields of `Codes`. Several layers may share them."""

    bits: int
    weight: "UnpackedWeight"

    def hold(self, codes: Codes, bits: int) -> None:
        self.bits = bits
        for name, tensor in codes._asdict().items():
            self.register_buffer(name, tensor)

    @property
    def codes(self) -> Codes:
        return Codes(*(getattr(self, name) for name in Codes._fields))

    def rows(self, rows: torch.Tensor | slice) -> torch.Tensor:
        """These rows of the weight."""
        codes = self.codes
        values = dequantize(codes, self.bits, self.weight.shape[1], rows).to(self.weight.dtype)
        return values if codes.order is None else torch.empty_like(values).index_copy_(1, codes.order, values)

    def matrix(self) -> torch.Tensor:
        return torch.cat([self.rows(block) for block in self._blocks()])

    def _blocks(self) -> list[slice]:
        rows, columns = self.weight.shape
        size = _BLOCK_ON_CPU if self.codes.stored.is_cpu else _BLOCK_ELSEWHERE
        step = max(size // (columns * PANEL), 1) * PANEL
        return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


class QuantizedLinear(HoldsCodes, StoredLinear):
    """weight[o, i] = value(codes[o, i]) * scales[o, group of i] + offsets[o, group of i]."""

    rounding: torch.nn.Module | None  # of the inputs, for a checkpoint that quantizes those too

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        offsets: torch.Tensor | None,
        bias: torch.Tensor | None,
        *,
        bits: int,
        dtype: torch.dtype,
        codebook: torch.Tensor | None = None,
        order: torch.Tensor | None = None,
        rounding: torch.nn.Module | None = None,
    ) -> None:
        """codes: uint8 [out_features, in_features], each of 4 or 8 bits. scales and offsets: [out_features, groups].

        A code's value is `codebook[code]`, or else `code - 2**(bits - 1)`. With `order`, column i of the codes meets
        the input feature `order[i]`. `dtype` is that of the arithmetic.
        """
        packed = pack_codes(codes, scales, offsets, bits, codebook, order)
        like = torch.empty((), dtype=dtype, device=codes.device).expand(codes.shape)
        super().__init__(packed.stored, None, None if bias is None else bias.to(like), like)
        self.hold(packed, bits)
        self.rounding = rounding

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        codes, inputs = self.codes, inputs.to(self.stored.device)
        if self.rounding is not None:
            inputs = self.rounding(inputs)
        if codes.order is not None:
            inputs = inputs[..., codes.order]
        outputs = inputs.new_empty(*inputs.shape[:-1], self.out_features)
        for block in self._blocks():
            weights = dequantize(codes, self.bits, self.in_features, block).to(inputs.dtype)
            bias = None if self.bias is None else self.bias[block]
            outputs[..., block] = torch.nn.functional.linear(inputs, weights, bias)
        return outputs


class QuantizedEmbedding(HoldsCodes, torch.nn.Embedding):  # type: ignore[misc]
    """Looks up rows of `table`, whose storage it shares. Some models multiply their embeddings by a `scale`."""

    scales = None  # as for a StoredLinear without a scale for each row

    def __init__(self, table: HoldsCodes, *, padding_idx: int | None = None, scale: float = 1.0) -> None:
        rows, columns = table.weight.shape
        super().__init__(rows, columns, padding_idx, _weight=torch.empty(rows, columns, device="meta"))
        del self.weight
        self.weight = UnpackedWeight(self, table.weight)
        self.embed_scale = float(scale)
        self.hold(table.codes, table.bits)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self.rows(input.flatten().to(self.codes.stored.device)).view(*input.shape, self.embedding_dim)
        return rows if self.embed_scale == 1 else rows * self.embed_scale


def matrix_of(layer: Any) -> torch.Tensor:
    if isinstance(layer, StoredLinear):
        return layer.matrix()
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


LINEAR_TYPES = (torch.nn.Linear, Conv1D, Int8Linear)
# Errors in experts' routers change the text most. DeepSeek's expansion of its latents is also read as a plain matrix.
_NEVER_QUANTIZED = ("gate", "router", "kv_b_proj")


def is_quantizable(model: Any, name: str) -> bool:
    """Not the output layer, nor any subclass of a linear layer, which may compute something else."""
    layer = model.get_submodule(name)
    plain = type(layer) in (torch.nn.Linear, Conv1D)
    return plain and name.rpartition(".")[2] not in _NEVER_QUANTIZED and layer is not model.get_output_embeddings()


def quantize(model: Any) -> None:
    for name in [name for name, _ in model.named_modules() if is_quantizable(model, name)]:
        model.set_submodule(name, Int8Linear(model.get_submodule(name)))
