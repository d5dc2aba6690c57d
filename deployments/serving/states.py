"""Turns what Serve says of a deployment into a model's state, in words that are safe to show to callers."""

import re
from collections.abc import Sequence
from dataclasses import replace

from deployments.planning.machine import Node
from deployments.planning.plan import Placement
from deployments.planning.release import ModelRelease, Release
from deployments.protocol import AdapterStatus, ModelStatus, ReleaseStatus
from deployments.serving.controller import Application, Deployment

REFUSED_CONFIG = "the config that was deployed last was refused; `modelyard status` and `serve status` say why"


def model_status(name: str, release: Release, application: Application, nodes: Sequence[Node]) -> ModelStatus:
    """`name` may also be that of the ingress or the image pool."""
    placement = release.plan.placements.get(name)
    if placement is None:
        return ModelStatus("failed", reason="it has been removed from the config")
    deployment = application.deployments.get(name, Deployment("UPDATING"))
    status = _state(deployment, placement, nodes)
    if name not in release.models:
        return status
    target = release.models[name]
    posts = [replica.post for replica in deployment.answering if replica.post]
    # One that is still compiling is preferred, so that the model is reported as pending.
    post = max(posts, key=lambda post: post.info.compiled == "pending", default=None)
    refused = ReleaseStatus("failed", REFUSED_CONFIG) if application.build_error else None
    return replace(
        status,
        info=post.info if post else None,
        commit=(post.release if post else target).commit,
        release=_release_status(deployment, target, nodes) or refused,
        images=model_status("images", release, application, nodes) if target.settings.traits.reads_media else None,
    )


def adapter_statuses(model: ModelRelease, application: Application) -> dict[str, AdapterStatus]:
    """Only the release's version of an adapter counts. A replica may hold an older one for a request under way."""
    replicas = application.deployments.get(model.name, Deployment("UPDATING")).answering
    held = [replica.post.adapters for replica in replicas if replica.post]
    return {
        name: AdapterStatus.of([each[adapter] for each in held if adapter in each], adapter.revision)
        for name, adapter in model.adapters.items()
    }


def _state(deployment: Deployment, placement: Placement, nodes: Sequence[Node]) -> ModelStatus:
    if deployment.answering:
        return ModelStatus("ready", len(deployment.answering))
    if failure := explain_failure(deployment.message):
        return ModelStatus("failed", reason=failure)
    if not deployment.wanted:
        return ModelStatus("asleep")
    placed = any(replica.has_process for replica in deployment.starting)
    return ModelStatus("loading", reason=None if placed else explain_wait(deployment, placement, nodes))


def _release_status(deployment: Deployment, target: ModelRelease, nodes: Sequence[Node]) -> ReleaseStatus | None:
    old = [each for each in deployment.replicas if each.post and each.post.release.version != target.version]
    if not any(replica in deployment.answering for replica in old):
        return ReleaseStatus("draining") if old else None
    if deployment.status == "DEPLOY_FAILED":
        return ReleaseStatus("failed", explain_failure(deployment.message) or "the cause is in the server's log")
    return ReleaseStatus("loading", explain_wait(deployment, target.placement, nodes))


def explain_wait(deployment: Deployment, placement: Placement, nodes: Sequence[Node]) -> str | None:
    """What a starting replica that has no process waits for, if there is such a replica."""
    if all(replica.has_process for replica in deployment.starting):
        return None
    if not placement.fits(nodes):
        return f"waiting for {placement.describe_host()}, and the cluster has none"
    # Serve does not say whether the replica has a node yet; pip may be installing for a handler.
    return f"waiting for its process to be set up, or for {placement.describe_host()} free"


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
