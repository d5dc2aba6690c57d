"""What each deployment asks Ray for, and how it scales: a pure function of the settings and the nodes."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from deployments.config import Autoscaling, ImageSettings, ModelSettings, Settings
from deployments.planning.gpus import WHOLE, FreeGpus, Location, check_share, times_in
from deployments.planning.machine import Node

# A model's replica computes on all the cores of its node but reserves only this much, so that several models fit on
# a laptop. Reserving something keeps it off a head node that offers no CPUs.
NOMINAL_CPUS = 0.1
MOST_HELPERS = 8  # replicas of the image pool, or of the ingress, unless the settings say more
CORES_PER_HELPER = 8
INGRESS_TARGET = 128  # requests in flight at one replica
IMAGES_TARGET = 4
# Serve's own timing would take about a minute to answer a burst.
TIMING = {"upscale_delay_s": 5, "look_back_period_s": 10, "metrics_interval_s": 2}
NO_ROOM = "the GPUs have no room for all its replicas beside the other models"


@dataclass(frozen=True)
class Placement:
    """One replica's resources, and the deployment's autoscaling in Serve's fields."""

    autoscaling: dict[str, Any]
    cpus: float = 0
    gpus: float = 0
    accelerator_type: str | None = None
    one_per_node: bool = False
    selector: dict[str, Any] = field(default_factory=dict)  # the actor options that choose a node
    ranks: int = 1  # with tensor parallelism they divide the CPUs and GPUs equally, and may be on several nodes
    on_one_node: bool = False  # unless Serve's own keys forbid that

    @property
    def of_rank(self) -> "Placement":
        """What must be on one node."""
        cpus = self.cpus if self.ranks == 1 else math.floor(self.cpus / self.ranks * WHOLE) / WHOLE
        return replace(self, cpus=cpus, gpus=self.gpus / self.ranks, ranks=1)

    @property
    def bundles(self) -> list[dict[str, float]]:
        """Of a placement group, with one for each rank. The replica's own actor sits in the first."""
        rank = self.of_rank
        kind = {f"accelerator_type:{self.accelerator_type}": 0.001} if self.accelerator_type else {}
        bundle = {name: amount for name, amount in ({"CPU": rank.cpus, "GPU": rank.gpus} | kind).items() if amount}
        return [bundle or {"memory": 1}] * self.ranks  # Ray refuses an empty one

    @property
    def actor_options(self) -> dict[str, Any]:
        """Serve restarts a replica when their JSON changes, even from 0 to 0.0."""
        if self.ranks > 1:
            return {"num_cpus": 0.0, "num_gpus": 0.0}
        kind = {"accelerator_type": self.accelerator_type} if self.accelerator_type else {}
        return {"num_cpus": float(self.cpus), "num_gpus": float(self.gpus), **self.selector, **kind}

    @property
    def min_replicas(self) -> int:
        return self.autoscaling["min_replicas"]

    @property
    def max_replicas(self) -> int:
        return self.autoscaling["max_replicas"]

    def describe(self) -> str:
        parts = [f"{self.cpus:g} CPU"]
        if self.gpus:
            parts.append(f"{self.gpus:g} GPU" + (f" of type {self.accelerator_type}" if self.accelerator_type else ""))
        return " and ".join(parts) + (f" for {self.ranks} ranks" if self.ranks > 1 else "")

    @property
    def spans_nodes(self) -> bool:
        return self.ranks > 1 and not self.on_one_node

    def describe_host(self) -> str:
        return f"{'nodes' if self.spans_nodes else 'a node'} with {self.describe()}"

    def fits(self, nodes: Sequence[Node]) -> bool:
        """Whether these could hold a replica, if they held nothing else."""
        rank, kind = self.of_rank, self.accelerator_type
        suitable = (node for node in nodes if kind in (None, node.accelerator_type))
        room = (min(times_in(node.cpus, rank.cpus), times_in(node.gpus, rank.gpus)) for node in suitable)
        return (max(room, default=0) if self.on_one_node else sum(room)) >= self.ranks


@dataclass(frozen=True)
class Plan:
    device: str  # "cpu" or "cuda", with `auto` resolved
    ingress: Placement
    images: Placement | None  # None without a vision model
    models: dict[str, Placement]
    warnings: tuple[str, ...]

    @property
    def placements(self) -> dict[str, Placement]:
        """By the name of the deployment."""
        return {"ingress": self.ingress, **({"images": self.images} if self.images else {}), **self.models}

    def describe(self) -> Iterator[str]:
        for name, placement in self.placements.items():
            fewest, most = placement.min_replicas, placement.max_replicas
            replicas = f"{fewest} to {most} replicas" if fewest < most else f"{most} replica{'s' * (most > 1)}"
            yield f"{name}: {replicas} with {placement.describe()}"


@dataclass(frozen=True)
class Kept:
    """The models that ask for the same resources as in the last release. Giving them others would restart them."""

    placements: Mapping[str, Placement] = field(default_factory=dict)
    replicas: Sequence[tuple[str, Location]] = ()  # each running one, with its model's name
    grown: frozenset[str] = frozenset()  # deployments that are new or ask for more; only they can make these shrink


def plan(
    settings: Settings, nodes: Sequence[Node], kept: Kept | None = None, on_one_node: Collection[str] = ()
) -> Plan:
    """`on_one_node` names the models whose ranks may not be spread."""
    kept = kept or Kept()
    use_gpus = settings.device == "cuda" or (settings.device == "auto" and any(node.gpus for node in nodes))
    on_gpus = {name: model for name, model in settings.models.items() if use_gpus and model.gpus != 0}
    on_cpus = {name: model for name, model in settings.models.items() if name not in on_gpus}
    nominal = _nominal_cpus(settings, nodes)
    gpu_models, crowded_out = _place_on_gpus(on_gpus, nodes, nominal, kept, on_one_node)
    if kept.grown & on_gpus.keys():  # the cards are divided afresh only if more models fit that way
        afresh, still_crowded_out = _place_on_gpus(on_gpus, nodes, nominal, Kept(), on_one_node)
        if len(still_crowded_out) < len(crowded_out):
            gpu_models, crowded_out = afresh, still_crowded_out
    placed = gpu_models | _place_on_cpus(on_cpus, nodes, nominal, kept.placements)
    models = _keep_cpus(
        {name: replace(placed[name], on_one_node=name in on_one_node) for name in settings.models},
        settings,
        nodes,
        kept,
    )

    helpers = max(1, min(MOST_HELPERS, int(sum(node.cpus for node in nodes) // CORES_PER_HELPER)))
    batched = sum(model.max_batch * models[name].max_replicas for name, model in settings.models.items())
    ingress_replicas = min(helpers, math.ceil(batched / INGRESS_TARGET))
    ingress = Placement(_autoscaling(settings.ingress.autoscaling, INGRESS_TARGET, ingress_replicas))
    images = None
    if any(model.traits.reads_media for model in settings.models.values()):
        images = Placement(_autoscaling(settings.images.autoscaling, IMAGES_TARGET, helpers), settings.images.cpus or 0)

    warnings = [f"{name}: {advice}" for name, model in on_gpus.items() if (advice := check_share(model.gpus))]
    for name, placement in {"images": images, **models}.items():
        if placement and not placement.fits(nodes):
            lack = "no node has {}, so it cannot start until one joins"
            if placement.spans_nodes:
                lack = "the nodes together do not have {}, so it cannot start until more join"
            warnings.append(f"{name}: {lack.format(placement.describe())}")
        elif placement and placement.min_replicas and name in crowded_out:
            warnings.append(f"{name}: {NO_ROOM}")
    return Plan("cuda" if use_gpus else "cpu", ingress, images, models, tuple(warnings))


def _place_on_gpus(
    models: dict[str, ModelSettings], nodes: Sequence[Node], nominal: float, kept: Kept, on_one_node: Collection[str]
) -> tuple[dict[str, Placement], set[str]]:
    """Returns the placements, and the names of the models that do not fit on the GPUs."""
    cards = FreeGpus(nodes)
    shares: dict[str, float] = {}
    crowded_out = set()
    spans = {name: model.tensor_parallel > 1 and name not in on_one_node for name, model in models.items()}
    before = {name: placement.gpus for name, placement in kept.placements.items()}
    fixed = {name: _stated_gpus(model) or before.get(name, 0) for name, model in models.items()}
    unplaced = {name: model.autoscaling.at_least for name, model in models.items()}
    for name, location in kept.replicas:
        if unplaced.get(name) and cards.hold(fixed[name], location):
            unplaced[name] -= 1
    # Fixed shares are placed first: those that never scale to zero before the rest, and large before small.
    order = sorted(models, key=lambda name: (models[name].autoscaling.min_replicas == 0, -fixed[name]))
    unstated = [name for name in order if not fixed[name]]

    def reserve(name: str, share: float) -> None:
        model = models[name]
        shares[name] = share
        if not all(cards.take(share, model.accelerator_type, spans[name]) for _ in range(unplaced[name])):
            crowded_out.add(name)

    for name in order:
        if share := fixed[name]:
            reserve(name, share)
    # Models that need one type of card divide those cards before the others divide what is left.
    for kind in sorted({models[name].accelerator_type for name in unstated}, key=lambda kind: (kind is None, kind)):
        group = [name for name in unstated if models[name].accelerator_type == kind]
        equal = cards.equal_share(sum(models[name].autoscaling.at_least for name in group), kind)
        for name in group:
            reserve(name, equal)

    placements = {}
    for name, model in models.items():
        most = model.autoscaling.at_least + cards.room_for(shares[name], model.accelerator_type, spans[name])
        cpus = nominal if model.cpus is None else model.cpus
        placements[name] = Placement(
            _model_autoscaling(model, most), cpus, shares[name], model.accelerator_type, ranks=model.tensor_parallel
        )
    return placements, crowded_out


def _stated_gpus(model: ModelSettings) -> float | None:
    return model.tensor_parallel if model.tensor_parallel > 1 else model.gpus


def _place_on_cpus(
    models: dict[str, ModelSettings], nodes: Sequence[Node], nominal: float, kept: Mapping[str, Placement]
) -> dict[str, Placement]:
    """A second replica helps only on cores that no other replica computes on, so never on a single machine."""
    cores = [node.cpus for node in nodes if node.cpus >= 1 and not node.gpus]
    cores = cores if len(cores) > 1 else []
    spare_nodes = max(0, len(cores) - sum(model.autoscaling.at_least for model in models.values()))
    busy = sum(model.autoscaling.at_least * (model.cpus or max(cores, default=0)) for model in models.values())
    placements = {}
    for name, model in models.items():
        room = int(max(0, sum(cores) - busy) // math.ceil(model.cpus)) if model.cpus else spare_nodes
        if model.tensor_parallel > 1 and not model.cpus:
            room = 0  # nothing could keep two groups off each other's cores
        spread = room > 0 and model.autoscaling.max_replicas is None
        if before := kept.get(name):  # a change restarts it, so it ends only where it would hold more replicas back
            spread = before.one_per_node and _most_stated(model) <= max(len(cores), before.max_replicas)
        placements[name] = Placement(
            _model_autoscaling(model, model.autoscaling.at_least + room),
            cpus=nominal if model.cpus is None else model.cpus,
            one_per_node=not model.cpus and spread and model.tensor_parallel == 1,
            ranks=model.tensor_parallel,
        )
    return placements


def _keep_cpus(
    placements: dict[str, Placement], settings: Settings, nodes: Sequence[Node], kept: Kept
) -> dict[str, Placement]:
    """Running models keep their nominal CPUs, and newcomers make do with the rest, unless stated `cpus` need them."""
    flexible = [name for name, model in settings.models.items() if model.cpus is None]
    keeping = {name: kept.placements[name].cpus for name in flexible if name in kept.placements}
    counts = {name: _most_stated(model) for name, model in settings.models.items()}
    available, has_cpus = _unstated_cpus(settings, nodes), any(node.cpus for node in nodes)
    needed = sum(cpus * settings.models[name].autoscaling.at_least for name, cpus in keeping.items())
    if not keeping or (kept.grown and has_cpus and round(needed - available, 4) > 0):
        return placements
    spare = available - sum(cpus * counts[name] for name, cpus in keeping.items())
    newcomers = sum(counts[name] for name in flexible if name not in keeping)
    most = math.floor(max(0, spare) / max(1, newcomers) * 1000) / 1000 if has_cpus else math.inf
    return placements | {
        name: replace(placements[name], cpus=keeping.get(name, min(placements[name].cpus, most))) for name in flexible
    }


def _most_stated(model: ModelSettings) -> int:
    """The most replicas that the config itself asks for."""
    return model.autoscaling.max_replicas or model.autoscaling.at_least


def _unstated_cpus(settings: Settings, nodes: Sequence[Node]) -> float:
    sections: list[ModelSettings | ImageSettings] = [*settings.models.values(), settings.images]
    return sum(node.cpus for node in nodes) - sum((each.cpus or 0) * each.autoscaling.at_least for each in sections)


def _nominal_cpus(settings: Settings, nodes: Sequence[Node]) -> float:
    """The CPUs that a replica reserves when `cpus` is unset: few enough never to keep a replica from starting."""
    if not any(node.cpus for node in nodes):
        return NOMINAL_CPUS
    replicas = sum(map(_most_stated, settings.models.values()))
    return min(NOMINAL_CPUS, math.floor(max(0, _unstated_cpus(settings, nodes)) / replicas * 1000) / 1000)


def _model_autoscaling(model: ModelSettings, most: int) -> dict[str, Any]:
    return _autoscaling(model.autoscaling, model.traits.autoscaling_target(model), most)


def _autoscaling(stated: Autoscaling, target: float, most: int) -> dict[str, Any]:
    defaults = {"min_replicas": 1, "max_replicas": max(most, stated.at_least), "target_ongoing_requests": target}
    merged = TIMING | defaults | stated.model_dump(exclude_none=True)
    if stated.metrics_interval_s is None:  # Serve wants at least one report within the period
        merged["metrics_interval_s"] = min(merged["metrics_interval_s"], merged["look_back_period_s"] / 2)
    return merged
