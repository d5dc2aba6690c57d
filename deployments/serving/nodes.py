"""The cluster's nodes, and how to keep CPU work off those with GPUs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.util.accelerators import accelerators

from deployments.config import Settings
from deployments.planning.machine import Node, this_machine
from deployments.planning.release import Deployed, Release, plan_release

NODE_LABEL = "ray.io/node-id"
ACCELERATOR_LABEL = "ray.io/accelerator-type"


def live_nodes() -> list[Node]:
    if not ray.is_initialized():
        return [this_machine()]
    return [_read(node) for node in ray.nodes() if node["Alive"]]


def release_for(settings: Settings, deployed: Deployed, entry: Mapping[str, Any]) -> Release:
    nodes = live_nodes()
    return plan_release(settings, nodes, deployed, lambda head: away_from_gpus(nodes, prefer_head=head), entry)


def _read(node: dict[str, Any]) -> Node:
    resources = node["Resources"]
    kinds = (name.removeprefix("accelerator_type:") for name in resources if name.startswith("accelerator_type:"))
    return Node(
        cpus=resources.get("CPU", 0),
        gpus=int(resources.get("GPU", 0)),
        accelerator_type=next(kinds, None),
        id=node["NodeID"],
        head="node:__internal_head__" in resources,
    )


def away_from_gpus(nodes: Sequence[Node], *, prefer_head: bool = False) -> dict[str, Any]:
    """Actor options that choose a node without GPUs where there is one, and otherwise any node."""
    if all(node.gpus for node in nodes):
        return {}
    # A label selector cannot require that a label is absent. So exclude the current GPU nodes by id and, to cover nodes
    # that join later, every accelerator type that Ray knows.
    kinds = {value for name, value in vars(accelerators).items() if name.startswith(("NVIDIA", "AMD"))}
    kinds |= {node.accelerator_type for node in nodes if node.gpus and node.accelerator_type}
    no_gpus = {ACCELERATOR_LABEL: _none_of(kinds)}
    if gpu_nodes := [node.id for node in nodes if node.gpus]:
        no_gpus[NODE_LABEL] = _none_of(gpu_nodes)
    heads = [{NODE_LABEL: node.id} for node in nodes if prefer_head and node.head and node.id and not node.gpus]
    first, *rest = [*heads, no_gpus, {}]
    return {"label_selector": first, "fallback_strategy": [{"label_selector": selector} for selector in rest]}


def _none_of(values: Iterable[str]) -> str:
    return f"!in({','.join(sorted(values))})"
