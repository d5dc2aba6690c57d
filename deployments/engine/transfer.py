"""Copies from the host to the model's device."""

import numpy as np
import torch


def upload(values: object, device: torch.device) -> torch.Tensor:
    """Takes an array, or nested lists of numbers, and does not wait for the device."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)
