"""Limits how often one call of a handler is run.

The ingress cannot count the runs: if a replica dies before its acceptance of a call arrives, Serve sends the call again
and tells nobody. So each replica claims a run in Ray's key-value store before it begins.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field

from ray.exceptions import RpcError
from ray.experimental.internal_kv import internal_kv_get_gcs_client as store

from deployments.protocol.errors import CallInterrupted, OutOfAttempts

ATTEMPTS = 3  # bounded, since it may be the request itself that kills replicas
_NAMESPACE = b"modelyard-calls"
_STORE_TIMEOUT_SECONDS = 1


@dataclass(frozen=True)
class Runs:
    """The ingress makes one for each call and sends it with every attempt. Its methods block."""

    model: str
    at_most_once: bool
    call_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def claim(self) -> None:
        """Raises if the call has had all its runs."""
        if self.at_most_once:
            if not self._take(0, timeout=None):
                raise CallInterrupted.of(self.model)
            return
        with suppress(RpcError):  # a call that may be repeated goes on uncounted while Ray's head is away
            if not any(self._take(run, _STORE_TIMEOUT_SECONDS) for run in range(ATTEMPTS)):
                raise OutOfAttempts.of(self.model, ATTEMPTS)

    def has_begun(self) -> bool:
        return bool(store().internal_kv_exists(self._key(0), _NAMESPACE))

    def forget(self) -> None:
        with suppress(RpcError):
            store().internal_kv_del(self.call_id.encode(), True, _NAMESPACE, _STORE_TIMEOUT_SECONDS)  # by prefix

    def _take(self, run: int, timeout: float | None) -> bool:
        """True for the first replica to ask for this run, and for no other."""
        return bool(store().internal_kv_put(self._key(run), b"begun", False, _NAMESPACE, timeout))  # no overwriting

    def _key(self, run: int) -> bytes:
        return f"{self.call_id}/{run}".encode()
