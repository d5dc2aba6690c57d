"""Decides which drafts are worth their rows in a step."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from deployments.engine.sequence import Sequence
from deployments.engine.speculation.drafter import Drafter

LONGEST_DRAFT = 15
MOST_ROWS = 64  # in a step with drafts; beyond this, no device has arithmetic to spare


class Draft(NamedTuple):
    sequence: Sequence
    tokens: list[int]
    backup: int | None  # one of the Speculator's `backup_slots`


@dataclass(frozen=True)
class StepCosts:
    """As shares of the time that a step takes to read the weights."""

    row: float  # the arithmetic for one token
    verifying: float  # what a step with any drafts takes besides

    def step(self, rows: int) -> float:
        """Reading and arithmetic overlap, so the first rows cost little, and later ones in full."""
        return math.hypot(1, self.row * rows)


@dataclass(frozen=True)
class Speculator:
    """Drafts the likeliest tokens, and as many of them as give the most expected tokens for the step's time.

    So a lone sequence drafts on a modest chance, a busy batch only on a near certainty, and a full one not at all.
    """

    drafter: Drafter
    costs: StepCosts
    max_rows: int
    # With recurrent layers, each sequence that drafts needs one of these slots, to go back to if a draft is wrong.
    backup_slots: range | None = None

    def draft(self, shares: list[tuple[Sequence, int]], max_length: int | None) -> list[Draft]:
        """`shares` says how many tokens each sequence is about to compute without drafts."""
        rows = sum(size for _, size in shares)
        limits = {each: limit for each, size in shares if size == 1 and (limit := _longest_draft(each, max_length)) > 0}
        counts = self._choose(limits, rows) if limits and rows < self.max_rows else {}
        guesses = self.drafter.guess({each: each.num_pending + count for each, count in counts.items()})
        backups = iter(self.backup_slots or ())
        return [
            Draft(sequence, draft, next(backups, None))
            for sequence, tokens in guesses.items()
            if (draft := tokens[sequence.num_pending :])
        ]

    def _choose(self, limits: Mapping[Sequence, int], rows: int) -> dict[Sequence, int]:
        candidates: list[tuple[float, Sequence]] = []
        for sequence, limit in limits.items():
            # A token that is still being chosen must be guessed too, but takes no row of the draft.
            chances = self.drafter.chances(sequence, sequence.num_pending + limit)
            candidates += [(chance, sequence) for chance in accumulate(chances, mul)][sequence.num_pending :]
        candidates.sort(key=lambda candidate: -candidate[0])

        counts: Counter[Sequence] = Counter()
        tokens = float(len(limits))  # those expected of the step
        best, best_rate = counts.copy(), tokens / self.costs.step(rows)
        guessing = self.drafter.cost * self.costs.step(len(limits)) / len(limits)  # for one token
        for chance, sequence in candidates:
            if rows + counts.total() == self.max_rows:
                break
            if sequence in counts or self.backup_slots is None or len(counts) < len(self.backup_slots):
                counts[sequence] += 1
                tokens, drafted = tokens + chance, counts.total()
                rate = tokens / (self.costs.step(rows + drafted) + self.costs.verifying + drafted * guessing)
                if rate > best_rate:
                    best, best_rate = counts.copy(), rate
        return best


def _longest_draft(sequence: Sequence, max_length: int | None) -> int:
    start = sequence.num_scheduled
    if start + 1 < len(sequence.tokens) or sequence.is_scoring or sequence.isolated_until:
        return 0
    if any(point > start for point in sequence.snapshot_points):
        return 0
    end = sequence.prompt_length + sequence.params.max_new_tokens - 1  # a reply's last token is never computed
    return min(min(end, max_length or end) - start - 1, LONGEST_DRAFT)
