"""What a source of drafts offers, and how it learns how often it is right."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from deployments.engine.sequence import Sequence

_PRIOR_WEIGHT = 3  # in guesses
_FADING = 0.93  # what an outcome still counts for, after each later one


class Drafter(Protocol):
    """It may guess anything: a wrong token costs time, and never reaches the text."""

    cost: float  # of guessing one token for every sequence, as a share of the model's own step

    def chances(self, sequence: Sequence, count: int) -> list[float]:
        """For up to `count` next tokens, the chance of guessing each right if those before it were right."""

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """At most that many next tokens of each sequence. It is called after `chances`, in the same step."""

    def release(self, sequence: Sequence) -> None:
        """Drops what it kept for the sequence."""


@dataclass(slots=True)
class HitRate:
    """How often recent guesses were right. With few of them, it stays near the `prior`."""

    prior: float
    _hits: float = 0.0
    _guesses: float = 0.0

    @property
    def value(self) -> float:
        return (self._hits + _PRIOR_WEIGHT * self.prior) / (self._guesses + _PRIOR_WEIGHT)

    def record(self, hit: bool) -> None:
        self.fade()
        self._hits += hit
        self._guesses += 1

    def fade(self, steps: float = 1) -> None:
        self._hits *= _FADING**steps
        self._guesses *= _FADING**steps
