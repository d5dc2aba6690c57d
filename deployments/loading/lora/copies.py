"""PEFT saves a copy of the base's embeddings beside an adapter that updates them. It must still be the base's."""

import torch

from deployments.loading.lora.base import LoraBase
from deployments.loading.lora.config import needs_own_entry
from deployments.loading.lora.layers import LayerRef
from deployments.loading.lora.tensors import Saved
from deployments.loading.quantized.layers import HoldsCodes

# A trainer may have held the base in bfloat16 or float16, whatever dtype it then saved the copy in.
_RELATIVE, _ABSOLUTE = 2**-7, 2**-24
_QUANTIZATION_ERROR = 0.2  # of a row's length; 4 bits leave about half of this
_ROWS = 1024  # are compared at a time


def check_copy(copy: Saved, ref: LayerRef | None, base: LoraBase) -> None:
    """Raises unless a tensor that is no LoRA matrix is what the base has already. `ref` is the layer that it names."""
    kind = copy.name.rpartition(".")[2]
    layer = ref.layer if ref else None  # held, since the engine may replace it meanwhile
    own = getattr(layer, kind, None) if kind in ("weight", "bias") else None
    is_output = ref is not None and ref == base.layers.get(base.output_layer)
    is_table = is_output or isinstance(layer, torch.nn.Embedding)
    if isinstance(own, torch.Tensor) and copy.dtype and copy.shape and copy.shape[1:] == own.shape[1:]:
        rows = copy.shape[0]
        # Many tables have spare rows, which resizing them to the tokenizer cuts off. No token is ever read from those.
        if is_table and (rows > len(own) or (rows < len(own) and rows < base.text.size)):
            raise needs_own_entry(
                f"an adapter with added tokens or resized embeddings ({rows} rows, where the base has {len(own)}) "
                "cannot share a base"
            )
        if ref and base.weight_of:
            own = base.weight_of(ref, kind)
        if own.is_meta and is_table:  # `modelyard check` has no values to compare
            return
        quantized = is_table and (isinstance(layer, HoldsCodes) or base.is_gguf)  # which may have been widened
        if not own.is_meta and rows <= len(own) and _is_close(copy, own, quantized):
            return
    what = "biases" if kind == "bias" else "embeddings" if is_table else "weights besides its updates"
    raise needs_own_entry(f"an adapter with trained {what} ({copy.name}) cannot share a base")


def _is_close(copy: Saved, own: torch.Tensor, quantized: bool) -> bool:
    own = own.detach()[: copy.shape[0]]  # unpacks a packed layer's weight, once
    for first in range(0, len(own), _ROWS):
        theirs, ours = copy.read(first, first + _ROWS).float(), own[first : first + _ROWS].to("cpu", torch.float32)
        if quantized and ours.ndim == 2:
            if not ((theirs - ours).norm(dim=1) <= _QUANTIZATION_ERROR * ours.norm(dim=1) + 1e-3).all():
                return False
        elif not torch.allclose(theirs, ours, _RELATIVE, _ABSOLUTE):
            return False
    return True
