"""Moves what an encoder of images or of source text computes between its linear layers onto the CPU's kernels."""

import copy
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from deployments.engine.architecture import Architecture
from deployments.engine.attention.native import has_form_for

_IMPLEMENTATION = "modelyard_encoder"


class NativeGeluTanh(torch.nn.Module):
    """torch's tanh alone takes several times as long."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.modelyard.gelu_tanh.default(inputs)


def tune_encoder(architecture: Architecture) -> None:
    """Raises ArithmeticError, and changes nothing, if a kernel does not agree with torch."""
    model, images = architecture.model, architecture.encodes_media
    encoder = model.get_encoder("image" if images else None)
    if encoder is model or not (images or model.config.is_encoder_decoder):
        return
    _check_kernels()
    for name, module in list(encoder.named_modules()):
        if type(module) in (GELUTanh, NewGELUActivation):
            encoder.set_submodule(name, NativeGeluTanh())
        elif images and _is_sdpa_attention(module):  # with T5's bias, torch's own attention is as fast as ours
            module.config = copy.copy(module.config)  # the encoder goes on building its masks by the original
            module.config._attn_implementation_internal = _IMPLEMENTATION
    if images and hasattr(encoder, "embeddings"):
        encoder.embeddings.register_forward_hook(_make_contiguous)


def _is_sdpa_attention(module: Any) -> bool:
    return hasattr(module, "is_causal") and hasattr(module, "config") and module.config._attn_implementation == "sdpa"


def _make_contiguous(_: torch.nn.Module, __: Any, patches: Any) -> Any:
    """A convolution leaves them transposed, and every residual sum would inherit that."""
    return patches.contiguous() if isinstance(patches, torch.Tensor) else patches


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """[images, heads, patches, width] in; [images, patches, heads, width] out."""
    images, _, patches, width = query.shape
    sees_all = attention_mask is None and not module.is_causal and not kwargs.get("is_causal")
    is_plain = kwargs.get("position_bias") is None and query.shape == key.shape == value.shape
    if not (sees_all and is_plain and has_form_for(width)):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    pages = torch.arange(images + 1, dtype=torch.int32)  # each image is a sequence on a page of its own
    layout = pages * patches, torch.full_like(pages[1:], patches), pages[:-1, None]
    queries, scale = query.transpose(1, 2).flatten(0, 1), kwargs.get("scaling") or width**-0.5
    results = torch.ops.modelyard.attend.default(
        queries, None, None, key.contiguous(), value.contiguous(), width, *layout, scale, 0, 0.0, None, None
    )
    return results.unflatten(0, (images, patches)), None


def _check_kernels() -> None:
    heads = torch.randn(3, 2, 2, 100, 72, generator=torch.Generator().manual_seed(0))
    layer: Any = torch.nn.Module()
    layer.is_causal = False
    arguments = layer, heads[0], heads[1], heads[2], None
    for results, expected in (
        (NativeGeluTanh()(3 * heads), GELUTanh()(3 * heads)),
        (_attend(*arguments)[0], sdpa_attention_forward(*arguments)[0]),
    ):
        if not torch.allclose(results, expected, rtol=1e-4, atol=1e-5):
            raise ArithmeticError("the encoder's kernels do not agree with torch")


AttentionInterface.register(_IMPLEMENTATION, _attend)
