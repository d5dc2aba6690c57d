"""Follows a config that has just been deployed, until every model has loaded or failed."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from deployments.config import ConfigError
from deployments.planning.release import Release
from deployments.protocol import ModelStatus
from deployments.protocol.errors import Unavailable
from deployments.serving.controller import Application, Deployment, read_application, read_release
from deployments.serving.nodes import live_nodes
from deployments.serving.states import explain_failure, model_status

POLL_SECONDS = 0.5
QUIET_SECONDS = 10  # every replica waits a moment for its process, which needs no explanation


class Superseded(Unavailable):
    """The release that was being followed is no longer the latest."""


@dataclass(frozen=True)
class Stage:
    """How far the release of one deployment has come."""

    text: str
    done: bool = False
    failed: bool = False


@dataclass(frozen=True)
class Rollout:
    application: Application
    release: Release
    statuses: dict[str, ModelStatus]  # of the models
    stages: dict[str, Stage]  # also of the ingress and the image pool

    @property
    def done(self) -> bool:
        return all(stage.done for stage in self.stages.values())


def follow(name: str, label: str) -> Iterator[Rollout]:
    """Yields the state twice a second, from when the release with this label is built until it is done."""
    while True:
        if (application := read_application(name)) is None:
            raise Superseded(f"the application '{name}' has been deleted")
        if application.label != label:
            raise Superseded("another config was deployed meanwhile, and has taken this one's place")
        if application.build_error:
            raise ConfigError(application.build_error)
        if application.is_built and (release := read_release(name)) and release.settings.release == label:
            yield (rollout := _rollout(application, release))
            if rollout.done:
                return
        time.sleep(POLL_SECONDS)


def _rollout(application: Application, release: Release) -> Rollout:
    nodes = live_nodes()
    names = release.plan.placements
    statuses = {name: model_status(name, release, application, nodes) for name in names}
    stages = {name: _stage(application.deployments.get(name, Deployment("UPDATING")), statuses[name]) for name in names}
    return Rollout(application, release, {name: statuses[name] for name in release.models}, stages)


def _stage(deployment: Deployment, status: ModelStatus) -> Stage:
    release, info = status.release, status.info
    if deployment.status == "DEPLOY_FAILED" or (deployment.status == "UNHEALTHY" and status.state == "failed"):
        cause = explain_failure(deployment.message) or "the cause is in the server's log"
        kept = "; the old version goes on answering" if release and release.state == "failed" else ""
        return Stage(f"failed to load: {cause}{kept}", done=True, failed=True)
    waited = any(time.time() - each.since > QUIET_SECONDS for each in deployment.starting if not each.has_process)
    reason = release.reason if release and release.state == "loading" else status.reason
    wait = f": {reason}" if waited and reason else ""
    if release and release.state == "loading":
        return Stage(f"loading the new version, while the old one answers{wait}")
    if status.state == "asleep":
        return Stage("asleep; it loads at its first request", done=True)
    if status.state != "ready":
        return Stage("loading once the old version has finished its requests" if release else f"loading{wait}")
    dtype = f"{info.dtype} " if info and info.dtype else ""
    ready = f"ready ({info.engine} engine, {dtype}on {info.device})" if info else "ready"
    # Serve says UPDATING until the last old replica has gone, which a long stream may put off for many minutes.
    return Stage(ready, done=deployment.status != "UPDATING" or bool(release and not deployment.starting))
