"""How much of a GPU a replica may use."""

import torch

from deployments.config import MEGABYTE

# Of a replica's share of a card, this much may hold weights and pages. The rest is for activations and graphs.
GPU_SHARE = 0.8
_CUDA_CONTEXT_BYTES = 500 * MEGABYTE


def card_bytes(index: int, share: float) -> int:
    """What a replica may allocate on a card. Ray's fractions are only bookkeeping, so it must keep to this itself."""
    return max(int(torch.cuda.get_device_properties(index).total_memory * min(share, 1)) - _CUDA_CONTEXT_BYTES, 0)


def weights_bytes(index: int, share: float) -> int:
    return int(card_bytes(index, share) * GPU_SHARE)
