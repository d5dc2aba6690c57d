"""What a release will do to each model, in words."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from deployments.planning.release import LIVE_SETTINGS, Deployed, ModelRelease, Release
from deployments.protocol import AdapterSource


@dataclass(frozen=True)
class Change:
    """`roll` replaces the replicas, `update` applies settings in place, and `retry` loads a failed version again.

    An adapter has `add`, `update` and `remove`, which restart nothing.
    """

    action: Literal["start", "roll", "retry", "update", "keep", "stop", "add", "remove"]
    name: str
    detail: str = ""


def list_changes(deployed: Deployed, release: Release) -> list[Change]:
    last = deployed.release
    if last is None:
        starts = [Change("start", name, model.settings.source) for name, model in release.models.items()]
        return starts + _adapter_changes(None, release)
    changes = [_model_change(name, deployed, last, release) for name in release.models]
    changes += [Change("stop", name) for name in last.models if name not in release.models]
    changes += _adapter_changes(last, release)
    if bool(last.plan.images) != bool(release.plan.images):
        changes.append(Change("start" if release.plan.images else "stop", "images"))
    for name in ("ingress", "images"):
        old, new = getattr(last.plan, name), getattr(release.plan, name)
        if old and new and old.actor_options != new.actor_options:
            changes.append(Change("roll", name, "its resources or nodes"))
    if shared := [key for key in _differences(last.settings, release.settings) if key not in ("models", "release")]:
        changes.append(Change("update", "(all)", ", ".join(shared)))
    return changes


def _model_change(name: str, deployed: Deployed, last: Release, release: Release) -> Change:
    new, old = release.models[name], last.models.get(name)
    if old is None:
        return Change("start", name, new.settings.source)
    if new.retries > old.retries:
        return Change("retry", name, "this version has failed to load")
    running = [model for model, _ in deployed.replicas if model.name == name]
    if outdated := next((model for model in running or [old] if model.version != new.version), None):
        return Change("roll", name, _why(outdated, new))
    if old.version != new.version:
        return Change("keep", name, "back to the version that is answering")
    differences = _differences(last.settings.models[name], release.settings.models[name])
    keys = [key for key in differences if key in LIVE_SETTINGS and key != "adapters"]  # those have lines of their own
    if old.placement.autoscaling != new.placement.autoscaling:
        keys = [key for key in keys if key != "autoscaling"]
        keys.append(f"autoscaling ({new.placement.min_replicas} to {new.placement.max_replicas} replicas)")
    return Change("update" if keys else "keep", name, ", ".join(keys))


def _adapter_changes(last: Release | None, release: Release) -> list[Change]:
    """Leaves out the adapters that stay as they are, since there may be hundreds."""
    before, now = _adapters_with_models(last), _adapters_with_models(release)
    changes = []
    for name, (model, new) in now.items():
        if name not in before:
            changes.append(Change("add", name, f"adapter of {model}: {new.source}"))
            continue
        old_model, old = before[name]
        if old_model != model:
            changes.append(Change("update", name, f"adapter of {model}: moved from {old_model}"))
        elif old.source != new.source:
            changes.append(Change("update", name, f"adapter of {model}: source"))
        elif old != new:
            news = f"commit {old.revision[:7]} to {new.revision[:7]}" if old.revision and new.revision else "new files"
            changes.append(Change("update", name, f"adapter of {model}: {news}"))
    gone = (Change("remove", name, f"adapter of {model}") for name, (model, _) in before.items() if name not in now)
    return [*changes, *gone]


def _adapters_with_models(release: Release | None) -> dict[str, tuple[str, AdapterSource]]:
    models = release.models.values() if release else ()
    return {name: (model.name, adapter) for model in models for name, adapter in model.adapters.items()}


def _why(old: ModelRelease, new: ModelRelease) -> str:
    reasons = [key for key in _differences(old.settings, new.settings) if key != "revision" or not new.commit]
    if old.commit and new.commit and old.commit != new.commit:
        reasons.append(f"commit {old.commit[:7]} to {new.commit[:7]}")
    elif old.stamps != new.stamps and not {"source", "tokenizer", "chat_template", "speculation"} & set(reasons):
        reasons.append("new files")
    if old.placement.describe() != new.placement.describe():
        reasons.append(f"from {old.placement.describe()} to {new.placement.describe()}")
    if old.placement.one_per_node != new.placement.one_per_node:
        reasons.append("one replica to a node" if new.placement.one_per_node else "several replicas to a node")
    if old.serve_options != new.serve_options:
        reasons.append("Serve's runtime_env or actor options")
    return ", ".join(reasons) or "its device, its nodes or modelyard's version"


def _differences(old: BaseModel, new: BaseModel) -> list[str]:
    return [key for key, value in new if value != getattr(old, key)]
