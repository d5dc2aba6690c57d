"""A scheduler with its pages, with dictionaries in place of the cache and no model."""

import pickle
from collections import Counter
from dataclasses import replace
from itertools import cycle

from deployments.engine.batch import PENDING_TOKEN, BatchResult
from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.sampling.params import Sample, SamplingParams
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Sequence
from deployments.engine.speculation.speculator import Speculator, StepCosts
from deployments.protocol.errors import GenerationFailed, Overloaded

SIZE = 4
POISON = 666


def next_token(history):
    return hash(tuple(history)) >> 8 & 1


class FakeRunner:
    """A row of a page holds all the tokens up to its own, so reading a page of another history shows at once."""

    def __init__(self, recurrent, room):
        self.recurrent, self.room = recurrent, room  # a step of more than `room` tokens runs out of memory
        self.samples, self.sampled_at = {}, {}
        self.undoable = {}  # how many tokens of each slot's latest chunk may be computed again
        self.rows, self.tables, self.histories, self.states = {}, {}, {}, {}

    def execute(self, batch):
        for slot, backup in batch.restored.items():
            self.states[slot] = self.states[backup]
        for slot in batch.released:
            self.tables.pop(slot, None)
        for admission in batch.admitted:
            assert admission.slot not in self.tables, "a slot is held twice"
            self.tables[admission.slot] = admission.cached_pages
            self.histories[admission.slot] = admission.tokens[: admission.num_cached]
            self.states[admission.slot] = [] if admission.snapshot is None else self.states[admission.snapshot]
        tokens = [token for chunk in batch.chunks for token in chunk.tokens]
        if POISON in tokens or len(tokens) > self.room:
            self.states |= {chunk.slot: "spoilt" for chunk in batch.chunks}
            error = GenerationFailed("poison") if POISON in tokens else Overloaded("out of memory")
            return BatchResult(batch.encoding, step_error=error)
        for chunk in batch.chunks:
            self.compute(chunk)
        self.sampled_at = {chunk.slot: chunk.stop - chunk.drafts - 1 for chunk in batch.chunks if chunk.samples}
        self.samples = self.sample(chunk for chunk in batch.chunks if chunk.samples)
        return BatchResult(
            batch.encoding,
            self.samples,
            {chunk.slot: list(map(Sample, chunk.targets)) for chunk in batch.chunks if chunk.targets is not None},
        )

    def sample(self, chunks):
        """From each chunk's next row of logits."""
        samples = {}
        for chunk in chunks:
            at = self.sampled_at[chunk.slot] = self.sampled_at[chunk.slot] + 1
            assert at <= chunk.stop
            samples[chunk.slot] = [Sample(next_token(self.histories[chunk.slot][:at]))]
        return samples

    def compute(self, chunk):
        if chunk.tokens[0] == PENDING_TOKEN:
            chunk = replace(chunk, tokens=[self.samples[chunk.slot][0].token, *chunk.tokens[1:]])
        assert 0 <= len(self.histories[chunk.slot]) - chunk.start <= self.undoable.get(chunk.slot, 0)
        self.undoable[chunk.slot] = chunk.drafts and chunk.drafts + self.recurrent
        history = self.histories[chunk.slot] = self.histories[chunk.slot][: chunk.start] + chunk.tokens
        table = self.tables[chunk.slot] = self.tables[chunk.slot][: -(-chunk.start // SIZE)] + chunk.new_pages
        for position in range(chunk.stop):
            row = table[position // SIZE], position % SIZE
            if position < chunk.start:
                assert self.rows[row] == history[: position + 1]
            else:
                self.rows[row] = history[: position + 1]
        if self.recurrent:
            assert self.states[chunk.slot] == history[: chunk.start]
            if chunk.backup is not None:
                self.states[chunk.backup] = self.states[chunk.slot]
            self.states[chunk.slot] = history
            if chunk.snapshot is not None:
                self.states[chunk.snapshot] = history


class Simulation:
    """Each batch and result is pickled on its way, as if the runner were in another process."""

    def __init__(
        self, pages=12, max_batch=4, step_tokens=8, snapshots=None, keep=None, overlap=False, room=10**6, drafter=None
    ):
        self.pages = PageAllocator(range(pages), SIZE, keep)
        snapshot_slots = range(max_batch, max_batch + snapshots) if snapshots else None
        speculator = drafter and Speculator(drafter, StepCosts(0.1, 0), 12, range(100, 102) if snapshots else None)
        self.scheduler = Scheduler(
            self.pages, range(max_batch), step_tokens=step_tokens, snapshot_slots=snapshot_slots, speculator=speculator
        )
        self.runner = FakeRunner(bool(snapshots), room)
        self.overlap, self.in_flight = overlap, None
        self.max_batch = max_batch
        self.unfinished, self.errors = {}, {}

    def add(self, tokens, new=1, **fields):
        sequence = Sequence(tokens=list(tokens), params=SamplingParams(max_new_tokens=new), **fields)
        self.unfinished[sequence.id] = sequence
        self.scheduler.add(sequence)
        return sequence

    def abort(self, sequence_id):
        self.scheduler.abort({sequence_id})
        del self.unfinished[sequence_id]

    def step(self):
        """Returns the sequences that were computed."""
        batch = self.scheduler.schedule()
        self.check()
        sizes = [len(chunk.tokens) - chunk.drafts for chunk in batch.chunks]
        assert sum(size for size in sizes if size > 1) <= self.scheduler.step_tokens
        computed = [self.scheduler.running[chunk.slot] for chunk in batch.chunks]
        for chunk, sequence in zip(batch.chunks, computed, strict=True):
            written = sequence.pages[chunk.start // SIZE : self.pages.needed(chunk.stop)]
            assert all(self.pages.holders[page] == 1 for page in written), "a page that is written to is held twice"
        result = self.runner.execute(pickle.loads(pickle.dumps(batch)))
        self.update()
        self.in_flight = batch, pickle.loads(pickle.dumps(result))
        has_drafts = any(chunk.drafts for chunk in batch.chunks)
        if not (self.overlap and batch.chunks) or result.encoded or result.step_error or has_drafts:
            self.update()
        while verification := self.scheduler.verification():
            self.in_flight = verification, BatchResult(samples=self.runner.sample(verification.chunks))
            self.update()
        return computed

    def update(self):
        in_flight, self.in_flight = self.in_flight, None
        for output in self.scheduler.update(*in_flight) if in_flight else ():
            sequence = self.unfinished[output.sequence_id]
            if output.error:
                self.errors[sequence] = output.error
            elif sequence.scored and sequence.num_generated == 1:
                assert [each.token for each in output.prompt_scores] == sequence.tokens[1:-1]
            if output.finish_reason:
                assert sequence.num_generated == sequence.params.max_new_tokens
                generated = range(sequence.prompt_length, len(sequence.tokens))
                assert all(sequence.tokens[at] == next_token(sequence.tokens[:at]) for at in generated)
            if output.is_last:
                del self.unfinished[sequence.id]

    def check(self):
        running = self.scheduler.running.values()
        assert self.pages.holders == Counter(page for each in running for page in each.pages + each.source_pages)
        assert len(self.pages.holders) + self.pages.available == self.pages.total
        assert all(self.pages.holders[page] == 1 for each in running for page in each.source_pages)
        assert len(running) <= self.max_batch

    def run(self):
        for _ in range(5000):
            if self.unfinished:
                self.step()
        assert not self.unfinished, "a request never ended"

    def finish(self):
        self.run()
        self.update()
        assert not self.scheduler._prefixes._unwritten
        assert sorted(self.pages.allocate(self.pages.total)) == list(range(self.pages.total))


class UnreliableDrafter:
    """Sure of every guess. Each is right, wrong or fails the step, as the cycle of `outcomes` says."""

    cost = 0

    def __init__(self, outcomes):
        self.outcomes, self.known = cycle(outcomes), set()

    def chances(self, sequence, count):
        self.known.add(sequence)
        return [1.0] * count

    def guess(self, counts):
        guesses = {sequence: [] for sequence in counts}
        for sequence, draft in guesses.items():
            for _ in range(counts[sequence]):
                right = next_token(sequence.tokens + draft)
                draft.append({"right": right, "wrong": 1 - right, "poison": POISON}[next(self.outcomes)])
        return guesses

    def release(self, sequence):
        self.known.discard(sequence)
