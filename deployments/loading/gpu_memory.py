"""How much of a GPU a replica may use."""

import torch

from deployments.config import MEGABYTE

# The fraction of a replica's GPU memory for weights and the KV cache. The rest is for activations and CUDA graphs.
GPU_SHARE = 0.8
_CUDA_CONTEXT_BYTES = 500 * MEGABYTE


def card_bytes(index: int, share: float) -> int:
    """The bytes that a replica may allocate on a GPU. Ray does not enforce GPU fractions, so the replica has to."""
    return max(int(torch.cuda.get_device_properties(index).total_memory * min(share, 1)) - _CUDA_CONTEXT_BYTES, 0)


def weights_bytes(index: int, share: float) -> int:
    return int(card_bytes(index, share) * GPU_SHARE)
