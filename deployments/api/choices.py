"""Groups events by choice: either all of a choice's events, or those that arrived in one batch."""

import math
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from deployments.api.call import Batches
from deployments.protocol import Event, Finish, Token, ToolCall

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON does not have


@dataclass
class Choice:
    index: int
    events: list[Event] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events)

    @property
    def reasoning(self) -> str:
        return "".join(event.reasoning for event in self.events)

    @property
    def calls(self) -> list[ToolCall]:
        return [call for event in self.events for call in event.calls]

    @property
    def tokens(self) -> list[Token]:
        return [event.token for event in self.events if event.token]

    @property
    def prompt(self) -> tuple[Token, ...]:
        return self.events[0].prompt

    @property
    def finish(self) -> Finish | None:
        return self.events[-1].finish


def by_choice(events: Iterable[Event]) -> list[Choice]:
    choices: dict[int, Choice] = {}
    for event in events:
        choices.setdefault(event.choice, Choice(event.choice)).events.append(event)
    return [choices[index] for index in sorted(choices)]


async def collect(batches: Batches) -> list[Choice]:
    async with aclosing(batches):
        return by_choice([event async for batch in batches for event in batch])


def logprob(token: Token) -> float | None:
    return token.logprob if token.logprob is None or math.isfinite(token.logprob) else IMPOSSIBLE
