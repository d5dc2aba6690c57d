"""What a model sends back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    raw: bytes  # the token's own bytes, which may be part of a character
    special: bool
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()

    @property
    def text(self) -> str:
        return self.raw.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call is reported only once it is whole."""

    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    seed: int | None = None  # None when nothing was drawn at random
    first_token_seconds: float = 0.0  # this and the next count from the request's arrival at the replica
    seconds: float = 0.0
    stop: str | None = None  # the stop string that ended the reply, if one did


@dataclass(frozen=True, slots=True)
class Event:
    """One token of one choice, and whatever it released. A choice's events add up to its reply."""

    choice: int
    token: Token | None  # None only when no token was asked for
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    prompt: tuple[Token, ...] = ()  # with `echo`, on a choice's first event
    finish: Finish | None = None  # on a choice's last event
    queue_seconds: float = field(default=0.0, compare=False)  # this and the next are on a choice's first event
    prefill_seconds: float = field(default=0.0, compare=False)
    # As in `Finish`, but on a choice's first event, for a stream that must open with them.
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Span:
    """A token of `/tokenize`, with its place in the text."""

    id: int
    text: str
    start: int
    stop: int
