"""Finds out each model's state without calling the model.

Any call through a handle counts as demand: it would wake a sleeping model, keep an idle one awake and queue behind a
busy one. So the state comes from Serve's controller, and each replica posts its ModelInfo in Ray's key-value store.
"""

import asyncio
import logging
import pickle
import re
import time
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.experimental import internal_kv
from ray.serve.context import _get_global_client

from deployments.planning.plan import Placement
from deployments.protocol import ModelInfo, ModelStatus
from deployments.serving.nodes import live_nodes

logger = logging.getLogger(__name__)

NAMESPACE = "modelyard"
FRESH_SECONDS = 0.5
SLOW_SECONDS = 20  # warn if a replica takes longer to be placed although a suitable node exists


def post_info(info: ModelInfo) -> None:
    internal_kv._internal_kv_put(_own_key(), pickle.dumps(info), namespace=NAMESPACE)


def withdraw_info() -> None:
    internal_kv._internal_kv_del(_own_key(), namespace=NAMESPACE)


def _own_key() -> str:
    return serve.get_replica_context().replica_id.unique_id


@dataclass(frozen=True)
class Snapshot:
    host: str
    port: int
    route_prefix: str
    statuses: dict[str, ModelStatus]
    starting: frozenset[str]  # models with a starting replica, including a failed one that Serve is retrying
    asked: float  # when the controller was asked
    taken: float  # when it had answered


class Monitor:
    """Queries Serve's controller only on demand, and keeps its answer for half a second."""

    def __init__(self, placements: dict[str, Placement]) -> None:
        self._application = serve.get_replica_context().app_name
        self._placements = placements
        self._snapshot: Snapshot | None = None
        self._reading: asyncio.Future[Snapshot] | None = None
        self._reading_since = 0.0
        self._reached: dict[str, float] = {}  # when a call last reached a replica of each deployment
        self._explained: dict[str, str] = {}

    async def status(self, name: str) -> ModelStatus:
        status = (await self.snapshot()).statuses[name]
        if status.state != "ready":  # a caller who has just had an answer must not be told that the model is loading
            status = (await self.snapshot(asked_after=self._reached.get(name, 0))).statuses[name]
        return status

    def note_reached(self, name: str) -> None:
        self._reached[name] = time.monotonic()

    def had_failed(self, name: str) -> bool:
        """Whether the model had failed in the latest snapshot, however old that is. Does not query the controller."""
        return self._snapshot is not None and self._snapshot.statuses[name].state == "failed"

    async def snapshot(self, asked_after: float = 0) -> Snapshot:
        known, now = self._snapshot, time.monotonic()
        if known is None or known.asked < asked_after or now - known.taken > FRESH_SECONDS:
            if self._reading is None or self._reading.done() or self._reading_since < asked_after:
                self._reading, self._reading_since = asyncio.ensure_future(asyncio.to_thread(self._read, now)), now
            reading = self._reading
            # Serving goes on while the controller restarts, so an old answer is better than none.
            await asyncio.wait([reading], timeout=2 if known else None)
            if reading.done() and not (self._snapshot and reading.exception()):
                self._snapshot = reading.result()
        assert self._snapshot
        return self._snapshot

    def _read(self, asked: float) -> Snapshot:
        client = _get_global_client()
        assert client
        application = client.get_serve_details()["applications"][self._application]
        deployments = application["deployments"]
        return Snapshot(
            host=client.http_config.host or "127.0.0.1",
            port=client.http_config.port,
            route_prefix=application["route_prefix"] or "/",
            statuses={name: self._status(name, deployments.get(name)) for name in self._placements},
            starting=frozenset(name for name in deployments if _starting(deployments[name])),
            asked=asked,
            taken=time.monotonic(),
        )

    def _status(self, name: str, deployment: dict[str, Any] | None) -> ModelStatus:
        if deployment is None:
            return ModelStatus("loading")
        replicas = deployment["replicas"]
        starting = _starting(deployment)
        unplaced = [replica for replica in starting if not replica.get("pid")]
        wait = self._explain_wait(name, unplaced)
        if running := [replica for replica in replicas if replica["state"] in ("RUNNING", "PENDING_MIGRATION")]:
            return ModelStatus("ready", len(running), info=_posted_info(running))
        if failure := explain_failure(deployment["message"]):
            return ModelStatus("failed", reason=failure)
        if deployment["target_num_replicas"] == 0:
            return ModelStatus("asleep")
        return ModelStatus("loading", reason=wait if len(unplaced) == len(starting) else None)

    def _explain_wait(self, name: str, unplaced: list[dict[str, Any]]) -> str | None:
        if not unplaced:
            self._explained.pop(name, None)
            return None
        placement = self._placements[name]
        possible = any(placement.fits(node) for node in live_nodes())
        if possible:  # Serve does not say whether the replica has a node yet; pip may be installing for a handler
            reason = f"waiting for its process to be set up, or for a node with {placement.describe()} free"
        else:
            reason = f"waiting for a node with {placement.describe()}, and the cluster has none"
        slow = time.time() - min(replica["start_time_s"] for replica in unplaced) > SLOW_SECONDS
        if (slow or not possible) and self._explained.get(name) != reason:
            self._explained[name] = reason
            logger.warning("%s: a replica is %s", name, reason)
        return reason


def _starting(deployment: dict[str, Any]) -> list[dict[str, Any]]:
    return [replica for replica in deployment["replicas"] if replica["state"] == "STARTING"]


def _posted_info(replicas: list[dict[str, Any]]) -> ModelInfo | None:
    """One replica's ModelInfo, preferring one that is still compiling, so that the model is reported as pending."""
    posts = (internal_kv._internal_kv_get(replica["replica_id"], namespace=NAMESPACE) for replica in replicas)
    infos: list[ModelInfo] = [pickle.loads(post) for post in posts if post]
    return max(infos, key=lambda info: info.compiled == "pending", default=None)


def explain_failure(message: str) -> str | None:
    """Extracts a reason that is safe to show to callers from Serve's status message, which holds a traceback."""
    if "failed to start" not in message:
        return None
    if found := re.findall(r"^deployments\.protocol\.errors\.LoadFailed: (.+)", message, re.MULTILINE | re.DOTALL):
        return found[-1].strip()
    if "runtime env" in message.lower().replace("_", " "):
        return "its requirements could not be installed; pip's output is in the server's log"
    if "ActorDiedError" in message or "OutOfMemoryError" in message:
        return "its process died while loading, which most often means too little memory"
    return "it failed while starting; the cause is in the server's log"
