"""Packs a model's linear layers, experts and embeddings, one module at a time, so that it can serve meanwhile."""

import copy
from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from deployments.engine.cpu.embedding import PackedEmbedding
from deployments.engine.cpu.linear import PackedGroupedLinear, PackedLinear, pack, pack_groups
from deployments.engine.cpu.quantized import pack_quantized
from deployments.engine.layers import HeadwiseLinear
from deployments.loading.lora.mixtures import ExpertProjection, projections, run_experts
from deployments.loading.quantized.codes import narrowest
from deployments.loading.quantized.layers import LINEAR_TYPES, QuantizedLinear, matrix_of

_IMPLEMENTATION = "modelyard"


def packable_names(model: torch.nn.Module) -> list[str]:
    """A subclass of a linear layer may compute something else, so only the classes themselves count."""
    kinds = (*LINEAR_TYPES, QuantizedLinear, HeadwiseLinear)
    layers = [name for name, module in list(model.named_modules()) if type(module) in kinds or _is_experts(module)]
    return layers + _token_tables(model)


def pack_module(model: torch.nn.Module, name: str) -> None:
    """On a model without weights (on the meta device) it builds the same modules, which is what the compiler needs."""
    module: Any = model.get_submodule(name)
    if _is_experts(module):
        plain = module.up_projection, module.down_projection
        _give_projections(module, *(pack_groups(each.matrices, each.biases) for each in plain))
    elif isinstance(module, torch.nn.Embedding):
        _pack_embedding(model, module)
    elif isinstance(module, QuantizedLinear):
        model.set_submodule(name, pack_quantized(module))
    else:
        model.set_submodule(name, pack_groups(module.weight) if isinstance(module, HeadwiseLinear) else pack(module))


def restore_module(model: torch.nn.Module, name: str, tensors: dict[str, torch.Tensor]) -> None:
    """Gives a module the form that `pack_module` once did, with its `stored` among the tensors."""
    module: Any = model.get_submodule(name)
    if _is_experts(module):
        packed = [
            PackedGroupedLinear(tensors[f"{name}.{part}.stored"], None, getattr(module, part).out_features)
            for part in ("up_projection", "down_projection")
        ]
        _give_projections(module, *packed)
    elif isinstance(module, torch.nn.Embedding):
        model.set_submodule(name, PackedEmbedding(tensors[f"{name}.stored"], module.padding_idx))
    else:
        model.set_submodule(name, PackedLinear(tensors[f"{name}.stored"], None, None, matrix_of(module)))


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the buffers, in the order of their names."""
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    return dict(sorted(tensors.items()))


def unpacked_bytes(model: Any) -> int:
    """The model's size as it is read from its checkpoint, also if it came packed from the cache."""
    packed = [each.stored for each in model.modules() if isinstance(each, PackedLinear | PackedGroupedLinear)]
    return model.get_memory_footprint() + sum(each.nbytes for each in packed if each.itemsize == 2)


def stored_bytes(model: Any) -> int:
    """What its tensors take now. A tied output layer that is a view of the embeddings adds nothing."""
    total = end = 0
    for start, size in sorted((each.data_ptr(), each.nbytes) for each in named_tensors(model).values()):
        total += max(start + size - max(start, end), 0)
        end = max(end, start + size)
    return total


def _token_tables(model: Any) -> list[str]:
    # transformers takes a model's dtype and device from its first parameter, so one must remain: a norm's weight.
    has_norm = any(name.endswith(".weight") and each.ndim == 1 for name, each in model.named_parameters())
    if not has_norm or not model.can_generate():
        return []
    tokens = getattr(model.get_input_embeddings(), "num_embeddings", None)
    plain = ((name, each) for name, each in model.named_modules() if type(each) is torch.nn.Embedding)
    return [name for name, each in plain if each.num_embeddings == tokens and each.max_norm is None]


def _pack_embedding(model: torch.nn.Module, embedding: torch.nn.Embedding) -> None:
    """Also packs those that share its table, as T5's do, so that they go on sharing it."""
    if isinstance(embedding, PackedEmbedding):
        return
    table = embedding.weight
    stored = table.detach().to(narrowest(table))
    for name, each in list(model.named_modules(remove_duplicate=False)):
        if type(each) is torch.nn.Embedding and each.weight is table:
            model.set_submodule(name, PackedEmbedding(stored, each.padding_idx))


def _is_experts(module: Any) -> bool:
    """Whether it is a mixture's experts, with plain float32 weights."""
    layer = getattr(module, projections(module).get("down_proj", ""), None)
    return isinstance(layer, ExpertProjection) and layer.matrices.dtype == torch.float32


def _give_projections(experts: Any, *packed: PackedGroupedLinear) -> None:
    for each in (experts.up_projection, experts.down_projection):
        delattr(experts, each.parameter)
    experts.up_projection, experts.down_projection = packed
    experts.config = copy.copy(experts.config)  # the layers share their config, and the others are not packed yet
    experts.config._experts_implementation_internal = _IMPLEMENTATION


ExpertsInterface.register(_IMPLEMENTATION, run_experts)
