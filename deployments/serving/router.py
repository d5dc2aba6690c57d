"""Serve's request router for a model: a request goes back to the replica that has its prefix, unless that is busy."""

import random
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.protocol import Request
from deployments.serving.affinity import Affinity, is_overloaded, prefix_marks


# FIFOMixin, because the base class tells waiting calls apart by their HTTP request, which a list of prompts shares.
class PrefixRouter(FIFOMixin, RequestRouter):
    def initialize_state(self, **options: Any) -> None:
        self._max_batch: int = options["max_batch"]
        self._affinity: Affinity[ReplicaID] = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve takes the least busy replica of the first list that has one with room."""
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Serve spins while every replica is full
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        everyone = random.sample(candidate_replicas, len(candidate_replicas))
        loads = {replica.replica_id: self.replica_queue_len_cache.get(replica.replica_id) or 0 for replica in everyone}
        holders = self._affinity.holders(_marks(pending_request), loads)
        least = min(loads.values())
        preferred = {holder for holder in holders if not is_overloaded(loads[holder], least, self._max_batch)}
        return [[replica for replica in everyone if replica.replica_id in preferred], everyone]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.remember(_marks(pending_request), replica_id)


def _marks(call: PendingRequest | None) -> list[int]:
    if call is None or not isinstance(call.args[0], Request):
        return []
    request, prepared = call.args
    return prefix_marks(request.prompt, prepared.digests if prepared else ())
