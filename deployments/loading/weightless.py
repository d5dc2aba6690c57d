"""A model's layers without their weights, on the meta device."""

from typing import Any

import torch
import transformers

from deployments.config import ModelSettings
from deployments.loading.hub_kernels import allow_hub_kernels, avoid_hub_kernels


def weightless_model(config: Any, settings: ModelSettings) -> Any:
    """It runs none of a repository's code, and from here on this process loads no Hub kernel."""
    allow_hub_kernels(False)  # building a model loads them even on the meta device
    avoid_hub_kernels(config)
    with torch.device("meta"):
        return getattr(transformers, str(settings.traits.auto_class)).from_config(config, trust_remote_code=False)
