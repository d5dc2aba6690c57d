"""Attention over texts that are packed into one row, each of which sees only itself."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from deployments.engine.failures import Unbatchable

IMPLEMENTATION = "modelyard_pooling"


class PackedAttention:
    """In plain torch. An instance serves every layer of one step."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._lengths = lengths.tolist()

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, causal: bool
    ) -> torch.Tensor:
        """The arguments and the result are [tokens, heads, width]."""
        split = (tensor.transpose(0, 1)[None].split(self._lengths, dim=2) for tensor in (queries, keys, values))
        attend = partial(scaled_dot_product_attention, scale=scale, is_causal=causal, enable_gqa=True)
        outputs = [attend(*text) for text in zip(*split, strict=True)]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])


class NativePackedAttention(PackedAttention):
    """On the CPU kernel for paged attention. Each token of the row is a page of its own."""

    def __init__(self, lengths: np.ndarray) -> None:
        starts = np.concatenate([[0], lengths.cumsum()])
        tables = starts[:-1, None] + np.arange(lengths.max())
        self._layout = [torch.from_numpy(array.astype(np.int32)) for array in (starts, lengths, tables)]

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, causal: bool
    ) -> torch.Tensor:
        pages = keys[:, :, None], values[:, :, None]
        return torch.ops.modelyard.attend.default(
            queries, keys if causal else None, None, *pages, values.shape[2], *self._layout, scale, 0, 0.0, None, None
        )


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """What the model's layers call. [1, heads, tokens, width] in; [1, tokens, heads, width] out."""
    if "packed_attention" not in kwargs or attention_mask is not None:
        raise Unbatchable("its layers build their own mask, or do not pass arguments on to the attention")
    if kwargs.get("softcap") or kwargs.get("s_aux") is not None:
        raise Unbatchable("its attention has a soft cap or sinks")
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return kwargs["packed_attention"](queries, keys, values, scale, causal)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
