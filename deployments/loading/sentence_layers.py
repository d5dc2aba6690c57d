"""Builds the layers that a sentence-transformers model applies to its pooled vectors."""

from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from deployments.loading.failures import explaining
from deployments.loading.files import MODULE_WEIGHTS
from deployments.loading.sentence_config import Module
from deployments.protocol.errors import LoadFailed


class Dense(torch.nn.Module):
    """Here and below, the attributes have the names that the weights are saved under."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        widths = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(*widths, bias=config.get("bias", True))
        self.activation_function = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: torch.nn.Module | None = None
        if config.get("use_residual"):
            self.residual = torch.nn.Identity() if widths[0] == widths[1] else torch.nn.Linear(*widths, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        outputs = self.activation_function(self.linear(vectors))
        return outputs if self.residual is None else outputs + self.residual(vectors)


class LayerNorm(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(config["dimension"])

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.norm(vectors)


class Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


def load_layers(modules: tuple[Module, ...]) -> torch.nn.Module:
    """In float32, whatever the model's dtype."""
    return torch.nn.Sequential(*map(_load, modules)).eval().requires_grad_(False)


def _load(module: Module) -> torch.nn.Module:
    if module.kind == "Normalize":
        return Normalize()
    files = [module.folder / name for name in MODULE_WEIGHTS if (module.folder / name).is_file()]
    if not files:
        raise LoadFailed(f"the layer in {module.folder.name} has no weights: no {' or '.join(MODULE_WEIGHTS)}")
    with explaining(f"the layer in {module.folder.name}"):
        layer = (Dense if module.kind == "Dense" else LayerNorm)(module.config)
        layer.load_state_dict(load_state_dict(str(files[0])))
    return layer


def _activation(name: str) -> torch.nn.Module:
    """The name comes from the checkpoint, so it is looked up in torch.nn and never imported."""
    found = getattr(torch.nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise LoadFailed(f"the activation {name} of a dense layer is not one of torch.nn")
    return found()
