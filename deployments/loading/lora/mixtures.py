"""Layers for the matrix products that a mixture of experts computes on bare parameters.

transformers' experts and routers have no linear layers that an adapter could hook into. So each gets `Projection`s,
which hold no weights of their own, and which it computes through only while they are `in_use`.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Projection(torch.nn.Module):
    def __init__(self, owner: torch.nn.Module, parameter: str, in_features: int, out_features: int) -> None:
        super().__init__()
        self.parameter = parameter  # its name in the owner
        self.in_features, self.out_features = in_features, out_features
        self.device = getattr(owner, parameter).device
        self._owner = weakref.ref(owner)

    @property
    def owner(self) -> Any:
        return self._owner()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with forwarding(self.owner, self._owners_forward()):
            yield

    def _owners_forward(self) -> Callable[..., Any]:
        raise NotImplementedError


class ExpertProjection(Projection):
    """It is called as PackedGroupedLinear is, which takes its place on the CPU."""

    def __init__(self, experts: Any, parameter: str) -> None:
        num_experts, *features = getattr(experts, parameter).shape
        super().__init__(experts, parameter, *(features if experts.is_transposed else reversed(features)))
        self.num_groups = num_experts

    @property
    def matrices(self) -> torch.Tensor:
        """[experts, out_features, in_features]"""
        weights = getattr(self.owner, self.parameter).detach()
        return weights.mT if self.owner.is_transposed else weights

    @property
    def biases(self) -> torch.Tensor | None:
        return getattr(self.owner, f"{self.parameter}_bias") if self.owner.has_bias else None

    def forward(self, inputs: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        outputs = grouped_product(inputs, self.matrices.mT, groups)
        return outputs if self.biases is None else outputs + self.biases[groups]

    def _owners_forward(self) -> Callable[..., Any]:
        return partial(run_experts, self.owner)


class RouterProjection(Projection):
    def __init__(self, router: Any) -> None:
        super().__init__(router, "weight", *reversed(router.weight.shape))

    def forward(self, *arguments: Any) -> torch.Tensor:
        return torch.nn.functional.linear(*arguments)

    def _owners_forward(self) -> Callable[..., Any]:
        return partial(self._run_router, self.owner.forward)

    def _run_router(self, own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _LinearThrough(self):
            return own_forward(*args, **kwargs)


class _LinearThrough(TorchFunctionMode):
    """Has a layer take the calls of torch's `linear`."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._layer if function is torch.nn.functional.linear else function)(*args, **kwargs or {})


def projections(module: Any) -> dict[str, str]:
    """Gives a module its projections, unless it has them. Returns their attributes by their parameters' names."""
    if hasattr(module, "is_concatenated"):  # it follows transformers' interface for experts
        names = {"gate_up_proj" if module.has_gate else "up_proj": "up_projection", "down_proj": "down_projection"}
        if not hasattr(module, "down_projection") and _has_plain_experts(module, names):
            module.up_projection, module.down_projection = (ExpertProjection(module, name) for name in names)
        return names if hasattr(module, "down_projection") else {}
    if _is_router(module):
        if not hasattr(module, "projection"):
            module.projection = RouterProjection(module)
        return {"weight": "projection"}
    return {}


def is_grouped(layer: torch.nn.Module) -> bool:
    """Whether it has a matrix for each of `num_groups`: it is an ExpertProjection, or a packed layer in such a form."""
    return hasattr(layer, "num_groups")


def run_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """No shape here depends on which experts were chosen, so this can be traced."""
    projected = experts.up_projection(hidden_states, top_k_index)
    activated = experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
    weighted = experts.down_projection(activated, top_k_index) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def grouped_product(inputs: torch.Tensor, matrices: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Multiplies each of a token's k inputs, or k times its one, by the [in, out] matrix that `groups` names for it."""
    inputs = inputs.reshape(len(groups), -1, inputs.shape[-1]).expand(*groups.shape, -1)
    outputs = inputs.new_empty(*groups.shape, matrices.shape[2])
    for group in groups.unique().tolist():
        chosen = (groups == group).nonzero(as_tuple=True)
        outputs[chosen] = inputs[chosen] @ matrices[group].to(inputs.dtype)
    return outputs


@contextmanager
def forwarding(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replaces a module's `forward` meanwhile."""
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if before:
            module.forward = before
        else:
            del module.forward


def _has_plain_experts(experts: Any, names: dict[str, str]) -> bool:
    """Quantized experts have scales beside their weights, or weights of another type."""
    tensors = dict(experts.named_parameters(recurse=False)) | dict(experts.named_buffers(recurse=False))
    expected = {*names, *(f"{name}_bias" for name in names if experts.has_bias)}
    plain = all(type(each) is torch.nn.Parameter and each.itemsize > 1 for each in tensors.values())
    return plain and tensors.keys() == expected and not getattr(experts, "has_post_expert_norm", False)


def _is_router(module: Any) -> bool:
    """Whether it scores the experts by calling torch's `linear` on its `weight`."""
    if not type(module).__name__.endswith("Router") or isinstance(module, torch.nn.Linear):
        return False
    calls = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return "linear" in calls and getattr(getattr(module, "weight", None), "ndim", 0) == 2
