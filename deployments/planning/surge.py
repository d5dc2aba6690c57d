"""Finds out whether a model's new replica has room beside its old ones. If it has none, Serve would wait for ever."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from deployments.planning.gpus import FreeGpus
from deployments.planning.machine import Node
from deployments.planning.plan import Placement


@dataclass(frozen=True)
class Occupant:
    """A running replica."""

    model: str
    placement: Placement
    node: str


class _Room:
    """What one node has left."""

    def __init__(self, node: Node) -> None:
        self._cpus = node.cpus
        self._cards = FreeGpus([node])
        self._models: set[str] = set()

    def fits(self, model: str, placement: Placement) -> bool:
        has_card = not placement.gpus or self._cards.room_for(placement.gpus, placement.accelerator_type) > 0
        alone = not placement.one_per_node or model not in self._models
        return has_card and alone and placement.cpus <= round(self._cpus, 4)

    def take(self, model: str, placement: Placement) -> None:
        self._models.add(model)
        self._cpus -= placement.cpus
        if placement.gpus:
            self._cards.take(placement.gpus, placement.accelerator_type)


def without_room(
    placements: Mapping[str, Placement], changed: Set[str], occupants: Sequence[Occupant], nodes: Sequence[Node]
) -> dict[str, str]:
    """Those of the `changed` models that must stop a replica before they can start one, each with the reason."""
    rooms = {node.id: _Room(node) for node in nodes}
    for occupant in occupants:
        if occupant.node in rooms:
            rooms[occupant.node].take(occupant.model, occupant.placement)

    def find(name: str) -> _Room | None:
        return next((room for room in rooms.values() if room.fits(name, placements[name])), None)

    def place(name: str) -> bool:
        if room := find(name):
            room.take(name, placements[name])
        return room is not None

    # The replicas that are still to start compete for the same room.
    running = Counter(occupant.model for occupant in occupants)
    for name, placement in placements.items():
        for _ in range(placement.min_replicas - running[name]):
            place(name)

    reasons = {}
    for name in sorted(changed):
        new, old = placements[name], [each.placement for each in occupants if each.model == name]
        if not any(new.fits(node) for node in nodes):
            continue  # stopping the old version would not help: it serves until such a node joins
        # A replica no larger than the one that it replaces gives its room back, so one spare place serves all in turn.
        grows = any(new.gpus > each.gpus or new.cpus > each.cpus for each in old)
        if not (all(place(name) for _ in old) if grows else find(name)):
            reasons[name] = f"no node has room for another replica with {new.describe()}"
    return reasons
