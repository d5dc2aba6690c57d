"""What the API and the backend both know of the HTTP request under way: its deadline, and where its time went."""

import math
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field

from deployments.protocol.events import Finish

# `handler` is the time in a repository's handler.py, which has no prefill or decoding that we could see.
PHASES = ("waking", "media", "queue", "prefill", "decoding", "handler")
Timing = defaultdict[str, float]  # the seconds that one prompt spent in each phase that it has reached


@dataclass
class Record:
    """What is logged and counted of one prompt."""

    timing: Timing = field(default_factory=lambda: defaultdict(float))
    finishes: list[Finish] = field(default_factory=list)  # of its choices
    pooled_tokens: int = 0  # what a pooling model has read


@dataclass
class Trace:
    deadline: float = math.inf  # on the event loop's clock
    records: list[Record] = field(default_factory=list)

    def longest(self) -> dict[str, float]:
        """For each phase, the longest time of any of the request's prompts."""
        reached = {phase: [each.timing[phase] for each in self.records if phase in each.timing] for phase in PHASES}
        return {phase: max(seconds) for phase, seconds in reached.items() if seconds}


current_trace: ContextVar[Trace] = ContextVar("trace")
