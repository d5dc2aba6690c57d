"""The ingress's knowledge of each model's state, which it gets without calling the model."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

from ray import serve

from deployments.planning.machine import Node
from deployments.planning.release import ModelRelease, Release
from deployments.protocol import ModelStatus
from deployments.serving.controller import Application, Deployment, read_application
from deployments.serving.nodes import live_nodes
from deployments.serving.states import adapter_statuses, explain_wait, model_status

logger = logging.getLogger(__name__)

FRESH_SECONDS = 0.5
SLOW_SECONDS = 20  # warn if a replica takes longer to be placed although a suitable node exists


@dataclass(frozen=True)
class Snapshot:
    application: Application
    nodes: list[Node]  # read only while some replica is starting, to explain its wait
    asked: float  # when the controller was asked
    taken: float  # when it had answered


class Monitor:
    """Queries Serve's controller only on demand, and keeps its answer for half a second."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self._application = serve.get_replica_context().app_name
        self._snapshot: Snapshot | None = None
        self._reading: asyncio.Future[Snapshot] | None = None
        self._reading_since = 0.0
        self._released_at = 0.0
        self._reached: dict[str, float] = {}  # when a call last reached a replica of each deployment
        self._explained: dict[str, str] = {}
        self._settled: set[str] = set()  # the models that were seen to have no replica of another version

    def configure(self, release: Release) -> None:
        self.release, self._released_at, self._settled = release, time.monotonic(), set()

    async def status(self, name: str) -> ModelStatus:
        status = self._status(name, await self.snapshot())
        if status.state != "ready":  # a caller who has just had an answer must not be told that the model is loading
            status = self._status(name, await self.snapshot(asked_after=self._reached.get(name, 0)))
        return status

    async def status_with_adapters(self, name: str) -> ModelStatus:
        status, model = await self.status(name), self.release.models.get(name)
        if model is None or not model.adapters:
            return status
        return replace(status, adapters=adapter_statuses(model, (await self.snapshot()).application))

    async def versions(self, target: ModelRelease, asked_after: float = 0) -> list[ModelRelease]:
        """The versions that may answer the model's next request. There are two in the middle of a release."""
        name = target.name
        if name in self._settled and not asked_after:
            return [self.release.models[name]]
        deployment = (await self.snapshot(asked_after)).application.deployments.get(name, Deployment("UPDATING"))
        running = {each.post.release.version: each.post.release for each in deployment.answering if each.post}
        target = self.release.models.get(name, target)
        if name in self.release.models and running.keys() <= {target.version}:
            self._settled.add(name)
        return list(running.values()) or [target]

    def note_reached(self, name: str) -> None:
        self._reached[name] = time.monotonic()

    def had_failed(self, name: str) -> bool:
        """Whether the model had failed in the latest snapshot, however old that is. Does not query the controller."""
        return self._snapshot is not None and self._status(name, self._snapshot).state == "failed"

    async def snapshot(self, asked_after: float = 0) -> Snapshot:
        known, now, asked_after = self._snapshot, time.monotonic(), max(asked_after, self._released_at)
        if known is None or known.asked < asked_after or now - known.taken > FRESH_SECONDS:
            if self._reading is None or self._reading.done() or self._reading_since < asked_after:
                self._reading, self._reading_since = asyncio.ensure_future(asyncio.to_thread(self._read, now)), now
            reading = self._reading
            # Serving goes on while the controller restarts, so an old answer is better than none.
            await asyncio.wait([reading], timeout=2 if known else None)
            if reading.done() and not (self._snapshot and reading.exception()):
                self._snapshot = reading.result()
                self._warn_of_waits(self._snapshot)
        assert self._snapshot
        return self._snapshot

    def _status(self, name: str, snapshot: Snapshot) -> ModelStatus:
        return model_status(name, self.release, snapshot.application, snapshot.nodes)

    def _read(self, asked: float) -> Snapshot:
        application = read_application(self._application)
        if application is None:
            raise LookupError(f"Serve no longer has the application '{self._application}'")
        starting = any(deployment.starting for deployment in application.deployments.values())
        return Snapshot(application, live_nodes() if starting else [], asked, time.monotonic())

    def _warn_of_waits(self, snapshot: Snapshot) -> None:
        for name, deployment in snapshot.application.deployments.items():
            placement = self.release.plan.placements.get(name)
            if not placement or not (reason := explain_wait(deployment, placement, snapshot.nodes)):
                self._explained.pop(name, None)
                continue
            since = min(replica.since for replica in deployment.starting if not replica.has_process)
            possible = placement.fits(snapshot.nodes)
            if (time.time() - since > SLOW_SECONDS or not possible) and self._explained.get(name) != reason:
                self._explained[name] = reason
                logger.warning("%s: a replica is %s", name, reason)
