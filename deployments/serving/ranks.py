"""A tensor-parallel replica's ranks as Ray actors, one in each bundle of its placement group.

The replica owns them, so Ray ends them when it ends. They are never restarted alone: Serve replaces the whole group.
"""

from concurrent.futures import Future
from importlib import import_module
from typing import TYPE_CHECKING, Any

import ray
from ray._private import worker
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.config import ModelSettings
from deployments.loading.imports import import_transformers
from deployments.planning.gpus import Location
from deployments.planning.machine import limit_spinning
from deployments.planning.release import ModelRelease
from deployments.serving.logs import log_beside_serve
from deployments.serving.memory import lasting_imports
from deployments.serving.replica import choose_device, choose_threads

if TYPE_CHECKING:
    from deployments.engine.parallel.group import Pulse
    from deployments.worker.rank import Rank


class RankActor:
    def __init__(self, release: ModelRelease, settings: ModelSettings, rank: int, neighbours: int) -> None:
        """`neighbours` is the number of the replica's ranks on this node, itself included."""
        log_beside_serve(f"{release.name}_rank{rank}")
        limit_spinning()
        self._arguments = release, settings, rank, neighbours
        with lasting_imports():  # while the replica imports too
            import_transformers(settings, on_gpu=bool(release.placement.gpus))
            import_module("deployments.worker.rank")
        self._rank: Rank | None = None

    def locate(self) -> Location:
        return Location(ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids())))

    def call(self, method: str, *arguments: Any) -> Any:
        self._rank = self._rank or _open_rank(*self._arguments)  # not in the constructor, whose errors Ray rewords
        return getattr(self._rank, method)(*arguments)

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> "Pulse | None":
        return self._rank.pulse() if self._rank else None


class RankHandle:
    """A RankProcess, as engine/parallel/group.py describes it."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def locate(self) -> Location:
        return ray.get(self._actor.locate.remote())

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._actor.call.remote(method, *arguments).future()

    def pulse(self) -> "Future[Pulse | None]":
        return self._actor.pulse.remote().future()

    def kill(self) -> None:
        ray.kill(self._actor)


def start_ranks(release: ModelRelease, settings: ModelSettings) -> list[RankHandle]:
    """Call it in the replica. It does not wait for them."""
    group, own = ray.util.get_current_placement_group(), release.placement.of_rank
    assert group
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    resources: dict[str, Any] = {"num_cpus": own.cpus, "num_gpus": own.gpus, "concurrency_groups": {"pulse": 1}}
    actor: Any = ray.remote(**resources)(RankActor)
    handles = []
    for rank in range(settings.tensor_parallel):
        options = actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank))
        handles.append(RankHandle(options.remote(release, settings, rank, list(nodes.values()).count(nodes[rank]))))
    return handles


def _open_rank(release: ModelRelease, settings: ModelSettings, rank: int, neighbours: int) -> "Rank":
    from deployments.loading.sharding.cuts import Shard
    from deployments.worker.rank import Rank

    device, shard = choose_device(release), Shard(rank, settings.tensor_parallel)
    threads = choose_threads(settings, device, neighbours)
    logs = worker.global_worker.node.get_logs_dir_path()
    return Rank(release.name, settings, shard, ray.util.get_node_ip_address(), device, threads, logs)
