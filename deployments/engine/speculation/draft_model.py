"""Drafts from a smaller model, which decodes greedily on a runner and a cache of its own."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from deployments.engine.batch import PENDING_TOKEN, Batch, BatchResult, Chunk
from deployments.engine.kv_cache.prefix_cache import PrefixCache
from deployments.engine.sampling.params import SamplingParams
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Sequence, SequenceStatus
from deployments.engine.speculation.drafter import HitRate
from deployments.engine.stepping import Runner, StartedStep

logger = logging.getLogger(__name__)

_PRIOR = 0.65
_IDLE_FADING = 0.25  # for each token that was not guessed, so that a sequence which has backed off tries again


@dataclass(frozen=True)
class DraftSpec:
    """A loaded draft model apart from its runner, which may be in another process."""

    scheduler: Scheduler  # one that has never run, for its slots and pages
    max_length: int
    vocab_size: int
    cost: float  # as in Drafter


@dataclass
class _Follower:
    """What the draft model keeps for one sequence of the large model."""

    own: Sequence  # the accepted tokens alone, with the draft model's slot and pages
    hit_rate: HitRate = field(default_factory=lambda: HitRate(_PRIOR))
    guesses: list[int] = field(default_factory=list)  # of the tokens after those of `own`


class DraftModel:
    """Each round computes the tokens accepted since the last one in one chunk, and then a guess in each step.

    What the guesses leave in the cache is overwritten by the next round, and is never published as a prefix. A
    sequence for which there is no room simply gets no drafts.
    """

    def __init__(self, runner: Runner, spec: DraftSpec, vocab_size: int) -> None:
        """`vocab_size` is that of the large model."""
        scheduler = spec.scheduler
        self.cost = spec.cost
        self._runner = runner
        self._max_length = spec.max_length
        self._step_tokens = scheduler.step_tokens
        self._vocab_size = vocab_size
        self._own_vocab_size = spec.vocab_size
        self._pages = scheduler.pages
        self._free_slots = list(scheduler.slots)
        # The slots of a recurrent model's snapshots serve to undo its guesses, so it reuses no prefix.
        self._backup_slots = scheduler.snapshot_slots
        self._prefixes = PrefixCache(self._pages, None if self._backup_slots is None else range(0))
        self._followers: dict[Sequence, _Follower] = {}
        self._next = Batch()  # what the runner has yet to be told
        self._has_failed = False

    def chances(self, sequence: Sequence, count: int) -> list[float]:
        if max(len(sequence.tokens) + count, len(sequence.source)) > self._max_length:
            return []
        if not (follower := self._followers.get(sequence)):
            return [_PRIOR] * count if self._free_slots else []
        self._follow(follower, sequence.tokens[len(follower.own.tokens) :])
        return [follower.hit_rate.value] * count

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        budget, guessing = self._step_tokens, {}
        for sequence, count in list(counts.items())[: len(self._backup_slots or counts)]:
            follower = self._followers.get(sequence) or self._admit(sequence)
            if follower and (chunk := self._catch_up(follower.own, count, budget)):
                self._next.chunks.append(chunk)
                budget -= len(chunk.tokens)
                if chunk.samples:
                    guessing[sequence] = count
        if not (self._next.chunks or self._next.encoding):
            return {}
        steps = self._launch({self._followers[sequence].own: count for sequence, count in guessing.items()})
        self._update(steps[0].batch, [step.wait() for step in steps])
        return {sequence: self._followers[sequence].guesses for sequence in guessing if sequence in self._followers}

    def release(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._pages.release(follower.own.source_pages + follower.own.pages)
            self._free_slots.append(follower.own.slot)
            self._next.released.append(follower.own.slot)

    def _follow(self, follower: _Follower, tokens: list[int]) -> None:
        """Appends the tokens that the large model has chosen, and learns from them."""
        for token in tokens:
            if follower.guesses:
                follower.hit_rate.record(hit := token == follower.guesses[0])
                follower.guesses = follower.guesses[1:] if hit else []
            else:
                follower.hit_rate.fade(_IDLE_FADING)
        follower.own.tokens += self._readable(tokens)

    def _readable(self, tokens: list[int]) -> list[int]:
        """A fine-tune may have added tokens. Any stand-in will do for them."""
        return [token if token < self._own_vocab_size else 0 for token in tokens]

    def _admit(self, sequence: Sequence) -> _Follower | None:
        pages, params = self._pages, SamplingParams(max_new_tokens=1)
        if (
            not self._free_slots
            or pages.needed(len(sequence.tokens)) + pages.needed(len(sequence.source)) > pages.available
        ):
            return None
        own = Sequence(tokens=self._readable(sequence.tokens), source=self._readable(sequence.source), params=params)
        self._prefixes.resume(own, self._prefixes.find(own))
        own.slot, own.source_pages = self._free_slots.pop(), pages.allocate(pages.needed(len(own.source)))
        own.start(SequenceStatus.ENCODING if own.source else SequenceStatus.RUNNING)
        self._next.admitted.append(own.admission(pages.size))
        self._followers[sequence] = _Follower(own)
        return self._followers[sequence]

    def _catch_up(self, own: Sequence, count: int, budget: int) -> Chunk | None:
        """The accepted tokens that it has not computed, as far as the budget goes. Also finds pages for the guesses."""
        if own.status is SequenceStatus.ENCODING:
            self._next.encoding.append(own.slot)
            return None
        start, stop = own.num_computed, min(len(own.tokens), own.num_computed + budget)
        missing = self._pages.needed(stop + count - 1) - len(own.pages)
        if start == stop or missing > self._pages.available:
            return None
        own.pages += self._pages.allocate(missing)
        new_pages = self._pages.beginning_in(own.pages, start, stop)
        return Chunk(own.slot, start, own.tokens[start:stop], new_pages, samples=stop == len(own.tokens))

    def _launch(self, counts: dict[Sequence, int]) -> list[StartedStep]:
        """Queues all the steps. Each reads the guesses of the one before on the device, so none waits."""
        batches, self._next = [self._next], Batch()
        backups = dict(zip(counts, self._backup_slots or (), strict=False))
        for ahead in range(max(counts.values(), default=1) - 1):
            batches.append(Batch())
            for own in [own for own, count in counts.items() if ahead < count - 1]:
                at, backup = len(own.tokens) + ahead, backups.pop(own, None)
                new_pages = self._pages.beginning_in(own.pages, at, at + 1)
                batches[-1].chunks.append(Chunk(own.slot, at, [PENDING_TOKEN], new_pages, samples=True, backup=backup))
                if backup is not None:
                    self._next.restored[own.slot] = backup
        steps = []
        for batch in batches:
            steps.append(self._runner.start(batch))
            self._runner.sample(steps[-1], {})
        return steps

    def _update(self, batch: Batch, results: list[BatchResult]) -> None:
        """`batch` is the first step's, which computed the accepted tokens."""
        if errors := [error for result in results for error in (result.step_error, *result.errors.values()) if error]:
            if not self._has_failed:
                logger.warning("The draft model failed, so the step goes without drafts: %s", errors[0].message)
            self._has_failed = True
            for sequence in list(self._followers):
                self.release(sequence)
            return
        followers = {follower.own.slot: follower for follower in self._followers.values()}
        for slot in results[0].encoded:
            followers[slot].own.status = SequenceStatus.RUNNING
        for chunk in batch.chunks:
            follower = followers[chunk.slot]
            follower.own.num_computed = chunk.stop
            self._prefixes.publish(follower.own, chunk)
            guesses = [sample.token for result in results for sample in result.samples.get(chunk.slot, ())]
            follower.guesses = [token if token < self._vocab_size else 0 for token in guesses]
