"""A deployment as the ingress calls it: bounded, with a limit on the wait for a replica, and with our own errors.

Replicas return a ModelyardError instead of raising it, because Serve logs a traceback for whatever is raised and
counts it as a fault of the deployment. Here it is raised again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.protocol import ModelStatus
from deployments.protocol.errors import ModelyardError, Overloaded, Unavailable
from deployments.serving.monitor import Monitor

# A replica or its node is gone, or the image pool's replica that held a request's pixels.
LOSSES = (RayActorError, ObjectLostError, OutOfMemoryError)
POLL_SECONDS = 0.25


class Remote:
    def __init__(self, handle: DeploymentHandle, monitor: Monitor, wait_seconds: float) -> None:
        self._name = handle.deployment_name
        self._subject = "the image pool" if self._name == "images" else f"model '{self._name}'"
        # Through Ray's object store even when Serve is set to use gRPC, which refuses messages above 4 MiB.
        self._handle = handle.options(_by_reference=True)
        self._monitor = monitor
        self._wait_seconds = wait_seconds
        self._admitted = 0

    @asynccontextmanager
    async def admit(self, capacity: int) -> AsyncIterator[None]:
        """Refuses what replicas of this `capacity` would refuse, before it costs them or the image pool anything."""
        if self._admitted >= capacity or self._monitor.had_failed(self._name):
            status = await self._monitor.status(self._name)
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

    async def call(self, method: str, *arguments: Any) -> Any:
        response: Any = self._handle.options(method_name=method).remote(*arguments)
        try:
            await self._wait_for_replica(response._to_object_ref())
            result = await response
        except BaseException:
            _cancel(response)
            raise
        return _unwrap(result)

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        response: Any = self._handle.options(method_name=method, stream=True).remote(*arguments)
        try:
            await self._wait_for_replica(response._to_object_ref_gen())
            async for item in response:
                yield _unwrap(item)
        except BaseException:
            _cancel(response)
            raise

    async def _wait_for_replica(self, assignment: Awaitable[Any]) -> None:
        """Serve itself would wait for ever, also for a model that keeps failing to load."""
        assigned = asyncio.ensure_future(assignment)
        deadline = time.monotonic() + self._wait_seconds
        try:
            while not (await asyncio.wait([assigned], timeout=POLL_SECONDS))[0]:
                status = await self._monitor.status(self._name)
                if status.state == "failed":
                    raise self._failed(status)
                if status.state != "ready" and time.monotonic() > deadline:
                    raise Unavailable(
                        f"{self._subject} was not ready within {self._wait_seconds:g} seconds (limits.wait_seconds): "
                        f"it is {status.reason or 'still loading'}"
                    )
            assigned.result()
            self._monitor.note_reached(self._name)
        except DeploymentUnavailableError:
            raise self._failed(await self._monitor.status(self._name)) from None
        finally:
            assigned.cancel()

    def _failed(self, status: ModelStatus) -> Unavailable:
        return Unavailable(f"{self._subject} failed to load: {status.reason or 'see the log of the server'}")


def _unwrap(result: Any) -> Any:
    if isinstance(result, ModelyardError):
        raise result
    return result


def _cancel(response: Any) -> None:
    with suppress(Exception):  # cancelling a call that never reached a replica raises its error again
        response.cancel()
