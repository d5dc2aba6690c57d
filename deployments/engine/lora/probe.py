"""A made-up adapter that updates every layer, for the self-check."""

from typing import Any

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.lora.adapter import Adapter
from deployments.loading.lora.layers import LoraUpdate, adaptable_layers, device_of, features_of
from deployments.loading.lora.mixtures import is_grouped

_ID = -1  # a rank's other adapters are numbered by its scheduler
_RANK = 3
_STRENGTH = 0.1  # enough to show above the rounding of 16 bits, and too little to make the model chaotic


def probe_adapter(architecture: Architecture) -> Adapter:
    generator = torch.Generator().manual_seed(0)

    def update(layer: Any) -> LoraUpdate:
        inputs, outputs = features_of(layer)
        shape = (layer.num_groups, 1) if is_grouped(layer) else (_RANK,)  # there may be hundreds of experts
        down, up = (torch.randn(*shape, size, generator=generator) for size in (inputs, outputs))
        down *= _STRENGTH if isinstance(layer, torch.nn.Embedding) else inputs**-0.5
        down, up = (each.to(device_of(layer), architecture.dtype) for each in (down, up))
        return LoraUpdate(down, up, _STRENGTH)

    updates = {ref: update(ref.layer) for ref in adaptable_layers(architecture.model).values()}
    return Adapter(updates | architecture.derive_updates(updates), id=_ID)
