"""What a model sends back."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from deployments.protocol.packed import Packed, pack

FinishReason = Literal["length", "eos_token", "stop_sequence"]
PACKED_TOKENS = 256  # a batch with more tokens than this, alternatives included, travels packed


class _QuickPickle:
    """A reply may have millions of these, and a dataclass's own way to pickle its slots takes several times as long."""

    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple([getattr(self, name) for name in self.__match_args__])


@dataclass(frozen=True, slots=True)
class Token(_QuickPickle):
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
class Event(_QuickPickle):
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


Batch = list[Event] | Packed[list[Event]]  # the events of one message


def to_batch(events: list[Event]) -> Batch:
    """Packs many tokens. The outline then has what the ingress needs to time the reply and to resume it."""
    tokens = [token for event in events for token in (*event.prompt, event.token) if token]
    if len(tokens) + sum(len(token.alternatives) for token in tokens) <= PACKED_TOKENS:
        return events
    ended = {event.choice for event in events if event.finish}
    needed = [event for event in events if event is events[0] or event.finish or event.choice not in ended]
    return pack(events, outline=[_bare(event) for event in needed])


def outline_of(batch: Batch) -> list[Event]:
    return batch.outline if isinstance(batch, Packed) else batch


def _bare(event: Event) -> Event:
    return replace(event, token=event.token and replace(event.token, alternatives=()), prompt=())
