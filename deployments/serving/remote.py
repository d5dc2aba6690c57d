"""A deployment as the ingress calls it: bounded, with a limit on the wait for a replica, and with our own errors.

Replicas return a ModelyardError instead of raising it, because Serve logs a traceback for whatever is raised and
counts it as a fault of the deployment. Here it is raised again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

from ray import serve
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.protocol import ModelStatus
from deployments.protocol.errors import ModelyardError, Overloaded, Unavailable
from deployments.protocol.trace import Timing
from deployments.serving.monitor import Monitor

# A replica or its node is gone, or the image pool's replica that held a request's pixels.
LOSSES = (RayActorError, ObjectLostError, OutOfMemoryError)
POLL_SECONDS = 0.25


class Remote:
    def __init__(self, name: str, monitor: Monitor) -> None:
        self.name = name
        self._subject = "the image pool" if self.name == "images" else f"model '{self.name}'"
        # Through Ray's object store even when Serve is set to use gRPC, which refuses messages above 4 MiB.
        self._handle = serve.get_deployment_handle(name, _check_exists=False).options(_by_reference=True)
        self._monitor = monitor
        self._admitted = 0

    @asynccontextmanager
    async def admit(self, capacity: int) -> AsyncIterator[None]:
        """Refuses what replicas of this `capacity` would refuse, before it costs them or the image pool anything."""
        if self._admitted >= capacity or self._monitor.had_failed(self.name):
            status = await self._monitor.status(self.name)
            if status.state == "failed":
                raise self._failed(status)
            if self._admitted >= capacity * max(1, status.replicas):
                raise Overloaded(
                    f"{self._subject} already has {self._admitted} requests, "
                    "all that its `max_batch` and `max_queue` allow; try again shortly"
                )
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def call(self, method: str, *arguments: Any, timing: Timing | None = None) -> Any:
        response: Any = self._handle.options(method_name=method).remote(*arguments)
        try:
            await self._wait_for_replica(response._to_object_ref(), timing)
            result = await response
        except BaseException:
            _cancel(response)
            raise
        return _unwrap(result)

    async def stream(self, method: str, *arguments: Any, timing: Timing) -> AsyncGenerator[Any, None]:
        response: Any = self._handle.options(method_name=method, stream=True).remote(*arguments)
        try:
            await self._wait_for_replica(response._to_object_ref_gen(), timing)
            async for item in response:
                yield _unwrap(item)
        except BaseException:
            _cancel(response)
            raise

    async def _wait_for_replica(self, assignment: Awaitable[Any], timing: Timing | None) -> None:
        """Serve itself would wait for ever, also for a model that keeps failing to load."""
        assigned = asyncio.ensure_future(assignment)
        start, limit, waking = time.monotonic(), self._monitor.release.settings.limits.wait_seconds, False
        try:
            while not (await asyncio.wait([assigned], timeout=POLL_SECONDS))[0]:
                status = await self._monitor.status(self.name)
                if status.state == "failed":
                    raise self._failed(status)
                waking = waking or status.state != "ready"
                if status.state != "ready" and time.monotonic() > start + limit:
                    raise Unavailable(
                        f"{self._subject} was not ready within {limit:g} seconds (limits.wait_seconds): "
                        f"it is {status.reason or 'still loading'}"
                    )
            assigned.result()
            self._monitor.note_reached(self.name)
        except DeploymentUnavailableError:
            raise self._failed(await self._monitor.status(self.name)) from None
        finally:
            assigned.cancel()
            if timing is not None:
                seconds = time.monotonic() - start
                timing["waking"] += seconds if waking else 0
                timing["queue"] += 0 if waking else seconds

    def _failed(self, status: ModelStatus) -> Unavailable:
        return Unavailable(f"{self._subject} failed to load: {status.reason or 'see the log of the server'}")


def _unwrap(result: Any) -> Any:
    if isinstance(result, ModelyardError):
        raise result
    return result


def _cancel(response: Any) -> None:
    with suppress(Exception):  # cancelling a call that never reached a replica raises its error again
        response.cancel()
