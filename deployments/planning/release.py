"""A release: the settings, with each model's version and placement worked out against what is running.

A model's replicas are replaced when its version changes, and only then. The version is a hash of all that a replica is
started with. What the ingress applies to each request, such as `defaults`, is no part of it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.metadata import version as package_version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from deployments.config import ModelSettings, Settings
from deployments.loading.requirements import read_requirements
from deployments.loading.stamps import read_stamps, stamp_key
from deployments.planning.machine import Node
from deployments.planning.plan import Placement, Plan, plan
from deployments.planning.surge import Occupant, without_room
from deployments.protocol.errors import LoadFailed

VERSION = package_version("modelyard")
# The settings of a model that no replica reads.
LIVE_SETTINGS = ("defaults", "compat", "task", "at_most_once", "autoscaling")
# Given whether to prefer the head, the actor options that keep a replica off the nodes with GPUs.
AwayFromGpus = Callable[[bool], dict[str, Any]]


class ModelRelease(BaseModel):
    """All that a model's replica is started with."""

    model_config = ConfigDict(frozen=True)

    name: str
    settings: ModelSettings  # with LIVE_SETTINGS at their defaults, and `revision` at `commit`
    placement: Placement
    needs_cuda: bool
    commit: str | None  # None for a folder, and for a repository that the Hub did not show
    stamps: dict[str, str]
    requirements: list[str] = []  # of a handler
    problem: str | None = None  # why the requirements could not be read
    version: str = ""
    surge: bool = True  # whether a new replica starts before an old one stops
    retries: int = 0  # Serve starts a failed deployment again only if something about it changes, so this does


class Release(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: Settings
    plan: Plan
    models: dict[str, ModelRelease]


@dataclass(frozen=True)
class Deployed:
    """What a new release finds in the cluster."""

    release: Release | None = None  # the one deployed last, which may have failed
    replicas: Sequence[tuple[ModelRelease, str]] = ()  # each running replica, with the id of its node
    failed: frozenset[str] = field(default_factory=frozenset)  # the models that Serve has given up on


def plan_release(settings: Settings, nodes: Sequence[Node], deployed: Deployed, away: AwayFromGpus) -> Release:
    """Looks at each model's files, in its folder or on the Hub."""
    last = deployed.release
    planned = _choose_nodes(plan(settings, nodes, _kept_placements(settings, last)), settings, last, away)

    def describe(name: str) -> ModelRelease:
        before = last.models.get(name) if last else None
        model = _describe(name, settings, planned.models[name], before.stamps if before else {})
        if before and before.version == model.version:
            return model.model_copy(update={"retries": before.retries + (name in deployed.failed)})
        return model

    with ThreadPoolExecutor(8) as pool:
        models = {model.name: model for model in pool.map(describe, settings.models)}
    running = [(model, node) for model, node in deployed.replicas if model.name in models]
    outdated = [model for model, _ in running if model.version != models[model.name].version]
    occupants = [Occupant(model.name, model.placement, node) for model, node in running]
    reasons = without_room(planned.models, {model.name for model in outdated}, occupants, nodes)
    for model in outdated:
        if model.settings.traits.runs_own_code != models[model.name].settings.traits.runs_own_code:
            reasons[model.name] = "a handler and a model of another family cannot answer each other's requests"
    warnings = list(planned.warnings)
    for name, reason in reasons.items():
        models[name] = models[name].model_copy(update={"surge": False})
        warnings.append(
            f"{name}: {reason}, so an old replica stops before a new one loads; requests wait meanwhile, and fail if "
            "the new version cannot load"
        )
    return Release(settings=settings, plan=replace(planned, warnings=tuple(warnings)), models=models)


def _kept_placements(settings: Settings, last: Release | None) -> dict[str, Placement]:
    """Those of the models that ask for the same resources as before."""
    if last is None or last.settings.device != settings.device:
        return {}

    def wishes(model: ModelSettings | None) -> tuple[object, ...] | None:
        return (model.gpus, model.cpus, model.accelerator_type) if model else None

    before = last.settings.models
    return {
        name: last.plan.models[name] for name, now in settings.models.items() if wishes(before.get(name)) == wishes(now)
    }


def _choose_nodes(planned: Plan, settings: Settings, last: Release | None, away: AwayFromGpus) -> Plan:
    """A selector names nodes, which come and go. A deployment keeps its selector, since a new one restarts it."""

    def select(now: Placement, before: Placement | None, prefer_head: bool = False) -> Placement:
        if now.gpus:
            return now
        return replace(now, selector=before.selector if before and not before.gpus else away(prefer_head))

    ingress = last.plan.ingress if last and last.settings.ingress.autoscaling == settings.ingress.autoscaling else None
    return replace(
        planned,
        # Nobody can retry for a lost ingress, so a single one lives on the node that the cluster cannot lose anyway.
        ingress=select(planned.ingress, ingress, prefer_head=planned.ingress.max_replicas == 1),
        images=planned.images and select(planned.images, last.plan.images if last else None),
        models={
            name: select(now, last.plan.models.get(name) if last else None) for name, now in planned.models.items()
        },
    )


def _describe(name: str, settings: Settings, placement: Placement, known: Mapping[str, str]) -> ModelRelease:
    stated = settings.models[name]
    stamps = read_stamps(stated, known)
    commit = None if Path(stated.source).is_absolute() else stamps.get(stamp_key(stated.source, stated.revision))
    unread = {key: ModelSettings.model_fields[key].default for key in LIVE_SETTINGS}
    model = stated.model_copy(update=unread | {"revision": commit or stated.revision})
    requirements, problem = [], None
    try:
        requirements = read_requirements(model) if model.traits.runs_own_code else []
    except LoadFailed as error:
        problem = error.message  # raised here, it would keep every model from starting
    needs_cuda = settings.device == "cuda" and placement.gpus > 0
    inputs = [VERSION, model.model_dump(mode="json"), sorted(stamps.values()), requirements, problem, needs_cuda]
    inputs += [placement.actor_options, placement.one_per_node]
    return ModelRelease(
        name=name,
        settings=model,
        placement=placement,
        needs_cuda=needs_cuda,
        commit=commit,
        stamps=stamps,
        requirements=requirements,
        problem=problem,
        version=hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12],
    )
