"""Finds out whether a model's new replica has room beside its old ones. If it has none, Serve would wait for ever."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from deployments.planning.gpus import FreeGpus, Location, times_in
from deployments.planning.machine import Node
from deployments.planning.plan import Placement


@dataclass(frozen=True)
class Occupant:
    """A running replica."""

    model: str
    placement: Placement
    location: Location


class _Room:
    """What one node has left."""

    def __init__(self, node: Node) -> None:
        self._cpus = node.cpus
        self._cards = FreeGpus([node])
        self._models: set[str] = set()

    def room_for(self, model: str, placement: Placement) -> float:
        """How many times this fits."""
        cards = self._cards.room_for(placement.gpus, placement.accelerator_type) if placement.gpus else math.inf
        alone = (model not in self._models) if placement.one_per_node else math.inf
        return min(cards, alone, times_in(max(self._cpus, 0), placement.cpus))

    def take(self, model: str, placement: Placement, location: Location | None = None) -> None:
        self._models.add(model)
        self._cpus -= placement.cpus
        if placement.gpus and not (location and self._cards.hold(placement.gpus, location)):
            self._cards.take(placement.gpus, placement.accelerator_type)


class _Cluster:
    """What each node has left beside these running replicas."""

    def __init__(
        self, placements: Mapping[str, Placement], occupants: Sequence[Occupant], nodes: Sequence[Node]
    ) -> None:
        self._placements = placements
        self._running = Counter(occupant.model for occupant in occupants)
        self._rooms = {node.id: _Room(node) for node in nodes}
        for occupant in occupants:
            for location in occupant.location.parts:
                if room := self._rooms.get(location.node):
                    room.take(occupant.model, occupant.placement.of_rank, location)

    def find(self, name: str) -> list[_Room] | None:
        """A room for each rank of one more replica: all in the first that holds them, or else in the roomiest."""
        ranks, rank = self._placements[name].ranks, self._placements[name].of_rank
        places = [[room] * int(min(room.room_for(name, rank), ranks)) for room in self._rooms.values()]
        if self._placements[name].on_one_node:
            places = [each for each in places if len(each) == ranks]
        found = [room for each in sorted(places, key=len, reverse=True) for room in each][:ranks]
        return found if len(found) == ranks else None

    def place(self, name: str) -> bool:
        for room in (rooms := self.find(name)) or ():
            room.take(name, self._placements[name].of_rank)
        return rooms is not None

    def start_missing(self) -> set[str]:
        """Brings each model up to its `min_replicas`, the largest first. Returns the models that lack the room."""
        largest_first = sorted(self._placements.items(), key=lambda item: -item[1].gpus)
        missing = [name for name, each in largest_first for _ in range(each.min_replicas - self._running[name])]
        return {name for name in missing if not self.place(name)}


def stranded(placements: Mapping[str, Placement], staying: Sequence[Occupant], nodes: Sequence[Node]) -> list[str]:
    """The models whose share would fit the GPUs, but not beside the `staying` replicas where Serve has put them."""
    lacking = _Cluster(placements, staying, nodes).start_missing()
    return [name for name, each in placements.items() if name in lacking and each.gpus and each.fits(nodes)]


def without_room(
    placements: Mapping[str, Placement], changed: Set[str], occupants: Sequence[Occupant], nodes: Sequence[Node]
) -> dict[str, str]:
    """The `changed` models that must stop a replica before they can start one, each with the reason."""
    cluster = _Cluster(placements, occupants, nodes)
    cluster.start_missing()  # they compete for the same room
    old = {name: [each.placement for each in occupants if each.model == name] for name in changed}

    def grows(name: str) -> bool:
        return any(placements[name].gpus > each.gpus or placements[name].cpus > each.cpus for each in old[name])

    reasons = {}
    # A replica no larger than the one that it replaces gives its room back, so one spare place serves all such models
    # in turn. A larger one keeps the room, and Ray may start it first.
    for name in sorted(changed, key=lambda name: (not grows(name), name)):
        if not placements[name].fits(nodes):
            continue  # stopping the old version would not help: it serves until such a node joins
        if not (all(cluster.place(name) for _ in old[name]) if grows(name) else cluster.find(name)):
            where = "the nodes have no room" if placements[name].spans_nodes else "no node has room"
            reasons[name] = f"{where} for another replica with {placements[name].describe()}"
    return reasons
