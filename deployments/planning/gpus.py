"""Calculates how replicas share GPUs. Ray places a fraction on one card, and an actor's GPUs on one node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.planning.machine import Node

WHOLE = 10_000  # Ray counts resources in ten-thousandths
MOST_SHARES = 100  # the most replicas that may share one card


@dataclass(frozen=True)
class Location:
    """Where a replica runs."""

    node: str
    cards: tuple[str, ...] = ()  # Ray's ids of its GPUs
    ranks: tuple["Location", ...] = ()  # with tensor parallelism, these hold its resources

    @property
    def parts(self) -> tuple["Location", ...]:
        return self.ranks or (self,)


class FreeGpus:
    """The unreserved fraction of every GPU in a cluster."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = [(node.accelerator_type, [WHOLE] * node.gpus) for node in nodes]
        self._by_id = {node.id: cards for node, (_, cards) in zip(nodes, self._nodes, strict=True)}
        self._indexes: dict[str, dict[str, int]] = {}  # for each node, of the cards that `hold` has been told of

    def hold(self, gpus: float, location: Location) -> bool:
        """Reserves the very cards of a running replica, if they are known. Call it before any `take`."""
        if location.ranks:
            held = [self.hold(1, rank) for rank in location.ranks]
            return all(held)
        if not (location.cards and (cards := self._by_id.get(location.node))):
            return False
        indexes = self._indexes.setdefault(location.node, {})
        for card in location.cards:
            index = indexes.setdefault(card, len(indexes))
            cards[index] = max(0, cards[index] - _split(gpus)[1])
        return True

    def take(self, gpus: float, kind: str | None, spans_nodes: bool = False) -> bool:
        """Reserves one replica's GPUs, if there is room. With `spans_nodes`, on several nodes if none has enough."""
        count, part = _split(gpus)
        for cards in self._of_kind(kind):
            roomy = [index for index, free in enumerate(cards) if free >= part]
            if len(roomy) >= count:
                for index in roomy[:count]:
                    cards[index] -= part
                return True
        return spans_nodes and self.room_for(1, kind) >= count and all(self.take(1, kind) for _ in range(count))

    def room_for(self, gpus: float, kind: str | None, spans_nodes: bool = False) -> int:
        """How many more replicas would fit."""
        count, part = _split(gpus)
        if spans_nodes:
            return self.room_for(1, kind) // count
        return sum(sum(free // part for free in cards) // count for cards in self._of_kind(kind))

    def equal_share(self, replicas: int, kind: str | None) -> float:
        """The largest share 1/n of a card at which all replicas fit.

        If none does, they must wait for more GPUs anyway, and the share is a whole card.
        """
        shares = (one_nth(n) for n in range(1, MOST_SHARES + 1))
        return next((share for share in shares if self.room_for(share, kind) >= replicas), 1)

    def _of_kind(self, kind: str | None) -> list[list[int]]:
        return [cards for accelerator_type, cards in self._nodes if kind in (None, accelerator_type)]


def times_in(available: float, needed: float) -> float:
    """How often one amount of a resource fits in another, as Ray counts them."""
    return round(available * WHOLE) // round(needed * WHOLE) if round(needed * WHOLE) else math.inf


def one_nth(n: int) -> float:
    """Rounded down, so that n of them fit on a card."""
    return WHOLE // n / WHOLE


def check_share(gpus: float | None) -> str | None:
    """A warning for a share that does not divide a card evenly: Ray cannot combine the remainders of several cards."""
    if not gpus or gpus >= 1:
        return None
    fitting = WHOLE // _split(gpus)[1]
    left = 1 - fitting * gpus
    if left < 0.011:  # 0.33 is as good as a third
        return None
    choices = " or ".join(f"{one_nth(n):g}" + (f" (1/{n})" if n > 1 else "") for n in (fitting, fitting + 1))
    return f"gpus: {gpus:g} leaves {left:.0%} of a card that no such replica can use; prefer a share of 1/n: {choices}"


def _split(gpus: float) -> tuple[int, int]:
    """How many cards, and how much of each."""
    return math.ceil(gpus), max(1, round(min(gpus, 1) * WHOLE))
