"""Prefix-aware routing for Serve: a request goes to the replica that has cached its prefix, unless that one is busy."""

import random
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.protocol import Request
from deployments.serving.affinity import Affinity, is_overloaded, prefix_hashes


# FIFOMixin is needed because the base class identifies pending calls by their HTTP request's id, which is the same for
# all prompts of a list.
class PrefixRouter(FIFOMixin, RequestRouter):
    def initialize_state(self, **options: Any) -> None:
        self._max_batch: int = options["max_batch"]
        self._affinity: Affinity[ReplicaID] = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns lists in order of preference.

        Serve takes the least busy replica from the first list with capacity.
        """
        if pending_request:
            # Otherwise Serve busy-loops while all replicas are full.
            pending_request.routing_context.should_backoff = True
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        everyone = random.sample(candidate_replicas, len(candidate_replicas))
        loads = {replica.replica_id: self.replica_queue_len_cache.get(replica.replica_id) or 0 for replica in everyone}
        holders = self._affinity.holders(_hashes(pending_request), loads)
        least = min(loads.values())
        preferred = {holder for holder in holders if not is_overloaded(loads[holder], least, self._max_batch)}
        return [[replica for replica in everyone if replica.replica_id in preferred], everyone]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.remember(_hashes(pending_request), replica_id)


def _hashes(call: PendingRequest | None) -> list[int]:
    if call is None or not isinstance(call.args[0], Request):
        return []
    request, prepared = call.args
    return prefix_hashes(request.prompt, next((each.digests for each in prepared.values()), ()))
