"""Moves a pooling model's linear layers onto the CPU's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers.activations import GELUActivation

from deployments.engine.cpu.linear import PackedLinear, PackedLinearGelu
from deployments.engine.cpu.packing import pack_module, packable_names

# The names of a linear layer and of the activation that alone reads its outputs, in BERT's kin and in DistilBERT.
_LAYER_AND_ACTIVATION = (("dense", "intermediate_act_fn"), ("lin1", "activation"))


@contextmanager
def packed_unless_it_fails(model: torch.nn.Module) -> Iterator[None]:
    """The model keeps the kernels if the block ends without an error. Otherwise it gets its own layers back."""
    before = {name: module for name, module in model.named_modules() if not list(module.children())}
    try:
        for name in packable_names(model):
            if name in before:  # not experts, which are packed in place and could not be put back
                pack_module(model, name)
        for module in list(model.modules()):
            _fuse_gelu(module)
        yield
    except Exception:
        for name, module in before.items():
            model.set_submodule(name, module)
        raise


def _fuse_gelu(module: torch.nn.Module) -> None:
    for layer_name, activation_name in _LAYER_AND_ACTIVATION:
        layer, activation = getattr(module, layer_name, None), getattr(module, activation_name, None)
        if type(layer) is PackedLinear and type(activation) is GELUActivation:
            setattr(module, layer_name, PackedLinearGelu(layer))
            setattr(module, activation_name, torch.nn.Identity())
