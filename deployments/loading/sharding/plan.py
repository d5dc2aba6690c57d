"""How one rank's model differs from the whole one.

As in Megatron-LM, a block's first layers are cut by their outputs and its last one by its inputs. Each rank then
computes its own heads or features, and the block's output is the sum over the ranks. transformers' `tp_plan` says which
layers those are. Experts and linear attention, which that plan leaves whole, are cut here in the same way.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from deployments.loading.sharding.cuts import Cut, Shard
from deployments.protocol.errors import LoadFailed

# The styles of a `tp_plan` whose weights every rank may simply hold whole.
_WHOLE = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise", "local_params"}
_KEYS_AND_VALUES = ("k_proj", "v_proj")


@dataclass(frozen=True)
class ShardPlan:
    """All names are those in the model as transformers builds it."""

    shard: Shard
    cuts: dict[str, Cut] = field(default_factory=dict)  # by parameter
    sizes: dict[str, int] = field(default_factory=dict)  # the modules' attributes that count heads or features
    partial: list[str] = field(default_factory=list)  # the modules whose outputs are partial sums
    biases: list[str] = field(default_factory=list)  # theirs, which only the first rank may add
    head: str | None = None  # the output layer, if each rank has a part of the vocabulary

    @property
    def blocks(self) -> list[str]:
        """The children of the decoder's layers that hold those modules, such as `layers.0.mlp`."""
        return list(dict.fromkeys(re.sub(r"(\.\d+\.\w+).*", r"\1", name, count=1) for name in self.partial))


def plan_shard(model: Any, shard: Shard) -> ShardPlan:
    """`model` is whole, and needs no weights. Raises LoadFailed if it cannot be divided among that many ranks."""
    decoder, modules = model.get_decoder(), dict(model.named_modules())
    names = {module: name for name, module in modules.items()}
    styles = _styles(decoder, names[decoder])
    _check_heads(decoder, shard.size)
    head = model.get_output_embeddings()
    splits_head = type(head) is torch.nn.Linear and head.out_features % shard.size == 0
    plan = ShardPlan(shard, head=names[head] if splits_head else None)
    if plan.head:
        _cut_outputs(plan, plan.head, head, (shard.part(head.out_features),))
    for name, style in styles.items():
        parent, _, own = name.rpartition(".")
        if name not in modules:  # a parameter with an entry for each head, such as attention sinks
            [heads] = model.get_parameter(name).shape
            plan.cuts[name] = Cut(-1, heads, (shard.part(heads),))
        elif style == "rowwise":
            _cut_inputs(plan, name, modules[name])
            if heads := getattr(modules[parent], "num_heads", None):
                plan.sizes[f"{parent}.num_heads"] = heads // shard.size
        elif own in _KEYS_AND_VALUES:
            _cut_keys_or_values(plan, name, modules[name], modules[parent])
        else:
            _cut_outputs(plan, name, modules[name], (shard.part(modules[name].out_features),))
    for module in decoder.modules():
        if _is_delta_net(module):
            _cut_delta_net(plan, names[module], module)
        elif hasattr(module, "is_concatenated") and not getattr(module, "has_post_expert_norm", False):
            _cut_experts(plan, names[module], module)
    return plan


def _styles(decoder: Any, prefix: str) -> dict[str, str]:
    """For each layer that transformers' plan cuts, "colwise" or "rowwise"."""
    kind, stated = decoder.config.model_type, decoder.config.base_model_tp_plan or {}
    own = tuple(f"{name}." for name, module in decoder.named_modules() if _is_delta_net(module))
    styles = {
        f"{prefix}.{name}": style
        for name, _ in (*decoder.named_modules(), *decoder.named_parameters())
        if (style := stated.get(re.sub(r"\.\d+\.", ".*.", name))) and style not in _WHOLE and not name.startswith(own)
    }
    splits_heads = any(style == "rowwise" and re.search("attn|attention", name) for name, style in styles.items())
    if not splits_heads or {*styles.values()} != {"colwise", "rowwise"}:
        raise LoadFailed(
            f"transformers has no plan for {kind} that gives each rank its own heads and features, so the only "
            "tensor_parallel that works is 1; `gpus: N` alone spreads its layers over several cards"
        )
    return styles | _shared_experts(decoder, prefix)


def _shared_experts(decoder: Any, prefix: str) -> dict[str, str]:
    """Some plans leave them whole. But their outputs are added to the other experts', which are partial sums."""
    return {
        f"{prefix}.{name}": "rowwise" if name.endswith("down_proj") else "colwise"
        for name, _ in decoder.named_modules()
        if re.search(r"\.shared_experts?\.(gate|up|down)_proj$", name)
    }


def _check_heads(decoder: Any, size: int) -> None:
    counts = {"attention heads": decoder.config.num_attention_heads}
    if linear := next(filter(_is_delta_net, decoder.modules()), None):
        counts["heads of linear attention"] = linear.num_v_heads
    working = [ranks for ranks in range(1, min(counts.values()) + 1) if not any(n % ranks for n in counts.values())]
    if size not in working:
        heads = " and ".join(f"{count} {kind}" for kind, count in counts.items())
        raise LoadFailed(
            f"the model's {heads} do not divide among {size} ranks; "
            f"tensor_parallel may be {', '.join(map(str, working))}"
        )


def _cut_outputs(plan: ShardPlan, name: str, layer: Any, spans: tuple[range, ...]) -> None:
    plan.cuts[f"{name}.weight"] = cut = Cut(-2, layer.out_features, spans)
    plan.sizes[f"{name}.out_features"] = cut.length
    if layer.bias is not None:
        plan.cuts[f"{name}.bias"] = Cut(-1, layer.out_features, spans)


def _cut_inputs(plan: ShardPlan, name: str, layer: Any) -> None:
    plan.cuts[f"{name}.weight"] = cut = Cut(-1, layer.in_features, (plan.shard.part(layer.in_features),), True)
    plan.sizes[f"{name}.in_features"] = cut.length
    plan.partial.append(name)
    if layer.bias is not None:
        plan.biases.append(f"{name}.bias")


def _cut_keys_or_values(plan: ShardPlan, name: str, layer: Any, attention: Any) -> None:
    shared, shard = attention.k_proj.out_features // attention.head_dim, plan.shard
    heads = shared * attention.num_key_value_groups
    own = shard.shared_heads(heads, shared)
    _cut_outputs(plan, name, layer, _spans(own, layer.out_features // shared))
    plan.sizes[f"{name.rpartition('.')[0]}.num_key_value_groups"] = heads // shard.size // len(own)


def _is_delta_net(module: Any) -> bool:
    """Qwen3.5's linear attention, in which several value heads share a head of queries and keys."""
    return hasattr(module, "in_proj_qkv") and hasattr(module, "num_v_heads")


def _cut_delta_net(plan: ShardPlan, name: str, layer: Any) -> None:
    heads, shared = plan.shard.part(layer.num_v_heads), plan.shard.shared_heads(layer.num_v_heads, layer.num_k_heads)
    queries, keys = (_spans(shared, layer.head_k_dim, start) for start in (0, layer.key_dim))
    mixed = (*queries, *keys, *_spans(list(heads), layer.head_v_dim, 2 * layer.key_dim))
    _cut_outputs(plan, f"{name}.in_proj_qkv", layer.in_proj_qkv, mixed)
    _cut_outputs(plan, f"{name}.in_proj_z", layer.in_proj_z, (plan.shard.part(layer.value_dim),))
    for part in ("in_proj_a", "in_proj_b"):
        _cut_outputs(plan, f"{name}.{part}", getattr(layer, part), (heads,))
    _cut_inputs(plan, f"{name}.out_proj", layer.out_proj)
    plan.cuts[f"{name}.conv1d.weight"] = conv = Cut(-3, layer.conv_dim, mixed)
    plan.cuts.update({f"{name}.{part}": Cut(-1, layer.num_v_heads, (heads,)) for part in ("dt_bias", "A_log")})
    sizes = {"num_v_heads": len(heads), "value_dim": len(heads) * layer.head_v_dim}
    sizes |= {"num_k_heads": len(shared), "key_dim": len(shared) * layer.head_k_dim}
    sizes |= dict.fromkeys(("conv_dim", "conv1d.in_channels", "conv1d.out_channels", "conv1d.groups"), conv.length)
    plan.sizes.update({f"{name}.{attribute}": size for attribute, size in sizes.items()})


def _cut_experts(plan: ShardPlan, name: str, experts: Any) -> None:
    """Every rank has a part of every expert, so the ranks' work is equal whichever experts the tokens choose."""
    outputs, inputs = (-1, -2) if experts.is_transposed else (-2, -1)
    width = experts.down_proj.shape[inputs]
    own, up = plan.shard.part(width), "gate_up_proj" if experts.has_gate else "up_proj"
    spans: tuple[range, ...] = (own,)
    if experts.has_gate and experts.is_concatenated:
        spans = own, range(width + own.start, width + own.stop)
    elif experts.has_gate:  # the gate's features alternate with the others
        spans = (range(2 * own.start, 2 * own.stop),)
    plan.cuts[f"{name}.{up}"] = cut = Cut(outputs, getattr(experts, up).shape[outputs], spans)
    plan.cuts[f"{name}.down_proj"] = Cut(inputs, width, (own,), of_inputs=True)
    plan.partial.append(name)
    if experts.has_bias:
        plan.cuts[f"{name}.{up}_bias"] = Cut(-1, cut.whole, spans)
        plan.biases.append(f"{name}.down_proj_bias")


def _spans(heads: list[int], width: int, start: int = 0) -> tuple[range, ...]:
    return tuple(range(start + head * width, start + (head + 1) * width) for head in heads)
