"""A release: the settings, with each model's version and placement worked out against what is running.

A model's replicas are replaced when its version changes, and only then. The version is a hash of all that a replica is
started with. What the ingress applies to each request, such as `defaults` or an adapter, is no part of it.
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
from deployments.loading.stamps import read_adapters, read_stamps, stamp_key
from deployments.planning.gpus import Location
from deployments.planning.machine import Node
from deployments.planning.plan import NO_ROOM, Kept, Placement, Plan, plan
from deployments.planning.surge import Occupant, stranded, without_room
from deployments.protocol import AdapterSource
from deployments.protocol.errors import LoadFailed

VERSION = package_version("modelyard")
# The settings of a model whose change restarts no replica.
LIVE_SETTINGS = ("adapters", "defaults", "compat", "task", "at_most_once", "auto_truncate", "autoscaling")
# The keys under Serve's own `deployments:` for which it replaces replicas.
RESTARTING_OVERRIDES = ("ray_actor_options", "max_replicas_per_node", "placement_group_", "gang_scheduling_config")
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
    adapters: dict[str, AdapterSource] = {}  # no part of the version; running replicas get them in `user_config`
    requirements: list[str] = []  # of a handler
    problem: str | None = None  # why the requirements could not be read
    serve_options: str = ""  # a hash of what Serve's own keys start the replica with, which may hold secrets
    version: str = ""
    surge: bool = True  # whether a new replica starts before an old one stops
    retries: int = 0  # goes into `user_config`, since Serve tries a failed deployment again only after a change


class Release(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: Settings
    plan: Plan
    models: dict[str, ModelRelease]

    @property
    def adapters(self) -> dict[str, AdapterSource]:
        return {name: adapter for model in self.models.values() for name, adapter in model.adapters.items()}


@dataclass(frozen=True)
class Deployed:
    """What a new release finds in the cluster."""

    release: Release | None = None  # the one deployed last, which may have failed
    replicas: Sequence[tuple[ModelRelease, Location]] = ()  # those that are running
    failed: frozenset[str] = field(default_factory=frozenset)  # the models that Serve has given up on


def plan_release(
    settings: Settings, nodes: Sequence[Node], deployed: Deployed, away: AwayFromGpus, entry: Mapping[str, Any]
) -> Release:
    """Looks at each model's files, in its folder or on the Hub. `entry` is the application's part of Serve's config."""
    last = deployed.release
    overrides = entry.get("deployments") or ()
    on_one_node = [each["name"] for each in overrides if each.get("placement_group_strategy") == "STRICT_PACK"]
    planned = _choose_nodes(plan(settings, nodes, _kept(settings, deployed), on_one_node), settings, last, away)

    stated = {name: source for model in settings.models.values() for name, source in model.adapters.items()}
    adapters = read_adapters(stated, last.adapters.values() if last else ())

    def describe(name: str) -> ModelRelease:
        before = last.models.get(name) if last else None
        model = _describe(name, settings, planned.models[name], before.stamps if before else {}, entry)
        model = model.model_copy(update={"adapters": {each: adapters[each] for each in settings.models[name].adapters}})
        if before and before.version == model.version:
            return model.model_copy(update={"retries": before.retries + (name in deployed.failed)})
        return model

    with ThreadPoolExecutor(8) as pool:
        models = {model.name: model for model in pool.map(describe, settings.models)}
    running = [(model, location) for model, location in deployed.replicas if model.name in models]
    outdated = [model for model, _ in running if model.version != models[model.name].version]
    occupants = [Occupant(model.name, model.placement, location) for model, location in running]
    reasons = without_room(planned.models, {model.name for model in outdated}, occupants, nodes)
    for model in outdated:
        old, new = model.settings.traits, models[model.name].settings.traits
        if old.interface != new.interface:
            reasons[model.name] = f"the {old.name} and {new.name} families cannot answer each other's requests"
    staying = [each for each, (model, _) in zip(occupants, running, strict=True) if model not in outdated]
    warnings = list(planned.warnings)
    if not any(warning.endswith(NO_ROOM) for warning in warnings):
        warnings += [f"{name}: {NO_ROOM}" for name in stranded(planned.models, staying, nodes)]
    for name, reason in reasons.items():
        models[name] = models[name].model_copy(update={"surge": False})
        warnings.append(
            f"{name}: {reason}, so an old replica stops before a new one loads; requests wait meanwhile, and fail if "
            "the new version cannot load"
        )
    warnings += [
        f"{name}: the adapter {adapter.source} is not found from here; its requests fail unless the replicas find it"
        for name, adapter in adapters.items()
        if not adapter.stamp
    ]
    return Release(settings=settings, plan=replace(planned, warnings=tuple(warnings)), models=models)


def _kept(settings: Settings, deployed: Deployed) -> Kept:
    last = deployed.release
    if last is None or last.settings.device != settings.device:
        return Kept()
    before, now = _demands(last.settings), _demands(settings)
    same = {name for name in now if name in before and before[name][0] == now[name][0]}
    placements = {name: last.plan.models[name] for name in same & settings.models.keys()}
    return Kept(
        placements,
        # After a failed release, the replicas that answer may hold other resources than the last plan's.
        [
            (model.name, location)
            for model, location in deployed.replicas
            if model.name in placements and model.placement.gpus == placements[model.name].gpus
        ],
        frozenset(name for name, (_, count) in now.items() if name not in same or count > before[name][1]),
    )


def _demands(settings: Settings) -> dict[str, tuple[object, int]]:
    """For the image pool and each model, the resources that the config states for a replica, and for how many."""
    return {"images": (settings.images.cpus, settings.images.autoscaling.at_least)} | {
        name: ((model.gpus, model.cpus, model.accelerator_type, model.tensor_parallel), model.autoscaling.at_least)
        for name, model in settings.models.items()
    }


def _choose_nodes(planned: Plan, settings: Settings, last: Release | None, away: AwayFromGpus) -> Plan:
    """A selector names nodes, which come and go. A deployment keeps its selector, since a new one restarts it."""

    def select(now: Placement, before: Placement | None, prefer_head: bool = False) -> Placement:
        if now.gpus or now.ranks > 1:  # Serve has no fallback for the selector of a placement group
            return now
        return replace(
            now, selector=before.selector if before and not before.gpus and before.ranks == 1 else away(prefer_head)
        )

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


def _describe(
    name: str, settings: Settings, placement: Placement, known: Mapping[str, str], entry: Mapping[str, Any]
) -> ModelRelease:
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
    serve_options = _hash_serve_options(name, entry)
    inputs += [placement.actor_options, placement.one_per_node, serve_options]
    inputs += placement.bundles if placement.ranks > 1 else []
    return ModelRelease(
        name=name,
        settings=model,
        placement=placement,
        needs_cuda=needs_cuda,
        commit=commit,
        stamps=stamps,
        requirements=requirements,
        problem=problem,
        serve_options=serve_options,
        version=_hash(inputs),
    )


def _hash_serve_options(name: str, entry: Mapping[str, Any]) -> str:
    """Serve replaces replicas for these by itself. As part of the version, they get the same check for room."""
    override: dict[str, Any] = next((each for each in entry.get("deployments") or () if each["name"] == name), {})
    restarting = {key: value for key, value in override.items() if key.startswith(RESTARTING_OVERRIDES)}
    return _hash([entry.get("runtime_env") or {}, restarting])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
