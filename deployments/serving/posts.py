"""What replicas leave in Ray's key-value store, where it can be read without calling them.

Any call through a handle counts as demand: it would wake a sleeping model, keep an idle one awake and queue behind a
busy one.
"""

import pickle
from dataclasses import dataclass, field

from ray import serve
from ray.experimental import internal_kv

from deployments.planning.gpus import Location
from deployments.planning.release import ModelRelease
from deployments.protocol import AdapterInfo, AdapterSource, ModelInfo
from deployments.protocol.status import RankInfo

NAMESPACE = "modelyard"


@dataclass(frozen=True)
class RankPost:
    location: Location
    info: RankInfo


@dataclass(frozen=True)
class Post:
    """A replica's report on itself."""

    release: ModelRelease
    info: ModelInfo
    memory_mb: int  # resident in the host's memory
    gpu_memory_mb: int
    waiting: int
    running: int
    cards: tuple[str, ...] = ()  # Ray's ids of its GPUs
    adapters: dict[AdapterSource, AdapterInfo] = field(default_factory=dict)  # loading, loaded or failed
    ranks: tuple[RankPost, ...] = ()  # of a tensor-parallel replica, whose memory above includes theirs


def publish(post: Post) -> None:
    internal_kv._internal_kv_put(_own_key(), pickle.dumps(post), namespace=NAMESPACE)


def withdraw() -> None:
    internal_kv._internal_kv_del(_own_key(), namespace=NAMESPACE)


def read_post(replica_id: str) -> Post | None:
    data = internal_kv._internal_kv_get(replica_id, namespace=NAMESPACE)
    post = pickle.loads(data) if data else None
    return post if isinstance(post, Post) else None  # a replica of an older modelyard posts something else


def _own_key() -> str:
    return serve.get_replica_context().replica_id.unique_id
