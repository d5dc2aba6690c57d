"""One choice of one prompt on its way through an engine, and what the engine reports of it."""

import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from deployments.engine.batch import Admission, PlacedMedia
from deployments.engine.failures import public_error
from deployments.engine.sampling.params import Restriction, Sample, SamplingParams
from deployments.engine.sampling.restrictions import Constraint, Restrictor
from deployments.protocol import FinishReason
from deployments.protocol.errors import ModelyardError


class SequenceStatus(Enum):
    WAITING = auto()  # for a slot: it is new, or was preempted
    ENCODING = auto()  # has a slot, and its source or media are with an encoder
    RUNNING = auto()  # in prefill or decoding
    FINISHED = auto()


@dataclass(frozen=True, slots=True)
class Output:
    """What one step did for one sequence. Its last output has a `finish_reason` or an `error`."""

    sequence_id: int
    samples: tuple[Sample, ...] = ()
    finish_reason: FinishReason | None = None
    error: ModelyardError | None = None
    prompt_scores: tuple[Sample, ...] = ()  # in the first output: one for each prompt token but the first
    cached_tokens: int = 0
    computing_seconds: float = field(default=0.0, compare=False)  # since the sequence first left the queue

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


@dataclass(eq=False, kw_only=True)
class Sequence:
    """Once it has been given to an engine, only the engine's thread touches it."""

    tokens: list[int]  # what the decoder reads: the prompt, then all that was generated
    params: SamplingParams
    source: list[int] = field(default_factory=list)  # what a text encoder reads
    media: list[PlacedMedia] = field(default_factory=list)
    constraint: Constraint | None = None
    scored: bool = False  # its prompt's log-probabilities are wanted, so none of the prompt may be skipped
    group: object = field(default_factory=object)  # equal for all sequences of one request, which share its turn
    adapter: int = 0  # see Admission

    id: int = field(default_factory=count().__next__)
    status: SequenceStatus = SequenceStatus.WAITING
    prompt_scores: list[Sample] = field(default_factory=list)
    cached_tokens: int = 0  # prompt tokens that an earlier sequence had computed
    started: float | None = None  # when it first left the queue
    prompt_length: int = field(init=False)
    restriction: Restriction | None = field(init=False)  # on the next token

    # The scheduler's bookkeeping.
    slot: int = -1
    num_computed: int = 0  # the tokens whose keys and values are in `pages`
    num_scheduled: int = 0  # those, and the tokens of the steps in flight
    pages: list[int] = field(default_factory=list)
    source_pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # for each full page, of all tokens up to its end
    snapshot: int | None = None  # the slot of the recurrent state that it resumed from
    snapshot_points: set[int] = field(default_factory=set)  # the positions at which to keep its recurrent state
    isolated_until: int = 0  # after a failed step, it is computed alone up to this position
    longest_chunk: int = sys.maxsize  # lowered when a step runs out of memory

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._restrictor = Restrictor(self.params, self.tokens, self.source, self.constraint)
        self.restriction = self._restrictor.restriction()

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_pending(self) -> int:
        """1 while a step in flight chooses its next token."""
        return int(self.num_scheduled == len(self.tokens))

    @property
    def is_scoring(self) -> bool:
        return self.scored and not self.num_generated

    def start(self, status: SequenceStatus) -> None:
        self.status = status
        self.started = self.started or time.monotonic()

    def admission(self, page_size: int) -> Admission:
        return Admission(
            slot=self.slot,
            sequence_id=self.id,
            tokens=list(self.tokens),
            prompt_length=self.prompt_length,
            params=self.params,
            source=self.source,
            media=self.media,
            adapter=self.adapter,
            num_cached=self.num_computed,
            cached_pages=self.pages[: self.num_computed // page_size],
            source_pages=list(self.source_pages),
            snapshot=self.snapshot,
        )

    def extend(self, samples: Iterable[Sample]) -> Output:
        """Appends the samples, up to the one that ends the sequence."""
        prompt_scores = () if self.num_generated else tuple(self.prompt_scores)
        accepted = []
        reason: FinishReason | None = None if self.params.max_new_tokens else "length"
        for sample in samples:
            self.tokens.append(sample.token)
            accepted.append(sample)
            if reason := self._finish_reason():
                break
            try:
                self._restrictor.accept(sample.token)
                self.restriction = self._restrictor.restriction()
            except Exception as error:
                self.status = SequenceStatus.FINISHED
                return Output(self.id, tuple(accepted), None, public_error(error), prompt_scores, self.cached_tokens)
        if reason:
            self.status = SequenceStatus.FINISHED
        seconds = time.monotonic() - self.started if self.started else 0.0
        return Output(self.id, tuple(accepted), reason, None, prompt_scores, self.cached_tokens, seconds)

    def fail(self, error: ModelyardError) -> Output:
        self.status = SequenceStatus.FINISHED
        return Output(self.id, error=error)

    def _finish_reason(self) -> FinishReason | None:
        # A finished grammar allows nothing but the end, whatever `ignore_eos` says.
        if self.tokens[-1] in self.params.eos_ids and (self.constraint or not self.params.stated.ignore_eos):
            return "eos_token"
        return "length" if self.num_generated >= self.params.max_new_tokens else None
