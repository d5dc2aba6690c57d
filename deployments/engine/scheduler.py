"""Decides which sequences hold a slot, and which of their tokens each step computes."""

from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace

from deployments.engine.batch import PENDING_TOKEN, Batch, BatchResult, Chunk
from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.kv_cache.prefix_cache import PrefixCache
from deployments.engine.sampling.params import Restriction
from deployments.engine.sequence import Output, Sequence, SequenceStatus
from deployments.engine.speculation.speculator import Speculator
from deployments.protocol.errors import ModelyardError, Overloaded

# A scored token needs a whole row of logits, so a step takes few of them whatever its budget.
SCORED_TOKENS = 256
_SHORTEST_CHUNK = 16  # a chunk that runs out of memory is halved until it is no longer than this


class Scheduler:
    """Requests share the slots equally; among equals, the first to come is the first served.

    A preempted sequence gives up its slot and pages, and is computed again later. A sequence must fit in the cache
    alone, and the one that has run longest is never preempted, so every sequence ends.

    The next batch may be scheduled while one is in flight, that is, before its `update`. A decoding sequence is then
    scheduled as if its pending token will not end it. If it does end, the next batch's result for it is dropped.

    A decoding sequence's chunk may end in drafts. Its tokens are still sampled one at a time, in the usual way. While
    each is the one that was drafted, the logits for the next are there already, and a `verification` samples from them.
    """

    def __init__(
        self,
        pages: PageAllocator,
        slots: range,
        *,
        step_tokens: int,
        snapshot_slots: range | None = None,
        max_length: int | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """`snapshot_slots` is for a model with recurrent layers."""
        self.pages = pages
        self.slots = slots
        self.snapshot_slots = snapshot_slots
        self.step_tokens = step_tokens
        self.speculator = speculator
        self.num_drafted = self.num_accepted = 0  # tokens, since the start
        self.waiting: list[Sequence] = []  # the next to be served first
        self.running: dict[int, Sequence] = {}  # by slot, in order of admission
        self._max_length = max_length
        self._outgrown: list[Sequence] = []
        self._recurrent = snapshot_slots is not None
        self._prefixes = PrefixCache(pages, snapshot_slots)
        self._free_slots = list(reversed(slots))
        self._released: list[int] = []  # slots that the runner has yet to be told of
        self._restored: dict[int, int] = {}  # the same for backups
        self._verifying: list[Chunk] = []  # those whose latest sample is the token that was drafted
        self._in_flight: deque[set[int]] = deque()  # for each batch, the slots whose results are still wanted

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def abort(self, ids: Collection[int]) -> None:
        self.waiting = [sequence for sequence in self.waiting if sequence.id not in ids]
        for sequence in [each for each in self.running.values() if each.id in ids]:
            sequence.status = SequenceStatus.FINISHED
            self._release(sequence)

    def take_outgrown(self) -> list[Sequence]:
        """The unfinished sequences that have left the scheduler because they passed `max_length`."""
        outgrown, self._outgrown = self._outgrown, []
        return outgrown

    def schedule(self) -> Batch:
        self._grow()
        admitted = [each.admission(self.pages.size) for each in self._admit()]
        released, self._released = self._released, []
        restored, self._restored = self._restored, {}
        encoding = [slot for slot, each in self.running.items() if each.status is SequenceStatus.ENCODING]
        self._in_flight.append(set(self.running))
        shares = self._share_tokens()
        drafts = self.speculator.draft(shares, self._max_length) if self.speculator else []
        chunks = {sequence: self._chunk(sequence, size) for sequence, size in shares}
        for sequence, draft, backup in drafts:
            chunks[sequence] = self._with_draft(chunks[sequence], draft, backup)
        return Batch(restored, released, admitted, encoding, list(chunks.values()))

    def verification(self) -> Batch | None:
        """The chunks of the latest batch that sample again. Ask after each `update`, and before the next `schedule`."""
        chunks, self._verifying = self._verifying, []
        if not chunks:
            return None
        self._in_flight.append({chunk.slot for chunk in chunks})
        return Batch(chunks=chunks)

    def restrictions(self, batch: Batch) -> dict[int, Restriction]:
        """On the tokens that the batch chooses, by slot. They are known once every earlier batch has had its update."""
        [wanted] = self._in_flight
        slots = [chunk.slot for chunk in batch.chunks if chunk.samples and chunk.slot in wanted]
        return {slot: restriction for slot in slots if (restriction := self.running[slot].restriction)}

    def update(self, batch: Batch, result: BatchResult) -> list[Output]:
        """Takes batches in their order. A result that has more than samples and scores precedes the next batch."""
        wanted = self._in_flight.popleft()
        for slot in wanted.intersection(result.encoded):
            self.running[slot].status = SequenceStatus.RUNNING
        errors = {slot: error for slot, error in result.errors.items() if slot in wanted}
        attempted = [chunk for chunk in batch.chunks if chunk.slot not in result.errors]
        outputs = []
        for chunk in attempted:
            if chunk.slot not in wanted:
                continue
            if not result.step_error:
                outputs.append(self._complete(chunk, result))
            elif not self._retry(chunk, result.step_error, alone=len(attempted) == 1):
                errors[chunk.slot] = result.step_error
        self._prefixes.drop_unwritten_snapshots(batch.chunks)
        outputs += [self.running[slot].fail(error) for slot, error in errors.items()]
        self._retire()
        return [output for output in outputs if output]

    def _length(self, sequence: Sequence) -> int:
        """How far the sequence can be scheduled: its tokens, and a pending one unless that is sure to be its last."""
        length = len(sequence.tokens)
        goes_on = sequence.num_generated + 1 < sequence.params.max_new_tokens and length != self._max_length
        return length + (sequence.num_pending and goes_on)

    def _grow(self) -> None:
        """Finds pages for the tokens that running sequences have gained."""
        for sequence in list(self.running.values()):
            while sequence.pages and len(sequence.pages) < self.pages.needed(self._length(sequence)):
                if self.pages.available:
                    sequence.pages += self.pages.allocate(1)
                else:
                    self._preempt(self._victim(self._slots_held()))

    def _admit(self) -> list[Sequence]:
        admitted: list[Sequence] = []
        deferred: set[Sequence] = set()
        while sequence := self._admit_next(deferred):
            admitted.append(sequence)
        return [each for each in admitted if each.status is not SequenceStatus.WAITING]  # or it was preempted again

    def _admit_next(self, deferred: set[Sequence]) -> Sequence | None:
        """Starts a sequence of the request that holds the fewest slots. Those in `deferred` sit this step out."""
        held = self._slots_held()
        if not self._free_slots and max(held.values()) < 2:
            return None
        for sequence in sorted(self.waiting, key=lambda each: held[each.group]):
            if sequence in deferred:
                continue
            found = self._prefixes.find(sequence)
            if self._prefixes.await_prefix(sequence, len(found), self.running.values()):
                deferred.add(sequence)
                continue
            while not self._has_room(sequence, found):
                # Another request gives up a slot only if it is left with at least as many as this one will have.
                if max(held.values(), default=0) < held[sequence.group] + 2:
                    return None
                deferred.add(victim := self._victim(held))
                self._preempt(victim)
                held, found = self._slots_held(), self._prefixes.find(sequence)
            self._start(sequence, found)
            return sequence
        return None

    def _has_room(self, sequence: Sequence, found: list[int]) -> bool:
        new = self.pages.needed(len(sequence.tokens)) - len(found) + self.pages.needed(len(sequence.source))
        unheld = sum(page not in self.pages.holders for page in found)  # these count as available until it takes them
        # A spare page for each running sequence keeps the newcomer from being preempted again at once.
        return bool(self._free_slots) and new + unheld + len(self.running) <= self.pages.available

    def _start(self, sequence: Sequence, found: list[int]) -> None:
        self.waiting.remove(sequence)
        self._prefixes.resume(sequence, found)
        sequence.num_scheduled = sequence.num_computed
        sequence.pages += self.pages.allocate(self.pages.needed(len(sequence.tokens)) - len(found))
        sequence.source_pages = self.pages.allocate(self.pages.needed(len(sequence.source)))
        sequence.start(SequenceStatus.ENCODING if sequence.source or sequence.media else SequenceStatus.RUNNING)
        sequence.slot = self._free_slots.pop()
        self.running[sequence.slot] = sequence

    def _share_tokens(self) -> list[tuple[Sequence, int]]:
        """How many tokens each sequence computes: one if it decodes, and `step_tokens` among those in prefill."""
        ready = [each for each in self.running.values() if each.status is SequenceStatus.RUNNING]
        ready = [each for each in ready if each.num_computed < each.isolated_until][:1] or ready
        left = {each: self._length(each) - each.num_scheduled for each in ready}
        shares = [(each, 1) for each in ready if left[each] == 1]
        prefilling = [each for each in ready if left[each] > 1]
        if not prefilling:
            return shares
        # Short prompts go first, so that a long one does not hold them up. The oldest is sure of half the budget.
        oldest, *others = prefilling
        reserved = min(left[oldest], -(-self.step_tokens // 2))
        budget, scored = self.step_tokens, SCORED_TOKENS
        for sequence in [*sorted(others, key=left.__getitem__), oldest]:
            start = sequence.num_scheduled
            limits = [left[sequence], sequence.longest_chunk, budget if sequence is oldest else budget - reserved]
            limits += [point - start for point in sequence.snapshot_points if point > start]
            if sequence.is_scoring:
                limits.append(scored if sequence is oldest else max(scored - SCORED_TOKENS // 2, 0))
            if size := min(limits):
                shares.append((sequence, size))
                budget -= size
                scored -= size if sequence.is_scoring else 0
        return shares

    def _chunk(self, sequence: Sequence, size: int) -> Chunk:
        start, stop = sequence.num_scheduled, sequence.num_scheduled + size
        sequence.num_scheduled = stop
        known = sequence.tokens[start:stop]
        return Chunk(
            sequence.slot,
            start,
            known or [PENDING_TOKEN],
            self.pages.beginning_in(sequence.pages, start, stop),
            samples=stop >= len(sequence.tokens) and sequence.params.max_new_tokens > 0,
            targets=sequence.tokens[start + 1 : stop + 1] if known and sequence.is_scoring else None,
            snapshot=self._prefixes.reserve_snapshot(sequence, stop),
        )

    def _with_draft(self, chunk: Chunk, draft: list[int], backup: int | None) -> Chunk:
        """Leaves the chunk as it is if the draft's pages could cause a preemption."""
        sequence, stop = self.running[chunk.slot], chunk.stop + len(draft)
        missing = self.pages.needed(stop) - len(sequence.pages)
        if missing > max(self.pages.available - len(self.running), 0):
            return chunk
        sequence.pages += self.pages.allocate(missing)
        sequence.num_scheduled = stop
        self.num_drafted += len(draft)
        new_pages = self.pages.beginning_in(sequence.pages, chunk.start, stop)
        return replace(chunk, tokens=chunk.tokens + draft, new_pages=new_pages, drafts=len(draft), backup=backup)

    def _verify(self, chunk: Chunk, result: BatchResult) -> Output:
        """Takes one more token of a chunk with drafts. Once that is not the drafted one, the rest are given up."""
        sequence = self.running[chunk.slot]
        output = sequence.extend(result.samples[chunk.slot])
        at = len(sequence.tokens) - 1
        if at < chunk.stop and chunk.tokens[at - chunk.start] == sequence.tokens[at]:
            self.num_accepted += 1
            if not output.is_last:
                self._verifying.append(chunk)
                return output
        if at < chunk.stop and chunk.backup is not None:  # the state holds wrong tokens; the next step redoes the rest
            self._restored[chunk.slot], at = chunk.backup, chunk.start
        sequence.num_computed = sequence.num_scheduled = at
        self._prefixes.publish(sequence, chunk)
        return output

    def _complete(self, chunk: Chunk, result: BatchResult) -> Output | None:
        if chunk.drafts:
            return self._verify(chunk, result)
        sequence = self.running[chunk.slot]
        sequence.num_computed = chunk.stop
        if chunk.stop >= sequence.isolated_until:
            sequence.isolated_until = 0
        self._prefixes.publish(sequence, chunk)
        if chunk.targets is not None:
            sequence.prompt_scores[chunk.start :] = result.prompt_scores[chunk.slot]
        return None if chunk.stop < len(sequence.tokens) else sequence.extend(result.samples.get(chunk.slot, ()))

    def _retry(self, chunk: Chunk, error: ModelyardError, alone: bool) -> bool:
        """Has a chunk of a failed step computed again: on its own, without drafts, and in halves if memory ran out.

        Returns False if there is nothing left to try, which shows that this sequence is the one at fault.
        """
        sequence = self.running[chunk.slot]
        if isinstance(error, Overloaded) and len(chunk.tokens) > _SHORTEST_CHUNK:
            sequence.longest_chunk = len(chunk.tokens) // 2
        elif alone and not chunk.drafts:
            return False
        sequence.isolated_until = len(sequence.tokens) if chunk.drafts else chunk.stop
        sequence.num_scheduled = sequence.num_computed
        if self._recurrent:  # the step may have advanced the state of some layers and not of others
            self._preempt(sequence)
        return True

    def _retire(self) -> None:
        for sequence in list(self.running.values()):
            if sequence.status is SequenceStatus.FINISHED:
                self._end_turn(sequence.group)
                self._release(sequence)
            elif self._max_length and len(sequence.tokens) > self._max_length:
                sequence.status = SequenceStatus.WAITING
                self._outgrown.append(sequence)
                self._release(sequence)

    def _end_turn(self, group: object) -> None:
        """Sends the request's other sequences to the back of the queue."""
        self.waiting.sort(key=lambda sequence: sequence.group == group)

    def _slots_held(self) -> Counter[object]:
        return Counter(sequence.group for sequence in self.running.values())

    def _victim(self, held: Counter[object]) -> Sequence:
        """The latest to be admitted, of the requests that hold the most slots."""
        return max(reversed(self.running.values()), key=lambda sequence: held[sequence.group])

    def _preempt(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.WAITING
        self._release(sequence)
        self.waiting.insert(0, sequence)

    def _release(self, sequence: Sequence) -> None:
        if self.speculator:
            self.speculator.drafter.release(sequence)
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        self._released.append(sequence.slot)
        self.pages.release(sequence.source_pages + sequence.pages)
        for wanted in self._in_flight:
            wanted.discard(sequence.slot)
        sequence.slot, sequence.pages, sequence.source_pages = -1, [], []
        sequence.num_computed = sequence.num_scheduled = 0
